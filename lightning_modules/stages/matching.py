"""Stages that fit a field to estimated derivatives."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import mse_loss

from lightning_modules.fields.networks import BUILT_IN
from lightning_modules.fields.tunables import Tunables
from lightning_modules.fitting.least_squares import minimise
from lightning_modules.fitting.matching import (
    Matching,
    Samples,
    candidates,
    choose,
    linear_candidate,
)

if TYPE_CHECKING:
    from lightning_modules.first_order import FirstOrderModel

# Residuals that one second-order step on the network looks at.
NETWORK_RESIDUALS = 8000
# A polynomial with a validation error above this may have used derivatives to mimic a reaction.
GOOD_POLYNOMIAL = 1e-4
# Random rows that are sent to the device at once.
DRAWS = 2**18


@torch.no_grad()
def least_squares(model: "FirstOrderModel", whole: bool = False) -> Iterator[float]:
    """The sparsest polynomial that matches the derivatives and rolls out well."""
    field, samples = model.field, model.samples(whole)
    if not field.mask.any() or whole or model.schedule.record:  # else set-up has just done it
        choose_polynomial(model, samples, whole)
    yield float(samples.take(slice(1 + 2**14 // samples.group)).errors(field).square().mean())


def choose_polynomial(model: "FirstOrderModel", samples: Samples, whole: bool = False) -> None:
    field = model.field
    grams, rows = model.flow.regression(model.targets(whole), samples)
    tables = (
        [linear_candidate(field, grams)]
        if model.hparams["field"] == "linear"
        else candidates(field, grams, rows)
    )
    choose(field, tables, model.score, model.threshold)


@torch.no_grad()
def switch_network_on(model: "FirstOrderModel") -> None:
    """Scale the network to what the polynomial leaves."""
    field, samples = model.field, model.samples()
    if not field.uses_network:
        poor = field.terms and model.schedule.best.error > GOOD_POLYNOMIAL
        if poor and (base := model.flow.beside_network(model.targets())) is not None:
            field.set_polynomial(base)
        left = samples.errors(field).square().mean(0).sqrt()
        needed = (left > 1e-6 * left.max()) & (field.adjustable[0] if field.terms else True)
        field.switch_network_on(field.rate_scale * left * needed)


def gradient_losses(model: "FirstOrderModel", generator: torch.Generator) -> Iterator[Tensor]:
    """Equation 5 on random batches, for the network alone. No step waits for the device."""
    field, samples, squared = model.field, model.samples(), model.hparams["squared"]
    assert field.network is not None
    with torch.no_grad():
        on = field.network_scale > 0
        left = (samples.rates - field.polynomial(samples.inputs)) / field.network_scale.where(on, 1)
        weights = samples.weights * on
        columns = (field.network_inputs(samples.inputs), samples.project(left) * weights, weights)
    table = torch.cat(columns, 1).unflatten(0, (-1, samples.group))
    sizes = [column.shape[1] for column in columns]

    def loss(network: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        inputs, target, weight = table.index_select(0, rows).flatten(0, 1).split(sizes, 1)
        rates = samples.project(network(inputs)) * weight
        return mse_loss(rates, target) if squared else (rates - target).norm(dim=1).mean()

    count = -(-model.hparams["batch_size"] // samples.group)
    step: Callable[[Tensor], Tensor] = partial(loss, field.network)
    # A user's network may branch on values, and a graph's gradients do not accumulate.
    repeats = model.hparams["field"] in BUILT_IN and model.trainer.accumulate_grad_batches == 1
    if table.is_cuda and repeats:
        step = _as_cuda_graph(loss, field.network, table.new_zeros(count, dtype=torch.long))
    while True:
        draws = torch.randint(len(table), (max(1, DRAWS // count), count), generator=generator)
        yield from map(step, draws.to(table.device))


def _as_cuda_graph(loss: Callable, network: nn.Module, rows: Tensor) -> Callable[[Tensor], Tensor]:
    """`loss` and its gradient as one launch each.

    It is captured on aliases of the weights, since DDP ties their own gradients to another stream.
    """
    named = dict(network.named_parameters())

    def function(rows: Tensor, *weights: Tensor) -> Tensor:
        return loss(partial(functional_call, network, dict(zip(named, weights, strict=True))), rows)

    aliases = (weight.detach().requires_grad_() for weight in named.values())
    with torch.autocast("cuda", enabled=False):
        graphed: Any = torch.cuda.make_graphed_callables(function, (rows, *aliases))
    return lambda rows: graphed(rows, *named.values())


def second_order(
    model: "FirstOrderModel", epoch: int, iterations: int, whole: bool = False
) -> Iterator[float]:
    """Levenberg-Marquardt on polynomial and network together, on a fresh draw of samples."""
    field = model.field
    rows = NETWORK_RESIDUALS // len(field.rate_scale)
    samples = model.samples(whole).draw(rows, torch.Generator().manual_seed(epoch))
    problem = Matching(field, samples)
    problem.tunables = Tunables(field, network=True)
    yield from minimise(problem, iterations, tolerance=1e-3, ridge=problem.loss() / problem.count)
