"""Proposes angles, from regressions of the rates that need no roll-out."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from lightning_modules.fields.expressions import Expr, call, nodes, number, state
from lightning_modules.fields.library import waves
from lightning_modules.fields.shapes import LEAST_SWING, MOST_SWING
from lightning_modules.fitting.matching import Samples, features, regression
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.structure.terms import PRICES, Choices
from lightning_modules.thresholds import EXACT, HIDING, ROUNDING, STRUCTURE_EARNS

# Every subset of the candidate angles is tried, on so many samples.
MOST_ANGLES = 4
ROWS = 6000
# The frequency of the sines that an angle's own must beat: near theirs, and no simple part of it.
WRONG_PACE = 0.73
# The share of the samples at either end that may be spikes, and no sign of turning.
SPIKES = 0.1


def unexplained(samples: Samples) -> float:
    """The largest share of a rate that no smooth function of the inputs predicts."""
    return float(_shares_left(samples).max())


def _shares_left(samples: Samples) -> np.ndarray:
    """Of each rate. Random features are fitted to every other row and tested on the rest."""
    inputs, rates, weights = (part.cpu().numpy() for part in samples.draw(ROWS)[:3])
    x = (inputs - inputs.mean(0))[:, np.ptp(inputs, 0) > 0]
    x = x / x.std(0)
    random = np.random.default_rng(0)
    count = min(300, len(x) // 6)
    phases = x @ random.standard_normal((x.shape[1], count)) / max(1, x.shape[1]) ** 0.5
    table = np.column_stack([x, np.ones(len(x)), np.tanh(phases + random.standard_normal(count))])
    table = table * weights[:, :1]
    rates = rates * weights[:, :1]
    fitted = np.ascontiguousarray(table[::2])
    gram = fitted.T @ fitted + 1e-6 * np.eye(table.shape[1])
    errors = table[1::2] @ np.linalg.solve(gram, fitted.T @ rates[::2]) - rates[1::2]
    return (abs(errors).mean(0) / (abs(rates).mean(0) + 1e-300)) ** 2


def _swinging(study: OrdinaryStudy, least: float, tails: float = 0.0) -> list[int]:
    """The states that wrap, or that span more than so many radians without their `tails`."""
    phases = [*map(study.phase, range(len(study.observed().names.states)))]
    swings = np.ptp(np.quantile(study.library.values(phases).numpy(), [tails, 1 - tails], 0), 0)
    wrapped = [wrap[0] for wrap in study.structure.wraps]
    turning = np.flatnonzero((swings > least) & (swings < MOST_SWING)).tolist()
    return sorted([*dict.fromkeys([*wrapped, *turning])][: max(MOST_ANGLES, len(wrapped))])


def with_angles(study: OrdinaryStudy, angles: list[int], alone: bool = True) -> OrdinaryStudy:
    """`alone` says that they act only through their sines and cosines."""
    count = len(study.unscaled().inputs) - 1 + len(angles) * (len(angles) + 1)
    seen = tuple(k for k in range(count) if not (alone and k in angles))
    return study.where(angles=tuple(angles), seen=seen if angles else None)


def find_angles(study: OrdinaryStudy, left: float) -> tuple[list[int], float]:
    """The states that act through their sine and cosine alone, and what is then `left` over.

    Sines also tame a state's spikes, and fold its noise away. Those of a wrong period do that just
    as well, so an angle has to beat them too, and it must not spoil any rate.
    """
    samples = study.samples().take(slice(ROWS))
    blank = study.library.blank
    wrapped = [wrap[0] for wrap in study.structure.wraps]

    def shares(further: Sequence[int], pace: float = 1.0) -> np.ndarray:
        phases = [*map(study.phase, wrapped), *(number(pace) * study.phase(k) for k in further)]
        plain = [x for k, x in enumerate(blank.system.inputs) if k not in (*wrapped, *further)]
        values = features(blank, [*plain, *waves(phases)], samples.inputs.device)
        return _shares_left(samples._replace(inputs=values(samples.inputs).T))

    turning = [place for place in _swinging(study, math.pi, SPIKES) if place not in wrapped]
    allowed = shares(()) / STRUCTURE_EARNS + HIDING if turning else 0
    best: tuple[int, ...] = ()
    for count in range(1, len(turning) + 1):
        for further in itertools.combinations(turning, count):
            found = shares(further)
            share = float(found.max())
            bar = math.sqrt(STRUCTURE_EARNS) if best or wrapped else STRUCTURE_EARNS**1.5
            better = share < bar * left and (found < allowed).all()
            if better and share < STRUCTURE_EARNS * shares(further, WRONG_PACE).max():
                best = further
                left = share
    return sorted([*wrapped, *best]), left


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
