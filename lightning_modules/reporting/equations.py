"""A model as statements of the language that `--model.equations` reads, in the user's units."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import ONE, Expr, nodes, number, operands, state
from lightning_modules.fields.naming import name_of as name_of
from lightning_modules.fields.naming import quoted
from lightning_modules.fields.system import DIRECT, NAMED, ORDER, TERMS, Model

DIGITS, LABEL_DIGITS = 6, 3
# How tightly a piece of text holds together.
SUM, PRODUCT, POWER, ATOM = range(4)


def direct_gains(model: Model) -> np.ndarray:
    """The matrix c in  y = z + c u."""
    system = model.system
    gains = np.zeros((len(system.outputs), len(system.controls)))
    for row, expr in enumerate(system.outputs):
        for gain, drive in (node.args for node in nodes([expr]) if node.op == "mul"):
            if (gain.op, drive.op) == ("parameter", "control") and gain.value[0] == DIRECT:
                gains[row, drive.value] = model.parameters[DIRECT].values[gain.value[1]]
    return gains


def rate_units(model: Model) -> np.ndarray:
    """What turns each rate into one in the user's unit of time."""
    orders = Evaluator(model).orders().numpy() if model.system.orders else 1.0
    return np.ones(len(model.system.states)) * model.system.time_unit**-orders


def factors(model: Model) -> np.ndarray:
    """What turns each free parameter into the number that is printed."""
    found = np.ones(len(model.parameters.vector))
    units = rate_units(model)[[term.rate for term in model.system.terms]]
    found[model.parameters.among_free(TERMS)] = units[model.parameters[TERMS].free]
    return found


class _Text(NamedTuple):
    text: str
    binding: int

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class _Printer:
    """Prints parameters as numbers with their `digits`, and the `marked` one as a question mark."""

    def __init__(self, model: Model, digits: dict[Expr, int], marked: Expr | None = None) -> None:
        self._model, self._digits, self._marked = model, digits, marked

    def _constant(self, expr: Expr) -> tuple[float, int] | None:
        """The value and the digits of an expression that holds nothing but numbers."""
        if expr.op == "number":
            return expr.value, max([DIGITS, *self._digits.values()])
        leaves = [node for node in nodes([expr]) if not node.args]
        if self._marked in leaves or any(k.op not in ("number", "parameter") for k in leaves):
            return None
        digits = min(self._digits.get(k, DIGITS) if k.op == "parameter" else 12 for k in leaves)
        if expr.op == "parameter":
            return self._model.parameters[expr.value[0]].values[expr.value[1]], digits
        return float(Evaluator(self._model).function([expr])({})), digits

    def text(self, expr: Expr) -> _Text:
        system = self._model.system
        if expr == self._marked:
            return _Text("?", ATOM)
        if expr.op == "mul" or self._constant(expr):
            return self._product(expr)
        if expr.op in ("add", "sub"):
            return self.total([expr])
        if expr.op == "delayed":
            control, lag = system.delays[expr.value]
            earlier = f"t - {self.text(lag).within(PRODUCT)}".replace("- -", "+ ")
            return _Text(f"{quoted(system.controls[control])}({earlier})", ATOM)
        if expr.op == "item":
            return self.text(expr.args[0])
        if not expr.args:
            return _Text(quoted(name_of(expr, system)), ATOM)
        first, *others = parts = [*map(self.text, expr.args)]
        if expr.op == "div":
            return _Text(f"{first.within(PRODUCT)}/{others[0].within(POWER)}", PRODUCT)
        if expr.op == "pow":
            return _Text(f"{first.within(ATOM)}^{others[0].within(ATOM)}", POWER)
        return _Text(f"{expr.op}({', '.join(part.text for part in parts)})", ATOM)

    def _product(self, expr: Expr) -> _Text:
        """One number, and then the other factors, with equal ones as powers."""
        value, digits, powers = 1.0, 12, Counter[Expr]()
        for factor in operands(expr, "mul"):
            if constant := self._constant(factor):
                value, digits = value * constant[0], min(digits, constant[1])
            else:
                powers[factor] += 1
        if value == 0:
            return _Text("0", ATOM)
        size = repr(float(f"{abs(value):.{digits}g}")).removesuffix(".0")
        parts = [_Text(size, ATOM)] if size != "1" or not powers else []
        for factor, power in powers.items():
            base = self.text(factor)
            parts.append(_Text(f"{base.within(ATOM)}^{power}", POWER) if power > 1 else base)
        if value >= 0 and len(parts) == 1:
            return parts[0]
        text = "*".join(part.within(PRODUCT) for part in parts).replace("*1/", "/")
        return _Text("-" * int(value < 0) + text, PRODUCT)

    def total(self, parts: Sequence[Expr]) -> _Text:
        summands = [each for part in parts for each in _summands(part)]
        texts = [self.text(summand) for summand in summands]
        texts = [each for each in texts if each.text != "0"] or [_Text("0", ATOM)]
        text = texts[0].text
        for later in texts[1:]:
            text += f" - {later.text[1:]}" if later.text[0] == "-" else f" + {later.text}"
        return texts[0] if len(texts) == 1 else _Text(text, SUM)


