"""Adds terms to a model with latent states, and drops them, as far as the judge agrees."""

import math
from collections.abc import Sequence

import numpy as np

from lightning_modules.fields import kernel
from lightning_modules.fields.expressions import control, delayed, parameter, substituted
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import TERMS, Delay, Model, Term
from lightning_modules.fitting import judge
from lightning_modules.fitting.record import STEPS, Judged, Record, better, judged, polished
from lightning_modules.flows.driving import lags
from lightning_modules.structure.chains import LAGS
from lightning_modules.thresholds import MOST_CANDIDATES
from solvers.subsets import SubsetSearch

# The most terms that one round adds, and the most rounds.
MOST_ADDED, ROUNDS = 8, 3
# A second, richer set is proposed at this share of the price, for held-out data to decide on.
BOLD = 0.2
# The share by which dropping terms may raise the error, and by which a mode may grow in a window.
HARMLESS = 0.02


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
    for _ in range(ROUNDS):
        fit = best.fit.of(best.trial.model)
        own = range(len(fit.model.system.terms))
        new = [term for term in offered if term not in fit.model.system.terms]
        if not (new and record.floor < fit.loss < math.inf) or len(own) > MOST_CANDIDATES:
            break
        wide = _with(fit.model, own, new)
        total = fit.of(wide).normal().total
        if not np.isfinite(total).all():
            break
        columns = wide.parameters.among_free(TERMS)
        columns[np.flatnonzero(columns)[: len(own)]] = False
        sets = SubsetSearch(_reduced(total, columns)).records(np.ones(len(new), bool), MOST_ADDED)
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
        model = best.trial.model
        if lags(model)[index] < record.step or delayed(index) not in model.system.parts:
            prompt = polished(best.fit.of(_undelayed(model, index)), STEPS, record.floor)
            best = better(judged(prompt, record), best, record)
    return best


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
    """Without the terms that would not earn their place even if the errors were independent."""
    nonzero = np.flatnonzero(best.trial.model.parameters[TERMS].values).tolist()
    if len(nonzero) < len(best.trial.model.terms):  # a pole on its bound is an integrator
        best = judged(best.fit.of(_with(best.trial.model, nonzero)), record)
    fit, count = best.fit.of(best.trial.model), len(nonzero)
    if not (math.isfinite(fit.loss) and 0 < count <= MOST_CANDIDATES):
        return best
    total = _reduced(fit.normal().total, fit.model.parameters.among_free(TERMS))
    if not np.isfinite(total).all():
        return best
    # With every coefficient at zero, the residuals are the target of a linear regression.
    shift = np.eye(count + 1)
    shift[:, -1] = np.append(fit.model.parameters[TERMS].values, -1)
    search = SubsetSearch(shift.T @ total @ shift)
    price = min(judge.price(fit), (math.log(fit.count) + 2) / fit.count)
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
        allowed = (1 + 5 * HARMLESS) * best.error + record.study.options["threshold"]
        if judge.prefers(simpler.fit, fit, price, record.floor) and simpler.error <= allowed:
            return simpler
        dropped //= 2
    return best


def state_matrix(model: Model) -> np.ndarray:
    """The rates' Jacobian at the centre of the states, with no control."""
    point = np.zeros((1, len(model.system.inputs)))
    point[0, : len(model.system.states)] = model.system.centre
    return kernel.jacobians(model.held(), point)[1][0]


def grows(model: Model, record: Record) -> bool:
    matrix = state_matrix(model)
    rate = np.linalg.eigvals(matrix).real.max() if np.isfinite(matrix).all() else math.inf
    return bool(rate * record.span > HARMLESS)
