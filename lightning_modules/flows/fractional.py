"""The flow of a Caputo equation, on a coarse mesh whose error is measured and taken out.

An order above 1 starts its state at rest. A starting slope is a term s t in the output.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.trajectories import evenly
from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import parameter
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.flows import caputo, driving
from lightning_modules.flows.base import Rows
from solvers import SolverError
from solvers.controls import Control
from solvers.fractional.mesh import graded, subdivide

# The places of further nodes after a control's jump, as shares of the step before it.
BESIDE = (0, 1 / 64, 1 / 16, 1 / 4)
# More of those than this, and than two for each sample, cost more than they gain.
MOST_BESIDE = 16_000


def training_mesh(times: Tensor, control: Control, unit: float, rough: bool = False) -> Tensor:
    """Graded at the origin and after a control's jumps, and through the samples if they are few."""
    nodes = pad(times[times > 0].unique() / unit, (1, 0))
    most = 2 * times.shape[1]
    if len(nodes) > most:
        nodes = torch.cat([nodes[:2], nodes[evenly(len(nodes), most)], nodes[-1:]]).unique()
    jumps = control.jumps(times)
    steps = pad(times.diff(), (1, 0))[jumps] / unit
    at = times[jumps] / unit
    beside = at * (1 + caputo.JUST) + steps * steps.new_tensor(BESIDE)[:, None]
    if len(beside.unique()) > max(MOST_BESIDE, most):
        beside = beside[:1]  # which still keeps the jump from being taken for a ramp
    mesh = graded(nodes, 1e-2, 2.0, steps=32) if rough else graded(nodes, 1e-4, 1.5, steps=100)
    return torch.cat([mesh, at, beside[beside < nodes[-1]]]).unique()


def _shared(make: Callable[[Any], Any]) -> Any:
    """As `cached_property`, but kept in `known`."""

    def get(flow: "FractionalFlow") -> Any:
        if make.__name__ not in flow.known:
            flow.known[make.__name__] = make(flow)
        return flow.known[make.__name__]

    return property(get, doc=make.__doc__)


