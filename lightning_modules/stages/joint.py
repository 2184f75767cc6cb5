"""Algorithm 1 of the Neural FDE paper: one Adam over the field and the order, through the solver.

`begin` and then `objective` follow it line by line. The schedule takes the steps of Adam.
"""

from collections.abc import Iterator
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules import ranks
from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.networks import Network, initialised
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import DIRECT, ORDER, Model
from lightning_modules.fitting.fit import MOST_WEIGHTS
from lightning_modules.fitting.fractional import HIGHEST_ORDER, LOWEST_ORDER, FractionalStudy
from lightning_modules.fitting.settling import FractionalFit, settled
from lightning_modules.fitting.simulation import tuned
from lightning_modules.flows import caputo, driving
from lightning_modules.flows.fractional import training_mesh
from lightning_modules.stages.base import GradientStage, Objective, Stage, Standing, adam_options
from lightning_modules.thresholds import FAR_FROM_ZERO
from solvers import SolverError
from solvers.fractional.problem import Guess

# The order's network is fed this constant, which is also the published start.
START = 0.99
ORDER_NETWORK, ORDER_WIDTH = "order network", 32
# Adam's settings where Levenberg-Marquardt follows, and where this stage has to do the work.
BRIEF: dict[str, Any] = {"epochs": 2, "steps": 12, "rate": 2e-4, "decay": 0.2}
WORKING: dict[str, Any] = {"epochs": 12, "steps": 80, "rate": 5e-3, "decay": 0.02}
# After a scan, a first step at this learning rate moves the outputs by as much as they are off.
FULL_STEP = 1e-2
# The trajectories in a step, where this stage does the work.
BATCH = 8
# A layer with more inputs than this takes steps that are shorter in proportion.
WIDE = 32


def begin(now: Standing) -> Model:
    """Initialise the field's weights θ, and the order's φ so that they give the present α."""
    model, study = now.best, now.study
    if not study.options["start"] and study.has_network and not model.networks:
        model = study.with_network(model, _first_gain(study))
    network = _order_network(model)
    seed = study.structure.seed + 1
    alpha = model.parameters[ORDER].values
    phi = initialised(network, seed)[1].values.copy()
    last = (ORDER_WIDTH + 1) * len(alpha)
    phi[-last:] = np.random.default_rng(seed).uniform(-1, 1, last) / ORDER_WIDTH**0.5
    wanted = torch.tensor(np.where(alpha == 1, START, alpha % 1)).logit()
    phi[-len(alpha) :] += (wanted - _logits(model, torch.from_numpy(phi))).numpy()
    return model.with_block(ORDER_NETWORK, Block.of(phi, free=False))


def objective(now: Standing, generator: torch.Generator) -> Objective:
    study, model = now.study, now.model
    scale = study.remembered(("joint", now.best), lambda: _step_scale(now))
    unknowns = _Unknowns(study, model, scale)
    batches = _batches(study, _prepared(study, model), generator)

    def losses(vector: Tensor) -> Iterator[Tensor]:
        for batch in cycle(batches):  # for each iteration:
            values = unknowns.values(vector)  # α ← α_φ
            outputs = batch.solve(values)  # h ← Solve(α, f_θ, h₀, t₀ … t_f)
            if outputs is None:
                return
            loss = batch.loss(outputs)  # evaluate the loss, by which Adam updates θ and φ
            yield loss if _published(study) else _relative(loss)

    return Objective(unknowns.start, losses, unknowns.model)  # return θ and α


def joint_stage(study: FractionalStudy) -> Stage:
    given = {key: value for key, value in adam_options(study.options).items() if value is not None}
    settings = (WORKING if _works(study) else BRIEF) | given
    return GradientStage(name="joint", begin=begin, objective=objective, **settings)


def _published(study: FractionalStudy) -> bool:
    return study.options["method"] == "pece"


