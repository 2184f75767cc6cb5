"""Spectral operators on a periodic grid of one to three dimensions.

Fields are (..., *grid), with the grid last, and their spectra are real FFTs over it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A mode counts as excited from this share of the strongest one's amplitude, and this many times the
# noise's.
FAINT = 1e-6
ABOVE_NOISE = 1.3


class Operator(NamedTuple):
    """The derivative of these orders along the axes, of the field or of γ, where Δγ = −field."""

    orders: tuple[int, ...]
    inverse: bool = False

    def label(self, name: str, axes: Sequence[str]) -> str:
        suffix = "".join(axis * order for axis, order in zip(axes, self.orders, strict=True))
        return (f"γ[{name}]" if self.inverse else name) + (f"_{suffix}" if suffix else "")


def operators(dimensions: int, highest: int) -> list[Operator]:
    """Every derivative up to an order, mixed ones too, and in two dimensions the velocities."""
    every = itertools.product(range(highest + 1), repeat=dimensions)
    orders = sorted((o for o in every if 0 < sum(o) <= highest), key=lambda o: (sum(o), o[::-1]))
    velocities = [Operator(o, True) for o in orders if sum(o) == 1] if dimensions == 2 else []
    return [*map(Operator, orders), *velocities]


class Grid:
    def __init__(
        self, shape: Sequence[int], periods: Sequence[float], device: torch.device | None = None
    ) -> None:
        self.shape = tuple(shape)
        self.periods = tuple(periods)
        self.axes = tuple(range(-len(shape), 0))
        lines = [
            torch.fft.fftfreq(n, 1 / n, dtype=torch.float64, device=device).round() for n in shape
        ]
        lines[-1] = lines[-1][: shape[-1] // 2 + 1].abs()
        self.modes = torch.meshgrid(*lines, indexing="ij")
        self._symbols: dict[Operator, Tensor] = {}

    def coordinates(self) -> tuple[Tensor, ...]:
        lines = [
            torch.arange(n, dtype=torch.float64) * (p / n)
            for n, p in zip(self.shape, self.periods, strict=True)
        ]
        return torch.meshgrid(*lines, indexing="ij")

    def transform(self, field: Tensor) -> Tensor:
        return torch.fft.rfftn(field, dim=self.axes, norm="forward")

    def invert(self, spectrum: Tensor) -> Tensor:
        return torch.fft.irfftn(spectrum, self.shape, dim=self.axes, norm="forward")

    def symbol(self, *orders: int, inverse: bool = False) -> Tensor:
        """What the spectrum is multiplied by. The mean of γ is zero."""
        operator = Operator(orders, inverse)
        if operator not in self._symbols:
            waves = [2 * math.pi / p * k for k, p in zip(self.modes, self.periods, strict=True)]
            symbol = torch.ones_like(waves[0]) * 1j ** sum(orders)
            for wave, mode, n, order in zip(waves, self.modes, self.shape, orders, strict=True):
                # An odd derivative of the Nyquist mode is zero at every point of the grid.
                symbol = symbol * wave**order * ((2 * mode.abs() != n) | (order % 2 == 0))
            if inverse:
                square = torch.stack(waves).square().sum(0)
                symbol = torch.where(square > 0, symbol / square, 0)
            self._symbols[operator] = symbol
        return self._symbols[operator]

    def derivative(self, spectrum: Tensor, operator: Operator) -> Tensor:
        if any(operator.orders) or operator.inverse:
            spectrum = spectrum * self.symbol(*operator.orders, inverse=operator.inverse)
        return self.invert(spectrum)

    def within(self, band: Sequence[int]) -> Tensor:
        """Which modes are at most `band` along every axis."""
        inside = [mode.abs() <= k for mode, k in zip(self.modes, band, strict=True)]
        return torch.stack(inside).all(0)

    def band(self, field: Tensor) -> list[int]:
        """On each axis, the highest mode above the noise in (samples, channels, *grid)."""
        power = self.transform(field.double().nan_to_num()).abs().square().mean(0)
        band = []
        for axis, size in zip(self.axes, self.shape, strict=True):
            index = self.modes[axis].abs().long().flatten()
            zeros = power.new_zeros(len(power), size // 2 + 1)
            line = (zeros.index_add(1, index, power.flatten(1)) / index.bincount()).sqrt()
            tail = line[:, -max(2, size // 8) :]
            # A flat tail is noise. One that still falls is signal, which the grid cuts off.
            half = tail.shape[1] // 2
            chance = 1 / len(field) ** 0.5
            flat = tail[:, :half].mean(1) < 1.15 * tail[:, half:].mean(1) * (1 + 2 * chance)
            margin = ABOVE_NOISE + 3 * chance
            floor = (flat * margin * tail.mean(1)).maximum(FAINT * line[:, 1:].amax(1))
            excited = (line > floor[:, None]).any(0)
            band.append(
                max(1, int((excited * torch.arange(len(excited), device=line.device)).max()))
            )
        return band


def resample(field: Tensor, shape: Sequence[int]) -> Tensor:
    """The trigonometric interpolant of `field` at the points of another grid."""
    for axis, size in zip(range(-len(shape), 0), shape, strict=True):
        now = field.shape[axis]
        stride = -(-now // size)
        if stride * size != now:
            spectrum = torch.fft.rfft(field, dim=axis, norm="forward")
            if now % 2 == 0:  # the Nyquist mode becomes a pair
                spectrum.select(axis, -1).div_(2)
            field = torch.fft.irfft(spectrum, stride * size, dim=axis, norm="forward")
        field = field.unflatten(axis, (size, stride)).select(axis, 0)
    return field


def space_derivative(
    field: Tensor,
    periods: Sequence[float],
    orders: Sequence[int],
    *,
    inverse_laplacian: bool = False,
) -> Tensor:
    """A derivative of any order of a periodic field, whose last `len(periods)` axes are the grid.

    With `inverse_laplacian` it is the derivative of γ, where Δγ = −field less its mean.
    """
    grid = Grid(field.shape[-len(periods) :], periods, field.device)
    symbol = grid.symbol(*orders, inverse=inverse_laplacian)
    return grid.invert(grid.transform(field.double()) * symbol).to(field.dtype)
