"""Kuramoto-Sivashinsky: s_t = −s s_x − s_xx − u s_xxxx, with u = 2 + sin(x / 16) + a random signal.

As the paper prints it, u goes negative and the equation is ill-posed. Here the signal is a quarter
as strong, and bounded so that u stays above 0.2.
"""

import math

import torch
from torch import Tensor

from datamodules.grf import grf_control
from datamodules.systems.base import PartialSystem, Random
from solvers.controls import Control
from solvers.spectral.exponential import Derivatives
from solvers.spectral.space import Grid


class KuramotoSivashinsky(PartialSystem):
    periods = (32 * math.pi,)
    duration = 20.0
    resolution, step = 256, 0.0067

    def linear(self, grid: Grid) -> Tensor:
        return -grid.symbol(2) - 2 * grid.symbol(4)

    def nonlinear(self, s: Derivatives, u: Tensor) -> Tensor:
        return -s(0) * s(1) - (u - 2) * s(4)

    def initial_states(self, random: Random, *x: Tensor) -> Tensor:
        return 2 * torch.cos(x[0] / 16) * (1 + torch.sin(x[0] / 16))

    def profile(self, random: Random, *x: Tensor) -> Tensor:
        return torch.sin(x[0] / 16)

    def signal(self, random: Random) -> Control:
        return grf_control(
            random, 1, duration=self.duration, length_scale=0.2, scale=0.25, mean=2.0, bound=0.8
        )
