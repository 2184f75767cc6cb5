"""Parameters that differ between trajectories. Each one's deviation is a state that never moves."""

import math
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.expressions import ZERO, Expr, call, number, parameter, state
from lightning_modules.fields.system import NAMED, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.simulation import Simulation

DEVIATION = "deviation of "
EM_STEPS = 30


class Population(NamedTuple):
    """The deviations are the last states, with their standard deviations as their `spread`."""

    places: list[int]  # of the parameters in the block `NAMED`

    @classmethod
    def of(cls, model: Model) -> "Population":
        own = (name for name in model.system.states if name.startswith(DEVIATION))
        return cls([model.system.names.index(name.removeprefix(DEVIATION)) for name in own])

    def values(self, model: Model) -> list[Expr]:
        """Each parameter as one trajectory has it."""
        first = len(model.system.states) - len(self.places)
        return [
            next(
                form
                for form in _forms(model, place, state(first + k))
                if form in model.system.parts
            )
            for k, place in enumerate(self.places)
        ]


def _forms(model: Model, place: int, deviation: Expr) -> list[Expr]:
    """By a factor, which keeps the sign, and by a sum. Both stay within the bounds."""
    typical, block = parameter(NAMED, place), model.parameters[NAMED]
    forms = [typical * call("exp", deviation), typical + deviation]
    for side, bound in (("max", block.low[place]), ("min", block.high[place])):
        if math.isfinite(bound):
            forms = [call(side, form, number(bound)) for form in forms]
    return forms


def varied(model: Model, names: list[str], additive: list[str], noise: float) -> Model:
    """With a wide spread at first, for residuals of the variance `noise`."""
    for name in names:
        system, place = model.system, model.system.names.index(name)
        form = _forms(model, place, state(len(system.states)))[name in additive]
        spread = abs(model.parameters[NAMED].values[place]) if name in additive else 1.0
        model = model.rewritten({parameter(NAMED, place): form})
        model = model.where(
            states=(*system.states, DEVIATION + name),
            rates=(*model.system.rates, ZERO),
            centre=(*system.centre, 0.0),
            spread=(*system.spread, spread or 1.0),
        )
    return with_prior(model, len(names), noise)


def with_prior(model: Model, count: int, noise: float) -> Model:
    """With one on the last `count` states, of their `spread`, and none on the others."""
    matrix = np.diag(math.sqrt(noise) / np.array(model.system.spread))
    return model.where(start_prior=tuple(map(tuple, matrix[len(matrix) - count :].tolist())))


def spread_fitted(fit: Fit[Simulation]) -> tuple[Fit[Simulation], float]:
    """By expectation and maximisation. Also gives −2 log of the evidence, by Laplace's method."""
    count, evidence = len(Population.of(fit.model).places), math.inf
    for _ in range(EM_STEPS):
        fit = fit.minimised(3, tolerance=1e-4)
        if not math.isfinite(fit.loss):
            break
        system = fit.model.system
        spread, prior = np.array(system.spread), np.array(system.start_prior)
        slopes = fit.residual.linearised(fit.model.held(), fit.starts)[1] * spread
        gram = slopes.mT @ slopes
        posterior = np.linalg.pinv(gram, 1e-13, hermitian=True)[:, -count:, -count:]
        assumed = (prior[-1, -1] * spread[-1]) ** 2
        left = assumed * posterior.diagonal(0, 1, 2)  # the share of the prior's variance
        deviations = fit.starts[:, -count:] / spread[-count:]
        noise = fit.loss / max(1.0, fit.count - (1 - left).sum()) + 1e-300
        before, evidence = evidence, fit.count * math.log(assumed) + fit.loss / assumed
        evidence += np.square(deviations).sum() - np.linalg.slogdet(assumed * posterior)[1].sum()
        if abs(before - evidence) < 0.01:
            break
        spread[-count:] *= np.sqrt((deviations**2 + left).mean(0))
        fit = fit.of(with_prior(fit.model.where(spread=tuple(spread.tolist())), count, noise))
    return fit, evidence
