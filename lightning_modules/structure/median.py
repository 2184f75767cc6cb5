"""Several models side by side as one, whose outputs are the medians of theirs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_modules.fields.expressions import Expr, call
from lightning_modules.fields.parameters import Parameters
from lightning_modules.fields.system import TERMS, Delay, Model, Term
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.structure.chains import latent_names


def median(values: Sequence[Expr]) -> Expr:
    """Of one, three or five, by comparisons alone."""
    if len(values) == 5:  # neither the least nor the greatest of four is the median
        a, b, c, d, e = values
        low = call("max", call("min", a, b), call("min", c, d))
        high = call("min", call("max", a, b), call("max", c, d))
        return median([low, high, e])
    if len(values) == 3:
        a, b, c = values
        return call("max", call("min", a, b), call("min", call("max", a, b), c))
    (only,) = values
    return only


def is_median(model: Model) -> bool:
    first = model.system.outputs[0]
    return first.op == "max" and first.args[1].op == "min"


def _moved(model: Model, suffix: str, states: int, delays: int) -> Model:
    """With its states and delays counted on from these, and with its blocks renamed."""

    def moved(expr: Expr) -> Expr:
        shifts = {"state": states, "delayed": delays}
        value = expr.value
        if expr.op in shifts:
            value += shifts[expr.op]
        elif expr.op == "net":
            value += suffix
        elif expr.op == "parameter":
            value = (value[0] + suffix, value[1])
        return Expr(expr.op, tuple(map(moved, expr.args)), value)

    system = model.system
    changed = replace(
        system,
        rates=tuple(map(moved, system.rates)),
        outputs=tuple(map(moved, system.outputs)),
        terms=tuple(Term(rate + states, moved(expr)) for rate, expr in system.terms),
        jumps=tuple(Term(rate + states, moved(expr)) for rate, expr in system.jumps),
        delays=tuple(Delay(column, moved(lag)) for column, lag in system.delays),
        networks=tuple(each._replace(name=each.name + suffix) for each in system.networks),
    )
    blocks = model.parameters.blocks.items()
    return Model(changed, Parameters({k if k == TERMS else k + suffix: b for k, b in blocks}))


def median_of(fits: Sequence[Fit[Simulation]]) -> Fit[Simulation]:
    """Of fits to one residual."""
    members: list[Model] = []
    for fit in fits:
        states = sum(len(each.system.states) for each in members)
        delays = sum(len(each.system.delays) for each in members)
        members.append(_moved(fit.model, f"_{len(members) + 1}", states, delays))
    systems = [each.system for each in members]
    parts = {
        name: tuple(item for system in systems for item in getattr(system, name))
        for name in ("rates", "centre", "spread", "networks", "delays", "jumps")
    }
    names = latent_names([*systems[0].measured, *systems[0].controls])
    outputs = zip(*(system.outputs for system in systems), strict=True)
    blocks = {name: block for each in members for name, block in each.parameters.blocks.items()}
    model = Model(systems[0], Parameters(blocks)).where(
        states=tuple(next(names) for _ in parts["rates"]),
        outputs=tuple(map(median, outputs)),
        start_prior=(),
        **parts,
    )
    model = model.with_terms({term: c for each in members for term, c in each.terms.items()})
    return Fit(fits[0].residual, model, np.concatenate([fit.starts for fit in fits], 1))
