"""A model's equations as text, in the user's units."""

from collections import Counter

import numpy as np

from lightning_modules.fields.expressions import Expr, nodes, operands
from lightning_modules.fields.system import DIRECT, ORDER, Model, System
from solvers.spectral.space import Operator


def name_of(leaf: Expr, system: System) -> str:
    if leaf.op == "slope":
        assert system.domain is not None
        return Operator(*leaf.value[1:]).label(system.states[leaf.value[0]], system.domain.axes)
    names = {"state": system.states, "control": system.controls, "output": system.measured}
    return "t" if leaf.op == "time" else names[leaf.op][leaf.value]


def _text(expr: Expr, system: System) -> str:
    parts = [_text(arg, system) for arg in expr.args] if expr.op != "item" else []
    match expr.op:
        case "item":
            return "network"
        case "number":
            return f"{expr.value:.12g}"
        case "mul":
            powers = Counter(_text(factor, system) for factor in operands(expr, "mul"))
            return " ".join(
                base if power == 1 else f"{base}^{power}" for base, power in powers.items()
            )
        case "sub":
            return f"({' - '.join(parts)})".replace("- -", "+ ")
    if parts:
        return f"{expr.op}{parts[0]}" if expr.args[0].op == "sub" else f"{expr.op}({parts[0]})"
    name = name_of(expr, system)
    return f"[{name}]" if " " in name else name


def direct_gains(model: Model) -> np.ndarray:
    """The matrix c in  y = z + c u."""
    system, gains = model.system, np.zeros((len(model.system.outputs), len(model.system.controls)))
    for row, expr in enumerate(system.outputs):
        for node in nodes([expr]):
            if node.op == "mul":
                gains[row, node.args[1].value] = model.parameters[DIRECT].values[
                    node.args[0].value[1]
                ]
    return gains


def rate_units(model: Model) -> np.ndarray:
    """What turns each rate into one in the user's unit of time."""
    orders = model.parameters[ORDER].values if model.system.orders else 1.0
    return np.ones(len(model.system.states)) * model.system.time_unit**-orders


def lines(model: Model) -> list[str]:
    """One for each state, such as 'dx/dt = -0.1 x^3 + 2 y^3 + network'."""
    system, units, found = model.system, rate_units(model), []
    for place, (name, rate) in enumerate(zip(system.states, system.rates, strict=True)):
        parts = [
            " ".join(
                [
                    f"{value * units[place]:.6g}",
                    *[_text(term.expr, system)] * (term.expr.op != "number"),
                ]
            )
            for term, value in model.terms.items()
            if term.rate == place and value
        ]
        fixed = [_text(part, system) for part in operands(rate, "add")]
        parts = [
            *(text for text in fixed if text != "network"),
            *parts,
            *["network"] * ("network" in fixed),
        ]
        side = " + ".join(parts).replace("+ -", "- ") or "0"
        if not system.orders:
            found.append(f"d{name}/dt = {side}")
            continue
        gains = zip(direct_gains(model)[place], system.controls, strict=True)
        direct = "".join(f" {'-' if c > 0 else '+'} {abs(c):.6g} {u}" for c, u in gains if c)
        found.append(f"D^α {f'({name}{direct})' if direct else name} = {side}")
    return found