@dataclass(frozen=True, eq=False)
class FractionalFlow:
    """`mesh` is in the system's `unit` of time.

    Attributes:
        correction: What finer meshes add to the states at the samples.
        error: About what is left in the outputs after that.
        known: What follows from the times, the control and the mesh, whatever the correction.
    """

    times: Tensor
    control: Control
    unit: float
    mesh: Tensor
    correction: np.ndarray = field(default_factory=lambda: np.zeros(()))
    error: np.ndarray = field(default_factory=lambda: np.zeros(()))
    known: dict[str, Any] = field(default_factory=dict, repr=False)
    block = 2**22

    @classmethod
    def of(cls, times: Tensor, control: Control, unit: float) -> Self:
        return cls(times, control, unit, training_mesh(times, control, unit))

    def take(self, rows: Rows) -> Self:
        chosen = torch.from_numpy(np.arange(len(self.times))[rows])
        if len(chosen) == len(self.times):
            return self
        correction, error = (x[rows] if x.ndim else x for x in (self.correction, self.error))
        part = replace(self, times=self.times[chosen], control=self.control.take(chosen), known={})
        return replace(part, correction=correction, error=error)

    def on(self, mesh: Tensor) -> Self:
        """With another mesh, and on its device."""
        times = self.times.to(mesh.device)
        control = self.control.to(mesh.device)
        return replace(self.uncorrected(), times=times, control=control, mesh=mesh, known={})

    def uncorrected(self) -> Self:
        """For a model that is unlike the one that it was tuned to."""
        plain = replace(self, correction=np.zeros(()), error=np.zeros(()))
        return plain if self.correction.ndim else self

    def controls(self) -> np.ndarray:
        return self._controls

    @_shared
    def _controls(self) -> np.ndarray:
        return self.control(self.times).numpy()

    @_shared
    def on_mesh(self) -> Tensor:
        """The controls and the time, as (nodes, trajectories, inputs)."""
        return caputo.drive_of(self.control, len(self.times), self.unit)(self.mesh).contiguous()

    def inputs(self, model: Model) -> Tensor:
        """As `on_mesh`, with the model's delayed controls too."""
        if not model.system.delays:
            return self.on_mesh
        control = driving.with_delays(model, self.control)
        return caputo.drive_of(control, len(self.times), self.unit)(self.mesh)

    def drive(self, model: Model) -> caputo.Drive:
        inputs = self.inputs(model)
        return lambda t: inputs[torch.searchsorted(self.mesh, t)]

    def running(self, t: Tensor) -> Tensor:
        """A trajectory that has ended stands still, lest it blow up where nothing is known."""
        before = self.mesh[(torch.searchsorted(self.mesh, t) - 1).clamp(min=0)]
        return before[:, None] < self.times[:, -1] / self.unit

    @_shared
    def _places(self) -> tuple[Tensor, Tensor]:
        times = (self.times / self.unit).contiguous()
        right = torch.searchsorted(self.mesh, times).clamp(1, len(self.mesh) - 1)
        return right, (times - self.mesh[right - 1]) / self.mesh.diff()[right - 1]

    def at_samples(self, values: Tensor) -> Tensor:
        """From (nodes, trajectories, ...) to (trajectories, samples, ...)."""
        right, share = self._places
        rows = torch.arange(values.shape[1], device=values.device)[:, None]
        share = share.view(*right.shape, *[1] * (values.ndim - 2))
        return torch.lerp(values[right - 1, rows], values[right, rows], share)

    def sampled(self, values: np.ndarray) -> np.ndarray:
        return self.at_samples(torch.from_numpy(values)).numpy()

    def response(self, drives: np.ndarray, alpha: float, decay: float = 0.0) -> np.ndarray:
        """z with  D^α z = drive − decay z  from rest, each as (nodes, trajectories, drives)."""
        from solvers.compiled.caputo import Rule, integrate

        rule = Rule.of(self.mesh.numpy(), np.array([alpha]))
        jacobian = np.full((*drives.shape[:2], 1, 1), -decay) if decay else None
        return integrate(rule, drives[:, :, None].copy(), None, jacobian)[:, :, 0]

    @torch.no_grad()
    def solution(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states and rates at the nodes. The states are NaN where the solver has failed."""
        if model.system.starts:
            starts = driving.at_origin(model, self.control, starts)[0]
        if kernel.compiles(model):
            ends = self.times[:, -1].numpy() / self.unit
            return caputo.marched(model, starts, self.mesh, self.inputs(model), ends)
        parts = (torch.from_numpy(starts), self.drive(model), self.running)
        problem = caputo.differentiable(Evaluator(model), *parts)
        problem.rate.most_calls = 8 * len(self.mesh) + 100
        try:
            solution = problem.solve(self.mesh)
        except SolverError:
            unknown = np.full((len(self.mesh), *starts.shape), math.nan)
            return unknown, unknown
        return solution.states.numpy(), solution.rates.numpy()

    def _corrected(self, states: np.ndarray) -> np.ndarray:
        return self.sampled(states) + self.correction

    def solve(self, model: Model, starts: np.ndarray) -> np.ndarray:
        return self._corrected(self.solution(model, starts)[0])

    @_shared
    def finer(self) -> list[Self]:
        return [self.on(subdivide(self.mesh, pieces)) for pieces in (2, 4)]

    @np.errstate(all="ignore")
    def tuned(self, model: Model, starts: np.ndarray, error: float) -> Self:
        """By Richardson's extrapolation from two finer meshes."""
        results = [flow.solve(model, starts) for flow in (self.uncorrected(), *self.finer)]
        rough, best = ((4 * fine - coarse) / 3 for coarse, fine in pairwise(results))
        if not np.isfinite(best - rough).all():
            return self
        drive = torch.from_numpy(driving.drive(model, self))
        closer, further = (Evaluator(model).outputs(torch.tensor(x), drive) for x in (best, rough))
        return replace(self, correction=best - results[0], error=(closer - further).numpy() / 2)

    @np.errstate(all="ignore")
    def sensitivities(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From  S = base + I^α (∂f/∂p + J S),  where the base holds the start's and the order's."""
        from solvers.compiled.caputo import Rule, integrate

        count = starts.shape[-1]
        free = len(model.parameters.vector)
        mesh = self.mesh.numpy()
        orders = caputo.orders_of(model)
        states, rates = self.solution(model, starts)
        inputs = np.concatenate([states, self.inputs(model).numpy()], -1)
        pushes = kernel.jacobians(model, inputs.reshape(-1, inputs.shape[-1]))[1]
        pushes = pushes.reshape(*states.shape, -1)
        pushes[~self.running(self.mesh).numpy()] = 0
        jacobian = pushes[..., free:].copy()
        pushes[..., free:] = 0
        base = np.zeros_like(pushes)
        if model.system.starts:
            base[:] = driving.at_origin(model, self.control, starts)[1]
        else:
            base[..., free:] = np.eye(count)
        if places := _free_orders(model):
            by_order = integrate(Rule.of(mesh, orders, derivative=True), rates[..., None])
            for state, place in places.items():
                base[:, :, state, place] += by_order[:, :, state, 0]
        slopes = integrate(Rule.of(mesh, orders), pushes, base, jacobian)
        return self._corrected(states), self.sampled(slopes)


def _free_orders(model: Model) -> dict[int, int]:
    """For each state whose order is free, the place of that among the free parameters."""
    orders = model.system.orders
    orders *= len(model.system.states) if len(orders) == 1 else 1
    leaves = (parameter(ORDER, k) for k in np.flatnonzero(model.parameters[ORDER].free).tolist())
    places = dict(
        zip(leaves, np.flatnonzero(model.parameters.among_free(ORDER)).tolist(), strict=True)
    )
    return {state: places[order] for state, order in enumerate(orders) if order in places}
