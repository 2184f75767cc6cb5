"""One axis of a grid with walls, as matrices: from its points to splines and a roll-out's nodes.

Between walls the data are read as splines, since a polynomial through even points swings at the
ends. A roll-out holds a polynomial by its values at the Gauss-Lobatto nodes. A periodic axis of
the same grid uses a Fourier series for both.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

# The most splines, and the fewest and the most nodes. Their matrices are dense.
MOST_SPLINES = 512
FEWEST_NODES = 20
MOST_NODES = 256
# A roll-out's nodes hold the data to this share of their spread, or to this share of their noise.
RESOLVED = 1e-5
BELOW_NOISE = 0.2
# Lines of points that a resolution is chosen on.
MOST_LINES = 1024


class Axis(NamedTuple):
    """`low` and `high` are the walls, or the ends of a period."""

    points: tuple[float, ...]
    low: float
    high: float
    periodic: bool = False

    @property
    def length(self) -> float:
        return self.high - self.low

    @property
    def repeats_end(self) -> bool:
        """Whether the last point is the first again."""
        return self.periodic and self.high - self.points[-1] < self.length / len(self.points) / 2

    @property
    def most_functions(self) -> int:
        return min(len(self.points) - self.repeats_end, MOST_SPLINES)


class Nodes(NamedTuple):
    places: np.ndarray
    weights: np.ndarray  # of the quadrature
    slope: np.ndarray  # the matrix of the first derivative


def _waves(axis: Axis, count: int, at: np.ndarray, order: int = 0) -> np.ndarray:
    """The first Fourier modes, an odd number of them, as (places, functions)."""
    waves = 2j * math.pi / axis.length * np.arange((count + 1) // 2)
    values = waves**order * np.exp(np.outer(at - axis.low, waves))
    return np.concatenate([values.real, values.imag[:, 1:]], 1)


def _splines(axis: Axis, count: int, at: np.ndarray, order: int = 0) -> np.ndarray:
    """With knots as dense as the points are. Few points take a low degree, which swings less."""
    from scipy.interpolate import BSpline

    size = len(axis.points)
    degree = min(7 if size > 20 else 5 if size > 7 else 3, count - 1)
    sites = np.interp(np.linspace(0, size - 1, count), np.arange(size), axis.points)
    inner = sites[(degree + 1) // 2 :][: count - degree - 1]
    knots = np.concatenate([[sites[0]] * (degree + 1), inner, [sites[-1]] * (degree + 1)])
    return BSpline(knots, np.eye(count), degree)(at, order)


def _functions(axis: Axis, count: int, at: np.ndarray, order: int = 0) -> np.ndarray:
    return (_waves if axis.periodic else _splines)(axis, min(count, axis.most_functions), at, order)


def _series(axis: Axis, count: int, at: np.ndarray) -> np.ndarray:
    if axis.periodic:
        return _waves(axis, count, at)
    return legendre.legvander(2 * (at - axis.low) / axis.length - 1, count - 1)


def fitted(axis: Axis, band: int, at: np.ndarray, order: int = 0) -> np.ndarray:
    """From values at the points to a derivative of their fit by `band` functions, `at` places."""
    return _functions(axis, band, at, order) @ _coefficients(axis, band)


@lru_cache(maxsize=64)
def _coefficients(axis: Axis, band: int) -> np.ndarray:
    return np.linalg.pinv(_functions(axis, band, np.array(axis.points)))


@lru_cache(maxsize=64)
def nodes(axis: Axis, modes: int) -> Nodes:
    from scipy.special import eval_legendre, roots_jacobi

    if axis.periodic:
        count = modes - 1 + modes % 2
        places = axis.low + axis.length * np.arange(count) / count
        slope = _waves(axis, count, places, 1) @ np.linalg.inv(_waves(axis, count, places))
        return Nodes(places, np.full(count, axis.length / count), slope)
    unit = np.concatenate([[-1], roots_jacobi(modes - 2, 1, 1)[0], [1]])
    places = axis.low + axis.length * (unit + 1) / 2
    last = eval_legendre(modes - 1, unit)
    slope = last[:, None] / last / (places[:, None] - places + np.diag(np.full(modes, np.inf)))
    weights = axis.length / (modes * (modes - 1) * last**2)
    return Nodes(places, weights, slope - np.diag(slope.sum(1)))


@lru_cache(maxsize=64)
def to_nodes(axis: Axis, band: int, modes: int) -> np.ndarray:
    """The fit is projected on the nodes' series, so that finer detail does not fold into it."""
    fine = nodes(axis, 2 * max(modes, min(band, axis.most_functions)))
    series = _series(axis, modes, fine.places)
    weighted = series.T * fine.weights
    projection = weighted / (weighted * series.T).sum(1, keepdims=True)
    values = _series(axis, modes, nodes(axis, modes).places)
    return values @ projection @ fitted(axis, band, fine.places)


