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
    progress = Progress(problem, tol, max(max_steps, 4 * len(mesh)) // 2)
    while True:
        try:
            with torch.no_grad():
                coarse = problem.solve(mesh, guess)
            fine = problem.solve(split(mesh), Guess.of(coarse))
        except SolverError as error:
            mesh, guess = progress.after_failure(mesh, error), None
            continue
        guess = Guess.of(fine)
        # The smaller of the two, so that an unstable solve cannot excuse its own error.
        size = torch.minimum(*(state_sizes(s.states, problem.rate.dtype) for s in (coarse, guess)))
        difference = coarse.at(times) - fine.at(times).detach()
        errors = difference.abs() / size / (GAIN[problem.method] - 1)
        worst = float(errors.max())
        if worst <= tol:
            return fine
        pieces = _pieces(fine, times, size, min(BOLDEST, worst / (AIM * tol)))
        mesh = subdivide(mesh, progress.after_miss(errors, times, 2 * len(mesh) - 2, pieces))


class Progress:
    """Follows a refinement, and raises when it leads nowhere or to more than `limit` intervals."""

    def __init__(self, problem: Problem, tol: float, limit: int) -> None:
        self._problem, self._tol, self._limit = problem, tol, limit
        self._furthest, self._attempts = 0.0, 0
        self._best, self._stalls = math.inf, 0

    def after_failure(self, mesh: Tensor, error: SolverError) -> Tensor:
        """The mesh to try after a solve has failed."""
        elapsed = error.time - self._problem.origin
        self._attempts = 1 if elapsed > 1.1 * self._furthest else self._attempts + 1
        self._furthest = max(self._furthest, elapsed)
        mesh = _refine_failure(mesh, elapsed)
        if elapsed == 0 or self._attempts >= ATTEMPTS or len(mesh) > self._limit:
            raise error
        return mesh

    def after_miss(self, errors: Tensor, times: Tensor, steps: int, pieces: Tensor) -> Tensor:
        """The pieces to cut each interval in, after a solve with `errors` at `times`."""
        worst = float(errors.max())
        self._stalls = self._stalls + 1 if worst > self._best / 1.5 else 0
        self._best = min(self._best, worst)
        if self._stalls:  # the local indicator is missing the cause
            pieces = pieces.clamp(min=2)
        if float(pieces.sum()) > self._limit or (self._stalls > 2 and worst < 1e-2):
            raise self.out_of_reach(errors, times, steps)
        return pieces

    def out_of_reach(self, errors: Tensor, times: Tensor, steps: int) -> SolverError:
        worst = float(errors.max())
        step, sample, _ = torch.nonzero(errors >= min(self._tol, worst))[0].tolist()
        single = self._problem.rate.dtype != torch.float64
        cause = (
            f"the estimated error is {worst:.1e} with {steps} steps, and tol = {self._tol:g} "
            f"is out of reach; raise tol or max_steps{', or use float64' * single}"
        )
        return SolverError(cause, self._problem.origin + float(times[step]), sample)


def _holds(mesh: Tensor, times: Tensor) -> bool:
    return bool(mesh.device == times.device and mesh[-1] == times[-1]) and bool(
        torch.isin(times, mesh).all()
    )


def state_sizes(states: Tensor, dtype: torch.dtype) -> Tensor:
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
