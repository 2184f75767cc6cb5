"""The implicit trapezoid rule for  y = y0 + I^α f(y),  in time that grows as the number of steps.

A step sees its own interval through exact weights, and all earlier ones through a sum of
exponentials, each of which carries its own running integral of the rate.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from solvers.compiled.compiling import entry, function
from solvers.compiled.interpreter import (
    adjoints,
    effort,
    evaluate,
    newton_room,
    pointing,
    solve_implicit,
)
from solvers.compiled.tape import Program
from solvers.compiled.vectors import Pointer, at, clear, combine, copy, factorise, substitute
from solvers.fractional.kernel import Exponentials
from solvers.threads import strided

# Newton's last step, as a share of the state's size. What it leaves is about the square of that.
CONVERGED = 1e-7
# Of the sum of exponentials. One that decays by more than this in a step is left out of it.
ACCURACY = 1e-10
FORGOTTEN = 3 - math.log(ACCURACY)
# Steps that differ by less than this share, as even ones do by rounding, have the same weights.
SAME_STEP = 1e-9
# A step this many times the last would magnify the rounding in a rate found by subtraction.
ABRUPT = 100


class Rule(NamedTuple):
    """The quadrature of I^α on `mesh`, or its derivative in α, with a row for each state.

    Over a step h, its two ends have the weights  h^α (a + b log h),  and `ends` holds a and b for
    the earlier and then for the later one.
    """

    mesh: np.ndarray
    alpha: np.ndarray
    ends: np.ndarray
    decays: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def of(cls, mesh: np.ndarray, alpha: np.ndarray, derivative: bool = False) -> "Rule":
        orders = tuple(alpha.tolist())
        return cls(mesh, *_tables(orders, np.diff(mesh).min(), mesh[-1], derivative))

    def room(self, samples: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """For the weights of a step, and for the running integrals of `width` rates a state."""
        states, modes = self.coefficients.shape
        return np.zeros(3 + 2 * states + 3 * modes), np.zeros((samples, states, modes, width))


@lru_cache(maxsize=64)
def _tables(
    orders: tuple[float, ...], shortest: float, span: float, derivative: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    from scipy.special import digamma, rgamma

    alpha = np.array(orders)
    size = rgamma(alpha + 2)
    ends = [alpha * size, 0 * size, size, 0 * size]
    if derivative:
        slope = -size * digamma(alpha + 2)
        ends = [size + alpha * slope, alpha * size, slope, size]
    if set(orders) == {1} and not derivative:  # the kernel is a constant
        return alpha, np.stack(ends, 1), np.array([1e-30 / span]), np.ones((len(alpha), 1))
    far = Exponentials(shortest, span, ACCURACY, torch.device("cpu"))
    coefficients = far.coefficients(torch.from_numpy(alpha)[:, None], derivative)
    return alpha, np.stack(ends, 1), far.rates.numpy(), coefficients.contiguous().numpy()


@function
def _weigh(rule: Rule, node: int, table: Pointer) -> tuple[int, int]:
    """Fills the table for the step to `node`, and gives the modes in use before and after it.

    It holds the last two steps and the modes' number; each state's two weights; and for each mode
    its decay, and the weights of the two rates of the step before.
    """
    n, modes = rule.coefficients.shape
    step = rule.mesh[node] - rule.mesh[node - 1]
    before = rule.mesh[node - 1] - rule.mesh[node - 2] if node > 1 else 0.0
    earlier = int(table[2])
    if abs(step - table[0]) + abs(before - table[1]) <= SAME_STEP * min(step, before):
        return earlier, earlier
    logarithm = math.log(step)
    for i in range(n):
        power = math.exp(rule.alpha[i] * logarithm)
        table[3 + 2 * i] = power * (rule.ends[i, 0] + rule.ends[i, 1] * logarithm)
        table[4 + 2 * i] = power * (rule.ends[i, 2] + rule.ends[i, 3] * logarithm)
    own = at(table, 3 + 2 * n)
    count = 0
    while node > 1 and count < modes and rule.decays[count] * step < FORGOTTEN:
        x = rule.decays[count] * before
        mass = -math.expm1(-x) / x
        later = 1 / 2 - x * (1 / 6 - x * (1 / 24 - x / 120)) if x < 2e-3 else (1 - mass) / x
        decay = math.exp(-rule.decays[count] * step)
        own[3 * count] = decay
        own[3 * count + 1] = decay * before * (mass - later)
        own[3 * count + 2] = decay * before * later
        count += 1
    table[0] = step
    table[1] = before
    table[2] = count
    return earlier, count


@function
def _recall(
    out: Pointer,
    integrals: Pointer,
    weights: Pointer,
    coefficients: Pointer,
    modes: tuple[int, int],
    older: Pointer,
    old: Pointer,
    width: int,
) -> None:
    """Takes the last step's two rates into the running integrals, and adds their sum to `out`."""
    earlier, count = modes
    clear(at(integrals, count * width), (earlier - count) * width)
    if width == 1:
        for k in range(count):
            added = weights[3 * k + 1] * older[0] + weights[3 * k + 2] * old[0]
            integrals[k] = weights[3 * k] * integrals[k] + added
    else:
        for k in range(count):
            decay, first, second = weights[3 * k], weights[3 * k + 1], weights[3 * k + 2]
            row = at(integrals, k * width)
            for j in range(width):
                row[j] = decay * row[j] + first * older[j] + second * old[j]
    combine(out, out, coefficients, integrals, count, width)


