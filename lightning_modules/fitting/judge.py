"""The one rule between models: a penalised likelihood, checked on held-out data."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from lightning_modules.fields.expressions import ONE, TIME, Expr, nodes, operands
from lightning_modules.fields.reactions import SHARED, reactions_of
from lightning_modules.fields.system import DIRECT, ORDER, TERMS, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.thresholds import RICHER, SIMPLER

# A function is one of many that might have been picked. With this, a sine costs more than
# a + b x or a x + b x², which it must not stand in for, and less than a x + b x³.
MENTION = 0.8
# Along one trajectory any function of time mimics one of the states, so time costs this much more.
FORCING = 2.0


class Score(NamedTuple):
    """Of free runs on held-out data: the capped, scaled MSE, and how white the errors are."""

    error: float = math.inf
    whiteness: float = 0.0
    diverged: float = 0.0  # the share of the roll-outs


class Trial(NamedTuple):
    model: Model
    score: Score


def _factors(term: Expr) -> list[Expr]:
    """With each factor of a denominator as its reciprocal, and xⁿ/(K + xⁿ) as one."""
    if term.op == "mul":
        return [factor for part in term.args for factor in _factors(part)]
    if term.op != "div":
        return [] if term.op in ("number", "parameter") else [term]
    above = Counter(_factors(term.args[0]))
    below = term.args[1]
    if below.op == "add" and (power := Counter(_factors(below.args[1]))) <= above:
        return [*(above - power).elements(), below.args[1] / below]
    return [*above.elements(), *(ONE / part for part in operands(below, "mul"))]


@lru_cache(maxsize=2**14)
def functions_in(term: Expr) -> tuple[Expr, ...]:
    """Its factors that are more than a state or a control, less an offset or not."""
    return tuple(
        factor
        for factor in _factors(term)
        if factor == TIME or (factor.args and factor.op not in ("sub", "item"))
    )


@lru_cache(maxsize=2**14)
def term_cost(term: Expr) -> float:
    """A term counts as one, each further factor as a quarter, and a function as a half."""
    return 1 + max(0, len(_factors(term)) - 1) / 4 + len(functions_in(term)) / 2


@lru_cache(maxsize=2**14)
def _mention(function: Expr) -> float:
    """What a function costs once, however many terms hold it. Its constants count apart."""
    parts = [*nodes([function])]
    nesting = max(0, sum(bool(part.args) for part in parts) - 2)
    # Beside a constant, x/(K + x) and 1/(K + x) say the same. The first is how it is written.
    nesting += function.op == "div" and function.args[0] == ONE
    # At a jump a solution may slide, and on a root that the data touch a start may stick.
    hazards = sum({"sign": 1.0, "max": 0.5}.get(part.op, 0) for part in parts)
    return MENTION + hazards + nesting / 20 + FORCING * (TIME in parts)


def description(terms: Sequence[Expr]) -> float:
    """The cost of these terms with their coefficients. One that recurs needs only a coefficient."""
    distinct = dict.fromkeys(terms)
    functions = dict.fromkeys(function for term in distinct for function in functions_in(term))
    repeats = len(terms) - len(distinct)
    return sum(map(term_cost, distinct)) + sum(map(_mention, functions)) + repeats


def cost(model: Model) -> float:
    """The length of a model's description: its states, its terms, and every other free number.

    A network's weights and a direct term count also while they are held, since they were fitted.
    An order of exactly 1 needs no mention.
    """
    system = model.system
    shared = reactions_of(model)
    total = len(system.states) + description([each.expr for each in (*system.terms, *shared)])
    total += sum(len(reaction.shares) - 1 for reaction in shared) / 4
    for name, block in model.parameters.blocks.items():
        if name == ORDER:
            total += int((block.values != 1).sum())
        elif name == DIRECT or name in model.networks:
            total += len(block.values)
        elif name not in (TERMS, SHARED):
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
    extra = cost(new.model) - cost(old.model)
    white = min(1.0, old.score.whiteness)
    if extra > 0:
        bar = 1 - RICHER * max(0.1, 1 - white)
    else:
        bar = 1 + SIMPLER * (1 if extra < 0 else white / 3)
    lost = new.score.diverged == 1 > old.score.diverged and math.isfinite(old.score.error)
    return not (lost or new.score.error / (bar if leeway == 1 else leeway) > old.score.error)
