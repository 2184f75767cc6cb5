"""Proposes sums of linear fractional elements, as the fractional Maxwell and Zener models are.

The output is  y = Σ z_k + c u,  with  D^α_k z_k = b_k u − a_k z_k.  Without a control, the record
is taken for the response to one step, and u is 1.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.expressions import ONE, ZERO, Expr, control, state
from lightning_modules.fields.library import degree
from lightning_modules.fields.system import TERMS, Term
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.fractional import (
    FractionalStudy,
    with_direct,
    with_orders,
    with_state,
)
from lightning_modules.fitting.settling import (
    ITERATIONS,
    FractionalFit,
    floor,
    is_exact,
    is_white,
    plain,
    refined,
    roughly,
    uncorrected,
)
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.flows.fractional import FractionalFlow
from lightning_modules.structure.scan import regressed
from lightning_modules.structure.terms import reselected

MOST_ELEMENTS = 3
# The elements that a search starts from have these orders, and this many times of relaxation.
ORDERS, TIMES = (0.25, 0.5, 0.75, 0.95), 9
# The combinations of them, best by least squares, that are then fitted.
TRIED = 3


class _Element(NamedTuple):
    alpha: float
    decay: float
    responses: np.ndarray  # to each drive, at the samples


def relaxation_times(flow: FractionalFlow, count: int) -> np.ndarray:
    """In the flow's unit, evenly in their logarithm from the shortest step to the record's span."""
    steps = flow.times.diff()
    return np.geomspace(float(steps[steps > 0].min()), float(flow.times.max()), count) / flow.unit


def _most(study: FractionalStudy, fit: FractionalFit) -> int:
    """Runs without a control may each have been set going in another way, so they get one."""
    system = fit.model.system
    if len(system.outputs) > 1 or not (system.controls or len(fit.starts) == 1):
        return 1
    # A linear equation without a control is the Zener model of a relaxation, and is asked for so.
    zener = study.options["field"] == "linear" and not system.controls
    return study.options["elements"] or (1 if zener else MOST_ELEMENTS)


def sums(study: FractionalStudy, single: FractionalFit) -> Iterator[FractionalFit]:
    """The best sums of two elements, and then of three, for as long as a misfit is left.

    Under a control, each comes without an offset and with one.
    """
    if _most(study, single) == 1 or is_exact(single):
        return
    if is_white(single) and all(degree(term.expr) <= 1 for term in single.model.terms):
        return
    residual = uncorrected(plain(study, single)).residual
    elements = _grid(residual.flow)
    for count in range(2, _most(study, single) + 1):
        chosen = _best_combinations(study, residual, elements, count)
        for offset in (False, True) if single.model.system.controls else (True,):
            starts = (_passive(_start(study, residual, each, offset)) for each in chosen)
            fit = min((roughly(study, start) for start in starts), key=lambda each: each.loss)
            fit = pruned(study, fit)
            yield fit
            if is_exact(fit) or is_white(fit):
                return


def _passive(fit: FractionalFit) -> FractionalFit:
    """No element may grow by itself."""
    own = np.array([term.expr.op == "state" for term in fit.model.terms], bool)
    high = np.where(own, 0, np.inf)
    values = fit.model.parameters[TERMS].values.clip(max=high)
    return fit.of(fit.model.changed(TERMS, values=values, high=high))


def pruned(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """Refined, and without the terms that the judge finds no use for."""
    fit = refined(study, _passive(fit), 2 * ITERATIONS)
    other = reselected(fit, replace(study.library, candidates=()), ITERATIONS, floor(fit))
    return fit if other is fit else refined(study, _passive(other))


def _grid(flow: FractionalFlow) -> list[_Element]:
    drives = flow.on_mesh.numpy()[..., :-1]
    drives = drives if drives.size else np.ones((*drives.shape[:2], 1))
    return [
        _Element(alpha, time**-alpha, flow.sampled(flow.response(drives, alpha, time**-alpha)))
        for alpha, time in itertools.product(ORDERS, relaxation_times(flow, TIMES).tolist())
    ]


def direct_columns(study: FractionalStudy, flow: FractionalFlow) -> np.ndarray:
    """The controls at the samples, unless a direct term is ruled out."""
    return flow.controls()[..., : 0 if study.options["direct"] is False else None]


def _best_combinations(
    study: FractionalStudy, residual: Simulation, elements: Sequence[_Element], count: int
) -> list[list[_Element]]:
    """By least squares on all of them, from one Gram matrix."""
    direct = direct_columns(study, residual.flow)
    table = np.dstack(
        [
            *(element.responses for element in elements),
            direct,
            np.ones_like(residual.truth),
            np.nan_to_num(residual.truth),
        ]
    )
    table = (table * residual.weights * residual.seen).reshape(-1, table.shape[-1])
    table /= np.linalg.norm(table, axis=0) + 1e-300
    gram = table.T @ table
    width = elements[0].responses.shape[-1]
    choices = np.array([*itertools.combinations(range(len(elements)), count)])
    own = (choices[..., None] * width + np.arange(width)).reshape(len(choices), -1)
    common = np.arange(width * len(elements), len(gram) - 1)
    columns = np.hstack([own, np.tile(common, (len(own), 1))])
    pulls = gram[columns, -1]
    # The ridge keeps two like elements from cancelling each other with huge gains.
    blocks = gram[columns[..., None], columns[:, None]] + 1e-6 * np.eye(columns.shape[1])
    gains = (np.linalg.solve(blocks, pulls[..., None])[..., 0] * pulls).sum(1)
    return [[elements[k] for k in choice] for choice in choices[np.argsort(-gains)[:TRIED]]]


def _start(
    study: FractionalStudy, residual: Simulation, elements: Sequence[_Element], offset: bool
) -> FractionalFit:
    """The first element holds the output's offset and its start. The others start at rest."""
    model = study.library.blank
    system = model.system
    drives: list[Expr] = [*map(control, range(len(system.controls)))] or [ONE]
    direct = direct_columns(study, residual.flow)
    shared = np.dstack([*(element.responses for element in elements), direct])
    found = regressed(residual, 0, shared, np.full_like(residual.truth, offset))
    gains = iter(found.shared.tolist())
    terms = {Term(0, ONE): elements[0].decay * float(found.own.mean())} if offset else {}
    for place, element in enumerate(elements):
        if place:
            model = with_state(model, f"{system.measured[0]}_{place + 1}", system.spread[0])[0]
        terms[Term(place, state(place))] = -element.decay
        for drive in drives:
            terms[Term(place, drive)] = terms.get(Term(place, drive), 0.0) + next(gains)
    model = model.where(
        states=(f"{system.measured[0]}_1", *model.system.states[1:]),
        outputs=(sum(map(state, range(len(elements))), ZERO),),
        starts=tuple(Term(place, ZERO) for place in range(1, len(elements))),
    )
    model = with_direct(model, np.array([[*gains]]) if direct.size else None)
    model = with_orders(model.with_terms(terms), [element.alpha for element in elements])
    return Fit(residual, model, np.pad(found.own, ((0, 0), (0, len(elements) - 1))))
