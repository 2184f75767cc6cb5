"""Finds what was asked for among a file's arrays: whole ones, a matrix's columns, or lists."""

import logging
import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from datamodules import spill
from datamodules.errors import InputError, require
from datamodules.readers.archive import Archive
from datamodules.readers.arrays import ArrayRecording
from datamodules.readers.matlab import suffixed
from datamodules.readers.recording import Recording, check_alike
from datamodules.readers.request import Column, Request
from datamodules.readers.table import Table
from datamodules.readers.tabular import TableRecording

# An array, or a list of them, and a column of it.
Source = tuple[str, int | None]


class Selection(Recording):
    """One part for each cell of a list, or else a single part."""

    def __init__(self, archive: Archive, request: Request) -> None:
        self.path = archive.path
        require(not request.long, f"{self.path}: --data.long is for tables, not for arrays")
        sources = {column: _source(archive, column) for column in request.numeric}
        positions = any(position is not None for _, position in sources.values())
        vectors = all(archive.rank(name) == 1 for name, _ in sources.values())
        run = request.trajectory if positions or vectors else None
        if run is not None and (
            archive.find(run) or not (request.trajectory_optional and isinstance(run, str))
        ):
            sources[run] = _source(archive, run)
        tabular = (positions or run in sources) and not request.space
        lists = {name: archive.members(name) for name, _ in sources.values()}
        self._check_lists(lists, None if request.time is None else sources[request.time][0])
        listed = any(members != [name] for name, members in lists.items())
        parts: list[ArrayRecording | Columns] = []
        for index in range(max(map(len, lists.values()))):
            chosen = {
                column: (lists[name][index % len(lists[name])], position)
                for column, (name, position) in sources.items()
            }
            parts.append(
                Columns(archive, request, chosen)
                if tabular
                else ArrayRecording(archive, _renamed(request, _whole(archive, chosen)), listed)
            )
        check_alike(parts)
        self.names = parts[0].names
        self.periods = parts[0].periods
        self.coordinates = parts[0].coordinates
        for name in ("lengths", "times", "states", "controls"):
            setattr(self, name, spill.joined([getattr(part, name) for part in parts], 0))
        if request.keep:  # otherwise their memory is freed
            self._archive = archive
            self._parts = parts

    def _check_lists(self, lists: dict[str, list[str]], time: str | None) -> None:
        counts = {name: len(members) for name, members in lists.items() if len(members) > 1}
        require(
            len(set(counts.values())) <= 1,
            f"{self.path}: the lists of trajectories differ in length: {counts}",
        )
        for name in counts:
            require(
                time in (None, *counts) or ")." not in lists[name][0],
                f"{self.path}: {name!r} is in an array of structs that share one time; name each "
                f"one that you want, as in {lists[name][0]!r}",
            )

    def filled(
        self, states: np.ndarray, replace: np.ndarray, extra: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        changed: dict[str, np.ndarray] = {}
        ends = np.cumsum([len(part.times) for part in self._parts])[:-1]
        pieces = (np.split(values, ends) for values in (states, replace, *extra.values()))
        for part, own, where, *bands in zip(self._parts, *pieces, strict=True):
            changed |= part.changed(own, where, dict(zip(extra, bands, strict=True)))
        kept = {}
        for name, stored in self._archive.stored.items():
            if stored.unreadable:
                note = "Note: %r is %s, and is left out of the output."
                logging.getLogger(__name__).warning(note, name, stored.unreadable)
            else:
                kept[name] = changed[name] if name in changed else self._archive.raw(name)
        return kept | changed


def _source(archive: Archive, column: Column) -> Source:
    """`y2` is column 2 of the matrix `y`, and a plain position is in the file's only matrix."""
    if (name := archive.find(column)) is not None:
        return name, None
    if isinstance(column, int):
        matrices = [name for name in archive.lists if archive.rank(name) == 2]
        if len(matrices) != 1:
            raise InputError(
                f"{archive.path}: a position needs a file with one matrix, and this has "
                f"{len(matrices)}; name the array, or its column as in "
                f"{(matrices or ['y'])[0]}{column}"
            )
        return matrices[0], column
    for cut in range(len(column) - 1, 0, -1):
        name = archive.find(column[:cut]) if re.fullmatch("[0-9]+", column[cut:]) else None
        if name is not None and archive.rank(name) == 2:
            return name, int(column[cut:])
    return archive.resolve(column), None


def _whole(archive: Archive, chosen: dict[Column, Source]) -> dict[Column, str]:
    for column, (_, position) in chosen.items():
        require(position is None, f"{archive.path}: {column!r} must be a whole array, on a grid")
    return {column: name for column, (name, _) in chosen.items()}


def _renamed(request: Request, names: dict[Column, str]) -> Request:
    return replace(
        request,
        time=None if request.time is None else names[request.time],
        trajectory=None if request.trajectory is None else names.get(request.trajectory),
        states=tuple(names[column] for column in request.states),
        controls=tuple(names[column] for column in request.controls),
    )


class Columns(TableRecording):
    """Matrices and vectors side by side, as a table."""

    def __init__(self, archive: Archive, request: Request, chosen: dict[Column, Source]) -> None:
        path = archive.path
        used = list(dict.fromkeys(name for name, _ in chosen.values()))
        short = archive.short(used)
        self._shapes = {name: archive.stored[name].shape for name in used}
        self._sources: dict[str, Source] = {}
        columns = []
        names = {}
        for name in used:
            values = np.atleast_1d(archive.real(name).squeeze())
            for position, column in enumerate(values.T) if values.ndim > 1 else [(None, values)]:
                self._sources[f"{short[name]}{'' if position is None else position}"] = (
                    name,
                    position,
                )
                columns.append(column)
        for column, (name, position) in chosen.items():
            names[column] = short[name] + ("" if position is None else str(position))
            require(
                names[column] in self._sources,
                f"{path}: array {name!r}, of shape {self._shapes[name]}, has no column {column!r}; "
                f"its columns are {short[name]}0, {short[name]}1 and so on",
            )
        require(
            len({values.shape for values in columns}) == 1 and len(columns) == len(self._sources),
            f"{path}: these arrays do not form a table: {self._shapes}",
        )
        frame = pd.DataFrame(dict(enumerate(columns)), range(1, len(columns[0]) + 1))
        super().__init__(Table(path, frame, list(self._sources)), _renamed(request, names))

    def changed(
        self, states: np.ndarray, replace: np.ndarray, extra: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        frame = self.filled(states, replace, extra)
        arrays = {}
        for name, shape in self._shapes.items():
            own = [label for label, source in self._sources.items() if source[0] == name]
            row = len(shape) == 2 and shape[0] == 1
            form = (1, -1) if row else (-1, math.prod(shape[1:])) if shape[1:] else (-1,)
            arrays[name] = frame[own].to_numpy(np.float64).reshape(form)
        for label in self.names.states:
            name, position = self._sources[label]
            for suffix in extra:
                band = suffixed(name, ("" if position is None else str(position)) + suffix)
                arrays[band] = frame[label + suffix].to_numpy()[:, None]
        return arrays
