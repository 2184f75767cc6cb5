"""What the commands write."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.atomic import replacing
from datamodules.errors import InputError, require
from datamodules.file import FileData
from datamodules.readers.writing import write
from datamodules.trajectories import Trajectories


def write_json(values: dict[str, Any], path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", "utf-8")


def write_predictions(
    data: FileData, predicted: Tensor, extra: dict[str, Tensor], path: Path
) -> None:
    """The input files' contents, with the empty cells filled in."""
    trajectories = data.to_predict
    real = trajectories.index < trajectories.lengths[:, None]
    after = trajectories.per_sample(trajectories.index >= trajectories.context[:, None])
    # A state that the user gave is kept, unless --data.context has declared it empty.
    wanted = ~trajectories.mask | (after & (data.context is not None))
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


def refuse_diverged(data: Trajectories, predicted: Tensor) -> None:
    lost = predicted.isnan().flatten(2).any(-1) & _ahead(data)
    for row, sample in torch.nonzero(lost)[:1].tolist():
        raise InputError(
            f"trajectory {row + 1} diverges at its row {sample + 1}; "
            "its cells are empty from there on"
        )
