"""Equations that are fitted to the same samples, and ranked by the judge."""

import math
from dataclasses import replace

import numpy as np

from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.noise import Noise
from lightning_modules.fitting.simulation import Simulation, first_guess, fitted_starts, tuned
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
# The steps in which a lost fit works its way to the end of its windows.
BEGINNINGS = 24
# A variance is drawn towards the common one, as if that had been seen in so many of its samples.
PRIOR_SAMPLES = 4
# Standard errors by which white errors may seem correlated.
DEVIATIONS = 2.5


def exact(fit: Fit) -> bool:
    return fit.mean < EXACTLY


def is_white(fit: Fit) -> bool:
    """Whether its errors show no correlation beyond chance. Uneven ones are worth fewer samples."""
    if not 0 < fit.loss < math.inf:
        return fit.loss == 0
    worth = min(fit.count, 3 / np.square(np.square(fit.errors) / fit.loss).sum())
    return bool(fit.noise.whiteness > 0.5) and fit.is_white(DEVIATIONS, worth)


def is_noise(fit: Fit, state: int | None = None) -> bool:
    """Whether the errors, or those of one state, are mostly noise."""
    if state is None:
        return bool(fit.noise.whiteness > WHITE) or is_white(fit)
    return bool(Noise.of(fit.errors, fit.residual.seen, keep=-1).whiteness[state] > WHITE)


def price_of(fit: Fit) -> float:
    return max(judge.price(fit), SERIES_PRICE * (fit.mean < TINY))


def fitted(fit: Fit, steps: int = MORE_STEPS) -> Fit:
    return fit.minimised(steps, tolerance=fit.precision, floor=EXACTLY * fit.count / 100)


def lost(fit: Fit) -> bool:
    """Whether its runs have parted from the data, as in chaos."""
    return fit.mean > LOST and not is_noise(fit)


def followed(fit: Fit) -> Fit:
    """Fitted, and if that loses the data, fitted to ever longer beginnings of its windows."""
    direct = fitted(fit)
    if not lost(direct) or fit.model.system.hides_states:
        return direct
    whole = fit.residual
    samples = whole.truth.shape[1]
    part = replace(fit, starts=first_guess(fit.model, whole.truth))
    for end in np.unique(np.geomspace(min(3, samples), samples, BEGINNINGS).round().astype(int)):
        flow = replace(whole.flow, times=np.ascontiguousarray(whole.flow.times[:, :end]))
        residual = Simulation(flow, whole.truth[:, :end], whole.weights[:, :end])
        starts = fitted_starts(residual, part.model, part.starts, FIRST_STEPS)
        part = Fit(residual, part.model, starts)
        if 3 * end > samples:  # fewer samples would only mislead the parameters
            part = fitted(part, 2 * FIRST_STEPS)
            if lost(part):
                return direct
    return min(direct, replace(part, residual=whole), key=lambda each: each.loss)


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
        fit = followed(fit) if is_noise(self.best) else fitted(fit)
        contest = Contest(reweighed(self._sharpened(fit)))
        for leader in self.leaders(most, HOPEFUL)[1:]:
            contest.invite(leader.model)
        return contest

    def invite(self, model: Model) -> None:
        """Enter a model that the best one's starts may not suit."""
        residual = self.best.residual
        starts = self.best.starts
        if not (math.isfinite(self.best.loss) or model.system.hides_states):
            starts = first_guess(model, residual.truth)
        self.enter(Fit(residual, model, fitted_starts(residual, model, starts, FIRST_STEPS)))

    def follows(self, shorter: "Contest") -> bool:
        """Whether its best model keeps up with the data, as it did in shorter windows."""
        return not lost(self.best) or self.best.mean < LOST_FACTOR * shorter.best.mean
