"""Splits trajectories into training, validation and test parts."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules import spill
from datamodules.errors import require
from datamodules.trajectories import Trajectories, evenly

DEFAULT_SHARES = (0.8, 0.2, 0.0)
# Fewer trajectories than this are split by time.
SEVERAL = 3
# Fewer held-out samples than this cannot judge a model alone, so the whole record does.
FEWEST_HELD_OUT = 20
# The stretches that are held out of a record. Its end alone may be settled, or unlike the rest.
BLOCKS = 4
# A field's roll-outs stay inside a stretch, and fewer snapshots would not tell models apart.
FEWEST_SNAPSHOTS = 10


class Splits(NamedTuple):
    """Attributes:
    whole: Training and validation together, where the final model should see both.
    held_out: (trajectories, samples): which samples of `whole` are not in `train`, where
        records have been split in time.
    """

    train: Trajectories
    validation: Trajectories
    whole: Trajectories | None = None
    held_out: Tensor | None = None


def check_shares(shares: list[float]) -> None:
    require(
        len(shares) == 3 and min(shares) >= 0 and abs(sum(shares) - 1) < 1e-6,
        f"--data.split needs three shares that add up to 1, as in [0.7,0.15,0.15], not {shares}",
    )


def split(data: Trajectories, shares: tuple[float, ...]) -> tuple[Splits, Trajectories | None]:
    """The parts for a fit, and the test part if it has a share."""
    _, held_out, tested = shares
    if len(data) >= SEVERAL:
        rest, test = _set_aside(data, tested)
        train, validation = _set_aside(rest, held_out / (1 - tested))
        return Splits(train, validation or train, rest if validation else None), test
    lengths = data.lengths
    end = (lengths * (1 - tested) + 1e-6).long()
    trained = (lengths * (1 - held_out - tested) + 1e-6).long()
    require(int(trained.min()) >= 2, "--data.split leaves too few rows to train on")
    whole = data.until(end) if tested else data
    test = data.until(lengths, context=end) if tested else None
    return (_in_time(whole, end - trained) if held_out else Splits(whole, whole)), test


def split_alike(splits: Splits, whole: Trajectories) -> Splits:
    """The same parts, of other states at the same times."""
    if splits.held_out is not None:
        return _in_time(whole, splits.held_out.sum(1))
    if splits.whole is None:
        return Splits(whole, whole)
    train, validation = _set_aside(whole, len(splits.validation) / len(whole))
    return Splits(train, validation or train, whole)


def _in_time(whole: Trajectories, counts: Tensor) -> Splits:
    """Holds out `counts[k]` samples of record k, as the ends of a few equal blocks.

    They are NaN in training, so that a simulation runs on through them. The validation data are
    the first training stretch as history, and then the held-out samples alone. A field cannot
    hold NaN, so each of its stretches becomes a trajectory.
    """
    enough = int(counts.sum()) >= FEWEST_HELD_OUT
    blocks = min(_blocks(whole, int(counts.min())), int((whole.lengths - counts).min()) // 2)
    place = torch.arange(blocks + 1)
    ends = (whole.lengths[:, None] * place // blocks)[:, 1:]
    starts = ends - (counts[:, None] * place // blocks).diff()
    index = whole.index[..., None]

    def marked(shift: Tensor) -> Tensor:
        return ((index >= starts[:, None] - shift) & (index < ends[:, None] - shift)).any(-1)

    middle = (starts - pad(ends, (1, -1)))[:, None] // 2
    held_out = _sparing(whole, marked(0 * middle), marked(middle))
    first = held_out.int().argmax(1)
    if not whole.grid:
        train = without(whole, held_out)
        unscored = ~held_out & (whole.index >= first[:, None])
        validation = replace(without(whole, unscored), context=first)
    elif blocks == 1:  # nothing is copied
        train = whole.until(first)
        validation = replace(whole, context=first)
    else:
        train = whole.cut(*stretches(~held_out & (whole.index < whole.lengths[:, None])))
        rows, starts, ends = stretches(held_out)
        validation = whole.cut(rows, starts - 1, ends, context=1)
    return Splits(train, validation if enough else whole, whole, held_out)


def _sparing(data: Trajectories, usual: Tensor, other: Tensor) -> Tensor:
    """The `usual` samples to hold out, unless they take a control's only move from training."""
    if data.grid or not data.names.controls:
        return usual
    controls = data.control.with_degree(0)(data.times)

    def swings(left_out: Tensor) -> Tensor:
        kept = controls[~left_out.expand(data.times.shape)]
        return kept.amax(0) - kept.amin(0)

    return other if (2 * swings(usual) < swings(other)).any() else usual


def _blocks(whole: Trajectories, held_out: int) -> int:
    if not whole.grid:
        return max(1, min(held_out, BLOCKS))
    if spill.is_large(tuple(whole.states.shape), f"f{whole.states.element_size()}"):
        return 1
    return max(1, min(held_out // FEWEST_SNAPSHOTS, BLOCKS))


def without(data: Trajectories, samples: Tensor) -> Trajectories:
    """With no states at these (trajectories, samples)."""
    return replace(data, states=data.states.masked_fill(data.per_sample(samples), torch.nan))


def stretches(marked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The trajectory, the first sample and the end of each run of marked samples."""
    changes = pad(marked.to(torch.int8), (1, 1)).diff()
    rows, starts = torch.nonzero(changes > 0).T
    return rows, starts, torch.nonzero(changes < 0)[:, 1]


def aside(data: Trajectories, count: int) -> Tensor:
    """Which trajectories to hold out. They are from all over a file, which is often sorted."""
    marked = torch.zeros(len(data), 1, dtype=torch.bool)
    marked[evenly(len(data), count)] = True
    return _sparing(data, marked, marked.roll(-1))[:, 0]


def _set_aside(data: Trajectories, share: float) -> tuple[Trajectories, Trajectories | None]:
    count = min(len(data) - 1, max(1, round(share * len(data))))
    if share == 0 or count == 0:
        return data, None
    marked = aside(data, count)
    return data.take(torch.nonzero(~marked)[:, 0]), data.take(torch.nonzero(marked)[:, 0])
