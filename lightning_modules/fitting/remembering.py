"""Forecasts of a fractional system, whose memory holds all of its history."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.trajectories import Trajectories
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import control, output
from lightning_modules.fields.system import Model
from lightning_modules.fitting.simulation import (
    Simulation,
    first_guess,
    fitted_starts,
    looks_like_noise,
    observed,
    residual_of,
)
from lightning_modules.flows import caputo
from lightning_modules.flows.fractional import FractionalFlow
from solvers.controls import Control, same_grid
from solvers.fractional.mesh import interpolate

# A fractional model's pull towards its history, in units of the memory of one step.
PULL = 300


def origins(model: Model, data: Trajectories) -> np.ndarray:
    """A guess at a fractional system's state at the origin, from the first samples alone."""
    guess = first_guess(model, data.states.double().numpy())
    shown = Evaluator(model).outputs(torch.from_numpy(guess), data.control(data.times[:, :1])[:, 0])
    guess[:, : shown.shape[1]] += guess[:, : shown.shape[1]] - shown.numpy()
    return guess


def with_memory(model: Model, history: Trajectories, data: Trajectories, strict: bool) -> Tensor:
    outputs = torch.full(data.states.shape, math.nan, dtype=torch.float64)
    for group in same_grid(torch.cat([data.times, history.lengths[:, None]], 1)):
        for rows in group.split(64):
            length, known = int(data.lengths[rows[0]]), history.lengths[rows]
            times = data.times[rows[0], :length]
            outputs[rows, :length] = _continued(
                model, history.take(rows).until(known), times, strict
            )
    return outputs


def _continued(model: Model, history: Trajectories, times: Tensor, strict: bool) -> Tensor:
    """Fit the state at the origin to the history, and go on from there.

    Where the model misses the history by more than noise, it is pulled along the measured path
    until that ends, so that the memory holds what really happened.
    """
    known, unit, starts = history.times.shape[1], model.system.time_unit, origins(model, history)

    def outputs(model: Model, times: Tensor, drive: Control) -> Tensor:
        states = caputo.roll_out(model, torch.from_numpy(starts), times, drive, strict)
        return Evaluator(model).outputs(states, drive(times.expand(len(states), -1)))

    def fitted(part: Trajectories) -> tuple[Simulation, np.ndarray]:
        residual, found = (
            residual_of(model, FractionalFlow.of(part.times, part.control, unit), part),
            starts,
        )
        for _ in range(2):
            residual = replace(residual, flow=residual.flow.tuned(model, found, 0.0))
            found = fitted_starts(residual, model, found)
        return residual, found

    if times[known - 1] == 0:
        return outputs(model, times, history.control)
    residual, best = fitted(history)
    errors = residual.own_errors(model, best)
    off = ~looks_like_noise(errors, residual.seen) & (abs(errors) > 1e-4).any((1, 2)) & (known > 2)
    if (
        off.any() and times[0] > 0
    ):  # a misfit would drag the origin along, so the first samples set it
        starts = fitted(history.until(history.lengths.clamp(max=2)))[1]
    starts = np.where(off[:, None], starts, best)
    if not off.any():
        return outputs(model, times, history.control)
    paths = observed(model, residual.flow, residual.flow.solve(model, best))
    target = torch.from_numpy(np.where(residual.seen, residual.truth, paths))
    steps = pad(times[:known].diff() / unit, (1, 0), value=math.inf)
    strength = (
        PULL * torch.from_numpy(off)[:, None, None] * steps[:, None] ** -Evaluator(model).orders()
    )
    strength[:, :2] = 0  # the first step holds the origin's singularity, which no line follows
    pull = _Pull(
        history.control, times[:known], torch.cat([strength.expand_as(target), target], -1)
    )
    release = times[known - 1] + caputo.JUST * (times[known - 1] - times[known - 2])
    found = outputs(_pulled(model), torch.cat([times[:known], release[None], times[known:]]), pull)
    return torch.cat([found[:, :known], found[:, known + 1 :]], 1)


@dataclass(frozen=True)
class _Pull(Control):
    """Further channels behind those of `own`: lines through the `values`, and zero after them."""

    own: Control
    times: Tensor
    values: Tensor

    def __call__(self, t: Tensor) -> Tensor:
        lines = interpolate(self.times, self.values.transpose(0, 1), t[0].clamp(min=self.times[0]))
        return torch.cat(
            [self.own(t), lines.transpose(0, 1) * (t <= self.times[-1])[..., None]], -1
        )

    def take(self, rows: Tensor) -> Control:
        return _Pull(self.own.take(rows), self.times, self.values[rows])

    def jumps(self, t: Tensor) -> Tensor:
        return self.own.jumps(t)


def _pulled(model: Model) -> Model:
    """With a strength and a target for each output as further controls."""
    system = model.system
    first, count, rates = len(system.controls), len(system.outputs), [*system.rates]
    for k in range(count):
        rates[k] += control(first + k) * (control(first + count + k) - output(k))
    return model.where(controls=(*system.controls, *["pull"] * (2 * count)), rates=tuple(rates))
