"""First guesses for written parameters, from the sizes that the data's units give them.

The parts of a sum are about as large as each other, a rate is about its state over a time that the
samples resolve, and a function's argument is about 1. In logarithms these are linear equations.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.expressions import TIME, ZERO, Expr, parameter, state
from lightning_modules.fields.language import Unknown
from lightning_modules.fields.system import NAMED, Model

# How far, in powers of e, two parts of a sum may differ, and sizes that must nearly agree.
LOOSE, TIGHT = 2.5, 0.7


class Sizes(NamedTuple):
    """Of the measured inputs and outputs, and the shortest and longest time that is resolved."""

    known: Mapping[Expr, float]
    outputs: np.ndarray
    times: tuple[float, float]


class Decades:
    """The unknowns are the named parameters, the states, and the unknown functions, in order."""

    def __init__(self, model: Model, unknowns: tuple[Unknown, ...], sizes: Sizes) -> None:
        system = model.system
        named = [parameter(NAMED, k) for k in range(len(system.names))]
        states = [*map(state, range(len(system.states)))]
        leaves = [*named, *states, *(each.value for each in unknowns)]
        self.parts = np.cumsum([len(named), len(states)])
        # The last entry of a form is its constant.
        self._unit = np.eye(len(leaves) + 1)
        self._forms = dict(zip(leaves, self._unit, strict=False))
        self._rows: list[np.ndarray] = []
        self._system, self._sizes = system, sizes
        low, high = np.log(sizes.times)
        time, self._span = self._constant(math.exp((low + high) / 2)), (high - low) / 2 + TIGHT
        self._forms[TIME] = time
        for leaf in (leaf for leaf in states if leaf in sizes.known):
            self._equal(self._forms[leaf], self._constant(sizes.known[leaf]), TIGHT / 10)
        for leaf, rate in zip(states, system.rates, strict=True):
            self._each(rate, self._forms[leaf] - time, self._span)
        for expr, size in zip(system.outputs, sizes.outputs, strict=True):
            self._each(expr, self._constant(size), TIGHT)
        for place, expr in (*system.starts, *system.jumps):
            self._each(expr, self._forms[states[place]], TIGHT)
        for _, lag in system.delays:
            self._each(lag, time, self._span)
        for leaf, size in zip(named, model.parameters[NAMED].centre, strict=True):
            if size:  # a guess, or the middle of the bounds
                self._equal(self._forms[leaf], self._constant(size), TIGHT / 2)
        table = np.array(self._rows).reshape(-1, len(self._unit))
        self._inverse, self._right = np.linalg.pinv(table[:, :-1]), -table[:, -1]

    @property
    def middle(self) -> np.ndarray:
        return np.exp(self._inverse @ self._right)

    @property
    def expected(self) -> np.ndarray:
        """The sizes of the named parameters."""
        return self.middle[: self.parts[0]]

    def draw(self, random: np.random.Generator, count: int, widened: float) -> np.ndarray:
        """(count, unknowns) sizes, each with a further scatter of `widened` powers of e."""
        right = self._right + random.uniform(-1, 1, (count, len(self._right)))
        logs = right @ self._inverse.T
        return np.exp((logs + widened * random.standard_normal(logs.shape)).clip(-200, 200))

    def _constant(self, size: float) -> np.ndarray:
        return self._unit[-1] * math.log(abs(size) or 1)

    def _equal(self, first: np.ndarray, second: np.ndarray, width: float) -> None:
        self._rows.append((first - second) / width)

    def _each(self, expr: Expr, size: np.ndarray, width: float) -> None:
        """Give each part of a sum this size."""
        if expr.op in ("add", "sub") and expr not in self._forms:
            for part in expr.args:
                self._each(part, size, width)
        elif expr != ZERO:
            self._equal(self._form(expr), size, width)

    def _form(self, expr: Expr) -> np.ndarray:
        if expr not in self._forms:
            self._forms[expr] = self._derive(expr)
        return self._forms[expr]

    def _derive(self, expr: Expr) -> np.ndarray:
        if expr.op == "delayed":
            return self._form(Expr("control", value=self._system.delays[expr.value].control))
        if not expr.args:
            size = expr.value if expr.op == "number" else self._sizes.known.get(expr, 1.0)
            return self._constant(size)
        if expr.op in ("add", "sub", "min", "max"):
            parts = [self._form(arg) for arg in expr.args if arg != ZERO] or [self._constant(1)]
            width = self._span if TIME in expr.args else LOOSE
            self._equal(parts[0], parts[-1], width)
            return (parts[0] + parts[-1]) / 2
        first, last = self._form(expr.args[0]), self._form(expr.args[-1])
        match expr.op:
            case "mul":
                return first + last
            case "div":
                return first - last
            case "pow" if expr.args[1].op == "number":
                return first * expr.args[1].value
            case "pow":
                self._equal(last, self._constant(1.5), TIGHT)
                return first * 1.5
            case "sqrt" | "abs":
                return first / (2 if expr.op == "sqrt" else 1)
        if expr.op != "sign":
            self._equal(first, self._constant(1), LOOSE)
        return self._constant(1)
