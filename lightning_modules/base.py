"""What the three models share: Lightning's hooks, around a schedule of stages."""

import math
from abc import abstractmethod
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning import Callback
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from datamodules.atomic import replacing
from datamodules.cleaning import Findings
from datamodules.errors import require
from datamodules.file import FileData
from lightning_modules import notebook
from lightning_modules.callbacks.pictures import Exhibits, Pictures
from lightning_modules.callbacks.schedule import Schedule
from lightning_modules.evaluation import decades
from lightning_modules.fields.domain import Domain
from lightning_modules.fields.plain import from_plain, to_plain
from lightning_modules.fields.system import Model
from lightning_modules.fitting.study import Structure, Study
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.reporting import summary
from lightning_modules.reporting.report import assess, needed_history, unassessed
from lightning_modules.reporting.verdict import ADVICE, WRITTEN_ADVICE
from lightning_modules.stages.base import Stage, Standing
from lightning_modules.using import Usable

FORMAT = 2


class FieldModel(Usable):
    fractional: ClassVar[bool] = False

    def __init__(self, augmenting: bool = False) -> None:
        super().__init__()
        self.data_config: dict[str, Any] | None = None
        self.restored: Model | None = None  # from a checkpoint, or the result of a fit
        self.schedule = Schedule(self._deliver, augmenting)
        self.augmentation: Callback | None = None
        # Lightning and DDP need a parameter. Each stage of Adam brings the vector that it trains.
        self.placeholder = nn.Parameter(torch.zeros(1, dtype=torch.float64))
        self.exhibits = Exhibits()  # of the latest fit
        self._fitting = False
        self._findings = Findings()
        self._unlogged: list[tuple[int, Tensor | float]] = []

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning sets one name 40 times a step, and `nn.Module`'s checks would add 5 %."""
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    @abstractmethod
    def study_of(self, structure: Structure) -> Study: ...

    @abstractmethod
    def plan(self, study: Any, choose: bool, given: Model | None) -> tuple[Study, list[Stage]]:
        """The stages, after the structure if that is to `choose`. A `given` model is a start."""

    @abstractmethod
    def conclude(self, now: Standing) -> tuple[dict[str, Any], dict[str, Any]]:
        """This kind of model's facts about the one that is delivered, and its figures."""

    @property
    def fitted(self) -> Model:
        if self._fitting:
            return self.schedule.model
        require(self.restored, "this model has not been fitted")
        assert self.restored is not None
        return self.restored

    def study(self) -> Study:
        if self._fitting:
            return self.schedule.now.study
        self._clean()
        return self.study_of(self.structure)

    def _clean(self) -> Findings:
        """Written equations can state a limit themselves, so they are fitted to its samples."""
        if not isinstance(self.data, FileData):
            return Findings()
        return self.data.clean(self.masks, not self.hparams.get("equations"), cusps=self.fractional)

    @property
    def equation(self) -> str:
        """A statement on each line, in the user's units."""
        return "\n".join(summary.of_equations(self.fitted, self.facts))

    @property
    def report(self) -> dict[str, Any]:
        """The verdict, the held-out error, the equations, their intervals, and notes."""
        return deepcopy(self.facts.get("report")) or unassessed(self.fitted)

    @property
    def complaint(self) -> str:
        """Why the fit has failed, and what to try. It is empty for any other."""
        report = self.facts.get("report", {})
        advice = WRITTEN_ADVICE if self.fitted.system.statements else ADVICE
        return f"{report['reason']} {advice}" if report.get("verdict") == "failed" else ""

    def summary(self) -> str:
        """The stages, the equation, the choices that were made, and the report."""
        lines = summary.of_stages(self.schedule.record)
        lines += summary.of_model(self.fitted, self.structure, self.facts)
        lines += summary.of_report(self.report, lines) if "report" in self.facts else []
        return "\n".join(lines)

    def _repr_html_(self) -> str | None:
        return notebook.html(type(self).__name__, self.report) if self.restored else None

    def save(self, path: str | Path) -> None:
        """Write a checkpoint, which `load` and the commands open as they do a `best.ckpt`."""
        checkpoint = {"state_dict": self.state_dict()}
        self.on_save_checkpoint(checkpoint)
        with replacing(Path(path).expanduser()) as temporary:
            torch.save(checkpoint, temporary)

    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device
        require(device.type != "mps", "Apple's GPUs lack float64; use --trainer.accelerator cpu")

    def configure_callbacks(self) -> list[Callback]:
        return [self.schedule, *filter(None, [self.augmentation]), Pictures(self._shown)]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        clipped = bool(self.trainer.gradient_clip_val)  # Lightning cannot clip for a fused one
        decay = self.hparams["weight_decay"]
        return torch.optim.Adam(self.parameters(), weight_decay=decay, fused=not clipped)

    def on_fit_start(self) -> None:
        if isinstance(self.trainer.model, DistributedDataParallel):
            self.trainer.model.require_backward_grad_sync = False  # it knows only the placeholder
        resumed = self.schedule.index >= 0
        given = None if resumed else self.restored
        structure = self.structure
        self._findings = self._clean()
        if given is not None:
            self.check_names(self.data.observed())
        if not resumed:
            degree = INTERPOLATIONS.get(self.hparams["interpolation"], structure.degree)
            structure = structure._replace(seed=torch.initial_seed() % 2**31, degree=degree)
            wraps = self._findings.wraps or structure.wraps
            structure = structure._replace(wraps=wraps, limits=self._findings.limits)
        study, stages = self.plan(self.study_of(structure), not resumed, given)
        self.structure = study.structure
        self.facts = {}
        self.schedule.start(study, stages)
        self._fitting = True

    def training_step(self, index: int) -> Tensor:
        loss = self.schedule.step()
        steps = self.schedule.stage.steps
        last = index + 1 == self.trainer.num_training_batches
        if last or index % max(1, steps // 50) == 0:
            value = loss.detach().clone() if isinstance(loss, Tensor) else loss
            self._unlogged.append((self.global_step, value))
        if last:  # once an epoch, since reading a loss makes the host wait for the device
            for step, value in self._unlogged:
                if math.isfinite(value := float(value)):
                    logs = {f"loss/{self.schedule.stage.name}": value}
                    self.record(logs | {"Fit/log10 of the loss": decades(value)}, step)
            self._unlogged = []
        return loss if isinstance(loss, Tensor) else 0 * self.placeholder.sum()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (vector := self.schedule.vector) is not None and self.trainer.world_size > 1:
            own = torch.zeros_like(vector) if vector.grad is None else vector.grad
            vector.grad = self.trainer.strategy.reduce(own, reduce_op="mean")

    def _deliver(self, now: Standing) -> None:
        """Record what users of the checkpoint need to know about the final model."""
        self.restored = now.best
        facts, figures = self.conclude(now)
        facts = facts | {"notes": [*self._findings.notes, *facts.get("notes", [])]}
        found = assess(now.study, now.best, self.schedule.unfitted or now.best, facts)
        self.facts = facts | found.facts
        derivatives = any(name.endswith("'") for name in now.best.system.states)
        self.structure = self.structure._replace(
            hidden=self.structure.hidden * derivatives, history=needed_history(now.study, now.best)
        )
        options = {"Model": type(self).__name__, "States": ", ".join(self.names.states)}
        options |= {"Field": self.hparams["field"], "Best stage": now.winner}
        validation = now.study.validation, now.study.validated(now.best)[1]
        error = self.report["error"]
        self.exhibits = Exhibits(
            {**options, **self.hparams}, error, self.summary(), found.figures | figures, validation
        )

    def _shown(self, testing: bool) -> Exhibits:
        return Exhibits(comparison=self.example) if testing else self.exhibits

    def on_fit_end(self) -> None:
        self._fitting = False
        self.schedule.now.study.memo.clear()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # LightningCLI would let Lightning's own entries overrule the command line.
        for key in ("hyper_parameters", "hparams_name", "datamodule_hyper_parameters"):
            checkpoint.pop(key, None)
        options = {name: value for name, value in self.hparams.items() if not name.startswith("_")}
        domain = self.structure.domain
        checkpoint["fieldfit"] = {
            "format": FORMAT,
            "model": type(self).__name__,
            "options": options,
            "structure": self.structure._asdict() | {"domain": domain and domain.plain()},
            "equations": to_plain(self.fitted),
            "facts": self.facts,
            "data": self.data_config,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["fieldfit"]
        model = from_plain(saved["equations"])
        structure = Structure(**saved["structure"])
        kinds = {network.kind for network in model.system.networks if not network.built_in}
        if kinds - {self.hparams["field"]} or (model.system.orders and not self.fractional):
            raise ValueError("the saved model is of another kind")
        domain = structure.domain and Domain.restored(structure.domain)
        self.structure = structure._replace(domain=domain)
        self.restored = model
        self.facts = dict(saved["facts"])
        self.data_config = saved["data"]
