"""Matching a field to estimated time derivatives, with no simulation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from datamodules import ranks
from lightning_modules.fields.field import Field
from lightning_modules.fitting.least_squares import Normal, Problem, normal_equations
from lightning_modules.fitting.selection import simplest, subsets
from lightning_modules.metrics import Score

# Shares by which a term must cut the loss. Each gives a candidate, from sparse to rich.
PRICES = (1.0, 0.2, 0.04, 0.005)
# A sparser candidate wins while its roll-outs are at most this many times worse than the best.
LENIENCY = 1.15
# Among tiny errors, which come from the sampling, it wins even if it is many times worse.
TINY, NEAR_TINY = 1e-6, 30
# Rounding in the normal equations hides any loss below this share of the rates' own size.
ROUNDING = 1e-13


class Samples(NamedTuple):
    """Inputs (rows, inputs), the rates to match (rows, outputs), and the residuals' weights.

    On a grid, each `group` of rows is a snapshot, and `project` keeps the part of its residuals
    that is to be matched.
    """

    inputs: Tensor
    rates: Tensor
    weights: Tensor
    group: int = 1
    project: Callable[[Tensor], Tensor] = lambda residuals: residuals

    @property
    def groups(self) -> int:
        return len(self.inputs) // self.group

    def map(self, change: Callable[[Tensor], Tensor]) -> "Samples":
        return Samples(change(self.inputs), change(self.rates), change(self.weights), *self[3:])

    def take(self, groups: Tensor | slice) -> "Samples":
        return self.map(lambda part: part.unflatten(0, (-1, self.group))[groups].flatten(0, 1))

    def draw(self, rows: int, generator: torch.Generator) -> "Samples":
        return self.take(torch.randperm(self.groups, generator=generator)[: -(-rows // self.group)])

    def errors(self, field: Field) -> Tensor:
        return self.project(field(self.inputs) - self.rates) * (self.weights / field.rate_scale)


class Matching(Problem):
    def __init__(self, field: Field, samples: Samples) -> None:
        super().__init__(field)
        self.samples = samples

    @property
    def count(self) -> int:
        return self.samples.rates.numel()

    def residuals(self) -> Tensor:
        return self.samples.errors(self.field)[None]

    def normal(self) -> Normal:
        def block(groups: Tensor) -> tuple[Tensor, Tensor]:
            samples = self.samples.take(groups)
            jacobian = samples.project(self.tunables.jacobian(samples.inputs)).contiguous()
            jacobian *= (samples.weights / self.field.rate_scale)[..., None]
            return samples.errors(self.field).reshape(1, -1), jacobian.flatten(0, 1)[None]

        samples = self.samples
        normal = normal_equations(
            block, samples.groups, 1024 // samples.group, 0, self.local.device
        )
        return normal._replace(local=normal.local[:1])


def regression(field: Field, samples: Samples) -> Tensor:
    """For each output, the Gram matrix of the library's terms with the rate as a last column."""

    def grams(groups: Tensor) -> Tensor:
        inputs, rates, weights, *_ = samples.take(groups)
        terms, rates = field.monomials(inputs), rates / field.rate_scale
        tables = (
            torch.cat([terms, rate[:, None]], 1).mul_(weight[:, None])
            for rate, weight in zip(rates.T, weights.T, strict=True)
        )
        return torch.stack([table.T @ table for table in tables])

    return ranks.summed(grams, samples.groups, 4096, samples.inputs.device)


def linear_candidate(field: Field, grams: Tensor) -> Tensor:
    """The table of coefficients with every term up to the first degree."""
    low = [k for k, term in enumerate(field.terms) if len(term) <= 1]
    inverse = torch.linalg.pinv(grams[:, low][:, :, low], rtol=1e-12, hermitian=True)
    table = torch.zeros_like(field.coefficients.detach())
    table[low] = (inverse @ grams[:, low, -1:])[..., 0].T
    return table * (table.abs() > ROUNDING**0.5)


def candidates(
    field: Field, grams: Tensor, rows: int, prices: tuple[float, ...] = PRICES
) -> list[Tensor]:
    """Distinct tables of coefficients, the sparsest first."""
    most = max(2, rows // 4)
    found = [subsets(g[:-1, :-1], g[:-1, -1], float(g[-1, -1]), field.terms, most) for g in grams]
    linear = [
        [s for s in each if all(len(field.terms[k]) <= 1 for k in s.columns)] for each in found
    ]
    least = math.log(rows) / rows
    choices = [(found, max(price, least)) for price in prices]
    choices += [(linear, max(prices[-1], least))] if len(prices) > 1 else []
    tables: list[Tensor] = []
    for options, price in choices:
        table = torch.zeros_like(field.coefficients.detach())
        for output, (each, gram) in enumerate(zip(options, grams, strict=True)):
            best = simplest(each, price, ROUNDING * float(gram[-1, -1]))
            table[list(best.columns), output] = torch.from_numpy(best.coefficients).to(table)
        if not any(torch.equal(table != 0, other != 0) for other in tables):
            tables.append(table)
    return sorted(tables, key=lambda table: int(table.count_nonzero()))


def choose(field: Field, tables: list[Tensor], score: Callable[[], Score], enough: float) -> None:
    """Leave the field with the sparsest of `tables` whose `score` is about the best."""
    scores = []
    for table in tables if len(tables) > 1 else []:
        field.set_polynomial(table)
        error, white, _ = score()
        if error <= enough:
            return
        scores.append(error * max(0.02, 1 - white))  # noise is the same for all, and would blur it
    best = min(scores, default=0)
    bar = max(LENIENCY * best, min(TINY, NEAR_TINY * best))
    field.set_polynomial(tables[next((k for k, s in enumerate(scores) if s <= bar), 0)])
