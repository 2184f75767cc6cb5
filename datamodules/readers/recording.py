"""A file's samples in order of trajectory and time, and their assembly into `Trajectories`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch

from datamodules import spill
from datamodules.errors import require
from datamodules.readers.request import check_size
from datamodules.trajectories import Names, Trajectories
from solvers.controls import SampledControl, from_samples
from solvers.spectral.seam import lines_of, period_of

Contents: TypeAlias = pd.DataFrame | dict[str, np.ndarray]

# The most rows that `--horizon` adds to a trajectory.
MOST_AHEAD = 10_000_000
# A ratio of roughness that noise alone does not give.
CLEARLY = 2.0


class Samples:
    """Trajectories one after another along the first axis of `times`, `states` and `controls`."""

    path: Path
    names: Names
    lengths: np.ndarray
    times: np.ndarray  # from each trajectory's origin
    states: np.ndarray
    controls: np.ndarray
    periods: tuple[float, ...] = ()
    coordinates: tuple[tuple[float, ...], ...] = ()

    def place(self, coordinates: dict[str, np.ndarray]) -> None:
        """Put the states on a grid with these axes."""
        for axis, (name, x) in enumerate(coordinates.items()):
            require(
                len(x) >= 3 and np.isfinite(x).all() and (np.diff(x) > 0).all(),
                f"{self.path}: the coordinate {name!r} must be 3 or more increasing values",
            )
            self.periods = (*self.periods, period_of(x, lines_of(self.states, axis)))
            self.coordinates = (*self.coordinates, tuple(x.tolist()))


class Recording(Samples, ABC):
    """A whole file's samples."""

    @abstractmethod
    def filled(
        self, states: np.ndarray, replace: np.ndarray, extra: dict[str, np.ndarray]
    ) -> Contents:
        """The file's contents, with `states` where `replace` is set, and `extra` by name suffix.

        All three have the shape of `self.states`.
        """


def elapsed(times: np.ndarray, states: np.ndarray, origin: float | None, path: Path) -> np.ndarray:
    """One trajectory's increasing times, from its origin, without the jitter of their rounding."""
    if origin is not None:
        require(
            origin <= times[0], f"{path}: --data.origin is after the first sample, at {times[0]:g}"
        )
    since = times - times[0]
    even = _evened(times, since)
    if even is not since and _roughness(even, states) > CLEARLY * _roughness(since, states):
        even = since  # the times only look rounded: the states were sampled right at them
    return even if origin is None else even + (times[0] - origin)


def _roughness(times: np.ndarray, states: np.ndarray) -> float:
    """The size of the first samples' third divided differences, which wrong times inflate."""
    times = times[:500]
    states = states[:500]
    values = states.reshape(len(times), -1)[:, :64].astype(np.float64)
    for order in (1, 2, 3):
        values = np.diff(values, axis=0) / (times[order:] - times[:-order])[:, None]
    return float(np.nansum(np.abs(values)))


def _evened(times: np.ndarray, since: np.ndarray) -> np.ndarray:
    """`since`, on an even grid if only the decimals saved in `times` keep it off one."""
    blocks = (since[k : k + 2**15 + 1] for k in range(0, len(since) - 1, 2**15))
    if len(times) < 4 or all(
        np.abs(np.diff(b) - since[1]).max() <= 1e-7 * since[1] for b in blocks
    ):
        return since
    if (times == np.round(times)).all():
        return since
    steps = np.diff(since)
    ends = np.concatenate([times[:20], times[-20:]])
    large = ends[np.abs(ends) >= 10 ** np.floor(np.log10(np.abs(ends).max()))]
    size = np.abs(large).max()
    unit = np.spacing(
        np.float32(size) if (large == large.astype(np.float32)).all() and len(large) > 4 else size
    )
    for power in 10.0 ** (np.floor(np.log10(since[-1] / len(times))) - np.arange(10)):
        if np.abs(
            large / power - np.round(large / power)
        ).max() < 1e-3 and power > 1e3 * np.spacing(size):
            unit = max(unit, power)
            break
    typical = np.median(steps[:10_000])
    counts = np.concatenate([[0], np.round(steps / typical).cumsum()])
    centred = counts - counts.mean()
    even = counts * (centred @ since / (centred @ centred))
    jitter = np.ptp(since - even)
    if (
        jitter > min(1.2 * unit + 8 * np.spacing(size), 0.4 * typical)
        or (np.diff(counts) < 1).any()
    ):
        return since
    return even


