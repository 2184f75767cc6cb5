"""Progress: a bar named after the stage on a terminal, and a line for each stage elsewhere."""

import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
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


class StageLines(Callback):
    """The schedule runs after this callback, so a stage is reported at the next hook."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._reported = 0
        self._started = time.monotonic()

    def _report(self, trainer: Trainer) -> None:
        record = self._schedule.record
        seconds = time.monotonic() - self._started
        if trainer.is_global_zero:
            for name, error, kept in record[self._reported :]:
                verdict = "" if kept else " (not kept)"
                print(
                    f"[{seconds:.0f} s] {name}: validation error {error:.2e}{verdict}", flush=True
                )
        self._reported = len(record)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer)
