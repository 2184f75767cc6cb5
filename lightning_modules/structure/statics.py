"""Proposes static functions: on the controls, on the output, or between two linear blocks."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from lightning_modules.fields.networks import Network
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import DIRECT
from lightning_modules.fitting.record import STEPS, Record, states_of
from lightning_modules.structure.chains import GAIN, LAGS, POLE, Chain, Curve, Key, Plant
from lightning_modules.structure.orders import (
    FINALISTS,
    MOST_ORDER,
    PROGRESS,
    Fitted,
    driven,
    further_poles,
    is_noise,
    least,
    loss_of,
    projected,
    refined,
)
from lightning_modules.thresholds import HOPELESS

# A curve has a tanh unit for so many samples, within these limits.
SAMPLES_FOR_UNIT = 400
FEWEST_UNITS = 3
MOST_UNITS = 8
# The steps that tell which of many starts are worth a full fit.
SCREENING = 3
# Butterworth filters of order 2 and 3 that delay by one unit of time: a pole of each pair.
FILTERS = ([complex(-1, 1)], [complex(-2), complex(-1, math.sqrt(3))])
# The most ways to share the poles between two blocks.
MOST_SPLITS = 14
# Resonances that are tried behind a sensor without a sign, for each decade, and their damping.
PER_DECADE = 8
DAMPINGS = (0.15, 0.7)
# The least share of such a response's energy that has each sign.
FOLDED = 0.1


def with_statics(linear: Fitted, richest: Fitted, record: Record) -> list[Fitted]:
    """For a record of one output: the chosen linear chain, and then ever richer ones."""
    found = [linear]
    if _may_be_rectified(linear, record):
        found += _folded(linear, record)
    base = least(found)
    if _finished(base, record):
        return found
    bends = [_on_output, _on_controls] if _varied(record) else [_on_output]
    singles = [_trained(bend(base, record), record) for bend in bends]
    found += singles
    if len(singles) > 1 and _gains(best := least(singles), base) and not _finished(best, record):
        other = bends[best is singles[0]]
        found.append(_trained(other(best, record), record))
    if _gains(least(found), base):
        found += _grown(least(found), record)[1:]
    if base is linear and record.controls.size and not record.doses.any():
        found += _two_blocks(linear, richest, least(found), record)
    return found


def _gains(new: Fitted, old: Fitted) -> bool:
    return new.fit.loss < (1 - PROGRESS) * old.fit.loss


def _finished(found: Fitted, record: Record) -> bool:
    return is_noise(found.fit) or found.fit.loss <= record.floor


def _trained(start: Fitted, record: Record) -> Fitted:
    """In two rounds, since the prior on a curve's weights loosens as the errors shrink."""
    first = refined(start, record)
    return refined(first, record) if _gains(first, start) else first


def _curve(values: np.ndarray, record: Record) -> Curve:
    """The identity, with units that bend evenly over the range of these values."""
    count = np.isfinite(record.truth).sum() // SAMPLES_FOR_UNIT
    units = int(np.clip(count, FEWEST_UNITS, MOST_UNITS))
    low, high = np.nanquantile(values, [0.005, 0.995]).tolist()
    reach = (high - low) / 2 or 1.0
    network = Network("", "tanh", (1, units, 1), ((low + high) / 2,), (reach,), (reach,))
    slopes = np.full(units, units / 2)
    bends = (2 * np.arange(units) + 1) / units - 1
    return Curve(network, Block.of(np.concatenate([slopes, -slopes * bends, np.zeros(units + 1)])))


def _varied(record: Record) -> list[int]:
    """The controls that take more than two values, as a curve needs."""
    columns = zip(record.controls.T, record.doses, strict=True)
    return [
        k for k, (values, dose) in enumerate(columns) if len(np.unique(values)) > 2 and not dose
    ]


def _on_controls(base: Fitted, record: Record) -> Fitted:
    curves = {k: _curve(record.controls[:, k], record) for k in _varied(record)}
    return base._replace(chain=replace(base.chain, curves=curves))


def _on_output(base: Fitted, record: Record) -> Fitted:
    return base._replace(chain=replace(base.chain, sensor=_curve(record.truth, record)))


def _started(chain: Chain, record: Record) -> Fitted:
    return Fitted(chain, record.started(Plant([chain], record).model))


def _may_be_rectified(linear: Fitted, record: Record) -> bool:
    """The output comes down to zero and no further, and a linear model misses it."""
    grounded = abs(np.nanmin(record.truth)) < record.output_scaling.spread[0] / 2
    return bool(grounded and linear.chain.offsets and linear.fit.mean > HOPELESS / 3)


def _folded(linear: Fitted, record: Record) -> list[Fitted]:
    """Chains whose sensor loses the sign, if the response does take both signs."""
    best = _rectified(linear.chain, record)
    response = states_of(best.fit)[:, 0]
    negative = np.square(response.clip(max=0)).sum() / (np.square(response).sum() + 1e-300)
    return (
        _grown(best, record)
        if min(negative, 1 - negative) > FOLDED and _gains(best, linear)
        else []
    )


