"""Generated states on disk, mapped into memory so that they may be larger than it."""

import hashlib
import math
import os
import shutil
import socket
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from datamodules import ranks
from datamodules.atomic import replacing
from datamodules.errors import require

# A writer adds a block every few seconds. One that has been silent this long was killed.
ABANDONED = 3600
# Bytes from which an array is read-only. A smaller one may be changed, in memory alone.
READ_ONLY = 2**30


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fieldfit"
    return Path(os.environ.get("FIELDFIT_CACHE") or home)


def check_room(size: int) -> None:
    require(
        size < shutil.disk_usage(folder()).free,
        f"these data need {size / 1e9:.3g} GB on disk, which {folder()} does not have; "
        "set FIELDFIT_CACHE to another folder",
    )


def cached(
    name: str,
    recipe: object,
    shape: tuple[int, ...],
    dtype: str,
    make: Callable[[Tensor], Tensor],
    most: int,
) -> Tensor:
    """The array with the rows `make(rows)`, which is asked for up to `most` at a time.

    `recipe` is all that determines it. Processes divide the rows, and need not share a disk.
    """
    digest = hashlib.sha256(repr((recipe, shape, dtype)).encode()).hexdigest()[:16]
    path = folder() / f"{name}-{digest}.bin"
    size = math.prod(shape) * np.dtype(dtype).itemsize

    lacking = ranks.gathered(not path.is_file() or path.stat().st_size != size)
    if any(lacking):
        parts = ranks.divided(
            lambda rows: make(rows).cpu().numpy().astype(dtype), ranks.blocks(shape[0], most)
        )
        if _writes(path, lacking):
            _write(path, size, parts)
        for _ in parts:  # the others do their share
            pass
        ranks.gathered(None)  # nobody goes on before the file is in place
    return _mapped(path, dtype, shape)


def _writes(path: Path, lacking: list[bool]) -> bool:
    """Whether this process is the first on its machine to lack the file."""
    places = ranks.gathered((socket.gethostname(), path))
    rank = ranks.place()[0]
    return rank == next(
        (k for k, place in enumerate(places) if place == places[rank] and lacking[k]), -1
    )


def _write(path: Path, size: int, parts: Iterable[np.ndarray]) -> None:
    for other in path.parent.glob(".*.partial.bin"):
        with suppress(OSError):  # another run may be at it too
            if other.stat().st_mtime < time.time() - ABANDONED:
                other.unlink()
    with replacing(path) as temporary, temporary.open("wb") as file:
        check_room(size)
        for part in parts:
            part.tofile(file)
        assert file.tell() == size


def _mapped(path: Path, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """A write to a read-only map would crash, but the system counts a writable one as memory."""
    mode: Literal["c", "r"] = "c" if path.stat().st_size < READ_ONLY else "r"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.memmap(path, dtype, mode, shape=shape))
