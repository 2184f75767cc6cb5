"""Equations that are fitted to the same samples, and ranked by the judge."""

import math
from dataclasses import replace

import numpy as np

from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.noise import Noise
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.simulation import tuned
from lightning_modules.thresholds import TINY, WHITE

# A mean square that is as good as none, since it is the solver's own.
EXACTLY = 1e-19
# Each further term of a series cuts a tiny misfit severalfold, whether it is true or not.
SERIES_PRICE = 1.5
# Steps that every entry gets, and those more for one that is within so many units of the best.
FIRST_STEPS = 3
MORE_STEPS = 12
HOPEFUL = 4.0
# Longer windows are lost, as in chaos, if they raise the mean square this many times and past this.
LOST_FACTOR = 2
LOST = 0.1
# A variance is drawn towards the common one, as if that had been seen in so many of its samples.
PRIOR_SAMPLES = 4


def unanchored(
    study: OrdinaryStudy, model: Model, length: int, samples: int, whole: bool = False
) -> Fit:
    """Windows whose weights owe nothing to the model, so that others can be compared on them."""
    fit = study.shooting(model, length, samples, whole)
    weights = study.weights(model, fit.residual.truth)
    return replace(fit, residual=replace(fit.residual, weights=weights))


def exact(fit: Fit) -> bool:
    return fit.mean < EXACTLY


def is_noise(fit: Fit, state: int | None = None) -> bool:
    """Whether the errors, or those of one state, are as white as so few samples can show."""
    noise = fit.noise if state is None else Noise.of(fit.errors, fit.residual.seen, keep=-1)
    white = (noise.whiteness > WHITE) | (noise.whiteness > 1 - 2 / (noise.count + 16) ** 0.5)
    return bool(white if state is None else white[state])


def price_of(fit: Fit) -> float:
    return max(judge.price(fit), SERIES_PRICE * (fit.mean < TINY))


def fitted(fit: Fit, steps: int = MORE_STEPS) -> Fit:
    return fit.minimised(steps, tolerance=fit.precision, floor=EXACTLY * fit.count / 100)


def reweighed(fit: Fit) -> Fit:
    """If its errors are noise, fitted again with each state of each window weighed by its own.

    Otherwise a term could earn its place by following the noise where that is largest.
    """
    if not (is_noise(fit) and 0 < fit.loss < math.inf):
        return fit
    squares = np.square(fit.errors).sum(1, keepdims=True) / fit.mean
    counts = fit.residual.seen.sum(1, keepdims=True)
    pooled = (squares.sum(0) + PRIOR_SAMPLES) / (counts.sum(0) + PRIOR_SAMPLES)
    if len(squares) > 1:
        pooled = (squares + PRIOR_SAMPLES * pooled) / (counts + PRIOR_SAMPLES)
    weights = fit.residual.weights / np.sqrt(pooled)
    return fitted(replace(fit, residual=replace(fit.residual, weights=weights)))


class Contest:
    """`first` sets the samples, and stands until an entry beats it."""

    def __init__(self, first: Fit) -> None:
        self.best = first
        self._entries = {self._key(first.model): first}

    @staticmethod
    def _key(model: Model) -> tuple:
        return frozenset(model.system.terms), model.system.rates

    def worth(self, fit: Fit, price: float | None = None) -> float:
        price = price or price_of(self.best)
        return judge.criterion(fit.loss, judge.cost(fit.model), price, EXACTLY * fit.count)

    def _lag(self, fit: Fit) -> float:
        """Behind the best, in units of cost. The closer of the two fits tells the noise."""
        if not math.isfinite(fit.loss):
            return math.inf
        price = price_of(min(fit, self.best, key=lambda each: each.loss))
        return (self.worth(fit, price) - self.worth(self.best, price)) / price

    def enter(self, fit: Fit) -> bool:
        """Whether it is the best, once it has been fitted."""
        key = self._key(fit.model)
        known = self._entries.get(key)
        if known is not None and known.loss < 1.5 * self.best.loss:
            return False
        start = replace(fit, residual=self.best.residual)
        before = fitted(start, FIRST_STEPS - 1)
        fit = fitted(before, 1)
        gain = math.log(before.loss / fit.loss) if 0 < fit.loss < math.inf else 0.0
        if gain > fit.precision and self._lag(fit) < HOPEFUL + 10 * gain / price_of(fit):
            fit = fitted(fit)
        if known is None or fit.loss < known.loss:
            self._entries[key] = fit
        if not self._lag(fit) < 0:
            return False
        self._entries[key] = self.best = self._sharpened(fit)
        return True

    @staticmethod
    def _sharpened(fit: Fit) -> Fit:
        """With a solver whose own error stays below the model's."""
        while (closer := tuned(fit)) is not fit and math.isfinite(closer.loss):
            fit = fitted(closer)
        return fit

    def leaders(self, most: int, within: float = math.inf) -> list[Fit]:
        ranked = sorted(self._entries.values(), key=self._lag)
        close = [fit for fit in ranked if fit is not self.best and self._lag(fit) < within]
        return [self.best, *close[: most - 1]]

    def moved(self, fit: Fit, most: int = 3) -> "Contest":
        """Among the leaders, on the samples of this fit of the best."""
        contest = Contest(reweighed(self._sharpened(fitted(fit))))
        for leader in self.leaders(most, HOPEFUL)[1:]:
            contest.enter(contest.best.of(leader.model))
        return contest

    def follows(self, shorter: "Contest") -> bool:
        """Whether its best model keeps up with the data, as it did in shorter windows."""
        return self.best.mean < max(LOST, LOST_FACTOR * shorter.best.mean)
