"""Roll-outs of a tape under piecewise polynomial controls, with their exact sensitivities.

Each trajectory has its own steps, which end at its samples and at its controls' knots. An explicit
method runs until stability, not accuracy, limits its step. An implicit one then takes over, until
the system is no longer stiff. The sensitivities are those of the steps that were taken.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from solvers.compiled.compiling import entry, function, inlined
from solvers.compiled.interpreter import (
    adjoints,
    differentiate,
    effort,
    evaluate,
    for_results,
    newton_room,
    solve_implicit,
)
from solvers.compiled.methods import METHODS, STAGES
from solvers.compiled.tape import Program
from solvers.compiled.vectors import Pointer, at, clear, combine, copy, substitute
from solvers.controls import Pieces
from solvers.threads import strided

# The explicit method is stable up to about this product of step and largest eigenvalue.
STABLE = 3.2
# Steps at that limit, with no end of an interval among them, after which the system is stiff.
STIFF_STEPS = 12
# A state that slides along a switch, as under dry friction, has the solver reject step after step
# however short they are. If it rejects this many in a stint, the tolerance gives way, to a limit.
STINT, REJECTED, SLIDING = 128, 24, 1e-4


class Course(NamedTuple):
    """Attributes:
    scale: (2, states): each state's centre and spread, against which errors are measured.
    lags: Of further controls after those of `pieces`, which repeat its channels `sources`.
    dosed: The samples at which the states jump, by the results that follow the rates.
    """

    times: np.ndarray
    pieces: Pieces
    scale: np.ndarray
    tolerance: float
    most_steps: int
    sources: np.ndarray = np.zeros(0, np.int64)
    lags: np.ndarray = np.zeros(0)
    dosed: np.ndarray = np.zeros((0, 0), bool)


class _Room(NamedTuple):
    """One thread's memory. A first axis of `STAGES` is left out of the comments."""

    registers: Any
    adjoint: Any
    rates: Any
    pushes: Any  # the rates' sensitivities
    factors: Any  # of the implicit equation
    slopes: Any  # the state's sensitivities, and those of the present stage
    weights: Any  # of the earlier stages
    vectors: Any  # the implicit equation's base, weight and allowed error; and zeros
    newton: Any
    elapsed: Any  # for each control, since its piece began
    places: Any  # for each control, its next knot and the place of its coefficients


class _Drive(NamedTuple):
    """The controls' polynomials on the present piece, and the time at which its interval began."""

    coefficients: Any
    stride: int
    powers: int
    channels: int
    elapsed: Any
    places: Any
    time: float


@inlined
def _set_drive(inputs: Pointer, drive: _Drive, since: float) -> None:
    for channel in range(drive.channels):
        elapsed = max(0.0, drive.elapsed[channel] + since)
        table = at(drive.coefficients, drive.places[2 * channel + 1])
        value = 0.0
        for power in range(drive.powers):
            value = value * elapsed + table[power * drive.stride]
        inputs[channel] = value
    inputs[drive.channels] = drive.time + since


@inlined
def _weigh(room: _Room, row: Pointer, count: int, h: float) -> None:
    for k in range(count):
        room.weights[k] = h * row[k]


@function
def _attempt(
    p: Program, room: _Room, method: Pointer, drive: _Drive, since: float, h: float, scale: Pointer
) -> float:
    """A step from the first stage's state to the last's. Gives its error over the allowed one."""
    n, y, last = p.states, room.registers, int(method[0])
    base, weight, allowed = room.vectors, at(room.vectors, n), at(room.vectors, 2 * n)
    for stage in range(1, last + 1):
        r, row = at(y, stage * p.size), at(method, (stage + 1) * STAGES)
        _set_drive(at(r, n), drive, since + h * method[STAGES + stage])
        _weigh(room, row, stage, h)
        combine(r, y, room.weights, room.rates, stage, n)
        rates = at(room.rates, stage * n)
        if row[stage] == 0:
            evaluate(p, r, rates)
            continue
        for i in range(n):
            base[i], weight[i], r[i] = r[i], h * row[stage], r[i - p.size]
            allowed[i] = scale[i] / 100
        factors = at(room.factors, stage * n * (n + 1))
        if not solve_implicit(
            p, r, room.adjoint, base, weight, allowed, rates, factors, room.newton
        ):
            return math.inf
    _weigh(room, at(method, (STAGES + 1) * STAGES), last + 1, h)
    combine(base, at(room.vectors, 3 * n), room.weights, room.rates, last + 1, n)
    if method[(last + 1) * STAGES + last] != 0:  # stiff parts of the estimate are damped in truth
        factors = at(room.factors, last * n * (n + 1))
        substitute(factors, at(factors, n * n), base, n, 1)
    error = 0.0
    for i in range(n):
        share = abs(base[i]) / scale[i] + 0 * y[last * p.size + i]
        error = max(error, share) if share == share else math.inf
    return error


