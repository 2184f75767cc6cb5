"""Fields: maps from states, controls and spatial derivatives to a rate."""
