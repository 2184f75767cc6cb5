"""The free runs behind a report: on held-out samples, and over all of the data."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields import kernel
from lightning_modules.fields.system import Model
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.metrics import CAP, predicted_part, scored_errors
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.fitting.study import Study, with_start
from lightning_modules.fitting.windows import MOST_HISTORY
from lightning_modules.flows.ordinary import tolerance_for
from lightning_modules.thresholds import FEWEST_TO_JUDGE

# Samples that are simulated, in whole trajectories. A system with memory has a limit on those.
MOST_SAMPLES, MOST_WITH_MEMORY = 2**22, 16
# In fewer samples, the noise of one start would decide the error, so the next ones are tried too.
FEW_SAMPLES, RESTARTS = 2**13, 4
# A run that strays this many deviations from the data has blown up.
BLOWN_UP = 100
# The change of a start, in deviations, whose growth is followed.
NUDGE = 1e-4
# Growth from which a system counts as chaotic, and up to which it can be predicted.
CHAOTIC, PREDICTABLE = 20, 8
# Fewer states and controls than this cannot be chaotic.
FEWEST_FOR_CHAOS = 3


class Runs(NamedTuple):
    """Forecasts beside their data. Errors are in units of `spread`.

    `smoothed` is the variance of the noise that has been taken out of a field's data.
    """

    data: Trajectories
    predicted: Tensor
    spread: np.ndarray
    model: Model
    smoothed: np.ndarray

    @classmethod
    def of(cls, study: Study, model: Model, data: Trajectories, spread: np.ndarray) -> "Runs":
        score, predicted = study.validated(model)
        if data is not study.validation:
            tolerance = tolerance_for(math.sqrt(score.error) / 10)
            predicted = forecast(model, data, tolerance, study.source.device)
        smoothed = np.zeros_like(spread)
        if isinstance(study, PartialStudy) and study.has_noise:
            smoothed = (study.targets_of_samples.error.cpu().numpy() / spread) ** 2
        return cls(data, predicted, spread, model, smoothed)

    def errors(self) -> np.ndarray:
        """Infinite where a run has diverged, and NaN where nothing is scored."""
        errors, scored = scored_errors(
            self.predicted.numpy(), predicted_part(self.data, self.model)
        )
        return np.where(scored, errors / self.spread, math.nan)

    def by_state(self) -> np.ndarray:
        """Mean squares, with each error capped as in a score, so that they are finite."""
        squares = np.square(self.errors().clip(-CAP, CAP)).reshape(-1, len(self.spread))
        return np.nansum(squares, 0) / np.isfinite(squares).sum(0).clip(min=1) + self.smoothed

    def error(self) -> float:
        squares = np.square(self.errors().clip(-CAP, CAP))
        return float(np.nansum(squares) / max(1, np.isfinite(squares).sum()) + self.smoothed.mean())

    def blown_up(self) -> float:
        """The share of the runs."""
        return float((abs(self.errors()) > BLOWN_UP).reshape(len(self.data), -1).any(1).mean())


def values_of(data: Trajectories) -> np.ndarray:
    """A table of the states, from as many trajectories as are quick to read."""
    some = data.take(evenly(len(data), max(1, 2**24 // data.states[0].numel())))
    return some.states.flatten(0, -2).double().numpy()


def runs_whole(model: Model) -> bool:
    """Whether runs over whole trajectories are cheap. If not, the validation's stand in."""
    return not model.system.domain and kernel.compiles(model)


def _affordable(data: Trajectories, model: Model) -> Trajectories:
    most = MOST_WITH_MEMORY if model.system.orders else MOST_SAMPLES // data.times.shape[1]
    return data.take(evenly(len(data), max(1, most)))


