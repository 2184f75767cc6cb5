"""What an engineer reads off a linear part: gains, time constants, resonances and dead times."""

import math

import numpy as np

from lightning_modules.fields import kernel
from lightning_modules.fields.expressions import (
    ZERO,
    Expr,
    control,
    delayed,
    operands,
    state,
    substituted,
)
from lightning_modules.fields.system import Model, Term
from lightning_modules.flows.driving import lags

# The most modes and gains that are listed.
MOST = 12
# A pole below this share of the fastest one is at zero.
ROUNDING = 1e-10
# A steady gain below this share of the direct one is none.
CANCELLED = 1e-4


def _is_linear(expr: Expr) -> bool:
    if expr.op in ("add", "sub"):
        return all(map(_is_linear, expr.args))
    varying = [f for f in operands(expr, "mul") if f.op not in ("number", "parameter")]
    if expr.op == "mul":
        return len(varying) <= 1 and all(map(_is_linear, varying))
    return expr.op in ("state", "control", "delayed", "number", "parameter")


def _sensed(expr: Expr) -> Expr:
    """What reaches a sensor that saturates or loses the sign."""
    limited = expr.op in ("min", "max") and expr.args[1].op == "number"
    return _sensed(expr.args[0]) if limited or expr.op == "abs" else expr


def _linear_part(model: Model) -> Model | None:
    """Without its static functions, and with each control as one more state.

    There is none where the rates are nonlinear in any other way.
    """
    system = model.system
    count = len(system.states)
    controls = range(len(system.controls))
    changes = {
        part: ZERO for part in system.parts if part.op == "item" and len(part.args[0].args) == 1
    }
    changes |= {control(k): state(count + k) for k in controls}
    changes |= {delayed(k): state(count + d.control) for k, d in enumerate(system.delays)}
    rates = [substituted(rate, changes) for rate in system.rates]
    terms = [Term(rate, substituted(expr, changes)) for rate, expr in system.terms]
    outputs = [_sensed(substituted(expr, changes)) for expr in system.outputs]
    added = any(e.op == "item" for rate in system.rates for e in operands(rate, "add"))
    if added or not all(map(_is_linear, [*rates, *(term.expr for term in terms), *outputs])):
        return None
    return model.held().where(
        states=(*system.states, *system.controls),
        controls=(),
        rates=(*rates, *[ZERO] * len(controls)),
        terms=tuple(terms),
        outputs=tuple(outputs),
        delays=(),
        jumps=(),
        starts=(),
    )


def lines(model: Model) -> list[str]:
    """For the summary of an ODE, in the user's units."""
    system = model.system
    if system.orders or system.domain:
        return []
    pairs = zip(system.delays, lags(model).tolist(), strict=True)
    waits = [f"{lag:.4g} for {system.controls[delay.control]}" for delay, lag in pairs]
    found = [f"Dead time: {', '.join(waits)}."] if 0 < len(waits) <= MOST else []
    if (linear := _linear_part(model)) is None:
        return found
    count = len(system.states)
    point = np.zeros((1, len(linear.system.inputs)))
    rates, outputs = (kernel.jacobians(linear, point, part)[1][0] for part in ("rates", "outputs"))
    if not np.isfinite(rates).all():
        return found
    poles = np.linalg.eigvals(rates[:count, :count])
    poles[abs(poles) <= ROUNDING * abs(poles).max()] = 0
    if (poles.real < 0).all():  # then the outputs settle at (D − C A⁻¹ B) u
        settled = np.linalg.solve(rates[:count, :count], rates[:count, count:])
        gains = outputs[:, count:] - outputs[:, :count] @ settled
        gains[abs(gains) < CANCELLED * abs(outputs[:, count:])] = 0
        found = _gains(model, gains) + found
    return _modes(poles) + found


def _modes(poles: np.ndarray) -> list[str]:
    kinds: dict[str, list[str]] = {}
    for pole in sorted(poles[poles.imag >= 0].tolist(), key=abs)[:MOST]:
        size = abs(pole)
        if pole.imag:
            damping = -pole.real / size + 0.0
            kind = "Resonances"
            text = f"{size / (2 * math.pi):.4g} with damping {damping:.3g}"
        elif pole:
            kind = "Time constants" if pole.real < 0 else "Times to grow by the factor e"
            text = f"{1 / size:.4g}"
        else:
            continue
        kinds.setdefault(kind, []).append(text)
    if integrators := np.count_nonzero(poles == 0):
        kinds["Integrators"] = [str(integrators)]
    units = {"Resonances": ", in cycles per unit of time"}
    return [f"{kind}{units.get(kind, '')}: {', '.join(texts)}." for kind, texts in kinds.items()]


def _gains(model: Model, gains: np.ndarray) -> list[str]:
    system = model.system
    texts = [
        f"{gains[row, column]:.4g} from {system.controls[column]} to {system.measured[row]}"
        for row, column in zip(*np.nonzero(gains), strict=True)
    ]
    apart = ", apart from the static functions" if model.networks else ""
    return [f"Steady gain{apart}: {', '.join(texts)}."] if 0 < len(texts) <= MOST else []
