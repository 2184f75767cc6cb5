"""The best linear model: of the measured states alone, or with latent ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_modules.fields.expressions import ONE, ZERO, Expr, control, parameter, state
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import Model, System, Term
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.judge import Trial
from lightning_modules.fitting.record import (
    STEPS,
    Judged,
    Record,
    better,
    judged,
    polished,
)
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.fitting.study import Study
from lightning_modules.flows.driving import with_delays
from lightning_modules.structure import orders
from lightning_modules.structure.chains import DOSES, LAGS, Chain, Plant
from lightning_modules.structure.orders import Fitted
from lightning_modules.structure.sparsity import enriched, grows, pruned
from lightning_modules.thresholds import MOST_CANDIDATES

# The most states of all outputs together. Each output gets an equal share, and needs two.
MOST_STATES = 20
# The steps that one row of a regression spans. Over several, the change stands out from the noise.
SUMMED = (1, 8)
T = TypeVar("T")


class Linear(NamedTuple):
    """`ladders` have each output's chain of every order, and `chains` the chosen ones."""

    record: Record
    best: Judged
    ladders: list[list[Fitted]]
    chains: list[Fitted]


def once(search: Callable[[Study], T]) -> Callable[[Study], T]:
    """Remembered, for all studies that have the same validation and interpolation."""

    @wraps(search)
    def remembered(study: Study) -> T:
        return study.remembered(_key(remembered, study), lambda: search(study))

    return remembered


def _key(search: Callable, study: Study) -> tuple:
    return search, study.structure.hidden, study.structure.window, study.structure.degree


def best_linear(study: Study, latent: bool = True) -> Trial:
    """For data without a grid. Without `latent`, no search for such states is begun."""
    if latent or _key(latent_linear, study) in study.memo:
        return latent_linear(study).best.trial
    return measured_linear(study).trial


@once
def measured_linear(study: Study) -> Judged:
    return _measured(Record(study), {})


@once
def latent_linear(study: Study) -> Linear:
    found = _search(record := Record(study))
    if not record.doses.any() or orders.is_noise(found.best.fit):
        return found
    pulses = _search(replace(record, dosing=False))
    return pulses if judge.confirms(pulses.best.trial, found.best.trial) else found


def joined(chains: Sequence[Fitted], record: Record) -> Fit[Simulation]:
    """One model of all outputs, with each chain's own starts."""
    model = Plant([each.chain for each in chains], record, record.study.structure.limits).model
    starts = [each.fit.starts for each in chains]
    columns = [*(own[:, :1] for own in starts), *(own[:, 1:] for own in starts)]
    residual = min((each.fit.residual for each in chains), key=lambda own: own.flow.tolerance)
    whole = replace(record.simulation(model.system.degree), flow=residual.flow)
    return Fit(whole, model, np.concatenate(columns, 1))


