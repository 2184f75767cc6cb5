"""Free runs from a history: the start is estimated, and the rest follows from the controls."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.ranks import CPU
from datamodules.trajectories import Trajectories
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import control, output
from lightning_modules.fields.system import Model
from lightning_modules.fitting.noise import Noise
from lightning_modules.fitting.simulation import Simulation, first_guess, fitted_starts, observed
from lightning_modules.flows import caputo
from lightning_modules.flows.base import Flow
from lightning_modules.flows.fractional import FractionalFlow
from lightning_modules.flows.ordinary import HASTY, PATIENT, TIGHTEST, OrdinaryFlow
from lightning_modules.flows.partial import PartialFlow
from lightning_modules.thresholds import FEWEST_TO_JUDGE, NOISY_HISTORY
from solvers.controls import Control, same_grid
from solvers.fractional.mesh import interpolate

# The most history that the start of an ODE is fitted to.
HISTORY = 64
# A fractional model's pull towards its history, in units of the memory of one step.
PULL = 300


def interpolated(model: Model, data: Trajectories) -> Trajectories:
    """With sampled controls interpolated as the model expects."""
    return replace(data, control=data.control.with_degree(model.system.degree))


def forecast(
    model: Model, data: Trajectories, tolerance: float | None = None, device: torch.device = CPU
) -> Tensor:
    """The outputs after each history, shaped like `data.states`. Only the history is looked at.

    A `tolerance` says that this is one of a fit's own roll-outs, which spare the solver.
    """
    data = interpolated(model, data)
    history = data.history()
    if model.system.orders:
        return _with_memory(model, history, data, strict=tolerance is None)
    rows, last, lengths = torch.arange(len(data)), history.lengths - 1, data.lengths
    ahead = last[:, None] + data.index[:, : int((lengths - last).max())]
    times = data.times.gather(1, ahead.minimum(lengths[:, None] - 1))
    flow: Flow
    if data.grid:
        flow = PartialFlow(times, data.control, data.periods, device, strict=tolerance is None)
        starts = history.states[rows, last].double().numpy()
    else:
        # A network is less accurate than the tightest tolerance, and dear to evaluate.
        own = tolerance or TIGHTEST * (1000 if model.networks else 1)
        flow = OrdinaryFlow.of(times, data.control, own, HASTY if tolerance else PATIENT)
        starts = latest_states(model, history, own)
    paths = torch.from_numpy(observed(model, flow, flow.solve(model, starts)))
    if not last.any() and paths.shape == data.states.shape:
        return paths
    outputs = paths[rows[:, None], (data.index - last[:, None]).clamp(0, times.shape[1] - 1)]
    return outputs.masked_fill_(data.per_sample(data.index < last[:, None]), math.nan)


def residual_of(model: Model, flow: Flow, data: Trajectories) -> Simulation:
    truth = data.states.double().numpy()
    return Simulation(
        flow, truth, np.broadcast_to(1 / np.array(model.system.output_spread), truth.shape)
    )


def _looks_like_noise(errors: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For each trajectory. A fit averages noise out, but against a misfit the samples know better."""
    enough = seen.any(-1).sum(1) > FEWEST_TO_JUDGE
    return enough & (Noise.of(errors, seen, keep=0).whiteness >= NOISY_HISTORY)


def latest_states(model: Model, history: Trajectories, tolerance: float) -> np.ndarray:
    """An ODE's whole state at the last sample of each history."""
    lengths, system = history.lengths, model.system
    starts = first_guess(model, history.states.double().numpy()[:, ::-1])
    unknown = ~history.mask[torch.arange(len(history)), lengths - 1].all(-1).numpy()
    unknown |= system.hides_states or not system.measures_states
    rows = np.flatnonzero(unknown | (lengths.numpy() > FEWEST_TO_JUDGE))
    for reach in (HISTORY, HISTORY // 4):
        if len(rows) == 0:
            break
        ends = lengths[chosen := torch.from_numpy(rows)]
        recent = history.cut(chosen, (ends - reach).clamp(min=0), ends)
        residual = residual_of(
            model, OrdinaryFlow.of(recent.times, recent.control, tolerance), recent
        )
        states = residual.flow.solve(
            model, fitted_starts(residual, model, first_guess(model, residual.truth))
        )
        errors = residual.weighed(observed(model, residual.flow, states))
        taken = unknown[rows] | _looks_like_noise(errors, residual.seen)
        taken &= np.isfinite(states[:, -1]).all(-1)
        starts[rows[taken]] = states[taken, -1]
        rows = rows[~taken & (ends.numpy() > HISTORY // 4)]
    return starts


def origins(model: Model, data: Trajectories) -> np.ndarray:
    """A guess at a fractional system's state at the origin, from the first samples alone."""
    guess = first_guess(model, data.states.double().numpy())
    shown = Evaluator(model).outputs(torch.from_numpy(guess), data.control(data.times[:, :1])[:, 0])
    guess[:, : shown.shape[1]] += guess[:, : shown.shape[1]] - shown.numpy()
    return guess


def _with_memory(model: Model, history: Trajectories, data: Trajectories, strict: bool) -> Tensor:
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
    off = ~_looks_like_noise(errors, residual.seen) & (abs(errors) > 1e-4).any((1, 2)) & (known > 2)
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
