"""A study's samples in long windows, as a model with latent states is fitted to them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from datamodules.events import eventful, events
from datamodules.trajectories import Trajectories
from lightning_modules.fields.library import Scaling
from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.judge import Trial
from lightning_modules.fitting.metrics import score_of
from lightning_modules.fitting.simulation import Simulation, first_guess, fitted_starts, tuned
from lightning_modules.fitting.study import Study
from lightning_modules.flows.ordinary import LOOSEST, OrdinaryFlow
from lightning_modules.thresholds import SIMPLER
from solvers.controls import from_samples

# The samples that candidates are compared on, those in a window, and the most in a final fit.
SEARCHED = 2**12
LONGEST = 2**11
MOST_SAMPLES = 2**17
# Thinning leaves this many samples in all and in a trajectory. A line through the neighbours of
# each may miss it by this share of the spread.
FEWEST_THINNED = 2**10
SHORTEST_THINNED = 2**7
BEND = 0.02
# A control is a dose if it is zero in all but this share of the rows, and in no two in a row.
DOSED = 0.25
# A fit ends after so many steps, or when one gains less than this share of the loss.
STEPS = 15
SETTLED = 1e-3
# No combination of the states is taken to be known better than this share of their spread.
NARROWEST = 1e-2


@dataclass(frozen=True, eq=False)
class Record:
    """Attributes:
    wide: With all samples. A search makes do with some windows, and thins dense samples out.
    outputs: The measured states that are fitted. All of them, if none is named.
    dosing: Whether controls that look like doses make the states jump.
    skip: The time that is left out at the start of each trajectory.
    """

    study: Study
    wide: bool = False
    whole: bool = False
    outputs: tuple[int, ...] = ()
    dosing: bool = True
    skip: float = 0.0

    def only(self, output: int) -> Self:
        return replace(self, outputs=(output,))

    def widened(self, whole: bool = False) -> Self:
        """With every sample, in windows that last as long."""
        return replace(self, wide=True, whole=whole)

    @property
    def partial(self) -> bool:
        """Whether it leaves out training samples."""
        return self.stride > 1 or self.plentiful

    @property
    def plentiful(self) -> bool:
        """Whether it does so even after thinning."""
        return int(self.study.observed().lengths.sum()) > SEARCHED * self.stride

    @cached_property
    def columns(self) -> list[int]:
        return [*(self.outputs or range(len(self.windows.names.states)))]

    @property
    def stride(self) -> int:
        return self.study.remembered("stride", lambda: _stride(self.study.observed()))

    @cached_property
    def windows(self) -> Trajectories:
        """Without controls, they end where validation does: chaos allows no longer ones."""
        data = self.study.observed(self.whole, saturated=True)
        stride = self.stride
        length = LONGEST if data.names.controls else max(2, self.study.structure.window // stride)
        if self.wide:
            length *= stride
        elif stride > 1:
            data = _thinned(data, stride)
        length = min(length, data.times.shape[1])
        most = -(-(MOST_SAMPLES if self.wide else SEARCHED) // length)
        first = (data.times < data.times[:, :1] + self.skip).sum(1).minimum(data.lengths // 2)
        windows = data.windows(length, 1, data.times.numel(), first)
        # Nothing tells a start that lies in a gap, or that has next to no samples after it.
        seen = windows.mask.any(-1)
        share = seen.sum(1) / seen.sum(1)[seen.any(1)].median()
        rows = torch.nonzero(share >= (3 / 4 if len(windows) > 2 * most else 1 / 4))[:, 0]
        if len(rows) > most:
            rows = rows[eventful(events(windows).flatten(1).any(1)[rows], most)]
        ends = (seen[rows] * (windows.index + 1)).amax(1)
        return windows.cut(rows, seen[rows].int().argmax(1), ends)

    @cached_property
    def truth(self) -> np.ndarray:
        return self.windows.states.double().numpy()[..., self.columns]

    @cached_property
    def controls(self) -> np.ndarray:
        """At each sample of the windows, as (samples, controls)."""
        return _controls(self.windows)

    @cached_property
    def control_scaling(self) -> Scaling:
        if not self.controls.size:
            return Scaling(*np.zeros((4, 0)))
        return Scaling.of(torch.from_numpy(self.controls))

    @cached_property
    def output_scaling(self) -> Scaling:
        filled = np.where(np.isfinite(self.truth), self.truth, np.nanmean(self.truth, (0, 1)))
        return Scaling.of(torch.from_numpy(filled).flatten(0, 1))

    @cached_property
    def doses(self) -> np.ndarray:
        """Which controls are doses."""
        return _dosed(self.controls) & self.dosing

    @cached_property
    def _steps(self) -> np.ndarray:
        return np.diff(self.windows.times.numpy())

    @cached_property
    def step(self) -> float:
        """The usual time between samples."""
        return float(np.median(self._steps[self._steps > 0]))

    @cached_property
    def finest(self) -> float:
        """As `step`, or less where a record begins with closer samples."""
        early = self._steps[:, :8]
        return min(self.step, float(np.median(early[early > 0])))

    @cached_property
    def span(self) -> float:
        """The time that the longest window lasts."""
        return float(self._steps.sum(1).max())

    @cached_property
    def floor(self) -> float:
        """A loss that is as good as none."""
        return self.study.options["threshold"] * np.isfinite(self.truth).sum()

    @cached_property
    def verdicts(self) -> dict[Fit, "Judged"]:
        """The fits that have been scored on held-out data."""
        return {}

    @cached_property
    def _simulations(self) -> dict[int, Simulation]:
        return {}

    def simulation(self, degree: int) -> Simulation:
        """With controls that are interpolated to this degree."""
        if degree not in self._simulations:
            windows = self.windows
            flow = OrdinaryFlow.of(windows.times, windows.control.with_degree(degree))
            weights = self.study.weights(self.study.library.blank, windows.states.double().numpy())
            self._simulations[degree] = Simulation(flow, self.truth, weights[..., self.columns])
        return self._simulations[degree]

    def guessed(self, model: Model) -> Fit[Simulation]:
        """With each window's first samples for its start."""
        return Fit(self.simulation(model.system.degree), model, first_guess(model, self.truth))

    def started(self, model: Model, like: Fit[Simulation] | None = None) -> Fit[Simulation]:
        """With the starts that suit the model, from those of a fit that is `like` it."""
        fit = like.of(model) if like else self.guessed(model)
        return replace(fit, starts=fitted_starts(fit.residual, model, fit.starts))


