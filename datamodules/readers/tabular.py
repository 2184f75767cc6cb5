"""A table's rows as trajectories."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from datamodules.errors import InputError, require
from datamodules.readers import cells
from datamodules.readers.clock import Clock, read_clock
from datamodules.readers.recording import Recording, elapsed, times_ahead
from datamodules.readers.request import Request, matches
from datamodules.readers.table import Table, as_text
from datamodules.trajectories import Names

# The most empty control cells in a row that a fit or a test bridges by interpolation.
LONGEST_CONTROL_GAP = 5
# Sorting a shuffled table passes from one ordered stretch of rows to another about twice for each
# stretch, and a stray row costs three such passes. More are the mark of runs laid over each other.
MOST_CROSSINGS = 4
PARTING = "name the column that parts them with --data.trajectory"


class TableRecording(Recording):
    def __init__(self, table: Table, request: Request) -> None:
        self.path = table.path
        self._table = table
        self._request = request
        self._time = None if request.time is None else table.position(request.time, request)
        self._run = self._run_position()
        columns, labels = self._find_channels()
        used = [k for k in (self._time, self._run, *columns) if k is not None]
        twice = [table.name(k) for k in used if used.count(k) > 1]
        twice += [name for name in labels if request.long and labels.count(name) > 1]
        if twice:
            raise InputError(f"{self.path}: column {twice[0]!r} is named twice in the options")
        self._count = len(request.states)
        self.names = Names(tuple(labels[: self._count]), tuple(labels[self._count :]))
        self._drop_empty_rows()
        self._last_line = table.frame.index[-1]
        self._blocks = np.zeros(len(table.frame), np.int8)
        self._clock = self._read_clock()
        if self._run is None and not request.long:
            self._find_blocks()
        self._collect()
        if request.horizon is not None:
            self._extend(self._clock.span(request.horizon, "--horizon"))

    def _find_channels(self) -> tuple[list[int], list[str]]:
        """The columns in use, and the names of the states and then the controls."""
        asked = (*self._request.states, *self._request.controls)
        self._channels = [self._table.position(column, self._request) for column in asked]
        return self._channels, [self._table.name(position) for position in self._channels]

    def _run_position(self) -> int | None:
        column = self._request.trajectory
        if column is None:
            return None
        absent = isinstance(column, str) and not matches(column, self._table.names)
        if absent and self._request.trajectory_optional:
            return None
        return self._table.position(column, self._request)

    def _drop_empty_rows(self) -> None:
        frame = self._table.frame
        empty = np.ones(len(frame), bool)
        for position in sorted(frame, key=lambda k: frame[k].dtype.kind not in "iuf"):
            column = frame[position]
            if pd.api.types.is_numeric_dtype(column):
                empty &= column.isna().to_numpy()
            else:
                empty[empty] = (as_text(column[empty]).str.strip() == "").to_numpy()
            if not empty.any():
                break
        frame = frame[~empty] if empty.any() else frame
        self._table.frame = frame if self._request.rows is None else frame.iloc[self._request.rows]
        require(len(self._table.frame), f"{self.path}: there are no data rows to read")

    def _read_clock(self) -> Clock:
        series = self._series()
        if self._time is not None:
            return read_clock(self._table, self._time, self._request.date_format, series)
        count = (
            pd.Series(series).groupby(series).cumcount().to_numpy()
            if series.any()
            else np.arange(len(series))
        )
        return Clock(count * (self._request.dt or 1.0))

    def _find_blocks(self) -> None:
        """A run starts where, after a heading or an empty line, the time is the first again."""
        times = self._clock.values
        lines = self._table.frame.index
        if lines[-1] - lines[0] >= len(lines):
            again = (np.diff(lines) > 1) & (times[1:] == times[0]) & (times[:-1] > times[0])
            self._blocks = np.append(0, again.cumsum())

    def _series(self) -> np.ndarray:
        """Each row's trajectory, numbered in order of appearance, or −1 for an empty cell."""
        if self._run is None:
            return self._blocks
        codes, labels = pd.factorize(self._table.frame[self._run])
        merged = pd.factorize(cells.text(pd.Series(labels, dtype=object)).replace("", None))[0]
        return np.append(merged, -1)[codes]

    _runs = _series  # in a long table they differ: a run has a series for each name

    def _values(self) -> np.ndarray:
        values = np.empty((len(self._table.frame), len(self._channels)), order="F")
        for index, position in enumerate(self._channels):
            values[:, index] = cells.numbers(self._table, position)
        return values

    def _place(self, row: int, position: int | None = None) -> str:
        return self._table.place(self._table.frame.index[row], position)

    def _collect(self) -> None:
        times = self._clock.values
        runs = self._runs()
        values = self._values()
        count = self._count
        self._twins = np.zeros((2, 0), int)
        same = runs[1:] == runs[:-1]
        in_order = ((runs[1:] > runs[:-1]) | same & (times[1:] > times[:-1])).all()
        if in_order and runs[0] >= 0 and not np.isnan(values.sum() + times.sum()):
            self._rows = np.arange(len(times) if self._request.keep else 0)  # for writing back
            self.lengths = np.diff(np.flatnonzero(~same) + 1, prepend=0, append=len(times))
        else:
            parts = self._sorted(runs, values)
            self._rows = np.concatenate(parts)
            self.lengths = np.array([len(part) for part in parts])
            times = times[self._rows]
            values = values[self._rows]
        origin = self._request.origin
        origin = None if origin is None else self._clock.instant(origin, "--data.origin")
        ends = self.lengths.cumsum()
        parts = [
            elapsed(times[start:end], values[start:end, :count], origin, self.path)
            for start, end in zip(ends - self.lengths, ends, strict=True)
        ]
        self.times = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self.states = values[:, :count]
        self.controls = values[:, count:]

    def _sorted(self, runs: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        """Each trajectory's usable rows, in order of time."""
        times = self._clock.values
        blank = np.isnan(values).all(1)
        for lacking, position in ((np.isnan(times), self._time), (runs < 0, self._run)):
            if (lacking & ~blank).any():
                raise InputError(
                    f"{self._place((lacking & ~blank).argmax(), position)}: the cell is empty"
                )
        rows = np.flatnonzero(~np.isnan(times) & (runs >= 0))
        require(len(rows), f"{self.path}: its state columns are empty")
        rows = rows[np.lexsort((times[rows], runs[rows]))]
        for column in values.T[: self._count]:
            self._refuse_restarts(rows[~np.isnan(column[rows])], runs)
        rows = self._without_repeats(rows, runs, values)
        parts = [
            self._trim(part, values)
            for part in np.split(rows, np.flatnonzero(np.diff(runs[rows])) + 1)
        ]
        require(any(map(len, parts)), f"{self.path}: its state columns are empty")
        return [part for part in parts if len(part)]

    def _refuse_restarts(self, rows: np.ndarray, runs: np.ndarray) -> None:
        """Refuse runs that follow each other in the file, which sorting would mix into one."""
        times = self._clock.values
        for part in np.split(rows, np.flatnonzero(np.diff(runs[rows])) + 1):
            part = part[np.diff(times[part], prepend=-np.inf) > 0]
            written = np.sort(part)
            back = np.diff(times[written]) < 0
            back = ~back if 2 * back.sum() > len(back) else back
            if not back.any():
                continue
            stretch = np.append(0, back.cumsum())[np.searchsorted(written, part)]
            if np.count_nonzero(np.diff(stretch)) > MOST_CROSSINGS * back.sum():
                raise InputError(
                    f"{self._place(written[back.argmax() + 1], self._time)}: the time starts again "
                    f"({back.sum()} resets in all). If these are several trajectories, {PARTING}, "
                    "or give each a file; if they are one, sort the rows by time"
                )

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
                row = repeats[clash.argmax()]
                other = originals[clash.argmax()]
                time = self._table.frame.iloc[row, self._time or 0]
                raise InputError(
                    f"{self._place(row)}: the time {time} is repeated from "
                    f"{self._place(other).rsplit(', ', 1)[1]} with different values; "
                    f"if the file holds several trajectories, {PARTING}"
                )
        return rows[~again]

    def _trim(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """One trajectory's rows from its first state on, with gaps in its controls bridged."""
        count = self._count
        keep = self._request.keep
        seen = ~np.isnan(values[rows, :count]).all(1)
        if not seen.any():
            require(not keep, f"{self._place(rows[0])}: this trajectory has no state to start from")
            return rows[:0]
        rows = rows[seen.argmax() : len(rows) if keep else len(rows) - seen[::-1].argmax()]
        for column, position in enumerate(self._channels[count:], count):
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
        frame = self._table.frame
        clock = self._clock
        added = []
        times = [clock.values]
        blocks = [self._blocks]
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
            blocks.append(np.full(len(ahead), self._blocks[rows[-1]]))
        frame = pd.concat([frame, *added])
        lines = frame.index[: len(clock.values)]
        frame.index = lines.append(pd.RangeIndex(len(frame) - len(lines)) + lines.max() + 1)
        self._table.frame = frame
        self._clock = replace(clock, values=np.concatenate(times))
        self._blocks = np.concatenate(blocks)
        self._collect()

    def _by_row(self, values: np.ndarray, default: float) -> np.ndarray:
        """One value for each sample, as one for each row."""
        column = np.full(len(self._table.frame), default, values.dtype)
        column[self._rows] = values
        column[self._twins[0]] = column[self._twins[1]]
        return column

    def filled(
        self, states: np.ndarray, replace: np.ndarray, extra: dict[str, np.ndarray]
    ) -> pd.DataFrame:
        table = self._table
        bands = {}
        frame = table.frame.reset_index(drop=True)
        for index, position in enumerate(self._channels[: self._count]):
            frame[position] = np.where(
                self._by_row(replace[:, index], False),
                self._by_row(states[:, index], math.nan),
                cells.parse(table, position),
            )
            for suffix, values in extra.items():
                bands[table.name(position) + suffix] = self._by_row(values[:, index], math.nan)
        frame = self._finished(frame, bands, self._channels[self._count :])
        if self._blocks.any():  # the lines that parted the runs are not written
            frame.insert(frame.shape[1], "trajectory", self._blocks + 1, allow_duplicates=True)
        return frame

    def _finished(
        self, frame: pd.DataFrame, bands: dict[str, np.ndarray], numeric: list[int]
    ) -> pd.DataFrame:
        """With its header. Columns that were read as numbers will be written as numbers."""
        table = self._table
        names = [*map(table.name, frame), *bands]
        if self._time is not None and self._clock.epoch is None and not self._clock.spelling:
            numeric = [*numeric, self._time]
        whole = replace(table, frame=frame)
        numbers = {k: cells.parse(whole, k) for k in numeric}
        # A column that also holds words keeps its spelling, like those that were not read.
        numbers = {
            k: values
            for k, values in numbers.items()
            if not (np.isnan(values) & (cells.text(frame[k]) != "")).any()
        }
        for values in bands.values():
            frame[frame.shape[1]] = values
        frame = frame.set_axis(names, axis=1) if table.names else frame
        frame.attrs = {"numbers": numbers}
        return frame


def _bridge(times: np.ndarray, values: np.ndarray, at: np.ndarray) -> np.ndarray:
    """A control at its empty cells: held if it mostly stands still, and a spline if not."""
    from scipy.interpolate import CubicSpline

    if 2 * np.count_nonzero(np.diff(values)) < len(values):
        return values[np.maximum(np.searchsorted(times, at) - 1, 0)]
    return CubicSpline(times, values)(at)
