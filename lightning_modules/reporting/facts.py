"""What a checkpoint keeps about any delivered model: its errors, its range and its network."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules.trajectories import evenly
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.system import Model
from lightning_modules.reporting import bands
from lightning_modules.stages.base import REFIT, Standing


def common_facts(now: Standing, record: Sequence[tuple[str, float, bool]]) -> dict[str, Any]:
    study, model, kept = now.study, now.best, [error for _, error, was_kept in record if was_kept]
    # A refit has seen the validation data, whose errors are then too small.
    optimism = kept[-2] / kept[-1] if now.winner == REFIT and len(kept) > 1 and kept[-1] else 1
    predicted, seen = study.validated(model)[1], study.observed(whole=True)
    spread, factor = (
        predicted.new_tensor(model.system.output_spread),
        min(4.0, max(1.0, optimism)) ** 0.5,
    )
    values = seen.take(evenly(len(seen), max(1, 2**24 // seen.states[0].numel()))).states.flatten(
        0, -2
    )
    return {
        "errors": bands.calibrate(study.validation, predicted, spread, factor),
        "range": [
            values.nan_to_num(math.inf).amin(0).tolist(),
            values.nan_to_num(-math.inf).amax(0).tolist(),
        ],
        "network_share": network_share(model, study.library.probe),
    }


def network_share(model: Model, inputs: Tensor) -> float:
    """The network's RMS over the sum of the two parts', for the rate where it is largest."""
    if not model.networks:
        return 0.0
    silent = tuple(n._replace(gain=(0.0,) * len(n.gain)) for n in model.system.networks)
    plain = model.where(outputs=model.system.inputs[: len(model.system.outputs)])
    both, rest = (Evaluator(each).rates(inputs) for each in (plain, plain.where(networks=silent)))
    network = torch.linalg.norm(both - rest, dim=0)
    return float((network / (network + rest.norm(dim=0)).clamp(min=1e-300)).max())
