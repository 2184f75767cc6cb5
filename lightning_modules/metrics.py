"""The error of free-running roll-outs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from datamodules.trajectories import Trajectories

# In `score`, a sample counts as at most this many variances off, so that models can be ranked
# even where one of their roll-outs diverges.
CAP = 25.0
# Errors at least this white are noise, which no richer model can explain.
NOISE = 0.88
# The share of the variance from which the samples' roughness biases their derivatives.
NOISY = 2.5e-5
# A chaotic roll-out is valid until its error passes this share of the states' RMS spread.
VALID = 0.4
SUMS = (
    "count",
    "squared",
    "absolute",
    "energy",
    "relative",
    "sized",
    "scaled",
    "capped",
    "rough",
    "pairs",
    "diverged",
)


class Score(NamedTuple):
    """What decides between models: the capped, scaled MSE, and how white the errors are."""

    error: float = math.inf
    whiteness: float = 0.0
    diverged: float = 0.0  # the share of the roll-outs

    @classmethod
    def of(cls, results: dict[str, float]) -> "Score":
        return cls(results["score"], results["whiteness"], results["diverged_share"])


class RolloutError(Metric):
    """Sums over every scored sample. A diverged trajectory makes the means infinite."""

    full_state_update = False
    sums: Tensor
    valid_times: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(len(SUMS), dtype=torch.float64), "sum")
        self.add_state("valid_times", [], "cat")

    def update(
        self, predicted: Tensor, data: Trajectories, spread: Tensor, weights: Tensor
    ) -> None:
        """`spread` is the states' standard deviation in training, and `weights` the loss's."""
        truth = data.states.double()
        scored = data.mask & data.per_sample(data.index >= data.context[:, None])
        errors = torch.where(
            scored, (predicted - truth).nan_to_num(math.inf, math.inf, math.inf), 0
        )
        truth = torch.where(scored, truth, 0)
        capped = (errors * weights).nan_to_num(0).clamp(-(CAP**0.5), CAP**0.5)
        both = scored[:, 1:] & scored[:, :-1]
        sums = {
            "count": scored.sum(),
            "squared": errors.square().sum(),
            "absolute": errors.abs().sum(),
            "energy": truth.square().sum(),
            "relative": torch.where(truth != 0, errors / truth, 0).abs().sum(),
            "sized": truth.count_nonzero(),
            "scaled": (errors / spread).square().sum(),
            "capped": capped.square().sum(),
            "rough": (capped.diff(dim=1) * both).square().sum(),
            "pairs": both.sum(),
            "diverged": errors.isinf().flatten(1).any(1).sum(),
        }
        self.sums += torch.stack([sums[name].double() for name in SUMS])
        lost = errors.square().flatten(2).sum(-1) > VALID**2 * spread.square().sum()
        ends = torch.where(lost, data.times, data.times[:, -1:]).amin(1)
        self.valid_times.append(ends - data.times[:, 0])

    def compute(self) -> dict[str, Tensor]:
        sums = dict(zip(SUMS, self.sums, strict=True))
        count = sums["count"].clamp(min=1)
        score, valid_times = sums["capped"] / count, dim_zero_cat(self.valid_times)
        return {
            "mse": sums["squared"] / count,
            "rmse": (sums["squared"] / count).sqrt(),
            "mae": sums["absolute"] / count,
            "relative_l2": (sums["squared"] / sums["energy"].clamp(min=1e-300)).sqrt(),
            "relative_mse": sums["scaled"] / count,
            "mean_relative_error": sums["relative"] / sums["sized"].clamp(min=1),
            "diverged": sums["diverged"],
            "diverged_share": sums["diverged"] / max(1, len(valid_times)),
            "score": score,
            "whiteness": sums["rough"] / sums["pairs"].clamp(min=1) / (2 * score).clamp(min=1e-300),
            "valid_time": valid_times.quantile(0.5),
        }

    def results(self) -> dict[str, float]:
        """Reduced over all processes, each of which must call this. It starts afresh afterwards."""
        if not self.update_called:  # this process had no share
            self._update_count = 1
            self.valid_times.append(self.sums.new_zeros(0))
        results = {name: float(value) for name, value in self.compute().items()}
        self.reset()
        return results
