"""The flow of a fractional system:  y = z + direct · u,  D^α z = field(y, u).

Time is counted in units of `time_scale`, so that the field's size hardly depends on α.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from datamodules.trajectories import Trajectories
from lightning_modules.fields.field import Field
from lightning_modules.fields.order import Order
from lightning_modules.fitting.history import fit_start, looks_like_noise, nearest_observed
from solvers import SolverError
from solvers.controls import Control, same_grid
from solvers.fractional.memory import Method
from solvers.fractional.mesh import interpolate
from solvers.fractional.problem import Problem
from solvers.fractional.rate import Rate
from solvers.fractional.refinement import solve_to_tolerance

TOLERANCE = 1e-6
QUICK_TOLERANCE = 3e-5
# The most steps for each sample, beyond a fixed allowance, before a looser tolerance has to do.
STEPS_PER_SAMPLE, SPARE_STEPS = 64, 50_000
# The pull towards a measured history, in units of the memory of one step between its samples.
PULL = 300
JUST = 1e-9  # a share of a step: where a node stands beside a jump
BATCH = 64


class FractionalFlow(nn.Module):
    time_scale: Tensor
    has_direct: Tensor
    strict = True

    def __init__(self, field: Field, orders: int, controls: int, timed: bool) -> None:
        super().__init__()
        self.field, self.order, self.timed = field, Order(orders), timed
        self.states = len(field.rate_scale)
        self.gain = nn.Parameter(torch.zeros(self.states, controls, dtype=torch.float64))
        self.register_buffer("time_scale", torch.ones((), dtype=torch.float64))
        self.register_buffer("has_direct", torch.zeros(self.states, controls, dtype=torch.bool))

    @property
    def spread(self) -> Tensor:
        return self.field.spread[: self.states]

    @property
    def direct_scale(self) -> Tensor:
        return (
            self.spread[:, None] / self.field.size[self.states : self.states + self.gain.shape[1]]
        )

    @property
    def direct(self) -> Tensor:
        """(states, controls), in the user's units."""
        return self.gain * self.has_direct * self.direct_scale

    def drive(self, control: Control, times: Tensor, count: int) -> Tensor:
        """The inputs after the states, at scaled `times`: (times, trajectories, inputs)."""
        values = control((times * self.time_scale).expand(count, -1)).transpose(0, 1)
        return (
            torch.cat([values, times[:, None, None].expand(-1, count, 1)], -1)
            if self.timed
            else values
        )

    def observe(self, z: Tensor, drive: Tensor) -> Tensor:
        return z + drive[..., : self.gain.shape[1]] @ self.direct.T if self.gain.numel() else z

    def inputs(self, z: Tensor, drive: Tensor) -> Tensor:
        return torch.cat([self.observe(z, drive), drive], -1) if drive.shape[-1] else z

    def problem(
        self, rate: Callable[[Tensor, Tensor], Tensor], z0: Tensor, method: Method = "trapezoid"
    ) -> Problem:
        alpha = self.order()
        return Problem(Rate(rate), z0, alpha[0] if len(alpha) == 1 else alpha.expand_as(z0), method)

    def rollout(
        self, z0: Tensor, times: Tensor, control: Control, pull: Callable | None = None
    ) -> Tensor:
        """y at `times`, which all trajectories share. NaN for one that cannot be solved."""
        count, scaled = len(z0), times / self.time_scale
        steps = pad(scaled.diff(), (1, 0))
        jumps = control.jumps(times.expand(count, -1)).any(0)
        nodes = [
            scaled.new_zeros(1),
            scaled,
            *((scaled + side * JUST * steps)[jumps] for side in (-1, 1)),
        ]
        mesh = torch.cat(nodes).unique()
        if len(mesh) == 1:
            return self.observe(z0[None], self.drive(control, mesh, count)).transpose(0, 1)

        def rate(t: Tensor, z: Tensor) -> Tensor:
            inputs = self.inputs(z, self.drive(control, t, count))
            return (
                self.field(inputs) + pull(t, inputs[..., : self.states])
                if pull
                else self.field(inputs)
            )

        limit = SPARE_STEPS + STEPS_PER_SAMPLE * len(times)
        for tol in (TOLERANCE, 1e-4) if self.strict else (QUICK_TOLERANCE,):
            try:
                solution = solve_to_tolerance(self.problem(rate, z0), mesh, tol, limit)
            except SolverError as error:
                failed = error.sample
                continue
            z = solution.states[torch.searchsorted(solution.mesh, scaled)]
            return self.observe(z, control(times.expand(count, -1)).transpose(0, 1)).transpose(0, 1)
        states = z0.new_full((count, len(times), self.states), math.nan)
        others = torch.nonzero(torch.arange(count) != failed)[:, 0]
        if len(others):
            rest = (lambda t, y: pull(t, y, others)) if pull else None
            states[others] = self.rollout(z0[others], times, control.take(others), rest)
        return states

    def extrapolate(self, history: Trajectories, data: Trajectories) -> Tensor:
        states = torch.full(
            data.states.shape, math.nan, dtype=torch.float64, device=data.times.device
        )
        for group in same_grid(torch.cat([data.times, history.lengths[:, None]], 1)):
            for rows in group.split(BATCH):
                length, known = int(data.lengths[rows[0]]), int(history.lengths[rows[0]])
                times, control = data.times[rows[0], :length], data.control.take(rows)
                states[rows, :length] = self._continue(history.states[rows, :known], times, control)
        return states

    def _continue(self, history: Tensor, times: Tensor, control: Control) -> Tensor:
        """Fit the state at the origin to the history, and go on from there.

        Where the model misses the history by more than noise, it is pulled along the measured
        path until that ends, so that the memory holds what really happened.
        """
        count, known, _ = history.shape
        first = control(times[:1].expand(count, -1))[:, 0]
        z0 = nearest_observed(history, self.field.centre[: self.states]) - first @ self.direct.T
        if known == 1 and times[0] == 0:
            return self.rollout(z0, times, control)

        def simulate(starts: Tensor) -> Tensor:
            copies = control.take(torch.arange(count).repeat(len(starts)))
            return self.rollout(starts.flatten(0, 1), times[:known], copies).unflatten(
                0, starts.shape[:2]
            )

        fitted, paths = fit_start(simulate, z0, history, self.spread)
        misses = history - paths
        off = ~looks_like_noise(misses / self.spread) & ((misses / self.spread).abs() > 1e-4).any(
            (1, 2)
        )
        if known < 3 or not off.any():
            return self.rollout(fitted, times, control)
        if (
            times[0] > 0
        ):  # a misfit would drag the fitted origin along, so only the first samples set it
            z0 = fit_start(
                lambda starts: simulate(starts)[:, :, :2], fitted, history[:, :2], self.spread
            )[0]
        z0 = torch.where(off[:, None], z0, fitted)
        nodes = times[:known] / self.time_scale
        target = torch.where(misses.isfinite(), history, paths).transpose(0, 1)
        stiffness = (
            PULL
            * off[:, None]
            * (pad(nodes.diff(), (1, 0), value=math.inf)[:, None, None]) ** -self.order()
        )
        # The first step holds the origin's singularity, which no line between samples follows.
        stiffness[:2] = 0

        def pull(t: Tensor, y: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
            strength = interpolate(nodes, stiffness[:, rows], t) * (t <= nodes[-1])[:, None, None]
            return strength * (interpolate(nodes, target[:, rows], t) - y)

        release = times[known - 1] + JUST * (times[known - 1] - times[known - 2])
        longer = torch.cat([times[:known], release[None], times[known:]])
        states = self.rollout(z0, longer, control, pull)
        return torch.cat([states[:, :known], states[:, known + 1 :]], 1)
