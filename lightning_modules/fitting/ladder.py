"""Multiple shooting on ever longer windows, each rung of which starts where the one below ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.simulation import Simulation, first_guess
from lightning_modules.flows.ordinary import OrdinaryFlow
from lightning_modules.thresholds import HOPELESS

# From a model, and its fit on the rung below if there is one, to a fit on this rung.
Rung = Callable[[Model, Fit | None], Fit]
Weights = Callable[[Model, np.ndarray], np.ndarray]
# Each rung's windows hold this many of the one below.
GROWTH = 4


@dataclass(frozen=True, eq=False)
class _Windows:
    """Samples `first[k]` to `last[k]`, the last included, of trajectory `rows[k]`."""

    data: Trajectories
    weights: np.ndarray
    rows: Tensor
    first: Tensor
    last: Tensor
    below: "_Windows | None"

    @cached_property
    def _residuals(self) -> dict[int, Simulation]:
        return {}

    def residual(self, degree: int) -> Simulation:
        if degree not in self._residuals:
            windows = self.data.cut(self.rows, self.first, self.last + 1)
            samples = (self.first[:, None] + windows.index).minimum(self.last[:, None])
            flow = OrdinaryFlow.of(windows.times, windows.control.with_degree(degree))
            weights = self.weights[self.rows[:, None].numpy(), samples.numpy()]
            self._residuals[degree] = Simulation(flow, windows.states.double().numpy(), weights)
        return self._residuals[degree]

    @cached_property
    def keys(self) -> np.ndarray:
        return (self.rows * self.data.times.shape[1] + self.first).numpy()

    @cached_property
    def floor(self) -> np.ndarray:
        """For a start of each state that only noise takes below zero, where it could not grow."""
        values = self.data.states.double().flatten(0, 1).numpy()
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        return np.where((low < 0) & (-low < high / 5), -low / 4, -np.inf)

    def __call__(self, model: Model, below: Fit | None) -> Fit:
        residual = self.residual(model.system.degree)
        if below is None or self.below is None:
            return Fit(residual, model, first_guess(model, np.maximum(residual.truth, self.floor)))
        places = np.searchsorted(self.below.keys, self.keys).clip(max=len(below.starts) - 1)
        return Fit(residual, model, below.starts[places])


def ladder(
    data: Trajectories, model: Model, weights: Weights, shortest: int, most: int | None = None
) -> list[Rung]:
    """From windows of `shortest` steps up to whole trajectories, on up to about `most` samples."""
    rows, ends = torch.arange(len(data)), data.lengths - 1
    first = torch.zeros_like(rows)
    if most and int(data.lengths.sum()) > most:
        rows, first, ends = _sampled(data, most)
    rungs: list[_Windows] = []
    table, longest = weights(model, data.states.double().numpy()), int((ends - first).max())
    seen = torch.nn.functional.pad(data.mask.any(-1).cumsum(1), (1, 0))
    length = shortest
    while not rungs or length < GROWTH * longest:
        length = longest if 2 * length >= longest else length
        counts = (-(-(ends - first) // length)).clamp(min=1)
        span = torch.repeat_interleave(counts)
        place = torch.arange(len(span)) - (counts.cumsum(0) - counts)[span]
        begins = first[span] + length * place
        last = (begins + length).minimum(ends[span])
        kept = seen[rows[span], last + 1] > seen[rows[span], begins]
        below = rungs[-1] if rungs else None
        rungs.append(_Windows(data, table, rows[span][kept], begins[kept], last[kept], below))
        length *= GROWTH
    return [*rungs]


def _sampled(data: Trajectories, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Spans from all over the data: the first, and those in which the states move most."""
    length = min(most // 2, data.times.shape[1])
    counts = -(-data.lengths // length)
    rows = torch.repeat_interleave(counts)
    first = length * (torch.arange(len(rows)) - (counts.cumsum(0) - counts)[rows])
    ends = (first + length).minimum(data.lengths[rows]) - 1
    if len(data) == len(rows):
        kept = evenly(len(rows), max(2, int(most / data.lengths.double().mean())))
        return rows[kept], first[kept], ends[kept]
    spans = data.cut(rows, first, ends + 1).states
    moves = (spans - spans.nanmean(1, keepdim=True)).square().nansum(1)
    moves = (moves / moves.sum(0)).nansum(1)
    kept = torch.cat([rows[:1], moves.argsort(descending=True, stable=True)[:2]]).unique()
    return rows[kept], first[kept], ends[kept]


def climbed(
    rungs: Sequence[Rung], fit: Fit, improve: Callable[[Fit], Fit], level: int = 0
) -> tuple[Fit, int]:
    """From a fit on the rung `level` to the highest on which it is not lost, as it is in chaos."""
    for rung in rungs[level + 1 :]:
        higher = improve(rung(fit.model, fit))
        if not higher.mean <= max(HOPELESS, GROWTH * fit.mean):
            break
        fit, level = higher, level + 1
    return fit, level
