"""Proposes that rates share terms: to keep a sum of states constant, or to shorten an equation."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from lightning_modules.fields.expressions import ONE, Expr, nodes, parameter, substituted
from lightning_modules.fields.reactions import Reaction, all_reactions, with_reactions
from lightning_modules.fields.shapes import INSIDE
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.plausibility import constant_sums
from lightning_modules.structure.contest import Contest, fitted

# Numbers that differ by more than this share are not tried as one.
ALIKE = 0.3
# The most changes that are simulated.
MOST_TRIED = 20
# Keeping a sum constant may raise the loss this many times, since a misfit need not keep it.
CONSERVING = 2.0


def with_sharing(study: OrdinaryStudy, fit: Fit) -> Fit:
    sums = constant_sums(study)
    if len(sums) and not study.structure.hidden:
        kept = _conserving(fit, sums)
        if kept.loss < CONSERVING * fit.loss + 1e-14 * fit.count:
            return _shortened(kept, sums)
    return _shortened(fit, np.zeros((0, len(fit.model.system.states))))


def leaks(model: Model, sums: np.ndarray) -> bool:
    """Whether some term changes one of these sums by more than rounding does."""
    effects: dict[Expr, np.ndarray] = {}
    for reaction in all_reactions(model):
        change = _direction(reaction, sums.shape[1]) * reaction.coefficient
        effects[reaction.expr] = effects.get(reaction.expr, 0) + change
    return any((abs(sums @ each) > 1e-6 * abs(each).max()).any() for each in effects.values())


def _direction(reaction: Reaction, count: int) -> np.ndarray:
    return np.array([reaction.shares.get(rate, 0.0) for rate in range(count)])


def _along(expr: Expr, direction: np.ndarray, coefficient: float) -> Reaction:
    shares = {k: share for k, share in enumerate(direction.round(12).tolist()) if share}
    return Reaction(expr, shares, coefficient)


def _conserving(fit: Fit, sums: np.ndarray) -> Fit:
    """The best of the ways to let the rates of some states follow from the others."""
    count = sums.shape[1]
    options = []
    for dependent in itertools.islice(itertools.combinations(range(count), len(sums)), 8):
        if abs(np.linalg.det(sums[:, dependent])) < 1e-9:
            continue
        directions = np.eye(count)
        directions[:, dependent] -= np.linalg.solve(sums[:, dependent], sums).T
        reactions = [
            _along(term.expr, directions[term.rate], value)
            for term, value in fit.model.terms.items()
            if term.rate not in dependent
        ]
        options.append(fit.of(with_reactions(fit.model, reactions)))
    contest = Contest(fitted(options[0]))
    for option in options[1:]:
        contest.enter(option)
    return contest.best


def _shortened(fit: Fit, sums: np.ndarray) -> Fit:
    contest = Contest(fit)
    tried: set[tuple] = set()
    while len(tried) < MOST_TRIED:
        model = contest.best.model
        for name, reactions in _changes(model, sums.shape[1]):
            changed = with_reactions(model, reactions)
            if name in tried or leaks(changed, sums):
                continue
            tried.add(name)
            if contest.enter(contest.best.of(changed)) or len(tried) == MOST_TRIED:
                break
        else:
            break
    return contest.best


def _changes(model: Model, count: int) -> Iterator[tuple[tuple, Sequence[Reaction]]]:
    """Two reactions as one: with the same constants, and then with the same coefficient too."""
    reactions = all_reactions(model)
    shapes = [_without_block(reaction.expr) for reaction in reactions]
    for i, j in itertools.combinations(range(len(reactions)), 2):
        first = reactions[i]
        second = reactions[j]
        if shapes[i] != shapes[j] or first.expr == ONE or first.shares == second.shares:
            continue
        others = [each for k, each in enumerate(reactions) if k not in (i, j)]
        name = (first.expr, second.expr, *first.shares, -1, *second.shares)
        ratio = second.coefficient / first.coefficient if first.coefficient else 0.0
        if abs(abs(ratio) - 1) < ALIKE:
            direction = _direction(first, count) + np.sign(ratio) * _direction(second, count)
            size = first.coefficient * (1 + abs(ratio)) / 2
            yield (*name, "tied"), [*others, _along(first.expr, direction, size)]
        if first.expr != second.expr:
            yield name, [*others, first, second._replace(expr=first.expr)]


def _without_block(expr: Expr) -> Expr:
    leaves = (leaf for leaf in nodes([expr]) if leaf.op == "parameter")
    return substituted(expr, {leaf: parameter(INSIDE, leaf.value[1]) for leaf in leaves})
