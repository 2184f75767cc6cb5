"""What a generated system has to say about itself."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from torch import Tensor

from datamodules.trajectories import Names
from solvers.controls import Control
from solvers.spectral.exponential import Derivatives
from solvers.spectral.space import Grid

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


class PartialSystem(ABC):
    """∂s/∂t = linear · s + nonlinear(s, u) for one state on a periodic domain.

    It is solved on at least `resolution` points an axis with steps of `step`, at which it has
    converged, and sampled on `points`.
    """

    names: ClassVar[Names] = Names(("s",), ("u",), ("x",))
    periods: ClassVar[tuple[float, ...]]
    duration: ClassVar[float]
    samples: ClassVar[int] = 1000
    points: ClassVar[int] = 64
    resolution: ClassVar[int]
    step: ClassVar[float]

    @abstractmethod
    def linear(self, grid: Grid) -> Tensor:
        """The symbol in Fourier space."""

    @abstractmethod
    def nonlinear(self, s: Derivatives, u: Tensor) -> Tensor: ...

    @abstractmethod
    def initial_states(self, random: Random, *x: Tensor) -> Tensor:
        """At the points x, for each trajectory or one for all. So too `profile`."""

    @abstractmethod
    def profile(self, random: Random, *x: Tensor) -> Tensor:
        """The control is profile(x) + signal(t)."""

    @abstractmethod
    def signal(self, random: Random) -> Control: ...
