"""What the commands print and write."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.atomic import replacing
from datamodules.errors import require
from datamodules.file import FileData
from datamodules.readers.writing import write
from lightning_modules.base import FieldModel


def fit_summary(model: FieldModel, checkpoint: Path | None) -> str:
    log = model.schedule.record
    lines = ["Stages, with their validation error as a share of the variance:"]
    lines += [f"  {name:<34} {error:9.2e}{'' if kept else '  (not kept)'}" for name, error, kept in log]
    lines += [f"Validation error: {model.schedule.best.error:.3g} of the variance.", *model.summary()]
    lines.append(f"Network's share of the rate: {100 * model.facts['network_share']:.3g} %")
    return "\n".join([*lines, *([f"Checkpoint: {checkpoint}"] if checkpoint else [])])


def metrics(model: FieldModel, processes: int) -> dict[str, float]:
    facts = {name: value for name, value in model.facts.items() if isinstance(value, float)}
    results = {name: int(value) if name.endswith("diverged") else value for name, value in model.results.items()}
    return results | facts | {"processes": processes}


def write_metrics(values: dict[str, float], path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(values, indent=2) + "\n")


def write_predictions(data: FileData, predicted: Tensor, extra: dict[str, Tensor], path: Path) -> None:
    """The input files' contents, with the cells after each history filled in."""
    trajectories = data.to_predict
    real = trajectories.index < trajectories.lengths[:, None]
    after = trajectories.per_sample(trajectories.index >= trajectories.context[:, None])
    # A state that the user gave is kept, unless --data.context has declared it empty.
    wanted = after & (~trajectories.mask | (data.context is not None))
    arrays = [wanted, predicted, *(torch.where(after, values, torch.nan) for values in extra.values())]
    ends = np.cumsum([recording.lengths.sum() for recording in data.recordings])[:-1]
    parts = zip(data.recordings, *(np.split(values[real].numpy(), ends) for values in arrays), strict=True)
    contents = [
        recording.filled(states, replace, dict(zip(extra, others, strict=True)))
        for recording, replace, states, *others in parts
    ]
    if len(contents) == 1:
        write(contents[0], path)
        return
    tables = [part for part in contents if isinstance(part, pd.DataFrame) and part.columns.is_unique]
    require(len(tables) == len(contents), "predict writes several files into one table; give it array files one at a time")
    for table, recording in zip(tables, data.recordings, strict=True):
        table.attrs = {}
        table["source_file"] = str(recording.path)
    write(pd.concat(tables, ignore_index=True), path)