def _controls(data: Trajectories) -> np.ndarray:
    return data.control.with_degree(0)(data.times)[data.index < data.lengths[:, None]].numpy()


def _dosed(controls: np.ndarray) -> np.ndarray:
    given = controls != 0
    return ~(given[1:] & given[:-1]).any(0) & given.any(0) & (given.mean(0) <= DOSED)


def _stride(data: Trajectories) -> int:
    """The most samples to pass over, so that a line through the neighbours still finds each."""
    states = data.states.double().numpy()
    most = min(data.lengths.sum() // FEWEST_THINNED, data.lengths.min() // SHORTEST_THINNED)

    def bend(k: int) -> np.ndarray:
        misses = (states[:, 2 * k :] + states[:, : -2 * k]) / 2 - states[:, k:-k]
        return np.nansum(misses**2, (0, 1)) / np.isfinite(misses).sum((0, 1)).clip(min=1)

    if most < 2 or _dosed(_controls(data)).any():
        return 1
    stride = 1
    smooth = BEND**2 * np.nanvar(states, (0, 1))
    while 2 * stride <= most and (bend(2 * stride) < smooth + np.fmin(bend(1), smooth)).all():
        stride *= 2
    return stride


def _thinned(data: Trajectories, stride: int) -> Trajectories:
    """With each control averaged about the samples that are kept."""
    lengths = (data.lengths - 1) // stride + 1
    kept = stride * data.index[:, : int(lengths.max())].minimum(lengths[:, None] - 1)
    rows = torch.arange(len(data))[:, None]
    values = data.control(data.times)
    around = (kept[..., None] + torch.arange(-stride // 2, stride // 2 + 1)).clamp(min=0)
    near = values[rows[..., None], around.clamp(max=values.shape[1] - 1)]
    means = (near[:, :, 1:] + near[:, :, :-1]).mean(2) / 2
    times = data.times[rows, kept]
    control = from_samples(times, means, lengths)
    return replace(data, times=times, states=data.states[rows, kept], control=control)


def states_of(fit: Fit[Simulation]) -> np.ndarray:
    """Of its simulation, at the samples where something was seen."""
    return fit.residual.flow.solve(fit.model, fit.starts)[fit.residual.seen.any(-1)]


def calibrated(fit: Fit[Simulation]) -> Model:
    """With the states' own centre and spread, which are also the prior on a start."""
    system = fit.model.system
    states = states_of(fit)
    if not np.isfinite(states).all():
        return fit.model
    spread = states.std(0)
    spread = np.where(spread > 0, spread, system.spread)
    centre = states.mean(0)
    model = fit.model.where(centre=tuple(centre.tolist()), spread=tuple(spread.tolist()))
    if system.measures_states and not system.hides_states:
        return model
    scaled = (states - centre) / spread
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    # A history's errors are like the fit's, and tell the less the more they are correlated.
    error = math.sqrt(fit.loss / fit.noise.effective)
    prior = error * (axes / np.sqrt(variances.clip(min=0) + NARROWEST**2)).T / spread
    return model.where(start_prior=tuple(map(tuple, prior.tolist())))


def polished(fit: Fit[Simulation], iterations: int, floor: float = 0.0) -> Fit[Simulation]:
    """Minimised, and again if it has become so close that the solver's steps must shrink."""
    fit = fit.minimised(iterations, tolerance=SETTLED, floor=floor / 100)
    closer = tuned(fit)
    return fit if closer is fit else polished(closer, iterations, floor)


class Judged(NamedTuple):
    """A fit to a record, and its model as it would be delivered."""

    fit: Fit[Simulation]
    trial: Trial

    @property
    def error(self) -> float:
        return self.trial.score.error


def judged(fit: Fit[Simulation], record: Record) -> Judged:
    if fit not in record.verdicts:
        record.verdicts[fit] = Judged(fit, _trial(calibrated(fit), record))
    return record.verdicts[fit]


def _trial(model: Model, record: Record) -> Trial:
    study = record.study
    if len(record.columns) == len(record.windows.names.states):
        return study.trial(model)
    data = study.validation
    weights = study.weights(study.library.blank, data.states.numpy())[..., record.columns]
    data = replace(data, states=data.states[..., record.columns])
    predicted = forecast(model, data, LOOSEST / 10).numpy()
    return Trial(model, score_of(predicted, data, weights))


def better(new: Judged, old: Judged, record: Record) -> Judged:
    """The likelihood decides unless held-out data object, or clearly say otherwise."""
    if judge.cost(new.fit.model) < judge.cost(old.fit.model):
        return better(old, new, record)
    price = min(judge.price(new.fit), judge.price(old.fit))
    if judge.prefers(new.fit, old.fit, price, record.floor):
        return new if new.error <= (1 + SIMPLER) * old.error else old
    closer = new.fit.loss + record.floor < (1 - SIMPLER) * old.fit.loss
    return new if closer and judge.confirms(new.trial, old.trial) else old
