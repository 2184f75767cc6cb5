"""Sends the figures to TensorBoard."""

from collections.abc import Callable, Mapping
from textwrap import indent
from typing import Any, NamedTuple

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from datamodules.trajectories import Trajectories, evenly
from lightning_modules.reporting import figures


class Exhibits(NamedTuple):
    """What there is to show. The table of `options` has those with capitals first."""

    options: Mapping[str, Any] = {}
    error: float = 0.0
    summary: str = ""
    figures: Mapping[str, Callable[[], Any]] = {}
    comparison: tuple[Trajectories, Tensor] | None = None


class Pictures(Callback):
    """`shown` gives the exhibits of a test, or else of the fit."""

    def __init__(self, shown: Callable[[bool], Exhibits]) -> None:
        self._shown = shown

    def _show(self, trainer: Trainer, testing: bool) -> None:
        loggers = trainer.loggers if trainer.is_global_zero else []
        for board in (logger for logger in loggers if isinstance(logger, TensorBoardLogger)):
            from matplotlib.backends.backend_agg import FigureCanvasAgg

            shown = self._shown(testing)
            step = trainer.global_step
            if not testing:
                options = {
                    k: str(v) if isinstance(v, bool) else v for k, v in shown.options.items()
                }
                board.log_hyperparams(options, {"val/best": shown.error}, step)
                # As code, so that it is not read as Markdown.
                board.experiment.add_text("summary", indent(shown.summary, "    "), step)
            drawn = {tag: draw() for tag, draw in shown.figures.items()}
            if shown.comparison is not None:
                data, predicted = shown.comparison
                rows = evenly(len(data), len(data) if testing else figures.MOST_TRAJECTORIES)
                tag = "test/prediction" if testing else "val/prediction"
                drawn[tag] = figures.comparison(data.take(rows), predicted[rows])
            for tag, figure in drawn.items():
                (canvas := FigureCanvasAgg(figure)).draw()
                image = np.asarray(canvas.buffer_rgba())[..., :3]
                board.experiment.add_image(tag, image, step, dataformats="HWC")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show(trainer, testing=False)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show(trainer, testing=True)
