"""The range of the states and controls that a model was fitted on, and how far data leave it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.cleaning import Wrap
from datamodules.trajectories import Names, Trajectories, evenly
from lightning_modules.fields.expressions import nodes
from lightning_modules.fields.system import Model
from lightning_modules.reporting.checks import values_of

# A value counts as outside the fitted range from this share of that range beyond it.
MARGIN = 0.1


def fitted_ranges(data: Trajectories, model: Model, wraps: Sequence[Wrap]) -> dict[str, Any]:
    """The facts that `excess` reads. None binds an angle that wraps, or a state without effect."""
    values = values_of(data)
    some = data.take(evenly(len(data), max(1, 2**22 // data.states[0].numel())))
    controls = some.control.with_degree(0)(some.times).flatten(0, -2).numpy()
    system = model.system
    driving = {*nodes([*system.rates, *(term.expr for term in system.terms)])}
    leaves = {part.value for part in driving if part.op in ("state", "output")}
    idle = [k for k in range(len(system.measured)) if k not in leaves]
    return {
        "range": [np.nanmin(values, 0).tolist(), np.nanmax(values, 0).tolist()],
        "control_range": [controls.min(0).tolist(), controls.max(0).tolist()],
        "unbound": [
            *(wrap[0] for wrap in wraps),
            *(idle if system.measures_states and not system.domain else []),
        ],
    }


def _ends(facts: Mapping[str, Any]) -> np.ndarray:
    """(2, states and controls). Older checkpoints have no range of the controls."""
    return np.concatenate([facts["range"], facts.get("control_range", [[], []])], 1)


def excess(facts: Mapping[str, Any], data: Trajectories, predicted: Tensor) -> np.ndarray:
    """(trajectories, samples, states and controls): the ranges by which a forecast is outside."""
    low, high = _ends(facts)
    controls = (
        data.control.with_degree(0)(data.times) if data.names.controls else predicted[..., :0]
    )
    values = torch.cat([predicted, controls.to(predicted)], -1)[..., : len(low)].numpy()
    width = np.where(high > low, high - low, np.where(high == 0, 1.0, abs(high)))
    beyond = np.nan_to_num(np.maximum(low - values, values - high) / width, posinf=0).clip(min=0)
    beyond[..., facts.get("unbound", [])] = 0
    ahead = (data.index >= data.context[:, None]) & (data.index < data.lengths[:, None])
    return beyond.reshape(*ahead.shape, -1, len(low)).max(2) * ahead.numpy()[..., None]


def departures(facts: Mapping[str, Any], data: Trajectories, predicted: Tensor) -> np.ndarray:
    """(trajectories, states and controls): the first sample that is well outside, or −1."""
    if "range" not in facts:
        return np.full((len(data), 0), -1)
    outside = excess(facts, data, predicted) > MARGIN
    return np.where(outside.any(1), outside.argmax(1), -1)


def beyond_range(facts: Mapping[str, Any], names: Names, first: np.ndarray) -> list[str]:
    """A note for each state and control that has one of these `departures`."""
    notes = []
    for place in np.flatnonzero((first >= 0).any(0)):
        low, high = _ends(facts)[:, place]
        row = int(np.argmax(first[:, place] >= 0))
        notes.append(
            f"{(*names.states, *names.controls)[place]!r} leaves the range that the model was "
            f"fitted on ({low:.4g} to {high:.4g}), first in trajectory {row + 1} at its row "
            f"{first[row, place] + 1}."
        )
    return notes
