"""Navier-Stokes for the vorticity: s_t = γ_x s_y − γ_y s_x + 0.001 Δs + u, with Δγ = −s.

The forcing is a random profile plus a random signal. In `ns` each is a tenth as strong as in the
paper, so that 32 × 32 points resolve the flow. `ns-paper` has the full strength.
"""

from torch import Tensor

from datamodules.grf import grf_control, grf_profile
from datamodules.systems.base import PartialSystem, Random
from datamodules.trajectories import Names
from solvers.controls import Control
from solvers.spectral.exponential import Derivatives
from solvers.spectral.space import Grid


class NavierStokes(PartialSystem):
    names = Names(("s",), ("u",), ("x", "y"))
    periods = (2.0, 2.0)
    duration = 10.0
    points = 32
    resolution = 96
    step = 0.0101
    forcing = 0.1

    def linear(self, grid: Grid) -> Tensor:
        return 0.001 * (grid.symbol(2, 0) + grid.symbol(0, 2))

    def nonlinear(self, s: Derivatives, u: Tensor) -> Tensor:
        return s(1, 0, inverse=True) * s(0, 1) - s(0, 1, inverse=True) * s(1, 0) + u

    def initial_states(self, random: Random, *x: Tensor) -> Tensor:
        return grf_profile(random, x[0][:, 0], x[1][0], period=2.0, length_scale=0.3)

    def profile(self, random: Random, *x: Tensor) -> Tensor:
        return self.forcing * self.initial_states(random, *x)

    def signal(self, random: Random) -> Control:
        return grf_control(random, 1, duration=self.duration, length_scale=0.1, scale=self.forcing)


class PaperNavierStokes(NavierStokes):
    name = "ns-paper"
    points = 64
    resolution = 160
    step = 0.0017
    forcing = 1.0
