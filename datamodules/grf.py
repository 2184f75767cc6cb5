"""Gaussian random fields with unit variance and the kernel exp(−Δ² / 2l²)."""

import math

import numpy as np
import torch
from torch import Tensor

from solvers.controls import FourierControl

# The kernel is below 1e-13 this many length scales away, and its spectrum as far out.
REACH = 8


def grf_control(
    random: list[np.random.Generator],
    channels: int,
    *,
    duration: float,
    length_scale: float,
    scale: float,
    mean: float = 0.0,
    bound: float | None = None,
) -> FourierControl:
    """mean + scale × a field in time for each generator, as a series that is exact at any t."""
    spacing = 2 * math.pi / (duration + REACH * length_scale)
    frequencies = np.arange(0, REACH / length_scale, spacing)
    power = np.exp(-((frequencies * length_scale) ** 2) / 2)
    power[0] /= 2
    amplitudes = np.tile(scale * np.sqrt(power / power.sum()), 2)[:, None]
    weights = np.stack(
        [amplitudes * r.standard_normal((len(amplitudes), channels)) for r in random]
    )
    return FourierControl(torch.from_numpy(frequencies), torch.from_numpy(weights), mean, bound)


def grf_profile(
    random: list[np.random.Generator], x: Tensor, y: Tensor, *, period: float, length_scale: float
) -> Tensor:
    """A periodic field of zero mean on the grid (x, y), the same whatever the grid's resolution."""
    top = math.ceil(REACH * period / (2 * math.pi * length_scale))
    waves = 2 * math.pi / period * np.arange(-top, top + 1)
    power = np.exp(-(waves[:, None] ** 2 + waves**2) * length_scale**2 / 2)
    power[top, top] = 0
    noise = np.stack([r.standard_normal((*power.shape, 2)) @ [1, 1j] for r in random])
    along_x, along_y = (np.exp(1j * axis.numpy()[:, None] * waves) for axis in (x, y))
    return torch.from_numpy(
        (along_x @ (noise * np.sqrt(power / power.sum())) @ along_y.T).real.copy()
    )
