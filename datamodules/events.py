"""Rare events, which an even share of a large set would pass over."""

import torch
from torch import Tensor

from datamodules.trajectories import Trajectories, evenly

# Deviations from the mean beyond which a value is rare. At most 1 in 36 can be.
RARE = 6


def rare(table: Tensor) -> Tensor:
    """Which values of (..., channels) are rare."""
    rows = table.flatten(0, -2)
    squares = (table - rows.nanmean(0)).square()
    return squares > RARE**2 * squares.flatten(0, -2).nanmean(0)


def events(data: Trajectories) -> Tensor:
    """(trajectories, samples, states and controls): which observed values are rare."""
    controls = data.control.with_degree(0)(data.times)
    return rare(torch.cat([data.states.double(), controls], -1)) & data.mask.any(-1, keepdim=True)


def eventful(marked: Tensor, most: int) -> Tensor:
    """Up to `most` of some rows: an even share, and up to half for those that are `marked`."""
    if len(marked) <= most:
        return torch.arange(len(marked))
    some = torch.nonzero(marked)[:, 0]
    some = some[evenly(len(some), most // 2)]
    return torch.cat([some, evenly(len(marked), most - len(some))]).unique()
