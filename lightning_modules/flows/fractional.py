"""The flow of a Caputo equation, on a coarse mesh whose error is measured and taken out."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.trajectories import evenly
from lightning_modules.fields import kernel
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.flows import caputo
from lightning_modules.flows.base import Rows
from solvers import SolverError
from solvers.controls import Control
from solvers.fractional.mesh import graded, subdivide
from solvers.fractional.problem import Solution
from solvers.fractional.sweep import Feedback, apply, integrate


def training_mesh(times: Tensor, control: Control, unit: float) -> Tensor:
    """Graded at the origin and after a control's jumps, and through the samples if they are few."""
    nodes, most = pad(times[times > 0].unique() / unit, (1, 0)), 2 * times.shape[1]
    if len(nodes) > most:
        nodes = torch.cat([nodes[:2], nodes[evenly(len(nodes), most)], nodes[-1:]]).unique()
    jumps, shares = control.jumps(times), [-caputo.JUST, caputo.JUST, 1 / 64, 1 / 16, 1 / 4]
    at, step = times[jumps] / unit, pad(times.diff(), (1, 0))[jumps] / unit
    beside = (at + step * at.new_tensor(shares)[:, None]).unique()
    beside = beside[beside < nodes[-1]] if len(beside) <= max(16_000, most) else beside[:0]
    return torch.cat([graded(nodes, depth=1e-4, ratio=1.5, steps=100), beside]).unique()


@dataclass(frozen=True, eq=False)
class FractionalFlow:
    """`mesh` is in the system's `unit` of time.

    Attributes:
        correction: What finer meshes add to the solution at the samples.
        error: About what is left after that.
    """

    times: Tensor
    control: Control
    unit: float
    mesh: Tensor
    correction: np.ndarray = field(default_factory=lambda: np.zeros(()))
    error: np.ndarray = field(default_factory=lambda: np.zeros(()))
    block = 2**22

    @classmethod
    def of(cls, times: Tensor, control: Control, unit: float) -> Self:
        return cls(times, control, unit, training_mesh(times, control, unit))

    def take(self, rows: Rows) -> Self:
        chosen = torch.from_numpy(np.arange(len(self.times))[rows])
        if len(chosen) == len(self.times):
            return self
        correction, error = (x[rows] if x.ndim else x for x in (self.correction, self.error))
        times, control = self.times[chosen], self.control.take(chosen)
        return replace(self, times=times, control=control, correction=correction, error=error)

    def controls(self) -> np.ndarray:
        return self.control(self.times).numpy()

    @cached_property
    def on_mesh(self) -> Tensor:
        """The inputs after the states, as (nodes, trajectories, inputs)."""
        return caputo.drive_of(self.control, len(self.times), self.unit)(self.mesh)

    def drive(self, t: Tensor) -> Tensor:
        return self.on_mesh[torch.searchsorted(self.mesh, t)]

    def running(self, t: Tensor) -> Tensor:
        """A trajectory that has ended stands still, lest it blow up where nothing is known."""
        before = self.mesh[(torch.searchsorted(self.mesh, t) - 1).clamp(min=0)]
        return before[:, None] < self.times[:, -1] / self.unit

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        mesh, times = self.mesh, (self.times / self.unit).contiguous()
        right = torch.searchsorted(mesh, times).clamp(1, len(mesh) - 1)
        return right, (times - mesh[right - 1]) / mesh.diff()[right - 1]

    def at_samples(self, values: Tensor) -> Tensor:
        """From (nodes, trajectories, ...) to (trajectories, samples, ...)."""
        (right, share), rows = self._places, torch.arange(values.shape[1], device=values.device)
        share = share.view(*right.shape, *[1] * (values.ndim - 2))
        return torch.lerp(values[right - 1, rows[:, None]], values[right, rows[:, None]], share)

    @torch.no_grad()
    def solution(self, model: Model, starts: np.ndarray) -> Solution | None:
        problem = caputo.problem(model, torch.from_numpy(starts), self.drive, self.running)
        problem.rate.most_calls = 8 * len(self.mesh) + 100
        try:
            return problem.solve(self.mesh)
        except SolverError:
            return None

    def _states(self, solution: Solution | None, starts: np.ndarray) -> np.ndarray:
        if solution is None:
            return np.full((*self.times.shape, starts.shape[-1]), math.nan)
        return self.at_samples(solution.states).numpy() + self.correction

    def solve(self, model: Model, starts: np.ndarray) -> np.ndarray:
        return self._states(self.solution(model, starts), starts)

    def tuned(self, model: Model, starts: np.ndarray, error: float) -> Self:
        """By Richardson's extrapolation from two finer meshes."""
        meshes = (subdivide(self.mesh, pieces) for pieces in (1, 2, 4))
        flows = (FractionalFlow(self.times, self.control, self.unit, mesh) for mesh in meshes)
        results = [flow.solve(model, starts) for flow in flows]
        rough, best = ((4 * fine - coarse) / 3 for coarse, fine in pairwise(results))
        if not np.isfinite(best - rough).all():
            return self
        return replace(self, correction=best - results[0], error=(best - rough) / 2)

    @torch.no_grad()
    def sensitivities(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From  S = base + W (∂f/∂p + J S),  where the base holds the start's and the order's."""
        count, free = starts.shape[-1], len(model.parameters.vector)
        states = self._states(solution := self.solution(model, starts), starts)
        if solution is None:
            return states, np.zeros((*states.shape, free + count))
        memory, inputs = solution.memory, torch.cat([solution.states, self.on_mesh], -1)
        found = torch.from_numpy(kernel.jacobians(model, inputs.flatten(0, 1).numpy())[1])
        found = found.unflatten(0, inputs.shape[:2]) * self.running(self.mesh)[..., None, None]
        jacobian, base = found[..., free:].clone(), torch.zeros_like(found)
        base[..., free:], found[..., free:] = torch.eye(count), 0
        if (orders := torch.from_numpy(model.parameters.among_free(ORDER))).any():
            by_order = integrate(memory, solution.rates[..., None], derivative=True)
            own = (
                torch.eye(count)[:, model.parameters[ORDER].free.tolist()]
                if memory.alpha.ndim
                else 1
            )
            base[1:, ..., pad(orders, (0, count))] = by_order * own
        feedback = Feedback.of(jacobian[1:], memory, slice(None))
        base[1:] += integrate(memory, found + apply(jacobian, base), feedback)
        return states, self.at_samples(base).numpy()
