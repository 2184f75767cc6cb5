"""Diffusion-reaction: s_t = 0.01 s_xx + 0.01 s² + u, with u = sin(2πx) + a random signal."""

import math

import torch
from torch import Tensor

from datamodules.grf import grf_control
from datamodules.systems.base import PartialSystem, Random
from solvers.controls import Control
from solvers.spectral.exponential import Derivatives
from solvers.spectral.space import Grid


class DiffusionReaction(PartialSystem):
    periods = (1.0,)
    duration = 1.0
    resolution, step = 32, 0.0011

    def linear(self, grid: Grid) -> Tensor:
        return 0.01 * grid.symbol(2)

    def nonlinear(self, s: Derivatives, u: Tensor) -> Tensor:
        return 0.01 * s(0) ** 2 + u

    def initial_states(self, random: Random, *x: Tensor) -> Tensor:
        return torch.cos(2 * math.pi * x[0])

    def profile(self, random: Random, *x: Tensor) -> Tensor:
        return torch.sin(2 * math.pi * x[0])

    def signal(self, random: Random) -> Control:
        return grf_control(random, 1, duration=self.duration, length_scale=0.1, scale=1.0)
