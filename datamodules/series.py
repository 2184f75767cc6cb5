"""One state's observed samples, and what its neighbours say about each of them."""

from typing import NamedTuple

import numpy as np

from datamodules.trajectories import Trajectories

# The median of |z| for a standard normal z.
MEDIAN_DEVIATION = 0.6745


class Series(NamedTuple):
    """Flat arrays, with the trajectories one after another and no empty cell."""

    rows: np.ndarray
    samples: np.ndarray
    times: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, data: Trajectories, state: int) -> "Series":
        values = data.states[..., state].double().numpy()
        where = np.nonzero(np.isfinite(values))
        return cls(where[0], where[1], data.times.numpy()[where], values[where])

    def take(self, kept: np.ndarray) -> "Series":
        return Series(*(part[kept] for part in self))

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def steps(self) -> np.ndarray:
        """From each sample to the next, and NaN from a trajectory's last."""
        steps = np.where(np.diff(self.rows) == 0, np.diff(self.values), np.nan)
        return np.append(steps, np.nan)[: self.size]

    def span(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first place and the end of each of these trajectories."""
        edges = np.searchsorted(self.rows, np.arange(rows.max(initial=0) + 2))
        return edges[rows], edges[rows + 1]

    @np.errstate(all="ignore")
    def misses(self, nodes: np.ndarray, other: "Series") -> tuple[np.ndarray, np.ndarray]:
        """How far each `other` sample lies from the polynomial through its column of `nodes`.

        Also gives the factor by which that magnifies white noise. Both are NaN where a node is
        outside the sample's trajectory.
        """
        first, end = self.span(other.rows)
        inside = ((nodes >= first) & (nodes < end)).all(0)
        times = self.times.take(nodes, mode="clip") - other.times
        weights = np.ones_like(times)
        for j, k in np.argwhere(~np.eye(len(nodes), dtype=bool)):  # Lagrange's, at time 0
            weights[j] *= times[k] / (times[k] - times[j])
        weights[:, ~inside] = np.nan
        misses = other.values - (weights * self.values.take(nodes, mode="clip")).sum(0)
        return misses, np.sqrt(1 + np.square(weights).sum(0))

    def around(self, reach: int) -> np.ndarray:
        """For each sample, a column of the places within `reach`, moved inwards near an end."""
        first, end = self.span(self.rows)
        lowest = np.maximum(first, np.minimum(np.arange(self.size) - reach, end - 2 * reach - 1))
        return lowest + np.arange(2 * reach + 1)[:, None]

    def roughness(self, reach: int = 2) -> np.ndarray:
        """Each sample less its prediction from `reach` neighbours on either side.

        It is scaled so that white noise keeps its size, and NaN in too short a trajectory.
        """
        nodes = self.around(reach)[:-1]
        misses, gain = self.misses(nodes + (nodes >= np.arange(self.size)), self)
        return misses / gain


def deviation(values: np.ndarray) -> float:
    """About zero, from the median, so that outliers do not count. NaN is left out."""
    sizes = abs(values[np.isfinite(values)])
    return float(np.median(sizes)) / MEDIAN_DEVIATION if len(sizes) else 0.0
