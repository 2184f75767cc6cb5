"""Callbacks that steer a fit and report on it."""