@function
def _carry(p: Program, room: _Room, method: Pointer, h: float, first: int, width: int) -> None:
    """Take the sensitivities through the stages from `first` on, to the end of the step."""
    n, last = p.states, int(method[0])
    size = n * width
    now = at(room.slopes, size)
    for stage in range(first, last + 1):
        row, push = at(method, (stage + 1) * STAGES), at(room.pushes, stage * size)
        _weigh(room, row, stage, h)
        combine(now, room.slopes, room.weights, room.pushes, stage, size)
        copy(push, at(room.slopes, 2 * size), size)
        differentiate(p, at(room.registers, stage * p.size), room.adjoint, now, push, width, True)
        if stage and row[stage] != 0:
            factors = at(room.factors, stage * n * (n + 1))
            substitute(factors, at(factors, n * n), push, n, width)
            _weigh(room, at(row, stage), 1, h)
            combine(now, now, room.weights, push, 1, size)
    copy(room.slopes, now, size)
    copy(room.pushes, at(room.pushes, last * size), size)


@function
def _stiffness(
    p: Program, room: _Room, last: int, h: float, scale: Pointer, implicit: bool
) -> float:
    """About the step times the largest eigenvalue: from the matrix, or the last two stages."""
    n, top, bottom = p.states, 0.0, 1e-300
    if implicit:
        for i in range(n):
            top = max(top, abs(room.factors[last * n * (n + 1) + i * n + i] - 1))
        return 8 * top
    for i in range(n):
        y = at(room.registers, last * p.size + i)
        top += ((room.rates[last * n + i] - room.rates[last * n - n + i]) / scale[i]) ** 2
        bottom += ((y[0] - y[-p.size]) / scale[i]) ** 2
    return h * math.sqrt(top / bottom)


@inlined
def _enter(room: _Room, course: Course, row: int, time: float) -> tuple[_Drive, float]:
    """The controls from this time on, and the next time at which one of them has a knot."""
    pieces, end = course.pieces, math.inf
    powers, rows, count, given = pieces.coefficients.shape
    own, channels = pieces.rows[row], given + len(course.lags)
    knots, length = at(pieces.knots, own * count), pieces.lengths[own]
    for channel in range(channels):
        lag = course.lags[channel - given] if channel >= given else 0.0
        source = course.sources[channel - given] if channel >= given else channel
        piece = room.places[2 * channel]
        if piece < 0:
            piece = max(0, np.searchsorted(pieces.knots[own, :length], time - lag) - 1)
        while piece < length and knots[piece] + lag <= time:
            piece += 1
        if piece < length:
            end = min(end, knots[piece] + lag)
        place = max(0, piece - 1)
        room.places[2 * channel] = piece
        room.places[2 * channel + 1] = (own * count + place) * given + source
        room.elapsed[channel] = time - (knots[place] + lag)
    table, stride = at(pieces.coefficients, 0), rows * count * given
    return _Drive(table, stride, powers, channels, room.elapsed, room.places, time), end


@function
def _jump(jumps: Program, room: _Room, course: Course, row: int, time: float, width: int) -> None:
    n, y = jumps.states, room.registers
    _set_drive(at(y, n), _enter(room, course, row, time)[0], 0.0)
    evaluate(jumps, y, room.rates)
    clear(room.pushes, n * width)
    differentiate(jumps, y, room.adjoint, room.slopes, room.pushes, width, width > 0)
    for i in range(n):
        y[i] += room.rates[i]
    for k in range(n * width):
        room.slopes[k] += room.pushes[k]


