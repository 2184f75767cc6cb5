"""What the data say of a model beyond its fit: sums that stay constant, and where states stay."""

import itertools
from functools import partial

import numpy as np
import torch

from datamodules.trajectories import evenly
from lightning_modules.fields.expressions import Expr
from lightning_modules.fields.shapes import Extent
from lightning_modules.fields.system import Model
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.flows.ordinary import OrdinaryFlow
from solvers.controls import from_samples

# Trial runs, their samples, and their length as a multiple of the longest record's.
RUNS = 16
SAMPLES = 12
HORIZON = 3
# In swings of the data: how far outside them a run may start, and from how far it has strayed.
MARGIN = 1.0
ASTRAY = 20
# A state that is never negative has strayed below this share of its top.
FAR_BELOW = 0.2
# The weights that a state may have in a constant sum, and the most states that are searched.
WEIGHTS = (0, 1, 2, -1)
MOST_SUMMED = 7
# A constant sum varies by no more than so many times what noise or rounding explains, and without
# any one of its states by so many times more than that.
NOISE_ALLOWED = 1.3
NEEDED = 1.5
ROUNDED = 1e-7


def extents(study: OrdinaryStudy) -> dict[Expr, Extent]:
    """Of each state and control. A forecast starts at a measured value, so those count too."""

    def measure() -> dict[Expr, Extent]:
        probe = study.library.probe.numpy()
        low = probe.min(0)
        high = probe.max(0)
        measured = study.observed().states.flatten(0, -2).numpy()
        count = measured.shape[1]
        low[:count] = np.where(low[:count] > 0, np.nanmin(measured, 0), low[:count])
        # Smoothing rings below a state that falls steeply to zero.
        low[:count] = np.fmax(low[:count], np.nanmin(measured, 0))
        leaves = (leaf for leaf in study.library.blank.system.inputs if leaf.op != "time")
        return dict(zip(leaves, map(Extent, low.tolist(), high.tolist()), strict=False))

    return study.remembered(("extents", study.structure), measure)


def strays(study: OrdinaryStudy, model: Model) -> float:
    """The share of its time that the model spends where the data give no reason to be.

    It runs from starts in and around the data, under constant controls from their range.
    """
    every = [*extents(study).values()]
    count = len(model.system.states)
    low, high = np.array(every).T
    swing = high - low
    never_negative = np.array([extent.never_negative for extent in every])
    margin = MARGIN * swing * (np.arange(len(every)) < count)
    least = np.where(never_negative, np.fmax(low - margin, low.clip(min=0) / 4), low - margin)
    shares = np.random.default_rng(0).random((len(every), RUNS)).argsort().T / (RUNS - 1)
    points = least + shares * (high + margin - least)
    end = HORIZON * float(study.observed().times.max())
    times = torch.linspace(0, end, SAMPLES + 1, dtype=torch.float64).expand(RUNS, -1)
    held = torch.from_numpy(points[:, None, count:]).expand(-1, SAMPLES + 1, -1)
    control = from_samples(times, held, torch.full((RUNS,), SAMPLES + 1))
    paths = OrdinaryFlow.of(times, control, 1e-3).solve(model, points[:, :count].copy())[:, 1:]
    bottom = np.where(never_negative, -FAR_BELOW * high, low - ASTRAY * swing)[:count]
    inside = (paths >= bottom) & (paths <= (high + ASTRAY * swing)[:count])
    return float(1 - inside.all(-1).mean())


def constant_sums(study: OrdinaryStudy) -> np.ndarray:
    """The weights of sums of states that do not change along any trajectory, one in each row."""
    return study.remembered("constant sums", partial(_constant_sums, study))


def _constant_sums(study: OrdinaryStudy) -> np.ndarray:
    data = study.observed()
    states = data.states[evenly(len(data), 256), :4096].double().numpy()
    count = states.shape[-1]
    states = np.where(np.isfinite(states).all(-1, keepdims=True), states, np.nan)
    states = states[np.isfinite(states[..., 0]).any(1)]
    moves = _complete(np.diff(states, axis=1))
    if len(moves) < 3 * count:
        return np.zeros((0, count))
    # If a sum is constant, samples that are far apart differ no more than neighbours do.
    seen = np.isfinite(states[..., :1]).sum(1, keepdims=True)
    away = _complete((states - np.nanmean(states, 1, keepdims=True)) / (1 - 1 / seen + 1e-9) ** 0.5)
    options = itertools.product(WEIGHTS, repeat=count) if count <= MOST_SUMMED else [[1] * count]
    weights = np.array(sorted(options, key=lambda w: (np.abs(w).sum(), -sum(w))), float)
    weights = weights[np.count_nonzero(weights, 1) > 1]
    apart, adjacent = (
        np.transpose(np.linalg.qr(part, "r")) / len(part) ** 0.5 for part in (away, moves)
    )
    allowed = (NOISE_ALLOWED + 2 / len(moves) ** 0.5) / 2

    def unsteadiness(weights: np.ndarray) -> np.ndarray:
        """Of each sum: its variance, over the most that noise and rounding would give it."""
        rounding = ROUNDED**2 * (weights**2 @ np.square(apart).sum(1)) + 1e-300
        noise = allowed * np.square(weights @ adjacent).sum(-1) + rounding
        return np.square(weights @ apart).sum(-1) / noise

    found = np.zeros((0, count))
    for row in weights[unsteadiness(weights) < 1]:
        needed = unsteadiness(row * (1 - np.eye(count))[row != 0]) > NEEDED
        if needed.all() and np.linalg.matrix_rank(more := np.vstack([found, row])) > len(found):
            found = more
    return found if len(found) < count else found[:0]


def _complete(table: np.ndarray) -> np.ndarray:
    rows = table.reshape(-1, table.shape[-1])
    return rows[np.isfinite(rows).all(1)]
