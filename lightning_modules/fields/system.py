"""`System`, a set of equations, and `Model`, which is a system with values for its parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightning_modules.fields.expressions import (
    TIME,
    Expr,
    control,
    net,
    nodes,
    parameter,
    slope,
    state,
)
from lightning_modules.fields.networks import Network
from lightning_modules.fields.parameters import Block, Parameters
from solvers.spectral.space import operators

# The blocks of the terms' coefficients, of a fractional system's orders, and of its direct term.
TERMS, ORDER, DIRECT = "terms", "order", "direct"


class Term(NamedTuple):
    """A coefficient times `expr` adds to this rate."""

    rate: int
    expr: Expr


class Domain(NamedTuple):
    """A periodic one. `band` is the highest mode in a derivative, and `modes` in a roll-out."""

    axes: tuple[str, ...]
    periods: tuple[float, ...]
    band: tuple[int, ...]
    modes: tuple[int, ...]
    order: int  # of the highest derivative


@dataclass(frozen=True, eq=False)
class System:
    """D^α states = rates + terms, in the user's units, and measured = outputs.

    Attributes:
        centre, spread: Of each state in training, which errors and steps are measured against.
        output_spread: Likewise.
        degree: Of the interpolation of sampled controls.
        orders: None for α = 1, or one for all states, or one for each.
        time_unit: Of a fractional system's rates, so that their size hardly depends on α.
    """

    states: tuple[str, ...]
    controls: tuple[str, ...]
    measured: tuple[str, ...]
    rates: tuple[Expr, ...]
    outputs: tuple[Expr, ...]
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    output_spread: tuple[float, ...]
    degree: int = 3
    terms: tuple[Term, ...] = ()
    networks: tuple[Network, ...] = ()
    orders: tuple[Expr, ...] = ()
    time_unit: float = 1.0
    domain: Domain | None = None
    # What has been compiled from it. A changed system starts with none.
    compiled: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def inputs(self) -> tuple[Expr, ...]:
        """The leaves that a table of inputs has a column for, in its order."""
        count = len(self.states)
        every = operators(len(self.domain.axes), self.domain.order) if self.domain else []
        slopes = (slope(k, operator) for operator in every for k in range(count))
        return (*map(state, range(count)), *map(control, range(len(self.controls))), TIME, *slopes)

    @cached_property
    def measures_states(self) -> bool:
        """Whether the outputs are just the first states."""
        return self.outputs == self.inputs[: len(self.outputs)]

    @property
    def hides_states(self) -> bool:
        return len(self.states) > len(self.measured)

    @property
    def scale(self) -> np.ndarray:
        return np.array([self.centre, self.spread])

    def summands(self) -> list[list[Expr]]:
        """For each state, its rate and then its terms with their coefficients."""
        parts = [[rate] for rate in self.rates]
        for index, term in enumerate(self.terms):
            parts[term.rate].append(parameter(TERMS, index) * term.expr)
        return parts


@dataclass(frozen=True, eq=False)
class Model:
    system: System
    parameters: Parameters = field(default_factory=Parameters)

    @property
    def terms(self) -> dict[Term, float]:
        return dict(zip(self.system.terms, self.parameters[TERMS].values.tolist(), strict=True))

    @property
    def networks(self) -> list[str]:
        """The names of their blocks."""
        return [network.name for network in self.system.networks]

    def arguments(self, network: str) -> tuple[Expr, ...]:
        return next(
            n.args for n in nodes(self.system.rates) if n.op == "net" and n.value == network
        )

    def where(self, **changes: Any) -> "Model":
        """With these of the system's attributes."""
        return Model(replace(self.system, **changes), self.parameters)

    def with_vector(self, vector: np.ndarray) -> "Model":
        return Model(self.system, self.parameters.with_vector(vector))

    def with_block(self, name: str, block: Block | None) -> "Model":
        return Model(self.system, self.parameters.with_block(name, block))

    def changed(self, name: str, **fields: Any) -> "Model":
        return Model(self.system, self.parameters.changed(name, **fields))

    def held(self, *but: str) -> "Model":
        return Model(self.system, self.parameters.held(*but))

    def with_terms(self, terms: Mapping[Term, float]) -> "Model":
        """In place of those that it has."""
        return self.where(terms=tuple(terms)).with_block(TERMS, Block.of([*terms.values()]))

    def with_network(self, network: Network, weights: Block, args: Sequence[Expr]) -> "Model":
        """With each of its outputs that has a gain added to the rate of that place."""
        pairs = enumerate(zip(self.system.rates, network.gain, strict=True))
        rates = (rate + net(network.name, args, k) if gain else rate for k, (rate, gain) in pairs)
        more = self.where(rates=tuple(rates), networks=(*self.system.networks, network))
        return more.with_block(network.name, weights)
