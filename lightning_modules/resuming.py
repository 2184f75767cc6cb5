"""Tells whether a checkpoint was fitted on the data that a command has been given."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from datamodules.base import TrajectoryData
from datamodules.generated import GeneratedData
from lightning_modules.callbacks.checkpoints import Checkpoints

# Options that have no bearing on what a fit sees.
ONLY_FOR_TESTS = ("test_path", "context", "test_trajectories")
# State values that are hashed at once, so that data on disk never come into memory whole.
BLOCK_VALUES = 2**22


def located(config: dict[str, Any]) -> dict[str, Any]:
    """A data module's class and options as a checkpoint keeps them, with absolute paths."""
    options = dict(config.get("init_args", {}))
    for name in ("path", "test_path"):
        if paths := options.get(name):
            listed = [paths] if isinstance(paths, str) else paths
            absolute = [str(Path(path).expanduser().absolute()) for path in listed]
            options[name] = absolute[0] if isinstance(paths, str) else absolute
    return {"class_path": config["class_path"], "init_args": options}


def fingerprint(data: TrajectoryData) -> str | None:
    """A hash of the training and validation samples.

    Generated data have none: their options determine them, and they are made only once all
    processes have started.
    """
    if isinstance(data, GeneratedData):
        return None
    digest = hashlib.sha256()
    for part in (data.splits.train, data.splits.validation):
        digest.update(repr((tuple(part.states.shape), part.periods)).encode())
        size = max(1, BLOCK_VALUES // part.states[0].numel())
        for rows in torch.arange(len(part)).split(size):
            block = part.take(rows)
            controls = block.control.with_degree(0)(block.times)  # held, and so free of rounding
            for values in (block.times, block.states, controls):
                digest.update(values.numpy().tobytes())
    return digest.hexdigest()


def same_data(checkpoint: dict[str, Any], config: dict[str, Any], data: TrajectoryData) -> bool:
    """By their contents, or by the options in `config` where the checkpoint has no fingerprint."""
    if saved := Checkpoints.saved_fingerprint(checkpoint):
        return saved == fingerprint(data)
    then, now = checkpoint["fieldfit"]["data"], located(config)
    return (
        then is not None
        and then["class_path"] == now["class_path"]
        and all(
            name in ONLY_FOR_TESTS or now["init_args"].get(name) == value
            for name, value in then["init_args"].items()
        )
    )
