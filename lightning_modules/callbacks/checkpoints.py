"""Writes `last.ckpt` after every epoch, and `best.ckpt` whenever the model to deliver changes."""

from pathlib import Path
from typing import TYPE_CHECKING

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

if TYPE_CHECKING:
    from lightning_modules.base import FieldModel


class Checkpoints(Checkpoint):
    """Lightning runs a `Checkpoint` after all other callbacks."""

    def __init__(self, model: "FieldModel") -> None:
        self.model = model
        self.folder = Path()

    @property
    def best_path(self) -> Path:
        return self.folder / "best.ckpt"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = Path(trainer.log_dir or trainer.default_root_dir) / "checkpoints"

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedule = self.model.schedule
        if schedule.epoch == 0 and schedule.record[-1][2] and schedule.deliverable:
            _save(trainer, self.best_path, weights_only=True)
        _save(trainer, self.folder / "last.ckpt", weights_only=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _save(trainer, self.best_path, weights_only=True)


def _save(trainer: Trainer, path: Path, weights_only: bool) -> None:
    """Lightning copies from the temporary folder, which a kill can cut short, so this renames."""
    temporary = path.with_suffix(".partial")
    trainer.save_checkpoint(temporary, weights_only)
    if trainer.is_global_zero:
        temporary.replace(path)
