"""The targets of matching: smoothed states and their time derivatives, as a table of samples."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from datamodules import ranks
from datamodules.errors import require
from datamodules.events import rare
from datamodules.trajectories import Trajectories, evenly
from solvers.spectral.time import Scheme, smooth

# Samples, or grid points, that are kept: beyond this, more no longer improve a fit.
MOST_POINTS = 2**18
MOST_GRID_POINTS = 2**20
# State values that are transformed at once.
BLOCK_VALUES = 2**20
# Trajectories that are smoothed together choose their cutoff together, and a few choose badly.
FEWEST_IN_BLOCK = 4
# The share of the states' spread from which their roughness counts as noise.
NOISY = 1e-3


class Derivative(NamedTuple):
    """How to estimate. `hidden` derivatives of each state are added as further states."""

    scheme: Scheme = "fourier"
    cutoff: int | None = None
    degree: int = 3  # of the controls' interpolation
    hidden: int = 0


class Targets(NamedTuple):
    """`states`, `rates` and `controls` are (rows, *grid, channels). `trust` is (rows,)."""

    states: Tensor
    rates: Tensor
    controls: Tensor
    trust: Tensor
    samples: int  # N, in the longest trajectory
    band: Tensor  # K / (N / 2), for each observed state
    error: Tensor  # of a sample predicted from its neighbours, for each observed state

    @property
    def cutoff(self) -> int:
        return round(float(self.band.max()) * self.samples / 2)


def smoothed(data: Trajectories, derivative: Derivative) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """States, rates, trust and the pair (band, error), in the trajectories' own layout."""
    shape = data.states.shape
    y = data.states.double().reshape(*shape[:2], -1, shape[-1])
    # With hidden derivatives, a jump in the control is too deep in the state to matter.
    kinks = (
        None if derivative.hidden else data.control.with_degree(derivative.degree).jumps(data.times)
    )
    first = smooth(y, data.times, kinks, cutoff=derivative.cutoff, scheme=derivative.scheme)
    chain = [first.values, first.rates]
    trust = first.trust.nan_to_num() * _bracketed(y)
    for _ in range(derivative.hidden):
        further = smooth(chain[-1], data.times, cutoff=derivative.cutoff, scheme=derivative.scheme)
        chain.append(further.rates)
        trust = trust * further.trust
    states, rates = (torch.cat(part, -1).view(*shape[:-1], -1) for part in (chain[:-1], chain[1:]))
    return states, rates, trust.amin((2, 3)), torch.stack([first.band, first.error])


def _bracketed(y: Tensor) -> Tensor | bool:
    """Where a state has been seen at least twice, and on both sides. Other rates are guesses."""
    seen = y[:, :, :1].isfinite()
    if seen.all():
        return True
    so_far = seen.cumsum(1)
    return (so_far > 0) & (seen | (so_far < so_far[:, -1:])) & (so_far[:, -1:] > 1)


def _controls(data: Trajectories, derivative: Derivative, summary: Tensor) -> Tensor:
    """The controls at the samples.

    On a grid, where no finish follows, they lose the frequencies that noise has cost the rates.
    Otherwise a fit would conclude that their quick changes have no effect.
    """
    control = data.control.with_degree(derivative.degree)
    if not data.names.controls:
        return data.states[..., :0].double()
    values, (band, error) = control(data.times), summary
    noisy = (
        float(error.max()) > NOISY * float(data.states[0].nan_to_num().std())
        and float(band.max()) < 0.5
    )
    if data.grid and noisy and not control.jumps(data.times).any():
        cutoff = round(float(band.max()) * data.times.shape[1] / 2)
        return smooth(values.flatten(2, -2), data.times, cutoff=cutoff).values.view(values.shape)
    return values


def estimate(
    data: Trajectories,
    derivative: Derivative,
    device: torch.device,
    fill: Callable[[Trajectories], Trajectories] | None = None,
    held_out: Tensor | None = None,
) -> Targets:
    """Works through the trajectories in blocks, and keeps a share of each block's samples.

    Samples that are `held_out` give no rows. They are smoothed with the rest, since a series is
    poorest at its ends, and each cut would make two more.
    """
    points = data.states[0, 0, ..., 0].numel()
    allowed = max(len(data), (MOST_GRID_POINTS if data.grid else MOST_POINTS) // points)
    rows = evenly(len(data), max(1, 16 * BLOCK_VALUES // data.states[0].numel()))

    def table(chosen: Tensor) -> tuple[tuple[Tensor, ...], Tensor, int]:
        block = data.take(rows[chosen]).to(device)
        block = fill(block) if fill else block
        states, rates, trust, summary = smoothed(block, derivative)
        if held_out is not None:
            nearest = torch.linspace(0, held_out.shape[1] - 1, trust.shape[1]).round().long()
            trust = trust * ~held_out[rows[chosen]][:, nearest].to(device)
        usable = torch.nonzero(trust > 0)
        order = torch.randperm(len(usable), generator=torch.Generator().manual_seed(int(chosen[0])))
        columns = (states, rates, _controls(block, derivative, summary), trust)
        most = allowed * len(chosen) // len(rows)
        if len(usable) > most and not data.grid:
            common = ~rare(torch.cat([states, columns[2]], -1)[trust > 0]).any(-1).cpu()
            order = order[common[order].int().argsort(stable=True)]
        row, sample = usable[order[:most]].T
        return tuple(part[row, sample] for part in columns), summary, block.times.shape[1]

    blocks = ranks.blocks(len(rows), BLOCK_VALUES // data.states[0].numel(), FEWEST_IN_BLOCK)
    parts, summaries, samples = zip(*ranks.divided(table, blocks, device), strict=True)
    states, rates, controls, trust = (torch.cat(part) for part in zip(*parts, strict=True))
    require(len(states) >= 3, "too few samples lie next to each other to estimate a derivative")
    return Targets(states, rates, controls, trust, max(samples), *torch.stack(summaries).mean(0))
