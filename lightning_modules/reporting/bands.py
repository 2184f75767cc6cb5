"""Prediction intervals.

A band's variance is the sum of: the noise, at the predicted size of the signal; the effect of the
noisy history on the start; the larger of the misfit at that lead and the effect of the parameters'
uncertainty, which overlap; and an allowance for states and controls outside the training range.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.trajectories import Trajectories
from lightning_modules.fields import kernel
from lightning_modules.fields.plain import from_plain, to_plain
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import unknowns
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.metrics import CAP
from lightning_modules.fitting.noise import Growth
from lightning_modules.fitting.windows import MOST_HISTORY
from lightning_modules.reporting.checks import Runs
from lightning_modules.reporting.intervals import Uncertainty
from lightning_modules.reporting.ranges import excess
from lightning_modules.reporting.verdict import LONE

# The shares of the samples, by lead, at which groups end, and the fewest samples in a group.
GROUPS, FEWEST = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4), 24
# Forecasts from a history with fresh noise, and with moved parameters.
RESAMPLES, MOST_MOVES = 24, 16
# The share of a standard error that is moved. A whole one would leave a curved valley of the loss.
NUDGE = 0.01
# No change of a start or a parameter moves a forecast further than this many deviations.
FURTHEST = 2.0
# In training ranges: how far outside it a model is still trusted. Beyond, its error is taken to
# be this share of the distance.
TRUSTED, EXTRAPOLATION = 0.25, 0.5


def _lead(data: Trajectories) -> np.ndarray:
    return (data.times - data.times.gather(1, data.context.clamp(min=1)[:, None] - 1)).numpy()


def _mean_square(errors: np.ndarray) -> np.ndarray:
    """For each state, without NaN."""
    squares = np.square(errors).reshape(-1, errors.shape[-1])
    return np.nansum(squares, 0) / np.isfinite(squares).sum(0).clip(min=1)


def calibrate(
    own: Runs, unseen: np.ndarray, growth: Growth | None, doubt: Uncertainty | None, lone: bool
) -> dict[str, Any]:
    """Plain lists, in units of the model's `output_spread`.

    Args:
        own: The delivered model's runs over its data, which tell the noise and the misfit.
        unseen: For each state, the variance that is added on data that were not fitted.
        growth: Of the noise.
        doubt: Of the parameters.
        lone: The data are one record, to which a wrong form has adapted.
    """
    unit = own.spread / own.model.system.output_spread
    errors = own.errors().clip(-CAP, CAP) * unit
    shape = growth.at(own.predicted.numpy()) if growth else np.ones(errors.shape[-1])
    shape = np.where(np.isfinite(errors), shape, math.nan)
    noise = np.sqrt(_mean_square(np.diff(errors / shape, axis=1)) / 2)
    noise = np.minimum(noise, np.sqrt(_mean_square(errors / shape)))
    if own.data.grid:  # its errors change between thinned snapshots, with no noise in them
        noise = np.sqrt(own.smoothed) * unit
        shape = 0 * shape
    lead = _lead(own.data)
    scored = np.isfinite(errors).reshape(*lead.shape, -1).any(-1)
    order = lead[scored].argsort(kind="stable")
    ends = [
        k for share in GROUPS if FEWEST <= (k := int(share * len(order))) <= len(order) - FEWEST
    ]
    groups = np.split(order, ends)
    errors = errors[scored]
    shape = shape[scored]
    misfits = [_mean_square(errors[k]) - noise**2 * _mean_square(shape[k]) for k in groups]
    sizes = np.sqrt(np.clip(misfits, 0, None) * (LONE if lone else 1) + unseen * unit**2 + noise**2)
    return {
        "leads": [float(lead[scored][k].mean()) if len(k) else 1.0 for k in groups],
        "sizes": sizes.tolist(),
        "noise": noise.tolist(),
        "growth": growth and tuple(growth),
        "places": doubt.places.tolist() if doubt else [],
        "moves": _moves(doubt.covariance).tolist() if doubt else [],
    }


def rival(runs: Runs) -> dict[str, Any]:
    """A model that one record cannot rule out, with its own variance there.

    Where the two part by more than that, the record does not say which is right.
    """
    unit = runs.spread / runs.model.system.output_spread
    return {"rival": to_plain(runs.model), "rival_error": (runs.by_state() * unit**2).tolist()}


def _moves(covariance: np.ndarray) -> np.ndarray:
    """Changes of the parameters whose outer products add up to the covariance, or about so."""
    norms = np.sqrt(covariance.diagonal().clip(min=1e-300))
    values, vectors = np.linalg.eigh(covariance / norms / norms[:, None])
    moves = (vectors * np.sqrt(values.clip(min=0))).T * norms
    if len(moves) <= MOST_MOVES:
        return moves
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (MOST_MOVES, len(moves)))
    return signs @ moves / math.sqrt(MOST_MOVES)


def half_width(
    model: Model, facts: dict[str, Any], data: Trajectories, predicted: Tensor, level: float
) -> Tensor:
    """How far to either side of `predicted` a share `level` of new samples should fall."""
    from scipy.special import ndtri

    table = facts["errors"]
    spread = np.array(model.system.output_spread)
    noise = np.array(table["noise"])
    growth = Growth(*table["growth"]) if table.get("growth") else None

    def noise_at(states: Tensor) -> np.ndarray:
        return noise * growth.at(states.numpy()) if growth else noise

    def apart(others: Tensor, share: float = 1.0) -> np.ndarray:
        distances = np.nan_to_num(abs(others - predicted).numpy() / spread / share, nan=FURTHEST)
        return np.square(distances.clip(max=FURTHEST))

    def per_sample(values: np.ndarray) -> np.ndarray:
        return values.reshape(*values.shape[:2], *[1] * len(data.grid), -1)

    misfit = per_sample(_misfit(table, _lead(data)))
    moved = sum(apart(forecast(other, data), NUDGE) for other in _neighbours(model, table))
    # A rival is linear. A network in a checkpoint could name a class to import.
    if "rival" in table and not (other := from_plain(table["rival"])).networks:
        kernel.check(other)
        moved = np.maximum(moved, apart(forecast(other, data)) - table["rival_error"])
    variance = noise_at(predicted) ** 2 + np.maximum(misfit, np.minimum(moved, FURTHEST**2))
    if noise.max() > 1e-6 and int(data.context.min()) < MOST_HISTORY:
        starts = _restarted(model, data, noise_at(data.states) * spread)
        # The misfit was measured from an ample history, and so holds that much of this.
        share = (1 - data.context / MOST_HISTORY).clamp(min=0)[:, None].numpy()
        variance = variance + per_sample(share) * np.mean([*map(apart, starts)], 0)
    outside = per_sample(np.maximum.accumulate(excess(facts, data, predicted).max(-1), 1))
    ranges = np.ptp(facts["range"], axis=0) / spread
    # An effect that the data were too noisy or too narrow to show grows faster than a line.
    unseen = np.sqrt(misfit) * ((1 + 2 * outside) ** 2 - 1)
    unseen += EXTRAPOLATION * ranges * (outside - TRUSTED).clip(min=0)
    width = ndtri((1 + level) / 2) * np.sqrt(variance + unseen**2) * spread
    return torch.from_numpy(np.broadcast_to(width, predicted.shape).copy())


def _misfit(table: dict[str, Any], lead: np.ndarray) -> np.ndarray:
    """The variance beyond noise. Past the longest lead that was seen, it keeps its last trend."""
    leads = table["leads"]
    misfits = (np.square(table["sizes"]) - np.square(table["noise"])).clip(min=0)
    found = np.stack([np.interp(lead, leads, column) for column in misfits.T], -1)
    middle = len(leads) // 2
    power = np.ones(misfits.shape[1])
    if middle and leads[-1] > leads[middle - 1] > 0:
        rise = np.log(
            np.divide(table["sizes"][-1], np.add(table["sizes"][middle - 1], 1e-300)) + 1e-9
        )
        power = (rise / math.log(leads[-1] / leads[middle - 1])).clip(0, 1)
    beyond = (lead / leads[-1]).clip(min=1)[..., None] ** (2 * power)
    return np.minimum(found * beyond, found.clip(min=2))  # unrelated curves differ by 2 variances


def _neighbours(model: Model, table: dict[str, Any]) -> list[Model]:
    """The model with its parameters moved by a share of a standard error, in each direction."""
    values, low, high, *_ = unknowns(model)
    found = []
    for move in table.get("moves", []):
        vector = values.copy()
        vector[table["places"]] += NUDGE * np.array(move)
        found.append(model.with_vector(vector.clip(low, high)))
    return found


def _restarted(model: Model, data: Trajectories, noise: np.ndarray) -> Tensor:
    """Forecasts from histories with fresh noise, along a first axis."""
    copies = max(2, min(RESAMPLES, 2**23 // data.states.numel()))
    fresh = np.random.default_rng(0).standard_normal((copies, *data.states.shape)) * noise
    many = data.take(torch.arange(len(data)).repeat(copies))
    noisy = replace(many, states=many.states + torch.from_numpy(fresh).flatten(0, 1))
    return forecast(model, noisy).unflatten(0, (copies, -1))
