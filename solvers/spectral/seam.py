"""What happens where the two ends of an axis meet: whether a field is periodic, and its period."""

import numpy as np

# How many times rougher than anywhere else a field must be at the seam to have walls.
SEAM = 3.0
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
    kept, inside = np.sqrt([part.max() for part in _roughness(field)])
    dropped = np.sqrt(_roughness(field[:-1])[0].max())
    gap, beside = (np.linalg.norm(field[0] - field[k]) for k in (-1, 1))
    repeated = gap < 1e-3 * beside or (dropped < kept / 2 and kept > 1.5 * inside)
    return step * (len(x) - int(repeated))


def has_seam(lines: np.ndarray) -> bool:
    """Whether one period of a field has a jump or a kink where its ends meet.

    Noise hides a kink between neighbours, so means over ever more points are looked at too. It
    is the same everywhere, so only the roughness above the usual counts.
    """
    if not lines.size:
        return False
    field = _scaled(lines)
    width = 1
    while width == 1 or 16 * width <= len(field):
        seam, elsewhere = _roughness(field, width)
        usual = np.median(elsewhere)
        chance = usual * np.sqrt(2 / field.shape[1])
        if seam.max() - usual > max(SEAM**2 * max(elsewhere.max() - usual, chance), FAINT**2):
            return True
        field = (field + np.roll(field, -width, 0)) / 2
        width *= 2
    return False


def _roughness(field: np.ndarray, width: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Mean squares of fourth differences between means of `width` points: over the seam, and not."""
    for _ in range(4):
        field = np.roll(field, -width, 0) - field
    squares = np.mean(field**2, 1)
    return squares[1 - 5 * width :], squares[: 1 - 5 * width]
