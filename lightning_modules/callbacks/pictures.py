"""Sends the figures to TensorBoard."""

from textwrap import indent
from typing import TYPE_CHECKING

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from datamodules.trajectories import evenly
from lightning_modules import figures, reports

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lightning_modules.base import FieldModel


class Pictures(Callback):
    def __init__(self, model: "FieldModel") -> None:
        self.model = model

    @staticmethod
    def _boards(trainer: Trainer) -> list[TensorBoardLogger]:
        loggers = trainer.loggers if trainer.is_global_zero else []
        return [logger for logger in loggers if isinstance(logger, TensorBoardLogger)]

    def _add(self, trainer: Trainer, tag: str, figure: "Figure") -> None:
        import numpy as np
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        image = np.asarray(canvas.buffer_rgba())[..., :3]
        for board in self._boards(trainer):
            board.experiment.add_image(tag, image, trainer.global_step, dataformats="HWC")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = self.model
        # The table shows the first few columns, with capitals first.
        options = {"Model": type(model).__name__, "States": ", ".join(model.names.states)}
        options |= {"Field": model.hparams["field"], "Best stage": model.schedule.winner}
        options |= {k: str(v) if isinstance(v, bool) else v for k, v in model.hparams.items()}
        for board in self._boards(trainer):
            board.log_hyperparams(
                options, {"val/best": model.schedule.best.error}, trainer.global_step
            )
            text = indent(reports.fit_summary(model, None), "    ")  # as code, so not as Markdown
            board.experiment.add_text("summary", text, trainer.global_step)
        if self._boards(trainer):
            rows = evenly(len(model.validation_set), figures.MOST_TRAJECTORIES)
            shown = figures.comparison(
                model.validation_set.take(rows), model.validation_forecast[rows]
            )
            self._add(trainer, "val/prediction", shown)
            for tag, figure in model.figures().items():
                self._add(trainer, tag, figure)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._boards(trainer):
            self._add(trainer, "test/prediction", figures.comparison(*self.model.example))
