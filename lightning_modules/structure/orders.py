"""Searches for the chain of one output: its order, poles, dead times and direct terms."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.system import DIRECT
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.record import STEPS, Record, better, judged, polished
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.structure.chains import GAIN, LAGS, LEVEL, POLE, Chain, Key, Plant
from lightning_modules.structure.estimates import Estimate, estimates
from lightning_modules.thresholds import UNSEEN_WORTH

MOST_ORDER = 12
# A window needs this many samples for each state, or its fitted start would explain them all.
SAMPLES_FOR_STATE = 5
# The candidates of each order that are fitted in full.
FINALISTS = 2
# The share of the loss that a richer chain must cut for a search to go on.
PROGRESS = 0.1
# The factor by which an unstable pole must cut the loss.
GROWTH = 4


class Fitted(NamedTuple):
    chain: Chain
    fit: Fit[Simulation]


def loss_of(found: Fitted) -> float:
    return found.fit.loss


def least(found: Iterable[Fitted]) -> Fitted:
    return min(found, key=loss_of)


def driven(chain: Chain, record: Record) -> Chain:
    """With gains on its last rate alone, which move the output by about its spread."""
    size = math.prod(max(abs(pole), 2 * math.pi / record.span) for pole in chain.poles)
    inputs = record.output_scaling if chain.source else record.control_scaling
    gains = size * record.output_scaling.spread / inputs.spread
    last = {key: gains[key.column] for key in chain.having(GAIN) if key.row == chain.order - 1}
    return chain.changed(dict.fromkeys(chain.having(GAIN, LEVEL), 0.0) | last)


def projected(chain: Chain, record: Record) -> Fitted:
    """With the gains and the starts that suit its poles and lags: the output is linear in them."""
    plant = Plant([driven(chain, record)], record)  # the solver's steps follow moving states only
    fit = record.guessed(plant.holding(POLE, LAGS)).minimised(1, damping=1e-12)
    return Fitted(plant.read(fit.model)[0], fit)


def refined(start: Fitted, record: Record, steps: int = STEPS) -> Fitted:
    """With all of its numbers fitted. A curve's weights have a weak prior about where they are."""
    plant = Plant([start.chain], record)
    fit = Fit(record.simulation(start.chain.degree), plant.model, start.fit.starts)
    if plant.model.networks:
        fit = fit.regularised(start.fit.mean)
    fit = polished(fit, steps, record.floor)
    return Fitted(plant.read(fit.model)[0], fit)


def preferred(new: Fitted, old: Fitted, record: Record) -> bool:
    price = min(judge.price(new.fit), judge.price(old.fit))
    return judge.prefers(new.fit, old.fit, price, record.floor)


def chosen(options: Sequence[Fitted], record: Record) -> Fitted:
    """Among chains that run from simple to rich."""
    entries = [judged(option.fit, record) for option in options]
    best = reduce(lambda old, new: better(new, old, record), entries)
    return next(option for option in options if option.fit is best.fit)


