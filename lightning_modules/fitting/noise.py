"""Noise: its size, how much of it is new at each sample, and how it grows with the signal."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from datamodules.series import Series, deviation
from datamodules.trajectories import Trajectories
from lightning_modules.thresholds import FEWEST_EFFECTIVE

# The samples that the noise's growth is estimated from: at least, and at most.
FEWEST_FOR_GROWTH, MOST_SAMPLES = 45, 2**14
# The gain in χ² from which noise is taken to grow. Even noise reaches it once in a thousand times.
GROWTH_EARNS = 11
# The share of the roughness that must remain with two more neighbours, for it to be noise.
UNPREDICTABLE = 0.9
# In deviations of the state. Noise below a model's misfit must not decide which samples count.
LIKELY_MISFIT = 0.02
# Where roughness is this share of the spread, large values are its doing and not its cause.
MOSTLY_NOISE = 0.35
# In units of the state's RMS. A lower floor would let the misfit at small values rule a fit.
LOWEST_FLOOR = 0.1


class Noise(NamedTuple):
    """Each is an array over the axes of the residuals that were kept.

    Attributes:
        whiteness: About 1 for white noise, and near 0 for a smooth misfit.
        nugget: The share of the variance that is error of measurement. Unlike `whiteness`, it
            leaves out the steps of a random walk, which are the system's own.
    """

    count: np.ndarray  # type: ignore[assignment]
    variance: np.ndarray
    whiteness: np.ndarray
    nugget: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, errors: np.ndarray, seen: np.ndarray, keep: int | None = None) -> "Noise":
        """From (trajectories, samples, ..., states), over all axes but the one to `keep`."""
        axes = tuple(k for k in range(errors.ndim) if keep is None or k != keep % errors.ndim)
        errors = np.where(seen, errors, 0)
        squares = errors**2
        count = np.count_nonzero(seen, axes)

        def variogram(lag: int) -> np.ndarray:
            both = seen[:, lag:] & seen[:, :-lag]
            sizes = ((squares[:, lag:] + squares[:, :-lag]) * both).sum(axes)
            products = (errors[:, lag:] * errors[:, :-lag]).sum(axes)
            return np.nan_to_num(1 - 2 * products / sizes, posinf=0, neginf=0)

        near = variogram(1)
        far = variogram(2)
        return cls(
            count, squares.sum(axes) / np.maximum(count, 1), near, (2 * near - far).clip(0, 1)
        )

    @property
    def effective(self) -> float:
        """The number of independent samples that the residuals are worth."""
        white = min(1.0, float(self.whiteness))
        count = float(self.count)
        return max(count * white / (2 - white), min(count, FEWEST_EFFECTIVE), 1)


def correlation(later: np.ndarray, earlier: np.ndarray, lags: int) -> np.ndarray:
    """About zero, from lag 0 on, for (trajectories, samples) with NaN where nothing was seen."""
    found = np.zeros(lags + 1)
    for lag in range(lags + 1):
        late = later[:, lag:]
        early = earlier[:, : late.shape[1]]
        both = np.isfinite(late) & np.isfinite(early)
        sizes = np.linalg.norm(late[both]) * np.linalg.norm(early[both])
        found[lag] = late[both] @ early[both] / sizes if sizes > 0 else 0.0
    return found


class Growth(NamedTuple):
    """How noise grows with the signal: in proportion to (floor² + y²)^(power / 2).

    Each is a tuple over the states. `unit` gives that a mean square of 1 over the training data,
    and `share` is the noise's RMS there over the state's deviation.
    """

    floor: tuple[float, ...]
    power: tuple[float, ...]
    unit: tuple[float, ...]
    share: tuple[float, ...]

    @classmethod
    def of(cls, data: Trajectories) -> "Growth | None":
        """None if the noise is even, or too faint to see."""
        if data.grid:
            return None
        length = min(data.times.shape[1], MOST_SAMPLES // 8)
        if data.times.numel() > MOST_SAMPLES:
            data = data.windows(length, 1, MOST_SAMPLES // length)
        laws = [_growth(Series.of(data, state)) for state in range(data.states.shape[-1])]
        return cls(*zip(*laws, strict=True)) if any(law[1] for law in laws) else None

    def at(self, states: np.ndarray) -> np.ndarray:
        """The noise at these values, over its RMS. It is 1 at NaN."""
        sizes = np.hypot(self.floor, states) ** np.array(self.power) / self.unit
        return np.where(np.isfinite(states), sizes, 1.0)

    def with_misfit(self, states: np.ndarray) -> np.ndarray:
        """As `at`, for the noise together with the misfit that any model may have."""
        noise = self.at(states) * self.share
        return np.hypot(noise, LIKELY_MISFIT) / np.hypot(self.share, LIKELY_MISFIT)


def levels(states: np.ndarray) -> np.ndarray:
    """Each sample's size, averaged with its neighbours' in (trajectories, samples, states).

    A weight from the noisy sample alone would favour those that came out low.
    """
    sizes = abs(states)
    if states.ndim != 3:
        return sizes
    around = np.pad(sizes, [(0, 0), (1, 1), (0, 0)], constant_values=np.nan)
    neighbours = np.sqrt(around[:, 2:] * around[:, :-2])
    return np.where(np.isfinite(neighbours), (sizes + 2 * neighbours) / 3, sizes)


def _growth(series: Series) -> tuple[float, float, float, float]:
    """The `Growth` of one state that best gives the roughness at each size of the state."""
    even = (1.0, 0.0, 1.0, 0.0)
    if series.size < FEWEST_FOR_GROWTH:
        return even
    roughness = series.roughness()
    sizes = levels(series.values[None, :, None]).ravel()
    usable = np.flatnonzero(np.isfinite(roughness))
    if len(usable) < FEWEST_FOR_GROWTH:
        return even
    bins = np.array_split(usable[sizes[usable].argsort()], min(8, len(usable) // 15))
    noise = np.array([deviation(roughness[places]) for places in bins])
    # More neighbours predict a smooth curve better, but not noise.
    top = np.concatenate(bins[len(bins) // 2 :])
    left = np.nansum(abs(series.roughness(3)[top]))
    if noise.min() == 0 or left < UNPREDICTABLE * abs(roughness[top]).sum():
        return even
    middles = np.array([np.median(sizes[places]) for places in bins])
    typical = math.sqrt(np.square(sizes).mean())

    if np.median(noise) > MOSTLY_NOISE * series.values.std():
        return even

    def misfit(floor: float, power: float) -> float:
        return float(np.var(np.log(noise) - power * np.log(np.hypot(floor, middles))))

    floors = typical * np.geomspace(LOWEST_FLOOR, 2, 12)
    floor, power = min(itertools.product(floors, (0.5, 1.0)), key=lambda law: misfit(*law))
    # The logarithm of a deviation from n such samples has a variance of about 2 / n.
    if (misfit(1, 0) - misfit(floor, power)) * len(usable) / 2 < GROWTH_EARNS:
        return even
    unit = math.sqrt((np.hypot(floor, sizes) ** (2 * power)).mean())
    return float(floor), power, unit, float(np.sqrt(np.square(noise).mean()) / series.values.std())
