"""Proposers: from the data and a model so far to other models, for the judge to choose among."""
