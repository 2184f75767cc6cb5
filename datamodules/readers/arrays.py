"""A file's named arrays as trajectories, on a grid if it has one."""

import itertools
import math

import numpy as np
import pandas as pd

from datamodules import spill
from datamodules.errors import InputError, require
from datamodules.readers.archive import Archive
from datamodules.readers.axes import NAMED, RUN, STATE, TIME, Arrangement, arrange, named_roles
from datamodules.readers.clock import Clock
from datamodules.readers.matlab import suffixed
from datamodules.readers.recording import Samples, elapsed, times_ahead
from datamodules.readers.request import Request, check_size
from datamodules.trajectories import Names


class ArrayRecording(Samples):
    def __init__(self, archive: Archive, request: Request, listed: bool = False) -> None:
        """Arrays that are `listed`, in the cells of a list, hold one trajectory each."""
        require(len(request.space) <= 3, "--data.space takes up to three coordinates")
        self.path = archive.path
        self._archive = archive
        self._request = request
        self._order = [RUN, TIME, *request.space, STATE]
        self._arranged: dict[str, Arrangement] = {}
        coordinates = {name: self._vector(archive.resolve(name)) for name in request.space}
        self._lengths = {name: len(x) for name, x in coordinates.items()}
        self._twins = {
            frozenset((a, b))
            for a, b in itertools.combinations(coordinates, 2)
            if np.array_equal(coordinates[a], coordinates[b])
        }
        self._time_name = None if request.time is None else archive.resolve(request.time)
        times = None if self._time_name is None else self._vector(self._time_name)
        if times is not None:
            self._lengths[TIME] = len(times)
        self._state_names = [archive.resolve(name) for name in request.states]
        self._control_names = [archive.resolve(name) for name in request.controls]
        self._components = listed or self._is_matlab_solution()
        self._short = archive.short(self._state_names + self._control_names)
        states, state_names = self._gather(self._state_names, complete=True)
        controls, control_names = self._gather(self._control_names, complete=False)
        self.names = Names(state_names, control_names, request.space)
        if times is None:
            times = np.arange(states.shape[1]) * (request.dt or 1.0)
        self._samples = self._choose_samples(times)
        self._clock, states, controls = (
            times[self._samples],
            *(x[:, self._samples] for x in (states, controls)),
        )
        self._store(states, controls)
        self.place(coordinates)

    def _is_matlab_solution(self) -> bool:
        """MATLAB's solvers and Simulink give all states as one matrix, with a column for each."""
        shape, *others = (
            self._archive.stored[name].shape for name in self._state_names + self._control_names
        )
        signals = all(math.prod(other) == max(shape, default=0) for other in others)
        lone = len(self._state_names) == 1 and not self._request.space
        return self.path.suffix.lower() == ".mat" and lone and signals

    def _named_axes(self, name: str) -> tuple[str | None, ...]:
        """The roles that the array's dimension names give its axes, if the coordinates have any."""
        archive = self._archive
        coordinates = {space: archive.resolve(space) for space in self._request.space}
        coordinates |= {TIME: self._time_name} if self._time_name else {}
        known = {archive.stored[other].dimensions: role for role, other in coordinates.items()}
        if any(len(dimensions) != 1 for dimensions in known) or len(known) < len(coordinates):
            return ()
        return tuple(
            known.get((dimension,)) or NAMED.get(dimension.rsplit("/", 1)[-1].casefold())
            for dimension in archive.stored[name].dimensions
        )

    def _vector(self, name: str) -> np.ndarray:
        values = self._archive.real(name).astype(np.float64).squeeze()
        if values.ndim == 2:  # a copy for each trajectory, or a meshgrid
            values = next((v[0] for v in (values, values.T) if (v == v[0]).all()), values)
        require(
            values.ndim <= 1 and np.isfinite(values).all(),
            f"{self.path}: array {name!r} must be one finite vector",
        )
        return np.atleast_1d(values)

    def _gather(self, names: list[str], complete: bool) -> tuple[np.ndarray, tuple[str, ...]]:
        """The arrays as (trajectories, samples, *grid, channels), and the channels' names."""
        request = self._request
        parts = []
        labels = []
        given = named_roles(request.axes, request.time, request.space)
        for name in names:
            values = self._archive.real(name)
            alone = complete and len(names) == 1 and not request.space and not request.controls
            named = () if given else self._named_axes(name)
            named = named if self._time_name or TIME in named else ()
            arranged = arrange(
                self.path,
                name,
                values.shape,
                self._lengths,
                given or tuple(role or RUN for role in named),
                self._twins,
                complete=complete,
                alone=alone and not (given or self._components or RUN in named),
                components=self._components,
            )
            values = arranged.to_standard(values, self._order)
            if complete:
                self._lengths |= {RUN: values.shape[0], TIME: values.shape[1]}
            self._arranged[name] = arranged
            short = self._short[name]
            count = values.shape[-1]
            labels += [short] if count == 1 else [f"{short}{k}" for k in range(count)]
            parts.append(values)
        shape = [self._lengths[role] for role in self._order[:-1]]
        check_size(self.path, int(np.prod(shape)) * len(labels), request.streams)
        check_size(self.path, int(np.prod(shape[1:])) * len(labels))  # one trajectory
        parts = [np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts] or [
            np.empty((*shape, 0))
        ]
        return spill.joined(parts, -1), tuple(labels)

    def _choose_samples(self, times: np.ndarray) -> slice:
        first, end, _ = (self._request.rows or slice(None)).indices(len(times))
        require(first < end, f"{self.path}: --data.rows leaves no samples")
        steps = np.diff(times[first:end])
        if len(steps) and (steps < 0).all():
            return slice(end - 1, first - 1 if first else None, -1)
        if not (steps > 0).all():
            index = first + int((steps <= 0).argmax()) + 1
            raise InputError(
                f"{self.path}: array {self._time_name!r} repeats a time or goes back, "
                f"at index {index}"
            )
        return slice(first, end)

    def _store(self, states: np.ndarray, controls: np.ndarray) -> None:
        request = self._request
        if np.isnan(controls.min(initial=0)):
            where = np.argwhere(np.isnan(controls))[0]
            raise InputError(
                f"{self.path}: the control {self.names.controls[where[-1]]!r} is missing at "
                f"sample {where[1]}; fill it in"
            )
        since = self._archive.stored[self._time_name].since if self._time_name else ""
        clock = Clock(
            self._clock, pd.to_datetime(since, utc=True, errors="coerce") if since else None
        )
        if request.horizon is not None:
            ahead = times_ahead(
                self._clock, clock.span(request.horizon, "--horizon"), request.dt, self.path
            )
            check_size(self.path, states[:, 0].size * (len(self._clock) + len(ahead)))
            self._clock = np.concatenate([self._clock, ahead])
            padding = [(0, 0), (0, len(ahead)), *[(0, 0)] * (states.ndim - 2)]
            states, controls = (
                np.pad(x, padding, constant_values=np.nan) for x in (states, controls)
            )
        origin = None if request.origin is None else clock.instant(request.origin, "--data.origin")
        self.lengths = np.full(len(states), len(self._clock))
        self.times = np.tile(elapsed(self._clock, states[0], origin, self.path), len(states))
        states = states if request.space else states.astype(np.float64)
        self.states, self.controls = (
            spill.contiguous(x).reshape(len(self.times), *x.shape[2:]) for x in (states, controls)
        )

    def _as_saved(
        self, values: np.ndarray, names: list[str], suffix: str = ""
    ) -> dict[str, np.ndarray]:
        """Channels shaped like `self.states`, as arrays with the file's names and axes."""
        values = values.reshape(len(self.lengths), len(self._clock), *values.shape[1:])
        values = values[:, :: self._samples.step or 1]
        arrays = {}
        for name in names:
            shape, roles = self._arranged[name]
            if TIME not in roles and names is self._state_names:  # one snapshot, now extended
                shape = (0, *(size for size in shape if size > 1))
                roles = (TIME, *roles)
            count = (
                [size for size in shape if size != 1][roles.index(STATE)] if STATE in roles else 1
            )
            arrays[suffixed(name, suffix)] = Arrangement(shape, roles).restore(
                values[..., :count], self._order
            )
            values = values[..., count:]
        return arrays

    def changed(
        self, states: np.ndarray, replace: np.ndarray, extra: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        states = np.where(replace, states, self.states).astype(self.states.dtype)
        arrays = self._as_saved(states, self._state_names) | self._as_saved(
            self.controls, self._control_names
        )
        for suffix, values in extra.items():
            arrays |= self._as_saved(values, self._state_names, suffix)
        if self._time_name is not None:
            shape = self._archive.stored[self._time_name].shape
            times = self._clock[:: self._samples.step or 1]
            if math.prod(shape) != len(times) or self._request.rows:
                column = len(shape) == 2 and shape[1] == 1
                arrays[self._time_name] = times[:, None] if column else times
        return arrays