def _relative(loss: Tensor) -> Tensor:
    """With its logarithm's gradient, which neither Adam's ε nor its memory of the start swamps."""
    value = loss.detach()
    return value + (loss - value) / (value + 1e-300)


def _works(study: FractionalStudy) -> bool:
    """Whether there is no scan before it, or a network too large for the steps after it."""
    if study.has_terms or not study.options["start"]:
        return not study.options["start"]
    blank = study.with_network(study.library.blank, study.library.rate_scale)
    return sum(blank.system.networks[0].parts) > 10 * MOST_WEIGHTS


def _first_gain(study: FractionalStudy) -> np.ndarray:
    """The size of each rate: that of the fastest changes over a fiftieth of the samples."""
    scale = study.library.rate_scale
    if _published(study):
        return scale
    data = study.thinned(whole=True)
    lag = 1 + data.times.shape[1] // 50
    spans = (data.times[:, lag:] - data.times[:, :-lag]) / study.library.blank.system.time_unit
    slopes = ((data.states[:, lag:] - data.states[:, :-lag]) / spans[..., None]).numpy()
    return np.fmax(np.nan_to_num(abs(slopes), posinf=0).max(1).mean(0), scale)


def _order_network(model: Model) -> Network:
    count = len(model.parameters[ORDER].values)
    return Network(ORDER_NETWORK, "tanh", (1, ORDER_WIDTH, count), (0.0,), (1.0,), (1.0,) * count)


def _logits(model: Model, phi: Tensor) -> Tensor:
    return _order_network(model).core(phi)(phi.new_full((1,), START))


class _Unknowns:
    """Adam's vector holds φ, and then θ in units of its effect, all over `scale`."""

    def __init__(self, study: FractionalStudy, model: Model, scale: float) -> None:
        self._model = model
        phi = model.parameters[ORDER_NETWORK].values
        self._units = scale * np.concatenate([np.ones_like(phi), _units(study, model)])
        self._split = [len(phi), len(model.parameters.vector)]
        self.start = np.concatenate([phi, model.parameters.vector]) / self._units

    def values(self, vector: Tensor) -> Tensor:
        """The model's free parameters. An order of exactly 1 stays, and one above 1 stays above."""
        phi, theta = (vector * vector.new_tensor(self._units)).split(self._split)
        parameters = self._model.parameters
        before = vector.new_tensor(parameters[ORDER].values)
        share = _logits(self._model, phi).sigmoid()
        alpha = (before.floor() + share).clamp(LOWEST_ORDER, HIGHEST_ORDER)
        places = torch.from_numpy(np.flatnonzero(parameters.among_free(ORDER))).to(vector.device)
        return theta.index_put((places,), torch.where(before == 1, 1.0, alpha))

    def model(self, vector: np.ndarray) -> Model:
        trained = self._model.with_vector(self.values(torch.from_numpy(vector)).numpy())
        return trained.changed(ORDER_NETWORK, values=(vector * self._units)[: self._split[0]])


def _units(study: FractionalStudy, model: Model) -> np.ndarray:
    units = study.library.units(model)
    system = model.system
    sizes = study.library.probe[:, len(system.outputs) : -1].square().mean(0).sqrt().numpy()
    gains = np.outer(system.output_spread, 1 / np.where(sizes > 0, sizes, 1)).ravel()
    units[model.parameters.among_free(DIRECT)] = gains[: len(model.parameters[DIRECT].values)]
    for network in () if _published(study) else system.networks:
        if network.built_in:  # Adam moves all weights alike, so a wide layer's steps add up
            shapes = pairwise(network.sizes)
            layers = [np.full((m + 1) * n, min(1.0, WIDE / m)) for m, n in shapes]
            units[model.parameters.among_free(network.name)] = np.concatenate(layers)
    return units


def _prepared(study: FractionalStudy, model: Model) -> FractionalFit:
    """After a scan, with fitted starts, and without the mesh's error, which Adam would fit."""
    fit = study.simulation(model)
    return settled(tuned(fit)) if study.options["start"] else fit


