"""Flows: how a field of first order in time is fed and integrated."""
