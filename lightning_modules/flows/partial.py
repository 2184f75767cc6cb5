"""The flow of a PDE on a periodic grid. It has a grid of its own, so the data's may be any."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from datamodules.trajectories import evenly
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import Expr, nodes
from lightning_modules.fields.networks import Network
from lightning_modules.fields.system import Domain, Model, System, Term
from lightning_modules.flows.base import Rows
from solvers.controls import Control, NoControl, SeparableControl
from solvers.spectral.exponential import Derivatives, Integrator, Nonlinear
from solvers.spectral.space import Grid, resample

# Points that go through a network or a library at once on a CPU, where they stay in the cache.
CACHED_BLOCK = 4096
# Local error, and the steps that a roll-out may take: in all, and for each of its samples.
STRICT, QUICK = (1e-7, 4000, 8), (3e-6, 600, 2)
# A coefficient's relative change in a finite difference, far above the solver's tolerance.
NUDGE = 2e-3


def input_table(system: System, domain: Domain, states: Tensor, controls: Tensor) -> Tensor:
    """From (rows, *grid, channels) to the system's inputs, (rows, *grid, inputs)."""
    grid = Grid(states.shape[1:-1], domain.periods, states.device)
    derivatives = Derivatives(
        grid, grid.transform(states.movedim(-1, 1)) * grid.within(domain.band)
    )
    columns = [_column(leaf, derivatives, controls.movedim(-1, 1)) for leaf in system.inputs]
    return torch.stack(columns, 1).movedim(1, -1)


def _column(leaf: Expr, derivatives: Derivatives, controls: Tensor) -> Tensor:
    if leaf.op == "control":
        return controls[:, leaf.value]
    if leaf.op == "time":
        return controls.new_zeros(len(controls), *controls.shape[2:])
    state, orders, inverse = leaf.value if leaf.op == "slope" else (leaf.value, (), False)
    return derivatives(*orders, inverse=inverse, state=state)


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


