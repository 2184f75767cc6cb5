"""Holds a fractional fit against ordinary models with hidden states, which can mimic memory.

Each measured x gets  x' = f + Σ h_k,  with  h_k' = f_k − s_k h_k,  where f and f_k are terms in
what is measured. Whatever the distinct s_k, this form holds every linear system of its size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from datamodules.trajectories import evenly
from lightning_modules.fields.expressions import ONE, ZERO, number, state
from lightning_modules.fields.system import DIRECT, ORDER, Model, Term
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.fractional import FractionalStudy, with_direct, with_state
from lightning_modules.fitting.record import calibrated
from lightning_modules.fitting.settling import (
    ITERATIONS,
    FractionalFit,
    alike,
    better,
    criterion,
    floor,
    free_starts,
    is_exact,
    is_white,
    plain,
    refined,
    roughly,
    settled,
    solver_error,
    uncorrected,
)
from lightning_modules.structure.elements import direct_columns, relaxation_times
from lightning_modules.structure.scan import Scan, regressed
from lightning_modules.structure.terms import reselected
from lightning_modules.thresholds import SIMPLER, TINY, UNSEEN_WORTH

# Hidden states for each measured one, and states in all.
MOST_HIDDEN, MOST_STATES = 4, 12
# A contest takes the trajectories that hold about this many values, or else this few.
MOST_VALUES, FEWEST_RUNS = 2**13, 4
# The deviations of χ² that a gain from further unknowns may reach by chance, in the best of many.
CHANCE = 4
# Twice the logarithm of odds of 20 to 1. A smaller lead decides nothing.
DECISIVE = 6.0


class Contest(NamedTuple):
    """Attributes:
    rival: The ordinary model to deliver instead, if the judge clearly prefers one.
    lead: Of the fractional model over the best rival, as twice the logarithm of the odds.
    outfitted: Some rival fits more closely than its further parameters can account for.
    misfit: The part of the fractional model's error that is not noise, over the variance.
    """

    rival: Model | None
    lead: float
    outfitted: bool
    misfit: float


def contest(study: FractionalStudy, fit: FractionalFit) -> Contest:
    """No rival can be as simple as a model that is exact. Without any, nothing is decided."""
    rows = evenly(len(fit.starts), max(FEWEST_RUNS, MOST_VALUES // fit.residual.truth[0].size))
    part = Fit(fit.residual.take(rows.numpy()), fit.model, fit.starts[rows.numpy()])
    fit = refined(study, settled(part), 2)
    misfit = 0.0 if is_white(fit) else plain(study, fit).mean * (1 - float(fit.noise.whiteness))
    if is_exact(fit) or (fit.model.networks and plain(study, fit).mean < TINY):
        return Contest(None, math.inf, False, misfit)
    rivals = [*_Ladder(study, fit, resting=True).rungs()]
    if not any(map(is_exact, rivals)):
        rivals += _Ladder(study, fit, resting=False).rungs()
    if not rivals:
        return Contest(None, 0.0, False, misfit)
    outfitted = any(_gains(study, rival, fit) for rival in rivals)
    closest, (own, *others) = alike(study, fit, *rivals)
    # A prior holds a network's weights, so they are not charged for one by one.
    bar = criterion(own, closest, networks=False)
    leads = [closest.noise.effective * (criterion(other, closest) - bar) for other in others]
    winners = [rivals[k] for k in np.argsort(leads) if leads[k] < -DECISIVE]
    return Contest(_confirmed(study, winners, fit.model), min(leads), outfitted, misfit)


def _confirmed(
    study: FractionalStudy, winners: Sequence[FractionalFit], fractional: Model
) -> Model | None:
    """The first that forecasts well. An unstable one fits only from just the right start."""
    trials = [study.trial(calibrated(plain(study, winner))) for winner in winners]
    limits = [UNSEEN_WORTH * trial.score.error + TINY for trial in trials]
    limit = min([(1 + SIMPLER) * study.trial(fractional).score.error, *limits])
    return next((trial.model for trial in trials if trial.score.error <= limit), None)


def _unknowns(fit: FractionalFit) -> int:
    weights = fit.model.parameters.among_free(*fit.model.networks)
    return int((~weights).sum()) + free_starts(fit) * len(fit.starts)


def _gains(study: FractionalStudy, richer: FractionalFit, simpler: FractionalFit) -> bool:
    """Whether it fits more closely than its further unknowns would by chance."""
    closest, (richer, simpler) = alike(study, richer, simpler)
    least = floor(closest)
    gain = closest.noise.effective * math.log((simpler.loss + least) / (richer.loss + least))
    extra = max(1, _unknowns(richer) - _unknowns(simpler))
    return gain > extra + CHANCE * math.sqrt(2 * extra)


class _Ladder:
    """Rivals with ever more hidden states, which start at rest or wherever suits each run.

    From rest the s_k matter and are fitted. With free starts they do not, and are fixed.
    """

    def __init__(self, study: FractionalStudy, fractional: FractionalFit, resting: bool) -> None:
        self._study = study
        self._resting = resting
        self._blank = study.library.blank.where(orders=(), time_unit=1.0).with_block(ORDER, None)
        self._count = len(self._blank.system.states)
        flow = fractional.residual.flow
        # The same mesh and samples, in the user's own unit of time.
        self._flow = replace(flow.on(flow.mesh * flow.unit), unit=1.0)
        residual = replace(plain(study, fractional).residual, flow=self._flow)
        self._scan = Scan(Fit(residual, self._blank, fractional.starts), study.library)
        self._linear = [term.expr for term in study.library.terms(1) if term.rate == 0]
        # A free start does all that a constant in a hidden rate could.
        self._drives = [expr for expr in self._linear if resting or expr != ONE]

    def rungs(self) -> Iterator[FractionalFit]:
        """The best of each size, for as long as a further state gains."""
        study = self._study
        most = min(MOST_HIDDEN, MOST_STATES // self._count - 1)
        fit: FractionalFit | None = None
        for hidden in range(int(self._resting), most + 1) if most > 0 else ():
            spaced = 1 / relaxation_times(self._flow, 2 * hidden + 3)
            sets = {tuple(spaced[first::2][:hidden].tolist()): None for first in (1, 2, 3)}
            starts = [*map(self._regressed, sets)]
            if fit is not None:  # the factor keeps two states from sharing a rate
                decays = (1 + hidden / 10) / relaxation_times(self._flow, 7)[1::2]
                starts += [self._grown(uncorrected(fit), decay) for decay in decays.tolist()]
            start = min((roughly(study, each, 4) for each in starts), key=lambda each: each.loss)
            if not math.isfinite(start.loss):
                continue
            earlier = fit
            fit = self._sparse(start)
            if not is_exact(fit) and solver_error(fit) ** 2 > fit.loss:  # it has fitted the mesh
                return
            if hidden:  # without, it is the fractional model at α = 1, which has had its turn
                yield fit
            if is_exact(fit) or (earlier and not _gains(study, fit, earlier)):
                return

    def _sparse(self, start: FractionalFit) -> FractionalFit:
        """With the library's terms in any rate, and without a direct term that is of no use."""
        study = self._study
        fit = refined(study, roughly(study, start))
        if study.options["direct"] is None and DIRECT in fit.model.parameters.blocks:
            without = roughly(study, fit.of(with_direct(fit.model, None)))
            fit = better(study, refined(study, without), fit)
        every = fit.model.where(rates=(ZERO,) * len(fit.model.system.rates))
        other = reselected(fit, replace(study.library, blank=every), ITERATIONS, floor(fit))
        return fit if other is fit else refined(study, other)

    def _with_hidden(self, model: Model, decay: float) -> Model:
        """With a further hidden state for each output."""
        for place, name in enumerate(model.system.measured):
            row = len(model.system.states)
            spread = decay * model.system.output_spread[place]
            fixed = ZERO if self._resting else number(-decay) * state(row)
            model, leaf = with_state(model, f"{name}_{row // self._count}", spread, fixed)
            rates = [*model.system.rates]
            rates[place] += leaf
            model = model.where(rates=tuple(rates))
            if self._resting:
                model = model.where(starts=(*model.system.starts, Term(row, ZERO)))
                model = model.with_terms(model.terms | {Term(row, leaf): -decay})
        return model

    def _terms(self, model: Model) -> list[Term]:
        """All linear ones in what is measured."""
        rows = range(len(model.system.states))
        own = (self._linear if row < self._count else self._drives for row in rows)
        return [Term(row, expr) for row, exprs in enumerate(own) for expr in exprs]

    def _grown(self, fit: FractionalFit, decay: float) -> FractionalFit:
        """The new states add nothing at first. They may give a use to terms that had none."""
        model = self._with_hidden(fit.model, decay)
        model = model.with_terms(dict.fromkeys(self._terms(model), 0.0) | model.terms)
        return replace(fit, model=model, starts=np.pad(fit.starts, ((0, 0), (0, self._count))))

    def _regressed(self, decays: Sequence[float]) -> FractionalFit:
        """By least squares along the measured paths, through which each h_k is a filtered term."""
        flow, residual = self._flow, self._scan.residual
        model = reduce(self._with_hidden, decays, self._blank)
        drives = self._scan.values(self._drives, 1.0)
        rates = [self._scan.values(self._linear, 1.0)]
        rates += [flow.response(drives, 1.0, decay) for decay in decays]
        direct = direct_columns(self._study, flow)
        shared = np.dstack([flow.sampled(flow.response(np.dstack(rates), 1.0)), direct])
        times = flow.times.numpy()
        own = [-np.expm1(-decay * times) / decay for decay in (() if self._resting else decays)]
        columns = np.dstack([np.ones_like(times), *own])
        found = [regressed(residual, place, shared, columns) for place in range(self._count)]
        terms = model.terms
        for place, each in enumerate(found):
            mine = (term for term in self._terms(model) if term.rate % self._count == place)
            terms |= dict(zip(mine, each.shared, strict=False))
        gains = np.array([each.shared[len(each.shared) - direct.shape[-1] :] for each in found])
        model = with_direct(model, gains if gains.size else None).with_terms(terms)
        starts = np.stack([each.own for each in found], -1).reshape(len(times), -1)
        return Fit(residual, model, np.pad(starts, ((0, 0), (0, len(model.system.starts)))))