def ladder(record: Record, degrees: Iterable[int], most: int = MOST_ORDER) -> list[Fitted]:
    """The best chain of each order, until two more states gain nothing or only overfit."""
    seen = np.isfinite(record.truth).sum((1, 2))
    most = min(most, max(1, int(np.median(seen)) // SAMPLES_FOR_STATE))
    degrees = [*degrees]
    guesses = [*estimates(record)]
    found: list[Fitted] = []
    leader = None
    lowest = math.inf
    for order in range(1, most + 1):
        blank = Chain.blank(record, found[-1].chain.degree if found else degrees[0])
        chains = [_seeded(blank, guess, order, record) for guess in guesses if order in guess.poles]
        base = found[-1].chain if found else _seeded(blank, guesses[0], 0, record)
        screened = [projected(chain, record) for chain in [*chains, *_grown(base, record)]]
        best = least(refined(each, record) for each in _finalists(screened))
        others = [projected(each, record) for each in _reinterpolated(best.chain, degrees, record)]
        if others and least(others).fit.loss < (1 + PROGRESS) * best.fit.loss:
            other = refined(least(others), record)
            # The study's own interpolation stays unless another is clearly better.
            lead = (other.chain.degree == degrees[0]) - (best.chain.degree == degrees[0])
            best = other if other.fit.loss < (1 + lead * PROGRESS / 2) * best.fit.loss else best
        found.append(best := _released(best, record))
        error = judged(best.fit, record).error
        lowest = min(lowest, error)
        if leader is None or (error <= UNSEEN_WORTH * lowest and _progresses(best, leader, record)):
            leader = best
        stalled = order >= leader.chain.order + (1 if is_noise(leader.fit) else 2)
        if stalled or best.fit.loss <= record.floor or unknown_past(best, record):
            break
    return found


def is_noise(fit: Fit) -> bool:
    """Whether the errors are as white as chance allows."""
    return fit.is_white(2)


def unknown_past(found: Fitted, record: Record) -> float:
    """The time for which controls from before the record still arrive, if that spoils the fit."""
    longest = max(found.chain.having(LAGS).values(), default=0)
    if record.skip or longest < record.step:
        return 0.0
    later = replace(record, skip=(1 + PROGRESS) * longest + record.step)
    spoilt = projected(found.chain, later).fit.mean < (1 - 2 * PROGRESS) * found.fit.mean
    return later.skip if spoilt else 0.0


def _progresses(new: Fitted, old: Fitted, record: Record) -> bool:
    share = (1 - PROGRESS) ** (new.chain.order - old.chain.order)
    return preferred(new, old, record) or new.fit.loss < share * old.fit.loss


def _finalists(screened: list[Fitted]) -> list[Fitted]:
    """The best, among them one with dead times and one without, since no fit passes between."""
    ranked = sorted(screened, key=loss_of)
    delayed = bool(ranked[0].chain.having(LAGS))
    other = [each for each in ranked if bool(each.chain.having(LAGS)) != delayed]
    return [*ranked[:FINALISTS], *(each for each in other[:1] if each not in ranked[:FINALISTS])]


def _seeded(blank: Chain, guess: Estimate, order: int, record: Record) -> Chain:
    """A control that has no dead time may act directly."""
    columns = np.flatnonzero(~record.doses).tolist()
    extras = {Key(LAGS if guess.lags[k] else DIRECT, 0, k): guess.lags[k] for k in columns}
    chain = blank.changed(extras)
    return chain.with_poles(guess.poles[order]) if order else chain


def further_poles(record: Record) -> list[complex]:
    """Real ones, from as slow as a window to as fast as the samples."""
    count = 1 + math.ceil(math.log10(record.span / record.finest))
    return [complex(-rate) for rate in np.geomspace(3 / record.span, 1 / record.finest, count)]


def _grown(chain: Chain, record: Record) -> Iterator[Chain]:
    """With one more real pole, which may also take the place of some of the dead time."""
    for pole in further_poles(record):
        yield chain.with_poles([*chain.poles, pole])
    if longest := max(chain.having(LAGS).values(), default=0):
        part = max(record.finest, 0.5 / max(1 / longest, *map(abs, chain.poles)))
        shorter = {key: max(0.0, lag - part) for key, lag in chain.having(LAGS).items()}
        yield chain.changed(shorter).with_poles([*chain.poles, complex(-1 / part)])


def _reinterpolated(chain: Chain, degrees: list[int], record: Record) -> Iterator[Chain]:
    """A held control is half a step later than a smooth one."""
    for degree in degrees:
        if degree != chain.degree:
            shift = record.step / 2 * ((chain.degree == 0) - (degree == 0))
            lags = {key: max(0.0, lag + shift) for key, lag in chain.having(LAGS).items()}
            yield replace(chain.changed(lags), degree=degree)


def interpolations(record: Record) -> list[int]:
    """The degrees that are allowed and differ, with the study's own first."""
    own = record.study.structure.degree
    windows = record.windows
    if record.study.options["interpolation"] != "auto" or record.stride > 1:
        return [own]
    between = (windows.times[:, 1:] + windows.times[:, :-1]) / 2
    held, smooth = (windows.control.with_degree(k)(between).numpy() for k in (0, 3))
    if np.array_equal(held[..., ~record.doses], smooth[..., ~record.doses]):
        return [own]
    return [*dict.fromkeys([own, *INTERPOLATIONS.values()])]


def settled(best: Fitted, record: Record) -> Fitted:
    """With just the dead times, direct terms and doses that the judge prefers."""

    def tried(chain: Chain) -> Fitted:
        candidate = refined(projected(chain, record), record)
        return candidate if preferred(candidate, best, record) else best

    for column in np.flatnonzero(~record.doses).tolist():
        lag = Key(LAGS, 0, column)
        direct = Key(DIRECT, 0, column)
        for key in (direct, lag):
            if key in best.chain.values:
                best = tried(best.chain.without(key))
        for key, value in ((lag, record.step / 2), (direct, 0.0)):
            if key not in best.chain.values and best.fit.loss > record.floor:
                best = tried(best.chain.changed({key: value}))
    for key in best.chain.having(GAIN):
        if record.doses[key.column] and best.chain.order > 1:
            best = tried(best.chain.without(key))
    return best


def _released(best: Fitted, record: Record) -> Fitted:
    """With poles free to pass the edge of stability, where the data clearly grow."""
    edge = [key for key, value in best.chain.having(POLE).items() if value == 0]
    if not edge:
        return best
    growing = refined(best._replace(chain=best.chain.changed(dict.fromkeys(edge, 1e-300))), record)
    return growing if GROWTH * growing.fit.loss < best.fit.loss else best


def uncentred(best: Fitted, record: Record) -> Fitted:
    """The same linear chain, in the signals themselves unless they are far from zero."""
    (level,) = record.output_scaling.offset.tolist()
    offsets = tuple(record.control_scaling.offset.tolist())
    return projected(replace(best.chain, level=level, offsets=offsets), record)
