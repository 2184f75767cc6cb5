"""Forecasts of a fractional system, whose memory holds all of its history."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.errors import require
from datamodules.trajectories import Trajectories
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import control, operands, output, state
from lightning_modules.fields.system import Model
from lightning_modules.fitting.simulation import (
    Simulation,
    first_guess,
    fitted_starts,
    looks_like_noise,
    observed,
    residual_of,
)
from lightning_modules.flows import caputo, driving
from lightning_modules.flows.diffusing import FractionalFieldFlow
from lightning_modules.flows.fractional import FractionalFlow
from solvers.controls import Control, same_grid
from solvers.fractional.mesh import interpolate

# A fractional model's pull towards its history, in units of the memory of one step.
PULL = 300
# A history that is missed by less than this share of the spread needs no pull.
CLOSE = 1e-4


def _shown(model: Model) -> list[int]:
    """The states that are a part of the output in their own place."""
    outputs = enumerate(model.system.outputs)
    return [k for k, expr in outputs if state(k) in operands(expr, "add")]


def origins(model: Model, data: Trajectories) -> np.ndarray:
    """A guess at a fractional system's state at the origin, from the first samples alone."""
    truth = data.states.double().numpy()
    guess = first_guess(model, truth)
    first = np.take_along_axis(truth, np.isfinite(truth).argmax(1)[:, None], 1)[:, 0]
    inputs = driving.with_delays(model, data.control)(data.times[:, :1])[:, 0]
    states = driving.at_origin(model, data.control, guess)[0] if model.system.starts else guess
    outputs = Evaluator(model).outputs(torch.from_numpy(states), pad(inputs, (0, 1))).numpy()
    shown = _shown(model)
    guess[:, shown] += np.nan_to_num(first - outputs)[:, shown]
    return guess


def with_memory(model: Model, history: Trajectories, data: Trajectories, strict: bool) -> Tensor:
    if data.grid:
        return _of_fields(model, data, strict)
    outputs = torch.full(data.states.shape, math.nan, dtype=torch.float64)
    for group in same_grid(torch.cat([data.times, history.lengths[:, None]], 1)):
        for rows in group.split(64):
            length = int(data.lengths[rows[0]])
            known = history.take(rows).until(history.lengths[rows])
            outputs[rows, :length] = _continued(model, known, data.times[rows[0], :length], strict)
    return outputs


def _of_fields(model: Model, data: Trajectories, strict: bool) -> Tensor:
    """From the first snapshot, where the memory begins. Of later ones, only walls are read."""
    starts = data.states[:, 0].double().numpy()
    require(
        np.isfinite(starts).all() and not data.times[:, 0].any(),
        "a field with memory needs a whole snapshot at its origin",
    )
    if data.times.shape[1] == 1:
        return data.states.double()
    flow = FractionalFieldFlow.over(data, data.times, model.system.time_unit, strict)
    return torch.from_numpy(flow.extrapolated(model, starts)[1])


def _fitted_origins(model: Model, history: Trajectories) -> tuple[Simulation, np.ndarray]:
    flow = FractionalFlow.of(history.times, history.control, model.system.time_unit)
    residual = residual_of(model, flow, history)
    starts = origins(model, history)
    for _ in range(2):
        residual = replace(residual, flow=residual.flow.tuned(model, starts, 0.0))
        starts = fitted_starts(residual, model, starts)
    return residual, starts


def _continued(model: Model, history: Trajectories, times: Tensor, strict: bool) -> Tensor:
    """Fit the state at the origin to the history, and go on from there.

    Where the model misses the history by more than noise, it is pulled along the measured path
    until that ends, so that the memory holds what really happened. Above order 1 a pull would ring.
    """
    known = history.times.shape[1]
    count = len(model.system.outputs)
    orders = caputo.orders_of(model)

    def outputs(model: Model, starts: np.ndarray, times: Tensor, drive: Control) -> Tensor:
        return caputo.roll_out(model, torch.from_numpy(starts), times, drive, strict)

    if times[known - 1] == 0 and len(_shown(model)) == count:
        return outputs(model, origins(model, history), times, history.control)
    if times[known - 1] == 0:  # a mesh needs a second time
        unseen = pad(history.states, (0, 0, 0, 1), value=math.nan)
        later = times[1] if len(times) > 1 else times.new_ones(())
        both = torch.stack([times[0], later]).repeat(len(history), 1)
        history = replace(history, times=both, states=unseen)
    residual, best = _fitted_origins(model, history)
    errors = residual.own_errors(model, best)
    off = ~looks_like_noise(errors, residual.seen) & (abs(errors) > CLOSE).any((1, 2))
    if known <= 2 or not off.any() or orders.max() > 1 or len(_shown(model)) < count:
        return outputs(model, best, times, history.control)
    # A misfit would drag the origin along, so the first samples set it.
    if model.system.hides_states and not model.system.starts:
        first = best
    elif times[0] > 0:
        first = _fitted_origins(model, history.until(history.lengths.clamp(max=2)))[1]
    else:
        first = origins(model, history)
    paths = observed(model, residual.flow, residual.flow.solve(model, best))
    target = torch.from_numpy(np.where(residual.seen, residual.truth, paths))
    steps = pad(times[:known].diff() / model.system.time_unit, (1, 0), value=math.inf)
    strength = PULL * off[:, None, None] * steps.numpy()[:, None] ** -orders[:count]
    strength[:, :2] = 0  # the first step holds the origin's singularity, which no line follows
    channels = torch.cat([torch.from_numpy(strength), target], -1)
    release = times[known - 1] * (1 + caputo.JUST)
    found = outputs(
        _pulled(model),
        np.where(off[:, None], first, best),
        torch.cat([times[:known], release[None], times[known:]]),
        _Pull(history.control, times[:known], channels),
    )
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
    first = len(system.controls)
    count = len(system.outputs)
    rates = [*system.rates]
    for k in range(count):
        rates[k] += control(first + k) * (control(first + count + k) - output(k))
    return model.where(controls=(*system.controls, *["pull"] * (2 * count)), rates=tuple(rates))
