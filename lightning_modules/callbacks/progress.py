"""The progress bar: one line, named after the stage."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

from lightning_modules.callbacks.schedule import Schedule


class Progress(TQDMProgressBar):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(refresh_rate=100)
        self._schedule = schedule

    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=True)

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        stage = self._schedule.stage.name + self._schedule.suffix
        self.train_progress_bar.set_description(f"Epoch {trainer.current_epoch}, {stage}")

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {name: f"{value:.3g}" for name, value in trainer.progress_bar_metrics.items()}
