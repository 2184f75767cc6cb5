"""Fitting a fractional system by simulating it, with exact sensitivities."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.tunables import input_jacobian
from lightning_modules.fitting.history import nearest_observed
from lightning_modules.fitting.least_squares import Normal, Problem, anchor_weight, normal_equations
from lightning_modules.flows.fractional import JUST, FractionalFlow
from solvers import SolverError
from solvers.fractional.memory import Memory, Method
from solvers.fractional.mesh import graded, subdivide
from solvers.fractional.problem import Guess, Solution
from solvers.fractional.sweep import Feedback, apply, integrate

LOWEST_ORDER = 0.02
# The training mesh: how far below the first sample it starts, its growth, and its fewest steps.
DEPTH, RATIO, STEPS = 1e-4, 1.5, 100
MOST_NODES = 8000
MOST_TRAJECTORIES = 64
SENSITIVITY_EFFORT = 15
PATIENCE = 8  # calls of the field for each node
# Sensitivities that are held at once.
BLOCK = 2**22
# The solver's error grows with the solution. Where residuals are smaller than this share of it,
# they are weighed against that error and not the noise.
SOLVER_SHARE = 1e-4


def _shortened(data: Trajectories) -> Trajectories:
    """At most `MOST_NODES` samples: the first, where thinning would miss what a control does."""
    count = data.times.shape[1]
    if count <= MOST_NODES or data.names.controls:
        return data.until(data.lengths.clamp(max=MOST_NODES))
    kept = (
        ((count - 1) * torch.linspace(0, 1, MOST_NODES, dtype=torch.float64) ** 2)
        .round()
        .long()
        .unique()
    )
    return replace(data, times=data.times[:, kept], states=data.states[:, kept])


def training_mesh(data: Trajectories, scale: Tensor) -> Tensor:
    """Graded at the origin and after a control's jumps, through the samples if they are few."""
    times = pad(data.times[data.times > 0].unique() / scale, (1, 0))
    most = min(MOST_NODES, 2 * data.times.shape[1])
    if len(times) > most:
        times = torch.cat([times[:2], times[evenly(len(times), most)], times[-1:]]).unique()
    jumps = data.control.jumps(data.times)
    at, step = data.times[jumps] / scale, pad(data.times.diff(), (1, 0))[jumps] / scale
    beside = (at + step * at.new_tensor([-JUST, JUST, 1 / 64, 1 / 16, 1 / 4])[:, None]).unique()
    beside = beside[beside < times[-1]] if len(beside) <= 2 * MOST_NODES else beside[:0]
    return torch.cat([graded(times, DEPTH, RATIO, STEPS), beside]).unique()


@dataclass
class Effort:
    """Calls of the field so far. Going back to a saved state does not undo them."""

    calls: int = 0


