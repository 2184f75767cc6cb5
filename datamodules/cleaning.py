"""Sets aside the cells of a user's file that are no measurements, and unwraps its angles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules import outliers
from datamodules.series import Series
from datamodules.trajectories import Trajectories

# Whatever is found, a state keeps this many values.
FEWEST_KEPT = 8
# Noise that is added after the wrapping takes an angle this share of a turn beyond its range.
OVERSHOOT = 0.05
# Places that a note names.
MOST_NAMED = 6

# A state's place, and the lower end and the length of the turn that it is given in.
Wrap = tuple[int, float, float]
# A state's place, and a value at which its sensor saturates.
Limit = tuple[int, float]


class Findings(NamedTuple):
    notes: tuple[str, ...] = ()
    wraps: tuple[Wrap, ...] = ()
    limits: tuple[Limit, ...] = ()


def cleaned(
    data: Trajectories,
    masks: bool = True,
    wraps: Sequence[Wrap] | None = None,
    saturates: bool = False,
    cusps: bool = True,
) -> tuple[Trajectories, Findings]:
    """`data` itself if nothing is found.

    Args:
        data: As read.
        masks: Whether cells may be set aside.
        wraps: Those of a fitted model, for new data. Then none are sought.
        saturates: Whether the cells at a sensor's limit are set aside too.
        cusps: Whether trajectories may well start in one, as those with memory do.
    """
    if data.grid:
        return data, Findings()
    states = data.states.clone()
    moves = _control_moves(data)
    notes: list[str] = []
    turns: list[Wrap] = []
    limits: list[Limit] = []
    for state, name in enumerate(data.names.states):
        column = _Column(data, state)
        if masks and column.testable:
            pushed = moves[column.kept.rows, column.kept.samples].sum(-1) > 0
            column.drop(outliers.sentinels(column.kept, pushed), "sentinels or dropouts")
        if wraps is not None:
            column.turn = next((wrap[1:] for wrap in wraps if wrap[0] == state), None)
        elif turn := _turn(column.kept):
            column.turn = turn
            turns.append((state, *turn))
            unit = "degrees" if turn[1] == 360 else "radians"
            notes.append(f"{name!r} is an angle in {unit} that wraps, and was unwrapped.")
        if masks and column.testable:
            column.drop(
                _unprompted(column.kept, outliers.spikes(column.unwrapped, cusps), moves), "spikes"
            )
        if masks and column.testable and saturates:
            for limit in outliers.limits(column.kept, bool(data.names.controls)):
                limits.append((state, limit))
                saturated = np.flatnonzero(column.kept.values == limit)
                column.drop(saturated, f"the sensor's limit of {limit:g}")
        notes += column.notes
        found = column.unwrapped
        states[..., state] = math.nan
        states.numpy()[found.rows, found.samples, state] = found.values
    changed = notes or wraps
    findings = Findings(tuple(notes), tuple(turns), tuple(limits))
    return replace(data, states=states) if changed else data, findings


class _Column:
    """A state's samples, as they are thinned out."""

    def __init__(self, data: Trajectories, state: int) -> None:
        self.kept = Series.of(data, state)
        self.turn: tuple[float, float] | None = None
        self.notes: list[str] = []
        self._name = data.names.states[state]
        self._several = len(data) > 1

    @property
    def testable(self) -> bool:
        return self.kept.size > FEWEST_KEPT

    @property
    def unwrapped(self) -> Series:
        return _unwrapped(self.kept, self.turn[1]) if self.turn else self.kept

    def drop(self, places: np.ndarray, reason: str) -> None:
        if len(places) == 0 or self.kept.size - len(places) < FEWEST_KEPT:
            return
        cells = f"{len(places)} cell{'s' * (len(places) > 1)}"
        where = rows_text(self.kept.rows[places], self.kept.samples[places], self._several)
        self.notes.append(f"Set aside {cells} of {self._name!r} as {reason}: {where}.")
        self.kept = self.kept.take(np.delete(np.arange(self.kept.size), places))


