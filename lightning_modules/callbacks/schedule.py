"""The one owner of a fit's stage, patience, best weights, rollback and stopping."""

from typing import TYPE_CHECKING, Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules import ranks
from datamodules.errors import require
from lightning_modules.metrics import NOISE, Score
from lightning_modules.stages.base import Stage

if TYPE_CHECKING:
    from lightning_modules.base import FieldModel

Weights = dict[str, Tensor]


class Schedule(Callback):
    """Decides at the end of each epoch, from a score that is the same in every process.

    Attributes:
        best: The score of `best_weights`, the model that the fit would deliver now.
        waiting: The stage has ended, and the augmentation callback is to say what follows.
        record: A name, a score and whether the result was kept, for each stage that has run.
    """

    def __init__(self, model: "FieldModel") -> None:
        self.model = model
        self.stages: list[Stage] = []
        self.index, self.epoch, self.stale = -1, 0, 0
        self.best, self.stage_best = Score(), Score()
        self.best_epoch = self.stage_epoch = 0  # of their stages, in which the two were reached
        self.best_weights: Weights = {}
        self.stage_weights: Weights = {}
        self.waiting = False
        self.suffix = ""
        self.record: list[tuple[str, float, bool]] = []

    @property
    def stage(self) -> Stage:
        return self.stages[min(self.index, len(self.stages) - 1)]

    @property
    def finished(self) -> bool:
        return self.index >= len(self.stages)

    @property
    def winner(self) -> str:
        """The name of the stage that gave the best model."""
        return next((name for name, _, kept in self.record[::-1] if kept), "").partition(" (")[0]

    @property
    def deliverable(self) -> bool:
        return bool(self.best_weights) and self.best.diverged < 1

    def weights(self) -> Weights:
        return {name: value.detach().clone() for name, value in self.model.state_dict().items()}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Stages differ in length.
        trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def start(self) -> None:
        """Make the plan, and enter its first stage unless a checkpoint has said where we are."""
        if not self.stages:
            self.stages = self.model.plan()
        if self.index < 0:
            self.advance()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = trainer.should_stop or self.finished

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        (optimizer,) = trainer.optimizers
        if self.epoch == 0 and not self.finished:
            optimizer.state.clear()
            self.stage.begin()
        for group in optimizer.param_groups:
            group["lr"] = 0.0 if self.finished else self.stage.learning_rate(self.epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.finished:
            return
        stage, score = self.stage, self.model.epoch_score()
        finite = all(bool(p.isfinite().all()) for p in self.model.parameters())
        broken = any(ranks.gathered(stage.diverged or not finite))
        if broken:
            self._fall_back("diverged" if finite else "turned NaN")
        self.epoch, self.stale = self.epoch + 1, self.stale + 1
        if not broken and score.error < self.stage_best.error * (
            1 + stage.leeway * score.whiteness
        ):
            progress = score.error < 0.98 * self.stage_best.error or (
                stage.leeway and score.whiteness > NOISE
            )
            self.stale = 0 if progress else self.stale
            self.stage_best, self.stage_weights, self.stage_epoch = (
                score,
                self.weights(),
                self.epoch - 1,
            )
        ended = self.epoch >= stage.epochs or self.stale >= stage.patience
        if broken or ended or score.error <= stage.goal:
            self._judge()
            self.waiting = stage.augmented and self.model.augmentation is not None
            if not self.waiting:
                self.advance()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Deliver the best so far, also when `max_epochs` or the user has cut the fit short."""
        if not self.finished and not (
            self.stage_weights or self.best_weights
        ):  # cut in its first epoch
            self.stage_best, self.stage_weights = self.model.score(), self.weights()
        if not self.finished and self.stage_weights:
            self._judge()
        require(
            self.best_weights,
            "the fit diverged before it had any model; try a lower --model.learning_rate",
        )
        require(
            self.deliverable,
            "the fit found no model whose validation roll-outs stay finite, so none is delivered; "
            "check that the states and controls are all named, or try another --model.field",
        )
        self.model.load_state_dict(self.best_weights)
        self.model.deliver()

    def _fall_back(self, cause: str) -> None:
        back = "going back to the last good state"
        good = self.stage_weights or self.best_weights
        self.model.print(f"The {self.stage.name} stage {cause}{f'; {back}' if good else ''}.")

    def _judge(self) -> None:
        stage, score = self.stage, self.stage_best
        networks = [v for name, v in self.best_weights.items() if name.endswith("network_scale")]
        bar = stage.bar(self.best, has_network=any(scale.any() for scale in networks))
        kept = bool(self.stage_weights) and score.error < bar
        if self.deliverable and score.diverged == 1:
            kept = False
            self._fall_back("diverged in validation")
        if kept:
            self.best, self.best_weights, self.best_epoch = (
                score,
                self.stage_weights,
                self.stage_epoch,
            )
            self.model.note_best(score)
        self.record.append((stage.name + self.suffix, score.error, kept))
        if weights := self.stage_weights or self.best_weights:
            self.model.load_state_dict(weights)
        self.epoch, self.stale, self.stage_best, self.stage_weights = 0, 0, Score(), {}

    def repeat(self, suffix: str) -> None:
        """Run the stage that has just ended again."""
        self.waiting, self.suffix = False, suffix

    def advance(self) -> None:
        self.repeat("")
        self.index += 1
        while not self.finished and not self.stage.wanted(self.best):
            self.index += 1
        if self.best_weights and (self.finished or not self.stage.continues):
            self.model.load_state_dict(self.best_weights)
        if self.finished:
            self.model.trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        plain = (
            "index",
            "epoch",
            "stale",
            "best_epoch",
            "stage_epoch",
            "suffix",
            "record",
            "best_weights",
            "stage_weights",
        )
        scores = {"best": tuple(self.best), "stage_best": tuple(self.stage_best)}
        return {name: getattr(self, name) for name in plain} | scores

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, value in state_dict.items():
            setattr(self, name, Score(*value) if name in ("best", "stage_best") else value)