@lru_cache(maxsize=64)
def to_points(axis: Axis, modes: int) -> np.ndarray:
    at_nodes = _series(axis, modes, nodes(axis, modes).places)
    return _series(axis, modes, np.array(axis.points)) @ np.linalg.inv(at_nodes)


@lru_cache(maxsize=64)
def tests(axis: Axis, count: int) -> np.ndarray:
    """Orthonormal rows of long waves. They vanish at a wall with their slope, so none matters."""
    size = len(axis.points)
    if axis.periodic:
        waves = _waves(axis, min(count, axis.most_functions), np.array(axis.points))
    else:
        angle = np.linspace(0, math.pi, size)[:, None]
        waves = np.sin(angle) * np.sin(angle * np.arange(1, 1 + min(count, size - 2)))
    return np.linalg.qr(waves)[0].T


@lru_cache(maxsize=64)
def diffusion(axis: Axis, modes: int) -> np.ndarray:
    """The second derivative in the weak form, with no flux through the walls."""
    _, weights, slope = nodes(axis, modes)
    return -(slope.T * weights) @ slope / weights[:, None]


@lru_cache(maxsize=64)
def eigenmodes(
    axis: Axis, modes: int, transfers: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The second derivative's eigenvalues, and its eigenvectors with a mean square of one.

    At each wall  u_n = −transfer · u,  or u = 0 if that is infinite. Such a node is in no vector.
    """
    weights = nodes(axis, modes).weights
    root = np.sqrt(weights / axis.length)
    matrix = diffusion(axis, modes) * root[:, None] / root
    free = np.ones(len(root), bool)
    for side, transfer in enumerate(transfers):
        free[-side] = math.isfinite(transfer)
        matrix[-side, -side] -= transfer / weights[-side]
    values = np.zeros(len(root))
    vectors = np.zeros_like(matrix)
    values[free], vectors[np.ix_(free, free)] = np.linalg.eigh(matrix[np.ix_(free, free)])
    return values, vectors / root[:, None]


def _ladder(lowest: int, highest: float) -> list[int]:
    """Counts that grow by a fifth."""
    steps = math.floor(math.log(max(highest, 1) / lowest, 1.2))
    return [round(lowest * 1.2**k) for k in range(steps + 1)]


def resolution(axis: Axis, lines: np.ndarray) -> tuple[int, int]:
    """The band and the modes for (channels, points, lines).

    The band is one step above that of the least generalised cross-validation error. Where that
    error never stops falling, there is no noise to remove.
    """
    lines = lines[..., :: 1 + lines.shape[-1] // MOST_LINES]
    lines = lines - lines.mean((1, 2), keepdims=True)
    lines = lines / (lines.std((1, 2), keepdims=True) + 1e-300)
    points = np.array(axis.points)

    def missed(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.square(values - truth).mean((1, 2))

    counts = _ladder(6, min(0.75 * len(points), MOST_SPLINES))
    errors = [
        missed(fitted(axis, count, points) @ lines, lines) / (len(points) - count) ** 2 + 1e-24
        for count in counts
    ]
    best = int(np.argmin(errors, 0).max()) if counts else 0
    band = [*counts, axis.most_functions][min(best + 1, len(counts))]
    smooth = fitted(axis, band, points) @ lines
    allowed = np.maximum(RESOLVED**2, BELOW_NOISE**2 * missed(smooth, lines))
    for modes in _ladder(FEWEST_NODES, min(max(1.5 * band + 8, FEWEST_NODES), MOST_NODES)):
        held = to_points(axis, modes) @ to_nodes(axis, band, modes) @ lines
        if (missed(held, smooth) <= allowed).all():
            break
    return band, modes
