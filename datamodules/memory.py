"""Arrays in memory, put through the same checks and split as those in a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from datamodules.errors import InputError, require
from datamodules.file import FileData
from datamodules.readers.archive import Archive
from datamodules.readers.recording import Recording
from datamodules.readers.request import Request
from datamodules.readers.selection import Selection


def as_array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except ValueError as error:
        raise InputError(f"{name} must be one array; pad short trajectories with NaN") from error
    require(array.dtype.kind in "biuf", f"{name} must hold real numbers, not {array.dtype}")
    return array


class ArrayData(FileData):
    """See `lightning_modules.fit` for the layout."""

    def __init__(
        self,
        t: Any,
        y: Any,
        controls: Any = None,
        space: Mapping[str, Any] | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        times = as_array(t, "t")
        states = as_array(y, "y")
        axes = {name: as_array(x, name) for name, x in (space or {}).items()}
        grid = tuple(x.size for x in axes.values())
        if states.ndim == 1 or (grid and states.shape[-len(grid) :] == grid):
            states = states[..., None]
        lead = states.shape[:-1]
        require(
            times.ndim == 1 and lead in ((times.size, *grid), (times.size, *lead[1:2], *grid)),
            f"y has the shape {np.shape(y)}, but needs (len(t), [trajectories,] "
            f"{'*grid, ' * bool(grid)}states), with len(t) = {times.size}",
        )
        drive = np.empty((*lead, 0)) if controls is None else as_array(controls, "controls")
        drive = drive[..., None] if drive.shape == lead else drive
        require(
            drive.shape[:-1] == lead,
            f"the controls have the shape {np.shape(controls)}, but need that of y up to its last "
            f"axis, {lead}",
        )
        count = states.shape[-1]
        names = (
            [*_numbered("y", count), *_numbered("u", drive.shape[-1])] if names is None else names
        )
        channels = [*np.moveaxis(states, -1, 0), *np.moveaxis(drive, -1, 0)]
        require(
            len(names) == len(channels) == len({*names} - {"t", *axes}),
            f"names needs {len(channels)} distinct entries, other than t and the axes of space",
        )
        self._arrays = {"t": times, **axes, **dict(zip(names, channels, strict=True))}
        order = ["t", *["trajectory"] * (len(lead) - len(grid) - 1), *axes]
        super().__init__(
            "the arrays",
            "t",
            states=[*names[:count]],
            controls=[*names[count:]],
            space=[*axes],
            axes=order,
        )

    def read(self, paths: str | list[str], request: Request) -> list[Recording]:
        return [Selection(Archive(Path("the arrays"), self._arrays), request)]


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{k}" for k in range(count)]
