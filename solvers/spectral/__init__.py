"""Fourier derivatives in time and space."""
