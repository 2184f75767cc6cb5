"""What every data module does: hold the observations, and split them."""

from functools import partial
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules import ranks
from datamodules.cleaning import Findings, cleaned
from datamodules.splitting import Splits as Splits
from datamodules.splitting import split_alike
from datamodules.trajectories import Trajectories

# State values in one batch of roll-outs.
BATCH_VALUES = 2**21


class TrajectoryData(LightningDataModule):
    """Subclasses give `make_splits` and `test_sets`. Both are called only when needed."""

    # The unit of `test/valid_time`, for a chaotic system.
    lyapunov_time: float | None = None
    # Of the test sets beside the main one.
    test_labels: tuple[str, ...] = ()
    # The names of the columns of `extra_errors`.
    extra_metrics: tuple[str, ...] = ()
    # In the next epoch of a fit. A step draws its own samples, so its batch is only a number.
    steps = 1

    def __init__(self) -> None:
        super().__init__()
        self._splits: Splits | None = None
        self._as_read: Splits | None = None
        self._saturated: Splits | None = None

    def make_splits(self) -> Splits:
        raise NotImplementedError

    def test_sets(self) -> list[Trajectories]:
        """The main test set, whose label is empty, and any others."""
        raise NotImplementedError

    def test_unit(self) -> float:
        """What the states of the labelled test sets are divided by."""
        return 1.0

    def extra_errors(self, predicted: Tensor, data: Trajectories) -> Tensor:
        """(trajectories, `extra_metrics`): further errors, whose means the test reports."""
        return predicted.new_zeros(len(data), 0)

    @property
    def device(self) -> torch.device:
        """Where data are generated and differentiated. The observations stay on the host."""
        return self.trainer.strategy.root_device if self.trainer else ranks.CPU

    @property
    def splits(self) -> Splits:
        if self._splits is None:
            self._splits = self.make_splits()
        return self._splits

    def clean(self, masks: bool, saturates: bool, cusps: bool) -> Findings:
        """From now on the splits are of the data as `cleaned` gives them."""
        splits = self._as_read = self._as_read or self.splits
        read = splits.whole or splits.train
        whole, findings = cleaned(read, masks, saturates=saturates, cusps=cusps)
        self._splits = splits if whole is read else split_alike(splits, whole)
        self._saturated = (
            split_alike(splits, cleaned(read, masks, cusps=cusps)[0]) if findings.limits else None
        )
        return findings

    @property
    def saturated(self) -> Splits:
        """The splits, with the samples at a sensor's limit left in."""
        return self._saturated or self.splits

    def observed(self, whole: bool = False, saturated: bool = False) -> Trajectories:
        splits = self.saturated if saturated else self.splits
        return splits.whole if whole and splits.whole else splits.train

    def loader(self, sets: list[Trajectories]) -> DataLoader:
        """This process's share of the trajectories, with no padding or repeats across processes.

        A process with no share gets one batch of None, since Lightning wants each to have a batch.
        """
        rank, world = ranks.place()
        batches: Any = []
        for data in sets:
            share = torch.arange(len(data)).tensor_split(world)[rank]
            size = max(1, BATCH_VALUES // data.states[0].numel())
            batches += [partial(data.take, rows) for rows in share.split(size) if len(rows)]
        batches = batches or [lambda: None]
        return DataLoader(batches, batch_size=None)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """A batch travels as a function, so that `--trainer.precision` cannot cast it."""
        return batch() if callable(batch) else batch

    def train_dataloader(self) -> range:
        return range(self.steps)

    def val_dataloader(self) -> range:
        return range(1)

    def test_dataloader(self) -> DataLoader:
        return self.loader(self.test_sets())
