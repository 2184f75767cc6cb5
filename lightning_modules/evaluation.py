"""A fitted model's forecasts, and their errors in validation and tests."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from datamodules import ranks
from datamodules.base import TrajectoryData
from datamodules.cleaning import cleaned
from datamodules.errors import InputError, require
from datamodules.file import FileData
from datamodules.splitting import without
from datamodules.trajectories import Names, Trajectories
from lightning_modules.fields.system import Model
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.gaps import within_history
from lightning_modules.fitting.metrics import Errors, metrics
from lightning_modules.fitting.study import Structure, Study, with_start
from lightning_modules.reporting import ranges


def decades(error: float) -> float:
    """For TensorBoard, whose axes are linear. Its first group of charts is the one named Fit."""
    return math.log10(max(error, 1e-30))


class Tested(NamedTuple):
    """What is kept of a batch."""

    label: str
    errors: Errors
    extra: Tensor
    departures: np.ndarray
    notes: list[str]


class Forecaster(LightningModule, ABC):
    example: tuple[Trajectories, Tensor]  # the latest test's first batch, and its forecast

    def __init__(self) -> None:
        super().__init__()
        self.structure = Structure()
        self.facts: dict[str, Any] = {}  # what has been found out about the delivered model
        self.results: dict[str, float] = {}  # of the latest validation or test
        self.notes: list[str] = []  # on the latest test
        self._tested: list[Tested] = []

    @property
    @abstractmethod
    def fitted(self) -> Model:
        """The equations and their parameters. During a fit, the latest."""

    @abstractmethod
    def study(self) -> Study:
        """Of the Trainer's data."""

    def progress(self) -> dict[str, float]:
        """What to log after each epoch, beside the errors."""
        return {}

    @property
    def data(self) -> TrajectoryData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def names(self) -> Names:
        system = self.fitted.system
        return Names(system.measured, system.controls, system.domain.axes if system.domain else ())

    @property
    def masks(self) -> bool:
        """Whether the outliers in the Trainer's data are set aside."""
        return isinstance(self.data, FileData) and self.hparams["loss"] != "plain"

    def known(self, data: Trajectories) -> tuple[Trajectories, tuple[str, ...]]:
        """The history alone, cleaned as a fit's data are, and the notes on that."""
        if not data.grid:
            data = without(data, data.index >= data.context.clamp(min=1)[:, None])
        data, findings = cleaned(data, self.masks, self.structure.wraps)
        return data, findings.notes

    def check_names(self, data: Trajectories) -> None:
        for kind, own, given in zip(Names._fields, self.names, data.names, strict=True):
            require(
                len(own) == len(given),
                f"the model's {kind} are [{', '.join(own)}], "
                f"but the data's are [{', '.join(given)}]; "
                f"map them in order with --data.{kind}",
            )

    def check_history(self, data: Trajectories) -> None:
        """Refuse to predict from a history that does not determine the start."""
        history = data.history()
        needed = 1 + self.structure.hidden
        counts = history.mask.flatten(2, -2).all(2).sum(1) if data.grid else history.mask.sum(1)
        for row, state in torch.nonzero(counts < needed)[:1].tolist():
            raise InputError(
                f"trajectory {row + 1} has {int(counts[row, state])} leading value(s) of "
                f"{data.names.states[state]!r}, and this model needs {needed} or more to start from"
            )

    def forecast(self, data: Trajectories, fill: bool = False) -> Tensor:
        """Free-running states, shaped like `data.states`. Only the history is ever looked at.

        With `fill`, the empty cells inside the history get estimates too.
        """
        self.check_names(data)
        if self.structure.wraps:
            data = cleaned(data, masks=False, wraps=self.structure.wraps)[0]
        predicted = forecast(self.fitted, data, device=self.device)
        if fill and int(data.context.max()) > 1 and not data.history().mask.all():
            inside = within_history(self.fitted, data, self.device)
            predicted = torch.where(inside.isnan(), predicted, inside)
        return predicted

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        return batch

    def validation_step(self, _: int) -> None:
        """The processes divide the windows inside this one step, as they do inside a stage."""
        study = self.study()
        model = self.fitted
        self.check_names(study.validation)
        score, predicted = study.validated(model)
        found = metrics([Errors.of(predicted.numpy(), study.validation, model)])
        self.results = {f"val/{name}": value for name, value in found.items()}
        self._score = score

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.results | self.progress(), sync_dist=False)
        self.log("Fit/log10 of the validation error", decades(self._score.error))
        self.log("val/score", self._score.error, prog_bar=True)

    def test_step(self, batch: Trajectories | None, index: int) -> None:
        if batch is None:
            return
        self.check_names(batch)
        batch, findings = cleaned(batch, self.masks, self.structure.wraps)
        batch = with_start(batch, self.structure.history)
        predicted = self.forecast(batch)
        errors = Errors.of(predicted.numpy(), batch, self.fitted)
        extra = self.data.extra_errors(predicted, batch)
        departures = ranges.departures(self.facts, batch, predicted)
        notes = [*findings.notes]
        for state, limit in self.structure.limits:
            if count := int((batch.states[..., state] == limit).sum()):
                name = batch.names.states[state]
                notes.append(f"{count} cells of {name!r} sit at {limit:g}, and are scored as such.")
        self._tested.append(Tested(batch.label, errors, extra, departures, notes))
        if index == 0:
            self.example = batch, predicted

    def on_test_epoch_end(self) -> None:
        tested = [each for share in ranks.gathered(self._tested) for each in share]
        self._tested = []
        data = self.data
        errors = defaultdict(list)
        for each in tested:
            errors[each.label].append(each.errors)
        departures = np.concatenate([each.departures for each in tested if not each.label])
        self.notes = [note for each in tested for note in each.notes]
        self.notes += ranges.beyond_range(self.facts, self.names, departures)
        found = metrics(errors[""])
        if data.lyapunov_time:
            times = np.concatenate([batch.valid_times for batch in errors[""]])
            found["valid_time"] = float(np.median(times)) / data.lyapunov_time
        extra = torch.cat([each.extra for each in tested]).nan_to_num(math.inf, math.inf)
        found |= dict(zip(data.extra_metrics, extra.mean(0).tolist(), strict=True))
        for label in filter(errors.get, data.test_labels):
            found[f"{label}_mse"] = metrics(errors[label])["mse"] / data.test_unit() ** 2
        self.results = {f"test/{name}": value for name, value in found.items()}
        self.log_dict(self.results, logger=False)  # with an epoch of 0, which would erase the fit's
        self.record(self.results, 0)

    def record(self, values: dict[str, float], step: int) -> None:
        for logger in self.loggers:
            logger.log_metrics(values, step)

    def predict_step(self, batch: Trajectories | None) -> Tensor | None:
        return None if batch is None else self.forecast(self.known(batch)[0], fill=True)
