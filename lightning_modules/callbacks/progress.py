"""The progress bar: one line, named after the stage."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm


class Progress(TQDMProgressBar):
    def __init__(self) -> None:
        super().__init__(refresh_rate=20)

    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=True)

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        schedule = trainer.lightning_module.schedule
        self.train_progress_bar.set_description(f"Epoch {trainer.current_epoch}, {schedule.stage.name}{schedule.suffix}")  # type: ignore[union-attr]

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {name: f"{value:.3g}" for name, value in trainer.progress_bar_metrics.items()}
