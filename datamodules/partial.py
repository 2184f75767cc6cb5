"""Trajectories of a PDE under random controls."""

import math

import torch
from torch import Tensor

from datamodules.base import Splits
from datamodules.cache import cached
from datamodules.errors import require
from datamodules.generated import GeneratedData
from datamodules.systems import find_system
from datamodules.systems.base import PartialSystem
from datamodules.trajectories import Trajectories
from solvers.controls import Control, SeparableControl
from solvers.spectral.exponential import Derivatives, Integrator
from solvers.spectral.space import Grid, resample

# Points of the solver's grid that are advanced together: they then stay in the cache. A GPU
# needs more to be kept busy.
BLOCK = 2**16
GPU_BLOCK = 2**21
MOST_POINTS = 2**16


def solve(
    system: PartialSystem,
    grid: Grid,
    y0: Tensor,
    control: Control,
    times: Tensor,
    step: float,
    shape: tuple[int, ...],
) -> Tensor:
    """From y0 (trajectories, *grid), with 2/3 dealiasing, to (trajectories, samples, *shape, 1)."""

    def rest(spectrum: Tensor, u: Tensor) -> Tensor:
        return grid.transform(system.nonlinear(Derivatives(grid, spectrum[0, :, 0]), u))[
            None, :, None
        ]

    kept = grid.within([(n - 1) // 3 for n in grid.shape])
    linear = system.linear(grid)[None]
    integrator = Integrator(linear, kept, rest, lambda t: control(t)[..., 0].unbind(1))
    spectra = integrator.solve(grid.transform(y0)[None, :, None], times, step)
    fields = [resample(grid.invert(spectrum[0, :, 0]), shape).clone() for spectrum in spectra]
    return torch.stack(fields, 1)[..., None]


class PartialData(GeneratedData):
    def __init__(
        self,
        system: str,
        trajectories: int = 100,
        validation_trajectories: int = 30,
        test_trajectories: int = 30,
        samples: int | None = None,
        points: int | None = None,
        noise: float = 0.0,
        seed: int = 0,
    ) -> None:
        """A generated PDE under Gaussian random controls.

        Args:
            system: kdv, dr, ks, ns, or ns-paper, which has ten times the forcing.
            trajectories: For training.
            validation_trajectories: For validation.
            test_trajectories: For the test, which is always clean.
            samples: In time. By default 1000.
            points: Along each axis. By default 64, or 32 for ns. A test may use more.
            noise: Its standard deviation, as a share of the mean absolute value.
            seed: Of the initial states, the controls and the noise.
        """
        self.system_name = system
        self.system = find_system(system, PartialSystem)
        counts = (trajectories, validation_trajectories, test_trajectories)
        super().__init__(counts, self.system.samples if samples is None else samples, noise, seed)
        self.shape = (self.system.points if points is None else points,) * len(self.system.periods)
        size = torch.Size(self.shape).numel()
        require(
            self.shape[0] >= 8 and size <= MOST_POINTS,
            f"--data.points must be 8 or more, and give at most {MOST_POINTS:,} in all",
        )
        self.check_size(size)

    def setting(self, part: int, shape: tuple[int, ...], rows: Tensor) -> tuple[Tensor, Control]:
        """The initial states and the controls of these trajectories of one split, on a grid."""
        system = self.system
        x = Grid(shape, self.system.periods).coordinates()
        starts, profiles, signals = (self.random(k, part, rows.tolist()) for k in range(3))
        profile = system.profile(profiles, *x).expand(len(rows), *shape)[..., None]
        control = SeparableControl(profile, system.signal(signals))
        return system.initial_states(starts, *x).expand(len(rows), *shape), control

    def _clean(self, part: int) -> Trajectories:
        """One split, in a file of its own: a test on a finer grid generates only what it needs."""
        system = self.system
        count = self.counts[part]
        times = torch.linspace(0, system.duration, self.samples, dtype=torch.float64).repeat(
            count, 1
        )

        device = self.device
        grid = Grid([system.resolution] * len(self.shape), system.periods, device)

        def make(rows: Tensor) -> Tensor:
            y0, control = self.setting(part, grid.shape, rows)
            y0 = y0.to(device)
            control = control.to(device)
            t = times[rows].to(device)
            return solve(system, grid, y0, control, t, system.step, self.shape)

        states = cached(
            self.system_name,
            self.recipe(system, part),
            (count, self.samples, *self.shape, 1),
            "float32",
            make,
            (BLOCK if device.type == "cpu" else GPU_BLOCK) // math.prod(grid.shape),
        )
        control = self.setting(part, self.shape, torch.arange(count))[1]
        return Trajectories(
            times,
            states,
            control,
            system.names,
            torch.zeros(count, dtype=torch.long),
            system.periods,
        )

    def make_splits(self) -> Splits:
        train, validation = (self.with_noise(self._clean(part), part) for part in (0, 1))
        return Splits(train, validation)

    def test_sets(self) -> list[Trajectories]:
        return [self._clean(2)]
