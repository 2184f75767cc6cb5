"""Flows: the solution of a model at given times, and its sensitivities."""
