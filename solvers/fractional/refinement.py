"""Refines a graded mesh until the solution on it meets a tolerance."""

import math

import torch
from torch import Tensor

from solvers.errors import SolverError
from solvers.fractional.mesh import graded, split, subdivide
from solvers.fractional.problem import Guess, Problem, Solution

# Splitting the steps divides the error by 3.6 at best. These are the factors that can be relied on.
GAIN = {"trapezoid": 3.0, "pece": 2.0}
# The error aimed for, as a share of the tolerance, so that one refinement is usually enough.
AIM = 0.6
# The most that one round divides the error by: a rough solution is a poor guide to more.
BOLDEST = 1e4
# Failures in a row at about the same time, on ever finer meshes, that mean a true singularity.
ATTEMPTS = 7


def solve_to_tolerance(
    problem: Problem, times: Tensor, tol: float, max_steps: int, guess: Guess | None = None
) -> Solution:
    """A solution whose mesh holds `times`, with an estimated error there of at most `tol`.

    The estimate compares a mesh with its `split`, relative to each state's largest value.
    `guess` is an earlier result of this function, whose mesh is tried first.
    """
    mesh = graded(times, depth=min(1e-2, tol ** (1 / (1 + float(problem.alpha.detach().min())))))
    if guess is not None and _holds(guess.mesh[::2], times):
        mesh = guess.mesh[::2].contiguous()
    limit = max(max_steps, 4 * len(mesh))
    furthest, attempts, best, stalls = 0.0, 0, math.inf, 0
    while True:
        try:
            with torch.no_grad():
                coarse = problem.solve(mesh, guess)
            fine = problem.solve(split(mesh), Guess.of(coarse))
        except SolverError as error:
            elapsed = error.time - problem.origin
            attempts = 1 if elapsed > 1.1 * furthest else attempts + 1
            furthest, guess = max(furthest, elapsed), None
            mesh = _refine_failure(mesh, elapsed)
            if elapsed == 0 or attempts >= ATTEMPTS or 2 * len(mesh) > limit:
                raise
            continue
        guess = Guess.of(fine)
        size = _size(guess.states, problem.rate.dtype)
        difference = _at(coarse, times) - _at(fine, times).detach()
        errors = difference.abs() / size / (GAIN[problem.method] - 1)
        worst = float(errors.max())
        if worst <= tol:
            return fine
        stalls, best = (stalls + 1 if worst > best / 1.5 else 0), min(best, worst)
        pieces = _pieces(fine, times, size, min(BOLDEST, worst / (AIM * tol)))
        if stalls:  # the local indicator is missing the cause
            pieces = pieces.clamp(min=2)
        if 2 * float(pieces.sum()) > limit or (stalls > 2 and worst < 1e-2):
            step, sample, _ = torch.nonzero(errors > tol)[0].tolist()
            single = problem.rate.dtype != torch.float64
            cause = (
                f"the estimated error is {worst:.1e} with {2 * len(mesh) - 2} steps, and tol = "
                f"{tol:g} is out of reach; raise tol or max_steps{', or use float64' * single}"
            )
            raise SolverError(cause, problem.origin + float(times[step]), sample)
        mesh = subdivide(mesh, pieces)


def _holds(mesh: Tensor, times: Tensor) -> bool:
    return bool(mesh.device == times.device and mesh[-1] == times[-1]) and bool(
        torch.isin(times, mesh).all()
    )


def _at(solution: Solution, times: Tensor) -> Tensor:
    return solution.states[torch.searchsorted(solution.mesh, times)]


def _size(states: Tensor, dtype: torch.dtype) -> Tensor:
    """Each state's largest value, but not so small that rounding in its neighbours would count."""
    size = states.abs().amax(0)
    floor = 1e5 * torch.finfo(dtype).eps * size.amax(-1, keepdim=True)
    return torch.maximum(size, floor).clamp(min=1e-300)


def _refine_failure(mesh: Tensor, elapsed: float) -> Tensor:
    """Shorter steps around the time at which a solve failed, and most of all in that step."""
    pieces = torch.where((mesh[1:] > elapsed / 2) & (mesh[:-1] < 2 * elapsed), 3, 1)
    failed = int(torch.searchsorted(mesh, mesh.new_tensor(elapsed * (1 - 1e-12))))
    if failed > 1:
        return subdivide(mesh, pieces)
    return torch.cat([graded(mesh[:2], depth=1e-6, steps=1), subdivide(mesh, pieces)]).unique()


def _pieces(fine: Solution, times: Tensor, size: Tensor, reduction: float) -> Tensor:
    """The fewest pieces for each coarse interval that should divide the error by `reduction`.

    An interval's error is the rate's departure from a straight line, times the kernel's mass as
    seen from a later output. Cutting it in n divides that by n².
    """
    mesh = fine.mesh
    if len(mesh) % 2 == 0:  # some steps were too short to split
        return torch.full_like(mesh[::2], 2)
    rates, alpha = fine.rates, fine.memory.alpha
    start, end = mesh[:-1:2], mesh[2::2].contiguous()
    place = ((mesh[1::2] - start) / (end - start))[:, None, None]
    line = torch.lerp(rates[:-1:2], rates[2::2], place)
    bend = (rates[1::2] - line).abs() / (4 * place * (1 - place))  # as it would be at the middle
    # Where outputs are dense, the errors of neighbouring intervals still add up over some distance.
    lag = torch.maximum(times[torch.searchsorted(times, end)] - start, end / 16)
    mass = (end - start)[:, None, None] * lag[:, None, None] ** (alpha - 1)
    # A solution that grows carries its early errors along.
    so_far = fine.states.detach().abs().cummax(0).values[2::2]
    scale = torch.maximum(so_far, 1e-2 * size)
    share = (bend * mass / scale).amax((1, 2)).clamp(min=1e-300)
    root = (share / share.sum()) ** (1 / 3)
    return (root * math.sqrt(reduction * float(root.sum()))).ceil()
