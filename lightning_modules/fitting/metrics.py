"""The errors of free-running roll-outs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.trajectories import Trajectories
from lightning_modules.fields.system import Model
from lightning_modules.fitting.judge import Score
from lightning_modules.fitting.noise import Noise

# In a score, a sample is at most this many deviations off, so that diverging models can be ranked.
CAP = 5.0
# A chaotic roll-out is valid until its error passes this share of the states' RMS spread.
VALID = 0.4


def predicted_part(data: Trajectories, model: Model) -> Trajectories:
    """Without the values at measured walls, which a forecast is given."""
    domain = model.system.domain
    if domain is None or not domain.measured:
        return data
    inside = torch.from_numpy(domain.inside(data.states.shape[2:]))
    return replace(data, states=data.states.where(inside, math.nan))


@np.errstate(all="ignore")
def scored_errors(predicted: np.ndarray, data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """Infinite where a roll-out has diverged, and zero where nothing is scored; and what is."""
    truth = data.states.numpy()
    scored = np.isfinite(truth) & data.per_sample(data.index >= data.context[:, None]).numpy()
    errors = np.where(scored, predicted - truth, 0)
    errors[~np.isfinite(errors)] = math.inf
    return errors, scored


def score_of(predicted: np.ndarray, data: Trajectories, weights: np.ndarray) -> Score:
    errors, scored = scored_errors(predicted, data)
    noise = Noise.of((errors * weights).clip(-CAP, CAP), scored)
    diverged = np.isinf(errors).reshape(len(errors), -1).any(1).mean()
    return Score(float(noise.variance), float(noise.whiteness), float(diverged))


class Errors(NamedTuple):
    """Sums over every scored sample of a batch. A diverged trajectory makes them infinite."""

    sums: dict[str, Any]
    valid_times: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, predicted: np.ndarray, data: Trajectories, model: Model) -> "Errors":
        spread = model.system.output_spread
        data = predicted_part(data, model)
        errors, scored = scored_errors(predicted, data)
        truth = np.where(scored, data.states.double().numpy(), 0)
        times = data.times.numpy()
        squares = errors**2
        sums = {
            "count": scored.sum(),
            "squared": squares.sum(),
            "absolute": abs(errors).sum(),
            "energy": np.square(truth).sum(),
            "relative": abs(errors / truth)[truth != 0].sum(),
            "sized": np.count_nonzero(truth),
            "scaled": (squares / np.square(spread)).sum(),
            "diverged": np.isinf(errors).reshape(len(errors), -1).any(1).sum(),
        }
        lost = squares.reshape(*times.shape, -1).sum(-1) > VALID**2 * np.square(spread).sum()
        return cls(sums, np.where(lost, times, times[:, -1:]).min(1) - times[:, 0])


def metrics(batches: Sequence[Errors]) -> dict[str, float]:
    sums = {name: float(sum(batch.sums[name] for batch in batches)) for name in batches[0].sums}
    count = max(1, sums["count"])
    return {
        "mse": sums["squared"] / count,
        "rmse": math.sqrt(sums["squared"] / count),
        "mae": sums["absolute"] / count,
        "relative_l2": math.sqrt(sums["squared"] / max(sums["energy"], 1e-300)),
        "relative_mse": sums["scaled"] / count,
        "mean_relative_error": sums["relative"] / max(1, sums["sized"]),
        "diverged": sums["diverged"],
    }
