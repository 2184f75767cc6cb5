"""Parameters: named blocks of numbers, which know nothing of what they are for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


class Block(NamedTuple):
    """Vectors of one length. The prior is a normal one, about `centre`."""

    values: np.ndarray
    free: np.ndarray
    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    precision: np.ndarray

    @classmethod
    def of(
        cls,
        values: Any,
        free: Any = True,
        low: Any = -math.inf,
        high: Any = math.inf,
        centre: Any = 0.0,
        precision: Any = 0.0,
    ) -> "Block":
        """With copies that cannot be written to."""
        parts = [np.empty(len(values), bool if k == 1 else float) for k in range(len(cls._fields))]
        for part, given in zip(parts, (values, free, low, high, centre, precision), strict=True):
            part[:] = given
            part.flags.writeable = False
        return cls(*parts)


@dataclass(frozen=True, eq=False)
class Parameters:
    blocks: Mapping[str, Block] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Block:
        return self.blocks.get(name) or Block.of([])

    @cached_property
    def flat(self) -> Block:
        """All of the blocks, one after another."""
        return Block(*map(np.concatenate, zip(Block.of([]), *self.blocks.values(), strict=True)))

    @cached_property
    def layout(self) -> tuple[tuple[str, int, int], ...]:
        """Each block's name, and where it begins and ends in `flat`."""
        ends = np.cumsum([0, *(len(block.values) for block in self.blocks.values())]).tolist()
        return tuple(zip(self.blocks, ends, ends[1:], strict=False))

    @property
    def vector(self) -> np.ndarray:
        """The free values."""
        return self.flat.values[self.flat.free]

    def among_free(self, *names: str) -> np.ndarray:
        """Which entries of `vector` are from these blocks."""
        marks = np.zeros_like(self.flat.free)
        for name, start, end in self.layout:
            marks[start:end] = name in names
        return marks[self.flat.free]

    def with_vector(self, vector: np.ndarray) -> "Parameters":
        values = self.flat.values.copy()
        values[self.flat.free] = vector
        values.flags.writeable = False
        return Parameters(
            {name: self[name]._replace(values=values[a:b]) for name, a, b in self.layout}
        )

    def with_block(self, name: str, block: Block | None) -> "Parameters":
        """None takes it out."""
        blocks = {**self.blocks, name: block}
        return Parameters({name: block for name, block in blocks.items() if block is not None})

    def changed(self, name: str, **fields: Any) -> "Parameters":
        return self.with_block(name, Block.of(**self[name]._asdict() | fields))

    def held(self, *but: str) -> "Parameters":
        """With nothing free outside these blocks."""
        blocks = self.blocks.items()
        return Parameters({k: b if k in but else Block.of(b.values, False) for k, b in blocks})
