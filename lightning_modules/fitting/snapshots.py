"""Forecasts of a field, which go on from the last snapshot of each history."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import Trajectories
from lightning_modules.fields.domain import Domain
from lightning_modules.fields.system import Model
from lightning_modules.flows.partial import PartialFlow
from solvers.spectral.seam import SEAM, is_even, lines_of, seam_of


def field_paths(
    model: Model, data: Trajectories, times: Tensor, device: torch.device, strict: bool
) -> Tensor:
    """At `times`, which begin at each history's end. After that, only measured walls are read."""
    domain = model.system.domain
    assert domain is not None
    rows = torch.arange(len(data))
    last = torch.searchsorted(data.times.contiguous(), times[:, :1].contiguous())[:, 0]
    starts = data.states[rows, last].double().numpy()
    if strict:
        _check_periodic(domain, data, starts)
    record = data.cut(rows, last, data.lengths) if domain.measured else data
    flow = replace(PartialFlow.of(record, device, strict), times=times)
    return torch.from_numpy(flow.solve(model, starts))


def _check_periodic(domain: Domain, data: Trajectories, starts: np.ndarray) -> None:
    own = domain.on(data.grid, data.periods, data.coordinates)
    for index, name in enumerate(domain.axes):
        axis = own.axis(index)
        if not (axis.periodic and data.coordinates):
            continue
        require(
            is_even(np.array(axis.points)),
            f"this model is periodic along {name!r}, which needs 8 or more evenly spaced points",
        )
        if seam_of(lines_of(starts, index)[:, : len(axis.points) - axis.repeats_end]) > SEAM:
            note = "Note: this model is periodic along %r, but a start is not smooth at the ends."
            logging.getLogger(__name__).warning(note, name)
