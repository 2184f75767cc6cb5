"""Proposes angles, from regressions of the rates that need no roll-out."""

import itertools
import math

import numpy as np

from lightning_modules.fields.expressions import Expr, call, nodes, state
from lightning_modules.fields.library import waves
from lightning_modules.fields.shapes import LEAST_SWING, MOST_SWING
from lightning_modules.fitting.matching import Samples, features, regression
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.structure.terms import PRICES, Choices, by_matching
from lightning_modules.thresholds import EXACT, HOPELESS, ROUNDING, STRUCTURE_EARNS

# Every subset of the candidate angles is tried, on so many samples.
MOST_ANGLES = 4
ROWS = 6000


def unexplained(samples: Samples) -> float:
    """The largest share of a rate that no smooth function of the inputs predicts.

    Random features are fitted to every other row of the table and tested on the rest.
    """
    inputs, rates, weights = (part.cpu().numpy() for part in samples.draw(ROWS)[:3])
    x = (inputs - inputs.mean(0))[:, np.ptp(inputs, 0) > 0]
    x, random, count = x / x.std(0), np.random.default_rng(0), min(300, len(x) // 6)
    phases = x @ random.standard_normal((x.shape[1], count)) / max(1, x.shape[1]) ** 0.5
    table = np.column_stack([x, np.ones(len(x)), np.tanh(phases + random.standard_normal(count))])
    table, rates = table * weights[:, :1], rates * weights[:, :1]
    fitted = np.ascontiguousarray(table[::2])
    solved = np.linalg.solve(
        fitted.T @ fitted + 1e-6 * np.eye(table.shape[1]), fitted.T @ rates[::2]
    )
    errors = table[1::2] @ solved - rates[1::2]
    return float((abs(errors).mean(0) / (abs(rates).mean(0) + 1e-300)).max() ** 2)


def _swinging(study: OrdinaryStudy, least: float) -> list[int]:
    """The states that move through more than so many radians, and those that are known to wrap."""
    phases = [*map(study.phase, range(len(study.observed().names.states)))]
    swings = np.ptp(study.library.values(phases).numpy(), 0)
    wrapped = [wrap[0] for wrap in study.structure.wraps]
    turning = np.flatnonzero((swings > least) & (swings < MOST_SWING)).tolist()
    return sorted([*dict.fromkeys([*wrapped, *turning])][: max(MOST_ANGLES, len(wrapped))])


def with_angles(study: OrdinaryStudy, angles: list[int], alone: bool = True) -> OrdinaryStudy:
    """`alone` says that they act only through their sines and cosines."""
    count = len(study.unscaled().inputs) - 1 + len(angles) * (len(angles) + 1)
    seen = tuple(k for k in range(count) if not (alone and k in angles))
    return study.where(angles=tuple(angles), seen=seen if angles else None)


def find_angles(study: OrdinaryStudy, left: float) -> tuple[list[int], float]:
    """The states that act through their sine and cosine alone, and what is then `left` over."""
    samples = study.samples().take(slice(ROWS))
    blank = study.library.blank
    wrapped = [wrap[0] for wrap in study.structure.wraps]
    turning = [place for place in _swinging(study, math.pi) if place not in wrapped]
    best = wrapped
    least = left
    for count in range(1, len(turning) + 1):
        for further in itertools.combinations(turning, count):
            angles = sorted([*wrapped, *further])
            plain = [leaf for k, leaf in enumerate(blank.system.inputs) if k not in angles]
            inputs = [*plain, *waves([*map(study.phase, angles)])]
            values = features(blank, inputs, samples.inputs.device)
            share = unexplained(samples._replace(inputs=values(samples.inputs).T))
            if share < (math.sqrt(STRUCTURE_EARNS) if best else STRUCTURE_EARNS**1.5) * least:
                best = angles
                least = share
    if best != wrapped and not _earns(with_angles(study, best), with_angles(study, wrapped)):
        return wrapped, left
    return best, least


def _earns(turning: OrdinaryStudy, plain: OrdinaryStudy) -> bool:
    """Whether held-out data prefer the polynomial in further angles, or can judge neither."""
    new, old = (study.trial(by_matching(study)) for study in (turning, plain))
    return old.score.error > HOPELESS or new.score.error < STRUCTURE_EARNS * old.score.error


def find_sines(study: OrdinaryStudy, noisy: bool) -> tuple[list[int], bool]:
    """The states whose sine or cosine makes a rate simpler and exact, which noise would not show.

    A small swing hides them from `find_angles`. Also gives whether they act in no other way.
    """
    if study.structure.wraps:
        return [wrap[0] for wrap in study.structure.wraps], True
    places = [] if noisy else _swinging(study, LEAST_SWING)
    sines = {call(name, state(k)): k for name in ("sin", "cos") for k in places}
    if not sines:
        return [], True
    library = study.library
    samples = study.samples().draw(ROWS)
    terms = [*library.candidates, *sines]
    price = max(PRICES[2], math.log(samples.groups) / samples.groups)
    most = min(12, samples.groups // 4)
    found: set[int] = set()
    used: set[Expr] = set()
    for total in regression(features(library.blank, terms, samples.inputs.device), samples):
        plain = [*range(len(library.candidates)), -1]
        both = Choices(total, terms, most)
        best = both.simplest(price)
        chosen = [terms[k] for k in best.columns]
        used |= set(nodes(term for term in chosen if term not in sines))
        if turning := {sines[term] for term in chosen if term in sines}:
            without = Choices(total[np.ix_(plain, plain)], library.candidates, most).simplest(price)
            exact = best.loss + ROUNDING * total[-1, -1] < without.loss / EXACT
            found |= turning if exact and both.cost(best) < both.cost(without) else set()
    return sorted(found), not any(state(k) in used for k in found)