def _search(record: Record) -> Linear:
    count = len(record.columns)
    if 2 * count > MOST_STATES:
        return Linear(record, _measured(record, {}), [], [])
    parts = [record.only(k) for k in range(count)]
    degrees = orders.interpolations(record)
    most = min(orders.MOST_ORDER, MOST_STATES // count)
    ladders: list[list[Fitted]] = []
    for part in parts:
        ladders.append(orders.ladder(part, degrees, most))
        if skip := orders.unknown_past(ladders[-1][-1], part):
            return _search(replace(record, skip=skip))
        if count > 1:  # a system has one interpolation
            degrees = [ladders[0][-1].chain.degree]
            ladders[-1] = [_under(degrees[0], each, part) for each in ladders[-1]]
    chains = [*map(orders.settled, map(orders.chosen, ladders, parts), parts)]
    plain = [*map(orders.uncentred, chains, parts)]
    best = judged(joined(plain, record), record)
    coupled = enriched(best, record, _couplings(plain))
    best = pruned(_stable(coupled, best, record), record)
    if count > 1:
        lags = _first_lags([each.chain for each in chains], record)
        rival = pruned(_measured(record, lags, degrees[0]), record)
        best = better(_stable(rival, best, record), best, record)
    return Linear(record, best, ladders, chains)


def _stable(new: Judged, old: Judged, record: Record) -> Judged:
    """The new model, unless it grows where the chains found that the data do not."""
    return old if grows(new.fit.model, record) and not grows(old.fit.model, record) else new


def _under(degree: int, found: Fitted, record: Record) -> Fitted:
    if found.chain.degree == degree:
        return found
    return orders.refined(orders.projected(replace(found.chain, degree=degree), record), record)


def _couplings(chains: Sequence[Fitted]) -> list[Term]:
    """Each output's first state, in the rates of the other outputs' chains."""
    owners = [*range(len(chains))]
    owners += [k for k, each in enumerate(chains) for _ in range(each.chain.order - 1)]
    return [
        Term(rate, state(k) - each.chain.level)
        for rate, owner in enumerate(owners)
        for k, each in enumerate(chains)
        if k != owner
    ]


def _first_lags(chains: Sequence[Chain], record: Record) -> dict[int, float]:
    """For every control, the shortest that any output has, or next to none."""
    lags = dict.fromkeys(np.flatnonzero(~record.doses).tolist(), record.step / 2)
    found = [item for chain in chains for item in chain.having(LAGS).items()]
    return lags | {key.column: lag for key, lag in sorted(found, key=lambda item: -item[1])}


def _measured(record: Record, lags: dict[int, float], degree: int | None = None) -> Judged:
    """x' = A x + B u + c in the measured states: by the trapezoidal rule, then by simulation."""
    blank = record.study.library.blank.system
    count = len(blank.measured)
    system = System(
        states=blank.measured,
        controls=blank.controls,
        measured=blank.measured,
        rates=(ZERO,) * count,
        outputs=tuple(map(state, range(count))),
        centre=tuple(record.output_scaling.centre.tolist()),
        spread=blank.output_spread,
        output_spread=blank.output_spread,
        degree=record.study.structure.degree if degree is None else degree,
    )
    model = Model(system)
    inputs: dict[int, Expr] = {k: control(k) for k in range(len(blank.controls))}
    for index, column in enumerate(lags):
        model, inputs[column] = model.with_delay(column, parameter(LAGS, index))
    model = model.with_block(LAGS, Block.of([*lags.values()], low=0) if lags else None)
    guesses = (record.guessed(_regressed(model, inputs, record, steps)) for steps in SUMMED)
    fit = min(guesses, key=lambda guess: guess.loss)
    if len(fit.model.terms) <= MOST_CANDIDATES:
        fit = polished(fit, STEPS, record.floor)
    return judged(fit, record)


def _regressed(model: Model, inputs: dict[int, Expr], record: Record, summed: int) -> Model:
    """With terms in the states and these `inputs`, or jumps for those that are doses."""
    system = model.system
    windows = record.windows
    drive = with_delays(model, windows.control.with_degree(system.degree))
    steps = windows.times.diff().numpy()[..., None]
    channels = [system.inputs.index(leaf) - len(system.states) for leaf in inputs.values()]
    between = drive((windows.times[:, 1:] + windows.times[:, :-1]) / 2).numpy()[..., channels]
    given = drive(windows.times[:, 1:].contiguous()).numpy()[..., channels]
    levels = record.output_scaling.offset
    truth = record.truth - levels
    offsets = record.control_scaling.offset
    pushes = np.where(record.doses, given, steps * (between - offsets))
    table = np.concatenate([steps * (truth[:, 1:] + truth[:, :-1]) / 2, pushes, steps], -1)
    changes = np.diff(truth, axis=1)
    summed = min(summed, changes.shape[1])
    table, changes = (sliding_window_view(x, summed, 1).sum(-1) for x in (table, changes))
    kept = np.isfinite(changes).all(-1)
    norms = np.linalg.norm(table[kept], axis=0) + 1e-300
    values = np.linalg.lstsq(table[kept] / norms, changes[kept], 1e-7)[0].T / norms
    pairs = zip([*system.outputs, *inputs.values()], [*levels, *offsets], strict=True)
    factors = [*(leaf - offset for leaf, offset in pairs), ONE]
    dosed = np.concatenate([np.zeros(len(values), bool), record.doses, [False]])
    places = [*np.ndindex(values.shape)]
    terms = {Term(rate, factors[k]): values[rate, k] for rate, k in places if not dosed[k]}
    doses = [(rate, k) for rate, k in places if dosed[k]]
    jumps = (Term(rate, parameter(DOSES, n) * factors[k]) for n, (rate, k) in enumerate(doses))
    model = model.with_terms(terms).where(jumps=tuple(jumps))
    return model.with_block(DOSES, Block.of([values[place] for place in doses]) if doses else None)
