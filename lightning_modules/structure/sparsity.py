"""Adds terms to a model with latent states, and drops them, as far as the judge agrees."""

import math
from collections.abc import Sequence

import numpy as np

from lightning_modules.fields import kernel
from lightning_modules.fields.expressions import (
    ONE,
    control,
    delayed,
    parameter,
    state,
    substituted,
)
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import TERMS, Delay, Model, Term
from lightning_modules.fitting import judge
from lightning_modules.fitting.record import STEPS, Judged, Record, better, judged, polished
from lightning_modules.structure.chains import LAGS
from lightning_modules.thresholds import MOST_CANDIDATES, SIMPLER, UNSEEN_WORTH
from solvers.subsets import SubsetSearch

# The most terms that are added, and the most rounds. Beyond that a network extrapolates better.
MOST_ADDED = 8
ROUNDS = 3
# A second, richer set is proposed at this share of the price, for held-out data to decide on.
BOLD = 0.2
# A rise in the error, or a mode's growth in a window, below this share counts as none.
HARMLESS = 0.02
# A mode that decays by less than this share over a window counts as an integral.
DRIFT = 0.5


def _with(model: Model, kept: Sequence[int], new: Sequence[Term] = ()) -> Model:
    """With these of its terms, which keep their bounds, and `new` ones at zero."""
    parts = zip(model.parameters[TERMS], Block.of(np.zeros(len(new))), strict=True)
    block = Block.of(*(np.concatenate([own[[*kept]], more]) for own, more in parts))
    terms = (*(model.system.terms[k] for k in kept), *new)
    return model.where(terms=terms).with_block(TERMS, block)


