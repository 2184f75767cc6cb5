"""Expressions: immutable trees, which compare, hash and serialise as the tuples that they are."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from solvers.spectral.space import Operator


class Expr(NamedTuple):
    """A leaf with a `value`, or an operation of the kernel's tape on `args`.

    A `net` is the vector that the network named by its value gives, and an `item` is one entry.
    """

    op: str
    args: tuple["Expr", ...] = ()
    value: Any = None

    def __add__(self, other: "Expr | float") -> "Expr":  # type: ignore[override]
        other = _wrapped(other)
        return other if self == ZERO else self if other == ZERO else Expr("add", (self, other))

    def __sub__(self, other: "Expr | float") -> "Expr":
        return self if _wrapped(other) == ZERO else Expr("sub", (self, _wrapped(other)))

    def __mul__(self, other: "Expr | float") -> "Expr":  # type: ignore[override]
        other = _wrapped(other)
        return other if self == ONE else self if other == ONE else Expr("mul", (self, other))

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return self if _wrapped(other) == ONE else Expr("div", (self, _wrapped(other)))

    def __pow__(self, other: "Expr | float") -> "Expr":
        return self if _wrapped(other) == ONE else Expr("pow", (self, _wrapped(other)))

    def __neg__(self) -> "Expr":
        return number(-self.value) if self.op == "number" else number(-1) * self


def number(value: float) -> Expr:
    return Expr("number", value=float(value))


ZERO, ONE = number(0), number(1)
TIME = Expr("time")


def _wrapped(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else number(value)


def state(index: int) -> Expr:
    return Expr("state", value=index)


def control(index: int) -> Expr:
    return Expr("control", value=index)


def delayed(index: int) -> Expr:
    """One of the system's `delays`."""
    return Expr("delayed", value=index)


def output(index: int) -> Expr:
    """What is measured, which the system defines in terms of the states and controls."""
    return Expr("output", value=index)


def slope(index: int, operator: Operator) -> Expr:
    """A spatial derivative of a state, or of a control if `index` counts on past the states."""
    return Expr("slope", value=(index, *operator))


def parameter(block: str, index: int = 0) -> Expr:
    return Expr("parameter", value=(block, index))


def call(function: str, *args: Expr) -> Expr:
    return Expr(function, args)


def net(name: str, args: Sequence[Expr], index: int) -> Expr:
    return Expr("item", (Expr("net", tuple(args), name),), index)


def product(parts: Iterable[Expr]) -> Expr:
    """Nested from the left, so that products with the same first factors share them."""
    return reduce(Expr.__mul__, parts, ONE)


def operands(expr: Expr, op: str) -> list[Expr]:
    """The factors of a product, or the parts of a sum."""
    if expr.op == op:
        return [part for arg in expr.args for part in operands(arg, op)]
    return [] if expr == (ONE if op == "mul" else ZERO) else [expr]


def nodes(exprs: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct part once, after those that it is made of."""
    seen = set()

    def visit(expr: Expr) -> Iterator[Expr]:
        if expr not in seen:
            seen.add(expr)
            for arg in expr.args:
                yield from visit(arg)
            yield expr

    for expr in exprs:
        yield from visit(expr)


def substituted(expr: Expr, changes: dict[Expr, Expr]) -> Expr:
    if expr in changes:
        return changes[expr]
    return expr._replace(args=tuple(substituted(arg, changes) for arg in expr.args))
