"""Trajectories of an ODE under random controls."""

import math
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from datamodules.base import Splits
from datamodules.cache import cached
from datamodules.errors import require
from datamodules.generated import GeneratedData
from datamodules.systems import find_system
from datamodules.systems.base import ControlledSystem
from datamodules.trajectories import Trajectories
from solvers.controls import Control
from solvers.ode import march, refine, stage_controls

# Steps times trajectories that are generated at once.
BLOCK = 2**22
# ODE data are worked on in memory, in float64.
MOST_VALUES = 2**27


def solve(
    system: ControlledSystem, y0: Tensor, times: Tensor, control: Control, step: float
) -> Tensor:
    mesh, places = refine(times, (times.diff().amax(0) / step - 1e-9).ceil().long())
    return march(system.rate, y0, mesh.diff(), stage_controls(control, mesh))[:, places]


class OrdinaryData(GeneratedData):
    def __init__(
        self,
        system: str,
        trajectories: int = 100,
        validation_trajectories: int = 30,
        test_trajectories: int = 50,
        samples: int | None = None,
        noise: float = 0.0,
        random_times: bool = False,
        missing: float = 0.0,
        seed: int = 0,
    ) -> None:
        """A generated ODE under Gaussian random controls.

        Args:
            system: cubic2d or lorenz.
            trajectories: For training.
            validation_trajectories: For validation.
            test_trajectories: For the test, which is always clean, even and complete.
            samples: In each trajectory. By default the system's own number.
            noise: Its standard deviation, as a share of the mean absolute value.
            random_times: Sample each trajectory at its own random times.
            missing: The share of the state cells that are left empty.
            seed: Of the initial states, the controls and the noise.
        """
        self.system_name, self.system = system, find_system(system, ControlledSystem)
        counts = (trajectories, validation_trajectories, test_trajectories)
        super().__init__(counts, self.system.samples if samples is None else samples, noise, seed)
        self.check_size(len(self.system.names.states), MOST_VALUES)
        require(0 <= missing < 1, f"--data.missing must be from 0 to below 1, not {missing}")
        self.random_times, self.missing = random_times, missing
        self.lyapunov_time = self.system.lyapunov_time

    @cached_property
    def _clean(self) -> Trajectories:
        system, total = self.system, sum(self.counts)
        times = torch.linspace(0, system.duration, self.samples, dtype=torch.float64).repeat(
            total, 1
        )
        if self.random_times:
            draws = [r.uniform(0, system.duration, self.samples - 2) for r in self.random(2)]
            times[: -self.counts[2], 1:-1] = torch.from_numpy(np.sort(draws)[: -self.counts[2]])
        control = system.control(self.random(1))

        starts = cache(lambda: system.initial_states(self.random(0)))

        def make(rows: Tensor) -> Tensor:
            y0, t = starts()[rows].to(self.device), times[rows].to(self.device)
            return solve(system, y0, t, control.take(rows).to(self.device), system.step)

        states = cached(
            self.system_name,
            self.recipe(system, self.counts, self.random_times),
            (total, self.samples, len(system.names.states)),
            "float64",
            make,
            BLOCK // max(self.samples, math.ceil(system.duration / system.step)),
        )
        return Trajectories(
            times, states, control, system.names, torch.zeros(total, dtype=torch.long)
        )

    def make_splits(self) -> Splits:
        parts = [self.with_noise(self.part(self._clean, part), part) for part in (0, 1)]
        if self.missing:
            generator = torch.Generator().manual_seed(self.seed)
            for index, data in enumerate(parts):
                gone = torch.rand(data.states.shape, generator=generator) < self.missing
                parts[index] = replace(data, states=data.states.masked_fill(gone, math.nan))
        return Splits(parts[0], parts[1])

    def test_sets(self) -> list[Trajectories]:
        return [self.part(self._clean, 2)]
