"""A PDE in a basis:  ds/dt = linear · s + rest(s, drive),  with the stiffness in `linear`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_modules.fields.domain import WALLS, Domain
from lightning_modules.fields.evaluator import Evaluator, Leaves
from lightning_modules.fields.expressions import TIME, Expr, nodes
from lightning_modules.fields.networks import Network
from lightning_modules.fields.system import TERMS, Model, Term
from solvers.controls import Control, NoControl, SeparableControl
from solvers.spectral.bases import Basis, Condition, FourierBasis, WalledBasis
from solvers.spectral.space import Operator

# Points that go through a network or a library at once on a CPU, where they stay in the cache.
CACHED_BLOCK = 4096
# A finite difference moves the solution by about this share of its spread.
NUDGE = 1e-6


class Drive(NamedTuple):
    """At one time: the leaves that are no states, and what holds at the walls."""

    leaves: dict[Expr, Tensor]
    conditions: Sequence[Condition]


class _SinglePrecision(Evaluator):
    """A network is far less accurate than float32, and twice as quick in it."""

    def network(self, network: Network) -> Callable[..., Tensor]:
        core = network.core(self._blocks[network.name].float())
        centre, reach, gain = map(self._values.new_tensor, network[3:6])

        def rates(*args: Tensor) -> Tensor:
            table = ((torch.stack(args, -1) - centre) / reach).flatten(0, -2).float()
            with torch.autocast(table.device.type, enabled=False):
                parts = [*map(core, table.split(CACHED_BLOCK if table.is_cpu else len(table)))]
            return torch.cat(parts).view(*args[0].shape, -1) * gain

        return rates


def field_of(leaf: Expr, states: int, axes: int) -> tuple[int, Operator]:
    """Its place among the states and then the controls, and which derivative it is."""
    if leaf.op == "slope":
        return leaf.value[0], Operator(*leaf.value[1:])
    return leaf.value + states * (leaf.op == "control"), Operator((0,) * axes)


class Discretised:
    """`domain` is the model's on the grid of the `starts`, which are (trajectories, states, *grid).

    `probe` is a table of typical inputs, and `measured` gives the values on each measured wall.
    With a `duration`, `start` has a further member for each free parameter, which is moved by its
    entry in `nudges`.
    """

    def __init__(
        self,
        model: Model,
        domain: Domain,
        starts: Tensor,
        control: Control,
        measured: Callable[[Tensor], list[Tensor]],
        probe: Tensor,
        duration: float | None = None,
    ) -> None:
        self._system = model.system
        self._domain = domain
        self._measured = measured
        self._conditions = [
            Condition(*wall[:3], wall.value, wall.transfer if wall.kind == "flux" else None)
            for wall in domain.walls
        ]
        self._nudged = [*self._conditions]  # with a value for each member
        self.basis = self._basis(starts.device)
        self._control = self._placed(control)
        self.start = self.basis.started(starts)[None]
        rest = self._split(model, probe)
        precise = duration is not None
        self._rates = (Evaluator if precise else _SinglePrecision)(rest, probe.device).rates_from()
        self.nudges = np.zeros(0)
        if duration is not None and len(model.parameters.vector):
            self._nudge(model, probe, duration)
        self._needed = self._fields(rest)
        self._needed_by_members = self._needed | (self._fields(model) if precise else {})

    def _basis(self, device: torch.device) -> Basis:
        domain = self._domain
        axes = domain.grid
        if not domain.walls:
            return FourierBasis(axes, domain.modes, device)
        states = len(self._system.states)
        return WalledBasis(axes, domain.band, domain.modes, states, self._conditions, device)

    def _fields(self, model: Model) -> dict[Expr, tuple[int, Operator]]:
        """The states, controls and derivatives that its rates use, and at least one state."""
        system = model.system
        parts = {*nodes([*system.rates, *(term.expr for term in system.terms)])} - {TIME}
        used = [leaf for leaf in system.inputs if leaf in parts]
        fields = {k: field_of(k, len(system.states), len(self._domain.axes)) for k in used}
        if all(index >= len(system.states) for index, _ in fields.values()):
            fields[system.inputs[0]] = (0, Operator((0,) * len(self._domain.axes)))
        return fields

    def _placed(self, control: Control) -> Callable[[Tensor], Tensor]:
        """From times to the controls at the nodes, as (trajectories, times, controls, *nodes)."""
        if isinstance(control, NoControl):
            return control
        if isinstance(control, SeparableControl):
            profile = self.basis.placed(control.profile.movedim(-1, 1)).movedim(1, -1)
            separable = SeparableControl(profile, control.signal)
            return lambda t: separable(t).movedim(-1, 2)
        return lambda t: self.basis.placed(control(t).movedim(-1, 2))

    def _split(self, model: Model, probe: Tensor) -> Model:
        """Sets the linear part, and gives the model whose rates less `_extra` · s are the rest.

        For each derivative of second order or more, the linear part takes the middle of the range
        of the rate's slope in it. What is left is then weaker, and stable in explicit steps.
        """
        states = len(self._system.states)
        terms = model.terms
        lowest, highest = _slope_ranges(model, probe)
        self.advection = 0.0  # the frequency of the shortest wave that the rest carries along
        self.linear = torch.zeros_like(self.start[0, 0])
        extra = torch.zeros_like(self.linear)
        for place, leaf in enumerate(self._system.inputs):
            if leaf.op not in ("state", "slope"):
                continue
            state, operator = field_of(leaf, states, len(self._domain.axes))
            if state >= states or (symbol := self.basis.symbol(state, operator)) is None:
                continue
            low = lowest[state][place]
            high = highest[state][place]
            constant = terms.get(Term(state, leaf), 0.0)
            slope = (low + high) / 2 if sum(operator.orders) >= 2 or low == high else constant
            self.linear[state] += slope * symbol
            if sum(operator.orders) == 1 and not operator.inverse:
                speed = max(abs(low - slope), abs(high - slope))
                self.advection += speed * float((symbol.abs() * self.basis.kept).max())
            removed = terms.pop(Term(state, leaf), 0.0) if self.basis.exact else 0.0
            extra[state] += (slope - removed) * symbol
        if self._domain.fixed_mean:
            self._mean_of(self.linear).zero_()
        self._extra = extra if extra.any() else None
        if model.networks and isinstance(self.basis, FourierBasis):
            # A network knows nothing of the modes that the data leave alone, so none may grow.
            unseen = ~self.basis.grid.within(self._domain.band)
            self.linear -= self.linear.real.clamp(min=0) * unseen
        return model.with_terms({term: value for term, value in terms.items() if value})

    def _mean_of(self, spectrum: Tensor) -> Tensor:
        for _ in self._domain.axes:
            spectrum = spectrum[..., 0]
        return spectrum

    def _nudge(self, model: Model, probe: Tensor, duration: float) -> None:
        """Add the members. Each is pushed by the rates' slope in its parameter, along the first."""
        assert model.system.domain is not None
        self._pushes = _parameter_slopes(model, probe.device)
        spread = model.system.scale[1]
        pushes = self._pushes(Evaluator(model, probe.device).leaves(probe))
        sizes = (pushes.square().mean(1).sqrt().cpu().numpy() / spread).max(1) * duration
        self.nudges = NUDGE / np.where(sizes > 0, sizes, 1)
        members = 1 + len(self.nudges)
        self.start = self.start.expand(members, *self.start.shape[1:])
        places = np.flatnonzero(model.parameters.among_free(WALLS))
        numbers = np.flatnonzero(model.parameters[WALLS].free)
        for place, number in zip(places, numbers, strict=True):
            index, name = model.system.domain.numbers[number]
            wall = self._domain.walls[index]
            size = spread[wall.state] if name == "value" else 1.0
            length = 1.0 if wall.kind == "fixed" else self._domain.axis(wall.axis).length
            self.nudges[place] = NUDGE * size / length
            values = probe.new_full((members, *[1] * len(self._domain.axes)), getattr(wall, name))
            values[1 + place] += self.nudges[place]
            own = self._nudged[index]
            moved = own._replace(value=values) if name == "value" else own._replace(transfer=values)
            self._nudged[index] = moved
        self._nudges = probe.new_tensor(self.nudges).view(-1, *[1] * (self.start.ndim - 1))

    def drive(self, times: Tensor) -> list[Drive]:
        """One for each column of (trajectories, n)."""
        states = len(self._system.states)
        controls = self._control(times)
        leaves = {
            leaf: self.basis.derivative(controls[:, :, index - states], operator)
            if leaf.op == "slope"
            else controls[:, :, index - states]
            for leaf, (index, operator) in self._needed_by_members.items()
            if index >= states
        }
        if TIME in self._system.parts:
            leaves[TIME] = times.view(*times.shape, *[1] * len(self._domain.axes))
        conditions = self.at_walls(times)
        return [
            Drive({leaf: values[:, k] for leaf, values in leaves.items()}, conditions[k])
            for k in range(times.shape[1])
        ]

    def at_walls(self, times: Tensor) -> list[list[Condition]]:
        """Only that part of the `drive`."""
        conditions = [[*self._nudged] for _ in range(times.shape[1])]
        for wall, values in zip(self._domain.measured, self._measured(times), strict=True):
            assert isinstance(self.basis, WalledBasis)
            index = self._domain.walls.index(wall)
            placed = self.basis.placed_on_wall(wall.axis, values).unbind(1)
            for own, value in zip(conditions, placed, strict=True):
                own[index] = own[index]._replace(value=value)
        return conditions

    def _leaves(self, s: Tensor, drive: Drive, needed: dict[Expr, tuple[int, Operator]]) -> Leaves:
        conditions = drive.conditions
        if len(s) < len(self.start):  # the first member alone, whose walls are not nudged
            triples = zip(self._domain.walls, conditions, self._conditions, strict=True)
            conditions = [now if wall.kind == "measured" else own for wall, now, own in triples]
        slopes = self.basis.slopes(s, conditions)
        leaves = {k: slopes(*field) for k, field in needed.items() if k not in drive.leaves}
        like = next(iter(leaves.values()))
        return leaves | {leaf: values.expand_as(like) for leaf, values in drive.leaves.items()}

    def rest(self, s: Tensor, drive: Drive) -> Tensor:
        leaves = self._leaves(s, drive, self._needed)
        rates = self._rates(leaves)
        if len(s) > 1:
            first = {leaf: values[0] for leaf, values in leaves.items()}
            others = {k: v for k, v in self._needed_by_members.items() if k not in first}
            if others:
                more = self._leaves(s[:1], drive, others)
                first |= {leaf: values[0] for leaf, values in more.items()}
            rates[1:].addcmul_(self._nudges, self._pushes(first))
        found = self.basis.transform(rates.movedim(-1, 2))
        if self._extra is not None:
            found.addcmul_(self._extra, s, value=-1)
        if self._domain.fixed_mean:
            self._mean_of(found).zero_()
        return found

    def sampled(self, s: Tensor, conditions: Sequence[Condition]) -> Tensor:
        """The states on the data's grid, as (members, trajectories, *grid, states)."""
        slopes = self.basis.slopes(s, conditions)
        flat = Operator((0,) * len(self._domain.axes))
        states = [self.basis.sampled(slopes(k, flat)) for k in range(len(self._system.states))]
        return torch.stack(states, -1)


