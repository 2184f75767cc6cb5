"""Opens a checkpoint without running any of its code, and rebuilds the model from it."""

from pathlib import Path
from typing import Any

import torch

from datamodules.errors import InputError, require
from lightning_modules.base import FORMAT, FieldModel
from lightning_modules.fields.networks import BUILT_IN
from lightning_modules.fnode import FNODE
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
    return checkpoint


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


def restore(model: FieldModel, path: str | Path, checkpoint: dict[str, Any]) -> None:
    saved = checkpoint["fieldfit"]
    try:
        model.build(saved["spec"])
        model.load_state_dict(checkpoint["state_dict"])
        model.facts, model.data_config = dict(saved["facts"]), saved["data"]
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{path}: its weights do not fit the model; it is damaged, "
            "or an option changes the structure"
        ) from error
    require(
        all(weight.isfinite().all() for weight in model.parameters()),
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
