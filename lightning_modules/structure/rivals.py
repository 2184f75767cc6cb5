"""Holds a fractional fit against ordinary models with hidden states, which can mimic memory.

Each measured x gets  x' = f + Σ h_k,  with  h_k' = f_k − s_k h_k,  where f and f_k are terms in
what is measured. Whatever the distinct s_k, this form holds every linear system of its size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.expressions import ONE, ZERO, number, state
from lightning_modules.fields.system import DIRECT, ORDER, Model, Term
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.fractional import FractionalStudy, with_direct, with_state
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
    uncorrected,
)
from lightning_modules.structure.elements import relaxation_times
from lightning_modules.structure.scan import Scan, regressed
from lightning_modules.structure.terms import reselected

# Hidden states for each measured one, and states in all.
MOST_HIDDEN, MOST_STATES = 4, 12


class Contest(NamedTuple):
    """Attributes:
    rival: The ordinary model that the judge likes best, if there is one.
    lead: Of the fractional model over that, as twice the logarithm of the odds.
    outfitted: Some rival fits more closely than its further parameters can account for.
    misfit: The part of the fractional model's error that is not noise, over the variance.
    """

    rival: Model | None
    lead: float
    outfitted: bool
    misfit: float


def contest(study: FractionalStudy, fit: FractionalFit) -> Contest:
    """`fit` has been refined. No rival can be as simple as one that is exact."""
    misfit = 0.0 if is_white(fit) else plain(study, fit).mean * (1 - float(fit.noise.whiteness))
    rivals = [] if is_exact(fit) else [*_ladder(study, fit)]
    if not rivals:
        return Contest(None, math.inf, False, misfit)
    if fit.model.networks:  # whose weights a prior holds, so they are not charged for one by one
        fit = fit.of(fit.model.held(ORDER))
    closest, (fit, *rivals) = alike(study, fit, *rivals)
    count = closest.noise.effective
    least = floor(closest)

    def is_outfitted_by(rival: FractionalFit) -> bool:
        extra = max(1, _unknowns(rival) - _unknowns(fit))
        gain = count * math.log((fit.loss + least) / (rival.loss + least))
        return gain > extra + 3 * math.sqrt(2 * extra)  # three deviations of χ²

    best = min(rivals, key=lambda rival: criterion(rival, closest))
    lead = count * (criterion(best, closest) - criterion(fit, closest, networks=False))
    return Contest(best.model, lead, any(map(is_outfitted_by, rivals)), misfit)


def _unknowns(fit: FractionalFit) -> int:
    return len(fit.model.parameters.vector) + free_starts(fit) * len(fit.starts)


def _ladder(study: FractionalStudy, fractional: FractionalFit) -> Iterator[FractionalFit]:
    """The best rival with no hidden state, with one for each output, and so on, while that gains."""
    blank = study.library.blank.where(orders=(), time_unit=1.0).with_block(ORDER, None)
    flow = fractional.residual.flow
    # The same mesh and samples, in the user's own unit of time.
    own = replace(flow.on(flow.mesh * flow.unit), unit=1.0)
    residual = replace(plain(study, fractional).residual, flow=own)
    scan = Scan(Fit(residual, blank, fractional.starts), replace(study.library, blank=blank))
    count = len(blank.system.states)
    fit: FractionalFit | None = None
    decays: list[float] = []
    for hidden in range(max(1, min(MOST_HIDDEN, MOST_STATES // count - 1)) + 1):
        spaced = 1 / relaxation_times(own, 2 * hidden + 3)
        sets = (spaced[first::2][:hidden].tolist() for first in (1, 2, 3))
        starts = {tuple(each): _regressed(study, scan, each) for each in sets}
        for decay in (1 / relaxation_times(own, 7)[1::2]).tolist() if fit else ():
            # The new state adds nothing at first. Two must not share a rate.
            decay *= 1 + hidden / 10
            starts[*decays, decay] = _grown(study, uncorrected(fit), decay)
        tried = {key: roughly(study, start, 4) for key, start in starts.items()}
        chosen = min(tried, key=lambda key: tried[key].loss)
        if not math.isfinite(tried[chosen].loss):
            continue
        earlier = fit
        decays = [*chosen]
        fit = _sparse(study, tried[chosen])
        yield fit
        if is_exact(fit) or (earlier and is_white(fit) and better(study, fit, earlier) is earlier):
            return


def _sparse(study: FractionalStudy, start: FractionalFit) -> FractionalFit:
    """With the library's terms in any rate, and without a direct term that is of no use."""
    fit = refined(study, roughly(study, start), 2 * ITERATIONS)
    if study.options["direct"] is None and DIRECT in fit.model.parameters.blocks:
        without = roughly(study, fit.of(with_direct(fit.model, None)))
        fit = better(study, refined(study, without), fit)
    every = fit.model.where(rates=(ZERO,) * len(fit.model.system.rates))
    other = reselected(fit, replace(study.library, blank=every), ITERATIONS, floor(fit))
    return fit if other is fit else refined(study, other)


