"""Functions of one variable that terms may hold, each with the ranges of the constants inside."""

import math
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.expressions import ONE, TIME, ZERO, Expr, call, parameter, product

# The block of a shape's constants, until a term gives them one of their own.
INSIDE = "inside"
FIRST = parameter(INSIDE, 0)
SECOND = parameter(INSIDE, 1)
# A variable counts as never negative if it dips no further than this share of its top, as by noise.
DIP = 0.05
# From this share of its top down, a variable is so near zero that a step may take it across.
NEAR_ZERO = 0.01
# Over fewer radians than the first a sine is as good as a line, and past the second as noise.
LEAST_SWING = 0.3
MOST_SWING = 1e3
# The most periods of a forcing in time that are looked for.
MOST_PERIODS = 40


class Span(NamedTuple):
    """The values that a constant may take, and the points of a first grid over them.

    A place from 0 to 1 stands for a value. Places are in ratio unless they are `even`.
    """

    first: float
    last: float
    points: int
    even: bool = False

    def value(self, place: np.ndarray) -> np.ndarray:
        if self.even:
            return self.first + (self.last - self.first) * place
        return self.first * (self.last / self.first) ** place

    def place(self, value: float) -> float:
        if self.even:
            return (value - self.first) / (self.last - self.first)
        return math.log(value / self.first) / math.log(self.last / self.first)

    def negated(self) -> "Span":
        return self._replace(first=-self.first, last=-self.last)


class Shape(NamedTuple):
    """Attributes:
    room: The highest degree of a monomial that it is multiplied by.
    lead: A further factor that it comes with or without, as xⁿ does in a Hill function.
    """

    expr: Expr
    spans: tuple[Span, ...] = ()
    room: int = 1
    lead: Expr = ONE


class Extent(NamedTuple):
    """The least and the greatest value of a variable in the data."""

    low: float
    high: float

    @property
    def swing(self) -> float:
        return self.high - self.low

    @property
    def size(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def never_negative(self) -> bool:
        return self.low > -DIP * self.high

    @property
    def turns(self) -> bool:
        """Whether it could be an angle in radians."""
        return LEAST_SWING < self.swing < MOST_SWING


def shapes_of(x: Expr, extent: Extent) -> list[Shape]:
    """Those that are defined, and are more than a line, over the variable's extent."""
    if not extent.swing > 1e-9 * extent.size:
        return []
    if x == TIME:
        return _in_time(extent)
    found = [*_anywhere(x, extent), *_periodic(x, extent)]
    if extent.never_negative:
        found += _above_zero(x, extent)
    elif extent.high > 0:
        found += [Shape(call("abs", x)), Shape(call("sign", x), room=0)]
    if extent.low > 0 or extent.high < 0:
        found += [Shape(ONE / x, room=2), Shape(ONE / (x * x))]
    if extent.low > 0:
        activation = (1 / extent.low - 1 / extent.high) ** -1
        arrhenius = Span(-0.5 * activation, -min(30 * activation, 100 * extent.low), 6)
        found += [
            Shape(call("log", x)),
            Shape(x**FIRST, (Span(-0.2, -4, 5),)),
            Shape(call("exp", FIRST / x), (arrhenius,)),
        ]
    return found


def _hill(x: Expr, order: int, extent: Extent) -> Shape:
    """1/(K + xⁿ), with its pole away from the data."""
    power = product([x] * order)
    nearest = max(extent.size / (1000 if order == 1 else 200), -3 * extent.low * (order % 2))
    constant = Span(nearest**order, (8 * extent.size / order) ** order, 11)
    return Shape(ONE / (FIRST + power), (constant,), 2 if order < 3 else 1, power)


def _anywhere(x: Expr, extent: Extent) -> list[Shape]:
    swing = extent.swing
    growth = Span(0.2 / swing, min(40 / swing, 100 / extent.size), 8)
    steepness = Span(0.6 / swing, 60 / swing, 5)
    threshold = Span(extent.low - 2 * swing, extent.high + 2 * swing, 16, even=True)
    sigmoid = ONE / (ONE + call("exp", FIRST * (x - SECOND)))
    found = [_hill(x, 2, extent), _hill(x, 4, extent)]
    found += [Shape(sigmoid, (span, threshold)) for span in (steepness, steepness.negated())]
    if growth.last > 2 * growth.first:
        found += [Shape(call("exp", FIRST * x), (span,)) for span in (growth, growth.negated())]
    if extent.size < 1.5 * swing:
        found.append(Shape(call("tanh", FIRST * x), (Span(0.5 / extent.size, 200 / swing, 8),)))
    return found


def _above_zero(x: Expr, extent: Extent) -> list[Shape]:
    base = x if extent.low > NEAR_ZERO * extent.high else call("max", x, ZERO)
    half = Span(extent.high / 50, 2 * extent.high, 6)
    order = Span(1.2, 12, 4)
    ratio = (base / FIRST) ** SECOND
    shift = _hill(x, 1, extent).spans
    return [
        Shape(call("sqrt", base)),
        Shape(base**FIRST, (Span(0.1, 5, 9),)),
        Shape(call("log", FIRST + x), shift),
        _hill(x, 1, extent),
        _hill(x, 3, extent),
        Shape(ONE / (ONE + ratio), (half, order)),
        Shape(ratio / (ONE + ratio), (half, order)),
    ]


def _periodic(x: Expr, extent: Extent) -> list[Shape]:
    frequency = Span(0.7 / extent.size, 25 / extent.size, 24, even=True)
    found = [Shape(call(name, FIRST * x), (frequency,), room=0) for name in ("sin", "cos")]
    if not extent.turns:
        return found
    sine = call("sin", x)
    cosine = call("cos", x)
    found += [Shape(sine, room=2), Shape(cosine, room=2)]
    for ratio, pole in ((call("tan", x), math.pi / 2), (cosine / sine, 0.0)):
        if (extent.low - pole) // math.pi == (extent.high - pole) // math.pi:
            found.append(Shape(ratio))
    return found


def _in_time(extent: Extent) -> list[Shape]:
    turn = 2 * math.pi / extent.high
    frequency = Span(turn / 4, MOST_PERIODS * turn, 5 * MOST_PERIODS, even=True)
    phase = Span(-1.25 * math.pi, 1.25 * math.pi, 6, even=True)
    decay = Span(-0.3 / extent.high, -30 / extent.high, 6)
    return [
        Shape(TIME),
        Shape(call("exp", FIRST * TIME), (decay,)),
        *(Shape(call(name, FIRST * TIME), (frequency,), room=0) for name in ("sin", "cos")),
        Shape(call("sin", FIRST * TIME + SECOND), (frequency._replace(points=120), phase), room=0),
    ]
