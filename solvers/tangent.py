"""First derivatives of an ODE's solution that is already known, as a graph for autograd.

A change δf of the rates moves the solution by δx′ = J δx + δf. Radau IIA collocation on that
equation gives δx⁺ = carry δx + gain δf for every step at once, and it holds for stiff systems too.
Only the recurrence is sequential.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solvers import threads
from solvers.ode import refine

# Radau IIA of order 5. Its last node is a step's end, taken just before any jump there.
_ROOTS = np.array([0.4 - 0.06**0.5, 0.4 + 0.06**0.5, 1.0])[:, None]
_POWERS = np.arange(1, 4)
MATRIX = (_ROOTS**_POWERS / _POWERS) @ np.linalg.inv(_ROOTS ** (_POWERS - 1))
NODES = _ROOTS[:, 0].clip(max=1 - 1e-9)
# What halving all steps may still change. The halved ones are used, and are some 30 times better.
TOLERANCE = 1e-5
# Where refinement gives up: its rounds, and the entries of all the steps' matrices.
MOST_ROUNDS = 16
MOST_VALUES = 2**24
# The entries of the matrices that are worked on at once, so that they stay in the cache.
CACHED = 2**16

# From a mesh and its nodes (steps, 3), to the states, rates and Jacobians at the nodes.
Along = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def _collocated(weights: np.ndarray, jacobians: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gains and carries of steps with weights (3, 3) and Jacobians (3, states, states)."""
    steps, _, count, _ = jacobians.shape
    unit = np.eye(3 * count)
    coupling = np.multiply(
        weights.mT[:, :, None, :, None], jacobians.mT[:, :, :, None], order="C"
    ).reshape(steps, *unit.shape)
    ends = np.linalg.solve(unit - coupling, unit[:, -count:]).reshape(steps, 3, -1)
    gains = (weights.mT @ ends).reshape(steps, -1, count)
    carries = (ends[:, 0] + ends[:, 1] + ends[:, 2]).reshape(steps, count, count)
    return np.ascontiguousarray(gains.mT), np.ascontiguousarray(carries.mT)


class Steps(NamedTuple):
    """All but the first two have the axes (trajectories, steps) in front."""

    mesh: np.ndarray
    nodes: np.ndarray
    states: np.ndarray  # (3, states)
    gains: np.ndarray  # (states, 3 × states)
    carries: np.ndarray  # (states, states)
    drifts: np.ndarray  # (states, 1): the gain times the rates, which tests the quadrature

    @classmethod
    def on(cls, mesh: np.ndarray, along: Along) -> "Steps":
        lengths = np.diff(mesh)[:, None]
        nodes = np.minimum(mesh[:-1, None] + lengths * NODES, np.nextafter(mesh[1:, None], -np.inf))
        states, rates, jacobians = along(mesh, nodes)
        weights = np.tile(lengths[..., None] * MATRIX, (len(states), 1, 1))
        count = states.shape[-1]
        slopes = jacobians.reshape(-1, 3, count, count)
        size = max(1, CACHED // (3 * count) ** 2)
        blocks = [slice(k, k + size) for k in range(0, len(slopes), size)]
        parts = threads.mapped(lambda rows: _collocated(weights[rows], slopes[rows]), blocks)
        gains, carries = (
            np.concatenate(part).reshape(*states.shape[:2], count, -1)
            for part in zip(*parts, strict=True)
        )
        drifts = gains @ rates.reshape(*states.shape[:2], -1, 1)
        return cls(mesh, nodes, states, gains, carries, drifts)

    def across(self, times: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """[carry, drift] from each of these times of the mesh to the next, in units of `spread`."""
        places = np.searchsorted(self.mesh, times)
        maps = np.concatenate([self.carries * spread, self.drifts], -1) / spread[:, None]
        total = maps[:, places[:-1]]
        for step in range(1, np.diff(places).max()):
            (longer,) = np.nonzero(places[:-1] + step < places[1:])
            later = maps[:, places[longer] + step]
            total[:, longer] = later[..., :-1] @ total[:, longer]
            total[:, longer, :, -1:] += later[..., -1:]
        return total


def _cut(mesh: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    return np.unique(refine(torch.from_numpy(mesh)[None], torch.from_numpy(pieces))[0].numpy())


def converged(along: Along, times: np.ndarray, breaks: np.ndarray, spread: np.ndarray) -> Steps:
    """On a mesh through `times` and `breaks`, fine enough from each of the times to the next."""

    def errors(between: np.ndarray) -> np.ndarray:
        rough = coarse.across(between, spread)
        better = fine.across(between, spread)
        return abs(rough - better).max((2, 3)) / (1 + abs(better).max((2, 3)))

    mesh = np.union1d(times, breaks)
    for _ in range(MOST_ROUNDS):
        coarse = Steps.on(mesh, along)
        fine = Steps.on(_cut(mesh, np.full(len(mesh) - 1, 2)), along)
        if not errors(times).max() > TOLERANCE:
            return fine
        if 9 * fine.carries.size > MOST_VALUES and len(mesh) > 2 * len(times):
            break
        local = errors(mesh).max(0)
        wanted = (10 * local / min(TOLERANCE, local.max())) ** (1 / 6)
        mesh = _cut(mesh, np.ceil(wanted).clip(1, 8).astype(int))
    warnings.warn(f"the gradients may be off by {errors(times).max():.0e}", stacklevel=2)
    return fine


class Carried(torch.autograd.Function):
    """Zeros, with the derivatives of x₀ = start and xₖ₊₁ = carriesₖ xₖ + pushesₖ."""

    @staticmethod
    def forward(context: Any, start: Tensor, carries: Tensor, pushes: Tensor) -> Tensor:
        context.save_for_backward(carries)
        return start.new_zeros(len(start), pushes.shape[1] + 1, start.shape[1])

    @staticmethod
    def backward(context: Any, pulls: Tensor) -> tuple[Tensor, None, Tensor]:
        if torch.is_grad_enabled():
            raise RuntimeError("a simulation has first derivatives only")
        *earlier, last = pulls[:, :, None].unbind(1)
        adjoints = [last]
        for pull, carry in zip(
            earlier[::-1], context.saved_tensors[0].unbind(1)[::-1], strict=True
        ):
            adjoints.append(torch.baddbmm(pull, adjoints[-1], carry))
        found = torch.cat(adjoints[::-1], 1)
        return found[:, 0], None, found[:, 1:]
