"""Caputo equations D^α y = f(t, y), solved in their integral form y = y0 + I^α f."""
