"""Arrays that may be larger than memory. They live in nameless files, which go with the process."""

import math
import tempfile
from collections.abc import Iterable
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from datamodules.cache import check_room, folder

# Bytes from which an array goes to disk.
LARGE = 2**29


def is_large(shape: Iterable[int], dtype: DTypeLike) -> bool:
    return math.prod(shape) * np.dtype(dtype).itemsize > LARGE


def scratch_file(size: int) -> IO[bytes]:
    folder().mkdir(parents=True, exist_ok=True)
    check_room(size)
    return tempfile.TemporaryFile(dir=folder())


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    if not is_large(shape, dtype):
        return np.empty(shape, dtype)
    with scratch_file(math.prod(shape) * np.dtype(dtype).itemsize) as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def contiguous(values: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """`values` itself, if it is in C order, writable and of this type. Otherwise a copy that is."""
    dtype = values.dtype if dtype is None else dtype
    if values.flags.c_contiguous and values.flags.writeable and values.dtype == dtype:
        return values
    copy = empty(values.shape, dtype)
    copy[...] = values
    return copy


def joined(parts: list[np.ndarray], axis: int) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(
        parts, axis, out=empty(tuple(shape), np.result_type(*{p.dtype for p in parts}))
    )