def _slope_ranges(model: Model, probe: Tensor) -> list[list[list[float]]]:
    """Nearly the lowest, and nearly the highest, slope of each rate in each input."""
    with torch.inference_mode(False), torch.enable_grad():
        probe = probe.clone().requires_grad_()
        rates = (Evaluator(model, probe.device).rates(probe) + 0 * probe[:, :1]).sum(0)
        slopes = [torch.autograd.grad(rate, probe, retain_graph=True)[0] for rate in rates]
    shares = probe.new_tensor([0.01, 0.99])
    return torch.stack(slopes).nanquantile(shares, dim=1).nan_to_num(0, 0, 0).tolist()


def _parameter_slopes(model: Model, device: torch.device) -> Callable[[Leaves], Tensor]:
    """From the leaves to the rates' slopes in the free parameters, as (free, ..., states)."""
    parameters = model.parameters
    vector = parameters.vector
    evaluator = Evaluator(model, device)
    terms = [model.system.terms[k] for k in np.flatnonzero(parameters[TERMS].free)]
    values = evaluator.function([term.expr for term in terms])
    places = torch.from_numpy(np.flatnonzero(parameters.among_free(TERMS))).to(device)
    rates = torch.tensor([term.rate for term in terms], dtype=torch.long, device=device)
    steps = NUDGE * np.where(vector == 0, NUDGE, abs(vector))
    moved = {
        k: Evaluator(
            model.with_vector(vector + np.eye(len(vector))[k] * steps), device
        ).rates_from()
        for k in np.flatnonzero(~parameters.among_free(TERMS, WALLS))
    }
    usual = evaluator.rates_from()

    def slopes(leaves: Leaves) -> Tensor:
        like = next(iter(leaves.values()))
        found = like.new_zeros(len(vector), *like.shape, len(model.system.states))
        found[places, ..., rates] = values(leaves)
        base = usual(leaves) if moved else 0.0
        for place, other in moved.items():
            found[place] = (other(leaves) - base) / steps[place]
        return found

    return slopes
