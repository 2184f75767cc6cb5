"""Checks and readings of the options that all models have."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from datamodules.errors import require
from lightning_modules.fields import grammar
from lightning_modules.fields.networks import BUILT_IN, user_class

INTERPOLATIONS = {"hold": 0, "linear": 1, "cubic": 3, "quintic": 5}
# The least and the most that each number may be.
RANGES = {
    "width": (1, 4096),
    "depth": (1, 64),
    "order": (1, 8),
    "hidden": (0, 4),
    "augmentations": (0, 8),
    "cutoff": (0, 10**7),
    "window": (2, 10**7),
    "epochs": (1, 10**7),
    "steps": (1, 10**7),
    "batch_size": (1, 2**20),
    "learning_rate": (1e-12, 10),
    "learning_rate_decay": (0, 1),
    "weight_decay": (0, 1),
    "threshold": (0, 1),
}


def check(options: MutableMapping[str, Any]) -> None:
    if "equations" in options:
        check_equations(options)
    if options["field"] not in BUILT_IN:
        user_class(options["field"])
    for name, (least, most) in RANGES.items():
        value = options.get(name)
        numbers = [] if value is None else value if isinstance(value, list) else [value]
        allowed = value != [] and all(least <= number <= most for number in numbers)
        require(allowed, f"--model.{name} must be from {least} to {most}, not {value}")


def check_equations(options: MutableMapping[str, Any]) -> None:
    """Also puts the text in place of a path or a list, so that a checkpoint stands alone."""
    if options["equations"] is None:
        for name in ("parameters", "per_trajectory"):
            require(not options[name], f"--model.{name} needs --model.equations")
        return
    options["equations"] = grammar.text_of(options["equations"])
    grammar.statements(options["equations"])
    for name, unset in (("field", ["default"]), ("hidden", [None, 0]), ("angles", [None])):
        require(
            options.get(name, unset[0]) in unset,
            f"--model.{name} is for equations that fieldfit chooses, not with --model.equations",
        )
    given = {name: np.array(v, float) for name, v in (options["parameters"] or {}).items()}
    for name, value in given.items():
        guess = value.ndim == 0 and np.isfinite(value)
        require(
            guess or (value.shape == (2,) and value[1] - value[0] >= 0),
            f"--model.parameters: {name} needs a guess or [low, high], not {value.tolist()}",
        )
    options["parameters"] = {name: value.tolist() for name, value in given.items()} or None


def for_axes(value: int | list[int] | None, axes: int) -> int | None:
    """An option's value, where a list gives one for ODEs and one for each number of space axes."""
    return value[min(axes, len(value) - 1)] if isinstance(value, list) else value
