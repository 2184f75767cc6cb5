"""What the data modules of generated systems share: seeds, limits, noise and the cache's key."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from datamodules.base import TrajectoryData
from datamodules.cache import cached
from datamodules.errors import require
from datamodules.systems.base import Random
from datamodules.trajectories import Trajectories

# The most state values in a generated data set, and the most trajectories.
MOST_VALUES = 2**34
MOST_TRAJECTORIES = 100_000
# Part of every cache key. Raise it when shared code changes what is generated.
GENERATION = 1


class GeneratedData(TrajectoryData):
    """`counts` are the numbers of training, validation and test trajectories."""

    def __init__(self, counts: tuple[int, ...], samples: int, noise: float, seed: int) -> None:
        super().__init__()
        require(min(counts) >= 1, "the numbers of trajectories must be at least 1")
        require(samples >= 5, f"--data.samples must be at least 5, not {samples}")
        require(0 <= noise < math.inf, f"--data.noise must be 0 or more, not {noise}")
        require(seed >= 0, f"--data.seed must be 0 or more, not {seed}")
        require(
            sum(counts) <= MOST_TRAJECTORIES, f"the limit is {MOST_TRAJECTORIES:,} trajectories"
        )
        self.counts, self.samples, self.noise, self.seed = counts, samples, noise, seed

    def check_size(self, values_per_sample: int, most: int = MOST_VALUES) -> None:
        values = sum(self.counts) * self.samples * values_per_sample
        require(
            values <= most,
            f"this data set would hold {values:,} values, and the limit is {most:,}; "
            "ask for fewer trajectories, samples or grid points",
        )

    def random(self, purpose: int, part: int | None = None, rows: Sequence[int] = ()) -> Random:
        """Generators that depend only on a trajectory's split and place. By default, everyone's."""
        splits = {part: rows} if part is not None else dict(enumerate(map(range, self.counts)))
        return [
            np.random.default_rng((self.seed, purpose, split, row))
            for split, places in splits.items()
            for row in places
        ]

    def recipe(self, system: object, *settings: object) -> tuple[object, ...]:
        source = Path(inspect.getfile(type(system))).read_bytes()
        return GENERATION, source, self.seed, *settings

    def part(self, data: Trajectories, index: int) -> Trajectories:
        first = sum(self.counts[:index])
        return data.take(torch.arange(first, first + self.counts[index]))

    def with_noise(self, data: Trajectories, part: int) -> Trajectories:
        """Gaussian noise, as a share of the mean absolute value."""
        if self.noise == 0:
            return data
        deviation = self.noise * float(np.mean([float(row.abs().mean()) for row in data.states]))

        def noisy(seed: int, states: torch.Tensor) -> torch.Tensor:
            generator = torch.Generator().manual_seed(seed)
            noise = torch.randn(states.shape, generator=generator, dtype=states.dtype)
            return noise.mul_(deviation).add_(states)

        seed = 3 * self.seed + part
        if not data.grid:
            return replace(data, states=noisy(seed, data.states))
        states = cached(
            "noisy",
            (GENERATION, seed, deviation, data.states[-1, -1].flatten()[:16].tolist()),
            tuple(data.states.shape),
            "float32",
            lambda rows: noisy(seed * MOST_TRAJECTORIES + int(rows[0]), data.states[rows]),
            most=1,
        )
        return replace(data, states=states)
