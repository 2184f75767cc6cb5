"""A table's rows as trajectories."""

import math
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import InputError, require
from datamodules.readers import cells
from datamodules.readers.clock import Clock, read_clock
from datamodules.readers.recording import Recording, elapsed, times_ahead
from datamodules.readers.request import Request, matches
from datamodules.readers.table import read_table
from datamodules.trajectories import Names

# The most empty control cells in a row that a fit or a test bridges by interpolation.
LONGEST_CONTROL_GAP = 5


class TableRecording(Recording):
    def __init__(self, path: Path, request: Request) -> None:
        require(
            not request.space, f"{path}: --data.space needs arrays (npz, mat or HDF5), not a table"
        )
        self.path, self._request = path, request
        self._table = table = read_table(path, request)
        self._time = None if request.time is None else table.position(request.time)
        self._states = [table.position(column) for column in request.states]
        self._controls = [table.position(column) for column in request.controls]
        self._run = self._run_position()
        used = [k for k in (self._time, self._run, *self._states, *self._controls) if k is not None]
        twice = next((k for k in used if used.count(k) > 1), 0)
        require(
            len(set(used)) == len(used),
            f"{path}: column {table.name(twice)!r} is named twice in the options",
        )
        self.names = Names(
            *(tuple(map(table.name, part)) for part in (self._states, self._controls))
        )
        self._drop_empty_rows()
        self._clock = self._read_clock()
        self._collect()
        if request.horizon is not None:
            self._extend(self._clock.span(request.horizon, "--horizon"))

    def _run_position(self) -> int | None:
        column = self._request.trajectory
        if column is None:
            return None
        absent = isinstance(column, str) and not matches(column, self._table.names)
        return (
            None if absent and self._request.trajectory_optional else self._table.position(column)
        )

    def _drop_empty_rows(self) -> None:
        frame = self._table.frame
        empty = np.ones(len(frame), bool)
        for position in frame:
            column = frame[position]
            numeric = pd.api.types.is_numeric_dtype(column)
            blank = column.isna() if numeric else column.astype(str).fillna("").str.strip() == ""
            empty &= blank.to_numpy()
            if not empty.any():
                break
        frame = frame[~empty] if empty.any() else frame
        self._table.frame = frame if self._request.rows is None else frame.iloc[self._request.rows]
        require(len(self._table.frame), f"{self.path}: there are no data rows to read")

    def _read_clock(self) -> Clock:
        if self._time is not None:
            return read_clock(self._table, self._time, self._request.date_format)
        runs = self._runs()
        count = (
            pd.Series(runs).groupby(runs).cumcount().to_numpy()
            if runs.any()
            else np.arange(len(runs))
        )
        return Clock(count * (self._request.dt or 1.0))

    def _runs(self) -> np.ndarray:
        """Each row's trajectory, numbered in order of appearance, or −1 for an empty cell."""
        if self._run is None:
            return np.zeros(len(self._table.frame), np.int8)
        column = self._table.frame[self._run]
        if not pd.api.types.is_numeric_dtype(column):
            column = cells.text(column).replace("", None)
        return pd.factorize(column)[0]

    def _columns(self, positions: list[int]) -> np.ndarray:
        values = np.empty((len(self._table.frame), len(positions)), order="F")
        for index, position in enumerate(positions):
            values[:, index] = cells.numbers(self._table, position)
        return values

    def _place(self, row: int, position: int | None = None) -> str:
        return self._table.place(self._table.frame.index[row], position)

    def _collect(self) -> None:
        times, runs = self._clock.values, self._runs()
        values = self._columns(self._states + self._controls)
        count = len(self._states)
        self._twins = np.zeros((2, 0), int)
        same = runs[1:] == runs[:-1]
        in_order = ((runs[1:] > runs[:-1]) | same & (times[1:] > times[:-1])).all()
        if in_order and runs[0] >= 0 and not np.isnan(values.sum() + times.sum()):
            self._rows = np.arange(len(times) if self._request.keep else 0)  # for writing back
            self.lengths = np.diff(np.flatnonzero(~same) + 1, prepend=0, append=len(times))
        else:
            parts = self._sorted(runs, values)
            self._rows, self.lengths = (
                np.concatenate(parts),
                np.array([len(part) for part in parts]),
            )
            times, values = times[self._rows], values[self._rows]
        origin = self._request.origin
        origin = None if origin is None else self._clock.instant(origin, "--data.origin")
        parts = [
            elapsed(part, origin, self.path) for part in np.split(times, self.lengths.cumsum()[:-1])
        ]
        self.times = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self.states, self.controls = values[:, :count], values[:, count:]

    def _sorted(self, runs: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        """Each trajectory's usable rows, in order of time."""
        times, blank = self._clock.values, np.isnan(values).all(1)
        for lacking, position in ((np.isnan(times), self._time), (runs < 0, self._run)):
            if (lacking & ~blank).any():
                raise InputError(
                    f"{self._place((lacking & ~blank).argmax(), position)}: the cell is empty"
                )
        rows = np.flatnonzero(~np.isnan(times) & (runs >= 0))
        require(len(rows), f"{self.path}: its state columns are empty")
        rows = self._without_repeats(rows[np.lexsort((times[rows], runs[rows]))], runs, values)
        parts = [
            self._trim(part, values)
            for part in np.split(rows, np.flatnonzero(np.diff(runs[rows])) + 1)
        ]
        require(any(map(len, parts)), f"{self.path}: its state columns are empty")
        return [part for part in parts if len(part)]

    def _without_repeats(
        self, rows: np.ndarray, runs: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Merge rows that have the same time, which they may only where their values agree."""
        times = self._clock.values
        again = np.append(False, (np.diff(times[rows]) == 0) & (np.diff(runs[rows]) == 0))
        first = rows[np.maximum.accumulate(np.where(again, 0, np.arange(len(rows))))]
        self._twins = repeats, originals = np.stack([rows[again], first[again]])
        for column in values.T:
            known = ~np.isnan(column[repeats])
            vacant = known & np.isnan(column[originals])
            column[originals[vacant]] = column[repeats[vacant]]
            clash = known & (column[repeats] != column[originals])
            if clash.any():
                row, other = repeats[clash.argmax()], originals[clash.argmax()]
                time = self._table.frame.iloc[row, self._time or 0]
                raise InputError(
                    f"{self._place(row)}: the time {time} is repeated from "
                    f"{self._place(other).rsplit(', ', 1)[1]} with different values; "
                    "if the file holds "
                    "several trajectories, name the column that parts them with --data.trajectory"
                )
        return rows[~again]

    def _trim(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """One trajectory's rows from its first state on, with gaps in its controls bridged."""
        count, keep = len(self._states), self._request.keep
        seen = ~np.isnan(values[rows, :count]).all(1)
        if not seen.any():
            require(not keep, f"{self._place(rows[0])}: this trajectory has no state to start from")
            return rows[:0]
        rows = rows[seen.argmax() : len(rows) if keep else len(rows) - seen[::-1].argmax()]
        for column, position in enumerate(self._controls, count):
            missing = np.isnan(values[rows, column])
            if not missing.any():
                continue
            known = np.flatnonzero(~missing)
            gaps = np.diff(known, prepend=-1, append=len(rows)) - 1
            if keep or len(known) < 2 or gaps.max() > LONGEST_CONTROL_GAP:
                first = missing.argmax() if keep else np.append(0, known + 1)[gaps.argmax()]
                raise InputError(
                    f"{self._place(rows[first], position)}: the control is missing; fill it in"
                )
            times = self._clock.values[rows]
            values[rows[missing], column] = _bridge(
                times[known], values[rows[known], column], times[missing]
            )
        return rows

    def _extend(self, horizon: float) -> None:
        """Add empty rows after each trajectory's last, at its latest step."""
        frame, clock = self._table.frame, self._clock
        added, times = [], [clock.values]
        for rows in np.split(self._rows, self.lengths.cumsum()[:-1]):
            ahead = times_ahead(clock.values[rows], horizon, self._request.dt, self.path)
            last = frame.iloc[rows[-1]]
            block = pd.DataFrame(index=range(len(ahead)))
            if self._time is not None:
                block[self._time] = clock.spell(ahead, last[self._time])
            if self._run is not None:
                block[self._run] = last[self._run]
            added.append(block)
            times.append(ahead)
        frame = pd.concat([frame, *added])
        lines = frame.index[: len(clock.values)]
        frame.index = lines.append(pd.RangeIndex(len(frame) - len(lines)) + lines.max() + 1)
        self._table.frame = frame
        self._clock = Clock(np.concatenate(times), clock.epoch, clock.spelling)
        self._collect()

    def filled(
        self, states: np.ndarray, replace: np.ndarray, extra: dict[str, np.ndarray]
    ) -> pd.DataFrame:
        table = self._table
        frame = table.frame.reset_index(drop=True)
        names = [table.name(k) if table.names else k for k in frame]

        def by_row(values: np.ndarray, default: float) -> np.ndarray:
            column = np.full(len(frame), default, values.dtype)
            column[self._rows] = values
            column[self._twins[0]] = column[self._twins[1]]
            return column

        for index, position in enumerate(self._states):
            given = cells.parse(table, position)
            frame[position] = np.where(
                by_row(replace[:, index], False), by_row(states[:, index], math.nan), given
            )
            for suffix, values in extra.items():
                frame[len(names)] = by_row(values[:, index], math.nan)
                names.append(table.name(position) + suffix if table.names else len(names))
        # Columns that were read as numbers are written as numbers; the others keep their spelling.
        numeric = [*self._controls, *([self._time] if self._clock.epoch is None else [])]
        frame.attrs["numbers"] = {k: cells.parse(table, k) for k in numeric if k is not None}
        frame.attrs["separator"] = table.separator
        return frame.set_axis(names, axis=1)


def _bridge(times: np.ndarray, values: np.ndarray, at: np.ndarray) -> np.ndarray:
    """A control at its empty cells: held if it mostly stands still, and a spline if not."""
    from scipy.interpolate import CubicSpline

    if 2 * np.count_nonzero(np.diff(values)) < len(values):
        return values[np.maximum(np.searchsorted(times, at) - 1, 0)]
    return CubicSpline(times, values)(at)
