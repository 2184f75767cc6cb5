"""A user's own files."""

import glob
import logging
import math
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from datamodules import spill
from datamodules.base import Splits, TrajectoryData
from datamodules.errors import InputError, require
from datamodules.readers import archive, typed
from datamodules.readers.long import LongRecording
from datamodules.readers.recording import Recording, assemble, on_disk
from datamodules.readers.request import Request
from datamodules.readers.selection import Selection
from datamodules.readers.sensors import SensorRecording
from datamodules.readers.tabular import TableRecording
from datamodules.readers.text import read_text
from datamodules.splitting import DEFAULT_SHARES, check_shares, split, stretches
from datamodules.trajectories import Trajectories

FEWEST_ROWS = 8
MOST_CHANNELS = 64


def _matching(pattern: str) -> list[Path]:
    found = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207
    return sorted(map(Path, found))


def find_files(paths: str | list[str]) -> list[Path]:
    """The files that names and globs stand for."""
    files = []
    for name in [paths] if isinstance(paths, str) else paths:
        require("://" not in name, f"{name}: URLs are not opened; download the file first")
        path = Path(name).expanduser()
        require(
            not path.is_dir(),
            f"{name} is a folder; name a file, or a glob such as '{path / '*.csv'}'",
        )
        found = [path] if path.exists() else _matching(name)
        require(found, f"{name}: there is no such file")
        files += found
    return files


def _read_file(path: Path, request: Request) -> Recording:
    if request.positions:
        return SensorRecording(_read_file(path, replace(request, space=(), positions=())), request)
    suffix = path.suffix.lower()
    if suffix in archive.SUFFIXES:
        return Selection(archive.Archive(path, streams=request.streams), request)
    require(
        not request.space,
        f"{path}: a table is a field only with --data.positions, one for each state column",
    )
    if suffix in typed.SPREADSHEETS:
        table = typed.read_spreadsheet(path, request)
    else:
        table = (typed.read_parquet if suffix in typed.PARQUET else read_text)(path, request)
    return (LongRecording if request.long else TableRecording)(table, request)


def _listed(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)


