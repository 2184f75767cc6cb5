"""What residuals say about noise: their size, and how much of it is new at each sample."""

from typing import NamedTuple

import numpy as np

from lightning_modules.thresholds import FEWEST_EFFECTIVE


class Noise(NamedTuple):
    """Each is an array over the axes of the residuals that were kept.

    Attributes:
        whiteness: About 1 for white noise, and near 0 for a smooth misfit.
        nugget: The share of the variance that is error of measurement. Unlike `whiteness`, it
            leaves out the steps of a random walk, which are the system's own.
    """

    count: np.ndarray
    variance: np.ndarray
    whiteness: np.ndarray
    nugget: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, errors: np.ndarray, seen: np.ndarray, keep: int | None = None) -> "Noise":
        """From (trajectories, samples, ..., states), over all axes but the one to `keep`."""
        axes = tuple(k for k in range(errors.ndim) if keep is None or k != keep % errors.ndim)
        errors = np.where(seen, errors, 0)
        squares, count = errors**2, np.count_nonzero(seen, axes)

        def variogram(lag: int) -> np.ndarray:
            both = seen[:, lag:] & seen[:, :-lag]
            sizes = ((squares[:, lag:] + squares[:, :-lag]) * both).sum(axes)
            products = (errors[:, lag:] * errors[:, :-lag]).sum(axes)
            return np.nan_to_num(1 - 2 * products / sizes, posinf=0, neginf=0)

        near, far = variogram(1), variogram(2)
        return cls(
            count, squares.sum(axes) / np.maximum(count, 1), near, (2 * near - far).clip(0, 1)
        )

    @property
    def effective(self) -> float:
        """The number of independent samples that the residuals are worth."""
        white, count = min(1.0, float(self.whiteness)), float(self.count)
        return max(count * white / (2 - white), min(count, FEWEST_EFFECTIVE), 1)
