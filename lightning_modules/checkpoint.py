"""Opens a checkpoint without running any of its code, and rebuilds the model from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.errors import InputError, require
from lightning_modules.base import FORMAT, FieldModel
from lightning_modules.fields.kernel import check
from lightning_modules.fields.networks import BUILT_IN
from lightning_modules.fnode import FNODE
from lightning_modules.migration import from_format_1
from lightning_modules.neural_fde import NeuralFDE
from lightning_modules.neural_ode import NeuralODE

MODELS: dict[str, type[FieldModel]] = {
    kind.__name__: kind for kind in (FNODE, NeuralFDE, NeuralODE)
}


def read(path: str | Path) -> dict[str, Any]:
    require("://" not in str(path), f"{path}: URLs are not opened; download the checkpoint first")
    require(Path(path).is_file(), f"{path}: there is no such checkpoint")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        saved = checkpoint["fieldfit"]
        version = int(saved["format"])
        ours = version > FORMAT or (
            saved["model"] in MODELS and isinstance(saved["options"]["field"], str)
        )
    except Exception as error:  # torch.load has many ways to say that a file is not for it
        raise InputError(f"{path}: this is damaged, or not a fieldfit checkpoint") from error
    require(ours, f"{path}: this is damaged, or not a fieldfit checkpoint")
    require(version <= FORMAT, f"{path}: its format, {version}, is from a later fieldfit; upgrade")
    with _damage(path):
        return from_format_1(checkpoint) if version == 1 else checkpoint


def check_field(
    path: str | Path, checkpoint: dict[str, Any], named: str | None, option: str
) -> None:
    """A user's own class is imported only if the user, and not just the file, names it."""
    saved = checkpoint["fieldfit"]["options"]["field"]
    require(
        saved in BUILT_IN or named == saved,
        f"{path}: it needs the class {saved!r}, and importing that runs its code; "
        f"if you trust it, add {option}{saved}",
    )


@contextmanager
def _damage(path: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        AttributeError,
        StopIteration,
    ) as error:
        raise InputError(
            f"{path}: its weights do not fit the model; it is damaged, "
            "or an option changes the structure"
        ) from error


def restore(model: FieldModel, path: str | Path, checkpoint: dict[str, Any]) -> None:
    with _damage(path):
        model.on_load_checkpoint(checkpoint)
        check(model.fitted)
    require(
        np.isfinite(model.fitted.parameters.flat.values).all(),
        f"{path}: its weights are NaN, since that fit diverged",
    )


def load(path: str | Path, field: str | None = None) -> FieldModel:
    """The model in a checkpoint, ready to `simulate`.

    Args:
        path: A `best.ckpt` or `last.ckpt`.
        field: The class path of a user's own network, which permits its import.
    """
    checkpoint = read(path)
    check_field(path, checkpoint, field, "field=")
    saved = checkpoint["fieldfit"]
    model = MODELS[saved["model"]](**saved["options"])
    restore(model, path, checkpoint)
    return model.eval()
