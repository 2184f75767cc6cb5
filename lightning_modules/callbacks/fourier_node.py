"""Algorithm 1 of the Fourier NODE paper, step by step."""

import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import mse_loss

from datamodules.trajectories import Trajectories
from lightning_modules.callbacks.schedule import Schedule
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.plain import from_plain, to_plain
from lightning_modules.fields.system import Model
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.matching import Matching, features
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.flows.ordinary import TIGHTEST
from lightning_modules.stages.base import Objective, Standing
from lightning_modules.structure.partial import base_for_network
from lightning_modules.structure.terms import by_matching
from lightning_modules.thresholds import DENSE, WORTH_ANOTHER
from solvers.ode import refine

# Step 1: set the cutoff K and the field. K is chosen with the derivatives, in step 2.


def with_network(now: Standing) -> Model:
    """The best model so far, and a network of the size of what that leaves."""
    study = now.study
    model = now.best
    if model.networks:
        return model
    if isinstance(study, PartialStudy) and study.has_terms:
        model = base_for_network(study, model)
    left = study.samples().misfit(model).square().mean(0).sqrt().cpu().numpy()
    scale = study.library.rate_scale
    return study.with_network(model, left * (left / scale > 1e-6 * (left / scale).max()))


# Step 2: estimate the derivatives in time and space. That is `study.samples()`.
# Step 3: lower the matching loss. A polynomial's is linear, and a network's takes Adam, and then
# Levenberg-Marquardt together with the polynomial.


def least_squares(
    now: Standing, whole: bool = False, found: Model | None = None
) -> tuple[Model, float]:
    """`found` is what the search for a structure has already made of the observed samples."""
    study = now.study
    model = found if found and not study.fill else by_matching(study, whole)
    samples = study.samples(whole)
    return model, Matching.fit(model, samples.draw(2**13), study.library.rate_scale).mean


