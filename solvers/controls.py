"""Controls: objects that give u(t) at any time, for each trajectory of a batch."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

# A function is followed by polynomials of this degree, to this share of its size.
DEGREE, ACCURACY = 7, 1e-11
# Halvings of a piece, after which it is taken to hold a jump; and the most pieces.
DEEPEST, MOST_PIECES = 36, 2**18


class Pieces(NamedTuple):
    """Controls as polynomials in the time since the latest knot, and constant before the first."""

    knots: np.ndarray  # (rows, pieces), of which each row has `lengths`
    coefficients: np.ndarray  # (powers from the highest, rows, pieces, channels)
    lengths: np.ndarray
    rows: np.ndarray  # for each trajectory


class Control(ABC):
    @abstractmethod
    def __call__(self, t: Tensor) -> Tensor:
        """u at float64 times (trajectories, n), as (trajectories, n, *grid, channels)."""

    @abstractmethod
    def take(self, rows: Tensor) -> "Control":
        """The controls of these trajectories."""

    def to(self, device: torch.device) -> "Control":
        """For times on this device."""
        return self

    def with_degree(self, degree: int) -> "Control":
        """The same samples under another interpolation, if the control is made of samples."""
        return self

    def jumps(self, t: Tensor) -> Tensor:
        """Where the control changes by a step at the times t."""
        return torch.zeros_like(t, dtype=torch.bool)

    def pieces(self, times: Tensor) -> Pieces:
        """For the compiled kernel, over the span of each trajectory's `times`."""
        return approximated(self, times, max(1, times.shape[1] // 16))


def approximated(control: Control, times: Tensor, fewest: int) -> Pieces:
    """Interpolants at Chebyshev's points, on pieces that are halved until they are accurate.

    All trajectories are cut at the same shares of their spans, at first in `fewest` pieces.
    """
    nodes = (1 - np.cos(np.pi * np.arange(DEGREE + 1) / DEGREE)) / 2
    to_powers = np.linalg.inv(np.vander(nodes))
    first, span = times[:, :1].numpy(), (times[:, -1:] - times[:, :1]).numpy()
    left, width, size, done = np.arange(fewest) / fewest, 1 / fewest, 1e-300, []
    for depth in range(DEEPEST + 1):
        shares = (left[:, None] + width * nodes).ravel()
        values = control(torch.from_numpy(first + span * shares)).numpy()
        values = values.reshape(len(times), len(left), DEGREE + 1, -1)
        size = np.maximum(size, np.abs(values).max((0, 1, 2)))
        powers = np.einsum("pk,rikc->pric", to_powers, values - values[:, :, :1])
        powers[-1] = values[:, :, 0]
        # The last Chebyshev coefficient is about a hundred times the error.
        rough = (np.abs(powers[0]) / 2 ** (2 * DEGREE - 1) > 100 * ACCURACY * size).any((0, 2))
        if depth == DEEPEST or 2 * rough.sum() * len(times) > max(MOST_PIECES, times.numel()):
            rough[:] = False
        scale = np.where(span > 0, span * width, 1.0) ** np.arange(DEGREE, -1, -1)[:, None, None]
        done.append((left[~rough], (powers / scale[..., None])[:, :, ~rough]))
        width /= 2
        left = np.concatenate([left[rough], left[rough] + width])
        if len(left) == 0:
            break
    left = np.concatenate([shares for shares, _ in done])
    order, count = left.argsort(), len(times)
    coefficients = np.concatenate([powers for _, powers in done], 2).take(order, 2)
    return Pieces(
        first + span * left[order], coefficients, np.full(count, len(left)), np.arange(count)
    )


class NoControl(Control):
    def __call__(self, t: Tensor) -> Tensor:
        return t.new_zeros(*t.shape, 0)

    def pieces(self, times: Tensor) -> Pieces:
        nothing = np.zeros((1, 1, 1, 0))
        return Pieces(np.zeros((1, 1)), nothing, np.zeros(1, int), np.zeros(len(times), int))

    def take(self, rows: Tensor) -> Self:
        return self


@dataclass(frozen=True)
class FourierControl(Control):
    """u = mean + a Fourier series in t, squashed to ±`bound` about the mean."""

    frequencies: Tensor  # (modes,)
    weights: Tensor  # (trajectories, 2 × modes, channels): the cosines', then the sines'
    mean: float = 0.0
    bound: float | None = None

    def __call__(self, t: Tensor) -> Tensor:
        shared = bool((t == t[:1]).all())
        parts = []
        for block in (t[:1] if shared else t).split(max(1, 2**14 // (1 if shared else len(t))), 1):
            angle = block[..., None] * self.frequencies
            parts.append(torch.cat([angle.cos(), angle.sin()], -1) @ self.weights)
        wave = torch.cat(parts, 1)
        return self.mean + (wave if self.bound is None else self.bound * (wave / self.bound).tanh())

    def take(self, rows: Tensor) -> Self:
        return replace(self, weights=self.weights[rows.to(self.weights.device)])

    def to(self, device: torch.device) -> Self:
        return replace(
            self, frequencies=self.frequencies.to(device), weights=self.weights.to(device)
        )


@dataclass(frozen=True)
class SeparableControl(Control):
    """u(x, t) = profile(x) + signal(t), with profiles of (trajectories, *grid, channels)."""

    profile: Tensor
    signal: Control

    def __call__(self, t: Tensor) -> Tensor:
        signal = self.signal(t)
        signal = signal.view(*t.shape, *[1] * (self.profile.ndim - 2), signal.shape[-1])
        return self.profile[:, None] + signal

    def take(self, rows: Tensor) -> "SeparableControl":
        return SeparableControl(self.profile[rows.to(self.profile.device)], self.signal.take(rows))

    def to(self, device: torch.device) -> "SeparableControl":
        return SeparableControl(self.profile.to(device), self.signal.to(device))

    def with_degree(self, degree: int) -> "SeparableControl":
        signal = self.signal.with_degree(degree)
        return self if signal is self.signal else SeparableControl(self.profile, signal)

    def jumps(self, t: Tensor) -> Tensor:
        return self.signal.jumps(t)


class SampledControl(Control):
    """Splines through `values` (trajectories, samples, *grid, channels), held beyond their ends.

    Degree 0 holds each sample until the next. A channel that moves only by isolated steps is held
    whatever the degree, since a spline would ring there. Samples past `lengths` are padding.
    """

    def __init__(self, times: Tensor, values: Tensor, lengths: Tensor, degree: int = 3) -> None:
        self._times, self._values, self._lengths = (
            times.cpu().contiguous(),
            values.cpu(),
            lengths.cpu().contiguous(),
        )
        self._degree = degree
        self._rows, self._alike = torch.arange(len(times)), bool((times == times[:1]).all())
        self._tables: dict[tuple[int, torch.device], tuple[Tensor, ...]] = {}  # for all copies
        self._splines: dict[int, Tensor] = {}  # likewise
        moves = (self._values[:, 1:] != self._values[:, :-1]).flatten(2)
        after_move = (moves[:, 1:] & moves[:, :-1]).count_nonzero((0, 1))
        self._stepped = after_move <= 0.25 * moves.count_nonzero((0, 1))

    def __call__(self, t: Tensor) -> Tensor:
        t, rows = t.contiguous(), self._rows[:, None]
        if (self._degree, t.device) not in self._tables:
            # Whole-number keys find each trajectory's interval in one search, without rounding.
            levels, ranks = self._times.unique(return_inverse=True)
            keys = (ranks + torch.arange(len(ranks))[:, None] * len(levels)).flatten()
            tables = (levels, keys, self._times, self._lengths, self._spline)
            self._tables[self._degree, t.device] = tuple(part.to(t.device) for part in tables)
        levels, keys, times, lengths, spline = self._tables[self._degree, t.device]
        # Trajectories that are sampled alike, and asked alike, share one search.
        shared = self._alike and bool((t == t[:1]).all())
        asked, row = (t[:1], rows[:1]) if shared else (t, rows)
        rank = (torch.searchsorted(levels, asked, right=True) - 1).clamp(min=0)
        found = torch.searchsorted(keys, rank + row * len(levels), right=True) - 1
        sample = (found - row * times.shape[1]).clamp(min=0).minimum(lengths[row] - 1)
        elapsed = (asked - times[row, sample]).clamp(min=0)[..., None]
        place = (rows * times.shape[1] + sample).flatten()
        value = None
        for coefficients in spline.flatten(1, 2):
            term = coefficients.index_select(0, place).unflatten(0, t.shape)
            value = term if value is None else term.addcmul_(value, elapsed)
        assert value is not None
        return value.view(*t.shape, *self._values.shape[2:])

    def take(self, rows: Tensor) -> Self:
        other = copy(self)
        other._rows = self._rows[rows.to(self._rows.device)]
        return other

    def to(self, device: torch.device) -> Self:
        other = copy(self)
        other._rows = self._rows.to(device)
        return other

    def with_degree(self, degree: int) -> Self:
        other = copy(self)
        other._degree = degree
        return other

    def jumps(self, t: Tensor) -> Tensor:
        held = (self._stepped | (self._degree == 0)).to(t.device)
        if not held.any():
            return super().jumps(t)
        return (self(t) != self(torch.nextafter(t, t - 1))).flatten(2)[..., held].any(-1)

    def pieces(self, times: Tensor) -> Pieces:
        parts = (self._times, self._spline, self._lengths, self._rows.cpu())
        return Pieces(*(part.numpy() for part in parts))

    @property
    def _spline(self) -> Tensor:
        """Polynomials by interval, highest power first: (powers, rows, samples, values)."""
        if self._degree not in self._splines:
            self._splines[self._degree] = self._interpolate()
        return self._splines[self._degree]

    def _interpolate(self) -> Tensor:
        from scipy.interpolate import make_interp_spline

        values = self._values.flatten(2).double().numpy()
        powers = np.zeros((self._degree + 1, *values.shape))
        powers[-1] = values
        smooth = np.flatnonzero(~self._stepped.numpy())
        for rows in same_grid(self._times) if len(smooth) and self._degree else []:
            length, index = int(self._lengths[rows[0]]), rows.numpy()
            degree = max((k for k in (1, 3, 5) if k <= min(self._degree, length - 1)), default=0)
            knots = self._times[rows[0], :length].numpy()
            if degree:
                data = values[index, :length][..., smooth]
                spline = make_interp_spline(knots, data, degree, axis=1)
                for k in range(1, degree + 1):
                    where = np.ix_(index, np.arange(length - 1), smooth)
                    powers[-1 - k][where] = spline(knots[:-1], k) / np.prod(range(1, k + 1))
        return torch.from_numpy(powers)


@dataclass(frozen=True)
class DelayedControl(Control):
    """Further channels behind those of `own`: its `sources`, as they were `lags` earlier."""

    own: Control
    sources: tuple[int, ...]
    lags: tuple[float, ...]

    def __call__(self, t: Tensor) -> Tensor:
        pairs = zip(self.sources, self.lags, strict=True)
        earlier = (self.own((t - lag).clamp(min=0))[..., k, None] for k, lag in pairs)
        return torch.cat([self.own(t), *earlier], -1)

    def take(self, rows: Tensor) -> Self:
        return replace(self, own=self.own.take(rows))

    def to(self, device: torch.device) -> Self:
        return replace(self, own=self.own.to(device))

    def jumps(self, t: Tensor) -> Tensor:
        return self.own.jumps(t)


def from_samples(times: Tensor, values: Tensor, lengths: Tensor) -> Control:
    """The control through `values`, stored in its most compact form."""
    if values.shape[-1] == 0:
        return NoControl()
    if values.ndim == 3:
        return SampledControl(times, values, lengths)
    signal = values.flatten(2, -2)[:, :, 0].double()
    signal = signal - signal[:, :1]
    control = SeparableControl(values[:, 0].double(), SampledControl(times, signal, lengths))
    rounding = 1e-6 * float(values[:, :: -(-values.shape[1] // 16)].abs().max())
    for row in torch.arange(len(times)).split(1):
        if float((control.take(row)(times[row]) - values[row]).abs().max()) > rounding:
            return SampledControl(times, values, lengths)
    return control


def same_grid(times: Tensor) -> list[Tensor]:
    """The trajectories' indices, in groups that have identical times."""
    groups: dict[bytes, list[int]] = {}
    for row, values in enumerate(times.cpu().numpy()):
        groups.setdefault(values.tobytes(), []).append(row)
    return [torch.tensor(rows) for rows in groups.values()]
