"""Korteweg-de Vries: s_t = s_xxx + u s s_x, with u = sin(x / 8) + a random signal."""

import math

import torch
from torch import Tensor

from datamodules.grf import grf_control
from datamodules.systems.base import PartialSystem, Random
from solvers.controls import Control
from solvers.spectral.exponential import Derivatives
from solvers.spectral.space import Grid


class KortewegDeVries(PartialSystem):
    periods = (16 * math.pi,)
    duration = 20.0
    resolution, step = 256, 0.0067

    def linear(self, grid: Grid) -> Tensor:
        return grid.symbol(3)

    def nonlinear(self, s: Derivatives, u: Tensor) -> Tensor:
        return u * s(0) * s(1)

    def initial_states(self, random: Random, *x: Tensor) -> Tensor:
        return 2 * torch.cos(x[0] / 8) * (1 + torch.sin(x[0] / 8))

    def profile(self, random: Random, *x: Tensor) -> Tensor:
        return torch.sin(x[0] / 8)

    def signal(self, random: Random) -> Control:
        return grf_control(random, 1, duration=self.duration, length_scale=0.2, scale=1.0)
