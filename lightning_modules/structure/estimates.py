"""First estimates of poles and dead times, by linear algebra on samples that are made even."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from lightning_modules.fitting.record import Record

# Samples are averaged over these many steps: dense, noisy ones hide the slow poles.
STRIDES = (1, 4, 16)
# Samples of the past and of the future in a subspace estimate, at most and at least.
HORIZON = 16
SHORTEST_HORIZON = 3
# The outputs' lags in the regression that looks for dead times, and the most steps of one.
MEMORY = 4
MOST_LAGS = 40
# A gap of up to so many steps is bridged by a line.
BRIDGED = 5
# A share of the variance that is below any noise, and above rounding.
RIDGE = 1e-11


class Estimate(NamedTuple):
    """`poles` are for each order that the samples allow, and `lags` for each control."""

    poles: dict[int, list[complex]]
    lags: np.ndarray


def estimates(record: Record) -> Iterator[Estimate]:
    """For a record of one output: at each stride, without dead times and with them."""
    for stride in STRIDES:
        step = stride * max(record.step, record.span / (4 * record.truth.shape[1]))
        table = _even(record, step, stride)
        prompt = np.zeros(table.shape[-1] - 1, int)
        yield Estimate(_subspace_poles(table, step), step * prompt)
        if (lags := _dead_times(table) * ~record.doses).any():
            for column, lag in enumerate(lags.tolist(), 1):
                table[:, lag:, column] = table[:, : table.shape[1] - lag, column].copy()
                table[:, :lag, column] = math.nan
            yield Estimate(_subspace_poles(table, step), step * lags)


def _even(record: Record, step: float, stride: int) -> np.ndarray:
    """The output and then the controls, standardised, as (windows, steps, columns)."""
    times = record.windows.times.numpy()
    count = int(record.span / step + 1e-6) + 1
    grid = times[:, :1] + step / stride * (np.arange(count * stride) + 1e-6)
    output = np.full(grid.shape, math.nan)
    for row, truth in enumerate(record.truth[..., 0]):
        seen = times[row, np.isfinite(truth)]
        if len(seen) > 1:
            gaps = np.diff(seen, prepend=-math.inf, append=math.inf)[seen.searchsorted(grid[row])]
            values = np.interp(grid[row], seen, truth[np.isfinite(truth)])
            output[row] = np.where(gaps <= BRIDGED * step / stride + step, values, math.nan)
    controls = record.windows.control(torch.from_numpy(grid)).numpy()
    own = record.output_scaling
    given = record.control_scaling
    parts = [
        (output[..., None] - own.centre) / own.spread,
        (controls - given.centre) / given.spread,
    ]
    return np.concatenate(parts, -1).reshape(len(grid), count, stride, -1).mean(2)


def _stretches(table: np.ndarray, length: int) -> np.ndarray:
    """All of this length, as (stretches, columns, length)."""
    if table.shape[1] < length:
        return np.zeros((0, table.shape[-1], length))
    return sliding_window_view(table, length, 1).reshape(-1, table.shape[-1], length)


def _dead_times(table: np.ndarray) -> np.ndarray:
    """The steps by which each control is best delayed in an ARX model with two of its lags."""
    count = table.shape[-1] - 1
    most = min(MOST_LAGS, table.shape[1] // 5)
    lags = np.zeros(count, int)
    past = _stretches(table, most + MEMORY + 1)[..., ::-1]
    rows = np.column_stack([past[:, 0, : MEMORY + 1], np.ones(len(past))])
    rows = np.column_stack([rows, *past[:, 1:, 1 : most + 2].swapaxes(0, 1)])
    rows = rows[np.isfinite(rows).all(1)]
    if len(rows) < 4 * (MEMORY + 2 * count) or most < 2:
        return lags
    gram = rows.T @ rows + RIDGE * len(rows) * np.eye(rows.shape[1])
    firsts = MEMORY + 2 + (most + 1) * np.arange(count)

    def loss(lags: np.ndarray) -> float:
        kept = [*range(MEMORY + 2), *(firsts + lags), *(firsts + lags + 1)]
        return 1 / np.linalg.inv(gram[np.ix_(kept, kept)])[0, 0]

    for column in [*range(count)] * min(count, 2):
        tried = np.tile(lags, (most, 1))
        tried[:, column] = np.arange(most)
        lags = min(tried, key=loss)
    return lags


def _explained(targets: np.ndarray, table: np.ndarray) -> np.ndarray:
    """By standardised columns, which may repeat one another."""
    gram = table.T @ table + RIDGE * len(table) * np.eye(table.shape[1])
    return table @ np.linalg.solve(gram, table.T @ targets)


def _subspace_poles(table: np.ndarray, step: float) -> dict[int, list[complex]]:
    """What the past tells of the future, beyond the future's controls, spans the free responses.

    The matrix that shifts those by one step has the poles (Verhaegen 1994).
    """
    for horizon in range(HORIZON, SHORTEST_HORIZON - 1, -1):
        stretches = _stretches(table, 2 * horizon)
        stretches = stretches[np.isfinite(stretches).all((1, 2))]
        if len(stretches) >= 3 * horizon * table.shape[-1]:
            break
    else:
        return {}
    count = len(stretches)
    known = np.column_stack([np.ones(count), stretches[:, 1:, horizon:].reshape(count, -1)])
    rest = np.column_stack([stretches[..., :horizon].reshape(count, -1), stretches[:, 0, horizon:]])
    rest -= _explained(rest, known)
    past = rest[:, :-horizon]
    future = rest[:, -horizon:]
    told = _explained(future, past)
    responses = np.linalg.eigh(told.T @ told)[1][:, ::-1]
    shifts = (np.linalg.lstsq(responses[:-1, :k], responses[1:, :k])[0] for k in range(1, horizon))
    return {len(shift): _continuous(np.linalg.eigvals(shift), step) for shift in shifts}


def _continuous(multipliers: np.ndarray, step: float) -> list[complex]:
    """Stable poles. A negative multiplier has none of its own, and becomes a fast one."""
    multipliers = multipliers.astype(complex)
    multipliers[(multipliers.imag == 0) & (multipliers.real < 0.1)] = 0.1
    logarithms = np.log(multipliers) / step
    return [complex(-abs(value.real), value.imag) for value in logarithms]