def _informed(data: Trajectories, history: int) -> Trajectories:
    """With the history from which a start is estimated well, where the runs can spare it."""
    ample = min(MOST_HISTORY, int(data.lengths.median()) // 20)
    enough = int(data.lengths.median()) > 6 * FEWEST_TO_JUDGE
    return with_start(data, max(history, ample, FEWEST_TO_JUDGE + 1) if enough else history)


def own_runs(study: Study, model: Model, history: int) -> Trajectories:
    """All of the data, each trajectory in one run."""
    if isinstance(study, PartialStudy) and study.source.splits.held_out is not None:
        return study.remembered("whole runs", lambda: study.runs_of(study.observed(whole=True)))
    if not runs_whole(model):
        return study.validation
    data = _informed(_affordable(study.observed(whole=True), model), history)
    return replace(data, context=data.context.clamp(min=1))


def held_out_runs(study: Study, model: Model, history: int) -> Trajectories:
    """Whole trajectories, scored where the fit has not seen them.

    Each is run from the least `history`, as a test is, and from an ample one.
    """
    splits = study.source.splits
    held_out = splits.held_out
    if not runs_whole(model):
        data = own_runs(study, model, history)
        if held_out is None:
            return data
        unseen = torch.isin(data.times, study.observed(whole=True).times[held_out])
        scored = unseen & (data.index >= data.context[:, None])
        return _scored_at(data, scored, model) if scored.any() else study.validation
    data = study.observed(whole=True)
    data = _affordable(splits.validation, model) if held_out is None else data
    least = with_start(data, history).context.clamp(min=1)
    ample = _informed(data, history).context.clamp(min=1)
    contexts = [least] if least.equal(ample) else [least, ample]
    if len(contexts) > 1 and data.times.numel() < FEW_SAMPLES and not model.system.orders:
        contexts += [least + later for later in range(1, RESTARTS)]
    rows = torch.arange(len(data)).repeat(len(contexts))
    runs = replace(data.take(rows), context=torch.cat(contexts))
    if held_out is None:
        return runs
    return _scored_at(runs, held_out[rows], model)


def horizon(study: Study, model: Model, data: Trajectories) -> int | None:
    """The samples for which a chaotic model can be predicted. None if it is not chaotic."""
    system = model.system
    if len(system.states) + len(system.controls) < FEWEST_FOR_CHAOS and not system.domain:
        return None
    data = data.take(evenly(len(data), 8))
    spread = data.states.new_tensor(system.output_spread)
    shape = 1 + ((data.states - data.states.nanmean((0, 1))) / spread).sin()
    nudged = replace(data, states=data.states + NUDGE * spread * shape)
    first, second = (forecast(model, each, 1e-9, study.source.device) for each in (data, nudged))
    apart = ((first - second) / spread).square().flatten(2).mean(2).sqrt()
    ahead = data.context.clamp(min=1)[:, None] - 1 + data.index
    inside = ahead < data.lengths[:, None]
    logs = apart.gather(1, ahead * inside).clamp(min=1e-3 * NUDGE).log().where(inside, math.nan)
    growth = (logs - logs[:, :1].clamp(min=math.log(NUDGE))).nanmean(0).numpy()
    growth = growth[np.isfinite(growth)]
    if len(growth) < 4 or growth[-len(growth) // 4 :].mean() < math.log(CHAOTIC):
        return None
    reached = int(np.argmax(growth >= math.log(CHAOTIC)))
    return max(2, round(reached * math.log(PREDICTABLE) / math.log(CHAOTIC)))


def within(study: Study, model: Model, samples: int) -> Trajectories:
    """Held-out runs of no more than so many samples."""
    if isinstance(study, OrdinaryStudy) and not model.system.domain:
        return study.where(window=samples).held_out_windows()
    data = study.validation
    return _scored_at(data, data.index < data.context.clamp(min=1)[:, None] + samples, model)


def _scored_at(data: Trajectories, samples: Tensor, model: Model) -> Trajectories:
    """With no other states after the history, but for the measured walls that drive a field."""
    kept = data.per_sample(samples | (data.index < data.context.clamp(min=1)[:, None]))
    if model.system.domain:
        kept = kept | ~torch.from_numpy(model.system.domain.inside(data.states.shape[2:]))
    return replace(data, states=data.states.where(kept, math.nan))
