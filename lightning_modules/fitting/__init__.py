"""Residuals, their noise, and the fits and forecasts that are made with them."""
