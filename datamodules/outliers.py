"""Finds the samples of one state that are no measurement of it. No model is needed."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from datamodules.series import MEDIAN_DEVIATION, Series, deviation

# A spike is this many deviations of the noise, which a normal one never is.
SPIKE = 5.5
# It is this many times what its neighbours are off by, which a corner or a step is not.
ABRUPT = 3.0
# It is this share of the state's range at least. A smaller one hardly pulls a fit.
VISIBLE = 0.01
# More samples in a row than this that are off to one side are a transient.
LONGEST_SPIKE = 2
# The size that nine tenths of normal noise stays below, in deviations.
NORMAL_90 = 1.645
# Samples that share one estimate of the noise, and rounds that uncover spikes beside spikes.
BLOCK, ROUNDS = 32, 4
# In ranges of the other values: how far off a repeated value is a code, and a lone end is wrong.
FAR, VERY_FAR = 3, 20
# Equal values in a row that make a plateau, and the ordinary steps that make a jump.
PLATEAU, JUMP = 3, 8


def _noise(roughness: np.ndarray) -> np.ndarray:
    """At each sample: the largest estimate of its block, the next ones, and the whole series."""
    overall = deviation(roughness)
    count = len(roughness) // BLOCK
    if count < 2:
        return np.full(len(roughness), overall)
    blocks = np.nan_to_num(abs(roughness[: count * BLOCK])).reshape(count, BLOCK)
    own = np.pad(np.median(blocks, 1) / MEDIAN_DEVIATION, 1)
    nearby = sliding_window_view(own, 3).max(1).clip(min=overall)
    return nearby.take(np.arange(len(roughness)) // BLOCK, mode="clip")


def _suspects(series: Series, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Leaves out the roughest samples, in rounds. Also gives the roughness of the others."""
    kept = np.arange(series.size)
    roughness = series.roughness()
    noise = _noise(roughness)
    for _ in range(ROUNDS):
        size = np.nan_to_num(abs(roughness))
        if size.max(initial=0) <= least:
            break
        # Near an end, samples share their neighbours and so their roughness. The furthest out wins.
        others = series.take(kept)
        middle = np.median(others.values.take(others.around(2), mode="clip"), 0)
        off = abs(others.values - middle)
        size *= 1 + 1e-6 * off / (off + size + 1e-300)
        peak = size >= sliding_window_view(np.pad(size, 2), 5).max(1)
        worst = peak & (size > SPIKE * noise[kept]) & (size > least)
        worst[1:] &= ~worst[:-1]
        if not worst.any():
            break
        kept = kept[~worst]
        roughness = series.take(kept).roughness()
    return kept, roughness


@np.errstate(all="ignore")
def spikes(series: Series, cusps: bool = True) -> np.ndarray:
    """The places of samples that leave the course of their neighbours, which then goes on.

    A quick transient at a trajectory's start looks the same. It is kept unless it is very far off,
    or unless most trajectories have none and are not expected to start in `cusps`.
    """
    extent = float(np.ptp(np.quantile(series.values, [0.02, 0.98])))
    kept, roughness = _suspects(series, VISIBLE * extent / 2)
    places = np.setdiff1d(np.arange(series.size), kept, assume_unique=True)
    if len(places) == 0:
        return places
    others = series.take(kept)
    suspects = series.take(places)
    after = np.searchsorted(kept, places)
    first, end = others.span(suspects.rows)
    around = np.maximum(first, np.minimum(after - 2, end - 4)) + np.arange(4)[:, None]
    misses, gain = others.misses(around, suspects)
    nearby = np.nan_to_num(abs(roughness)).take(around, mode="clip").max(0)
    # The roughness of sparse samples is not noise, and has heavier tails.
    tails = np.quantile(np.nan_to_num(abs(roughness)), 0.9) / NORMAL_90
    noise = _noise(roughness).take(after, mode="clip").clip(min=tails)
    found = abs(misses) > gain * np.maximum(SPIKE * noise, ABRUPT * nearby)
    found &= abs(misses) > VISIBLE * extent
    # At a step or a corner, the line from one side meets the sample.
    for nodes in (np.stack([after - 1, after - 2]), np.stack([after, after + 1])):
        line = np.array(others.misses(nodes, suspects))
        off, gain = np.where(np.isnan(line), others.misses(nodes[:1], suspects), line)
        found &= ~(off * np.sign(misses) < np.maximum(abs(misses), SPIKE * gain * noise) / 2)
    opening = found & (after == first)
    lone = opening & (kept.take(after, mode="clip") == places + 1)
    lone &= places == series.span(suspects.rows)[0]
    rare = not cusps and 4 * opening.sum() <= len(np.unique(series.rows))
    found &= ~opening | (lone & rare) | (abs(misses) > VERY_FAR * np.ptp(others.values))
    places = places[found]
    apart = (np.diff(places) > 1) | (np.diff(np.sign(misses[found])) != 0)
    run = np.append(0, apart.cumsum())[: len(places)]
    return places[np.bincount(run)[run] <= LONGEST_SPIKE]


