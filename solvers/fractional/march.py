"""Solves z = base + W f(z) for a window of many steps at a time.

Each iteration costs one batched call of f and one linear sweep. Narrow problems use Newton's
method. Wide ones use the fixed-point iteration, which forms no Jacobian, until it proves too slow.
The window shrinks where the iteration struggles and grows where it does not.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from solvers.errors import SolverError
from solvers.fractional.memory import Memory
from solvers.fractional.mesh import extrapolate
from solvers.fractional.rate import Rate
from solvers.fractional.sweep import Feedback, Sweep, apply

# Up to this many Jacobian entries a step, Newton's method is cheaper from the outset.
NEWTON_ENTRIES = 64
# Points in one call of f: more leave the cache, and fewer are mostly the call's overhead.
MOST_POINTS = 4096
FEWEST_POINTS = 768
# Fixed-point iterations above which a window is worth shortening.
QUICK = 4
# The most states for which Newton's method beats ever shorter fixed-point windows.
SMALL_JACOBIAN = 16
# The most stages × states that are solved together: their matrix then takes 130 MB.
LARGEST_SYSTEM = 4096
# Iterations allowed for a window, and for a single step, which has nothing to fall back on.
ITERATIONS = 12
LAST_RESORT_ITERATIONS = 60


class Tolerance(NamedTuple):
    """Relative changes at which an iteration has converged."""

    exact: float
    close: float  # enough when the next change is predicted to be below `exact`
    noise: float  # enough when changes no longer fall: func's own rounding

    @classmethod
    def of(cls, dtype: torch.dtype, enough: float = 0.0) -> "Tolerance":
        """The tightest that `dtype` allows, or one that leaves an error of `enough`."""
        exact, close, noise = (1e-12, 1e-10, 1e-9) if dtype == torch.float64 else (1e-6, 3e-5, 3e-5)
        return cls(max(exact, enough), max(close, 100 * enough), noise)

    def met(self, change: float, previous: float) -> bool:
        if change <= self.exact:
            return True
        return change <= self.close and previous < math.inf and change**2 <= self.exact * previous


class Window(NamedTuple):
    """Solved rows, with the graph from their states to their rates where gradients are on."""

    rows: slice
    states: Tensor
    rates: Tensor
    newton: bool


class Start(NamedTuple):
    """Where the iteration starts: states at every row, and what else an earlier solve has left."""

    states: Tensor
    rates: Tensor | None = None
    newton: bool = False
    first_window: int | None = None  # in steps


class _Failure(NamedTuple):
    cause: str
    badness: Tensor  # (rows, samples, states); the largest or NaN entry names the sample


class March:
    """One solve. `base` is (rows, samples, states).

    With `adjoint`, each window's graph starts at its states, so that they can be differentiated.
    Without it, the iteration may stop at a relative error of `enough`.
    """

    def __init__(
        self,
        rate: Rate,
        memory: Memory,
        times: Tensor,
        base: Tensor,
        first_rate: Tensor,
        guess: Start | None,
        adjoint: bool,
        enough: float = 0.0,
    ) -> None:
        self._rate, self._memory, self.times = rate, memory, times
        self._call_times = times.to(rate.time_dtype)
        self._base, self._guess = base.detach(), guess
        self._first_rate = first_rate.detach()
        self._sweep = Sweep(memory, self._first_rate[..., None])
        self._tolerance = Tolerance.of(rate.dtype, 0.0 if adjoint else enough)
        self._graph, self._adjoint = torch.is_grad_enabled(), adjoint
        self._samples, self._count = first_rate.shape
        narrow = self._samples * self._count**2 <= NEWTON_ENTRIES
        self._newton = narrow or (guess is not None and guess.newton)
        self._size = self._base[0].abs()
        self.states = torch.empty_like(self._base, memory_format=torch.contiguous_format)
        self.rates = self._sweep.rates[..., 0]
        self.windows: list[Window] = []
        self.solved = 0
        self._first_window = guess.first_window if guess else None

    @property
    def result(self) -> Start:
        return Start(self.states, self.rates, self._newton, self._first_window)

    @torch.no_grad()
    def run(self) -> None:
        stages = self._memory.stages
        steps = self._first_window or self._steps(MOST_POINTS)
        while (row := self.solved) < self._memory.rows:
            steps = min(steps, (self._memory.rows - row) // stages) if self._rate.batched else 1
            if self._rate.calls > self._rate.most_calls:
                raise SolverError("the solve takes too long", float(self.times[row]), 0)
            outcome = self._solve(slice(row, row + steps * stages))
            if not isinstance(outcome, _Failure):
                self.solved += steps * stages
                steps = self._after_success(steps, outcome)
                if row == 0:
                    self._first_window = steps
            elif not self._newton and self._needs_newton(steps):
                self._newton = True
                steps = min(steps, self._steps(MOST_POINTS))
            elif steps > 1:
                steps = max(1, steps // 4)
            elif self._guess is not None:
                self._guess = None
            else:
                sample = outcome.badness.nan_to_num(math.inf).amax((0, 2)).argmax()
                raise SolverError(outcome.cause, float(self.times[row]), int(sample))

    def _steps(self, points: int) -> int:
        """The steps in a window of so many points."""
        each = self._samples * self._memory.stages
        if self._count > SMALL_JACOBIAN:  # one large system: most likely a batch in disguise
            each *= self._count**2 // SMALL_JACOBIAN if self._newton else self._count // 4
        return max(1, points // each)

    def _after_success(self, steps: int, iterations: int) -> int:
        if iterations < (ITERATIONS // 2 if self._newton else QUICK):
            return min(2 * steps, self._steps(MOST_POINTS))
        if self._newton or iterations == QUICK:
            return steps
        return min(steps, max(steps // 2, self._steps(FEWEST_POINTS)))

    def _needs_newton(self, failed_steps: int) -> bool:
        if self._memory.coupled and self._memory.stages * self._count > LARGEST_SYSTEM:
            return False
        short = failed_steps <= self._steps(FEWEST_POINTS) and self._count <= SMALL_JACOBIAN
        return short or failed_steps == 1

    def _first_iterate(self, rows: slice) -> Tensor:
        base, guess = self._base[rows], self._guess
        if guess is not None and (self._newton or guess.rates is None or rows.start == 0):
            return guess.states[rows]
        if self._newton:
            return self.states[rows.start - 1].expand_as(base) if rows.start else base
        rates, solved = self._first_rate, slice(0, rows.start)
        if guess is not None and (old := guess.rates) is not None:
            # What has changed since the earlier solve is smaller and as smooth as the rates.
            change = extrapolate(self.times, lambda at: self.rates[at] - old[at], rows, solved)
            rates = old[rows] + change
        elif rows.start:
            rates = extrapolate(self.times, self.rates.__getitem__, rows, solved)
        return base + self._sweep.solve(rows, rates.expand_as(base)[..., None])[..., 0]

    def _solve(self, rows: slice) -> int | _Failure:
        """Iterate on one window. Returns the number of iterations that it took."""
        single = rows.stop - rows.start == self._memory.stages and self._newton
        times, base = self._call_times[rows], self._base[rows]
        states = before = self._first_iterate(rows)
        feedback, refresh, previous = None, self._newton, math.inf
        for iteration in range(1, (LAST_RESORT_ITERATIONS if single else ITERATIONS) + 1):
            window, self._rate.calls = None, self._rate.calls + 1
            if refresh:
                size = torch.maximum(states.abs(), self._size)
                rates, jacobian = self._rate.linearise(times, states, size)
                if feedback is None or not torch.equal(jacobian, feedback.jacobian):
                    feedback = Feedback.of(jacobian, self._memory, rows)
            else:
                inputs = states.to(self._rate.dtype, copy=True).requires_grad_(self._adjoint)
                with torch.set_grad_enabled(self._graph):
                    window = Window(rows, inputs, self._rate(times, inputs), self._newton)
                rates = window.rates
            offset = rates[..., None]
            if feedback is not None:
                offset = offset + apply(feedback.jacobian, (base - states)[..., None])
            updated = self._sweep.solve(rows, offset, feedback)[..., 0].add_(base)
            size = torch.maximum(updated.abs(), self._size)
            if self._memory.coupled:  # its windows span so much time that iterates cross zero
                size = size.cummax(0).values
            difference = (updated - states).abs_()
            badness = difference / size.clamp(min=1e-300)
            change = float(badness.max())
            if not math.isfinite(change):
                if not single or iteration == 1:
                    break
                states, refresh = (states + before) / 2, True  # perhaps outside func's domain
                continue
            converged = self._tolerance.met(change, previous) or (
                change > previous / 2 and self._is_noise(difference, size)
            )
            if converged and (window is not None or not self._graph):
                return self._accept(rows, updated, size, feedback, window) or iteration
            stalled = change > 0.7 * previous and iteration > (1 if change > 0.9 else 3)
            if stalled and not single and not converged:
                break
            if single and iteration > 3 and change >= previous:
                updated = (updated + states) / 2  # damping breaks Newton's cycles
            refresh = self._newton and not converged and change > min(0.2, previous / 10)
            before, states, previous = states, updated, change
        if not math.isfinite(change):
            return _Failure("the solution blows up, or func is not finite", badness)
        return _Failure("the corrector does not converge; the solution may blow up", badness)

    def _is_noise(self, difference: Tensor, size: Tensor) -> bool:
        return bool((difference <= self._tolerance.noise * size.amax(-1, keepdim=True)).all())

    def _accept(
        self,
        rows: slice,
        states: Tensor,
        size: Tensor,
        feedback: Feedback | None,
        window: Window | None,
    ) -> _Failure | None:
        determinant = feedback.determinant if feedback else None
        # Past the resolvent's pole, a step that is too long for the growth flips the sign.
        if determinant is not None and float(determinant.min()) < 0:
            flipped = (determinant[..., 0] < 0) & (self.rates[rows] != 0)
            if bool(flipped.any()):
                cause = "the step is too long for the solution's growth; it may blow up"
                return _Failure(cause, flipped.double())
        self.states[rows] = states
        self._size = size.amax(0)
        if window is not None:
            self.windows.append(window)
        return None