def _rectified(linear: Chain, record: Record) -> Fitted:
    """The size of a linear response. A linear fit says nothing of it, so poles are from a grid."""
    both_ways = (record.controls.min(0) < 0) & (record.controls.max(0) > 0)
    offsets = tuple(np.where(both_ways, 0.0, linear.offsets).tolist())
    blank = replace(linear, values={}, level=0.0, offsets=offsets, rectified=True)
    low = 2 * math.pi / record.span
    high = 1 / record.step
    screened = []
    for rate in np.geomspace(low, high, 1 + int(PER_DECADE * math.log10(max(1, high / low)))):
        for damping in DAMPINGS:
            pole = rate * complex(-damping, math.sqrt(1 - damping**2))
            plant = Plant([driven(blank.with_poles([pole, -rate / 3]), record)], record)
            fit = record.guessed(plant.holding(POLE)).minimised(SCREENING)
            screened.append(Fitted(plant.read(fit.model)[0], fit))
    screened.sort(key=loss_of)
    return least(refined(each, record, 2 * STEPS) for each in screened[: 2 * FINALISTS])


def _splits(poles: list[complex]) -> Iterator[tuple[list[complex], list[complex]]]:
    """The ways to give two blocks some poles each, the most even ways first."""
    groups = [pole for pole in poles if pole.imag >= 0]
    for size in sorted(range(1, len(groups)), key=lambda size: abs(2 * size - len(groups))):
        for first in itertools.combinations(range(len(groups)), size):
            yield [groups[k] for k in first], [p for k, p in enumerate(groups) if k not in first]


def _between(chain: Chain, early: list[complex], late: list[complex], record: Record) -> Fitted:
    """A block with the `early` poles and the chain's dead times, a curve, and the `late` poles."""
    blank = Chain((), chain.links[-1].having(LAGS), 0.0, chain.offsets, chain.degree)
    source = driven(blank.with_poles(early), record)
    signal = states_of(record.guessed(Plant([source], record).model))[:, 0]
    second = replace(blank, values={Key(DIRECT): 0.0}, level=chain.level, source=source)
    straight = projected(second.with_poles(late), record)
    bent = replace(straight.chain, source=replace(source, sensor=_curve(signal, record)))
    return straight._replace(chain=bent)


def _two_blocks(linear: Fitted, richest: Fitted, rival: Fitted, record: Record) -> list[Fitted]:
    """With a curve between them. They share a linear chain's poles, or the first is its dead time.

    A misfit hides poles from the judge, so the `richest` linear chain is tried too.
    """
    if _finished(rival, record):
        return []
    chains = {each.chain.order: each.chain for each in (richest, linear)}.values()
    starts = [
        _between(chain, early, late, record)
        for chain in chains
        for early, late in itertools.islice(_splits(chain.poles), MOST_SPLITS)
    ]
    starts = sorted(starts, key=loss_of)[: 3 * FINALISTS]
    lags = rival.chain.having(LAGS)
    if (longest := max(lags.values(), default=0)) > record.finest:
        prompt = rival.chain.changed({key: 0.0 for key in lags if 2 * lags[key] > longest})
        for early in FILTERS:
            poles = [pole / longest for pole in early]
            starts.append(_between(prompt, poles, rival.chain.poles, record))
    best = _best_of(starts, record)
    return _grown(best, record) if best and _gains(best, linear) else []


def _best_of(starts: Iterable[Fitted], record: Record) -> Fitted | None:
    screened = sorted((refined(each, record, SCREENING) for each in starts), key=loss_of)
    return min((_trained(each, record) for each in screened[:FINALISTS]), key=loss_of, default=None)


def _extensions(chain: Chain, record: Record) -> Iterator[Chain]:
    """With a further section in one of its blocks, or with dead times."""
    fast = complex(-1, 1) / (2 * record.finest)
    for poles in (*([pole] for pole in further_poles(record)[-2:]), [fast, fast.conjugate()]):
        yield chain.extended(poles)
        if chain.source:
            yield replace(chain, source=chain.source.extended(poles))
    first = chain.links[-1]
    columns = {key.column for key in first.having(GAIN) if not record.doses[key.column]}
    lags = {Key(LAGS, 0, column): record.step / 2 for column in sorted(columns)}
    changed = (
        [first.changed(lags | first.having(LAGS))] if lags.keys() - first.values.keys() else []
    )
    yield from (replace(chain, source=each) if chain.source else each for each in changed)


def _grown(start: Fitted, record: Record) -> list[Fitted]:
    """Dynamics that the nonlinearity hid from the linear search, for as long as they gain."""
    found = [start]
    while not _finished(last := found[-1], record):
        if sum(link.order for link in last.chain.links) >= MOST_ORDER:
            break
        chain = last.chain
        starts = [_started(each, record) for each in _extensions(chain, record)]
        if chain.source:  # a pole on the wrong side of the curve gets across only by a fresh start
            early = chain.source.poles
            late = chain.poles
            starts.append(_between(chain, [*early, complex(-max(map(abs, early)))], late, record))
            starts.append(_between(chain, early, [*late, complex(-max(map(abs, late)))], record))
        best = _best_of(starts, record)
        if not (best and _gains(best, last)):
            break
        found.append(best)
    return found
