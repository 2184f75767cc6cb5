"""Numerics in plain torch: a Caputo solver, ODE roll-outs and Fourier derivatives."""

from solvers.errors import SolverError
from solvers.fractional.interface import WarmStart, fdeint
from solvers.spectral.space import space_derivative
from solvers.spectral.time import time_derivative

__all__ = ["SolverError", "WarmStart", "fdeint", "space_derivative", "time_derivative"]
