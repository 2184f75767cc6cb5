"""The Fourier NODE paper's Equation 6: ds/dt = A s³ + u(t), with the settings of its Table S1."""

import numpy as np
import torch
from torch import Tensor

from datamodules.grf import grf_control
from datamodules.systems.base import ControlledSystem, Random
from datamodules.trajectories import Names
from solvers.controls import Control


class Cubic2D(ControlledSystem):
    names = Names(("x", "y"), ("u", "v"))
    duration = 1.0
    samples = 1000
    step = 2.6e-4

    def rate(self, y: Tensor, u: Tensor) -> Tensor:
        return torch.addmm(u, y * y * y, y.new_tensor([[-0.1, -2.0], [2.0, -0.1]]))

    def initial_states(self, random: Random) -> Tensor:
        return torch.from_numpy(np.stack([r.uniform(-2, 2, 2) for r in random]))

    def control(self, random: Random) -> Control:
        return grf_control(random, 2, duration=self.duration, length_scale=0.1, scale=20.0)
