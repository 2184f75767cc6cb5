"""Proposes what acts inside the rates of latent states: sparse terms, or a small network."""

import math
from dataclasses import replace

import numpy as np
import torch

from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import (
    Expr,
    call,
    nodes,
    number,
    parameter,
    state,
    substituted,
)
from lightning_modules.fields.library import Scaling, monomials
from lightning_modules.fields.networks import Network, initialised
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import TERMS, Model, Term
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.record import STEPS, Judged, Record, judged, polished, states_of
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.flows.driving import drive
from lightning_modules.structure.chains import LAGS, rounded
from lightning_modules.structure.orders import is_noise
from lightning_modules.structure.sparsity import drifting, enriched, pruned
from lightning_modules.thresholds import MOST_CANDIDATES, USUAL_DEGREE

# Dry friction is tanh(v / slip). The slip is first this share of v's spread, and at least the next.
SLIP = "slip"
FIRST_SLIP = 0.05
LEAST_SLIP = 1e-3
# A network's tanh units, its fits from random starts, and the rounds of each.
UNITS = 5
STARTS = 5
ROUNDS = 3
# The prior's precision on a network's weights, in units of the errors' variance.
RIDGE = 3.0
# What cuts the loss by this factor is the plant's own form.
FORM = 30
# Any other product is held level from this share of its range beyond what the data show.
MARGIN = 0.5


def _table(fit: Fit[Simulation]) -> np.ndarray:
    """The model's inputs along its simulation."""
    seen = fit.residual.seen.any(-1)
    return np.column_stack([states_of(fit), drive(fit.model, fit.residual.flow)[seen]])


def _arguments(fit: Fit[Simulation], record: Record) -> list[Expr]:
    """The states and the controls that reach the rates, but for a state that is an integral.

    That one drifts out of its range in a long run, where any function of it is a guess.
    """
    system = fit.model.system
    used = set(nodes(term.expr for term in system.terms))
    controls = [
        leaf for leaf in system.inputs if leaf.op in ("control", "delayed") and leaf in used
    ]
    kept = sorted(set(range(len(system.states))) - set(drifting(fit.model, record)))
    return [*map(state, kept), *controls]


def with_terms(base: Judged, record: Record) -> Judged:
    """With powers and products of the states and controls, dry friction, or quadratic drag."""
    fit = base.fit.of(base.trial.model)
    system = fit.model.system
    leaves = _arguments(fit, record)
    table = _table(fit)[:, [system.inputs.index(leaf) for leaf in leaves]]
    scaling = Scaling.of(torch.from_numpy(table))
    # A latent state has no zero of its own, so powers are about the mean where that is far off.
    far = (abs(scaling.centre) > scaling.spread / 2) & system.hides_states
    offsets = np.where(far, rounded(scaling), scaling.offset).tolist()
    factors = [leaf - offset for leaf, offset in zip(leaves, offsets, strict=True)]
    count = len(system.outputs)
    speeds = {*system.inputs[:count], *(e for e in system.rates[:count] if e.op == "state")}
    rubbing = {
        call("tanh", leaf / (FIRST_SLIP * system.spread[leaf.value])): leaf
        for leaf in leaves
        if leaf in speeds and abs(system.centre[leaf.value]) < system.spread[leaf.value]
    }
    own = [Term(v.value, e) for rub, v in rubbing.items() for e in (rub, v * call("abs", v))]
    room = MOST_CANDIDATES // 2 // len(system.states)
    degrees = (k for k in range(USUAL_DEGREE, 1, -1) if math.comb(len(factors) + k, k) <= room)
    powers = [e for x in factors for e in (x * x, x * x * x)]
    exprs = [*dict.fromkeys([*monomials(factors, next(degrees, 1)), *powers])]
    exprs = exprs[1 + len(factors) :] if system.hides_states else exprs
    offered = [*own, *(Term(rate, e) for rate in range(len(system.states)) for e in exprs)]
    found = enriched(base, record, offered)
    if found is base:
        return base
    if chosen := {expr: rubbing[expr] for _, expr in found.fit.model.terms if expr in rubbing}:
        model = _with_slips(found.trial.model, chosen)
        found = pruned(
            judged(polished(found.fit.of(model), 2 * STEPS, record.floor), record), record
        )
    if has_form(sparse := pruned(found, record), base):
        return sparse
    # Outside the data only the linear part is left, so it must keep all of its damping.
    if _damping(found) < _damping(base):
        return base
    return judged(found.fit.of(_bounded(found.fit)), record)


def _damping(found: Judged) -> int:
    """The number of the poles' coefficients that are clear of the edge of stability."""
    block = found.fit.model.parameters[TERMS]
    return int(np.count_nonzero(np.isfinite(block.high) & (block.values < 0)))


def _bounded(fit: Fit[Simulation]) -> Model:
    """A product that only approximates runs away outside its data, so it is held level there."""
    evaluator = Evaluator(fit.model)
    terms = fit.model.system.terms
    leaves = evaluator.leaves(torch.from_numpy(_table(fit)))
    values = evaluator.function([term.expr for term in terms])(leaves).numpy()
    bounded = []
    for (rate, expr), own in zip(terms, values, strict=True):
        ends = (own.min() - MARGIN * np.ptp(own), own.max() + MARGIN * np.ptp(own))
        low, high = (number(float(f"{end:.3g}")) for end in ends)
        level = call("min", call("max", expr, low), high)
        bounded.append(Term(rate, level if expr.op == "mul" else expr))
    return fit.model.where(terms=tuple(bounded))


def has_form(found: Judged, base: Judged) -> bool:
    """Whether what it adds explains so much that it is more than an approximation."""
    confirmed = math.sqrt(FORM) * found.error < base.error
    return is_noise(found.fit) or (confirmed and FORM * found.fit.mean < base.fit.mean)


def _with_slips(model: Model, rubbing: dict[Expr, Expr]) -> Model:
    """With a parameter for the width of each of these terms."""
    changes = {e: call("tanh", v / parameter(SLIP, k)) for k, (e, v) in enumerate(rubbing.items())}
    terms = tuple(Term(rate, substituted(expr, changes)) for rate, expr in model.system.terms)
    spreads = np.array([model.system.spread[leaf.value] for leaf in rubbing.values()])
    block = Block.of(FIRST_SLIP * spreads, low=LEAST_SLIP * spreads)
    return model.where(terms=terms).with_block(SLIP, block)


def with_network(base: Judged, record: Record, seed: int) -> Fit[Simulation]:
    """With a network that adds to every rate, and at first adds nothing."""
    fit = base.fit.of(base.trial.model)
    system = fit.model.system
    table = _table(fit)
    leaves = _arguments(fit, record)
    values = table[:, [system.inputs.index(leaf) for leaf in leaves]]
    rates = kernel.jacobians(fit.model.held(), table)[0]
    spread = values.std(0)
    scaling = (values.mean(0), np.where(spread > 0, spread, 1), rates.std(0))
    sizes = (len(leaves), UNITS, len(system.states))
    network = Network("network", "tanh", sizes, *(tuple(part.tolist()) for part in scaling))
    fit = replace(fit, model=fit.model.with_network(*initialised(network, seed), leaves))
    # A dead time's sensitivity costs two simulations, so it waits for the last round.
    for held in [bool(system.delays)] * (ROUNDS - 1) + [False]:
        model = fit.model.changed("network", centre=0.0, precision=RIDGE * fit.mean)
        model = model.changed(LAGS, free=not held) if system.delays else model
        fit = polished(fit.of(model), STEPS)
    return fit
