"""`System`, a set of equations, and `Model`, which is a system with values for its parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightning_modules.fields.domain import Domain
from lightning_modules.fields.expressions import (
    TIME,
    ZERO,
    Expr,
    call,
    control,
    delayed,
    net,
    nodes,
    parameter,
    state,
    substituted,
)
from lightning_modules.fields.networks import Network
from lightning_modules.fields.parameters import Block, Parameters

# The blocks of the terms' coefficients, of a fractional system's orders, and of its direct term.
TERMS, ORDER, DIRECT = "terms", "order", "direct"
# The block of the parameters that a user has named.
NAMED = "named"


class Term(NamedTuple):
    """A coefficient times `expr` adds to this rate."""

    rate: int
    expr: Expr


class Delay(NamedTuple):
    """This control as it was `lag` earlier, which is an expression of parameters alone."""

    control: int
    lag: Expr


@dataclass(frozen=True, eq=False)
class System:
    """D^α states = rates + terms, in the user's units, and measured = outputs.

    Attributes:
        centre, spread: Of each state in training, which errors and steps are measured against.
        output_spread: Likewise.
        degree: Of the interpolation of sampled controls.
        orders: None for α = 1, or one for all states, or one for each.
        time_unit: Of a fractional system's rates, so that their size hardly depends on α.
        starts: Each sets its state at a trajectory's origin, in place of a fitted value.
        jumps: Each adds to its state at the samples where a control in it is not zero. What is
            measured there, or given as a start, is the state after the jump.
        start_prior: A matrix, whose product with a fitted start less `centre` gives further
            weighted residuals. Its square is their variance over the states' covariance.
        names: Of the parameters in the block `NAMED`.
        statements: As the user wrote them, if the system was written.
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
    delays: tuple[Delay, ...] = ()
    starts: tuple[Term, ...] = ()
    jumps: tuple[Term, ...] = ()
    start_prior: tuple[tuple[float, ...], ...] = ()
    names: tuple[str, ...] = ()
    statements: tuple[str, ...] = ()
    # What has been compiled from it. A changed system starts with none.
    compiled: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def inputs(self) -> tuple[Expr, ...]:
        """The leaves that a table of inputs has a column for, in its order."""
        states, controls = len(self.states), len(self.controls)
        return (
            *map(state, range(states)),
            *map(control, range(controls)),
            *map(delayed, range(len(self.delays))),
            TIME,
            *(self.domain.slopes(states, controls) if self.domain else ()),
        )

    @cached_property
    def parts(self) -> tuple[Expr, ...]:
        """Every distinct part of its expressions, but for the terms' coefficients."""
        attached = (expr for _, expr in (*self.terms, *self.delays, *self.starts, *self.jumps))
        return tuple(nodes([*self.rates, *self.outputs, *self.orders, *attached]))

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

    def increments(self) -> list[Expr]:
        """For each state, what its jumps add at a sample."""
        total = [ZERO] * len(self.states)
        for place, expr in self.jumps:
            doses = (call("abs", leaf) for leaf in nodes([expr]) if leaf.op == "control")
            total[place] += call("sign", sum(doses, ZERO)) * expr
        return total

    def origins(self) -> list[Expr]:
        """Each state at the origin, in terms of the starts that are fitted or given."""
        written = {state(place): expr for place, expr in self.starts}
        pairs = zip(self.inputs, self.increments(), strict=False)
        return [substituted(x + jump, written) if x in written else x for x, jump in pairs]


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
        return next(n.args for n in self.system.parts if n.op == "net" and n.value == network)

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

    def rewritten(self, changes: dict[Expr, Expr]) -> "Model":
        """With these parts replaced, wherever they stand."""
        parts: dict[str, tuple] = {}
        for name in ("rates", "outputs"):
            parts[name] = tuple(substituted(expr, changes) for expr in getattr(self.system, name))
        for name in ("terms", "delays", "starts", "jumps"):
            pairs = getattr(self.system, name)
            parts[name] = tuple(type(k)(k[0], substituted(k[1], changes)) for k in pairs)
        return self.where(**parts)

    def with_terms(self, terms: Mapping[Term, float]) -> "Model":
        """In place of those that it has."""
        return self.where(terms=tuple(terms)).with_block(TERMS, Block.of([*terms.values()]))

    def with_delay(self, control: int, lag: Expr) -> tuple["Model", Expr]:
        """Also gives the leaf that stands for the delayed control."""
        delays = self.system.delays
        return self.where(delays=(*delays, Delay(control, lag))), delayed(len(delays))

    def with_network(self, network: Network, weights: Block, args: Sequence[Expr]) -> "Model":
        """With each of its outputs that has a gain added to the rate of that place."""
        pairs = enumerate(zip(self.system.rates, network.gain, strict=True))
        rates = (rate + net(network.name, args, k) if gain else rate for k, (rate, gain) in pairs)
        more = self.where(rates=tuple(rates), networks=(*self.system.networks, network))
        return more.with_block(network.name, weights)