def _summands(expr: Expr) -> list[Expr]:
    if expr.op == "sub":
        return [*_summands(expr.args[0]), -expr.args[1]]
    return [each for arg in expr.args for each in _summands(arg)] if expr.op == "add" else [expr]


def _statements(model: Model) -> list[tuple[str, str, list[Expr]]]:
    """The left side of each, its sign, and the parts whose sum is its right side."""
    system, units = model.system, rate_units(model).tolist()
    names = [quoted(name_of(state(k), system)) for k in range(len(system.states))]
    found = []
    for name, (rate, *terms), unit in zip(names, system.summands(), units, strict=True):
        own = operands(rate, "add")
        learnt = [part for part in own if part.op == "item"]
        parts = [*(part for part in own if part not in learnt), *terms]
        found.append((f"{name}'", "=", [*(number(unit) * part for part in parts), *learnt]))
    for name, expr in zip(map(quoted, system.measured), system.outputs, strict=True):
        if expr.op != "state" or names[expr.value] != name:
            found.append((name, "=", [expr]))
    found += [(f"{names[place]}(0)", "=", [expr]) for place, expr in system.starts]
    return found + [(names[place], "+=", [expr]) for place, expr in system.jumps]


def _free(model: Model) -> list[Expr]:
    blocks = model.parameters.blocks.items()
    places = ((name, k) for name, block in blocks for k in np.flatnonzero(block.free).tolist())
    return [Expr("parameter", value=place) for place in places]


def lines(model: Model, digits: Sequence[int] | int = DIGITS) -> list[str]:
    """Such as "x' = -0.1*x^3 + 2*u(t - 15)". `digits` may be given for each free parameter.

    Written equations stay as they were written.
    """
    if model.system.statements:
        return [*model.system.statements]
    free = _free(model)
    each = np.broadcast_to(digits, len(free)).tolist()
    printer = _Printer(model, dict(zip(free, each, strict=True)))
    return [
        f"{left} {sign} {printer.total(parts).text}" for left, sign, parts in _statements(model)
    ]


def labels(model: Model) -> list[str | None]:
    """For each free parameter that a reader can see: its name, or where it stands.

    A coefficient is "x': x*y", and a constant inside a term is "S': S/(? + S)".
    """
    system = model.system
    found = {Expr("parameter", value=(NAMED, k)): name for k, name in enumerate(system.names)}
    for left, _, parts in [] if system.statements else _statements(model):
        for summand in (each for part in parts for each in _summands(part)):
            inside = [*nodes([summand])]
            lags = (system.delays[k.value].lag for k in inside if k.op == "delayed")
            for leaf in (k for k in (*inside, *nodes(lags)) if k.op == "parameter"):
                found.setdefault(leaf, f"{left}: {_place(model, summand, leaf)}")
    named: list[str | None] = []
    for leaf in _free(model):
        label = None if leaf.value[0] == ORDER else found.get(leaf)
        while label is not None and label in named:
            label += " again"
        named.append(label)
    return named


def _place(model: Model, summand: Expr, leaf: Expr) -> str:
    """The summand without its coefficient, and with a mark for the leaf if that is inside it."""
    shape = ONE
    for factor in operands(summand, "mul"):
        constant = factor.op in ("number", "parameter")
        shape = shape if constant else shape * factor
    marked = None if leaf in operands(summand, "mul") else leaf
    digits = dict.fromkeys(nodes([shape, *(lag for _, lag in model.system.delays)]), LABEL_DIGITS)
    return _Printer(model, digits, marked).text(shape).text
