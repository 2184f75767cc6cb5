"""A fractional model as a problem for the Caputo solvers. Time is in the system's own unit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.flows import driving
from solvers import SolverError
from solvers.controls import Control
from solvers.fractional.march import Start
from solvers.fractional.memory import Memory, Method
from solvers.fractional.problem import Guess, Problem, Solution
from solvers.fractional.rate import Rate
from solvers.fractional.refinement import solve_to_tolerance

# A node at a control's jump sees the old value, since it reads the control this share of its time
# early. The next node, which sees the new one, is later by the second share.
EARLY, JUST = 1e-14, 1e-10
# A free run at many times is solved at this many, if that leaves this share of error at most.
ANCHORS, SMOOTH = 10_000, 1e-6
# From times (n,) to the inputs after the states, (n, trajectories, inputs).
Drive = Callable[[Tensor], Tensor]


def orders_of(model: Model) -> np.ndarray:
    """One for each state. Those of an ordinary model are 1."""
    values = model.parameters[ORDER].values
    orders = values[[order.value[1] for order in model.system.orders]] if len(values) else 1.0
    return orders * np.ones(len(model.system.states))


def drive_of(control: Control, count: int, unit: float) -> Drive:
    def drive(t: Tensor) -> Tensor:
        times = (t * unit).expand(count, -1)
        return torch.cat([control(times * (1 - EARLY)), times[..., None]], -1).transpose(0, 1)

    return drive


def differentiable(
    evaluator: Evaluator,
    starts: Tensor,
    drive: Drive,
    running: Callable[[Tensor], Tensor] | None = None,
    method: Method = "trapezoid",
    dtype: torch.dtype = torch.float64,
) -> Problem:
    """By torch alone, in the evaluator's `dtype`. A trajectory stands still unless `running`."""

    def rate(t: Tensor, z: Tensor) -> Tensor:
        rates = evaluator.rates(z.to(dtype), drive(t).to(dtype))
        return rates if running is None else rates * running(t)[..., None]

    alpha = evaluator.orders().double() if evaluator.system.orders else starts.new_ones(1)
    alpha = alpha[0] if len(alpha) == 1 else alpha.expand_as(starts)
    timed = Rate(rate, dtype)
    timed.time_dtype = torch.float64
    return Problem(timed, starts, alpha, method, slope=torch.zeros_like(starts))


def marched(
    model: Model, starts: np.ndarray, mesh: Tensor, drive: Tensor, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The states and rates at the nodes, by the compiled kernel. See `march`."""
    from solvers.compiled.caputo import Rule, march

    rule = Rule.of(mesh.numpy(), orders_of(model))
    return march(kernel.program(model), rule, starts, drive.numpy(), ends, model.system.scale)


class _Nodes(NamedTuple):
    """All that a refinement asks of a solution's memory."""

    mesh: Tensor
    alpha: Tensor


@dataclass(frozen=True, kw_only=True)
class _Compiled(Problem):
    model: Model
    drive: Drive

    def solve(self, mesh: Tensor, guess: Guess | None = None, *_: Any, **__: Any) -> Solution:
        endless = np.full(len(self.y0), math.inf)
        found = marched(self.model, self.y0.numpy(), mesh, self.drive(mesh), endless)
        states, rates = map(torch.from_numpy, found)
        for node, sample, _ in torch.nonzero(~states.isfinite())[:1].tolist():
            raise SolverError("the solution cannot be continued", float(mesh[node]), sample)
        memory = cast(Memory, _Nodes(mesh, self.alpha))
        return Solution(states, rates, memory, Start(states[1:], None, True))


def _problem(model: Model, starts: Tensor, drive: Drive) -> Problem:
    """By the compiled kernel, unless a user's module is in the model."""
    plain = differentiable(Evaluator(model), starts, drive)
    if not kernel.compiles(model):
        return plain
    return _Compiled(plain.rate, starts, plain.alpha, model=model, drive=drive)


@torch.no_grad()
def roll_out(model: Model, starts: Tensor, times: Tensor, control: Control, strict: bool) -> Tensor:
    """The outputs at `times`, which all trajectories share. NaN for one that cannot be solved."""
    dense = len(times) > 4 * ANCHORS and not model.system.controls
    if dense and (outputs := _interpolated(model, starts, times, control, strict)) is not None:
        return outputs
    if model.system.starts:
        starts = torch.from_numpy(driving.at_origin(model, control, starts.numpy())[0])
    unit = model.system.time_unit
    scaled = times / unit
    jumps = control.jumps(times.expand(len(starts), -1)).any(0)
    mesh = torch.cat([scaled.new_zeros(1), scaled, scaled[jumps] * (1 + JUST)]).unique()
    control = driving.with_delays(model, control)
    states = starts[:, None].repeat(1, len(times), 1)
    rows = torch.arange(len(starts))
    while len(rows) and len(mesh) > 1:
        problem = _problem(model, starts[rows], drive_of(control.take(rows), len(rows), unit))
        try:
            solution = _solved(problem, mesh, strict, 50_000 + 64 * len(times))
        except SolverError as error:
            failed = rows[error.sample]
            states[failed] = math.nan
            rows = rows[rows != failed]
            continue
        states[rows] = solution.states[torch.searchsorted(solution.mesh, scaled)].transpose(0, 1)
        break
    times = times.expand(len(starts), -1)
    return Evaluator(model).outputs(states, torch.cat([control(times), times[..., None]], -1))


def _interpolated(
    model: Model, starts: Tensor, times: Tensor, control: Control, strict: bool
) -> Tensor | None:
    """From a roll-out at few of the times, if a spline through half of those meets the rest."""
    from scipy.interpolate import make_interp_spline

    shares = torch.linspace(0, 1, ANCHORS, dtype=torch.float64) ** 3
    anchors = times[((len(times) - 1) * shares).round().long().unique()]
    outputs = roll_out(model, starts, anchors, control, strict).numpy()
    if not np.isfinite(outputs).all():
        return None
    # Up to here every time is an anchor, so the singularity at the origin needs no spline.
    first = int((anchors == times[: len(anchors)]).sum()) // 2
    half = make_interp_spline(anchors[first::2], outputs[:, first::2], axis=1)
    misses = half(anchors[2 * first : -1]) - outputs[:, 2 * first : -1]
    if (abs(misses) > SMOOTH * abs(outputs).max(1, keepdims=True)).any():
        return None
    later = make_interp_spline(anchors[first:], outputs[:, first:], axis=1)(times[first:])
    return torch.from_numpy(np.concatenate([outputs[:, :first], later], 1))


def _solved(problem: Problem, mesh: Tensor, strict: bool, most_steps: int) -> Solution:
    """A looser tolerance has to do where a strict one would take too many steps."""
    if not strict:
        return solve_to_tolerance(problem, mesh, 3e-5, most_steps)
    try:
        return solve_to_tolerance(problem, mesh, 1e-6, most_steps)
    except SolverError:
        return solve_to_tolerance(problem, mesh, 1e-4, most_steps)
