"""What the three models share in a fit: a field, one Adam, the schedule and the checkpoint."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from lightning import Callback
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from datamodules import ranks
from datamodules.atomic import replacing
from datamodules.errors import require
from datamodules.trajectories import evenly
from lightning_modules import bands, simulation
from lightning_modules.callbacks.pictures import Pictures
from lightning_modules.callbacks.schedule import Schedule
from lightning_modules.evaluation import Forecaster, decades
from lightning_modules.fields.field import Field
from lightning_modules.fields.networks import BUILT_IN, mlp, user_network
from lightning_modules.metrics import Score
from lightning_modules.options import for_axes
from lightning_modules.stages.base import REFIT, Stage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
LOSSES_LOGGED = 50  # in an epoch of Adam
# State values that are searched for the range of the training data.
RANGE_VALUES = 2**24


class FieldModel(Forecaster):
    """`build` makes the modules from `spec` alone."""

    # (width, depth, activation) of the default field's network, and of the paper's MLP.
    small_network: ClassVar[tuple[int, int, str]]
    paper_network: ClassVar[tuple[int, int, str]]

    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[str, Any] = {}  # what `conclude` has found out
        self.data_config: dict[str, Any] | None = None
        self.schedule = Schedule(self)
        self.augmentation: Callback | None = None
        self._begun = -1  # the epoch that the stage is in
        self._unlogged: list[tuple[int, Tensor | float]] = []

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning sets one name 40 times a step, and `nn.Module`'s checks would add 5 %."""
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    @abstractmethod
    def prepare(self) -> None:
        """Choose the structure from the data, build it, and set its scaling."""

    @abstractmethod
    def build(self, spec: dict[str, Any]) -> None: ...

    @abstractmethod
    def plan(self) -> list[Stage]: ...

    @abstractmethod
    def conclude(self) -> None:
        """Fill in `facts` about the model that is delivered."""

    @property
    @abstractmethod
    def input_names(self) -> list[str]:
        """Of the field's inputs, in order."""

    @property
    @abstractmethod
    def equation(self) -> str:
        """A line for each state, in the user's units."""

    @abstractmethod
    def summary(self) -> list[str]:
        """The equation, and the choices that were made."""

    def deliver(self) -> None:
        """Record what users of the checkpoint need to know about the final model."""
        self.conclude()
        data = self.with_start(self.validation_set)
        parts = ranks.divided(
            lambda rows: self.forecast(data.take(rows), strict=False),
            ranks.blocks(len(data)),
            self.device,
        )
        self.validation_forecast = torch.cat([*parts])
        kept = [error for _, error, was_kept in self.schedule.record if was_kept]
        refitted = self.schedule.winner == REFIT and len(kept) > 1 and kept[-1] > 0
        optimism = kept[-2] / kept[-1] if refitted else 1
        self.facts["errors"] = bands.calibrate(
            data, self.validation_forecast, self.spread, min(4.0, max(1.0, optimism)) ** 0.5
        )
        seen = self.data.observed(whole=True)
        rows = evenly(len(seen), max(1, RANGE_VALUES // seen.states[0].numel()))
        values = seen.take(rows).states.flatten(0, -2)
        self.facts["range"] = [
            values.nan_to_num(math.inf).amin(0).tolist(),
            values.nan_to_num(-math.inf).amax(0).tolist(),
        ]

    def note_best(self, score: Score) -> None:
        """Called when a new model has become the best."""

    def figures(self) -> dict[str, "Figure"]:
        return {}

    def make_field(self, inputs: int, outputs: int) -> Field:
        kind, terms, seen = self.hparams["field"], self.spec["terms"], self.spec.get("seen")
        angles = self.spec.get("angles", [])
        count = inputs if seen is None else len(seen)
        network = None
        if kind not in BUILT_IN:
            terms, network = [], user_network(kind, count, outputs)
        elif kind == "linear":
            terms = [term for term in terms if len(term) <= 1]
        else:
            width, depth, activation = self.paper_network if kind == "mlp" else self.small_network
            width = min(width, max(width // 2, 2 * count)) if self.spec.get("noisy") else width
            depth = for_axes(self.hparams["depth"], len(self.names.space)) or depth
            network = mlp(count, outputs, self.hparams["width"] or width, depth, activation)
            terms = [] if kind == "mlp" else terms
        return Field(inputs, outputs, terms, network, seen, angles).to(self.device)

    def simulate(self, y0: Any, t: Any, controls: Any = None, *, history: Any = None) -> Any:
        """The trajectory from `y0` at the times `t`, shaped (len(t), *y0.shape).

        Tensors give a tensor, and anything else a NumPy array, in the units of the training data.

        Args:
            y0: The state at `t[0]`, as ([batch,] *grid, states). None, if there is a `history`.
            t: Increasing times. A fractional system's memory starts at the first.
            controls: Their samples at `t`, as (len(t), [batch,] *grid, controls), or constants,
                or a function of one time, which is a tensor if the states are and else a float.
            history: The states at the first times of `t`, as (n, [batch,] *grid, states), from
                which the start is estimated. It is needed where the model has hidden states.
        """
        return simulation.simulate(self, y0, t, controls, history)

    def save(self, path: str | Path) -> None:
        """Write a checkpoint, which `load` and the commands open as they do a `best.ckpt`."""
        checkpoint = {"state_dict": self.state_dict()}
        self.on_save_checkpoint(checkpoint)
        with replacing(Path(path).expanduser()) as temporary:
            torch.save(checkpoint, temporary)

    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device
        require(device.type != "mps", "Apple's GPUs lack float64; use --trainer.accelerator cpu")
        self.to(device)  # sooner than Lightning would, since the structure is chosen there too
        if stage == "fit" and not self.spec:
            self.prepare()

    def configure_callbacks(self) -> list[Callback]:
        return [self.schedule, *filter(None, [self.augmentation]), Pictures(self)]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        clipped = bool(self.trainer.gradient_clip_val)  # Lightning cannot clip for a fused one
        decay = self.hparams["weight_decay"]
        return torch.optim.Adam(self.parameters(), weight_decay=decay, fused=not clipped)

    def on_fit_start(self) -> None:
        if isinstance(self.trainer.model, DistributedDataParallel):
            self.trainer.model.broadcast_buffers = False  # every process sets the same values

    def train_dataloader(self) -> range:
        self.schedule.start()
        return range(self.schedule.stage.steps)

    def training_step(self, index: int) -> Tensor:
        schedule, trainer, self._score = self.schedule, self.trainer, None
        stage, last = schedule.stage, index + 1 == trainer.num_training_batches
        if self._begun != trainer.current_epoch:  # also after a resume in the middle of one
            self._begun = trainer.current_epoch
            seed = self.spec["seed"] + 1_000_003 * self._begun + 1009 * self.global_rank
            stage.start_epoch(schedule.epoch, torch.Generator().manual_seed(seed))
        loss = math.nan if schedule.finished else stage.step(stage.steps - 1 if last else index)
        if isinstance(loss, Tensor):
            if last or index % max(1, stage.steps // LOSSES_LOGGED) == 0:
                self._unlogged.append((self.global_step, loss.detach().clone()))
        elif not self._unlogged or loss != self._unlogged[-1][1]:
            self._unlogged.append((self.global_step, loss))
        if last:
            self._log_losses(stage.name)
        if isinstance(loss, Tensor) and trainer.world_size == 1:
            return loss
        # Adam takes its step, a null one after a second-order step, and DDP sees every parameter.
        nothing = 0 * torch.cat([parameter.flatten() for parameter in self.parameters()]).sum()
        return loss + nothing if isinstance(loss, Tensor) else nothing

    def _log_losses(self, name: str) -> None:
        """Once an epoch, since reading a loss makes the host wait for the device."""
        for step, value in self._unlogged:
            if math.isfinite(value := float(value)):
                self.record({f"loss/{name}": value, "Fit/log10 of the loss": decades(value)}, step)
        self._unlogged = []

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
