"""`Trajectories`, the one data type that every source produces and every model takes."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from datamodules import spill
from solvers.controls import Control


class Names(NamedTuple):
    states: tuple[str, ...]
    controls: tuple[str, ...] = ()
    space: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trajectories:
    """A batch of sampled trajectories.

    Attributes:
        times: (trajectories, samples), float64, counted from each trajectory's origin. A shorter
            trajectory is padded by repeating its last time.
        states: (trajectories, samples, *grid, states), NaN where nothing was observed.
        control: Gives the controls at any of these times.
        names: Of the states, the controls and the grid's axes.
        context: (trajectories,): leading samples that are history, and are not scored. With
            none, the first sample is the start and is scored too.
        periods: Along each axis of the grid, if the field is periodic there.
        label: Tells one test set from another.
        coordinates: Of the grid's points. Without them, they are even and leave out a period's end.
    """

    times: Tensor
    states: Tensor
    control: Control
    names: Names
    context: Tensor
    periods: tuple[float, ...] = ()
    label: str = ""
    coordinates: tuple[tuple[float, ...], ...] = ()

    def __len__(self) -> int:
        return len(self.times)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.states.shape[2:-1])

    @property
    def lengths(self) -> Tensor:
        return (
            1 + torch.searchsorted(self.times.contiguous(), self.times[:, -1:].contiguous())[:, 0]
        )

    @property
    def mask(self) -> Tensor:
        """Which states were observed."""
        return self.states.isfinite()

    @property
    def index(self) -> Tensor:
        """The samples' numbers, as (1, samples)."""
        return torch.arange(self.times.shape[1], device=self.times.device)[None]

    def per_sample(self, values: Tensor) -> Tensor:
        """(trajectories, samples), with axes added so that it broadcasts against the states."""
        return values.view(*values.shape, *[1] * (self.states.ndim - 2))

    def take(self, rows: Tensor) -> Self:
        """These trajectories. A run of consecutive ones shares its memory with the whole."""
        consecutive = len(rows) > 0 and bool((rows.diff() == 1).all())
        where = slice(int(rows[0]), int(rows[-1]) + 1) if consecutive else rows
        shape = (len(rows), *self.states.shape[1:])
        kind = f"f{self.states.element_size()}"
        if not consecutive and self.states.is_cpu and spill.is_large(shape, kind):
            states = torch.from_numpy(spill.empty(shape, kind))
            torch.index_select(self.states, 0, rows, out=states)
        else:
            states = self.states[where]
        return replace(
            self,
            times=self.times[where],
            states=states,
            control=self.control.take(rows),
            context=self.context[where],
        )

    def cut(self, rows: Tensor, starts: Tensor, ends: Tensor, context: Tensor | int = 0) -> Self:
        """Samples `starts[k]` to `ends[k]`, the end excluded, of trajectory `rows[k]`."""
        rows = rows.to(starts.device)
        samples = starts[:, None] + self.index[:, : int((ends - starts).max())]
        padding = samples >= ends[:, None]
        samples = samples.minimum(ends[:, None] - 1)
        states = self.states[rows[:, None], samples]
        return replace(
            self,
            times=self.times[rows[:, None], samples],
            states=states.masked_fill_(self.per_sample(padding), torch.nan),
            control=self.control.take(rows),
            context=torch.zeros_like(rows) + context,
        )

    def until(self, ends: Tensor, context: Tensor | int = 0) -> Self:
        """The first `ends[k]` samples of each trajectory."""
        if bool((ends == ends[0]).all()):  # then nothing needs to be copied
            times, states = (part[:, : int(ends[0])] for part in (self.times, self.states))
            return replace(
                self, times=times, states=states, context=torch.zeros_like(ends) + context
            )
        rows = torch.arange(len(self), device=ends.device)
        return self.cut(rows, torch.zeros_like(rows), ends, context)

    def history(self) -> Self:
        """All that a forecast may know of the states: the context, or else the first sample."""
        return self.until(self.context.clamp(min=1))

    def windows(self, length: int, overlap: int, most: int, first: Tensor | None = None) -> Self:
        """Up to `most` stretches of up to `length` samples, spread over everything from `first` on.

        The first `overlap` samples of each are its history, and the end of the stretch before it.
        """
        lengths = self.lengths
        first = torch.zeros_like(lengths) if first is None else first
        fresh = (lengths - first - overlap).clamp(min=0)
        counts = -(-fresh // (length - overlap))
        rows = torch.repeat_interleave(counts)
        place = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
        keep = evenly(len(rows), most).to(rows.device)
        rows = rows[keep]
        place = place[keep]
        starts, ends = (first[rows] + fresh[rows] * k // counts[rows] for k in (place, place + 1))
        return self.cut(rows, starts, ends + overlap, overlap)

    def to(self, device: torch.device) -> Self:
        times, states, context = (x.to(device) for x in (self.times, self.states, self.context))
        control = self.control.to(device)
        return replace(self, times=times, states=states, control=control, context=context)


def evenly(count: int, most: int) -> Tensor:
    """Up to `most` of the indices below `count`, evenly spread."""
    kept = min(count, most)
    return (2 * torch.arange(kept) + 1) * count // max(1, 2 * kept)
