"""Splits trajectories into training, validation and test parts."""

import torch

from datamodules.base import Splits
from datamodules.errors import require
from datamodules.trajectories import Trajectories, evenly

DEFAULT_SHARES = (0.8, 0.2, 0.0)
# Fewer trajectories than this are split by time.
SEVERAL = 3
# A held-out stretch with fewer samples cannot judge a model alone, so the whole record does.
FEWEST_HELD_OUT = 20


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
    middle, end = ((lengths * share + 1e-6).long() for share in (1 - held_out - tested, 1 - tested))
    require(int(middle.min()) >= 2, "--data.split leaves too few rows to train on")
    whole = data.until(end) if tested else data
    test = data.until(lengths, context=end) if tested else None
    if not held_out:
        return Splits(whole, whole), test
    enough = int((end - middle).sum()) >= FEWEST_HELD_OUT
    return Splits(data.until(middle), data.until(end, middle) if enough else whole, whole), test


def _set_aside(data: Trajectories, share: float) -> tuple[Trajectories, Trajectories | None]:
    """Takes from all over the file, since files are often sorted by some setting."""
    count = min(len(data) - 1, max(1, round(share * len(data))))
    if share == 0 or count == 0:
        return data, None
    aside = torch.zeros(len(data), dtype=torch.bool)
    aside[evenly(len(data), count)] = True
    return data.take(torch.nonzero(~aside)[:, 0]), data.take(torch.nonzero(aside)[:, 0])