@function
def _add_past(
    out: Pointer,
    rule: Rule,
    table: Pointer,
    modes: tuple[int, int],
    integrals: Pointer,
    older: Pointer,
    old: Pointer,
    width: int,
) -> None:
    """Adds all of one sample's integral but the newest rate's part, as (states, width)."""
    n, size = rule.coefficients.shape
    for i in range(n):
        row = i * width
        _recall(
            at(out, row),
            at(integrals, row * size),
            at(table, 3 + 2 * n),
            at(rule.coefficients, i * size),
            modes,
            at(older, row),
            at(old, row),
            width,
        )
        for j in range(row, row + width):
            out[j] += table[3 + 2 * i] * old[j]


@entry
def _march(
    program: Program, rule: Rule, given: Any, found: Any, room: Any, first: int, stride: int
) -> None:
    p, n, mesh = pointing(program), program.states, rule.mesh
    drive, ends, scale = given
    states, rates = found
    registers, adjoint, vectors, factors, newton, table, integrals = room
    r, known, weight, allowed = at(registers, 0), at(vectors, 0), at(vectors, n), at(vectors, 2 * n)
    samples, inputs = drive.shape[1:]
    for node in range(len(mesh)):
        modes = _weigh(rule, node, at(table, 0)) if node else (0, 0)
        following = mesh[min(node + 1, len(mesh) - 1)] - mesh[node]
        for sample in range(first, samples, stride):
            place = node * samples + sample
            rate = at(rates, place * n)
            copy(at(r, n), at(drive, place * inputs), inputs)
            copy(r, at(states, (place - samples if node else place) * n), n)
            if not math.isfinite(r[0]):
                continue
            running = node == 0 or mesh[node - 1] < ends[sample]
            if node:
                copy(known, at(states, sample * n), n)
                own = at(integrals, sample // stride * n * len(rule.decays))
                old = at(rate, -samples * n)
                older = at(old, -samples * n if node > 1 else 0)
                _add_past(known, rule, at(table, 0), modes, own, older, old, 1)
                for i in range(n):
                    weight[i] = table[4 + 2 * i]
                    allowed[i] = CONVERGED * (scale[1, i] + abs(r[i] - scale[0, i]))
                if not running:
                    copy(r, known, n)
                elif not solve_implicit(
                    p,
                    r,
                    at(adjoint, 0),
                    known,
                    weight,
                    allowed,
                    rate,
                    at(factors, 0),
                    at(newton, 0),
                ):
                    continue
                copy(at(states, place * n), r, n)
            if running and following > ABRUPT * table[0]:
                evaluate(p, r, rate)


def march(
    p: Program,
    rule: Rule,
    start: np.ndarray,
    drive: np.ndarray,
    ends: np.ndarray,
    scale: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The states and rates at the nodes. The states are NaN from where a sample fails.

    `drive` is (nodes, samples, inputs after the states). A sample's rate is zero after its time in
    `ends`. `scale` is each state's centre and spread.
    """
    n = p.states
    states = np.full((len(rule.mesh), *start.shape), math.nan)
    states[0] = start
    rates = np.zeros_like(states)
    given = (np.ascontiguousarray(drive), np.array(ends, np.float64), scale)

    def work(first: int, stride: int) -> None:
        room = (p.registers.copy(), adjoints(p), np.zeros(3 * n), np.zeros(n * (n + 1)))
        more = (newton_room(n), *rule.room(len(start) // stride + 1, 1))
        _march(p, rule, given, (states, rates), (*room, *more), first, stride)

    strided(work, len(start), 8 * states.size * effort(p))
    return states, rates


@entry
def _sweep(
    rule: Rule, values: Any, rates: Any, jacobian: Any, room: Any, first: int, stride: int
) -> None:
    nodes, samples, n, width = values.shape
    factors, scale, table, integrals = room
    size = n * width
    for node in range(nodes):
        modes = _weigh(rule, node, at(table, 0)) if node else (0, 0)
        for sample in range(first, samples, stride):
            place = node * samples + sample
            value, rate = at(values, place * size), at(rates, place * size)
            if node:
                own = at(integrals, sample // stride * size * len(rule.decays))
                old = at(rate, -samples * size)
                older = at(old, -samples * size if node > 1 else 0)
                _add_past(value, rule, at(table, 0), modes, own, older, old, width)
                for i in range(n):
                    for j in range(i * width, (i + 1) * width):
                        value[j] += table[4 + 2 * i] * rate[j]
            if len(jacobian) == 0:
                continue
            slopes = at(jacobian, place * n * n)
            for i in range(n):
                scale[i] = 1.0
                for j in range(n):
                    factors[i * n + j] = (i == j) - table[4 + 2 * i] * slopes[i * n + j]
            factorise(at(factors, 0), at(factors, n * n), at(scale, 0), n)
            substitute(at(factors, 0), at(factors, n * n), value, n, width)
            for i in range(n):
                row = at(rate, i * width)
                combine(row, row, at(slopes, i * n), value, n, width)


def integrate(
    rule: Rule,
    rates: np.ndarray,
    base: np.ndarray | None = None,
    jacobian: np.ndarray | None = None,
) -> np.ndarray:
    """S = base + I^α (rates + jacobian S),  each as (nodes, samples, states, columns).

    S is written over `base`. With a `jacobian`, `rates` is written over too.
    """
    rates = np.ascontiguousarray(rates)
    values = np.zeros_like(rates) if base is None else base
    slopes = np.zeros((0, 0, 0, 0)) if jacobian is None else np.ascontiguousarray(jacobian)
    _, samples, n, width = values.shape

    def work(first: int, stride: int) -> None:
        room = (np.zeros(n * (n + 1)), np.zeros(n), *rule.room(samples // stride + 1, width))
        _sweep(rule, values, rates, slopes, room, first, stride)

    strided(work, samples, values.size * len(rule.decays))
    return values


@entry
def _step(
    rule: Rule, node: int, out: Any, older: Any, old: Any, table: Any, integrals: Any
) -> None:
    modes = _weigh(rule, node, at(table, 0))
    pointers = (at(integrals, 0), at(older, 0), at(old, 0))
    _add_past(at(out, 0), rule, at(table, 0), modes, *pointers, out.shape[1])


class Past:
    """The memory alone, for a caller that solves each step itself. Rates are (orders, width)."""

    def __init__(self, rule: Rule, width: int) -> None:
        self._rule = rule
        self._table, self._integrals = rule.room(1, width)
        self._older = np.zeros((len(rule.alpha), width))
        self._node = 0

    def advance(self, rate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the latest rate to the next node's integral without its own, and that's weights."""
        self._node += 1
        known = np.zeros_like(rate)
        _step(self._rule, self._node, known, self._older, rate, self._table, self._integrals)
        self._older = rate
        return known, self._table[4 : 4 + 2 * len(rate) : 2].copy()
