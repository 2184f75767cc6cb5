"""What happens where the two ends of an axis meet: whether a field is periodic, and its period."""

import numpy as np

# From this `seam_of` on a field has a jump or a kink there, and from the next it may have.
SEAM = 9.0
DOUBTFUL = 2.0
# A seam that is rough by less than this share of the spread is rounding.
FAINT = 1e-3
# Fewer points than this are sensors, and not a period.
FEWEST_PERIODIC = 8
SNAPSHOTS = 200


def is_even(x: np.ndarray) -> bool:
    """Whether these coordinates could be those of a periodic grid."""
    step = (x[-1] - x[0]) / (len(x) - 1)
    return len(x) >= FEWEST_PERIODIC and bool(np.abs(np.diff(x) - step).max() < 0.02 * step)


def lines_of(snapshots: np.ndarray, axis: int) -> np.ndarray:
    """From (snapshots, *grid, states) to (states, points along this axis of the grid, lines)."""
    field = snapshots[:: 1 + len(snapshots) // SNAPSHOTS]
    field = field[np.isfinite(field).all(tuple(range(1, field.ndim)))].astype(np.float64)
    field = np.moveaxis(field, (-1, axis + 1), (0, 1))
    return field.reshape(*field.shape[:2], -1 if field.size else 0)


def _scaled(lines: np.ndarray) -> np.ndarray:
    """As (points, lines), with each state in units of its spread."""
    spread = lines.std((1, 2), keepdims=True)
    return np.concatenate(lines / np.where(spread > 0, spread, 1), 1)


def period_of(x: np.ndarray, lines: np.ndarray) -> float:
    """If the field is periodic. That is a step less where its last point is the first again."""
    step = float(x[-1] - x[0]) / (len(x) - 1)
    if not (is_even(x) and lines.size):
        return step * len(x)
    field = _scaled(lines)
    gap, beside = (np.linalg.norm(field[0] - field[k]) for k in (-1, 1))
    kept = seam_of(lines)
    repeated = gap < FAINT * beside or kept > max(DOUBTFUL, 4 * seam_of(lines[:, :-1]))
    return step * (len(x) - int(repeated))


def seam_of(lines: np.ndarray) -> float:
    """How many times rougher one period of a field is where its ends meet than anywhere else.

    Noise hides a kink between neighbours, so means over ever more points are looked at too. It
    is the same everywhere, so only the mean square above the usual counts.
    """
    if not lines.size:
        return 0.0
    field = _scaled(lines)
    ratios: list[float] = []
    while (width := 2 ** len(ratios)) == 1 or 16 * width <= len(field):
        seam, elsewhere = _roughness(field, width)
        usual = np.median(elsewhere)
        chance = usual * np.sqrt(2 / field.shape[1])
        ratios.append((seam.max() - usual) / max(elsewhere.max() - usual, chance, FAINT**2 / SEAM))
        field = (field + np.roll(field, -width, 0)) / 2
    return float(max(ratios))


def _roughness(field: np.ndarray, width: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Mean squares of fourth differences, `width` points apart: over the seam, and elsewhere."""
    for _ in range(4):
        field = np.roll(field, -width, 0) - field
    squares = np.mean(field**2, 1)
    return squares[1 - 5 * width :], squares[: 1 - 5 * width]
