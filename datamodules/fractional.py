"""Trajectories of the Neural FDE paper's systems, and its three tests."""

from dataclasses import replace

import torch
from torch import Tensor

from datamodules.base import Splits
from datamodules.cache import cached
from datamodules.errors import require
from datamodules.generated import GeneratedData
from datamodules.splitting import DEFAULT_SHARES, split
from datamodules.systems import find_system
from datamodules.systems.base import FractionalSystem, LinearFractionalSystem
from datamodules.trajectories import Trajectories
from solvers import fdeint
from solvers.controls import NoControl

DURATION = 200.0
# Each test's duration and number of samples, as multiples of those of the training set.
TESTS = {"reconstruction": (1.0, 1), "extrapolation": (1.5, 1), "completion": (1.0, 2)}
NEW_STARTS = 4
MOST_VALUES = 2**20


def solve(system: FractionalSystem, y0: Tensor, times: Tensor, alpha: float) -> Tensor:
    """(trajectories, samples, 1): exact for a linear system, and within 1e-8 otherwise."""
    if isinstance(system, LinearFractionalSystem):
        from pymittagleffler import mittag_leffler

        decay = mittag_leffler(system.growth * times.numpy() ** alpha, alpha, 1.0).real
        change = (y0[:, None] - system.equilibrium) * y0.new_tensor(decay)
        return system.equilibrium + change[..., None]
    states = fdeint(lambda t, y: system.rate(y), y0, times.to(y0), alpha, tol=1e-8, batch_dims=1)
    return states.T[..., None]


class FractionalData(GeneratedData):
    test_labels = tuple(TESTS)

    def __init__(
        self,
        system: str,
        alpha: float = 0.8,
        trajectories: int = 4,
        samples: int = 200,
        noise: float = 0.0,
        seed: int = 0,
    ) -> None:
        """A generated fractional system, on [0, 200].

        Args:
            system: ro, pg, rc or sd.
            alpha: The true order, in (0, 1].
            trajectories: The number of initial states. The first is the paper's.
            samples: In each trajectory.
            noise: Its standard deviation, as a share of the mean absolute value.
            seed: Of the other initial states and the noise.
        """
        super().__init__((trajectories, NEW_STARTS), samples, noise, seed)
        self.check_size(1, MOST_VALUES)
        require(0.05 <= alpha <= 1, f"--data.alpha must be from 0.05 to 1, not {alpha}")
        self.system_name, self.system, self.alpha = (
            system,
            find_system(system, FractionalSystem),
            alpha,
        )

    def _starts(self, new: bool) -> Tensor:
        """One from each of equal slices of the system's range, so that a few still cover it."""
        random = self.random(0)[self.counts[0] :] if new else self.random(0)[1 : self.counts[0]]
        low, high = self.system.starts
        drawn = [low + (high - low) * (k + r.random()) / len(random) for k, r in enumerate(random)]
        return torch.tensor(drawn if new else [self.system.start, *drawn], dtype=torch.float64)

    def _clean(self, label: str) -> Trajectories:
        longer, denser = TESTS.get(label, (1.0, 1))
        y0 = self._starts(new=not label)
        times = torch.linspace(0, longer * DURATION, denser * self.samples, dtype=torch.float64)
        recipe = self.recipe(self.system, self.counts, self.alpha, label)
        states = cached(
            self.system_name,
            recipe,
            (len(y0), len(times), 1),
            "float64",
            lambda rows: solve(self.system, y0[rows].to(self.device), times, self.alpha),
            most=16,
        )
        context = torch.zeros(len(y0), dtype=torch.long)
        times = times.repeat(len(y0), 1)
        return Trajectories(times, states, NoControl(), self.system.names, context, label=label)

    def make_splits(self) -> Splits:
        """Validation comes out of the training set, as it does for a user's file."""
        data = self.with_noise(self._clean("reconstruction"), 0)
        return split(replace(data, label=""), DEFAULT_SHARES)[0]

    def test_sets(self) -> list[Trajectories]:
        return [self._clean(label) for label in ("", *TESTS)]

    def test_unit(self) -> float:
        return float(self._clean("reconstruction").states.abs().max())
