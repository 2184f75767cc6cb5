"""The models with latent states that are proposed for a study. Each is searched for once."""

from collections.abc import Callable
from functools import partial, wraps
from typing import TypeVar

from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.record import STEPS, Judged, Record, better, judged, polished
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.fitting.study import Study
from lightning_modules.structure import couplings, orders
from lightning_modules.structure.linear import (
    joined,
    latent_linear,
    once,
)
from lightning_modules.structure.median import median_of
from lightning_modules.structure.statics import with_statics

# The order of the plainest base for nonlinear rates. A linear fit spends further states on misfit.
PLAIN_ORDER = 2


def linear(study: Study) -> Judged:
    return latent_linear(study).best


@once
def statics(study: Study) -> Judged:
    record, best, _, bases = latent_linear(study)
    parts = [record.only(place) for place in range(len(bases))]
    chains = [*map(orders.chosen, map(with_statics, bases, parts), parts)]
    same = all(new is old for new, old in zip(chains, bases, strict=True))
    return best if same else judged(joined(chains, record), record)


@once
def _bases(study: Study) -> list[Judged]:
    """The best model without nonlinear rates, and a linear one of low order."""
    record, best, ladders, chains = latent_linear(study)
    bases = [better(statics(study), best, record)]
    if bases[0] is best and all(each.chain.order == PLAIN_ORDER for each in chains):
        return bases
    plain = []
    for place, rungs in enumerate(ladders):
        part, rung = record.only(place), rungs[min(PLAIN_ORDER, len(rungs)) - 1]
        plain.append(orders.uncentred(orders.settled(rung, part), part))
    return [*bases, judged(joined(plain, record), record)]


@once
def terms(study: Study) -> Judged:
    record = latent_linear(study).record
    first, *others = (couplings.with_terms(base, record) for base in _bases(study))
    return better(others[0], first, record) if others else first


@once
def _networks(study: Study) -> list[Fit[Simulation]]:
    """From several random starts on the base that does best with the first, the closest first."""
    record, seed = latent_linear(study).record, study.structure.seed * couplings.STARTS
    tried = [(base, couplings.with_network(base, record, seed)) for base in _bases(study)]
    base, first = min(tried, key=lambda pair: judged(pair[1], record).error)
    others = (couplings.with_network(base, record, seed + k) for k in range(1, couplings.STARTS))
    return sorted([first, *others], key=lambda fit: fit.penalised)


def network(study: Study) -> Judged:
    return judged(_networks(study)[0], latent_linear(study).record)


def median(study: Study, finish: Callable[[Fit], Fit] = lambda fit: fit) -> Judged:
    return judged(median_of([*map(finish, _networks(study))]), latent_linear(study).record)


def on_all(model: Model, record: Record) -> Fit[Simulation]:
    """Fitted again, to a record that holds more samples."""
    return polished(record.started(model), 2 * STEPS, record.floor)
