"""The Trainer's settings for a fit, and a fit on arrays in memory."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from threadpoolctl import threadpool_limits

from datamodules.errors import require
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


def fit(
    t: Any,
    y: Any,
    controls: Any = None,
    *,
    space: Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
    model: FieldModel | None = None,
    seed: int = 0,
    **trainer: Any,
) -> FieldModel:
    """The model behind arrays or tensors in memory. Nothing is written to disk.

    Args:
        t: Increasing times.
        y: The states, as (len(t), [trajectories,] *grid, states), with NaN for what is missing.
        controls: Their samples, with the same axes as `y` up to the last.
        space: For a PDE, the name and the coordinates of each axis of the periodic grid.
        names: Of the states and then the controls.
        model: An unfitted one, such as `NeuralFDE()`. By default `FNODE()`.
        seed: Of the network's start and the batches.
        trainer: Options for Lightning's Trainer.
    """
    model = FNODE() if model is None else model
    require(model.restored is None, "this model has been fitted already; pass a new one")
    data = ArrayData(t, y, controls, space, names)
    silent: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    with running(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        runner = without_hpc_checkpoints(checked(Trainer(**TRAINER | silent | trainer)))
        runner.fit(model, datamodule=data)
    return model.eval()
