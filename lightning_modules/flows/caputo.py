"""A fractional model as a problem for the Caputo solver. Time is in the system's own unit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.system import Model
from solvers import SolverError
from solvers.controls import Control
from solvers.fractional.march import Start
from solvers.fractional.memory import Memory, Method
from solvers.fractional.problem import Guess, Problem, Solution
from solvers.fractional.rate import Rate
from solvers.fractional.refinement import solve_to_tolerance

# A share of a step: where a node stands beside a control's jump.
JUST = 1e-9
# From times (n,) to the inputs after the states, (n, trajectories, inputs).
Drive = Callable[[Tensor], Tensor]


def drive_of(control: Control, count: int, unit: float) -> Drive:
    def drive(t: Tensor) -> Tensor:
        times = (t * unit).expand(count, -1)
        return torch.cat([control(times), times[..., None]], -1).transpose(0, 1)

    return drive


def differentiable(
    evaluator: Evaluator,
    starts: Tensor,
    drive: Drive,
    running: Callable[[Tensor], Tensor] | None = None,
    method: Method = "trapezoid",
) -> Problem:
    """By torch alone. Where a trajectory is not `running` it stands still."""

    def rate(t: Tensor, z: Tensor) -> Tensor:
        rates = evaluator.rates(z, drive(t))
        return rates if running is None else rates * running(t)[..., None]

    alpha = evaluator.orders()
    return Problem(
        Rate(rate), starts, alpha[0] if len(alpha) == 1 else alpha.expand_as(starts), method
    )


@dataclass(frozen=True, kw_only=True)
class _Compiled(Problem):
    model: Model
    drive: Drive
    running: Callable[[Tensor], Tensor] | None

    def solve(self, mesh: Tensor, guess: Guess | None = None, *_: Any, **__: Any) -> Solution:
        from solvers.compiled.caputo import march

        memory, drive = Memory(mesh, self.alpha, width=self.y0.numel()), self.drive(mesh)
        running = (
            self.running(mesh) if self.running else torch.ones(drive.shape[:2], dtype=torch.bool)
        )
        rate, program = self.rate(mesh[:1], self.y0[None])[0], kernel.program(self.model)
        states, rates = march(
            program, memory, self.y0, rate, drive, running, self.model.system.scale
        )
        for node, sample, _ in torch.nonzero(~states.isfinite())[:1].tolist():
            raise SolverError("the solution cannot be continued", float(mesh[node]), sample)
        return Solution(states, rates, memory, Start(states[1:], None, True))


def problem(
    model: Model, starts: Tensor, drive: Drive, running: Callable[[Tensor], Tensor] | None = None
) -> Problem:
    """By the compiled kernel, unless a user's module is in the model."""
    plain = differentiable(Evaluator(model), starts, drive, running)
    if not kernel.compiles(model):
        return plain
    return _Compiled(plain.rate, starts, plain.alpha, model=model, drive=drive, running=running)


@torch.no_grad()
def roll_out(model: Model, starts: Tensor, times: Tensor, control: Control, strict: bool) -> Tensor:
    """The states at `times`, which all trajectories share. NaN for one that cannot be solved."""
    unit, rows = model.system.time_unit, torch.arange(len(starts))
    scaled, jumps = times / unit, control.jumps(times.expand(len(starts), -1)).any(0)
    beside = ((scaled + side * JUST * pad(scaled.diff(), (1, 0)))[jumps] for side in (-1, 1))
    mesh = torch.cat([scaled.new_zeros(1), scaled, *beside]).unique()
    states = starts[:, None].repeat(1, len(times), 1)
    while len(rows) and len(mesh) > 1:
        own = problem(model, starts[rows], drive_of(control.take(rows), len(rows), unit))
        # A looser tolerance has to do where the first would take too many steps.
        for tol in (1e-6, 1e-4) if strict else (3e-5,):
            try:
                solution = solve_to_tolerance(own, mesh, tol, 50_000 + 64 * len(times))
            except SolverError as error:
                failed = rows[error.sample]
                continue
            states[rows] = solution.states[torch.searchsorted(solution.mesh, scaled)].transpose(
                0, 1
            )
            return states
        states[failed], rows = math.nan, rows[rows != failed]
    return states