def _slice(rows: str | None) -> slice | None:
    if rows is None:
        return None
    bounds = re.fullmatch(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*", rows)
    if bounds is None:
        raise InputError(f"--data.rows must be A:B, as in 100:500 or :500, not {rows!r}")
    return slice(*(None if bound is None else int(bound) for bound in bounds.groups()))


def _check_positions(request: Request) -> None:
    if count := len(request.positions):
        require(
            len(request.states) % count == 0,
            f"--data.positions has {count} entries, and --data.states {len(request.states)}; "
            "name a column for each position, one field after another",
        )
        require(len(request.space) <= 1, "with --data.positions, --data.space names their one axis")


def _complete(data: Trajectories, path: object) -> Trajectories:
    """A field's stretches of whole snapshots, as trajectories."""
    whole = torch.stack([part.isfinite().flatten(1).all(1) for part in data.states])
    if not (lacking := int(data.lengths.sum() - whole.sum())):
        return data
    rows, starts, ends = stretches(whole)
    long = ends - starts >= FEWEST_ROWS
    require(
        long.any(),
        f"{path}: a field needs {FEWEST_ROWS} snapshots in a row that have no NaN or empty cell",
    )
    note = "Note: %d snapshots have empty cells, so the stretches between them are fitted."
    logging.getLogger(__name__).warning(note, lacking)
    return data.cut(rows[long], starts[long], ends[long])


class FileData(TrajectoryData):
    def __init__(
        self,
        path: str | list[str] | None = None,
        time: int | str | None = None,
        dt: float | None = None,
        states: list[int | str] | int | str | None = None,
        controls: list[int | str] | int | str | None = None,
        trajectory: int | str | None = None,
        space: list[str] | str | None = None,
        axes: list[str] | str | None = None,
        rows: str | None = None,
        origin: float | str | None = None,
        date_format: str | None = None,
        split: list[float] | None = None,
        test_path: str | list[str] | None = None,
        context: int | None = None,
        long: list[int | str] | None = None,
        positions: list[float] | None = None,
    ) -> None:
        """Trajectories from tables (text, xlsx, Parquet) or arrays (npz, mat, HDF5, NetCDF).

        Args:
            path: A file, or a list or glob of files.
            time: The column or array of times, as numbers or dates.
            dt: A fixed time step, where there is no time column.
            states: Columns or arrays, by name, or by position from 0.
            controls: Likewise, the known inputs.
            trajectory: The column that tells trajectories apart.
            space: The coordinate arrays of a grid, which make it a PDE.
            axes: The state arrays' axes in order, where their lengths do not tell.
            rows: A:B, to use only these data rows, as a Python slice.
            origin: When a fractional system's memory starts. By default, at the first sample.
            date_format: A strptime format, where the times' spelling could mean two things.
            split: The shares for training, validation and test.
            test_path: Files to test on.
            context: For test and predict, the number of leading rows that are history.
            long: A long table's column of names and its column of values.
            positions: Where each state column was measured, which makes them a field.
        """
        super().__init__()
        require(path, "name the file with --data.path")
        require(
            states is not None and states != [], "name the states with --data.states, as in [x,y]"
        )
        require((time is None) != (dt is None), "give either --data.time or --data.dt")
        require(dt is None or 0 < dt < math.inf, f"--data.dt must be positive, not {dt}")
        require(context is None or context >= 1, f"--data.context must be 1 or more, not {context}")
        require(
            long is None or len(long) == 2,
            "--data.long takes the column of names and the column of values, as in [name,value]",
        )
        if split is not None:
            check_shares(split)
        self.path = path or ""
        self.test_path = test_path
        self.context = context
        self.horizon: float | str | None = None
        self.shares = DEFAULT_SHARES if split is None else tuple(split)
        self.request = Request(
            _listed(states),
            _listed(controls),
            time,
            None if dt is None else float(dt),
            trajectory,
            _listed(space),
            _listed(axes),
            _slice(rows),
            origin,
            date_format,
            _listed(long),
            tuple(map(float, positions or ())),
        )
        _check_positions(self.request)

    def inputs(self) -> list[Path]:
        """Every file that an output must not replace."""
        names = [self.path, self.test_path or []]
        flat = [name for each in names for name in ([each] if isinstance(each, str) else each)]
        return [path for name in flat for path in (Path(name).expanduser(), *_matching(name))]

    def read(self, paths: str | list[str], request: Request) -> list[Recording]:
        files = find_files(paths)
        recordings = (_read_file(path, request) for path in files)
        size = sum(path.stat().st_size for path in files)
        crowded = request.streams and len(files) > 1 and size > spill.LARGE
        return on_disk(recordings, size) if crowded else [*recordings]

    def make_splits(self) -> Splits:
        if self.shares[1] == 1:
            data = self._scored(self.path, self.request)
            return Splits(data, data)
        require(self.shares[0] > 0, "--data.split leaves nothing to train on")
        return self._split()[0]

    def test_sets(self) -> list[Trajectories]:
        if self.test_path:
            return [self._scored(self.test_path, replace(self.request, rows=None))]
        if 0 < self.shares[2] < 1 and (test := self._split()[1]) is not None:
            return [replace(test, context=test.context.clamp(min=self.context or 0))]
        return [self._scored(self.path, self.request)]

    def _split(self) -> tuple[Splits, Trajectories | None]:
        data = assemble(self.read(self.path, self.request))
        channels = len(data.names.states) + len(data.names.controls)
        require(
            channels <= MOST_CHANNELS,
            f"{channels} states and controls: the limit is {MOST_CHANNELS}",
        )
        data = _complete(data, self.path) if data.grid else data
        lengths = data.lengths
        seen = (data.index < lengths[:, None])[..., None] if data.grid else data.mask
        count, state = map(int, seen.count_nonzero(1)[lengths >= 2].sum(0).min(0))
        require(
            count >= FEWEST_ROWS,
            f"{self.path}: too few rows: {data.names.states[state]!r} has {count} usable values, "
            f"and a fit needs {FEWEST_ROWS}",
        )
        return split(data.take(torch.nonzero(lengths >= 2)[:, 0]), self.shares)

    @cached_property
    def recordings(self) -> list[Recording]:
        """The files to predict, whole."""
        request = replace(self.request, trajectory_optional=True, keep=True, horizon=self.horizon)
        return self.read(self.path, request)

    @cached_property
    def to_predict(self) -> Trajectories:
        """Each trajectory's history runs to its last measured row, and may have empty cells."""
        data = assemble(self.recordings)
        allowed = data.index < (self.context or data.times.shape[1])
        complete = data.mask.flatten(2).all(-1) & allowed
        # A field goes on from a whole snapshot. Later rows may hold its measured walls.
        measured = complete if data.grid else data.mask.flatten(2).any(-1) & allowed
        require(measured[:, 0].all(), f"{self.path}: a trajectory has no state to start from")
        context = (measured * (data.index + 1)).amax(1)
        require(
            (complete.sum(1) < data.lengths).any(),
            f"{self.path}: every row has its states, so there is nothing to predict; "
            "empty the cells to fill, or give --data.context N or --horizon T",
        )
        return replace(data, context=context)

    def predict_dataloader(self) -> DataLoader:
        return self.loader([self.to_predict])

    def _scored(self, paths: str | list[str], request: Request) -> Trajectories:
        """All of these files, with `context` rows of history."""
        data = assemble(self.read(paths, replace(request, trajectory_optional=True)))
        require(
            int(data.lengths.max()) > max(1, self.context or 0),
            f"{paths}: too few rows: none is left to score after the history",
        )
        return replace(data, context=data.lengths.clamp(max=self.context or 0))
