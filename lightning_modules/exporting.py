"""A fitted field as a file that runs without fieldfit: ONNX, or a torch.export program."""

import json
import logging
import warnings
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.atomic import replacing
from datamodules.errors import InputError
from datamodules.readers.writing import check_output
from lightning_modules.base import FieldModel
from lightning_modules.neural_fde import NeuralFDE

FORMATS = (".onnx", ".pt2")


class Rates(nn.Module):
    """From (rows, inputs) to (rows, states), both in the user's units and in float64."""

    placing: Tensor
    scale: Tensor

    def __init__(self, model: FieldModel) -> None:
        super().__init__()
        self.field, names = deepcopy(model.field).cpu().requires_grad_(False), model.input_names
        field, (states, controls, space) = self.field, model.names
        used = {place for k in field.active.tolist() for place in field.terms[k]}
        used |= {*(field.seen if field.uses_network else ()), *range(len(states) + len(controls))}
        places = sorted(used) if space else list(range(len(names)))
        placing, scale = torch.eye(len(names)).double()[places], torch.ones(1).double()
        self.metadata: dict[str, Any] = {
            "kind": "PDE" if space else "ODE",
            "inputs": [names[k] for k in places],
            "states": names[: len(field.rate_scale)],
            "controls": list(controls),
            "alpha": 1.0,
        }
        if space:
            self.metadata |= {"space": list(space), "periods": model.spec["periods"]}
        if isinstance(model, NeuralFDE):
            unit = float(model.flow.time_scale)
            scale = unit ** -model.alpha.cpu()
            placing[:, -1] /= unit if model.flow.timed else 1
            direct = model.flow.direct.tolist()
            self.metadata |= {"kind": "FDE", "alpha": model.alpha.tolist(), "direct": direct}
        self.register_buffer("placing", placing)
        self.register_buffer("scale", scale)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.field(inputs @ self.placing) * self.scale


def export(model: FieldModel, path: str | Path, keep: Iterable[str] = ()) -> dict[str, Any]:
    """Write the model's field to an .onnx or .pt2 file, unless that is one of those to `keep`.

    Gives the metadata that went with it.
    """
    path = Path(path).expanduser()
    check_output(path, keep, FORMATS)
    rates = Rates(model).eval()
    example = (torch.ones(3, len(rates.placing), dtype=torch.float64),)
    try:
        program = torch.export.export(
            rates, example, dynamic_shapes=({0: torch.export.Dim("rows")},)
        )
    except Exception as error:  # a user's own network may do what cannot be traced
        raise InputError(
            f"torch.export cannot trace this field: {str(error).splitlines()[0]}"
        ) from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds the paths of this machine
    with replacing(path) as temporary:
        if path.suffix.lower() == ".onnx":
            _save_onnx(program, rates.metadata, temporary)
        else:
            files = {"fieldfit.json": json.dumps(rates.metadata)}
            with temporary.open("wb") as file:
                torch.export.save(program, file, extra_files=files)
    return rates.metadata


def _save_onnx(program: torch.export.ExportedProgram, metadata: dict[str, Any], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # notes on what is not installed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        converted = torch.onnx.export(
            program, input_names=["inputs"], output_names=["rates"], verbose=False
        )
    assert converted is not None
    converted.model.metadata_props.update({k: json.dumps(value) for k, value in metadata.items()})
    converted.save(path, external_data=False)
