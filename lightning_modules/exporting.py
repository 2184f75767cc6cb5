"""A fitted field as a file that runs without fieldfit: ONNX, or a torch.export program."""

import functools
import json
import logging
import operator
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
from lightning_modules.fields.expressions import TIME, nodes, output
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.reporting.equations import direct_gains, name_of, rate_units

FORMATS = (".onnx", ".pt2")
# onnxruntime has had float64 kernels for these forms far longer than for the usual ones.
PORTABLE = FUNCTIONS | {
    "cos": lambda x: 1 - 2 * torch.sin(x / 2) ** 2,
    "silu": lambda x: x / 2 * (1 + torch.tanh(x / 2)),
}


class Rates(nn.Module):
    """From (rows, inputs) to (rows, states), both in the user's units and in float64."""

    def __init__(self, model: Model, timed: bool) -> None:
        super().__init__()
        system, evaluator = model.system, Evaluator(model, functions=PORTABLE)
        used = {*nodes([*system.rates, *(term.expr for term in system.terms)]), *[TIME] * timed}
        inputs = [k for k in system.inputs if k.op in ("state", "control") or k in used]
        self.metadata: dict[str, Any] = {
            "kind": "PDE" if system.domain else "ODE",
            "inputs": [name_of(leaf, system) for leaf in inputs],
            "states": [*system.states],
            "controls": [*system.controls],
            "alpha": 1.0,
        }
        if system.domain:
            self.metadata |= {"space": [*system.domain.axes], "periods": [*system.domain.periods]}
        if system.orders:  # whose inputs are what is measured
            inputs[: len(system.outputs)] = map(output, range(len(system.outputs)))
            alpha, direct = (
                model.parameters[ORDER].values.squeeze().tolist(),
                direct_gains(model).tolist(),
            )
            self.metadata |= {"kind": "FDE", "alpha": alpha, "direct": direct}
        sums = [functools.reduce(operator.add, parts) for parts in system.summands()]
        scaled = [rate * unit for rate, unit in zip(sums, rate_units(model).tolist(), strict=True)]
        self._inputs, self._rates = inputs, evaluator.function(scaled, inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._rates(dict(zip(self._inputs, inputs.unbind(-1), strict=True))).T


def export(model: FieldModel, path: str | Path, keep: Iterable[str] = ()) -> dict[str, Any]:
    """Write the model's field to an .onnx or .pt2 file, unless that is one of those to `keep`.

    Gives the metadata that went with it.
    """
    path = Path(path).expanduser()
    check_output(path, keep, FORMATS)
    rates = Rates(model.fitted, bool(model.hparams.get("time_input"))).eval()
    example = (torch.ones(3, len(rates.metadata["inputs"]), dtype=torch.float64),)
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
