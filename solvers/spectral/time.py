"""Time derivatives of sampled trajectories: cut in records, fitted by Fourier series, rejoined."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solvers.spectral.local import mend_quiet_parts
from solvers.spectral.series import Fit, fit_even, fit_uneven

Scheme = Literal["fourier", "periodic", "central"]

# Samples in a record. Longer stretches are covered by records that overlap by a quarter.
EVEN_RECORD = 2048
UNEVEN_RECORD = 96
# A step this many times all of its neighbours is a gap, which no record crosses.
GAP = 20


class _Record(NamedTuple):
    row: int
    start: int
    first_kept: int
    end_kept: int


def time_derivative(
    y: Tensor, t: Tensor, *, cutoff: int | None = None, continuation: bool = True
) -> Tensor:
    """dy/dt along axis 0, from a Fourier series that is also right where y is not periodic.

    Args:
        y: Samples, (len(t), ...). Each entry of the last axis gets its own smoothing.
        t: Increasing times. They need not be even.
        cutoff: The highest mode K kept on even times. By default the data choose it, so that
            noise is left out.
        continuation: False gives the plain real FFT, which assumes that y is periodic.
    """
    y = torch.as_tensor(y)
    t = torch.as_tensor(t, dtype=torch.float64)
    if t.ndim != 1 or len(t) < 2 or y.shape[:1] != t.shape or not bool((t.diff() > 0).all()):
        raise ValueError("t must hold two or more increasing times, one for each row of y")
    even = torch.linspace(float(t[0]), float(t[-1]), len(t), dtype=t.dtype, device=t.device)
    rounding = min(2.4e-7 * float(t.abs().max()), 0.02 * float(even[1] - even[0]))
    if bool((t == t.float()).all()) and float((t - even).abs().max()) <= rounding:
        t = even  # even times that have been through float32
    shaped = y.reshape(1, len(t), -1, y.shape[-1] if y.ndim > 1 and y.shape[-1] <= 16 else 1)
    scheme: Scheme = "fourier" if continuation else "periodic"
    fit = smooth(shaped.double(), (t - t[0]).to(y.device)[None], cutoff=cutoff, scheme=scheme)
    return fit.rates.reshape(y.shape).to(y.dtype if y.is_floating_point() else torch.float64)


def smooth(
    y: Tensor,
    times: Tensor,
    kinks: Tensor | None = None,
    *,
    cutoff: int | None = None,
    scheme: Scheme = "fourier",
) -> Fit:
    """Fit y (trajectories, samples, points, channels), NaN where missing, at `times`.

    A repeated time marks padding. No record crosses a sample that is marked in `kinks`, and the
    rate there is the one after it. Samples that no record covers are NaN, with no trust.
    """
    values = torch.full_like(y, math.nan)
    rates = torch.full_like(y, math.nan)
    trust = y.new_zeros(*times.shape, 1, y.shape[-1])
    summary = y.new_zeros(2, y.shape[-1])
    total = 0
    whole = scheme != "fourier" or cutoff is not None
    for (length, regular), records in _records(y, times, None if whole else kinks, whole).items():
        row, start, first, end = torch.tensor(records, device=y.device).T
        sample = start + torch.arange(length, device=y.device)[:, None]
        fit = _fit(y[row, sample], times[row, sample], regular, cutoff, scheme)
        kept = (sample >= first) & (sample < end)
        where = (row.expand_as(sample)[kept], sample[kept])
        values[where], rates[where], trust[where] = (part[kept] for part in fit[:3])
        summary += torch.stack([fit.band, fit.error.nan_to_num(0, 0)]) * len(where[0])
        total += len(where[0])
    return Fit(
        values, rates, trust * rates.isfinite().all(2, keepdim=True), *summary / max(total, 1)
    )


def _records(
    y: Tensor, times: Tensor, kinks: Tensor | None, whole: bool
) -> dict[tuple[int, bool], list[_Record]]:
    """Records, grouped by their length and by whether the FFT applies to them."""
    groups = defaultdict(list)
    complete = y.isfinite().flatten(2).all(-1).cpu().numpy()
    marks = np.zeros_like(complete) if kinks is None else kinks.cpu().numpy()
    for row, steps in enumerate(times.diff().cpu().numpy()):
        for first, last in _stretches(steps, marks[row]):
            regular = bool(complete[row, first : last + 1].all()) and _regular(steps[first:last])
            length = last + 1 - first
            size = length if whole and regular else EVEN_RECORD if regular else UNEVEN_RECORD
            if length <= size:
                groups[length, regular].append(_Record(row, first, first, last + 1))
                continue
            count = math.ceil((length - size) / (0.75 * size)) + 1
            starts = np.linspace(first, last + 1 - size, count).round().astype(int).tolist()
            seams = [(a + size + b) // 2 for a, b in pairwise(starts)]
            for bounds in zip(starts, [first, *seams], [*seams, last + 1], strict=True):
                groups[size, regular].append(_Record(row, *bounds))
    for (length, _), records in groups.items():
        for index, record in enumerate(records):
            last = record.start + length - 1
            if marks[record.row, last] and record.end_kept > last:
                records[index] = record._replace(end_kept=last)
    return groups


def _stretches(steps: np.ndarray, kinks: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first and last sample of each run between gaps, kinks and padding."""
    around = np.pad(steps, 4)
    neighbour = np.maximum.reduce([around[k : k + len(steps)] for k in range(9) if k != 4])
    usable = (steps > 0) & ((steps < GAP * neighbour) | (neighbour == 0))
    joins = usable[1:] & usable[:-1] & ~kinks[1:-1]
    firsts = np.flatnonzero(usable & ~np.append(False, joins))
    lasts = np.flatnonzero(usable & ~np.append(joins, False)) + 1
    return zip(firsts.tolist(), lasts.tolist(), strict=True)