def rows_text(rows: np.ndarray, samples: np.ndarray, several: bool) -> str:
    """Such as "rows 4, 10 to 12". They count from 1 within each trajectory."""
    breaks = np.flatnonzero((np.diff(samples) != 1) | (np.diff(rows) != 0)) + 1
    named = []
    for first, end in zip([0, *breaks[:MOST_NAMED]], [*breaks, len(rows)], strict=False):
        text = f"{samples[first] + 1}" + f" to {samples[end - 1] + 1}" * int(end - first > 1)
        named.append(text + f" of trajectory {rows[first] + 1}" * several)
    more = " and more" * (len(named) > MOST_NAMED)
    return f"row{'s' * (len(rows) > 1)} {', '.join(named[:MOST_NAMED])}{more}"


def _control_moves(data: Trajectories) -> np.ndarray:
    """(trajectories, samples, controls): where a control has jumped, at a sample or just before."""
    steps = data.control.with_degree(0)(data.times).diff(dim=1).abs().numpy()
    if steps.size == 0:
        return np.zeros((*data.times.shape, len(data.names.controls)), bool)
    jumps = np.pad(steps > outliers.JUMP * np.median(steps, (0, 1)), [(0, 0), (1, 0), (0, 0)])
    return jumps | np.roll(jumps, 1, 1)


def _unprompted(series: Series, places: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Without those that follow a control's jumps so often that they are the response to it."""
    if len(places) == 0:
        return places
    after = moves[series.rows[places], series.samples[places]]
    jumps = (moves[:, 1:] & ~moves[:, :-1]).sum((0, 1))
    response = (after & (3 * after.sum(0) >= jumps)).any(-1)
    before_first_dose = (series.samples[places] == 0) & moves[series.rows[places], 1].any(-1)
    return places[~(response | before_first_dose)]


def _unwrapped(series: Series, period: float) -> Series:
    """Each trajectory keeps its first value."""
    turns = np.append(0, np.nan_to_num(series.steps[:-1] / period).round().cumsum())[: series.size]
    first, _ = series.span(series.rows)
    return series._replace(values=series.values - period * (turns - turns[first]))


def _turn(series: Series) -> tuple[float, float] | None:
    """The range of an angle that wraps: it stays inside, and its jumps are whole turns."""
    if series.size < FEWEST_KEPT:
        return None
    if not (abs(series.steps) > math.pi).any():
        return None
    # A spike is two jumps, and either may happen to be a turn.
    series = series.take(np.delete(np.arange(series.size), outliers.spikes(series)))
    least = np.quantile(series.values, 0.02)
    for period in (2 * math.pi, 360.0):
        low = -period / 2 if least < -OVERSHOOT * period else 0.0
        inside = abs(series.values - low - period / 2) < (0.5 + OVERSHOOT) * period
        jumps = np.flatnonzero(abs(series.steps) > period / 2)
        jumps = jumps[inside[jumps] & inside[jumps + 1]]
        if inside.mean() > 0.98 and len(jumps):
            before = np.nan_to_num(abs(series.roughness()[jumps]))
            after = np.nan_to_num(abs(_unwrapped(series, period).roughness()[jumps]))
            if np.median(after) < np.median(before) / 5:
                return low, period
    return None


def wrapped(states: Tensor, wraps: Sequence[Wrap]) -> Tensor:
    """With angles in the range that the file has them in."""
    states = states.clone() if wraps else states
    for state, low, period in wraps:
        states[..., state] = low + torch.remainder(states[..., state] - low, period)
    return states


def at_limits(data: Trajectories, limits: Sequence[Limit]) -> Tensor:
    """Shaped like the states: 1 at an upper limit, −1 at a lower one, and 0 elsewhere."""
    sides = torch.zeros_like(data.states)
    for state, limit in limits:
        values = data.states[..., state]
        sides[..., state][values == limit] = 1.0 if limit > values.nanmean() else -1.0
    return sides
