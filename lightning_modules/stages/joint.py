"""Algorithm 1 of the Neural FDE paper: one Adam over the field and the order, through the solver."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from datamodules import ranks
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.networks import Network, initialised
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import DIRECT, ORDER, Model
from lightning_modules.fitting.fractional import LOWEST_ORDER, settled
from lightning_modules.flows import caputo
from lightning_modules.stages.base import Objective, Standing
from solvers import SolverError
from solvers.fractional.problem import Guess

# The order's network is fed this constant, which is also the published start.
START = 0.99


def _order_network(model: Model) -> Network:
    count = len(model.system.orders)
    return Network("order network", "tanh", (1, 32, count), (0.0,), (1.0,), (1.0,) * count)


def _logits(model: Model, weights: Tensor) -> Tensor:
    return _order_network(model).core(weights)(weights.new_full((1,), START))


def begin(now: Standing) -> Model:
    """Initialise: the field's weights θ, and the order's φ so that they give the present α."""
    model, study = now.best, now.study
    if not study.options["start"] and study.has_network and not model.networks:
        model = study.with_network(model, study.library.rate_scale)
    network, seed = _order_network(model), study.structure.seed + 1
    weights, alpha = initialised(network, seed)[1].values.copy(), model.parameters[ORDER].values
    last = 33 * len(alpha)
    weights[-last:] = np.random.default_rng(seed).uniform(-1, 1, last) / 32**0.5
    wanted = torch.tensor(np.where(alpha < 1, alpha, START)).logit()
    weights[-len(alpha) :] += (wanted - _logits(model, torch.from_numpy(weights))).numpy()
    return model.with_block(network.name, Block.of(weights, free=False))


def objective(now: Standing, generator: torch.Generator) -> Objective:
    study, model, name = now.study, now.model, _order_network(now.model).name
    fit, device, method = study.simulation(model), study.source.device, study.options["method"]
    fit = settled(fit) if study.options["start"] else fit
    rows = ranks.own_share(len(fit.starts)).numpy()
    count = fit.count / len(ranks.blocks(len(fit.starts)))  # the processes' gradients are averaged
    own = fit.residual.take(rows)
    flow = own.flow
    if method == "pece":  # on the data's own grid
        flow = replace(
            flow, mesh=torch.cat([flow.mesh[:1], flow.times.flatten() / flow.unit]).unique()
        )
    flow = replace(
        flow,
        times=flow.times.to(device),
        control=flow.control.to(device),
        mesh=flow.mesh.to(device),
    )
    parts = (
        fit.starts[rows],
        np.nan_to_num(own.truth),
        own.weights * own.seen,
        own.flow.controls(),
    )
    starts, truth, weights, controls = (torch.from_numpy(part).to(device) for part in parts)

    # The vector holds φ, and then θ in units of its effect. A sigmoid never reaches 1, so an order
    # of exactly 1 stays.
    units, phi = study.library.units(model), model.parameters[name].values
    sizes = study.library.probe[:, len(model.system.states) : -1].square().mean(0).sqrt().numpy()
    gains = np.outer(model.system.spread, 1 / np.where(sizes > 0, sizes, 1)).ravel()
    units[model.parameters.among_free(DIRECT)] = gains[: len(model.parameters[DIRECT].values)]
    orders, whole = (
        np.flatnonzero(model.parameters.among_free(ORDER)),
        model.parameters[ORDER].values == 1,
    )

    def values(vector: Tensor) -> Tensor:
        alpha = _logits(model, vector[: len(phi)]).sigmoid().clamp(min=LOWEST_ORDER)
        alpha = torch.where(torch.from_numpy(whole).to(vector.device), 1.0, alpha)
        theta = vector[len(phi) :] * vector.new_tensor(units)
        return theta.index_put((torch.from_numpy(orders).to(vector.device),), alpha)

    def losses(vector: Tensor) -> Iterator[Tensor]:
        guess = None
        while True:
            evaluator = Evaluator.of_vector(model, values(vector))  # α ← α_φ
            problem = caputo.differentiable(evaluator, starts, flow.drive(model), flow.running, method)
            problem.rate.most_calls = 8 * len(flow.mesh) + 100
            try:
                solution = problem.solve(flow.mesh, guess)  # h ← Solve(α, f_θ, h₀)
            except SolverError:
                return
            guess, outputs = (
                Guess.of(solution),
                evaluator.outputs(flow.at_samples(solution.states), controls),
            )
            yield ((outputs - truth) * weights).square().sum() / count  # the loss, for Adam's step

    def result(vector: np.ndarray) -> Model:
        """Return θ and α."""
        trained = model.with_vector(values(torch.from_numpy(vector)).numpy())
        return trained.changed(name, values=vector[: len(phi)])

    return Objective(np.concatenate([phi, model.parameters.vector / units]), losses, result)
