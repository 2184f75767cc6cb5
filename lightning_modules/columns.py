"""Puts the columns that the user has listed in the order of a model's states and controls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from datamodules.file import FileData, find_files
from datamodules.readers.request import Column, matches
from datamodules.trajectories import Names


def in_model_order(data: FileData, own: Names, trained_on: dict[str, Any]) -> dict[str, Any]:
    """The options `states` and `controls`, where `data` has them in another order than the model.

    `trained_on` are the fit's data options. They name the arrays that hold several states each.
    """
    changes = {}
    for kind in ("states", "controls"):
        columns, names = getattr(data.request, kind), getattr(own, kind)
        if len(names) != len(columns) and isinstance(trained_on.get(kind), list):
            names = [str(column) for column in trained_on[kind]]
        if len(names) == len(columns) > 1:
            ordered = _ordered(columns, _labels(data, kind, names), names)
            if ordered != list(columns):
                changes[kind] = ordered
    return changes


def _labels(data: FileData, kind: str, names: Sequence[str]) -> list[str]:
    """What the file calls each column. One that it gives no name has an empty label.

    The file is read only if the user has not used the model's own `names` throughout.
    """
    columns = getattr(data.request, kind)
    if all(isinstance(column, str) and matches(column, names) for column in columns):
        return list(columns)
    request = replace(data.request, trajectory_optional=True)
    (recording,) = data.read(str(find_files(data.path)[0]), request)
    found = getattr(recording.names, kind)
    if len(found) != len(columns):
        return [column if isinstance(column, str) else "" for column in columns]
    return [
        "" if name == f"column{column}" else name
        for name, column in zip(found, columns, strict=True)
    ]


def _ordered(columns: Sequence[Column], labels: list[str], names: Sequence[str]) -> list[Column]:
    """A column with one of the `names` takes that place, and the others fill the rest in order."""
    places: dict[int, int] = {}
    for index, label in enumerate(labels):
        found = matches(label, names)
        if len(found) == 1:
            places.setdefault(found[0], index)
    others = (index for index in range(len(columns)) if index not in places.values())
    return [columns[places[k] if k in places else next(others)] for k in range(len(names))]
