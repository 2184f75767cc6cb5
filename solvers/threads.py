"""Spreads work that releases the GIL over as many threads as torch may use."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

# About 0.1 ms of work, in operations, below which a thread costs more than it saves.
WORTH_A_THREAD = 200_000
_state = threading.local()


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """For each process its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, initializer=setattr, initargs=(_state, "inside", True))


def count() -> int:
    """The threads at hand, which inside one of them is just that."""
    return 1 if getattr(_state, "inside", False) else torch.get_num_threads()


def mapped(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map(work, items)`. Only a few results wait at a time, since they may be large."""
    threads = count()
    if threads == 1 or len(items) == 1:
        yield from map(work, items)
        return
    waiting: deque[Future[Result]] = deque()
    for item in items:
        waiting.append(_pool(threads, os.getpid()).submit(work, item))
        if len(waiting) > 2 * threads:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def strided(work: Callable[[int, int], None], indices: int, operations: float) -> None:
    """Call `work(first, stride)`, so that each of so many indices is worked on once."""
    stride = max(1, min(count(), indices, int(operations / WORTH_A_THREAD)))
    for _ in mapped(lambda first: work(first, stride), range(stride)):
        pass
