"""Forecasts, and their errors in validation and tests."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.base import TrajectoryData
from datamodules.errors import InputError, require
from datamodules.trajectories import Names, Trajectories
from lightning_modules.fields.field import Field
from lightning_modules.metrics import RolloutError, Score

# Under the relative loss, a sample counts as at least this share of its state's spread.
SMALLEST_SIZE = 1e-3
REPORTED = ("mse", "rmse", "mae", "relative_l2", "relative_mse", "mean_relative_error", "diverged")


def decades(error: float) -> float:
    """For TensorBoard, whose axes are linear. Its first group of charts is the one named Fit."""
    return math.log10(max(error, 1e-30))


class Forecaster(LightningModule, ABC):
    """`spec` is the model's structure, as plain values."""

    field: Field
    flow: Any
    example: tuple[Trajectories, Tensor]  # the latest test's first batch, and its forecast

    def __init__(self) -> None:
        super().__init__()
        self.spec: dict[str, Any] = {}
        self.results: dict[str, float] = {}  # of the latest validation or test
        self._errors: dict[str, RolloutError] = defaultdict(lambda: RolloutError().to(self.device))
        self._score: Score | None = None
        self._extra = torch.zeros(1)

    @abstractmethod
    def extrapolate(self, history: Trajectories, data: Trajectories) -> Tensor:
        """The states at all of `data`'s times, from `history` and `data`'s controls alone."""

    def progress(self) -> dict[str, float]:
        """What to log after each epoch, beside the errors."""
        return {}

    def make_validation_set(self) -> Trajectories:
        return self.data.splits.validation

    @property
    def data(self) -> TrajectoryData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def names(self) -> Names:
        return Names(*map(tuple, self.spec["names"]))

    @property
    def spread(self) -> Tensor:
        """The observed states' standard deviation in training."""
        return self.field.spread[: len(self.names.states)]

    @cached_property
    def validation_set(self) -> Trajectories:
        return self.make_validation_set().to(self.device)

    def weights_of(self, states: Tensor) -> Tensor:
        """What multiplies the error in each of these observed states, under the chosen loss."""
        if self.hparams["loss"] == "squared":
            return (1 / self.spread).expand_as(states)
        return 1 / states.double().abs().nan_to_num().maximum(SMALLEST_SIZE * self.spread)

    def interpolated(self, data: Trajectories) -> Trajectories:
        """With sampled controls interpolated as this model expects, on its device."""
        return replace(data, control=data.control.with_degree(self.spec["degree"])).to(self.device)

    @torch.no_grad()
    def forecast(self, data: Trajectories, strict: bool = True) -> Tensor:
        """Free-running states, shaped like `data.states`. Only the history is ever looked at.

        Without `strict` the solver is only as accurate as a comparison of models needs.
        """
        for kind, own, given in zip(Names._fields, self.names, data.names, strict=True):
            require(
                len(own) == len(given),
                f"the model's {kind} are [{', '.join(own)}], "
                f"but the data's are [{', '.join(given)}]; "
                f"map them in order with --data.{kind}",
            )
        data = self.interpolated(data)
        blind = replace(data, states=data.states.new_full((), math.nan).expand_as(data.states))
        self.flow.strict = strict
        try:
            return self.extrapolate(data.history(), blind)
        finally:
            self.flow.strict = True

    def check_history(self, data: Trajectories) -> None:
        """Refuse to predict from a history that does not determine the start."""
        history, needed = data.history(), 1 + self.spec.get("hidden", 0)
        counts = history.mask.flatten(2, -2).all(2).sum(1) if data.grid else history.mask.sum(1)
        for row, state in torch.nonzero(counts < needed)[:1].tolist():
            raise InputError(
                f"trajectory {row + 1} has {int(counts[row, state])} leading value(s) of "
                f"{data.names.states[state]!r}, and this model needs {needed} or more to start from"
            )

    def with_start(self, data: Trajectories) -> Trajectories:
        """With enough history to start from, where the user has asked for none."""
        if data.grid:
            return data
        needed = data.mask.int().argmax(1).amax(-1) + 1
        needed = needed.clamp(min=self.spec.get("history", 1)).minimum(data.lengths // 2)
        return replace(
            data, context=torch.where((data.context == 0) & (needed > 1), needed, data.context)
        )

    def score(self) -> Score:
        """The validation score now, the same in every process."""
        for batch in self.val_dataloader():
            self._evaluate(batch(), "val")
        return Score.of(self._errors["val"].results())

    def epoch_score(self) -> Score:
        """That of the validation that has just run, unless the Trainer's options skipped it."""
        limit = self.trainer.limit_val_batches
        complete = limit == 1.0 and isinstance(limit, float)
        return self._score if self._score is not None and complete else self.score()

    def _evaluate(self, batch: Trajectories | None, name: str) -> Tensor | None:
        if batch is None:
            return None
        batch = self.with_start(batch.to(self.device))
        predicted = self.forecast(batch, strict=name != "val")
        self._errors[batch.label or name].update(
            predicted, batch, self.spread, self.weights_of(batch.states)
        )
        return predicted

    def _report(self, prefix: str) -> dict[str, float]:
        results = self._errors[prefix].results()
        self.results = {f"{prefix}/{name}": results[name] for name in REPORTED}
        if self.data.lyapunov_time and prefix == "test":
            self.results["test/valid_time"] = results["valid_time"] / self.data.lyapunov_time
        return results

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch

    def val_dataloader(self) -> DataLoader:
        return self.data.loader([self.validation_set])

    def validation_step(self, batch: Trajectories | None) -> None:
        self._evaluate(batch, "val")

    def on_validation_epoch_end(self) -> None:
        self._score = Score.of(self._report("val"))
        self.log_dict(self.results | self.progress(), sync_dist=False)
        self.log("Fit/log10 of the validation error", decades(self._score.error))
        self.log("val/score", self._score.error, prog_bar=True)

    def on_test_epoch_start(self) -> None:
        self._extra = torch.zeros(
            len(self.data.extra_metrics) + 1, dtype=torch.float64, device=self.device
        )

    def test_step(self, batch: Trajectories | None, index: int) -> None:
        predicted = self._evaluate(batch, "test")
        if batch is not None and predicted is not None:
            errors = self.data.extra_errors(predicted, batch.to(self.device)).nan_to_num(
                math.inf, math.inf
            )
            self._extra = self._extra + torch.cat([errors.sum(0), errors.new_tensor([len(errors)])])
            if index == 0:
                self.example = self.with_start(batch), predicted

    def on_test_epoch_end(self) -> None:
        self._report("test")
        *sums, count = self.trainer.strategy.reduce(self._extra, reduce_op="sum").tolist()
        self.results |= {
            f"test/{name}": total / count
            for name, total in zip(self.data.extra_metrics, sums, strict=True)
        }
        for label in self.data.test_labels:
            self.results[f"test/{label}_mse"] = (
                self._errors[label].results()["mse"] / self.data.test_unit() ** 2
            )
        self.log_dict(self.results, logger=False)  # with an epoch of 0, which would erase the fit's
        self.record(self.results, 0)

    def record(self, values: dict[str, float], step: int) -> None:
        for logger in self.loggers:
            logger.log_metrics(values, step)

    def predict_step(self, batch: Trajectories | None) -> Tensor | None:
        return None if batch is None else self.forecast(batch).cpu()