def _reduced(total: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The Gram matrix of these columns and of the residuals, with all others eliminated."""
    norms = np.sqrt(total.diagonal() + 1e-300)
    scaled = total / norms / norms[:, None]
    kept = np.append(columns, True)
    across = scaled[np.ix_(~kept, kept)]
    inverse = np.linalg.pinv(scaled[np.ix_(~kept, ~kept)], 1e-12, hermitian=True)
    reduced = scaled[np.ix_(kept, kept)] - across.T @ inverse @ across
    usable = reduced.diagonal() > 1e-9  # the rest only repeat what the model has
    return reduced * np.outer(norms[kept] * usable, norms[kept] * usable)


def enriched(best: Judged, record: Record, offered: Sequence[Term]) -> Judged:
    """With more terms. It keeps its own: in latent coordinates, swaps mislead a linearisation."""
    most = len(best.fit.model.terms) + MOST_ADDED
    for _ in range(ROUNDS):
        fit = best.fit.of(best.trial.model)
        own = range(len(fit.model.system.terms))
        new = [term for term in offered if term not in fit.model.system.terms]
        if not (new and record.floor < fit.loss < math.inf) or len(own) >= min(
            most, MOST_CANDIDATES
        ):
            break
        wide = _with(fit.model, own, new)
        total = fit.of(wide).normal().total
        if not np.isfinite(total).all():
            break
        columns = wide.parameters.among_free(TERMS)
        columns[np.flatnonzero(columns)[: len(own)]] = False
        sets = SubsetSearch(_reduced(total, columns)).records(
            np.ones(len(new), bool), most - len(own)
        )
        costs = np.array([sum(judge.term_cost(new[k].expr) for k in s.columns) for s in sets])
        losses = np.log([subset.loss + record.floor + 1e-300 for subset in sets])
        picks = {int(np.argmin(losses + judge.price(fit) * share * costs)) for share in (1, BOLD)}
        before = best
        for pick in sorted(picks, key=lambda k: costs[k]):
            if terms := [new[k] for k in sets[pick].columns]:
                richer = polished(fit.of(_with(fit.model, own, terms)), STEPS, record.floor)
                best = better(judged(richer, record), best, record)
        if best is before:
            break
    return best


def pruned(best: Judged, record: Record) -> Judged:
    """Without the terms and the dead times that it can do without."""
    best = _fewer_terms(best, record)
    for index in reversed(range(len(best.fit.model.system.delays))):
        prompt = best.fit.of(_undelayed(best.trial.model, index))
        if prompt.loss < UNSEEN_WORTH * (best.fit.loss + record.floor):
            best = better(judged(polished(prompt, STEPS, record.floor), record), best, record)
    return _leaky(best, record)


def _leaky(best: Judged, record: Record) -> Judged:
    """A mode that outlasts a window is made to decay over one, unless the data clearly object.

    An integrator fits a slow drift as well as a leak does, but leaves every bound in a long run.
    """
    model = best.trial.model
    places = drifting(model, record)
    if not (places and model.system.hides_states and model.system.controls):
        return best
    levels = [Term(k, ONE) for k in places if Term(k, ONE) not in model.terms]
    leaks = [Term(k, state(k) - model.system.centre[k]) for k in places]
    model = _with(model, range(len(model.terms)), [*levels, *leaks])
    high = np.append(model.parameters[TERMS].high[: -len(leaks)], [-1 / record.span] * len(leaks))
    model = model.changed(TERMS, high=high, values=np.minimum(model.parameters[TERMS].values, high))
    leaky = judged(polished(best.fit.of(model), STEPS, record.floor), record)
    allowed = math.exp(judge.price(best.fit)) * (best.fit.loss + record.floor)
    return leaky if leaky.fit.loss < allowed else best


def _undelayed(model: Model, index: int) -> Model:
    """Each delay has the parameter at its own place in the block of the lags."""
    system = model.system
    changes = {delayed(k): delayed(k - 1) for k in range(index + 1, len(system.delays))}
    changes[delayed(index)] = control(system.delays[index].control)
    sources = [delay.control for k, delay in enumerate(system.delays) if k != index]
    block = Block.of(*(np.delete(part, index) for part in model.parameters[LAGS]))
    return model.with_block(LAGS, block if sources else None).where(
        rates=tuple(substituted(rate, changes) for rate in system.rates),
        terms=tuple(Term(rate, substituted(expr, changes)) for rate, expr in system.terms),
        delays=tuple(Delay(source, parameter(LAGS, k)) for k, source in enumerate(sources)),
    )


def _fewer_terms(best: Judged, record: Record) -> Judged:
    nonzero = np.flatnonzero(best.trial.model.parameters[TERMS].values).tolist()
    if len(nonzero) < len(best.trial.model.terms):  # a pole on its bound is an integrator
        best = judged(best.fit.of(_with(best.trial.model, nonzero)), record)
    fit = best.fit.of(best.trial.model)
    count = len(nonzero)
    if not (math.isfinite(fit.loss) and 0 < count <= MOST_CANDIDATES):
        return best
    total = _reduced(fit.normal().total, fit.model.parameters.among_free(TERMS))
    if not np.isfinite(total).all():
        return best
    # With every coefficient at zero, the residuals are the target of a linear regression.
    shift = np.eye(count + 1)
    shift[:, -1] = np.append(fit.model.parameters[TERMS].values, -1)
    search = SubsetSearch(shift.T @ total @ shift)
    price = judge.price(fit)
    sets = search.records(np.zeros(count, bool), count, range(count))
    ideal = min(sets, key=lambda s: judge.criterion(s.loss, len(s.columns), price, record.floor))
    # Where the linearisation promised too much, half as many are dropped.
    sizes = {len(subset.columns): subset for subset in sets}
    dropped = count - len(ideal.columns)
    while dropped:
        columns, values, _ = sizes[count - dropped]
        model = _with(fit.model, columns)
        block = model.parameters[TERMS]
        model = model.changed(TERMS, values=values.clip(block.low, block.high))
        simpler = judged(polished(record.started(model, fit), STEPS, record.floor), record)
        # Smooth errors make terms dear, so held-out data must agree unless the loss hardly moves.
        unneeded = judge.prefers(simpler.fit, fit, math.log(fit.count) / fit.count, record.floor)
        share = SIMPLER if unneeded else HARMLESS
        allowed = (1 + share) * best.error + record.study.options["threshold"]
        if judge.prefers(simpler.fit, fit, price, record.floor) and simpler.error <= allowed:
            return simpler
        dropped //= 2
    return best


def state_matrix(model: Model) -> np.ndarray:
    """The rates' Jacobian at the centre of the states, with no control."""
    point = np.zeros((1, len(model.system.inputs)))
    point[0, : len(model.system.states)] = model.system.centre
    return kernel.jacobians(model.held(), point)[1][0]


def drifting(model: Model, record: Record) -> list[int]:
    """For each mode that hardly decays over a window, the state that shows it most."""
    spread = np.array(model.system.spread)
    poles, modes = np.linalg.eig(np.nan_to_num(state_matrix(model) * spread / spread[:, None]))
    return sorted({int(abs(mode).argmax()) for mode in modes.T[abs(poles) * record.span < DRIFT]})


def grows(model: Model, record: Record) -> bool:
    matrix = state_matrix(model)
    rate = np.linalg.eigvals(matrix).real.max() if np.isfinite(matrix).all() else math.inf
    return bool(rate * record.span > HARMLESS)