def _regular(steps: np.ndarray) -> bool:
    """Whether the times are even, or smooth in the sample's number, as log spacing is."""
    if len(steps) < 8:
        return len(steps) < 2 or bool(np.ptp(steps) <= 1e-6 * steps[0])
    return bool(np.abs(np.diff(np.log(steps), 3)).max() <= 1e-5)


def _fit(y: Tensor, t: Tensor, regular: bool, cutoff: int | None, scheme: Scheme) -> Fit:
    """Fit y (samples, records, points, channels) at t (samples, records)."""
    length, records, points, channels = y.shape
    columns = y.flatten(1, 2)
    trusted = y.new_ones(length, records, 1, channels)
    nothing = y.new_zeros(channels)
    if length == 2:  # all that two samples give is the slope at their midpoint
        slope = y.diff(dim=0) / t.diff(dim=0)[..., None, None]
        return Fit(
            y.mean(0).expand_as(y),
            slope.expand_as(y),
            trusted,
            nothing + 1,
            y.diff(dim=0).flatten(0, 2).square().mean(0).sqrt() / 8,
        )
    if scheme == "central":
        rates = torch.gradient(y, dim=0)[0] / torch.gradient(t, dim=0)[0][..., None, None]
        return Fit(y, rates, trusted, nothing + 1, nothing)
    if not regular:
        fit = fit_uneven(columns, t.repeat_interleave(points, 1))
        trust = fit.trust.reshape(y.shape).amin(2, keepdim=True)
        rates = fit.rates.reshape(y.shape)
    else:
        fit = fit_even(columns, cutoff, scheme == "fourier")
        steps = t.diff(dim=0)
        pace = steps.mean(0, keepdim=True)
        if not torch.allclose(steps, pace, rtol=1e-6, atol=0):
            pace = _pace(steps)
        trust = trusted * fit.trust[:, :, None]
        rates = fit.rates.reshape(y.shape) / pace[..., None, None]
    values = fit.values.reshape(y.shape)
    if scheme == "fourier" and cutoff is None:
        values, rates = mend_quiet_parts(y, t, values, rates, regular)
    return Fit(values, rates, trust, *fit[3:])


def _pace(steps: Tensor) -> Tensor:
    """dt/dn at the samples, for steps that grow by a slowly changing ratio."""
    logs = steps.log()
    logs = torch.cat([2 * logs[:1] - logs[1:2], logs, 2 * logs[-1:] - logs[-2:-1]])
    return ((logs[1:] + logs[:-1]) / 2).exp() * torch.sinc(
        logs.diff(dim=0) * (0.5j / math.pi)
    ).real.reciprocal()
