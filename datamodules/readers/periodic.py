"""Checks that a field is periodic along an axis, and notices a repeated end point."""

from pathlib import Path

import numpy as np

from datamodules.errors import require

# How many times rougher than anywhere else a field must be at the seam to be refused.
SEAM = 3.0
SNAPSHOTS = 200


def spacing(path: Path, name: str, x: np.ndarray) -> float:
    step = float(x[-1] - x[0]) / max(1, len(x) - 1)
    even = len(x) >= 8 and step > 0 and np.abs(np.diff(x) - step).max() < 0.02 * step
    require(
        even, f"{path}: the coordinate {name!r} must be 8 or more evenly spaced, increasing values"
    )
    return step


def repeats_end(path: Path, name: str, snapshots: np.ndarray, axis: int) -> bool:
    """Whether the last point along `axis` is the first again. The first axis lists snapshots."""
    field = snapshots[:: 1 + len(snapshots) // SNAPSHOTS]
    field = field[np.isfinite(field).all(tuple(range(1, field.ndim)))].astype(np.float64)
    if len(field) == 0:
        return False
    spread = field.std(tuple(range(field.ndim - 1)))
    field = np.moveaxis(field / np.where(spread > 0, spread, 1), axis, 0).reshape(
        field.shape[axis], -1
    )
    (kept, inside), (dropped, _) = _roughness(field), _roughness(field[:-1])
    gap, beside = (np.linalg.norm(field[0] - field[k]) for k in (-1, 1))
    repeated = gap < 1e-3 * beside or (dropped < kept / 2 and kept > 1.5 * inside)
    require(
        (dropped if repeated else kept) <= max(SEAM * inside, 1e-3),
        f"{path}: the field is not periodic along {name!r}: it has a jump or a kink where the two "
        "ends meet. Spectral derivatives need a periodic field",
    )
    return bool(repeated)


def _roughness(field: np.ndarray) -> tuple[float, float]:
    """The largest RMS fourth difference across the seam, and the largest elsewhere."""
    size = np.sqrt(np.mean(np.diff(np.concatenate([field, field[:4]]), 4, axis=0) ** 2, axis=1))
    return float(size[-4:].max()), float(size[:-4].max())
