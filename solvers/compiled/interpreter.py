"""Runs a tape: forwards for its results, and backwards for their derivatives."""

import math
from typing import Any

import numpy as np

from solvers.compiled import tape
from solvers.compiled.compiling import entry, function, inlined
from solvers.compiled.tape import Program
from solvers.compiled.vectors import Pointer, at, clear, combine, copy, factorise, substitute, tanh
from solvers.threads import strided

NEWTON_ITERATIONS = 30


@inlined
def pointing(p: Program) -> Program:
    """With pointers for its arrays, which are cheaper to pass and to index."""
    return for_results(p, 0, p.results)


@inlined
def for_results(p: Program, first: int, count: int) -> Program:
    """As `pointing`, for some of the results alone."""
    return Program(
        p.states,
        count,
        p.length,
        p.size,
        at(p.code, 0),
        at(p.layers, 0),
        at(p.ends, 4 * first),
        at(p.products, 0),
        at(p.sweep, 0),
        at(p.runs, 0),
        at(p.reads, 0),
        at(p.registers, 0),
        at(p.weights, 0),
    )


@function
def _dense(layer: Pointer, weights: Pointer, inputs: Pointer, out: Pointer) -> None:
    """Behind the values, SiLU keeps its gate."""
    count, n, activation, matrix = layer[0], layer[1], layer[2], at(weights, layer[3])
    combine(out, at(matrix, count * n), inputs, matrix, count, n)
    if activation == tape.TANH_LAYER:
        tanh(out, n)
    elif activation == tape.SILU_LAYER:
        for k in range(n):
            out[n + k] = out[k] / 2
        tanh(at(out, n), n)
        for k in range(n):
            out[n + k] = (1 + out[n + k]) / 2
            out[k] *= out[n + k]


@function
def _value(operation: int, a: float, b: float) -> float:
    if operation == tape.ADD:
        return a + b
    if operation == tape.SUB:
        return a - b
    if operation == tape.DIV:
        return a / b
    if operation == tape.POW:
        return a**b
    if operation == tape.MIN:
        return b if b < a else a
    if operation == tape.MAX:
        return b if b > a else a
    if operation == tape.SIN:
        return math.sin(a)
    if operation == tape.COS:
        return math.cos(a)
    if operation == tape.TAN:
        return math.tan(a)
    if operation == tape.EXP:
        return math.exp(a)
    if operation == tape.LOG:
        return math.log(a)
    if operation == tape.SQRT:
        return math.sqrt(a)
    if operation == tape.TANH:
        return math.tanh(a)
    if operation == tape.ABS:
        return abs(a)
    return np.sign(a) if operation == tape.SIGN else a


@function
def _slopes(operation: int, a: float, b: float, value: float) -> tuple[float, float]:
    """In each operand. One that is infinite at zero, as a root's is, counts as zero there."""
    if operation == tape.ADD:
        return 1.0, 1.0
    if operation == tape.SUB:
        return 1.0, -1.0
    if operation == tape.DIV:
        return 1 / b, -value / b
    if operation == tape.POW:
        return b * value / a if a != 0 else 1.0 * (b == 1), value * math.log(a) if a > 0 else 0.0
    if operation == tape.MIN or operation == tape.MAX:
        return 1.0 * (value == a), 1.0 * (value != a)
    if operation == tape.SIN:
        return math.cos(a), 0.0
    if operation == tape.COS:
        return -math.sin(a), 0.0
    if operation == tape.TAN:
        return 1 + value * value, 0.0
    if operation == tape.EXP:
        return value, 0.0
    if operation == tape.LOG:
        return 1 / a, 0.0
    if operation == tape.SQRT:
        return 0.5 / value if a > 0 else 0.0, 0.0
    if operation == tape.TANH:
        return 1 - value * value, 0.0
    if operation == tape.ABS:
        return np.sign(a), 0.0
    return 0.0 if operation == tape.SIGN else 1.0, 0.0


@inlined
def evaluate(p: Program, r: Pointer, results: Pointer) -> None:
    """From the inputs in the registers `r`, which keep every value on the way."""
    for line in range(p.length):
        code = at(p.code, 4 * line)
        if code[0] == tape.MUL:
            r[code[1]] = r[code[2]] * r[code[3]]
        elif code[0] == tape.DENSE:
            _dense(at(p.layers, 6 * code[3]), p.weights, at(r, code[2]), at(r, code[1]))
        else:
            r[code[1]] = _value(code[0], r[code[2]], r[code[3]])
    for row in range(p.results):
        total = 0.0
        for k in range(p.ends[4 * row], p.ends[4 * row + 4]):
            total += r[p.products[2 * k]] * r[p.products[2 * k + 1]]
        results[row] = total


@function
def _dense_backwards(
    p: Program, code: Pointer, r: Pointer, adjoint: Pointer, out: Pointer, parameters: bool
) -> None:
    layer, pull, inputs = at(p.layers, 6 * code[3]), at(adjoint, code[1]), at(adjoint, code[2])
    count, n = layer[0], layer[1]
    values = at(r, code[1])
    if layer[2] == tape.TANH_LAYER:
        for k in range(n):
            pull[k] *= 1 - values[k] * values[k]
    elif layer[2] == tape.SILU_LAYER:
        for k in range(n):
            pull[k] *= values[n + k] + values[k] * (1 - values[n + k])
    combine(inputs, inputs, pull, at(p.weights, layer[3] + (count + 1) * n), n, count)
    if parameters and layer[4] >= 0:
        for k in range(count):
            row = at(out, layer[4] + k * n)
            combine(row, row, at(r, code[2] + k), pull, 1, n)
    if parameters and layer[5] >= 0:
        for k in range(n):
            out[layer[5] + k] += pull[k]
    clear(pull, n)


