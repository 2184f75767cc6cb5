"""The models with latent states that are proposed for a study. Each is searched for once."""

import statistics
from dataclasses import replace

import numpy as np

from datamodules import ranks
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.record import (
    STEPS,
    Judged,
    Record,
    better,
    calibrated,
    judged,
    polished,
)
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.fitting.study import Study
from lightning_modules.structure import couplings, orders
from lightning_modules.structure.linear import (
    joined,
    latent_linear,
    once,
)
from lightning_modules.structure.median import is_median, median_of
from lightning_modules.structure.sparsity import pruned
from lightning_modules.structure.statics import with_statics
from lightning_modules.thresholds import RICHER

# The order of the plainest base for nonlinear rates. A linear fit spends further states on misfit.
PLAIN_ORDER = 2


def linear(study: Study) -> Judged:
    return latent_linear(study).best


@once
def statics(study: Study) -> Judged:
    record, best, ladders, bases = latent_linear(study)
    parts = [record.only(place) for place in range(len(bases))]
    richest = [rungs[-1] for rungs in ladders]
    chains = [*map(orders.chosen, map(with_statics, bases, richest, parts), parts)]
    same = all(new is old for new, old in zip(chains, bases, strict=True))
    return best if same else judged(joined(chains, record), record)


@once
def _plain(study: Study) -> Judged:
    """A linear model of low order."""
    record, best, ladders, _ = latent_linear(study)
    chains = []
    for place, rungs in enumerate(ladders):
        part = record.only(place)
        rung = rungs[min(PLAIN_ORDER, len(rungs)) - 1]
        chains.append(orders.uncentred(orders.settled(rung, part), part))
    return judged(joined(chains, record), record) if chains else best


def _bases(study: Study) -> list[Judged]:
    """The plain model, and the best one without nonlinear rates if that is another."""
    record, best, _, chains = latent_linear(study)
    richest = better(statics(study), best, record)
    same = richest is best and [each.chain.order for each in chains] in ([], [PLAIN_ORDER])
    return [_plain(study)] if same else [_plain(study), richest]


@once
def plain_terms(study: Study) -> Judged:
    return couplings.with_terms(_plain(study), latent_linear(study).record)


@once
def terms(study: Study) -> Judged:
    record = latent_linear(study).record
    best = plain_terms(study)
    for base in _bases(study)[1:]:
        best = better(couplings.with_terms(base, record), best, record)
    return best


@once
def _pilot(study: Study) -> tuple[Judged, Judged]:
    """The base on which a first network does best, and that network."""
    record = latent_linear(study).record
    seed = study.structure.seed * couplings.STARTS
    tried = [(base, couplings.with_network(base, record, seed)) for base in _bases(study)]
    return min(((base, judged(fit, record)) for base, fit in tried), key=lambda pair: pair[1].error)


def network(study: Study) -> Judged:
    return _pilot(study)[1]


@once
def _members(study: Study) -> list[Fit[Simulation]]:
    """Networks from random starts: five, or three where those gain nothing from their median."""
    record = latent_linear(study).record
    seed = study.structure.seed * couplings.STARTS
    base, first = _pilot(study)

    def member(index: int) -> tuple[Model, np.ndarray]:
        fit = couplings.with_network(base, record, seed + index)
        return fit.model, fit.starts

    fits = [first.fit]
    for count in (3, couplings.STARTS):
        found = ranks.candidates(member, range(len(fits), count))
        fits += [replace(first.fit, model=model, starts=starts) for model, starts in found]
        if not _median_gains(fits, record):
            break
    return fits


def _median_gains(fits: list[Fit[Simulation]], record: Record) -> bool:
    """Against a typical member, since the one that does best on held-out data was also lucky."""
    typical = statistics.geometric_mean(judged(fit, record).error + 1e-300 for fit in fits)
    return judged(median_of(fits), record).error < (1 - RICHER) * typical


@once
def networks(study: Study) -> Judged:
    """The median of several if that is clearly better, and else the best one."""
    record = latent_linear(study).record
    fits = _members(study)
    if _median_gains(fits, record):
        return judged(median_of(fits), record)
    return min((judged(fit, record) for fit in fits), key=lambda each: each.error)


def completed(found: Judged, study: Study) -> Judged:
    """Fitted to all of the training samples, if the search has used only some."""
    record = latent_linear(study).record
    if not record.partial:
        return found

    def complete() -> Judged:
        wide = record.widened()
        again = _fitted_to(wide, found.trial.model)
        return again if again.fit.model.networks else pruned(again, wide)

    return study.remembered(("completed", found.fit), complete)


def refitted(model: Model, study: Study) -> Judged:
    """To the held-out samples too."""
    record = latent_linear(study).record.widened(whole=True)
    return study.remembered("latent refit", lambda: _fitted_to(record, model))


def _fitted_to(record: Record, model: Model) -> Judged:
    """A median's members are fitted one by one, since it hides all but one of them at a time."""
    steps = STEPS // 2 if record.plentiful else 2 * STEPS  # many samples move a fit little
    if not is_median(model):
        return judged(polished(record.started(model), steps, record.floor), record)
    members = (record.started(calibrated(fit)) for fit in _members(record.study))
    return judged(median_of([polished(fit, steps) for fit in members]), record)
