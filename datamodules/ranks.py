"""Divides work between the processes of a run, so that each ends up with every result.

All processes then hold the same numbers, and take the same decisions with no further word. Each
must make the same calls in the same order, and never from inside divided work.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, distributed

from solvers import threads

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU = torch.device("cpu")
_alone: list[bool] = []  # has an entry while this process works on its own


def place() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    if distributed.is_available() and distributed.is_initialized() and not _alone:
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def blocks(count: int, most: int | None = None, fewest: int = 1) -> tuple[Tensor, ...]:
    """The indices below `count`, in runs of up to `most`, and as many for each process.

    No process is brought in for fewer than `fewest` of them.
    """
    world = max(1, min(place()[1], count // fewest))
    rounds = 1 if most is None else -(-count // (max(1, most) * world))
    return torch.arange(count).tensor_split(max(1, min(count, rounds * world)))


def own_share(count: int) -> Tensor:
    """This process's indices below `count`. With too few to go round, some have the same one."""
    shares = blocks(count)
    return shares[place()[0] % len(shares)]


def gathered(value: Result, device: torch.device = CPU) -> list[Result]:
    """Every process's `value`, in the order of their ranks."""
    values: list[Any] = [None] * place()[1]
    if len(values) == 1:
        return [value]
    distributed.all_gather_object(values, move_data_to_device(value, CPU))
    return move_data_to_device(values, device)


def divided(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device = CPU
) -> Iterator[Result]:
    """`map(work, items)`, with each item worked on by one process."""
    rank, world = place()
    if world == 1 or len(items) == 1:
        yield from map(work, items)
        return
    for first in range(0, len(items), world):
        own = [work(item) for item in items[first : first + world][rank : rank + 1]]
        for results in gathered(own, device):
            yield from results


def candidates(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map(work, items)` over all processes and their threads, for items that are whole fits.

    Each is worked on as if there were one process. The results travel by pickle.
    """
    rank, world = place()
    if world == 1:
        return [*threads.mapped(work, items)]
    _alone.append(True)
    try:
        own = [*threads.mapped(work, items[rank::world])]
    finally:
        _alone.pop()
    shares: list[Any] = [None] * world
    distributed.all_gather_object(shares, own)
    return [shares[index % world][index // world] for index in range(len(items))]


def summed(
    work: Callable[[Tensor], Tensor],
    count: int,
    most: int,
    device: torch.device,
    mapped: Callable[..., Iterator[Tensor]] = map,
) -> Tensor:
    """The sum of `work(rows)` over the indices below `count`, up to `most` at a time."""

    def total(share: Tensor) -> Tensor:
        parts = mapped(work, share.split(max(1, most)))
        return sum(parts, next(parts))

    return torch.stack([*divided(total, blocks(count), device)]).sum(0)
