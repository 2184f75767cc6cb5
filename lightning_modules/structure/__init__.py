"""Chooses a first-order model's structure from the data, before any training."""
