"""An array in a file, before it is loaded."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Stored(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    dimensions: tuple[str, ...] = ()  # the axes' names, where the file has them
    since: str = ""  # for dates, the one from which they count seconds
    unreadable: str = ""  # what it is instead of an array


def in_memory(values: np.ndarray) -> Stored:
    return Stored(values.shape, values.view)


def unreadable(what: str) -> Stored:
    return Stored((), lambda: np.empty(0), unreadable=what)
