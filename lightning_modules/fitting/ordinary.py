"""The study of an ODE: its samples for matching, its library, and its windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from datamodules.events import eventful, rare
from datamodules.targets import Derivative, Targets, estimate
from datamodules.trajectories import Trajectories
from lightning_modules.fields.expressions import ZERO, Expr, number, state
from lightning_modules.fields.library import (
    Library,
    Scaling,
    centred,
    ordinary_terms,
    probe_of,
    waves,
)
from lightning_modules.fields.system import Model, System
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.judge import Trial
from lightning_modules.fitting.matching import Samples, features, regression
from lightning_modules.fitting.metrics import score_of
from lightning_modules.fitting.simulation import (
    Simulation,
    first_guess,
    fitted_starts,
    tuned,
)
from lightning_modules.fitting.study import Structure, Study, with_start
from lightning_modules.fitting.windows import (
    MOST_HISTORY,
    for_shooting,
    into_held_out,
    staggered,
    validating,
)
from lightning_modules.flows.ordinary import LOOSEST, OrdinaryFlow
from lightning_modules.options import for_axes
from lightning_modules.thresholds import FEWEST_TO_JUDGE, TINY, UNSEEN_WORTH

REGRESSION_ROWS = 2**16
# The samples in a run that shows whether a model drifts, and the most such runs.
LONG_RUN, MOST_LONG_RUNS = 2**13, 4
# For the parameters' intervals: the samples in a window, and the entries of the Jacobian.
LONGEST_WINDOW, MOST_SENSITIVITIES = 640, 2**23
# Windows are this many times longer where fitted hidden starts would absorb slow modes.
LATENT_STRETCH = 4
# Their samples in all: as many as a fit takes, or few where it is exact or has a dear network.
MANY_SAMPLES, FEW_SAMPLES = 2**17, 2**13


@dataclass(frozen=True, eq=False)
class OrdinaryStudy(Study):
    """`fill` adds midpoints to the observations, `doublings` times over."""

    fill: Callable[[Trajectories], Trajectories] | None = None
    doublings: int = 0

    @property
    def axes(self) -> int:
        return len(self.source.observed().grid)

    @property
    def derivative(self) -> Derivative:
        cutoff = for_axes(self.options.get("cutoff"), self.axes)
        scheme = self.options.get("derivative", "fourier")
        structure = self.structure
        cutoff = cutoff and cutoff * 2**self.doublings
        return Derivative(scheme, cutoff, structure.degree, structure.hidden)

    def targets(self, whole: bool = False) -> Targets:
        """Smoothed states and their rates. Only the latest augmentation's are kept."""
        if self.fill and self.memo.get("fill") is not self.fill:
            self.memo["fill"] = self.fill
            self.memo["filled"] = {}
        known = self.memo["filled"] if self.fill else self.memo
        key = (self.derivative, whole)
        if key not in known:
            held_out = None if whole else self.source.splits.held_out
            data = self.source.observed(whole or held_out is not None)
            known[key] = estimate(data, self.derivative, self.source.device, self.fill, held_out)
        return known[key]

    @property
    def roughness(self) -> float:
        """The squared error of a sample predicted from its neighbours, over the variance."""
        spread = self.library.blank.system.output_spread
        return float(np.mean((self.targets().error.cpu().numpy() / spread) ** 2))

    def unweighted(self, targets: Targets) -> Samples:
        weights = targets.trust.sqrt()[:, None]
        inputs = torch.cat([targets.states, targets.controls, torch.zeros_like(weights)], -1)
        return Samples(inputs, targets.rates, weights.expand_as(targets.rates))

    def samples(self, whole: bool = False) -> Samples:
        samples = self.unweighted(self.targets(whole))
        blank = self.library.blank
        if self.options["loss"] == "plain" or (
            self.options["loss"] == "squared" and not self.growth
        ):
            return samples
        states = samples.inputs[:, : len(blank.system.outputs)].cpu().numpy()
        weights = np.tile(self.weights(blank, states), 1 + self.structure.hidden)
        scaled = torch.from_numpy(weights / weights.mean(0)).to(samples.weights)
        return samples._replace(weights=samples.weights * scaled)

    def regression(self, terms: Sequence[Expr], whole: bool = False) -> tuple[np.ndarray, int]:
        """As `matching.regression`, and the number of independent rows behind it."""
        samples = self.samples(whole)
        band = float(self.targets(whole).band.max())
        independent = max(16, int(samples.groups * max(0.02, band)))
        if samples.groups > REGRESSION_ROWS:
            samples = samples.take(eventful(rare(samples.inputs).any(-1).cpu(), REGRESSION_ROWS))
        values = features(self.library.blank, terms, samples.inputs.device)
        return regression(values, samples), min(samples.groups, independent)

    def unscaled(self) -> System:
        """With each hidden state as the derivative of the one before it, and no other rate."""
        measured, controls, _ = self.source.observed().names
        count = len(measured)
        orders = range(1 + self.structure.hidden)
        states = tuple(name + "'" * order for order in orders for name in measured)
        rates = (*map(state, range(count, len(states))), *[ZERO] * count)
        outputs = tuple(map(state, range(count)))
        parts = (states, controls, measured, rates, outputs, (), (), ())
        return System(*parts, self.structure.degree, domain=self.structure.domain)

    def phase(self, place: int) -> Expr:
        """A state in radians."""
        periods = {wrap[0]: wrap[2] for wrap in self.structure.wraps}
        return number(2 * math.pi / periods.get(place, 2 * math.pi)) * state(place)

    def candidates(self, blank: Model, inputs: Tensor) -> tuple[list[Expr], list[Expr]]:
        """The library's terms, and the arguments of a network."""
        factors = [*blank.system.inputs[:-1], *waves([*map(self.phase, self.structure.angles)])]
        seen = [factors[k] for k in self.structure.seen or range(len(factors))]
        return ordinary_terms(centred(blank, inputs, seen)), seen

    def make_library(self) -> Library:
        plain = replace(self, fill=None, doublings=0)
        system = self.unscaled()
        inputs, rates, *_ = plain.unweighted(plain.targets())
        centre, spread, *_ = (tuple(x.tolist()) for x in Scaling.of(inputs[:, : rates.shape[1]]))
        measured = spread[: len(system.outputs)]
        blank = Model(replace(system, centre=centre, spread=spread, output_spread=measured))
        size = rates.square().mean(0).sqrt().cpu().numpy()
        slowest = np.array(spread) / float(self.source.observed().times.max())
        terms, seen = self.candidates(blank, inputs)
        rate_scale = np.where(size > 1e-9 * slowest, size, slowest)
        return Library(blank, tuple(terms), tuple(seen), probe_of(inputs), rate_scale)

    def layers(self, inputs: int) -> tuple[str, Sequence[int]]:
        kind, width, depth = ("silu", 64, 3) if self.options["field"] == "mlp" else ("tanh", 24, 2)
        width = min(width, max(width // 2, 2 * inputs)) if self.structure.noisy else width
        depth = for_axes(self.options["depth"], self.axes) or depth
        return kind, [self.options["width"] or width] * depth

    @property
    def history(self) -> int:
        """The samples before each validation window."""
        history = min(MOST_HISTORY, int(self.source.splits.validation.lengths.max()) // 8)
        return history if history > FEWEST_TO_JUDGE else 1 + 2 * self.structure.hidden

    def make_validation(self) -> Trajectories:
        splits = self.source.saturated
        if splits.held_out is None or splits.validation is splits.whole:
            return staggered(validating(splits), self.structure.window, self.history)
        return self._into_held_out(strict=False)

    def drifts(self, new: Trial, old: Trial) -> bool:
        """Without controls a long run loses its phase, whatever the model."""
        data = self.observed(whole=True)
        system = new.model.system
        free = system.hides_states or system.networks
        if data.grid or system.statements or not (free and system.controls):
            return False
        if data.times.shape[1] <= 2 * self.structure.window:
            return False
        runs = data.windows(LONG_RUN, self.history, MOST_LONG_RUNS)
        weights = self.weights(new.model, runs.states.numpy())

        def error(model: Model) -> float:
            return score_of(forecast(model, runs, LOOSEST).numpy(), runs, weights).error

        own = error(new.model)
        return own > UNSEEN_WORTH**2 * new.score.error and own > UNSEEN_WORTH * error(old.model)

    def held_out_windows(self) -> Trajectories:
        """As the validation's, but scored on held-out samples alone however few those are."""
        splits = self.source.splits
        if splits.held_out is None:
            windows = staggered(splits.validation, self.structure.window, self.history)
        else:
            windows = self._into_held_out(strict=True)
        return with_start(windows, self.structure.history)

    def _into_held_out(self, strict: bool) -> Trajectories:
        # A record may settle early, so the first run has little history, unless it needs more.
        opening = max(FEWEST_TO_JUDGE + 1, self.source.observed().times.shape[1] // 20)
        opening = self.history if self.structure.hidden else min(opening, self.history)
        splits = self.source.splits if strict else self.source.saturated
        return into_held_out(splits, self.structure.window, self.history, opening, strict)

    def windows(self, length: int, samples: int, whole: bool = False) -> Trajectories:
        key = ("windows", length, samples, whole, self.structure.degree)
        return self.remembered(key, lambda: for_shooting(self.observed(whole), length, samples))

    def shooting(
        self, model: Model, length: int, samples: int, whole: bool = False
    ) -> Fit[Simulation]:
        """Multiple shooting: windows of the raw samples, each from a start that suits the model."""
        windows = self.windows(length, samples, whole)
        truth = windows.states.double().numpy()
        flow = OrdinaryFlow.of(windows.times, windows.control.with_degree(model.system.degree))
        residual = Simulation(flow, truth, self.weights(model, truth))
        starts = first_guess(model, truth)
        # From the first samples to ever more of them, so that a long window does not go astray.
        for count in range(1, max(2, math.ceil(math.log(truth.shape[1] / 3, 4)))):
            early = slice(3 * 4**count)
            short = replace(flow, times=np.ascontiguousarray(flow.times[:, early]))
            part = Simulation(short, truth[:, early], residual.weights[:, early])
            starts = fitted_starts(part, model, starts, 4 if count == 1 else 2)
        fit = Fit(residual, model, starts)
        followed = np.flatnonzero(abs(fit.errors).max((1, 2)) < 100)
        if 0 < len(followed) < len(starts):
            fit = Fit(residual.take(followed), model, starts[followed])
        return tuned(fit)

    def whole_fit(self, model: Model) -> Fit[Simulation] | None:
        if model.system.domain:  # its starts are not fitted, so their noise would go uncounted
            return None
        system = model.system
        columns = len(model.parameters.vector) - model.parameters.among_free(*model.networks).sum()
        samples = MOST_SENSITIVITIES // (len(system.states) * (int(columns) + len(system.states)))
        exact = self.validated(model)[0].error < TINY
        samples = min(samples, FEW_SAMPLES if exact or model.networks else MANY_SAMPLES)
        window = self.structure.window
        length = LONGEST_WINDOW * (LATENT_STRETCH if system.hides_states else 1)
        length = window if window < Structure().window else length
        fit = self.shooting(model, length, samples, whole=True)
        return replace(fit, starts=fitted_starts(fit.residual, model, fit.starts, 4))
