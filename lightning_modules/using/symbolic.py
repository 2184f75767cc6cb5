"""`model.sympy()`: the equations as SymPy objects. They are built, and no text is parsed."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import sympy

from lightning_modules.fields.expressions import Expr, state
from lightning_modules.fields.naming import name_of
from lightning_modules.fields.system import NAMED, Model
from lightning_modules.using.interface import rates_of

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")},
    **{name: getattr(sympy, name) for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh")},
    **{"div": operator.truediv, "abs": sympy.Abs, "sign": sympy.sign},
    **{"min": partial(sympy.Min, evaluate=False), "max": partial(sympy.Max, evaluate=False)},
}


def equations(model: Model, symbols: bool) -> list[Any]:
    """See `Usable.sympy`."""
    system = model.system
    t = sympy.Symbol("t")
    space = [*map(sympy.Symbol, system.domain.axes if system.domain else ())]

    def signal(name: str, time: Any = t) -> Any:
        return sympy.Function(name, real=True)(time, *space)

    def slope(place: int, orders: tuple[int, ...], inverse: bool) -> Any:
        field = signal((*system.states, *system.controls)[place])
        field = sympy.Function("γ")(field) if inverse else field
        counts = [(axis, order) for axis, order in zip(space, orders, strict=True) if order]
        return sympy.Derivative(field, *counts) if counts else field

    @cache
    def converted(expr: Expr) -> Any:
        match expr.op:
            case "number":  # a whole number stays exact, so that powers do
                return sympy.Integer(expr.value) if expr.value % 1 == 0 else sympy.Float(expr.value)
            case "parameter" if symbols and expr.value[0] == NAMED:
                return sympy.Symbol(system.names[expr.value[1]])
            case "parameter":
                return sympy.Float(model.parameters[expr.value[0]].values[expr.value[1]].item())
            case "time":
                return t
            case "state" | "control" | "output":
                return signal(name_of(expr, system))
            case "delayed":
                control, lag = system.delays[expr.value]
                return signal(system.controls[control], t - converted(lag))
            case "slope":
                return slope(*expr.value)
            case "item":
                (call,) = expr.args
                return sympy.Function(f"{call.value}_{expr.value}")(*map(converted, call.args))
        return FUNCTIONS[expr.op](*map(converted, expr.args))

    def derivative(place: int) -> Any:
        if not system.orders:
            return sympy.Derivative(converted(state(place)), t)
        order = system.orders[place % len(system.orders)]
        return sympy.Function("Caputo")(converted(state(place)), converted(order))

    names = [name_of(state(k), system) for k in range(len(system.states))]
    sides = [(derivative(k), rate) for k, rate in enumerate(rates_of(model))]
    outputs = zip(system.measured, system.outputs, strict=True)
    sides += [(signal(name), expr) for name, expr in outputs if name not in names]
    pairs = [(left, converted(right)) for left, right in sides]
    pairs += [(signal(names[k], 0), converted(expr).subs(t, 0)) for k, expr in system.starts]
    pairs += [(signal(f"Δ{names[k]}"), converted(expr)) for k, expr in system.jumps]
    return [sympy.Eq(left, right, evaluate=False) for left, right in pairs]
