"""A fitted model as a file that runs without fieldfit: for NumPy, ONNX or torch.export."""

import json
import logging
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.atomic import replacing
from datamodules.errors import InputError
from datamodules.readers.writing import check_output
from lightning_modules.base import FieldModel
from lightning_modules.fields.evaluator import FUNCTIONS, Evaluator
from lightning_modules.fields.system import Model
from lightning_modules.using.interface import Interface
from lightning_modules.using.numpy_source import source

FORMATS = (".onnx", ".pt2", ".py")
# onnxruntime has had float64 kernels for these forms far longer than for the usual ones.
PORTABLE = FUNCTIONS | {
    "cos": lambda x: 1 - 2 * torch.sin(x / 2) ** 2,
    "tan": lambda x: torch.sin(x) / (1 - 2 * torch.sin(x / 2) ** 2),
    "silu": lambda x: x / 2 * (1 + torch.tanh(x / 2)),
}


class _Field(nn.Module):
    """From (rows, inputs) to (rows, values) for each result. Rates alone come without a tuple."""

    def __init__(self, model: Model, interface: Interface) -> None:
        super().__init__()
        evaluator = Evaluator(model, functions=PORTABLE)
        self._inputs = interface.inputs
        self._results = [evaluator.function(e, self._inputs) for e in interface.results.values()]

    def forward(self, inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        leaves = dict(zip(self._inputs, inputs.unbind(-1), strict=True))
        results = tuple(result(leaves).T for result in self._results)
        return results if len(results) > 1 else results[0]


def export(model: FieldModel, path: str | Path, keep: Iterable[str] = ()) -> dict[str, Any]:
    """Write the model to a .py, .onnx or .pt2 file, unless that is one of those to `keep`.

    Gives the metadata that went with it.
    """
    path = Path(path).expanduser()
    fitted = model.fitted
    check_output(path, keep, FORMATS)
    suffix = path.suffix.lower()
    timed = bool(model.hparams.get("time_input"))
    interface = Interface.of(fitted, timed, from_outputs=suffix != ".py")
    with replacing(path) as temporary:
        if suffix == ".py":
            temporary.write_text(source(fitted, interface), encoding="utf-8")
        elif suffix == ".onnx":
            _save_onnx(_traced(fitted, interface), interface.metadata, temporary)
        else:
            files = {"fieldfit.json": json.dumps(interface.metadata)}
            with temporary.open("wb") as file, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No complete tensor")  # the weights are views
                torch.export.save(_traced(fitted, interface), file, extra_files=files)
    return interface.metadata


def _traced(model: Model, interface: Interface) -> torch.export.ExportedProgram:
    field = _Field(model, interface).eval()
    example = (torch.ones(3, len(interface.inputs), dtype=torch.float64),)
    try:
        program = torch.export.export(
            field, example, dynamic_shapes=({0: torch.export.Dim("rows")},)
        )
    except Exception as error:  # a user's own network may do what cannot be traced
        raise InputError(
            f"torch.export cannot trace this field: {str(error).splitlines()[0]}"
        ) from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds the paths of this machine
    return program


def _save_onnx(program: torch.export.ExportedProgram, metadata: dict[str, Any], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # notes on what is not installed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        converted = torch.onnx.export(
            program, input_names=["inputs"], output_names=metadata["results"], verbose=False
        )
    assert converted is not None
    converted.model.metadata_props.update({k: json.dumps(value) for k, value in metadata.items()})
    converted.save(path, external_data=False)