class SimulationFit(Problem):
    """The vector is the field's tunables, then the orders, then the direct term's gains.

    The mesh is coarse and fixed. `correct` measures its error and takes that out of the residuals.
    """

    def __init__(
        self,
        flow: FractionalFlow,
        data: Trajectories,
        weigh: Callable[[Tensor], Tensor],
        method: Method = "trapezoid",
    ) -> None:
        super().__init__(flow.field)
        rows = evenly(len(data), MOST_TRAJECTORIES).to(data.times.device)
        self.flow, self.method, self._weigh = flow, method, weigh
        self.data = data = _shortened(data.take(rows))
        self.times = data.times / flow.time_scale
        self.truth = data.states.nan_to_num()
        self.weights = self._plain_weights = weigh(data.states) * data.mask
        self.sampled_drive = data.control(data.times)
        self.local = nearest_observed(data.states, flow.field.centre[: flow.states]) / flow.spread
        self.held_orders = torch.zeros_like(flow.order.whole)
        self.correction = torch.zeros_like(self.truth)
        self.solver_error = 0.0
        self.effort = Effort()
        self._calls = 0  # of the field, in a recent solve
        self._guess: Guess | None = None
        plain = pad(self.times[self.times > 0].unique(), (1, 0))
        self.use_mesh(plain if method == "pece" else training_mesh(data, flow.time_scale))

    def part(self, rows: Tensor) -> "SimulationFit":
        """The fit to these trajectories alone, from their present starts."""
        if len(rows) == len(self.data):
            return self
        part = SimulationFit(self.flow, self.data.take(rows), self._weigh, self.method)
        part.local = self.local[rows]
        return part

    def use_mesh(self, mesh: Tensor) -> None:
        self.mesh = mesh
        self.drive = self.flow.drive(self.data.control, mesh, len(self.data))
        # A trajectory that has ended stands still, lest it blow up where nothing is known of it.
        self._running = (pad(mesh[:-1], (1, 0))[:, None] < self.times[:, -1])[..., None]
        self._right = torch.searchsorted(mesh, self.times.contiguous()).clamp(1, len(mesh) - 1)
        self._share = (self.times - mesh[self._right - 1]) / mesh.diff()[self._right - 1]
        self._latest: tuple[Tensor, Solution | None] | None = None

    @property
    def count(self) -> int:
        return int(self.weights.count_nonzero())

    def owner(self) -> FractionalFlow:
        return self.flow

    def vector(self) -> Tensor:
        flow = self.flow
        return torch.cat(
            [self.tunables.vector(), flow.order(), flow.gain[flow.has_direct]]
        ).detach()

    @torch.no_grad()
    def assign(self, vector: Tensor) -> None:
        flow, first, orders = self.flow, self.tunables.count, len(self.held_orders)
        self.tunables.assign(vector[:first])
        flow.order.set(vector[first : first + orders])
        flow.gain[flow.has_direct] = vector[first + orders :]

    def bounds(self) -> tuple[Tensor, Tensor]:
        lowest, highest = super().bounds()
        orders, now = (
            slice(self.tunables.count, self.tunables.count + len(self.held_orders)),
            self.flow.order().detach(),
        )
        lowest[orders] = torch.where(self.held_orders, now, LOWEST_ORDER)
        highest[orders] = torch.where(self.held_orders, now, 1.0)
        return lowest, highest

    def at_samples(self, values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """From (nodes, trajectories, ...) to (trajectories, samples, ...)."""
        right, columns = (
            self._right[rows],
            torch.arange(values.shape[1], device=values.device)[:, None],
        )
        share = self._share[rows].view(*right.shape, *[1] * (values.ndim - 2))
        return torch.lerp(values[right - 1, columns], values[right, columns], share)

    def forget(self) -> None:
        """Drop the last solution, which is no guide to a model that has been replaced."""
        self._guess = None

    def solve(self, patient: bool = False) -> Solution | None:
        """Differentiable where gradients are on. None if the present model cannot be solved.

        A model that is no mere trial deserves a `patient` solve, from which later ones start.
        """
        flow = self.flow

        def rate(t: Tensor, z: Tensor) -> Tensor:
            node = torch.searchsorted(self.mesh, t)
            return flow.field(flow.inputs(z, self.drive[node])) * self._running[node]

        problem = flow.problem(rate, self.local * flow.spread, self.method)
        # A trial step that makes the equation far harder to solve is not worth finishing.
        problem.rate.most_calls = (
            len(self.mesh) // 3 + 100 if self._guess is None else 2 * self._calls + 30
        )
        problem.rate.most_calls += PATIENCE * len(self.mesh) * patient
        try:
            solution = problem.solve(self.mesh, self._guess)
        except SolverError:
            return None
        finally:
            self.effort.calls += problem.rate.calls
        self._calls = max(problem.rate.calls, self._calls // 2)
        self._guess = Guess.of(solution)
        return solution

    def _solution(self) -> Solution | None:
        """`solve`, kept until a parameter changes."""
        values = (*self.flow.parameters(), self.flow.order.whole, self.flow.has_direct, self.local)
        key = torch.cat([value.detach().flatten() for value in values])
        if self._latest is None or not torch.equal(key, self._latest[0]):
            with torch.no_grad():
                self._latest = key, self.solve()
        return self._latest[1]

    @torch.no_grad()
    def persevere(self) -> None:
        """Try again, patiently, if the solve has given up. That is not counted as effort."""
        if self._solution() is None:
            assert self._latest is not None
            spent = self.effort.calls
            self._latest, self.effort.calls = (self._latest[0], self.solve(patient=True)), spent

    def errors(self, solution: Solution | None) -> Tensor:
        if solution is None:
            return torch.full_like(self.truth, math.inf)
        states = self.flow.observe(self.at_samples(solution.states), self.sampled_drive)
        return (states + self.correction - self.truth) * self.weights

    def residuals(self) -> Tensor:
        return self.errors(self._solution()).detach()

    @torch.no_grad()
    def correct(self, reweigh: bool = True) -> None:
        """Take the mesh's error from two finer solves, and weigh the samples by what is left."""
        self._solution()
        mesh, calls, results, restore = self.mesh, self._calls, [], self.save()
        for pieces in (1, 2, 4):
            if pieces > 1:
                self.use_mesh(subdivide(mesh, pieces))
                self._calls = pieces * calls + 30
            if (solution := self._solution()) is not None:
                results.append(self.at_samples(solution.states))
        restore()
        if len(results) < 3:
            return
        rough, best = ((4 * fine - coarse) / 3 for coarse, fine in pairwise(results))
        self.correction = best - results[0]
        if not reweigh:
            return
        self.weights = self._plain_weights
        seen = self._plain_weights > 0
        noise = 1.5 * self.residuals()[seen].abs().median().clamp(min=1e-10)
        size = self.truth.abs().cummax(1).values * self._plain_weights
        shares = 1 / torch.hypot(noise, SOLVER_SHARE * size)
        self.weights = self._plain_weights * shares / shares[seen].min()
        self.weights[self.times[:, 0] == 0, 0] *= anchor_weight(self.residuals())
        self.solver_error = float(((best - rough) * self.weights).norm()) / 2

    def normal(self) -> Normal:
        solution, residuals = self._solution(), self.residuals()
        assert solution is not None
        self.effort.calls += SENSITIVITY_EFFORT
        by_order = integrate(solution.memory, solution.rates[..., None], derivative=True)
        width = len(self.vector()) + self.flow.states
        size = BLOCK // (len(self.mesh) * self.flow.states * width)

        def block(rows: Tensor) -> tuple[Tensor, Tensor]:
            slopes = self._sensitivities(solution, pad(by_order[:, rows], (0,) * 6 + (1, 0)), rows)
            return residuals[rows].flatten(1), (slopes * self.weights[rows, ..., None]).flatten(
                1, 2
            )

        return normal_equations(block, len(self.data), size, self.flow.states, self.mesh.device)

    def _sensitivities(self, solution: Solution, by_order: Tensor, rows: Tensor) -> Tensor:
        """∂y/∂(vector, start) at the samples, from  S = base + W (∂f/∂p + J S)."""
        flow, memory, states = self.flow, solution.memory, self.flow.states
        z, drive, running = (
            solution.states[:, rows],
            self.drive[:, rows],
            self._running[:, rows, :, None],
        )
        if memory.alpha.ndim and len(rows) < len(self.data):
            memory = Memory(self.mesh, memory.alpha[rows])
        inputs = flow.inputs(z, drive).flatten(0, 1)
        jacobian = input_jacobian(flow.field, inputs, states).unflatten(0, z.shape[:2]) * running
        identity = torch.eye(states, dtype=z.dtype, device=z.device)
        state, control = torch.nonzero(flow.has_direct).T
        units = identity[:, state] * flow.direct_scale[state, control]
        base = torch.cat(
            [
                by_order * identity if len(self.held_orders) > 1 else by_order,
                units * drive[..., None, control],
                (identity * flow.spread).expand(*z.shape, -1),
            ],
            -1,
        )
        pushes = self.tunables.jacobian(inputs).unflatten(0, z.shape[:2]) * running
        offset = torch.cat([pushes, apply(jacobian, base)], -1)
        integral = integrate(memory, offset, Feedback.of(jacobian[1:], memory, slice(None)))
        slopes = pad(integral, (0,) * 6 + (1, 0))
        slopes[..., self.tunables.count :] += base
        return self.at_samples(slopes, rows)
