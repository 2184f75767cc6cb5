"""Stages that fit a field to estimated derivatives."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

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


@torch.no_grad()
def least_squares(model: "FirstOrderModel", whole: bool = False) -> Iterator[float]:
    """The sparsest polynomial that matches the derivatives and rolls out well."""
    field, samples = model.field, model.samples(whole)
    if not field.mask.any() or whole or model.schedule.record:  # else set-up has just done it
        choose_polynomial(model, samples, whole)
    yield float(next(iter(samples.blocks(2**14))).errors(field).square().mean())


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
    """Equation 5 on random batches, for the network alone."""
    field, samples = model.field, model.samples()
    with torch.no_grad():
        left = samples.rates - field.polynomial(samples.inputs)
        scale = torch.where(field.network_scale > 0, field.network_scale, torch.inf)
    table = torch.cat([samples.inputs, left, samples.weights / scale], 1).unflatten(
        0, (-1, samples.group)
    )
    sizes = [samples.inputs.shape[1], left.shape[1], left.shape[1]]
    count = -(-model.hparams["batch_size"] // samples.group)
    while True:
        rows = torch.randint(len(table), (count,), generator=generator).to(table.device)
        x, target, weight = table.index_select(0, rows).flatten(0, 1).split(sizes, 1)
        errors = samples.project(field.residual(x) - target) * weight
        yield errors.square().mean() if model.hparams["squared"] else errors.norm(dim=1).mean()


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
