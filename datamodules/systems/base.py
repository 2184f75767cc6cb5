"""What a generated system has to say about itself."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from torch import Tensor

from datamodules.trajectories import Names
from solvers.controls import Control

# One generator for each trajectory, so that none depends on how many others are drawn.
Random = list[np.random.Generator]


class ControlledSystem(ABC):
    """dy/dt = rate(y, u), sampled `samples` times over [0, `duration`]."""

    names: ClassVar[Names]
    duration: ClassVar[float]
    samples: ClassVar[int]
    step: ClassVar[float]  # at which the solution has converged
    lyapunov_time: ClassVar[float | None] = None

    @abstractmethod
    def rate(self, y: Tensor, u: Tensor) -> Tensor: ...

    @abstractmethod
    def initial_states(self, random: Random) -> Tensor: ...

    @abstractmethod
    def control(self, random: Random) -> Control: ...


class FractionalSystem(ABC):
    """D^α y = rate(y) for one state. `start` is the paper's, and others lie in `starts`."""

    names: ClassVar[Names]
    start: ClassVar[float]
    starts: ClassVar[tuple[float, float]]

    @abstractmethod
    def rate(self, y: Tensor) -> Tensor: ...


class LinearFractionalSystem(FractionalSystem):
    """D^α y = growth · (y − equilibrium), which the Mittag-Leffler function solves."""

    growth: ClassVar[float]
    equilibrium: ClassVar[float] = 0.0

    def rate(self, y: Tensor) -> Tensor:
        return self.growth * (y - self.equilibrium)
