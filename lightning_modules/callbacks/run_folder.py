"""Gives each fit a folder that no other has written to, and saves the fit's options there."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger


class RunFolder(Callback):
    """`config` gives the options as YAML."""

    def __init__(self, config: Callable[[], str]) -> None:
        self._config = config
        self.path = Path()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        claimed = self._claim(trainer) if trainer.is_global_zero else None
        self.path = Path(trainer.strategy.broadcast(str(claimed)))

    def _claim(self, trainer: Trainer) -> Path:
        """Only one fit can create a folder's `config.yaml`, even among those that start at once."""
        folders, text = _candidates(trainer), self._config()
        while True:
            folder = next(folders)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with (folder / "config.yaml").open("x", encoding="utf-8") as file:
                    file.write(text)
            except FileExistsError:
                continue
            return folder


def _candidates(trainer: Trainer) -> Iterator[Path]:
    """The logger's folder, if it makes one for each run, and then the unused version numbers."""
    if isinstance(trainer.logger, TensorBoardLogger | CSVLogger):
        yield Path(trainer.logger.log_dir)
    runs = TensorBoardLogger(trainer.default_root_dir)
    for version in count(int(runs.version)):
        yield Path(runs.root_dir) / f"version_{version}"
