"""Chooses the stages and the steps of collocation, so that the solution meets a tolerance."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from solvers.errors import SolverError
from solvers.fractional.defect import local_errors
from solvers.fractional.mesh import subdivide
from solvers.fractional.problem import Guess, Problem, Solution
from solvers.fractional.refinement import Progress, state_sizes

# Steps grow by this factor away from the origin. From 3 to 6 a digit takes the fewest rows.
RATIO = 3.0
# Stages for each digit of the tolerance, on such steps. More than 16 cost more than shorter steps.
STAGES_PER_DIGIT = 1.65
FEWEST_STAGES, MOST_STAGES = 3, 16
# Stages that the solve which checks the error has on top: they gain about a digit.
CHECK_STAGES = 2
# The first mesh has no step longer than the span over this.
FIRST_STEPS = 4
# The first step's error over its size in units of the span, for a span of some decades of decay.
ORIGIN_ERROR = 10
# The local error that a refinement aims for, as a share of what is allowed.
AIM = 0.3
# The share of the tolerance that is left to iteration and quadrature, until a check fails.
ITERATION_SHARE = 1e-3
# The most pieces that one round cuts a step in: a rough solution is a poor guide to more.
MOST_PIECES = 8
# Rounds that narrow a jump of func down to the rounding of its time, with some to spare.
MOST_ROUNDS = 30
# A solution that grows carries its early errors along, so they count up to this many times more.
GROWTH = 100.0
# A failed check tightens the local errors by up to this, and multiplies `GROWTH` by its square.
BOLDEST = 1e3
# Two rounds resolve most smooth problems. So many steps that fail after them suggest kinks.
SMOOTH_ROUNDS, MANY_STEPS = 2, 8


def stages_for(tol: float, dtype: torch.dtype) -> int:
    digits = -math.log10(min(1.0, max(tol, torch.finfo(dtype).eps)))
    return min(MOST_STAGES, max(FEWEST_STAGES, round(STAGES_PER_DIGIT * digits)))


class Adaptation:
    """Refines the steps until their local errors are small, then checks with more stages.

    The check is left out where the first mesh will do and the equation magnifies no error.
    `guess` is an earlier result, whose mesh is tried first.
    """

    def __init__(
        self, problem: Problem, times: Tensor, tol: float, max_steps: int, guess: Guess | None
    ) -> None:
        self._problem = replace(problem, enough=ITERATION_SHARE * tol)
        self._times, self._tol, self._guess = times, tol, guess
        self._order = float(problem.alpha.detach().min())
        fits = guess is not None and _fits(guess, times)
        self._mesh = guess.mesh if guess and fits else _first_mesh(times, tol, self._order)
        self._limit = max(max_steps // problem.collocation, len(self._mesh))
        self._progress = Progress(problem, tol, self._limit)
        self._allowed, self._growth, self._rounds = tol, GROWTH, 0
        self.seems_rough = False

    @property
    def rows(self) -> int:
        """Of the next round."""
        return (len(self._mesh) - 1) * self._problem.collocation

    def round(self) -> tuple[Solution, Tensor] | None:
        """A solution and its states at the outputs, or None after refining the mesh."""
        problem, times, stages = self._problem, self._times, self._problem.collocation
        if (solution := self._solve(problem)) is None:
            return None
        outputs = solution.at(times, rates=True)
        states, size = outputs[:, 0], state_sizes(solution.states.detach(), problem.rate.dtype)
        local = local_errors(problem, solution, times, outputs, size)
        first = self._rounds == 0
        if first and local.contracts and float((local.plain.sum(0) / size).max()) <= self._tol:
            return solution, states
        so_far = solution.states.detach().abs().cummax(0).values[stages::stages]
        errors = local.damped / torch.maximum(so_far, size / self._growth)
        if (largest := float(errors.max())) > self._allowed:
            pieces = self._pieces(errors)
            if float(pieces.sum()) > self._limit or self._rounds >= MOST_ROUNDS:
                raise self._progress.out_of_reach(errors, self._mesh[1:], self.rows)
        else:
            finer = self._solve(replace(problem, collocation=stages + CHECK_STAGES))
            if finer is None:
                return None
            better = finer.at(times)
            found = (better - states).detach().abs() / size
            if (worst := float(found.max())) <= self._tol:
                return finer, better
            self._allowed = max(largest * max(self._tol / worst, 1 / BOLDEST), 1e-15)
            self._growth *= BOLDEST**2
            self._problem = replace(problem, enough=0.0)
            pieces = self._progress.after_miss(found, times, self.rows, self._pieces(errors))
        self._refine(pieces, float(errors[0].max()))
        return None

    def _solve(self, problem: Problem) -> Solution | None:
        try:
            solution = problem.solve(self._mesh, self._guess)
        except SolverError as error:
            self._mesh, self._guess = self._progress.after_failure(self._mesh, error), None
            return None
        self._guess = Guess.of(solution)
        return solution

    def _pieces(self, errors: Tensor) -> Tensor:
        """For each step. The order that is counted on falls with each round that was too few."""
        order = max(2, self._problem.collocation / (1 + self._rounds))
        excess = errors.amax((1, 2)) / (AIM * self._allowed)
        return (excess ** (1 / order)).ceil().clamp(1, MOST_PIECES)

    def _refine(self, pieces: Tensor, first_error: float) -> None:
        """Cut the steps evenly, but the first one geometrically."""
        self.seems_rough = self._rounds >= SMOOTH_ROUNDS and int((pieces > 1).sum()) >= MANY_STEPS
        self._rounds += 1
        end = float(self._mesh[1])
        start = [0.0, end]
        if pieces[0] > 1:
            gain = max(1.0, first_error / (AIM * self._allowed))
            start = _from_origin(end, end * gain ** (-1 / (1 + self._order)) / RATIO)
        rest = subdivide(self._mesh[1:], pieces[1:])
        self._mesh = torch.cat([rest.new_tensor(start[:-1]), rest])


def _from_origin(end: float, shortest: float) -> list[float]:
    levels = max(1, math.ceil(math.log(end / shortest, RATIO)))
    return [0.0, *(end * RATIO**level for level in range(-levels, 1))]


def _first_mesh(times: Tensor, tol: float, alpha: float) -> Tensor:
    """A first step of length h leaves an error like h^(1+α) t^(α−1) at a later time t."""
    first, span = float(times[1]), float(times[-1])
    depth = (max(tol, 1e-16) / ORIGIN_ERROR * (first / span) ** max(0, 1 - alpha)) ** (
        1 / (1 + alpha)
    )
    step = span / FIRST_STEPS
    even = [step * k for k in range(2, FIRST_STEPS)]
    return times.new_tensor([*_from_origin(step, min(first, span * depth)), *even, span])


def _fits(guess: Guess, times: Tensor) -> bool:
    mesh = guess.mesh
    if not guess.collocated or mesh.device != times.device or len(mesh) <= FIRST_STEPS:
        return False
    return bool(mesh[-1] == times[-1] and mesh[1] <= times[1])
