"""Algorithm 1 of the Neural FDE paper: one Adam over the field and the order, through the solver.

`begin` and then `objective` follow it line by line. The schedule takes the steps of Adam.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules import ranks
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.networks import Network, initialised
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import DIRECT, ORDER, Model
from lightning_modules.fitting.fit import MOST_WEIGHTS
from lightning_modules.fitting.fractional import LOWEST_ORDER, FractionalStudy
from lightning_modules.fitting.settling import FractionalFit, settled
from lightning_modules.fitting.simulation import tuned
from lightning_modules.flows import caputo, driving
from lightning_modules.stages.base import GradientStage, Objective, Stage, Standing, adam_options
from solvers import SolverError
from solvers.fractional.problem import Guess

# The order's network is fed this constant, which is also the published start.
START = 0.99
ORDER_NETWORK, ORDER_WIDTH = "order network", 32
# Adam's settings where Levenberg-Marquardt follows, and where this stage has to do the work.
BRIEF: dict[str, Any] = {"epochs": 2, "steps": 12, "rate": 2e-4, "decay": 0.2}
WORKING: dict[str, Any] = {"epochs": 12, "steps": 50, "rate": 5e-3, "decay": 0.02}
# After a scan, a first step at this learning rate moves the outputs by as much as they are off.
FULL_STEP = 1e-2


def begin(now: Standing) -> Model:
    """Initialise the field's weights θ, and the order's φ so that they give the present α."""
    model, study = now.best, now.study
    if not study.options["start"] and study.has_network and not model.networks:
        model = study.with_network(model, study.library.rate_scale)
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
    scale, error = study.remembered(("joint", now.best), lambda: _step_scale(now))
    unknowns = _Unknowns(study, model, scale)
    fit = _prepared(study, model)
    batch = _Batch(study, fit, ranks.own_share(len(fit.starts)).numpy())

    def losses(vector: Tensor) -> Iterator[Tensor]:
        while True:  # for each iteration:
            evaluator = Evaluator.of_vector(model, unknowns.values(vector))  # α ← α_φ
            outputs = batch.solve(evaluator)  # h ← Solve(α, f_θ, h₀, t₀ … t_f)
            if outputs is None:
                return
            loss = batch.errors(outputs).square().sum()  # evaluate the loss
            # Adam then updates θ and φ. Its ε would swamp the gradient of a tiny loss.
            yield loss.detach() + (loss - loss.detach()) / error

    return Objective(unknowns.start, losses, unknowns.model)  # return θ and α


def joint_stage(study: FractionalStudy) -> Stage:
    """It does the work where there is no scan, or a network is too large for second-order steps."""
    sizes: list[int] = []
    if not study.has_terms:
        blank = study.with_network(study.library.blank, study.library.rate_scale)
        sizes = blank.system.networks[0].parts
    works = not study.options["start"] or sum(sizes) > 10 * MOST_WEIGHTS
    given = {key: value for key, value in adam_options(study.options).items() if value is not None}
    settings = (WORKING if works else BRIEF) | given
    return GradientStage(name="joint", begin=begin, objective=objective, **settings)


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
        alpha = (before.floor() + _logits(self._model, phi).sigmoid()).clamp(min=LOWEST_ORDER)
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
    return units


def _prepared(study: FractionalStudy, model: Model) -> FractionalFit:
    """After a scan, with fitted starts, and without the mesh's error, which Adam would fit."""
    fit = study.simulation(model)
    return settled(tuned(fit)) if study.options["start"] else fit


class _Batch:
    """Some of a fit's trajectories, as tensors on the device."""

    def __init__(self, study: FractionalStudy, fit: FractionalFit, rows: np.ndarray) -> None:
        own = fit.residual.take(rows)
        flow = own.flow
        device = study.source.device
        self._method = study.options["method"]
        mesh = flow.mesh
        if self._method == "pece":  # on the data's own grid
            mesh = torch.cat([mesh[:1], flow.times.flatten() / flow.unit]).unique()
        self._flow = flow.on(mesh.to(device))
        self._drive = self._flow.drive(fit.model)
        # The processes' gradients are averaged.
        count = fit.count / len(ranks.blocks(len(fit.starts)))
        self._starts = torch.tensor(fit.starts[rows], device=device)
        self._correction = torch.tensor(flow.correction, device=device)
        self._controls = torch.tensor(driving.drive(fit.model, flow), device=device)
        self._truth = torch.tensor(np.nan_to_num(own.truth), device=device)
        self._weights = torch.tensor(own.weights * own.seen / count**0.5, device=device)
        self._guess: Guess | None = None

    def solve(self, evaluator: Evaluator) -> Tensor | None:
        """The outputs at the samples, unless the solver fails. It starts from the last solution."""
        flow = self._flow
        parts = (self._starts, self._drive, flow.running, self._method)
        problem = caputo.differentiable(evaluator, *parts)
        problem.rate.most_calls = 8 * len(flow.mesh) + 100
        try:
            solution = problem.solve(flow.mesh, self._guess)
        except SolverError:
            return None
        self._guess = Guess.of(solution)
        states = flow.at_samples(solution.states) + self._correction
        return evaluator.outputs(states, self._controls)

    def errors(self, outputs: Tensor) -> Tensor:
        return (outputs - self._truth) * self._weights


def _step_scale(now: Standing) -> tuple[float, float]:
    """The size of Adam's units that suits the stage's start, and the mean loss of that start.

    Adam's first step moves every entry alike, down the gradient, so its effect can be measured.
    """
    study = now.study
    if not study.options["start"]:
        return 1.0, 1.0
    fit = _prepared(study, begin(now))
    unknowns = _Unknowns(study, fit.model, 1.0)
    batch = _Batch(study, fit, np.arange(len(fit.starts)))
    with torch.enable_grad():
        vector = torch.tensor(unknowns.start, device=study.source.device, requires_grad=True)
        outputs = batch.solve(Evaluator.of_vector(fit.model, unknowns.values(vector)))
        if outputs is None or not 0 < fit.mean < np.inf:
            return 1.0, 1.0
        (gradient,) = torch.autograd.grad(batch.errors(outputs).square().sum(), vector)
    nudge = 1e-7
    moved = fit.of(unknowns.model(unknowns.start - nudge * gradient.sign().cpu().numpy()))
    effect = np.linalg.norm(moved.errors - fit.errors) / nudge
    return float(np.fmin(1.0, fit.loss**0.5 / (FULL_STEP * effect + 1e-300))), fit.mean
