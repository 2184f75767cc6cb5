"""A table with a column for each position, as a field."""

import itertools
import re

import numpy as np

from datamodules import outliers
from datamodules.readers.recording import Contents, Recording
from datamodules.readers.request import Request
from datamodules.series import Series
from datamodules.trajectories import Names


class SensorRecording(Recording):
    """The table's state columns are one field after another. Its controls hold everywhere."""

    def __init__(self, table: Recording, request: Request) -> None:
        count = len(request.positions)
        self._table = table
        self._order = np.argsort(request.positions)
        self.path = table.path
        self.lengths = table.lengths
        self.times = table.times
        fields = _without_codes(table).reshape(len(table.times), -1, count)
        self.states = np.ascontiguousarray(fields[..., self._order].swapaxes(1, 2))
        self.controls = table.controls[:, None].repeat(count, 1)
        columns = table.names.states
        names = [_stem(columns[k : k + count]) for k in range(0, len(columns), count)]
        space = request.space or ("x",)
        if len({*names} - {"", "t", *space, *table.names.controls}) < len(names):
            names = [f"field{k}" for k in range(len(names))] if names[1:] else ["field"]
        self.names = Names(tuple(names), table.names.controls, space)
        self.place({space[0]: np.sort(request.positions)})

    def filled(
        self, states: np.ndarray, replace: np.ndarray, extra: dict[str, np.ndarray]
    ) -> Contents:
        def columns(values: np.ndarray) -> np.ndarray:
            return values[:, self._order.argsort()].swapaxes(1, 2).reshape(len(values), -1)

        bands = {suffix: columns(values) for suffix, values in extra.items()}
        return self._table.filled(columns(states), columns(replace), bands)


def _without_codes(table: Recording) -> np.ndarray:
    """Its states, with NaN for values such as −9999 that stand for none."""
    states = table.states.copy()
    runs = np.arange(len(table.lengths)).repeat(table.lengths)
    for column in states.T:
        (rows,) = np.nonzero(np.isfinite(column))
        found = outliers.codes(Series(runs[rows], rows, table.times[rows], column[rows]))
        column[np.isin(column, found)] = np.nan
    return states


def _stem(columns: tuple[str, ...]) -> str:
    """What the names begin with, as T of T_10 and T_15."""
    shared = itertools.takewhile(lambda letters: len({*letters}) == 1, zip(*columns, strict=False))
    return re.sub(r"[\W\d_]+$", "", "".join(letters[0] for letters in shared))
