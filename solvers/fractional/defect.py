"""Local errors of a collocation solution, from how far it misses its equation between stages."""

from typing import NamedTuple

import torch
from torch import Tensor

from solvers.fractional.problem import Problem, Solution
from solvers.fractional.radau import radau


class LocalErrors(NamedTuple):
    """What each step adds to the error at the next output, as (steps, samples, states)."""

    plain: Tensor
    damped: Tensor  # less what stiffness takes away
    contracts: bool  # whether the equation is known not to magnify them


@torch.no_grad()
def local_errors(
    problem: Problem, solution: Solution, times: Tensor, outputs: Tensor, size: Tensor
) -> LocalErrors:
    """`outputs` holds the states' and the rates' polynomials at `times`, on its second axis."""
    mesh, alpha, stages = solution.mesh, solution.memory.alpha, problem.collocation
    starts, ends = mesh[:-1], mesh[1:]
    # The defect changes sign at every stage, so only this much of a step counts.
    reach = (ends - starts).div_(2 * stages)
    ahead = times[torch.searchsorted(times, starts, right=True)] - ends
    lag = torch.maximum(ahead, reach)
    weight = lag[:, None, None] ** alpha
    plain = _defects(problem, solution, times, outputs) * weight * (reach / lag)[:, None, None]
    # Outputs inside a step are interpolated, and the state may be less smooth than its rate.
    between = _departures(solution.states, stages) * (ahead < 0)[:, None, None] / (2 * stages)
    undamped = torch.maximum(plain, between)
    if not solution.stages.newton:  # the fixed-point iteration has converged, so nothing is stiff
        return LocalErrors(undamped, undamped, False)
    call_times = (problem.origin + ends).to(problem.rate.time_dtype)
    _, jacobian = problem.rate.linearise(call_times, solution.states[stages::stages], size)
    own = jacobian.nan_to_num_(0, 0, 0).diagonal(dim1=-2, dim2=-1)
    # Gershgorin's discs lie in the left half plane. Above α = 1 even that allows overshoot.
    spread = (jacobian.abs() * size[:, None]).sum(-1)
    contracts = bool(((spread <= -2 * own * size) & (alpha <= 1)).all())
    return LocalErrors(
        undamped, torch.maximum(plain / (1 + weight * own.abs()), between), contracts
    )


def _departures(values: Tensor, stages: int) -> Tensor:
    """How far each step's first value is from the polynomial through those at its stages."""
    return (values.unfold(0, stages + 1, stages) @ radau(stages, values.device).departure).abs_()


def _defects(problem: Problem, solution: Solution, times: Tensor, outputs: Tensor) -> Tensor:
    """Each step's largest gap between func and its polynomial, at its start and its outputs."""
    mesh, stages, rate = solution.mesh, problem.collocation, problem.rate
    defects = _departures(solution.rates, stages)
    states, rates = outputs.unbind(1)
    called = rate((problem.origin + times).to(rate.time_dtype), states.to(rate.dtype, copy=True))
    # A polynomial may stray from func's domain where the solution only touches its edge.
    gaps = (called - rates).abs_().nan_to_num_(0, 0)
    step = torch.searchsorted(mesh[1:-1], times)[:, None, None].expand_as(gaps)
    return defects.scatter_reduce_(0, step, gaps, "amax")
