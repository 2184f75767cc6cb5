"""Proposes angles, from regressions of the rates that need no roll-out."""

import itertools
import math

import numpy as np

from lightning_modules.fields.expressions import call, nodes, state
from lightning_modules.fields.library import waves
from lightning_modules.fitting.matching import Samples, features, regression
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.structure.terms import PRICES, Choices
from lightning_modules.thresholds import EXACT, ROUNDING, STRUCTURE_EARNS

MOST_ANGLES, ROWS = 4, 6000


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
    swings = np.ptp(study.library.probe[:, : len(study.observed().names.states)].numpy(), 0)
    return np.flatnonzero((swings > least) & (swings < 1e3))[:MOST_ANGLES].tolist()


def with_angles(study: OrdinaryStudy, angles: list[int], alone: bool = True) -> OrdinaryStudy:
    """`alone` says that they act only through their sines and cosines."""
    count = len(study.unscaled().inputs) - 1 + len(angles) * (len(angles) + 1)
    seen = tuple(k for k in range(count) if not (alone and k in angles))
    return study.where(angles=tuple(angles), seen=seen if angles else None)


def find_angles(study: OrdinaryStudy, left: float) -> tuple[list[int], float]:
    """The states that act through their sine and cosine alone, and what is then `left` over."""
    samples, blank, turning = (
        study.samples().take(slice(ROWS)),
        study.library.blank,
        _swinging(study, math.pi),
    )
    best: list[int] = []
    for count in range(1, len(turning) + 1):
        for angles in itertools.combinations(turning, count):
            plain = [leaf for k, leaf in enumerate(blank.system.inputs) if k not in angles]
            values = features(blank, [*plain, *waves([*map(state, angles)])], samples.inputs.device)
            share = unexplained(samples._replace(inputs=values(samples.inputs).T))
            if share < (math.sqrt(STRUCTURE_EARNS) if best else STRUCTURE_EARNS**1.5) * left:
                best, left = [*angles], share
    return best, left


def find_sines(study: OrdinaryStudy, noisy: bool) -> tuple[list[int], bool]:
    """The states whose sine or cosine makes a rate simpler, and exact or as good as noise allows.

    A small swing hides them from `find_angles`. Also gives whether they act in no other way.
    """
    library, samples = study.library, study.samples().draw(ROWS)
    # Over less than half a radian, a sine is as good as a line.
    sines = {call(name, state(k)): k for name in ("sin", "cos") for k in _swinging(study, 0.5)}
    if not sines:
        return [], True
    terms, rows = [*library.candidates, *sines], samples.groups
    price, most = max(PRICES[2], math.log(rows) / rows), min(12, rows // 4)
    found, used = set(), set()
    totals = regression(features(library.blank, terms, samples.inputs.device), samples)
    for total in totals:
        plain = [*range(len(library.candidates)), -1]
        both = Choices(total, terms, most)
        best = both.simplest(price)
        chosen = [terms[k] for k in best.columns]
        used |= set(nodes(term for term in chosen if term not in sines))
        if turning := {sines[term] for term in chosen if term in sines}:
            without = Choices(total[np.ix_(plain, plain)], library.candidates, most).simplest(price)
            exact = best.loss + ROUNDING * total[-1, -1] < without.loss / EXACT
            alike = noisy and best.loss < (1 + price) * without.loss
            found |= turning if both.cost(best) < both.cost(without) and (exact or alike) else set()
    return sorted(found), not any(state(k) in used for k in found)
