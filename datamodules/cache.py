"""Generated states on disk, mapped into memory so that they may be larger than it."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from datamodules.atomic import replacing


def cached(
    name: str,
    recipe: object,
    shape: tuple[int, ...],
    dtype: str,
    make: Callable[[], Iterable[Tensor]],
) -> Tensor:
    """The array that `make` yields in blocks of rows. `recipe` is all that determines it."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fieldfit"
    digest = hashlib.sha256(repr((recipe, shape, dtype)).encode()).hexdigest()[:16]
    path = Path(os.environ.get("FIELDFIT_CACHE") or home) / f"{name}-{digest}.bin"
    if not path.is_file() or path.stat().st_size != math.prod(shape) * np.dtype(dtype).itemsize:
        with replacing(path) as temporary, temporary.open("wb") as file:
            for block in make():
                block.cpu().numpy().astype(dtype).tofile(file)
    return torch.from_numpy(np.memmap(path, dtype, mode="c", shape=shape))
