"""Linear dynamics as a chain of sections, with static curves around it, written out as a `Model`.

A section is  x' = -a x + next,  or  x' = v, v' = -k x - c v + next,  where `next` is the first
state of the section after it. Every input has a gain on every rate, and the first state is the
output. That reaches every transfer function with no parameter to spare, repeated poles included,
and it is stable exactly where no a, k or c is negative.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from datamodules.cleaning import Limit
from lightning_modules.fields.expressions import (
    ONE,
    ZERO,
    Expr,
    call,
    control,
    delayed,
    net,
    number,
    parameter,
    state,
)
from lightning_modules.fields.library import Scaling
from lightning_modules.fields.networks import Network
from lightning_modules.fields.parameters import Block, Parameters
from lightning_modules.fields.system import DIRECT, TERMS, Delay, Model, System, Term
from lightning_modules.fitting.record import Record

POLE = "pole"
GAIN = "gain"
LEVEL = "level"
LAGS = "lags"
DOSES = "doses"
# The fastest pole, in radians for each sample. A faster one shows only as a delay.
FASTEST = 4.0


class Key(NamedTuple):
    """Names a number of a chain. `row` is a rate, and `column` an input, or a state for a pole."""

    kind: str
    row: int = 0
    column: int = 0


class Curve(NamedTuple):
    """The static function  x + network(x)."""

    network: Network
    weights: Block


@dataclass(frozen=True, eq=False)
class Chain:
    """Attributes:
    sizes: Of the sections, from the output back.
    values: The coefficients. One that has no key is zero.
    level, offsets: The output and the controls enter less these, which keeps a fit well scaled.
    degree: Of the controls' interpolation.
    curves: On the controls, by their place.
    sensor: On the output.
    rectified: The sensor loses the sign.
    source: A chain whose output is the only input, in place of the controls.
    """

    sizes: tuple[int, ...]
    values: Mapping[Key, float]
    level: float
    offsets: tuple[float, ...]
    degree: int
    curves: Mapping[int, Curve] = field(default_factory=dict)
    sensor: Curve | None = None
    rectified: bool = False
    source: "Chain | None" = None

    @classmethod
    def blank(cls, record: Record, degree: int) -> Self:
        """With no section, about round numbers near the means of a record of one output."""
        (level,) = rounded(record.output_scaling)
        return cls((), {}, level, rounded(record.control_scaling), degree)

    def with_poles(self, poles: Sequence[complex]) -> Self:
        """And zero gains. Real poles go in pairs too, so that a fit can make them oscillate."""
        real = sorted((pole.real for pole in poles if pole.imag == 0), key=abs)
        groups: list[Sequence[complex]] = [real[k : k + 2] for k in range(0, len(real), 2)]
        groups += [(pole, pole.conjugate()) for pole in poles if pole.imag > 0]
        chain = replace(self, sizes=(), values=self.having(LAGS, DIRECT))
        for group in sorted(groups, key=lambda group: abs(group[0])):
            chain = chain.extended(group)
        return chain.changed({Key(LEVEL, chain.order - 1): 0.0})

    def extended(self, poles: Sequence[complex]) -> Self:
        """With one more section, which has no effect until its gains are fitted."""
        rows = range(self.order, self.order + len(poles))
        coefficients = -np.poly(np.array(poles)).real[:0:-1]
        values = {Key(POLE, rows[-1], k): float(c) for k, c in zip(rows, coefficients, strict=True)}
        values |= {Key(GAIN, row, column): 0.0 for row in rows for column in range(self.inputs)}
        return replace(self.changed(values), sizes=(*self.sizes, len(poles)))

    @property
    def inputs(self) -> int:
        return 1 if self.source else len(self.offsets)

    @property
    def order(self) -> int:
        return sum(self.sizes)

    @property
    def sections(self) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(self.sizes)])]

    def section_poles(self, rows: range) -> np.ndarray:
        return np.roots([1, *(-self.values.get(Key(POLE, rows[-1], k), 0) for k in rows[::-1])])

    @property
    def poles(self) -> list[complex]:
        return [complex(pole) for rows in self.sections for pole in self.section_poles(rows)]

    @property
    def links(self) -> list["Chain"]:
        """Itself, and then its sources."""
        return [self, *(self.source.links if self.source else [])]

    def having(self, *kinds: str) -> dict[Key, float]:
        return {key: value for key, value in self.values.items() if key.kind in kinds}

    def changed(self, values: Mapping[Key, float]) -> Self:
        return replace(self, values={**self.values, **values})

    def without(self, *keys: Key) -> Self:
        return replace(self, values={k: v for k, v in self.values.items() if k not in keys})


class Plant:
    """The `model` of one chain for each of a record's outputs, with their sensors' `limits`."""

    def __init__(
        self, chains: Sequence[Chain], record: Record, limits: Sequence[Limit] = ()
    ) -> None:
        self.chains = chains
        self._record = record
        self._entries: dict[str, list[tuple[float, float, float]]] = {}
        self._places: dict[tuple[Chain, Key], tuple[str, int]] = {}
        self._curves: dict[int, Curve] = {}  # by the identity of the chain's own
        self._terms: list[Term] = []
        self._jumps: list[Term] = []
        self._delays: list[Delay] = []
        self._rates: dict[int, Expr] = {}
        self._scales: dict[int, tuple[float, float]] = {}
        self._hidden = itertools.count(len(chains))
        blank = record.study.library.blank.system
        spreads = [blank.output_spread[k] for k in record.columns]
        outputs = [self._write(chain, place, spreads[place]) for place, chain in enumerate(chains)]
        for place, limit in limits:
            side = "min" if limit > record.output_scaling.centre[place] else "max"
            outputs[place] = call(side, outputs[place], number(limit))
        measured = [blank.measured[k] for k in record.columns]
        fresh = latent_names([*blank.measured, *blank.controls])
        places = range(len(self._rates))
        system = System(
            tuple(measured[k] if state(k) in outputs else next(fresh) for k in places),
            blank.controls,
            tuple(measured),
            tuple(self._rates[k] for k in places),
            tuple(outputs),
            centre=tuple(self._scales[k][0] for k in places),
            spread=tuple(self._scales[k][1] for k in places),
            output_spread=tuple(spreads),
            degree=chains[0].degree,
            terms=tuple(self._terms),
            networks=tuple(curve.network for curve in self._curves.values()),
            delays=tuple(self._delays),
            jumps=tuple(self._jumps),
        )
        blocks = {curve.network.name: curve.weights for curve in self._curves.values()}
        for name, entries in self._entries.items():
            values, low, high = np.array(entries).T
            blocks[name] = Block.of(values, True, low, high)
        self.model = Model(system, Parameters(blocks))

    def read(self, model: Model) -> list[Chain]:
        """The chains, with the values of a fitted copy of the model."""

        def curve(old: Curve) -> Curve:
            return old._replace(weights=model.parameters[self._curves[id(old)].network.name])

        def updated(chain: Chain) -> Chain:
            places = {key: self._places[chain, key] for key in chain.values}
            return replace(
                chain,
                values={
                    key: float(model.parameters[name].values[k])
                    for key, (name, k) in places.items()
                },
                curves={column: curve(old) for column, old in chain.curves.items()},
                sensor=chain.sensor and curve(chain.sensor),
                source=chain.source and updated(chain.source),
            )

        return [*map(updated, self.chains)]

    def holding(self, *kinds: str) -> Model:
        """The model, with the numbers of these kinds held, and all of a source's."""
        model = self.model
        for (chain, key), (name, index) in self._places.items():
            if key.kind in kinds or chain not in self.chains:
                free = model.parameters[name].free.copy()
                free[index] = False
                model = model.changed(name, free=free)
        return model

    def _number(self, chain: Chain, key: Key, block: str, *bounds: float) -> Expr:
        low, high = bounds or (-math.inf, math.inf)
        entries = self._entries.setdefault(block, [])
        self._places[chain, key] = block, len(entries)
        entries.append((min(max(chain.values[key], low), high), low, high))
        return parameter(block, len(entries) - 1)

    def _bent(self, signal: Expr, curve: Curve | None) -> Expr:
        if curve is None:
            return signal
        name = f"curve{len(self._curves) + 1}"
        self._curves[id(curve)] = curve._replace(network=curve.network._replace(name=name))
        return signal + net(name, [signal], 0)

    def _inputs(self, chain: Chain, spread: float) -> tuple[list[Expr], list[Expr]]:
        """As they reach the rates, and as they reach the output directly."""
        if chain.source:
            signal = self._write(chain.source, next(self._hidden), spread)
            return [signal], [signal]
        record = self._record
        late = []
        prompt = []
        for column, offset in enumerate(chain.offsets):
            signal = control(column)
            prompt.append(signal - offset)
            if (key := Key(LAGS, 0, column)) in chain.values:
                self._delays.append(
                    Delay(column, self._number(chain, key, LAGS, 0, record.span / 4))
                )
                signal = delayed(len(self._delays) - 1)
            late.append(self._bent(signal, chain.curves.get(column)) - offset)
        return late, prompt

    def _write(self, chain: Chain, head: int, spread: float) -> Expr:
        """Enter the chain's states, the first at the place `head`, and give its output."""
        record = self._record
        level = chain.level
        places = [head, *itertools.islice(self._hidden, chain.order - 1)]
        late, prompt = self._inputs(chain, spread)
        for row, place in enumerate(places):
            self._rates[place] = state(places[row + 1]) if row + 1 < chain.order else ZERO
        # Each state is the rate of the one before, so it is larger by that section's frequency.
        for rows in chain.sections:
            for row, pole in zip(rows, chain.section_poles(rows), strict=True):
                self._scales[places[row]] = (0.0 if row else level), spread
                spread *= max(float(abs(pole)), 2 * math.pi / record.span)
        signal = state(head)
        for key in sorted(chain.values, key=lambda key: key.kind != POLE):
            place = places[key.row]
            if key.kind == POLE:
                fastest = FASTEST / record.finest
                low = -2 * fastest if key.column == key.row else -(fastest**2)
                self._number(chain, key, TERMS, low, math.inf if chain.values[key] > 0 else 0)
                self._terms.append(
                    Term(place, state(places[key.column]) - (0 if key.column else level))
                )
            elif key.kind == GAIN and not chain.source and record.doses[key.column]:
                self._jumps.append(
                    Term(place, self._number(chain, key, DOSES) * control(key.column))
                )
            elif key.kind in (GAIN, LEVEL):
                self._number(chain, key, TERMS)
                self._terms.append(Term(place, late[key.column] if key.kind == GAIN else ONE))
            elif key.kind == DIRECT:
                signal += self._number(chain, key, DIRECT) * prompt[key.column]
        return self._bent(call("abs", signal) if chain.rectified else signal, chain.sensor)


def rounded(scaling: Scaling) -> tuple[float, ...]:
    digits = 1 - np.floor(np.log10(scaling.spread)).astype(int)
    return tuple(map(round, scaling.centre.tolist(), digits.tolist()))


def latent_names(taken: Sequence[str]) -> Iterator[str]:
    """z1, z2 and so on, but for those that a column has."""
    return (name for k in itertools.count(1) if (name := f"z{k}") not in taken)