@inlined
def differentiate(
    p: Program,
    r: Pointer,
    adjoint: Pointer,
    slopes: Pointer,
    out: Pointer,
    width: int,
    parameters: bool,
) -> None:
    """Add to `out` the Jacobian in the states times `slopes`, and that in the `parameters`.

    Both matrices have rows of `width`. `r` has been evaluated. `adjoint` is zero wherever it will
    be read, before and after.
    """
    for row in range(p.results):
        ends, own = at(p.ends, 4 * row), at(out, row * width)
        for k in range(ends[0], ends[4]):
            a, b = p.products[2 * k], p.products[2 * k + 1]
            adjoint[a] += r[b]
            adjoint[b] += r[a]
        for k in range(ends[1], ends[5]):
            code = at(p.code, 4 * p.sweep[k])
            if code[0] == tape.DENSE:
                _dense_backwards(p, code, r, adjoint, own, parameters)
                continue
            pull, a, b = adjoint[code[1]], code[2], code[3]
            by_a, by_b = r[b], r[a]
            if code[0] != tape.MUL:
                by_a, by_b = _slopes(code[0], r[a], r[b], r[code[1]])
            adjoint[code[1]] = 0.0
            adjoint[a] += pull * by_a
            adjoint[b] += pull * by_b
        for k in range(ends[2], ends[6]):
            first, count = p.runs[2 * k], p.runs[2 * k + 1]
            combine(own, own, at(adjoint, first), at(slopes, first * width), count, width)
            copy(at(adjoint, first), at(adjoint, p.size), count)
        for k in range(ends[3], ends[7]):
            register, column = p.reads[2 * k], p.reads[2 * k + 1]
            if parameters and column >= 0:
                own[column] += adjoint[register]
            adjoint[register] = 0.0


def adjoints(p: Program) -> np.ndarray:
    """Room for `differentiate`, with zeros at the end to clear from."""
    return np.zeros(p.size + p.states)


def newton_room(n: int) -> np.ndarray:
    """For `solve_implicit`: the identity, and three vectors."""
    return np.concatenate([np.eye(n).ravel(), np.zeros(3 * n)])


@function
def solve_implicit(
    p: Program,
    r: Pointer,
    adjoint: Pointer,
    base: Pointer,
    weight: Pointer,
    allowed: Pointer,
    rates: Pointer,
    factors: Pointer,
    room: Pointer,
) -> bool:
    """Newton's method on  y = base + weight · f(y),  from the states in `r`, to within `allowed`.

    It leaves y in `r`, f(y) in `rates`, and in `factors` those of I − weight · ∂f/∂y, followed by
    the pivots. It fails where that matrix has turned over, since the root is then a false one.
    """
    n = p.states
    step, gap, scale = at(room, n * n), at(room, n * n + n), at(room, n * n + 2 * n)
    lowest = math.inf
    clear(step, n)
    for _ in range(NEWTON_ITERATIONS):
        evaluate(p, r, rates)
        size = 0.0
        for i in range(n):
            gap[i] = base[i] + weight[i] * rates[i] - r[i]
            size += (gap[i] / allowed[i]) ** 2
        if not size < lowest and not size < n:  # the last step went too far
            for i in range(n):
                step[i] /= 2
                r[i] -= step[i]
            continue
        lowest = size
        clear(factors, n * n)
        differentiate(p, r, adjoint, room, factors, n, False)
        for i in range(n):
            step[i], scale[i] = gap[i], allowed[i]
            for j in range(n):
                factors[i * n + j] = room[i * n + j] - weight[i] * factors[i * n + j]
        sound = factorise(factors, at(factors, n * n), scale, n)
        substitute(factors, at(factors, n * n), step, n, 1)
        size = 0.0
        for i in range(n):
            r[i] += step[i]
            size += (step[i] / (allowed[i] + 1e-15 * abs(r[i]))) ** 2
        if size < 1:
            for i in range(n):  # as the equation has it, since a stiff f would magnify what is left
                rates[i] = (r[i] - base[i]) / weight[i]
            return sound
    return False


@entry
def _at_points(
    program: Program, inputs: Any, results: Any, slopes: Any, room: Any, first: int, stride: int
) -> None:
    p, (r, adjoint, unit), width = pointing(program), room, slopes.shape[2]
    for point in range(first, len(inputs), stride):
        copy(at(r, 0), at(inputs, point * inputs.shape[1]), inputs.shape[1])
        evaluate(p, at(r, 0), at(results, point * p.results))
        out = at(slopes, point * p.results * width)
        differentiate(p, at(r, 0), at(adjoint, 0), at(unit, 0), out, width, True)


def jacobians(p: Program, inputs: np.ndarray, free: int) -> tuple[np.ndarray, np.ndarray]:
    """The results at each row of inputs, and their derivatives in the parameters and the states."""
    width = free + p.states
    results, slopes = np.empty((len(inputs), p.results)), np.zeros((len(inputs), p.results, width))
    inputs, unit = np.array(inputs, np.float64, order="C"), np.eye(p.states, width, free)

    def work(first: int, stride: int) -> None:
        room = (p.registers.copy(), adjoints(p), unit)
        _at_points(p, inputs, results, slopes, room, first, stride)

    strided(work, len(inputs), slopes.size + len(inputs) * effort(p))
    return results, slopes


def effort(p: Program) -> int:
    """About the operations in one evaluation."""
    return 10 + p.length + len(p.products) + len(p.weights) // 8
