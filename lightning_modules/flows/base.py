"""What a fit or a forecast asks of an ODE, a PDE or a Caputo equation."""

from typing import Protocol, Self

import numpy as np
from torch import Tensor

from lightning_modules.fields.system import Model
from solvers.controls import Control

Rows = np.ndarray | slice


class Flow(Protocol):
    """Is made for the times and controls of some trajectories, and solves any model under them."""

    @property
    def times(self) -> np.ndarray | Tensor:
        """Of the samples, as (trajectories, samples)."""

    @property
    def control(self) -> Control: ...

    @property
    def block(self) -> int:
        """The number of sensitivities that it is best asked for at once."""

    def take(self, rows: Rows) -> Self:
        """For these of its trajectories."""

    def controls(self) -> np.ndarray:
        """At the samples."""

    def solve(self, model: Model, starts: np.ndarray) -> np.ndarray:
        """(trajectories, samples, *grid, states), NaN from where a trajectory diverges."""

    def sensitivities(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The solution, and its derivatives along a further axis.

        Those are in the free parameters and then, but for a field, in the start.
        """

    def tuned(self, model: Model, starts: np.ndarray, error: float) -> Self:
        """Accurate enough for a model that is off by this share of the spread. Itself, if it is."""
