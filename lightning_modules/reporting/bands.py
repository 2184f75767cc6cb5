"""Prediction intervals, calibrated on the validation roll-outs.

A band has two parts. Validation tells how noise and the model's error grow with the lead time.
Forecasts from the history with fresh noise tell what the uncertain start adds for this trajectory.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.trajectories import Trajectories
from lightning_modules.fields.system import Model
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.ordinary import MOST_HISTORY

LEADS = 8
LEVELS = (0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999)
RESAMPLES = 24


def _lead(data: Trajectories) -> Tensor:
    return data.times - data.times.gather(1, data.context.clamp(min=1)[:, None] - 1)


def calibrate(
    data: Trajectories, predicted: Tensor, spread: Tensor, optimism: float
) -> dict[str, Any]:
    """Plain lists: the errors' RMS by lead time, their noise, and their quantiles in those units.

    `optimism` is how much smaller the errors have become since the model has seen these data.
    """
    errors = ((predicted - data.states) / spread).masked_fill(
        data.per_sample(_lead(data) <= 0), torch.nan
    )
    noise = (errors.diff(dim=1).square().flatten(0, -2).nanmean(0) / 2).sqrt().nan_to_num()
    lead = _lead(data)
    order = lead[lead > 0].argsort()
    errors = errors[lead > 0][order].reshape(len(order), -1, len(spread))
    groups = min(LEADS, max(1, len(order) // 30))
    parts = errors.tensor_split(groups)
    sizes = (
        torch.stack([part.square().nanmean((0, 1)).sqrt() for part in parts])
        .nan_to_num(1.0)
        .clamp(min=1e-12)
    )
    scaled = torch.cat(
        [(part / size).abs().flatten() for part, size in zip(parts, sizes, strict=True)]
    )
    finite = scaled[scaled.isfinite()].cpu().numpy()
    return {
        "leads": [float(part.mean()) for part in lead[lead > 0][order].tensor_split(groups)],
        "sizes": (sizes * optimism).tolist(),
        "noise": noise.minimum(sizes.amin(0)).tolist(),
        "quantiles": np.quantile(finite if len(finite) else [0.0, 2.0], LEVELS).tolist(),
    }


def half_width(
    model: Model, table: dict[str, Any], data: Trajectories, predicted: Tensor, level: float
) -> Tensor:
    """How far to either side of `predicted` a share `level` of new samples should fall."""
    from scipy.special import ndtri

    spread = predicted.new_tensor(model.system.output_spread)
    lead, noise = _lead(data).numpy(), torch.tensor(table["noise"], dtype=torch.float64)
    sizes = torch.from_numpy(
        np.stack([np.interp(lead, table["leads"], s) for s in np.transpose(table["sizes"])], -1)
    )
    # Past the longest lead that was validated, the model's own error is taken to grow in
    # proportion.
    beyond = torch.from_numpy(lead / (1.2 * table["leads"][-1])).clamp(min=1)[..., None]
    drift = ((sizes.square() - noise.square()).clamp(min=0) * beyond**2).minimum(
        sizes.square().clamp(min=2)
    )
    variance = (
        (drift + noise.square()).view(*lead.shape, *[1] * len(data.grid), -1).expand_as(predicted)
    )
    if noise.max() > 1e-6 and int(data.context.min()) < MOST_HISTORY:
        generator, moved = torch.Generator().manual_seed(0), torch.zeros_like(predicted)
        copies = max(1, min(RESAMPLES, 2**21 // predicted.numel()))
        for _ in range(-(-RESAMPLES // copies)):
            many = data.take(torch.arange(len(data)).repeat(copies))
            fresh = (
                torch.randn(many.states.shape, generator=generator, dtype=torch.float64)
                * noise
                * spread
            )
            others = forecast(model, replace(many, states=many.states + fresh)).unflatten(
                0, (copies, -1)
            )
            moved += ((others - predicted) / spread).square().nan_to_num(4.0).clamp(max=4).mean(0)
        share = (1 - data.context / MOST_HISTORY).clamp(min=0)[:, None]
        variance = variance + data.per_sample(share) * moved / -(-RESAMPLES // copies)
    # Few validation samples understate the tails, so the band is never narrower than a normal one.
    factor = max(float(np.interp(level, LEVELS, table["quantiles"])), float(ndtri((1 + level) / 2)))
    return factor * variance.sqrt() * spread
