"""`Fit`: a model beside the residual that it is fitted to. Each step gives a new one."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from lightning_modules.fields.system import Model
from lightning_modules.fitting.noise import Noise
from solvers.least_squares import Minimum, Normal, Unknowns, minimise

# A network with more weights than this has only its smaller parts moved by second-order steps.
MOST_WEIGHTS = 1200


class Residual(Protocol):
    """`starts` has a row of unknowns for each group of errors. It may have no columns."""

    @property
    def seen(self) -> np.ndarray:
        """Where there is something to compare with."""

    def errors(self, model: Model, starts: np.ndarray) -> np.ndarray:
        """Weighted, as (groups, samples, ..., states), and zero where nothing was seen."""

    def normal(self, model: Model, starts: np.ndarray) -> Normal: ...


R = TypeVar("R", bound=Residual)


@dataclass(frozen=True, eq=False)
class Fit(Generic[R]):
    residual: R
    model: Model
    starts: np.ndarray

    @cached_property
    def errors(self) -> np.ndarray:
        return self.residual.errors(self.model, self.starts)

    @cached_property
    def loss(self) -> float:
        with np.errstate(all="ignore"):
            loss = float(np.square(self.errors).sum())
        return loss if math.isfinite(loss) else math.inf

    @cached_property
    def noise(self) -> Noise:
        return Noise.of(self.errors, self.residual.seen)

    @cached_property
    def count(self) -> int:
        return max(1, int(np.count_nonzero(self.residual.seen)))

    @property
    def mean(self) -> float:
        return self.loss / self.count

    @property
    def precision(self) -> float:
        """The share of the loss below which a gain means nothing."""
        return 0.1 / self.noise.effective

    def is_white(self, deviations: float, count: float | None = None) -> bool:
        """Whether neighbouring errors are alike by no more than so many standard errors."""
        return bool(self.noise.whiteness > 1 - deviations / math.sqrt(count or self.count))

    @property
    def penalised(self) -> float:
        return self._with_starts + unknowns(self.model).penalty(self.model.parameters.vector)

    @property
    def _with_starts(self) -> float:
        if not (self.model.system.start_prior and self.starts.size):
            return self.loss
        return self.loss + float(np.square(start_errors(self.model, self.starts)[0]).sum())

    def normal(self) -> Normal:
        return self.residual.normal(self.model, self.starts)

    def of(self, model: Model) -> Self:
        return replace(self, model=model)

    def regularised(self, precision: float, about_zero: bool = False) -> Self:
        """With a prior on the networks' weights, about their present values or about zero."""
        model = self.model
        for name in model.networks:
            centre = 0.0 if about_zero else model.parameters[name].values
            model = model.changed(name, centre=centre, precision=precision)
        return self.of(model) if model.networks else self

    def minimised(self, iterations: int, alike: str = "", **options: float) -> Self:
        """By Levenberg-Marquardt, with the `options` of `minimise`.

        The block `alike` is damped on one scale, as a network's weights are.
        """
        model, latest = affordable(self.model), [self]
        movable = model.parameters.flat.free[self.model.parameters.flat.free]

        def loss_at(values: np.ndarray, starts: np.ndarray) -> float:
            vector = self.model.parameters.vector
            vector[movable] = values
            latest.append(replace(self, model=self.model.with_vector(vector), starts=starts))
            del latest[:-12]  # more than one step's attempts
            return latest[-1]._with_starts

        def normal_at(values: np.ndarray, starts: np.ndarray) -> Normal:
            return self.residual.normal(model.with_vector(values), starts)

        start = Minimum(model.parameters.vector, self.starts, self._with_starts, None)
        found = minimise(loss_at, normal_at, unknowns(model, alike), start, iterations, **options)
        return next(fit for fit in (self, *latest) if fit.starts is found.local)


def start_errors(model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The residuals of the prior on the starts, and their Jacobian."""
    matrix = np.array(model.system.start_prior)
    return (starts - model.system.centre) @ matrix.T, matrix


def unknowns(model: Model, *alike: str) -> Unknowns:
    values, free, *others = model.parameters.flat
    marks = model.parameters.among_free(*model.networks, *alike)
    return Unknowns(values[free], *(part[free] for part in others), alike=marks)  # type: ignore[misc]


def affordable(model: Model) -> Model:
    """With a large network's largest parts held."""
    for network in model.system.networks:
        sizes = np.array(network.parts, int)
        order, cheap = sizes.argsort(kind="stable"), np.zeros(len(sizes), bool)
        cheap[order] = sizes[order].cumsum() <= MOST_WEIGHTS
        free = model.parameters[network.name].free & cheap.repeat(sizes)
        model = model.changed(network.name, free=free)
    return model
