"""A Caputo initial value problem, and its solution on one given mesh."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from solvers.errors import SolverError
from solvers.fractional.adjoint import attach
from solvers.fractional.collocation import Collocation
from solvers.fractional.march import March, Start
from solvers.fractional.memory import Memory, Method
from solvers.fractional.mesh import evaluate
from solvers.fractional.rate import Rate
from solvers.fractional.stability import check_explicit


class Solution(NamedTuple):
    """States and rates at the nodes, (nodes, samples, states) in float64.

    Collocation gives them at the origin and at every stage.
    """

    states: Tensor
    rates: Tensor
    memory: Memory
    stages: Start  # the same at every row of W

    @property
    def mesh(self) -> Tensor:
        return self.memory.mesh

    def at(self, times: Tensor, rates: bool = False) -> Tensor:
        """The states at `times`, or states and rates on a new second axis."""
        values = torch.stack([self.states, self.rates], 1) if rates else self.states
        return evaluate(self.mesh, values, times)


class Guess(NamedTuple):
    """A solution's values alone, to start another solve from."""

    mesh: Tensor
    states: Tensor
    stages: Start

    @classmethod
    def of(cls, solution: Solution) -> "Guess":
        return cls(solution.mesh, solution.states.detach(), solution.stages)

    @property
    def collocated(self) -> bool:
        return len(self.states) > len(self.mesh)

    def on(self, memory: Memory, shape: torch.Size) -> Start | None:
        if self.states.shape[1:] != shape or self.mesh.device != memory.mesh.device:
            return None
        if len(self.stages.states) == memory.rows and torch.equal(self.mesh, memory.mesh):
            return self.stages
        return Start(evaluate(self.mesh, self.states, memory.times), None, self.stages.newton)


@dataclass(frozen=True)
class Problem:
    """`y0` and `slope` are (samples, states). `alpha` is a float64 scalar or has that shape.

    With `collocation`, the method is collocation at that many points a step.
    """

    rate: Rate
    y0: Tensor
    alpha: Tensor
    method: Method = "trapezoid"
    origin: float = 0.0
    slope: Tensor | None = None
    collocation: int = 0
    enough: float = 0.0  # relative error left to quadrature, and to iteration without gradients

    def solve(self, mesh: Tensor, guess: Guess | None = None, even: bool = False) -> Solution:
        """Solve on `mesh`, which is float64 and counts from the origin."""
        memory = self._memory(mesh, even)
        elapsed = memory.times
        times = self.origin + elapsed
        y0 = self.y0.double()
        base = y0.expand(memory.rows, -1, -1)
        if self.slope is not None:
            base = base + elapsed[:, None, None] * (self.slope * (self.alpha > 1))
        first_time = mesh.new_full((1,), self.origin, dtype=self.rate.time_dtype)
        first_rate = self.rate(first_time, self.y0[None])[0].double()
        if not bool(first_rate.isfinite().all()):
            sample = int(first_rate.isfinite().all(-1).int().argmin())
            raise SolverError("func is not finite at the initial state", self.origin, sample)

        start = guess.on(memory, y0.shape) if guess else None
        march = partial(self._march, memory, times, base, first_rate)
        wanted = any(tensor.requires_grad for tensor in (base, first_rate, self.alpha))
        wanted = wanted and torch.is_grad_enabled()
        done = march(start, wanted)
        if not wanted and any(window.rates.requires_grad for window in done.windows):
            done, wanted = march(done.result, True), True  # func reached its parameters late
        states = attach(done, memory, base, self.alpha, first_rate) if wanted else done.states
        kept = slice(None) if memory.coupled else slice(memory.stages - 1, None, memory.stages)
        return Solution(
            torch.cat([y0[None], states[kept]]),
            torch.cat([first_rate.detach()[None], done.rates[kept]]),
            memory,
            done.result,
        )

    def _memory(self, mesh: Tensor, even: bool) -> Memory:
        accuracy, width = 1e-13 if self.rate.dtype == torch.float64 else 1e-8, self.y0.numel()
        if self.collocation:
            kind = partial(Collocation, stages=self.collocation, enough=self.enough)
            return kind(mesh, self.alpha, even=even, width=width, accuracy=accuracy)
        return Memory(mesh, self.alpha, self.method, even=even, width=width, accuracy=accuracy)

    def _march(
        self,
        memory: Memory,
        times: Tensor,
        base: Tensor,
        first_rate: Tensor,
        start: Start | None,
        adjoint: bool,
    ) -> March:
        march = March(self.rate, memory, times, base, first_rate, start, adjoint, self.enough)
        try:
            march.run()
        finally:  # also after an overflow, which is often the late sign of an instability
            if self.method == "pece":
                rows = slice(0, march.solved)
                check_explicit(memory.diagonal, times, march.states[rows], march.rates[rows])
        return march
