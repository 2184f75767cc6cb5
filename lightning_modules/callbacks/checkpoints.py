"""Writes `last.ckpt` after every epoch, and `best.ckpt` whenever the model to deliver changes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_modules.callbacks.run_folder import RunFolder
from lightning_modules.callbacks.schedule import Schedule


class Checkpoints(Checkpoint):
    """Lightning runs a `Checkpoint` after all other callbacks.

    A model that is `withheld` at the end leaves no `best.ckpt`, and is kept in `last.ckpt`.

    Attributes:
        fingerprint: Of the training data. It is saved, so that a fit resumes only on the same.
    """

    def __init__(self, schedule: Schedule, run: RunFolder, withheld: Callable[[], bool]) -> None:
        self._schedule = schedule
        self._run = run
        self._withheld = withheld
        self.fingerprint: str | None = None

    @property
    def folder(self) -> Path:
        return self._run.path / "checkpoints"

    @property
    def best_path(self) -> Path:
        return self.folder / "best.ckpt"

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint}

    @classmethod
    def saved_fingerprint(cls, checkpoint: dict[str, Any]) -> str | None:
        return checkpoint.get("callbacks", {}).get(cls.__qualname__, {}).get("fingerprint")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedule = self._schedule
        if schedule.epoch == 0 and schedule.record[-1][2] and schedule.deliverable:
            _save(trainer, self.best_path, weights_only=True)
        _save(trainer, self.folder / "last.ckpt", weights_only=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._withheld():
            _save(trainer, self.best_path, weights_only=True)
            return
        _save(trainer, self.folder / "last.ckpt", weights_only=False)
        if trainer.is_global_zero:
            self.best_path.unlink(missing_ok=True)


def _save(trainer: Trainer, path: Path, weights_only: bool) -> None:
    """Lightning copies from the temporary folder, which a kill can cut short, so this renames."""
    temporary = path.with_suffix(".partial")
    trainer.save_checkpoint(temporary, weights_only)
    if trainer.is_global_zero:
        temporary.replace(path)
