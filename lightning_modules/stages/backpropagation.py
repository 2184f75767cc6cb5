"""A Neural ODE's training: gradients of short roll-outs, through torchdiffeq."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from datamodules import ranks
from datamodules.targets import Derivative, smoothed
from datamodules.trajectories import Trajectories
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.simulation import first_guess
from lightning_modules.stages.base import Objective, Standing
from lightning_modules.structure.shooting import MOST_SAMPLES
from solvers.ode import adaptive, march, stage_controls


def _windows(study: OrdinaryStudy) -> tuple[Trajectories, Tensor]:
    """And their starts, which are smoothed, unless they are whole trajectories as published."""
    length, whole = study.options["window"], not study.options["finish"]
    # Smoothing needs longer stretches than the windows, but not all of a very long record.
    data = study.windows(16 * max(length, 64), 2 * MOST_SAMPLES, whole)
    guide = smoothed(data, Derivative(hidden=study.structure.hidden))[0]
    both = replace(data, states=torch.cat([data.states, guide], -1))
    windows = both.windows(length, 1, max(8, MOST_SAMPLES // min(length, data.times.shape[1])))
    truth, starts = windows.states.split([data.states.shape[-1], guide.shape[-1]], -1)
    sampled = torch.from_numpy(first_guess(study.library.blank, truth.numpy()))
    raw = ~starts[:, 0].isfinite()
    raw[:, : truth.shape[-1]] |= truth[:, 0].isfinite() & (length >= data.times.shape[1])
    return replace(windows, states=truth), torch.where(raw, sampled, starts[:, 0])


def objective(now: Standing, generator: torch.Generator) -> Objective:
    study, model, options = now.study, now.model, now.study.options
    windows, starts = study.remembered(
        ("backpropagation", study.structure), lambda: _windows(study)
    )
    device, method, units = study.source.device, options["method"], study.library.units(model)
    weights = torch.from_numpy(study.weights(model, windows.states.numpy()) * windows.mask.numpy())
    windows, starts, weights = windows.to(device), starts.to(device), weights.to(device)
    controls = stage_controls(
        windows.control, windows.times, "euler" if method == "euler" else "rk4"
    )
    truth, own = windows.states.nan_to_num(), ranks.own_share(len(windows))

    def losses(vector: Tensor) -> Iterator[Tensor]:
        scale, spread = vector.new_tensor(units), vector.new_tensor(model.system.spread)
        while True:
            rows = own[torch.randperm(len(own), generator=generator)[: options["batch_size"]]]
            rates, times = Evaluator.of_vector(model, vector * scale).rates, windows.times[rows]
            if method != "dopri5":
                paths = march(rates, starts[rows], times.diff(), controls[rows], method)
            else:
                try:
                    paths = adaptive(rates, starts[rows], times, windows.control.take(rows), spread)
                except AssertionError:  # torchdiffeq's way to say that the field has grown stiff
                    return
            yield ((paths[..., : truth.shape[-1]] - truth[rows]) * weights[rows]).square().mean()

    return Objective(
        model.parameters.vector / units, losses, lambda v: model.with_vector(v * units)
    )
