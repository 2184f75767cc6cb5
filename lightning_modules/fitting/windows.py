"""The stretches of an ODE's data that a fit simulates: to shoot, and to validate."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from datamodules.base import Splits
from datamodules.events import eventful, events
from datamodules.splitting import aside, stretches, without
from datamodules.trajectories import Trajectories, evenly

# Validation runs side by side on this many windows of the trajectories, after this much history.
FEWEST_WINDOWS, MOST_WINDOWS, MOST_HISTORY = 8, 128, 32
# The shares of the longest possible run-up from which a held-out stretch is forecast.
RUN_UPS = (0.0, 0.5, 1.0)
# Samples that are searched for rare events, and the events that join the validation.
SEARCHED, MOST_EVENTS = 2**23, 8


def _share(
    data: Trajectories, length: int, overlap: int, most: int, first: Tensor | None = None
) -> Trajectories:
    """As `data.windows`, but a share of them does not pass over rare events."""
    every = data.windows(length, overlap, max(most, SEARCHED // length), first)
    return every if len(every) <= most else every.take(eventful(events(every).any((1, 2)), most))


def for_shooting(data: Trajectories, length: int, samples: int) -> Trajectories:
    """Each begins and ends on a sample that was observed."""
    most = max(FEWEST_WINDOWS, samples // min(length, data.times.shape[1]))
    windows = _share(data, length, 1, most)
    seen = windows.mask.flatten(2).any(-1)
    rows = torch.nonzero(seen.sum(1) > 1)[:, 0]
    if seen.all() or len(rows) == 0:
        return windows
    ends = (seen[rows] * (windows.index + 1)).amax(1)
    return windows.cut(rows, seen[rows].int().argmax(1), ends, context=1)


def staggered(data: Trajectories, window: int, history: int) -> Trajectories:
    """Few windows would reward a model that happens to suit their starts, so they overlap."""
    first = (data.context - history).clamp(min=0)
    scored = data.lengths - first
    copies = -(-FEWEST_WINDOWS // int((-(-scored // window)).sum()))
    rows = torch.arange(len(data)).repeat_interleave(copies)
    turn = torch.arange(copies).repeat(len(data))
    delay = turn * scored[rows].clamp(max=window) // (2 * copies)
    windows = _share(data.take(rows), window + history, history, MOST_WINDOWS, first[rows] + delay)
    return windows if len(windows) else data


def _untested(whole: Trajectories, held_out: Tensor) -> Tensor:
    """The samples with events of a kind that the held-out ones lack, and so could not confirm."""
    if whole.times.numel() > SEARCHED:
        return torch.zeros_like(whole.times, dtype=torch.bool)
    found = events(whole)
    return (found & ~(found & held_out[..., None]).any((0, 1))).any(-1)


def validating(splits: Splits) -> Trajectories:
    """The held-out trajectories, and a few others if only those have some rare event."""
    whole = splits.whole
    if (
        whole is None
        or splits.held_out is not None
        or len(splits.train) + len(splits.validation) != len(whole)
    ):
        return splits.validation
    rows = aside(whole, len(splits.validation))
    others = torch.nonzero(_untested(whole, rows[:, None]).any(1))[:, 0]
    rows[others[evenly(len(others), MOST_EVENTS)]] = True
    return whole.take(torch.nonzero(rows)[:, 0]) if len(others) else splits.validation


def into_held_out(
    splits: Splits, window: int, history: int, opening: int, strict: bool
) -> Trajectories:
    """Free runs that end in a record's held-out stretches, and are scored only there.

    Some start as far back as the stretch before, so that a short one still tests a long run. The
    first starts after the `opening` samples. Unless it is `strict`, rare events are scored too.
    """
    whole = splits.whole
    scored = splits.held_out
    assert whole is not None
    assert scored is not None
    runs = set()
    previous: dict[int, int] = {}
    for row, first, last in torch.stack(stretches(scored), 1).tolist():
        earliest = previous.get(row, min(opening, first))
        previous[row] = last
        edges = np.linspace(first, last, 1 + math.ceil((last - first) / window)).astype(int)
        for start, end in pairwise(edges.tolist()):
            run_up = max(0, min(start - earliest, window - (end - start)))
            runs |= {(row, start - round(share * run_up), end) for share in RUN_UPS}
    spans = torch.tensor(sorted(runs))[evenly(len(runs), MOST_WINDOWS)]
    if not strict:
        ranges = torch.zeros_like(scored)
        for row, start, end in spans.tolist():
            ranges[row, start:end] = True
        onsets = torch.stack(stretches(_untested(whole, scored & ranges)), 1)
        scored = scored.clone()
        for row, onset, _ in onsets[evenly(len(onsets), MOST_EVENTS)].tolist():
            start = max(onset - 1, opening)
            end = min(start + window, int(whole.lengths[row]))
            scored[row, start:end] = True
            spans = torch.cat([spans, spans.new_tensor([[row, start, end]])])
    rows, starts, ends = spans[spans[:, 1] < spans[:, 2]].T
    context = starts.clamp(max=history)
    windows = whole.cut(rows, starts - context, ends, context)
    samples = ((starts - context)[:, None] + windows.index).minimum(ends[:, None] - 1)
    return without(windows, ~scored[rows[:, None], samples] & (windows.index >= context[:, None]))