def _with_hidden(study: FractionalStudy, model: Model, decay: float) -> tuple[Model, list[Term]]:
    """With a further hidden state for each output, and the linear terms that those may have."""
    system = model.system
    linear = [term for term in study.library.terms(1) if term.expr != ONE]
    first = len(system.states)
    for place, name in enumerate(system.measured):
        rate = number(-decay) * state(first + place)
        stem = f"{name}_{first // len(system.measured)}"
        model, leaf = with_state(model, stem, decay * system.output_spread[place], rate)
        rates = [*model.system.rates]
        rates[place] += leaf
        model = model.where(rates=tuple(rates))
    return model, [Term(first + term.rate, term.expr) for term in linear]


def _grown(study: FractionalStudy, fit: FractionalFit, decay: float) -> FractionalFit:
    """With every linear term again, since the new state may give them a use."""
    model, added = _with_hidden(study, fit.model, decay)
    count = len(model.system.outputs)
    rows = range(count, len(model.system.states), count)
    every = [Term(row + term.rate % count, term.expr) for row in rows for term in added]
    terms = dict.fromkeys([*study.library.terms(1), *every], 0.0) | model.terms
    starts = np.pad(fit.starts, ((0, 0), (0, count)))
    return replace(fit, model=model.with_terms(terms), starts=starts)


def _regressed(study: FractionalStudy, scan: Scan, decays: Sequence[float]) -> FractionalFit:
    """By least squares along the measured paths, through which each h_k is a filtered term."""
    flow = scan.residual.flow
    model = scan.library.blank
    count = len(model.system.outputs)
    terms = study.library.terms(1)
    exprs = [term.expr for term in terms if term.rate == 0]
    values = scan.values(exprs, 1.0)
    drives = [values]
    times = flow.times.numpy()
    own = [np.ones_like(times)]
    for decay in decays:
        model, added = _with_hidden(study, model, decay)
        terms += added
        drives.append(flow.response(values[..., [e != ONE for e in exprs]], 1.0, decay))
        own.append(-np.expm1(-decay * times) / decay)
    direct = flow.controls()[..., : 0 if study.options["direct"] is False else None]
    shared = np.dstack([flow.sampled(flow.response(np.dstack(drives), 1.0)), direct])
    found = [regressed(scan.residual, place, shared, np.dstack(own)) for place in range(count)]
    coefficients: dict[Term, float] = {}
    for place, each in enumerate(found):
        mine = (term for term in terms if term.rate % count == place)
        coefficients |= dict(zip(mine, each.shared, strict=False))
    gains = np.array([each.shared[len(each.shared) - direct.shape[-1] :] for each in found])
    model = with_direct(model, gains if gains.size else None).with_terms(coefficients)
    return Fit(scan.residual, model, np.dstack([each.own for each in found]).reshape(len(times), -1))