class _Batch:
    """Some of a fit's trajectories, as tensors on the device."""

    def __init__(self, study: FractionalStudy, fit: FractionalFit, rows: np.ndarray) -> None:
        part = fit.residual.take(rows)
        flow = part.flow
        device = study.source.device
        self._method = study.options["method"]
        self._model = fit.model
        self._dtype = torch.float64
        if self._method == "pece":  # on the data's own grid
            flow = flow.on(torch.cat([flow.mesh[:1], flow.times.flatten() / flow.unit]).unique())
        elif _works(study):  # Adam alone will not come near the errors of a quick solve
            flow = flow.on(training_mesh(flow.times, flow.control, flow.unit, rough=True))
            centre, spread = fit.model.system.scale
            near = (abs(centre) <= FAR_FROM_ZERO * spread).all()
            self._dtype = torch.float32 if near and kernel.compiles(fit.model) else torch.float64
        self._flow = flow.on(flow.mesh.to(device))
        self._drive = self._flow.drive(fit.model)
        count = fit.count * len(rows) / len(fit.starts)
        self._starts = torch.tensor(fit.starts[rows], device=device)
        self._correction = torch.tensor(flow.correction, device=device)
        self._controls = torch.tensor(driving.drive(fit.model, flow), device=device)
        self._truth = torch.tensor(np.nan_to_num(part.truth), device=device)
        self._weights = torch.tensor(part.weights * part.seen / count**0.5, device=device)
        self._guess: Guess | None = None

    def solve(self, values: Tensor) -> Tensor | None:
        """The outputs at the samples, unless the solver fails. It starts from the last solution."""
        flow = self._flow
        parts = (self._starts, self._drive, flow.running, self._method, self._dtype)
        evaluator = Evaluator.of_vector(self._model, values.to(self._dtype))
        problem = caputo.differentiable(evaluator, *parts)
        problem.rate.most_calls = 8 * len(flow.mesh) + 100
        try:
            solution = problem.solve(flow.mesh, self._guess)
        except SolverError:
            return None
        self._guess = Guess.of(solution)
        states = flow.at_samples(solution.states) + self._correction
        return evaluator.outputs(states, self._controls)

    def loss(self, outputs: Tensor) -> Tensor:
        return ((outputs - self._truth) * self._weights).square().sum()


def _batches(
    study: FractionalStudy, fit: FractionalFit, generator: torch.Generator
) -> list[_Batch]:
    """This process's trajectories: all at once, or a few at a time where many steps are taken."""
    rows = ranks.own_share(len(fit.starts))
    parts = -(-len(rows) // BATCH) if _works(study) and not _published(study) else 1
    rows = rows[torch.randperm(len(rows), generator=generator)]
    return [_Batch(study, fit, part.sort().values.numpy()) for part in rows.tensor_split(parts)]


def _step_scale(now: Standing) -> float:
    """The size of Adam's units that suits the stage's start.

    Adam's first step moves every entry alike, down the gradient, so its effect can be measured.
    """
    study = now.study
    if not study.options["start"]:
        return 1.0
    fit = _prepared(study, begin(now))
    unknowns = _Unknowns(study, fit.model, 1.0)
    batch = _Batch(study, fit, np.arange(len(fit.starts)))
    with torch.enable_grad():
        vector = torch.tensor(unknowns.start, device=study.source.device, requires_grad=True)
        outputs = batch.solve(unknowns.values(vector))
        if outputs is None or not 0 < fit.mean < np.inf:
            return 1.0
        (gradient,) = torch.autograd.grad(batch.loss(outputs), vector)
    nudge = 1e-7
    moved = fit.of(unknowns.model(unknowns.start - nudge * gradient.sign().cpu().numpy()))
    effect = np.linalg.norm(moved.errors - fit.errors) / nudge
    return float(np.fmin(1.0, fit.loss**0.5 / (FULL_STEP * effect + 1e-300)))
