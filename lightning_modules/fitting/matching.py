"""The residual of Fourier matching: rates against estimated derivatives, with no simulation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules import ranks
from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import Expr
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from solvers import threads
from solvers.least_squares import Normal


class Samples(NamedTuple):
    """A system's inputs (rows, inputs), the rates to match (rows, states), and their weights.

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

    def draw(self, rows: int, seed: int = 0) -> "Samples":
        order = torch.randperm(self.groups, generator=torch.Generator().manual_seed(seed))
        return self.take(order[: -(-rows // self.group)])

    def misfit(self, model: Model) -> Tensor:
        """Weighted, but in the rates' own units."""
        rates = Evaluator(model, self.inputs.device).rates(self.inputs)
        return self.project(rates - self.rates) * self.weights


@dataclass(frozen=True, eq=False)
class Matching:
    samples: Samples

    @classmethod
    def fit(cls, model: Model, samples: Samples, rate_scale: np.ndarray) -> Fit["Matching"]:
        samples = samples.map(Tensor.cpu)
        scaled = samples._replace(weights=samples.weights / torch.from_numpy(rate_scale))
        return Fit(cls(scaled), model, np.zeros((1, 0)))

    @cached_property
    def seen(self) -> np.ndarray:
        return np.ones((1, *self.samples.rates.shape), bool)

    def errors(self, model: Model, starts: np.ndarray) -> np.ndarray:
        return self.samples.misfit(model).numpy()[None]

    def normal(self, model: Model, starts: np.ndarray) -> Normal:
        free = len(model.parameters.vector)

        def block(groups: Tensor) -> Tensor:
            inputs, rates, weights, _, project = self.samples.take(groups)
            values, slopes = map(torch.from_numpy, kernel.jacobians(model, inputs.numpy()))
            slopes[..., free] = values - rates  # in place of the derivatives in the states
            table = (project(slopes[..., : free + 1]) * weights[..., None]).flatten(0, 1).numpy()
            return torch.from_numpy(table.T @ table)

        mapped = threads.mapped if kernel.compiles(model) else map
        total = ranks.summed(
            block, self.samples.groups, 1024 // self.samples.group, ranks.CPU, mapped
        )
        return Normal(total.numpy(), np.zeros((1, 0, free + 1)))


def features(
    model: Model, terms: Sequence[Expr], device: torch.device
) -> Callable[[Tensor], Tensor]:
    """From a table of inputs to the values of the terms, along a first axis."""
    evaluator = Evaluator(model, device)
    values = evaluator.function(terms)
    return lambda inputs: values(evaluator.leaves(inputs))


def by_rate(total: Tensor, rates: int) -> np.ndarray:
    """From the Gram matrix of some terms and then all rates, to one for each rate."""
    count = len(total) - rates
    table = total.cpu().numpy()
    return np.stack([table[np.ix_(*[[*range(count), count + k]] * 2)] for k in range(rates)])


def regression(values: Callable[[Tensor], Tensor], samples: Samples) -> np.ndarray:
    """For each rate, the Gram matrix of the terms' `values`, with the rate as a last column."""
    alike = bool((samples.weights == samples.weights[:, :1]).all())

    def grams(groups: Tensor) -> Tensor:
        inputs, rates, weights, *_ = samples.take(groups)
        table = torch.cat([values(inputs), rates.T])
        return torch.stack(
            [(part := table * w) @ part.T for w in weights.T[: 1 if alike else None]]
        )

    count = samples.rates.shape[1]
    totals = ranks.summed(grams, samples.groups, 8192, samples.inputs.device)
    if alike:
        return by_rate(totals[0], count)
    return np.stack([by_rate(total, count)[k] for k, total in enumerate(totals)])
