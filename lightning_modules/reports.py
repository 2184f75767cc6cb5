"""What the commands print and write."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.atomic import replacing
from datamodules.errors import InputError, require
from datamodules.file import FileData
from datamodules.readers.writing import write
from datamodules.trajectories import Trajectories

if TYPE_CHECKING:
    from lightning_modules.base import FieldModel

# A prediction counts as outside the fitted range from this share of that range beyond it.
RANGE_MARGIN = 0.1


def fit_summary(model: "FieldModel", checkpoint: Path | None) -> str:
    log, best = model.schedule.record, model.schedule.best
    lines = ["Stages, with their validation error as a share of the variance:"]
    lines += [
        f"  {name:<34} {error:9.2e}{'' if kept else '  (not kept)'}" for name, error, kept in log
    ]
    lines.append(f"Validation error: {best.error:.3g} of the variance.")
    if best.diverged:
        lines.append(f"Warning: {100 * best.diverged:.2g} % of the validation roll-outs diverge.")
    lines += model.summary()
    lines.append(f"Network's share of the rate: {100 * model.facts['network_share']:.3g} %")
    return "\n".join([*lines, *([f"Checkpoint: {checkpoint}"] if checkpoint else [])])


def metrics(model: "FieldModel", processes: int) -> dict[str, float]:
    facts = {name: value for name, value in model.facts.items() if isinstance(value, float)}
    results = {
        name: int(value) if name.endswith("diverged") else value
        for name, value in model.results.items()
    }
    return results | facts | {"processes": processes}


def write_metrics(values: dict[str, float], path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(values, indent=2) + "\n")


def write_predictions(
    data: FileData, predicted: Tensor, extra: dict[str, Tensor], path: Path
) -> None:
    """The input files' contents, with the cells after each history filled in."""
    trajectories = data.to_predict
    real = trajectories.index < trajectories.lengths[:, None]
    after = trajectories.per_sample(trajectories.index >= trajectories.context[:, None])
    # A state that the user gave is kept, unless --data.context has declared it empty.
    wanted = after & (~trajectories.mask | (data.context is not None))
    arrays = [
        wanted,
        predicted,
        *(torch.where(after, values, torch.nan) for values in extra.values()),
    ]
    ends = np.cumsum([recording.lengths.sum() for recording in data.recordings])[:-1]
    parts = zip(
        data.recordings, *(np.split(values[real].numpy(), ends) for values in arrays), strict=True
    )
    contents = [
        recording.filled(states, replace, dict(zip(extra, others, strict=True)))
        for recording, replace, states, *others in parts
    ]
    if len(contents) == 1:
        write(contents[0], path)
        return
    tables = [
        part for part in contents if isinstance(part, pd.DataFrame) and part.columns.is_unique
    ]
    require(
        len(tables) == len(contents),
        "predict writes several files into one table; give it array files one at a time",
    )
    for table, recording in zip(tables, data.recordings, strict=True):
        table.attrs = {}
        table["source_file"] = str(recording.path)
    write(pd.concat(tables, ignore_index=True), path)


def _ahead(data: Trajectories) -> Tensor:
    return (data.index >= data.context[:, None]) & (data.index < data.lengths[:, None])


def beyond_range(model: "FieldModel", data: Trajectories, predicted: Tensor) -> list[str]:
    """A note for each state that goes well outside the values that the model was fitted on."""
    notes = []
    for state, (low, high) in enumerate(zip(*model.facts.get("range", [[], []]), strict=True)):
        margin, values = RANGE_MARGIN * (high - low), predicted[..., state]
        outside = (
            ((values < low - margin) | (values > high + margin)).view(*data.times.shape, -1).any(-1)
        )
        for row, sample in torch.nonzero(outside & _ahead(data))[:1].tolist():
            notes.append(
                f"Note: {data.names.states[state]!r} leaves the range that the model was fitted on "
                f"({low:.4g} to {high:.4g}), first in trajectory {row + 1} at its row {sample + 1}."
            )
    return notes


def refuse_diverged(data: Trajectories, predicted: Tensor) -> None:
    for row, sample in torch.nonzero(predicted.isnan().flatten(2).any(-1) & _ahead(data))[
        :1
    ].tolist():
        raise InputError(
            f"trajectory {row + 1} diverges at its row {sample + 1}; "
            "its cells are empty from there on"
        )
