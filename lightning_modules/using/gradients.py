"""Gives a simulation that has been solved its derivatives in the start, controls and parameters.

Each function gives a tensor whose gradients are right. Its values need not be.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.autograd.functional import jacobian

from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import Expr, nodes, number
from lightning_modules.fields.system import Model
from lightning_modules.flows import caputo, driving
from lightning_modules.flows.ordinary import PATIENT, OrdinaryFlow
from lightning_modules.using.arguments import Function
from solvers.controls import Control, Pieces
from solvers.fractional.refinement import solve_to_tolerance
from solvers.tangent import Carried, Steps, converged

# Of the roll-outs along which the derivatives are taken.
ORDINARY_TOLERANCE = 1e-9
FRACTIONAL_TOLERANCE = 1e-5
# The share of the mean step by which a delay is moved, for a central difference.
LAG_NUDGE = 1e-3


def joined(values: Tensor, graph: Tensor) -> Tensor:
    """These values with those gradients."""
    return values.detach() + (graph - graph.detach())


@dataclass(frozen=True, eq=False)
class _DosedAtSamples(OrdinaryFlow):
    """Is asked for more times than the `samples`, at which alone a dose is given."""

    samples: np.ndarray

    def controls(self) -> np.ndarray:
        return super().controls() * np.isin(self.times, self.samples)[..., None]


@dataclass(frozen=True, eq=False)
class Graph:
    """`values` are all of the parameters, and `times` are shared by `count` trajectories."""

    model: Model
    values: Tensor
    control: Control
    times: Tensor
    count: int

    @property
    def evaluator(self) -> Evaluator:
        """A new one each time, since one that was first used without gradients never has any."""
        return Evaluator(self.model, values=self.values)

    def drive(self, t: Tensor) -> Tensor:
        """The inputs after the states, as (trajectories, len(t), inputs)."""
        times = t.expand(self.count, -1)
        values = driving.with_delays(self.model, self.control)(times)
        return torch.cat([values, times[..., None]], -1)

    def evaluated(self, exprs: list[Expr], states: Tensor, drive: Tensor) -> Tensor:
        evaluator = self.evaluator
        leaves = evaluator.leaves(torch.cat([states, drive], -1))
        return evaluator.function(exprs)(leaves).movedim(0, -1)

    def outputs(self, states: Tensor) -> Tensor:
        if self.model.system.measures_states:
            return states[..., : len(self.model.system.outputs)].clone()
        return self.evaluator.outputs(states, self.drive(self.times))

    def start(self, solved: Tensor, measured: Tensor) -> Tensor:
        """The first state, which is `solved` so that its outputs are what was `measured`.

        The implicit function theorem, on the least squares with the prior that gave that state.
        """
        system = self.model.system
        drive = self.drive(self.times[:1])[:, 0]
        spread = solved.new_tensor(system.spread)
        weights = measured.isfinite() / solved.new_tensor(system.output_spread)

        def origin(states: Tensor) -> Tensor:
            return self.evaluated(system.origins(), states, drive)

        def misses(states: Tensor) -> Tensor:
            return (measured.nan_to_num() - self.evaluator.outputs(origin(states), drive)) * weights

        slopes = -jacobian(lambda states: misses(states).sum(0), solved).transpose(0, 1)
        prior = solved.new_tensor(system.start_prior).view(-1, len(spread))
        matrix = torch.cat([slopes, prior.expand(self.count, -1, -1)], 1) * spread
        gains = spread[:, None] * torch.linalg.pinv(matrix)[..., : len(system.outputs)]
        return origin(joined(solved, (gains @ misses(solved)[..., None])[..., 0]))

    def states(self, solved: Tensor, start: Tensor) -> Tensor:
        """`solved`, (trajectories, times, states), with its gradients."""
        start = joined(solved[:, 0], start)
        if len(self.times) == 1:
            return start[:, None]
        graph = self._with_memory(start) if self.model.system.orders else self._ordinary(start)
        return joined(solved, graph)

    def _breaks(self) -> np.ndarray:
        """Where the controls, delayed or not, may be rough."""
        if isinstance(self.control, Function):
            knots = self.control.events(self.times)
        else:
            knots = self._pieces.knots[0]
        found = np.add.outer(np.append(0, driving.lags(self.model)), np.asarray(knots)).ravel()
        return found[(found > float(self.times[0])) & (found < float(self.times[-1]))]

    def _with_memory(self, start: Tensor) -> Tensor:
        unit = self.model.system.time_unit
        breaks = torch.from_numpy(self._breaks())
        beside = breaks.new_tensor([[-1], [1]]) * caputo.JUST * self.times.diff().min()
        jumps = breaks[self.control.jumps(breaks.expand(self.count, -1)).any(0)]
        mesh = torch.cat([self.times, breaks, (jumps + beside).flatten()]).unique() / unit
        problem = caputo.differentiable(
            self.evaluator, start, lambda t: self.drive(t * unit).transpose(0, 1)
        )
        problem.rate(mesh[:1], start[None])  # binds the parameters while gradients are on
        solution = solve_to_tolerance(problem, mesh, FRACTIONAL_TOLERANCE, 10**6)
        return solution.states[torch.searchsorted(solution.mesh, self.times / unit)].transpose(0, 1)

    @cached_property
    def _pieces(self) -> Pieces:
        return self.control.pieces(self.times.expand(self.count, -1))

    @torch.no_grad()
    def _solved(self, model: Model, start: Tensor, t: np.ndarray) -> np.ndarray:
        times = np.tile(t, (self.count, 1))
        pieces = self._pieces
        samples = self.times.numpy()
        flow = _DosedAtSamples(times, self.control, pieces, ORDINARY_TOLERANCE, PATIENT, samples)
        return flow.solve(model, start.detach().numpy())

    def _ordinary(self, start: Tensor) -> Tensor:
        model = self.model.held()
        model = model.where(starts=()) if model.system.starts else model

        @torch.no_grad()
        def along(mesh: np.ndarray, inner: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            paths = self._solved(model, start, np.column_stack([mesh[:-1], inner]).ravel())
            states = paths.reshape(self.count, len(inner), 4, -1)[:, :, 1:]
            drive = self.drive(torch.from_numpy(inner.ravel())).flatten(0, 1).numpy()
            inputs = np.concatenate([states.reshape(len(drive), -1), drive], 1)
            rates, slopes = kernel.jacobians(model, inputs)
            slopes[~np.isfinite(slopes)] = 0
            return states, rates.reshape(states.shape), slopes.reshape(*states.shape, -1)

        steps = converged(along, self.times.numpy(), self._breaks(), model.system.scale[1])
        places = np.searchsorted(steps.mesh, self.times.numpy())
        states = torch.from_numpy(steps.states).flatten(1, 2)
        rates = self.evaluator.rates(states, self.drive(torch.from_numpy(steps.nodes.ravel())))
        pushes = torch.from_numpy(steps.gains) @ rates.reshape(self.count, len(steps.nodes), -1, 1)
        carries = torch.from_numpy(steps.carries)
        if model.system.jumps:
            carries, pushes = self._jumped(steps, places[1:] - 1, pushes)
        return Carried.apply(start, carries, pushes[..., 0])[:, places]

    def _jumped(self, steps: Steps, ends: np.ndarray, pushes: Tensor) -> tuple[Tensor, Tensor]:
        """The carries and pushes, with the jumps after the steps that end on a sample."""
        drive = self.drive(self.times[1:])
        before = torch.from_numpy(steps.states[:, ends, -1])

        def after(states: Tensor) -> Tensor:
            result = states.clone()
            for place, expr in self.model.system.jumps:
                doses = [leaf.value for leaf in nodes([expr]) if leaf.op == "control"]
                size = self.evaluated([expr], states, drive)[..., 0]
                # A dose of zero has a gradient too, if the jump grows from zero with it.
                result[..., place] += size * (drive[..., doses].any(-1) | (size == 0))
            return result

        slopes = jacobian(lambda states: after(states).sum((0, 1)), before).movedim(0, -2)
        carries = torch.tensor(steps.carries)
        pushes = pushes.clone()
        carries[:, ends] = slopes @ carries[:, ends]
        pushes[:, ends] = slopes @ pushes[:, ends] + after(before)[..., None]
        return carries, pushes

    def nudged(self) -> list[tuple[Tensor, Model, Model]]:
        """For each delay that needs gradients, a weight for the difference of two models' results.

        A delay moves the times of a control's jumps, which no derivative of the rates shows.
        """
        delays = self.model.system.delays
        found = []
        move = LAG_NUDGE * float(self.times[-1] - self.times[0]) / len(self.times)
        for place, delay in enumerate(delays if self.values.requires_grad and move else ()):
            lag = self.evaluator.function([delay.lag])({})[0]
            moved = (delay._replace(lag=number(lag.item() + way * move)) for way in (1, -1))
            later, sooner = (
                self.model.where(delays=(*delays[:place], each, *delays[place + 1 :]))
                for each in moved
            )
            found.append((lag / (2 * move), later, sooner))
        return found
