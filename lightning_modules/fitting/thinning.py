"""Thins a long record of a system with memory, which cannot be cut into windows."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.trajectories import Trajectories

# The most samples that a search takes, and those that are kept of more where little goes on.
MOST_NODES, SPARSE = 8000, 2500
# A control that leaves the line between two kept samples by this share of its range is busy there.
STRAIGHT = 2e-3
# The states are busy where they leave that line by this share, and by many times their noise.
RESOLVED, BEYOND_NOISE = 0.02, 6


def thinned(data: Trajectories) -> Trajectories:
    """Ever sparser with time, as a relaxation allows, but with all samples where more goes on."""
    count = data.times.shape[1]
    if count <= MOST_NODES:
        return data
    shares = torch.linspace(0, 1, SPARSE, dtype=torch.float64) ** 2
    sparse = ((count - 1) * shares).round().long()
    sparse = torch.cat([sparse, data.lengths - 1, (data.context - 1).clamp(min=0)]).unique()
    cells = torch.searchsorted(sparse, torch.arange(count)).clamp(min=1)
    busy = torch.zeros(len(sparse), dtype=torch.bool)
    for row in torch.arange(len(data)).split(1):
        one = data.take(row)
        rows = _busy(one.times[0], one.control(one.times)[0], one.states[0], sparse, cells)
        busy[cells[rows]] = True
    busy |= pad(busy[:-1], (1, 0))  # the response goes on after the control has come to rest
    kept = torch.cat([sparse, torch.nonzero(busy[cells])[:, 0]]).unique()
    context = torch.searchsorted(kept, data.context)
    return replace(data, times=data.times[:, kept], states=data.states[:, kept], context=context)


def _busy(times: Tensor, controls: Tensor, states: Tensor, sparse: Tensor, cells: Tensor) -> Tensor:
    """The samples of one trajectory that lines between the `sparse` ones would misrepresent."""
    left = sparse[cells - 1]
    right = sparse[cells]
    share = ((times - times[left]) / (times[right] - times[left])).nan_to_num()[:, None]

    def departures(values: Tensor) -> Tensor:
        return (values - torch.lerp(values[left], values[right], share.to(values))).abs()

    def extent(values: Tensor) -> Tensor:
        filled = torch.where(values.isfinite(), values, values.nanmean(0))
        return filled.amax(0) - filled.amin(0)

    noise = states.diff(2, 0).abs().nanmedian(0).values
    limit = torch.maximum(RESOLVED * extent(states), BEYOND_NOISE * noise)
    moved = (departures(controls) > STRAIGHT * extent(controls)).any(-1)
    return moved | (departures(states) > limit).any(-1)
