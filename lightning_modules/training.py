"""The Trainer's settings for a fit, and a fit on data in memory."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

import pandas as pd
import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from threadpoolctl import threadpool_limits

from datamodules.errors import InputError, require
from datamodules.file import FileData
from datamodules.frame import OPTIONS, FrameData
from datamodules.memory import ArrayData
from lightning_modules.base import FieldModel
from lightning_modules.fnode import FNODE

# One CPU process, since small ODEs gain nothing from more, and only CPUs have been tried.
TRAINER: dict[str, Any] = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": -1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "inference_mode": False,
}


def checked(trainer: Trainer) -> Trainer:
    """A model takes its structure inside the processes, so each must be a program of its own."""
    strategy = trainer.strategy
    require(
        trainer.world_size == 1 or getattr(strategy, "_start_method", None) == "popen",
        "several processes need --trainer.strategy ddp, and a command or a script to start them",
    )
    require(
        "16-true" not in trainer.precision,
        "fieldfit computes in float64, so --trainer.precision cannot be a true 16-bit one",
    )
    return _stopping_together(trainer) if trainer.world_size > 1 else trainer


def _stopping_together(trainer: Trainer) -> Trainer:
    """SIGTERM only leaves a mark, and before each step the processes agree whether any has one.

    Lightning's own handler broadcasts at once, which hangs where another process is in a gather.
    """
    marks: list[int] = []

    def agree() -> None:
        if trainer.strategy.reduce_boolean_decision(bool(marks), all=False):
            raise SIGTERMException

    connector: Any = trainer._signal_connector
    loop: Any = trainer.fit_loop.epoch_loop
    connector._sigterm_notifier_fn = lambda number, _: marks.append(number)
    loop._broadcast_sigterm_tensor = agree
    return trainer


def without_hpc_checkpoints(trainer: Trainer) -> Trainer:
    """Under SLURM, Lightning would load any run's `hpc_ckpt_N.ckpt` from the root folder.

    It has no option against that, and the setter of `trainer.ckpt_path` cannot say "none". Since
    a requeued job would now start afresh, it must not requeue itself either.
    """
    trainer._checkpoint_connector._user_managed = True
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment):
        environment.auto_requeue = False
    return trainer


@contextmanager
def running() -> Iterator[None]:
    """Without Lightning's notes on workers, logging and hardware, which do not apply.

    And without NumPy's threads, which would spin against torch's. Its large products get ours.
    """
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings(), threadpool_limits(1, "blas"):
        warnings.filterwarnings("ignore", module="lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def _successor(fitted: FieldModel) -> FieldModel:
    """A new model with the same options, whose fit starts from this one and leaves it as it is."""
    options = {name: value for name, value in fitted.hparams.items() if not name.startswith("_")}
    model = type(fitted)(**options)
    model.restored = fitted.restored
    model.structure = fitted.structure
    return model


def _table(frame: pd.DataFrame, columns: dict[str, Any], model: FieldModel) -> FileData:
    """A fitted model's names are the defaults, and columns that have them go in its order."""
    if model.restored is None:
        return FrameData(frame, **columns)
    own = {"states": [*model.names.states], "controls": [*model.names.controls]}
    columns = own | {name: value for name, value in columns.items() if value is not None}
    for kind, names in own.items():
        if pd.api.types.is_list_like(columns[kind]) and {*columns[kind]} == {*names}:
            columns[kind] = names
    return FrameData(frame, **columns)


def fit(
    t: Any,
    y: Any = None,
    controls: Any = None,
    *,
    space: Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
    model: FieldModel | None = None,
    seed: int = 0,
    **options: Any,
) -> FieldModel:
    """The model behind a DataFrame, or behind arrays or tensors. Nothing is written to disk.

    Args:
        t: A DataFrame, or increasing times.
        y: With times, the states as (len(t), [trajectories,] *grid, states), NaN where missing.
        controls: A DataFrame's columns, or samples with the same axes as `y` up to the last.
        space: For a PDE, the name and the coordinates of each axis of the grid.
        names: Of the arrays' states and then their controls.
        model: Such as `NeuralFDE()`, and by default `FNODE()`. One that has been fitted is the
            start of a new one, and stays as it is.
        seed: Of the network's start and the batches.
        options: For a DataFrame, the command's `time`, `dt`, `states`, `trajectory`, `rows`,
            `origin`, `date_format`, `split` and `long`. All others go to Lightning's Trainer.
    """
    model = FNODE() if model is None else model
    require(isinstance(model, FieldModel), "model must be one such as FNODE(), or load(path)")
    model = model if model.restored is None else _successor(model)
    columns = {name: options.pop(name) for name in OPTIONS if name in options}
    for name in options.keys() - signature(Trainer.__init__).parameters:
        raise InputError(f"{name} is not an option of fit, nor one of Lightning's Trainer")
    if isinstance(t, pd.DataFrame) and y is None:
        require(space is None and names is None, "a DataFrame takes states=, not names or space")
        data = _table(t, columns | {"controls": controls}, model)
    else:
        require(y is not None, "pass a DataFrame, or the times and the states")
        require(not columns, f"{', '.join(columns)}: these options are for a DataFrame")
        if names is None and model.restored is not None:
            names = [*model.names.states, *model.names.controls]
        data = ArrayData(t, y, controls, space, names)
    silent: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    with running(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        trainer = without_hpc_checkpoints(checked(Trainer(**TRAINER | silent | options)))
        trainer.fit(model, datamodule=data)
    if model.complaint:
        warnings.warn(f"The fit has failed. {model.complaint}", stacklevel=2)
    return model.eval()
