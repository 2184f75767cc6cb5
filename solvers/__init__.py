"""Numerics in plain torch: a Caputo solver, ODE roll-outs and Fourier derivatives."""

from solvers.errors import SolverError
from solvers.fractional.interface import WarmStart, fdeint
from solvers.spectral.time import time_derivative

__all__ = ["SolverError", "WarmStart", "fdeint", "time_derivative"]
