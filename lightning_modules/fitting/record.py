"""A study's samples in long windows, as a model with latent states is fitted to them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from datamodules.trajectories import Trajectories
from lightning_modules.fields.library import Scaling
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.simulation import Simulation, first_guess, fitted_starts, tuned
from lightning_modules.fitting.study import Study
from lightning_modules.flows.ordinary import OrdinaryFlow

# The samples that candidates are compared on, in a few windows, and the most in a final fit.
SEARCHED, FEWEST_WINDOWS, MOST_SAMPLES = 2**12, 2, 2**17
# A control is a dose if it is zero in all but this share of the rows, and in no two in a row.
DOSED = 0.25
# The most that a step may still gain, as a share of the loss, when a fit ends.
SETTLED = 1e-3
# No combination of the states is taken to be known better than this share of their spread.
NARROWEST = 1e-2


@dataclass(frozen=True, eq=False)
class Record:
    """Attributes:
    outputs: The measured states that are fitted. All of them, if none is named.
    dosing: Whether controls that look like doses make the states jump.
    skip: The time that is left out at the start of each trajectory.
    """

    study: Study
    samples: int = SEARCHED
    whole: bool = False
    outputs: tuple[int, ...] = ()
    dosing: bool = True
    skip: float = 0.0

    def only(self, output: int) -> Self:
        return replace(self, outputs=(output,))

    def widened(self, samples: int = MOST_SAMPLES, whole: bool = False) -> Self:
        return replace(self, samples=samples, whole=whole)

    @cached_property
    def columns(self) -> list[int]:
        return [*(self.outputs or range(len(self.windows.names.states)))]

    @cached_property
    def windows(self) -> Trajectories:
        """Without controls, they end where validation does: chaos allows no longer ones."""
        data = self.study.observed(self.whole)
        length = SEARCHED // FEWEST_WINDOWS if data.names.controls else self.study.structure.window
        length = min(length, data.times.shape[1])
        first = (data.times < data.times[:, :1] + self.skip).sum(1).minimum(data.lengths // 2)
        windows = data.windows(length, 1, -(-self.samples // length), first)
        return windows.take(windows.mask.flatten(1).any(1).nonzero()[:, 0])

    @cached_property
    def truth(self) -> np.ndarray:
        return self.windows.states.double().numpy()[..., self.columns]

    @cached_property
    def controls(self) -> np.ndarray:
        """At each sample of the windows, as (samples, controls)."""
        windows = self.windows
        inside = windows.index < windows.lengths[:, None]
        return windows.control(windows.times)[inside].numpy()

    @cached_property
    def control_scaling(self) -> Scaling:
        return Scaling.of(torch.from_numpy(self.controls))

    @cached_property
    def output_scaling(self) -> Scaling:
        filled = np.where(np.isfinite(self.truth), self.truth, np.nanmean(self.truth, (0, 1)))
        return Scaling.of(torch.from_numpy(filled).flatten(0, 1))

    @cached_property
    def doses(self) -> np.ndarray:
        """Which controls are doses."""
        given = self.controls != 0
        lone = ~(given[1:] & given[:-1]).any(0)
        return lone & given.any(0) & (given.mean(0) <= DOSED) & self.dosing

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

    def started(self, model: Model) -> Fit[Simulation]:
        """With the starts that suit the model."""
        fit = self.guessed(model)
        return replace(fit, starts=fitted_starts(fit.residual, model, fit.starts))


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
    fit = fit.minimised(iterations, tolerance=min(SETTLED, fit.precision), floor=floor / 100)
    closer = tuned(fit)
    return fit if closer is fit else polished(closer, iterations, floor)