@dataclass(frozen=True, eq=False)
class PartialFlow:
    """`periods` are those of these trajectories. Without `strict` it is only fit to rank models."""

    times: Tensor
    control: Control
    periods: tuple[float, ...]
    device: torch.device
    strict: bool = False
    block = 2**30

    def take(self, rows: Rows) -> Self:
        chosen = torch.from_numpy(np.arange(len(self.times))[rows])
        return replace(self, times=self.times[chosen], control=self.control.take(chosen))

    def controls(self) -> np.ndarray:
        return self.control(self.times).numpy()

    def tuned(self, model: Model, starts: np.ndarray, error: float) -> Self:
        return self

    def sensitivities(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By differences, so each free parameter costs a roll-out."""
        states, vector = self.solve(model, starts), model.parameters.vector
        slopes = [
            (self.solve(model.with_vector(vector + move), starts) - states) / move.sum()
            for move in np.diag(NUDGE * vector)
        ]
        return states, np.stack(slopes, -1)

    def _domain(self, own: Domain) -> Domain:
        """A longer domain needs more modes to hold the same wavelengths."""
        stretch = [new / old for new, old in zip(self.periods, own.periods, strict=True)]
        band, modes = (
            tuple(math.ceil(k * s - 1e-6) for k, s in zip(each, stretch, strict=True))
            for each in (own.band, own.modes)
        )
        return own._replace(periods=self.periods, band=band, modes=modes)

    @torch.no_grad()
    def solve(self, model: Model, starts: np.ndarray) -> np.ndarray:
        assert model.system.domain is not None
        domain, times = self._domain(model.system.domain), self.times.to(self.device)
        shape, y0 = starts.shape[1:-1], torch.from_numpy(starts).to(self.device).movedim(-1, 1)
        given = Grid(shape, self.periods, self.device)
        # A start with finer detail than the training data gets the modes that it needs.
        own = given.band(y0) if self.strict else domain.band
        modes = [max(m, min(k, 4 * m)) for m, k in zip(domain.modes, own, strict=True)]
        grid = Grid([8 * math.ceil(m / 3) for m in modes], self.periods, self.device)
        # Finer modes must not fold into those that are kept.
        y0 = resample(given.invert(given.transform(y0) * given.within(modes)), grid.shape)
        drive = _drive(self.control.to(self.device), grid.shape)
        probe = _probe(model.system, domain, y0, drive(times[:, evenly(times.shape[1], 5)]))
        tol, total, each = STRICT if self.strict else QUICK
        tol *= 30 if model.networks else 1  # which are less accurate, and dear to evaluate
        shortest = float((times[:, -1] - times[:, 0]).max()) / max(total, each * times.shape[1])
        integrator = Integrator(grid, modes, *_split(model, grid, probe), drive)
        fields = integrator.solve(
            y0, times, shortest or 1.0, tol, y0.new_tensor(model.system.spread)
        )
        states = y0.new_empty(*times.shape, *starts.shape[1:])
        for index, values in enumerate(fields):
            states[:, index] = resample(values, shape).movedim(1, -1)
        return states.masked_fill_(states.isinf(), math.nan).cpu().numpy()


def _drive(control: Control, shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
    if isinstance(control, SeparableControl):
        profile = resample(control.profile.movedim(-1, 1), shape).movedim(1, -1)
        control = SeparableControl(profile, control.signal)
    if isinstance(control, NoControl):
        return lambda t: t.new_zeros(*t.shape, 0, *shape)
    return lambda t: resample(control(t).movedim(-1, 2), shape)


def _probe(system: System, domain: Domain, y0: Tensor, controls: Tensor) -> Tensor:
    """A table of inputs, from a few of the starts under their controls at several times."""
    controls = controls.transpose(0, 1)[:, : max(1, CACHED_BLOCK // y0[0].numel())]
    starts = y0[: controls.shape[1]].expand(len(controls), *[-1] * y0.ndim)
    fields = (x.flatten(0, 1).movedim(1, -1) for x in (starts, controls))
    inputs = input_table(system, domain, *fields).flatten(0, -2)
    return inputs[evenly(len(inputs), 1024)].nan_to_num()


def _split(model: Model, grid: Grid, probe: Tensor) -> tuple[Tensor, Nonlinear]:
    """The rates as a linear part, which holds their stiffness, and the rest.

    For each derivative of second order or more, the linear part takes the middle of the range of
    the rate's slope in it. What is left is then weaker, and stable in explicit steps.
    """
    system, terms = model.system, model.terms
    linear = probe.new_zeros(len(system.states), *grid.modes[0].shape, dtype=torch.complex128)
    with torch.inference_mode(False), torch.enable_grad():
        probe = probe.clone().requires_grad_()
        rates = (Evaluator(model, probe.device).rates(probe) + 0 * probe[:, :1]).sum(0)
        slopes = [torch.autograd.grad(rate, probe, retain_graph=True)[0] for rate in rates]
    middles = torch.stack(slopes).quantile(probe.new_tensor([0.01, 0.99]), dim=1).mean(0).tolist()
    for place, leaf in enumerate(system.inputs):
        if leaf.op in ("state", "slope"):
            flat = (leaf.value, (0,) * len(grid.shape), False)
            state, orders, inverse = leaf.value if leaf.op == "slope" else flat
            constant, middle = terms.pop(Term(state, leaf), 0.0), middles[state][place]
            slope = middle if sum(orders) >= 2 and not math.isclose(middle, constant) else constant
            linear[state] += slope * grid.symbol(*orders, inverse=inverse)
            terms |= {Term(state, leaf): constant - slope} if slope != constant else {}
    rest = model.with_terms(terms)
    used = nodes([*system.rates, *(term.expr for term in terms)])
    needed = [leaf for leaf in used if leaf in system.inputs] or system.inputs[:1]
    evaluate = _SinglePrecision(rest, probe.device).rates_from()

    def nonlinear(derivatives: Derivatives, controls: Tensor) -> Tensor:
        return evaluate({k: _column(k, derivatives, controls) for k in needed}).movedim(-1, 1)

    return linear, nonlinear
