"""What the three models share: a field, one Adam, the schedule, roll-out evaluation and saving."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from lightning import Callback, LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.base import TrajectoryData
from datamodules.errors import InputError, require
from datamodules.trajectories import Names, Trajectories, evenly
from lightning_modules import bands, simulation
from lightning_modules.callbacks.pictures import Pictures
from lightning_modules.callbacks.schedule import Schedule
from lightning_modules.fields.field import Field
from lightning_modules.fields.networks import BUILT_IN, mlp, user_network
from lightning_modules.metrics import RolloutError, Score
from lightning_modules.options import for_axes
from lightning_modules.stages.base import Stage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
LOG_EVERY = 20  # steps
# Under the relative loss, a sample counts as at least this share of its state's spread.
SMALLEST_SIZE = 1e-3
REPORTED = ("mse", "rmse", "mae", "relative_l2", "relative_mse", "mean_relative_error", "diverged")


class FieldModel(LightningModule, ABC):
    """`spec` is the structure, as plain values. `build` makes the modules from it alone."""

    # (width, depth, activation) of the default field's network, and of the paper's MLP.
    small_network: ClassVar[tuple[int, int, str]]
    paper_network: ClassVar[tuple[int, int, str]]
    field: Field
    flow: Any

    def __init__(self) -> None:
        super().__init__()
        self.spec: dict[str, Any] = {}
        self.facts: dict[str, Any] = {}  # what `conclude` has found out
        self.data_config: dict[str, Any] | None = None
        self.results: dict[str, float] = {}
        self.schedule = Schedule(self)
        self.augmentation: Callback | None = None
        self._errors: dict[str, RolloutError] = defaultdict(lambda: RolloutError().to(self.device))
        self._score: Score | None = None
        self._extra = torch.zeros(1)

    @abstractmethod
    def prepare(self) -> None:
        """Choose the structure from the data, build it, and set its scaling."""

    @abstractmethod
    def build(self, spec: dict[str, Any]) -> None: ...

    @abstractmethod
    def plan(self) -> list[Stage]: ...

    @abstractmethod
    def extrapolate(self, history: Trajectories, data: Trajectories) -> Tensor:
        """The states at all of `data`'s times, from `history` and `data`'s controls alone."""

    @abstractmethod
    def conclude(self) -> None:
        """Fill in `facts` about the model that is delivered."""

    @abstractmethod
    def summary(self) -> list[str]:
        """The equation, and the choices that were made."""

    def deliver(self) -> None:
        """Record what users of the checkpoint need to know about the final model."""
        self.conclude()
        data = self.with_start(self.validation_set)
        self.flow.strict = False
        self.validation_forecast = self.forecast(data)
        self.flow.strict = True
        kept = [error for _, error, was_kept in self.schedule.record if was_kept]
        optimism = (
            kept[-2] / kept[-1]
            if self.schedule.kept("refit") and len(kept) > 1 and kept[-1] > 0
            else 1
        )
        self.facts["errors"] = bands.calibrate(
            data, self.validation_forecast, self.spread, min(4.0, max(1.0, optimism)) ** 0.5
        )
        seen = self.data.observed(whole=True)
        values = seen.take(
            evenly(len(seen), max(1, 2**24 // seen.states[0].numel()))
        ).states.flatten(0, -2)
        self.facts["range"] = [
            values.nan_to_num(math.inf).amin(0).tolist(),
            values.nan_to_num(-math.inf).amax(0).tolist(),
        ]

    def note_best(self, score: Score) -> None:
        """Called when a new model has become the best."""

    def figures(self) -> dict[str, "Figure"]:
        return {}

    def progress(self) -> dict[str, float]:
        """What to log after each epoch, beside the loss."""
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

    def make_field(self, inputs: int, outputs: int) -> Field:
        kind, terms, seen = self.hparams["field"], self.spec["terms"], self.spec.get("seen")
        angles = self.spec.get("angles", [])
        count = inputs if seen is None else len(seen)
        if kind not in BUILT_IN:
            return Field(inputs, outputs, [], user_network(kind, count, outputs), seen, angles)
        if kind == "linear":
            return Field(
                inputs, outputs, [term for term in terms if len(term) <= 1], None, seen, angles
            )
        width, depth, activation = self.small_network if kind == "default" else self.paper_network
        depth = for_axes(self.hparams["depth"], len(self.names.space)) or depth
        network = mlp(count, outputs, self.hparams["width"] or width, depth, activation)
        return Field(inputs, outputs, terms if kind == "default" else [], network, seen, angles)

    def weights_of(self, states: Tensor) -> Tensor:
        """What multiplies the error in each of these observed states, under the chosen loss."""
        if self.hparams["loss"] == "squared":
            return (1 / self.spread).expand_as(states)
        return 1 / states.double().abs().nan_to_num().maximum(SMALLEST_SIZE * self.spread)

    def interpolated(self, data: Trajectories) -> Trajectories:
        """With sampled controls interpolated as this model expects, on its device."""
        return replace(data, control=data.control.with_degree(self.spec["degree"])).to(self.device)

    @torch.no_grad()
    def forecast(self, data: Trajectories) -> Tensor:
        """Free-running states, shaped like `data.states`. Only the history is ever looked at."""
        for kind, own, given in zip(Names._fields, self.names, data.names, strict=True):
            require(
                len(own) == len(given),
                f"the model's {kind} are [{', '.join(own)}], "
                f"but the data's are [{', '.join(given)}]; "
                f"map them in order with --data.{kind}",
            )
        data = self.interpolated(data)
        blind = replace(data, states=data.states.new_full((), math.nan).expand_as(data.states))
        return self.extrapolate(data.history(), blind)

    def simulate(self, y0: Any, t: Any, controls: Any = None, *, history: Any = None) -> Any:
        """The trajectory from `y0` at the times `t`, shaped (len(t), *y0.shape).

        Tensors give a tensor, and anything else a NumPy array, in the units of the training data.

        Args:
            y0: The state at `t[0]`, as ([batch,] *grid, states). None, if there is a `history`.
            t: Increasing times. A fractional system's memory starts at the first.
            controls: Their samples at `t`, as (len(t), [batch,] *grid, controls), or constants,
                or a function of one time.
            history: The states at the first times of `t`, as (n, [batch,] *grid, states), from
                which the start is estimated. It is needed where the model has hidden states.
        """
        return simulation.simulate(self, y0, t, controls, history)

    def score(self) -> Score:
        """The validation score now, the same in every process."""
        for batch in self.val_dataloader():
            self._evaluate(batch, "val")
        results = self._errors["val"].results()
        return Score(results["score"], results["whiteness"])

    def epoch_score(self) -> Score:
        """That of the validation that has just run, unless the Trainer's options skipped it."""
        complete = self.trainer.limit_val_batches == 1.0 and isinstance(
            self.trainer.limit_val_batches, float
        )
        return self._score if self._score is not None and complete else self.score()

    def _evaluate(self, batch: Trajectories | None, name: str) -> Tensor | None:
        if batch is None:
            return None
        batch = self.with_start(batch.to(self.device))
        self.flow.strict = name != "val"  # comparing models needs less of the solver
        predicted = self.forecast(batch)
        self.flow.strict = True
        self._errors[batch.label or name].update(
            predicted, batch, self.spread, self.weights_of(batch.states)
        )
        return predicted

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

    def _report(self, prefix: str) -> dict[str, float]:
        results = self._errors[prefix].results()
        self.results = {f"{prefix}/{name}": results[name] for name in REPORTED}
        if self.data.lyapunov_time and prefix == "test":
            self.results["test/valid_time"] = results["valid_time"] / self.data.lyapunov_time
        return results

    def setup(self, stage: str) -> None:
        if stage == "fit" and not self.spec:
            self.prepare()

    def configure_callbacks(self) -> list[Callback]:
        return [self.schedule, *filter(None, [self.augmentation]), Pictures(self)]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        clipped = bool(self.trainer.gradient_clip_val)  # Lightning cannot clip for a fused one
        decay = self.hparams["weight_decay"]
        return torch.optim.Adam(self.parameters(), weight_decay=decay, fused=not clipped)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch

    def on_fit_start(self) -> None:
        vars(self).pop("validation_set", None)  # it was made before the move to the device
        self._errors.clear()

    def train_dataloader(self) -> range:
        self.schedule.start()
        return range(self.schedule.stage.steps)

    def val_dataloader(self) -> DataLoader:
        return self.data.loader([self.validation_set])

    def on_train_epoch_start(self) -> None:
        seed = self.spec["seed"] + 1_000_003 * self.current_epoch + 1009 * self.global_rank
        self.schedule.stage.start_epoch(self.schedule.epoch, torch.Generator().manual_seed(seed))

    def training_step(self, index: int) -> Tensor:
        stage, self._score = self.schedule.stage, None
        last = index + 1 == self.trainer.num_training_batches
        loss = (
            math.nan if self.schedule.finished else stage.step(stage.steps - 1 if last else index)
        )
        if last or (index + 1) % LOG_EVERY == 0:
            value = float(loss.detach() if isinstance(loss, Tensor) else loss)
            for logger in self.loggers if math.isfinite(value) else []:
                logger.log_metrics({f"loss/{stage.name}": value}, self.global_step)
        if isinstance(loss, Tensor) and self.trainer.world_size == 1:
            return loss
        # Adam takes its step, a null one after a second-order step, and DDP sees every parameter.
        nothing = 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
        return loss + nothing if isinstance(loss, Tensor) else nothing

    def validation_step(self, batch: Trajectories | None) -> None:
        self._evaluate(batch, "val")

    def on_validation_epoch_end(self) -> None:
        results = self._report("val")
        self._score = Score(results["score"], results["whiteness"])
        self.log_dict(self.results | self.progress(), sync_dist=False)
        self.log("val/score", results["score"], prog_bar=True)

    def test_step(self, batch: Trajectories | None) -> Tensor | None:
        predicted = self._evaluate(batch, "test")
        if batch is not None and predicted is not None:
            errors = self.data.extra_errors(predicted, batch.to(self.device)).nan_to_num(
                math.inf, math.inf
            )
            self._extra = self._extra + torch.cat([errors.sum(0), errors.new_tensor([len(errors)])])
        return predicted

    def on_test_epoch_start(self) -> None:
        self._extra = torch.zeros(
            len(self.data.extra_metrics) + 1, dtype=torch.float64, device=self.device
        )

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
        self.log_dict(self.results)

    def predict_step(self, batch: Trajectories | None) -> Tensor | None:
        return None if batch is None else self.forecast(batch).cpu()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # LightningCLI would let Lightning's own entries overrule the command line.
        for key in ("hyper_parameters", "hparams_name", "datamodule_hyper_parameters"):
            checkpoint.pop(key, None)
        options = {name: value for name, value in self.hparams.items() if not name.startswith("_")}
        checkpoint["fieldfit"] = {
            "format": FORMAT,
            "model": type(self).__name__,
            "options": options,
            "spec": self.spec,
            "facts": self.facts,
            "data": self.data_config,
        }