def on_disk(recordings: Iterable[Recording], size: int) -> list[Recording]:
    """Moves each one's values to a scratch file before the next is read. `size` is an estimate."""
    moved = []
    places = []
    with spill.scratch_file(size) as file:
        for recording in recordings:
            moved.append(recording)
            for name in ("states", "controls"):
                values = vars(recording).pop(name)
                file.seek(-file.tell() % 8, 1)
                places.append((recording, name, values.shape, values.dtype, file.tell()))
                values.tofile(file)
        whole = np.memmap(file, np.uint8, "r+")
    for recording, name, shape, dtype, offset in places:
        setattr(recording, name, np.ndarray(shape, dtype, whole, min(offset, len(whole))))
    return moved


def check_alike(recordings: Sequence[Samples]) -> None:
    first = recordings[0]
    for other in recordings[1:]:
        same = other.states.shape[1:] == first.states.shape[1:] and all(
            np.allclose(np.diff(own), np.diff(usual), rtol=1e-3, atol=0)
            for own, usual in zip(other.coordinates, first.coordinates, strict=True)
        )
        require(same, f"{other.path}: its grid or its states differ from those of {first.path}")


def assemble(recordings: list[Recording]) -> Trajectories:
    check_alike(recordings)
    first = recordings[0]
    lengths = np.concatenate([recording.lengths for recording in recordings])
    longest = int(lengths.max())
    size = len(lengths) * longest
    even = bool((lengths == longest).all())
    values = size * (first.states[0].size + first.controls[0].size + 1)
    check_size(first.path, values, streams=even and bool(first.periods))

    def padded(name: str) -> torch.Tensor:
        parts = [getattr(recording, name) for recording in recordings]
        flat = spill.joined(parts, 0)
        if even:
            shape = (len(lengths), longest, *flat.shape[1:])
            return torch.from_numpy(spill.contiguous(flat).reshape(shape))
        sample = np.minimum(np.arange(longest), lengths[:, None] - 1)
        values = flat[(lengths.cumsum() - lengths)[:, None] + sample]
        if name == "states":
            values[sample < np.arange(longest)] = np.nan
        return torch.from_numpy(values)

    times = padded("times")
    control = from_samples(times, padded("controls"), torch.from_numpy(lengths))
    if isinstance(control, SampledControl):  # its splines are held in memory
        check_size(first.path, size * first.controls[0].size)
    context = torch.zeros(len(lengths), dtype=torch.long)
    data = Trajectories(times, padded("states"), control, first.names, context, first.periods)
    return replace(data, coordinates=first.coordinates)


def times_ahead(times: np.ndarray, horizon: float, dt: float | None, path: Path) -> np.ndarray:
    """Times that go on from the last of `times` for `horizon`, at their latest step."""
    require(0 < horizon < np.inf, f"--horizon must be positive, not {horizon:g}")
    require(
        dt or len(times) > 1, f"{path}: --horizon needs two rows, or --data.dt, to know the step"
    )
    step = dt or float(np.median(np.diff(_evened(times, times - times[0]))[-11:]))
    count = max(1, int(horizon / step + 1e-6))
    require(
        count <= MOST_AHEAD, f"--horizon would add {count:,} rows, and the limit is {MOST_AHEAD:,}"
    )
    return times[-1] + step * np.arange(1, count + 1)
