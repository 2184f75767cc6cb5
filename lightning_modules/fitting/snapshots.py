"""Forecasts of a field, which go on from the last snapshot of each history."""

import torch
from torch import Tensor

from datamodules.trajectories import Trajectories
from lightning_modules.fields.system import Model
from lightning_modules.flows.partial import PartialFlow


def field_paths(
    model: Model, history: Trajectories, times: Tensor, device: torch.device, strict: bool
) -> Tensor:
    """At `times`, which begin at each history's end."""
    flow = PartialFlow(times, history.control, history.periods, device, strict)
    starts = history.states[torch.arange(len(history)), history.lengths - 1]
    return torch.from_numpy(flow.solve(model, starts.double().numpy()))