def adam_objective(now: Standing, generator: torch.Generator, graphed: bool) -> Objective:
    """On random batches, for the network alone. No step waits for the device."""
    study = now.study
    model = now.model
    (network,) = model.system.networks
    key = (model.system.networks, model.terms, study.fill)
    if study.memo.get("batches", [None])[0] != key:  # so that a CUDA graph is captured once
        study.memo["batches"] = key, *_batch_loss(study, model, graphed and network.built_in)
    _, loss, groups, count = study.memo["batches"]
    block = model.parameters[network.name]

    def losses(vector: Tensor) -> Iterator[Tensor]:
        free, given = (
            torch.tensor(part, device=vector.device) for part in (block.free, block.values)
        )
        while True:
            draws = torch.randint(groups, (max(1, 2**18 // count), count), generator=generator)
            for rows in draws.to(vector.device):
                yield loss(rows, vector if network.built_in else torch.where(free, vector, given))

    def result(vector: np.ndarray) -> Model:
        return model.changed(network.name, values=np.where(block.free, vector, block.values))

    return Objective(block.values, losses, result)


def _batch_loss(study: OrdinaryStudy, model: Model, graphed: bool) -> tuple[Callable, int, int]:
    """From groups of samples and the weights to the loss; the groups in all, and in a batch."""
    samples = study.samples()
    (network,) = model.system.networks
    inputs = samples.inputs
    device = samples.inputs.device
    centre, reach, gain = map(inputs.new_tensor, (network.centre, network.reach, network.gain))
    without = model.where(networks=(network._replace(gain=(0.0,) * len(gain)),))
    given = torch.cat([Evaluator(without, device).rates(part) for part in inputs.split(2**14)])
    left = (samples.rates - given) / gain.where(gain > 0, 1)
    weights = samples.weights * (gain > 0)
    arguments = features(model, model.arguments(network.name), device)(inputs).T
    columns = ((arguments - centre) / reach, samples.project(left) * weights, weights)
    table = torch.cat(columns, 1).unflatten(0, (-1, samples.group))
    sizes = [c.shape[1] for c in columns]

    def loss(rows: Tensor, vector: Tensor) -> Tensor:
        x, target, weight = table.index_select(0, rows).flatten(0, 1).split(sizes, 1)
        rates = samples.project(network.core(vector)(x)) * weight
        return (
            mse_loss(rates, target)
            if study.options["squared"]
            else (rates - target).norm(dim=1).mean()
        )

    count = -(-study.options["batch_size"] // samples.group)
    if not (graphed and table.is_cuda):
        return loss, len(table), count
    example = (
        table.new_zeros(count, dtype=torch.long),
        table.new_zeros(sum(network.parts), requires_grad=True),
    )
    gc.collect()  # an older graph that was freed during the capture would break it
    with torch.autocast("cuda", enabled=False):
        return torch.cuda.make_graphed_callables(loss, example), len(table), count


def second_order(now: Standing, iterations: int = 12, whole: bool = False) -> tuple[Model, float]:
    """On a fresh draw of 8000 residuals."""
    study = now.study
    rows = 8000 // len(now.model.system.states)
    fit = Matching.fit(
        now.model, study.samples(whole).draw(rows, now.epoch), study.library.rate_scale
    )
    fit = fit.regularised(fit.mean, about_zero=True).minimised(iterations, tolerance=1e-3)
    return fit.model, fit.mean


class Augmentation(Callback):
    """Steps 4 to 6, once the schedule has ended a round of step 3.

    Attributes:
        doublings: How often N has been doubled in the targets now in use.
        teacher: The model that solved for their midpoints, from which a resumed fit redoes it.
    """

    def __init__(self, schedule: Schedule, most: int) -> None:
        self.schedule = schedule
        self.most = most
        self.doublings = 0
        self._rounds = 0
        self.teacher: Model | None = None
        self._before: tuple[int, Model | None, float] | None = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedule = self.schedule
        if not schedule.waiting:
            return
        _, error, promising = schedule.record[-1]
        if self._before is not None:  # this round came after a doubling, which may be undone
            doublings, teacher, earlier = self._before
            if not promising:
                self._use(doublings, teacher)
            promising = promising and error < WORTH_ANOTHER * earlier
        # Step 4: stop if the validation loss is below the threshold.
        study: OrdinaryStudy = schedule.now.study
        done = (
            error <= max(study.options["threshold"], schedule.stage.goal)
            or self._rounds == self.most
        )
        if done or not promising or not gains_from_midpoints(study, error):
            self._before = None
            self._rounds = 0
            schedule.advance()
            return
        # Steps 5 and 6: predict the midpoints, and set N to 2N − 1. K rises with it.
        self._before = (self.doublings, self.teacher, error)
        self._rounds = self._rounds + 1
        self._use(min(self.most, self.doublings + 1), schedule.model)
        # Return to step 2.
        schedule.repeat(f" (N = {schedule.now.study.targets().samples})")

    def _use(self, doublings: int, teacher: Model | None) -> None:
        self.doublings = doublings
        self.teacher = teacher
        study = self.schedule.now.study
        fill = teacher and partial(with_midpoints, teacher, doublings)
        self.schedule.now = self.schedule.now._replace(
            study=replace(study, fill=fill, doublings=doublings)
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._use(self.doublings, self.teacher)

    def state_dict(self) -> dict[str, Any]:
        before = self._before and (self._before[0], to_plain(self._before[1]), self._before[2])
        return {"now": (self.doublings, to_plain(self.teacher), self._rounds), "before": before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        (self.doublings, teacher, self._rounds) = state_dict["now"]
        before = state_dict["before"]
        self.teacher = teacher and from_plain(teacher)
        self._before = before and (before[0], before[1] and from_plain(before[1]), before[2])


def gains_from_midpoints(study: OrdinaryStudy, error: float) -> bool:
    """Whether sparse samples, and not noise or the field, may be what limits the fit."""
    if study.structure.hidden:
        return False
    if study.doublings or study.derivative[:2] != ("fourier", None):
        return True
    return float(study.targets().band.max()) > 0.75 * DENSE and study.roughness > 3e-3 * error


def with_midpoints(teacher: Model, doublings: int, data: Trajectories) -> Trajectories:
    """`data` with N samples turned into 2N − 1, `doublings` times over.

    Each interval is solved from its first sample, and the miss at its second is spread along it,
    so every new sample rests on both neighbours. The observed samples stay as they are.
    """
    device = data.times.device
    data = data.to(torch.device("cpu"))
    pieces = 2**doublings
    count, samples = data.times.shape
    times, _ = refine(data.times, torch.full((samples - 1,), pieces))
    owner = torch.arange(count).repeat_interleave(samples - 1)
    intervals = times.unfold(1, pieces + 1, pieces).flatten(0, 1)
    first, second = (part.flatten(0, 1) for part in (data.states[:, :-1], data.states[:, 1:]))
    paths = first[:, None].repeat_interleave(pieces + 1, 1)
    known = torch.nonzero(first.flatten(1).isfinite().all(1))[:, 0]
    paths[~first.flatten(1).isfinite().all(1), 1:] = math.nan
    for rows in known.split(max(1, 2**15 // first[0].numel())) if len(known) else ():
        given: dict[str, Any] = {
            "times": intervals[rows],
            "states": paths[rows],
            "context": torch.ones_like(rows),
        }
        short = replace(data, control=data.control.take(owner[rows]), **given)
        paths[rows] = forecast(teacher, short, None if data.grid else TIGHTEST, device).to(
            paths.dtype
        )
    share = torch.linspace(0, 1, pieces + 1, dtype=paths.dtype).view(-1, *[1] * (first.ndim - 1))
    paths += share * (second - paths[:, -1])[:, None]
    paths[:, 0] = first
    states = torch.cat([paths[:, :-1].reshape(count, -1, *first.shape[1:]), data.states[:, -1:]], 1)
    return replace(data, times=times, states=states).to(device)