def plateaus(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """The first place and the end of each run of equal values, lone ones included."""
    ends = np.flatnonzero(series.steps != 0) + 1
    return np.append(0, ends[:-1]), ends


def codes(series: Series) -> list[float]:
    """Extreme values, such as 9999, that lie far from all others."""
    levels = np.unique(series.values)
    if len(levels) < 6:
        return []
    extent = levels[-2] - levels[1]
    later = series.values[1:][np.diff(series.rows) == 0]  # many runs may share a start
    found = []
    for value, nearest in (levels[:2], levels[:-3:-1]):
        count = np.count_nonzero(later == value)
        if count and abs(value - nearest) > extent * (FAR if count > 1 else VERY_FAR):
            found.append(float(value))
    return found


@np.errstate(invalid="ignore")
def sentinels(series: Series, pushed: np.ndarray) -> np.ndarray:
    """The places of codes, and of plateaus that the state jumps to or from for no reason.

    `pushed` says at which places a control has just moved abruptly.
    """
    steps = np.pad(abs(series.steps), 2, constant_values=np.nan)
    if not (steps > 0).any():
        return np.empty(0, int)
    usual = np.median(steps[steps > 0])
    starts, ends = plateaus(series)
    # The step into place k is steps[k + 1].
    entered = steps[starts + 1] > JUMP * np.fmax(steps[starts], usual)
    left = steps[ends + 1] > JUMP * np.fmax(steps[ends + 2], usual)
    unexplained = (entered & ~pushed[starts]) | (left & ~pushed.take(ends, mode="clip"))
    values = series.values[starts]
    bordered = np.isfinite(steps[starts + 1]) | np.isfinite(steps[ends + 1])
    coded = np.isin(values, codes(series)) & bordered & (unexplained | (values != 0))
    wrong = coded | (unexplained & (ends - starts >= PLATEAU))
    return np.flatnonzero(wrong.repeat(ends - starts))


def limits(series: Series, driven: bool) -> list[float]:
    """The values at which the sensor saturates: extremes that the state runs into at speed.

    Zero is the floor of any amount, and no limit. A state that is not `driven` cannot leave a
    rest either, so there a departure counts as an arrival does.
    """
    starts, ends = plateaus(series)
    found = []
    for limit in {float(series.values.min()), float(series.values.max())} - {0.0}:
        stays = (series.values[starts] == limit) & (ends - starts >= PLATEAU)
        free = series.take(series.values != limit)
        if not stays.any() or free.size < 2 * PLATEAU:
            continue
        levels = np.unique(free.values)
        rounded = 1 < len(levels) < 0.9 * free.size
        quantum = np.diff(levels).min() if rounded else 0.0
        noise = deviation(free.roughness())
        least = max(SPIKE * noise, 3 * quantum, VISIBLE * float(np.ptp(series.values)))
        edges = [(starts[stays], -1)] + [(ends[stays] - 1, 1)] * (not driven)
        if any(_runs_into(series, places, way, least) for places, way in edges):
            found.append(limit)
    return sorted(found)


def _runs_into(series: Series, edges: np.ndarray, way: int, least: float) -> bool:
    """Twice as far from a plateau, a line is twice as far off, and a soft landing four times."""
    reaches = way * np.array([2, 4, 8, 16, 32, 64])[:, None]
    first, end = series.span(series.rows[edges])
    inside = (edges + 2 * reaches >= first) & (edges + 2 * reaches < end)
    near, far = (
        abs(series.values.take(edges + k * reaches, mode="clip") - series.values[edges])
        for k in (1, 2)
    )
    # Only the nearest reach that stands out from the noise tells how the state arrives.
    clear = inside & (near > least)
    return bool((clear & (clear.cumsum(0) == 1) & (far < 3 * near)).any())
