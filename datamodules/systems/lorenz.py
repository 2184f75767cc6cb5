"""Lorenz's 1963 system, with ρ(t) wandering about 28."""

import numpy as np
import torch
from torch import Tensor

from datamodules.grf import grf_control
from datamodules.systems.base import ControlledSystem, Random
from datamodules.trajectories import Names
from solvers.controls import Control
from solvers.ode import march


class Lorenz(ControlledSystem):
    names = Names(("x", "y", "z"), ("rho",))
    duration = 20.0
    samples = 2001
    step = 1e-3
    lyapunov_time = 1 / 0.906

    def rate(self, y: Tensor, u: Tensor) -> Tensor:
        a, b, c = y.unbind(-1)
        return torch.stack([10 * (b - a), a * (u[..., 0] - c) - b, a * b - 8 / 3 * c], -1)

    def initial_states(self, random: Random) -> Tensor:
        """Random points that have had five units of time to settle on the attractor."""
        y = torch.from_numpy(np.stack([r.normal((0, 0, 25), 8) for r in random]))
        steps = y.new_full((len(y), 500), 0.01)
        return march(self.rate, y, steps, y.new_full((*steps.shape, 4, 1), 28.0))[:, -1]

    def control(self, random: Random) -> Control:
        return grf_control(
            random, 1, duration=self.duration, length_scale=0.5, scale=2.0, mean=28.0
        )
