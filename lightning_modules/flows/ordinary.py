"""The flow of an ODE: by the compiled kernel, or by torchdiffeq where a user's module is in it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import nodes
from lightning_modules.fields.system import Model
from lightning_modules.flows import driving
from lightning_modules.flows.base import Rows
from solvers import ode
from solvers.controls import Control, Pieces

# The local error of a step. In a fit it is this share of the model's own error, within the limits.
TIGHTEST, LOOSEST, SOLVER_SHARE = 1e-10, 5e-5, 5e-3
# Steps for each sample: in a fit, whose candidates may be wild, and otherwise.
HASTY, PATIENT = 50, 100_000


def tolerance_for(error: float) -> float:
    return max(TIGHTEST, min(LOOSEST, SOLVER_SHARE * error))


@dataclass(frozen=True, eq=False)
class OrdinaryFlow:
    times: np.ndarray
    control: Control
    pieces: Pieces
    tolerance: float
    steps: int
    block = 2**19

    @classmethod
    def of(
        cls, times: Tensor, control: Control, tolerance: float = LOOSEST, steps: int = HASTY
    ) -> Self:
        return cls(times.contiguous().numpy(), control, control.pieces(times), tolerance, steps)

    def take(self, rows: Rows) -> Self:
        control = self.control.take(torch.from_numpy(np.arange(len(self.times))[rows]))
        pieces = self.pieces._replace(rows=self.pieces.rows[rows])
        return replace(self, times=self.times[rows], control=control, pieces=pieces)

    def controls(self) -> np.ndarray:
        return self._controls

    @cached_property
    def _controls(self) -> np.ndarray:
        return self.control(torch.from_numpy(np.ascontiguousarray(self.times))).numpy()

    def tuned(self, model: Model, starts: np.ndarray, error: float) -> Self:
        tolerance = tolerance_for(error)
        return self if 2 * tolerance >= self.tolerance else replace(self, tolerance=tolerance)

    def solve(self, model: Model, starts: np.ndarray) -> np.ndarray:
        starts = self._started(model, starts)[0] if model.system.starts else starts
        if kernel.compiles(model):
            return self._compiled(model, starts, None)[0]
        _, states, places = self._by_torch(model, starts)
        return states[:, places].numpy()

    def sensitivities(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not model.system.starts:
            return self._sensitivities(model, starts)
        starts, inner = self._started(model, starts)
        states, slopes = self._sensitivities(model, starts)
        return states, driving.through(slopes, inner[:, None])

    def _started(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A window that begins after the origin has a free start."""
        found, slopes = driving.at_origin(model, self.control, starts)
        later, count = self.times[:, 0] > 0, starts.shape[1]
        found[later] = starts[later]
        slopes[later] = np.eye(count, slopes.shape[-1], slopes.shape[-1] - count)
        return found, slopes

    def _sensitivities(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if kernel.compiles(model):
            return self._compiled(model, starts, len(model.parameters.vector))
        mesh, states, places = self._by_torch(model, starts)
        return states[:, places].numpy(), self._linearised(model, mesh, states)[:, places.numpy()]

    def _compiled(
        self, model: Model, starts: np.ndarray, free: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        from solvers.compiled.runge_kutta import Course, roll_out

        system = model.system
        # The steps of a method of order 4 grow so as the tolerance falls.
        most = int(self.steps * (self.times.shape[1] + 100) * (LOOSEST / self.tolerance) ** 0.25)
        course = Course(self.times, self.pieces, system.scale, self.tolerance, most)
        if system.delays:
            sources = np.array([delay.control for delay in system.delays], np.int64)
            course = course._replace(sources=sources, lags=driving.lags(model))
        if system.jumps:
            doses = [leaf.value for leaf in nodes(system.increments()) if leaf.op == "control"]
            course = course._replace(dosed=np.asarray(self.controls()[..., doses].any(-1)))
        return roll_out(kernel.program(model), course, starts, free)

    def _by_torch(self, model: Model, starts: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        y0, times, spread = map(torch.from_numpy, (starts, self.times, model.system.scale[1]))
        rates, control = Evaluator(model).rates, driving.with_delays(model, self.control)
        return ode.rollout(rates, y0, times, control, spread, self.tolerance, self.steps)

    def _linearised(self, model: Model, mesh: Tensor, states: Tensor) -> np.ndarray:
        """Each step is linearised at its midpoint, which is enough to steer a fit."""
        count, steps = states.shape[-1], mesh.diff().numpy()[..., None, None]
        middle = [
            (states[:, 1:] + states[:, :-1]) / 2,
            driving.with_delays(model, self.control)((mesh[:, 1:] + mesh[:, :-1]) / 2),
        ]
        found = kernel.jacobians(model, torch.cat(middle, -1).flatten(0, 1).numpy())[1]
        found = found.reshape(*steps.shape[:2], count, -1) * steps
        slope, unit, free = found[..., -count:], np.eye(count), found.shape[-1] - count
        average = unit + slope @ (unit / 2 + slope @ (unit / 6 + slope / 24))
        slopes = np.zeros((*states.shape, free + count))
        slopes[:, 0, :, free:], slopes[:, 1:, :, :free] = unit, average @ found[..., :free]
        for index, carry in enumerate((unit + slope @ average).swapaxes(0, 1)):
            slopes[:, index + 1] += carry @ slopes[:, index]
        return slopes
