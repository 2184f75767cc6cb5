"""Intervals from the profile of the loss, where its quadratic form does not hold that far."""

import math
from dataclasses import replace

import numpy as np

from lightning_modules.fields.system import NAMED
from lightning_modules.fitting.fit import Fit
from lightning_modules.reporting.intervals import Uncertainty

# A parameter that is known to this share of itself moves the solution in proportion.
NARROW = 0.05
# How closely an end is sought, as a share of its distance, and with how many fits.
CLOSE, MOST_FITS = 0.05, 9
# The most parameters times samples whose profiles are followed.
MOST_WORK = 50_000


def profiled(fit: Fit, doubt: Uncertainty) -> dict[str, tuple[float, float, float]]:
    """For the named parameters whose intervals are wide: the value and the two ends."""
    model, named = fit.model, fit.model.parameters[NAMED]
    places = np.flatnonzero(model.parameters.among_free(NAMED))
    rows = np.searchsorted(doubt.places, places)
    values = model.parameters.vector[places]
    reaches = np.maximum(doubt.high[rows] - values, values - doubt.low[rows])
    wide = np.flatnonzero(np.isfinite(reaches) & (reaches > NARROW * abs(values)))
    if len(wide) == 0 or len(wide) * fit.count > MOST_WORK:
        return {}
    plain = fit.of(model.held(*(k for k in model.parameters.blocks if k not in model.networks)))
    gram = plain.normal().gram
    norms = np.sqrt(gram.diagonal() + 1e-300)
    curvature = norms**2 / np.linalg.pinv(gram / norms / norms[:, None], 1e-13).diagonal()
    found = {}
    for k, place in zip(wide, np.flatnonzero(named.free)[wide], strict=True):
        # The quadratic form rises by this at its own ends, which allow for correlated residuals.
        rise = curvature[rows[k]] * reaches[k] ** 2
        low, high = (_end(plain, place, way * reaches[k], rise) for way in (-1, 1))
        found[model.system.names[place]] = float(values[k]), low, high
    return found


def _end(best: Fit, place: int, step: float, rise: float) -> float:
    """Where the least loss with this parameter held is `rise` above the best, if anywhere."""
    named = best.model.parameters[NAMED]
    value, bound = named.values[place], (named.high if step > 0 else named.low)[place]
    room, free = abs((bound - value) / step), named.free & (np.arange(len(named.free)) != place)
    inside, reached, outside, trial, nearest = 0.0, 0.0, math.inf, min(1.0, room), best
    for _ in range(MOST_FITS):
        values = nearest.model.parameters[NAMED].values.copy()
        values[place] = value + trial * step
        fit = replace(nearest, model=nearest.model.changed(NAMED, values=values, free=free))
        fit = fit.minimised(15, tolerance=CLOSE * rise / best.penalised / 4, damping=1e-4)
        level = math.sqrt(max(0.0, fit.penalised - best.penalised) / rise)
        if abs(level - 1) < CLOSE or (level < 1 and trial == room):
            return float(values[place])
        slope = (level - reached) / (trial - inside)
        aim = trial + (1 - level) / slope if 0 < slope < math.inf else math.inf
        if level < 1:
            inside, reached, nearest = trial, level, fit
        else:
            outside = trial
        middle = (inside + outside) / 2
        trial = min(aim if inside < aim < outside else middle, 4 * trial, room)
    return float(value + step * outside) if math.isfinite(outside) else float(bound)
