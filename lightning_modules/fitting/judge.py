"""The one rule between models: a penalised likelihood, checked on held-out data."""

import math
from functools import lru_cache
from typing import NamedTuple

from lightning_modules.fields.expressions import Expr, operands
from lightning_modules.fields.system import DIRECT, ORDER, TERMS, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.thresholds import RICHER, SIMPLER


class Score(NamedTuple):
    """Of free runs on held-out data: the capped, scaled MSE, and how white the errors are."""

    error: float = math.inf
    whiteness: float = 0.0
    diverged: float = 0.0  # the share of the roll-outs


class Trial(NamedTuple):
    model: Model
    score: Score


@lru_cache(maxsize=4096)
def term_cost(term: Expr) -> float:
    """A term counts as one, each further factor as a quarter, and a function as a half."""
    factors = operands(term, "mul")
    functions = sum(len(factor.args) == 1 for factor in factors)
    return 1 + max(0, len(factors) - 1) / 4 + functions / 2


def cost(model: Model) -> float:
    """The length of a model's description: its states, its terms, and every other free number.

    A network's weights and a direct term count also while they are held, since they were fitted.
    An order of exactly 1 needs no mention.
    """
    system = model.system
    total = len(system.states) + sum(term_cost(term.expr) for term in system.terms)
    for name, block in model.parameters.blocks.items():
        if name == ORDER:
            total += int((block.values != 1).sum())
        elif name == DIRECT or name in model.networks:
            total += len(block.values)
        elif name != TERMS:
            total += int(block.free.sum())
    return total


def price(fit: Fit) -> float:
    """Of a unit of cost: Schwarz's, raised for having picked among many terms, most on few data."""
    count = fit.noise.effective
    return (math.log(count) + 2) / count * (1 + 100 / fit.count)


def criterion(loss: float, cost: float, price: float, floor: float) -> float:
    """Lower is better. Each unit of cost has to cut the loss by about the share `price`."""
    return math.log(loss + floor + 1e-300) + price * cost


def prefers(new: Fit, old: Fit, price: float, floor: float) -> bool:
    """For two fits to the same residual. A loss below `floor` is as good as none."""
    first, second = (criterion(fit.loss, cost(fit.model), price, floor) for fit in (new, old))
    return first < second


def confirms(new: Trial, old: Trial, leeway: float = 1.0) -> bool:
    """Whether held-out data let `new` replace `old`.

    A richer model must cut the part of the error that is not noise. A simpler one may do a little
    worse, and so may an equal one as far as noise blurs the comparison. `leeway` is for a model
    whose worth these data cannot see.
    """
    extra, white = cost(new.model) - cost(old.model), min(1.0, old.score.whiteness)
    if extra > 0:
        bar = 1 - RICHER * max(0.1, 1 - white)
    else:
        bar = 1 + SIMPLER * (1 if extra < 0 else white / 3)
    lost = new.score.diverged == 1 > old.score.diverged and math.isfinite(old.score.error)
    return not (lost or new.score.error / (bar if leeway == 1 else leeway) > old.score.error)
