"""Free runs from a history: the start is estimated, and the rest follows from the controls."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from datamodules.ranks import CPU
from datamodules.trajectories import Trajectories
from lightning_modules.fields.system import Model
from lightning_modules.fitting.remembering import origins as origins
from lightning_modules.fitting.remembering import with_memory
from lightning_modules.fitting.simulation import (
    first_guess,
    fitted_starts,
    looks_like_noise,
    observed,
    residual_of,
)
from lightning_modules.fitting.snapshots import field_paths
from lightning_modules.flows import driving
from lightning_modules.flows.ordinary import HASTY, PATIENT, TIGHTEST, OrdinaryFlow
from lightning_modules.thresholds import FEWEST_TO_JUDGE

# The most history that the start of an ODE is fitted to.
HISTORY = 64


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
        return with_memory(model, history, data, strict=tolerance is None)
    rows, last, lengths = torch.arange(len(data)), history.lengths - 1, data.lengths
    ahead = last[:, None] + data.index[:, : int((lengths - last).max())]
    times = data.times.gather(1, ahead.minimum(lengths[:, None] - 1))
    if data.grid:
        paths = field_paths(model, data, times, device, strict=tolerance is None)
    else:
        # A network is less accurate than the tightest tolerance, and dear to evaluate.
        own = tolerance or TIGHTEST * (1000 if model.networks else 1)
        flow = OrdinaryFlow.of(times, data.control, own, HASTY if tolerance else PATIENT)
        states = flow.solve(model, latest_states(model, history, own))
        paths = torch.from_numpy(observed(model, flow, states))
    if not last.any() and paths.shape == data.states.shape:
        return paths
    outputs = paths[rows[:, None], (data.index - last[:, None]).clamp(0, times.shape[1] - 1)]
    return outputs.masked_fill_(data.per_sample(data.index < last[:, None]), math.nan)


def latest_states(model: Model, history: Trajectories, tolerance: float) -> np.ndarray:
    """An ODE's whole state at the last sample of each history."""
    lengths, system = history.lengths, model.system
    starts = first_guess(model, history.states.double().numpy()[:, ::-1])
    unknown = ~history.mask[torch.arange(len(history)), lengths - 1].all(-1).numpy()
    unknown |= system.hides_states or not system.measures_states
    rows = np.flatnonzero(unknown | (lengths.numpy() > FEWEST_TO_JUDGE))
    # The controls before a record are unknown, so a delay spoils its first samples.
    early = history.times < float(driving.lags(model).max(initial=0))
    spoilt = early.sum(1).minimum(lengths // 2) * (not system.starts)
    # Written starts may hold what the latest samples cannot tell, so all of the history is tried.
    longest = int(lengths.max())
    for reach in (*[longest] * bool(system.starts and longest > HISTORY), HISTORY, HISTORY // 4):
        if len(rows) == 0:
            break
        ends = lengths[chosen := torch.from_numpy(rows)]
        recent = history.cut(chosen, (ends - reach).maximum(spoilt[chosen]), ends)
        residual = residual_of(
            model, OrdinaryFlow.of(recent.times, recent.control, tolerance), recent
        )
        states = residual.flow.solve(
            model, fitted_starts(residual, model, first_guess(model, residual.truth))
        )
        errors = residual.weighed(observed(model, residual.flow, states))
        taken = (unknown[rows] & (reach <= HISTORY)) | looks_like_noise(errors, residual.seen)
        taken &= np.isfinite(states[:, -1]).all(-1)
        starts[rows[taken]] = states[taken, -1]
        rows = rows[~taken & (ends.numpy() > HISTORY // 4)]
    return starts