@function
def _follow(
    program: Program,
    room: _Room,
    course: Course,
    row: int,
    states: Pointer,
    slopes: Pointer,
    width: int,
) -> None:
    """One trajectory, from the first of its `states` and `slopes`. A failure ends it early."""
    n, y, samples = program.states, room.registers, course.times.shape[1]
    p, times = for_results(program, 0, n), at(course.times, row * samples)
    scale = at(room.vectors, 4 * n)
    channels = course.pieces.coefficients.shape[3] + len(course.lags)
    copy(y, states, n)
    copy(room.slopes, slopes, n * width)
    for channel in range(channels):
        room.places[2 * channel] = -1
    time, h, steps, implicit, limited, fresh = times[0], math.inf, 0, False, 0, True
    tolerance, rejected = course.tolerance, 0
    for sample in range(1, samples):
        while time < times[sample]:
            drive, end = _enter(room, course, row, time)
            end = min(end, times[sample])
            # The last stage of one step is the first of the next, unless a control has jumped.
            before = at(y, p.size + n)
            copy(before, at(y, n), channels)
            _set_drive(at(y, n), drive, 0.0)
            for k in range(channels):
                fresh |= abs(before[k] - y[n + k]) > 1e-12 * abs(y[n + k])
            if fresh:
                evaluate(p, y, room.rates)
            span, since, earlier = end - time, 0.0, steps
            while since < span:
                left, method = span - since, at(METHODS, implicit * STAGES * (STAGES + 2))
                step, last = left if h >= left else min(h, left / 2), int(method[0])
                for i in range(n):
                    size = course.scale[1, i] + abs(y[i] - course.scale[0, i])
                    scale[i] = tolerance * size + 1e-15 * abs(y[i])
                error, steps = _attempt(p, room, method, drive, since, step, scale), steps + 1
                if steps > course.most_steps or since + step == since:
                    return
                if steps % STINT == 0:
                    if rejected > REJECTED and STINT * step < span:
                        tolerance = max(tolerance, min(10 * tolerance, SLIDING))
                    rejected = 0
                if not error <= 1:
                    rejected += 1
                    h = step * max(0.1, 0.85 * error ** -method[1])
                    continue
                if step < left or h < 5 * step:
                    h = step * min(5.0, 0.9 * (error + 1e-30) ** -method[1])
                if width:
                    _carry(p, room, method, step, 0 if fresh else 1, width)
                if step < left or implicit:
                    stiffness = _stiffness(p, room, last, step, scale, implicit)
                    limited = limited + 1 if stiffness > 0.8 * STABLE else max(0, limited - 1)
                    if implicit and stiffness < STABLE / 2:
                        implicit, limited = False, 0
                    elif limited >= STIFF_STEPS and span > STIFF_STEPS * step:
                        implicit, limited = True, STIFF_STEPS
                copy(y, at(y, last * p.size), n + channels)
                copy(room.rates, at(room.rates, last * n), n)
                since, fresh = span if step == left else since + step, False
            time = end
            if steps - earlier < REJECTED:
                tolerance = max(course.tolerance, tolerance / 100)
        if len(course.dosed) and course.dosed[row, sample] and time > times[sample - 1]:
            _jump(for_results(program, n, n), room, course, row, time, width)
            fresh = True
        copy(at(states, sample * n), y, n)
        copy(at(slopes, sample * n * width), room.slopes, n * width)


@entry
def _roll_out(
    program: Program, course: Course, states: Any, slopes: Any, m: _Room, first: int, stride: int
) -> None:
    _, samples, n, width = slopes.shape
    room = _Room(
        at(m.registers, 0),
        at(m.adjoint, 0),
        at(m.rates, 0),
        at(m.pushes, 0),
        at(m.factors, 0),
        at(m.slopes, 0),
        at(m.weights, 0),
        at(m.vectors, 0),
        at(m.newton, 0),
        at(m.elapsed, 0),
        at(m.places, 0),
    )
    for row in range(first, len(states), stride):
        place, total = row * samples * n, 0.0
        for i in range(n):
            total += 0 * states[row, 0, i]
        if total == 0:
            clear(room.adjoint, program.size)
            own = at(slopes, place * width)
            _follow(program, room, course, row, at(states, place), own, width)


def roll_out(
    p: Program, course: Course, starts: np.ndarray, free: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The states, (trajectories, samples, states), with NaN from where a trajectory fails.

    With the number of `free` parameters, also their derivatives in those and then in the start.
    """
    n, shape = p.states, course.times.shape
    width = 0 if free is None else free + n
    channels = course.pieces.coefficients.shape[3] + len(course.lags)
    states, slopes = np.full((*shape, n), math.nan), np.zeros((*shape, n, width))
    states[:, 0], slopes[:, 0] = starts, np.eye(n, width, free or 0)

    def work(first: int, stride: int) -> None:
        sizes = (STAGES * n, STAGES * n * width, STAGES * n * (n + 1), 3 * n * width, STAGES, 5 * n)
        parts = (np.tile(p.registers, STAGES), adjoints(p), *map(np.zeros, sizes), newton_room(n))
        room = _Room(*parts, np.zeros(channels), np.zeros(2 * channels, np.int64))  # type: ignore[call-arg]
        _roll_out(p, course, states, slopes, room, first, stride)

    strided(work, len(starts), STAGES * (course.times.size * effort(p) + slopes.size))
    return states, slopes
