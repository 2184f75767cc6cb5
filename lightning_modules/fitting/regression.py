"""What the data ask of one rate, as a linear problem in that rate's values at some points."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lightning_modules.fields import kernel
from lightning_modules.fields.expressions import Expr, nodes
from lightning_modules.fields.system import TERMS, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.matching import Samples
from lightning_modules.fitting.simulation import Simulation

# An interval is cut in up to so many pieces, in which states move by this share of their spread.
MOST_PIECES = 4
STRIDE = 0.3


class Regression(NamedTuple):
    """A rate with the values v at the points has the loss |target − effect(v)|².

    `leaves` has each variable's values there, and `effect` maps (terms, points) to (terms, rows).
    """

    leaves: dict[Expr, np.ndarray]
    effect: Callable[[np.ndarray], np.ndarray]
    target: np.ndarray

    @classmethod
    def of_matching(cls, model: Model, samples: Samples, rate: int) -> "Regression":
        """Against estimated derivatives. The samples' inputs are those of the model's system."""
        inputs, rates, weights = (part.cpu().numpy() for part in samples[:3])
        leaves = dict(zip(model.system.inputs, inputs.T.copy(), strict=False))
        weight = weights[:, rate].copy()
        return cls(leaves, lambda values: values * weight, rates[:, rate] * weight)


class Response:
    """A simulation, linearised about its path in a change δf of the rates:  δx′ = A δx + δf.

    Its regressions weigh noise as the simulation does, and need no derivative of the samples.
    """

    @np.errstate(all="ignore")
    def __init__(self, fit: Fit[Simulation]) -> None:
        self._model = model = fit.model.held(
            *set(fit.model.parameters.blocks) - {*fit.model.networks}
        )
        self._weights = np.where(fit.residual.seen, fit.residual.weights, 0)
        self._errors, self._slopes = fit.residual.linearised(model, fit.starts)
        flow = fit.residual.flow
        spread = model.system.scale[1]
        count = len(spread)
        moves = abs(np.diff(flow.solve(model, fit.starts), axis=1) / spread).max(-1)
        self._pieces = min(MOST_PIECES, max(1, math.ceil(np.quantile(moves, 0.99) / STRIDE)))
        steps = np.diff(flow.times).repeat(self._pieces, 1) / self._pieces
        middles = flow.times[:, :1] + steps.cumsum(1) - steps / 2
        fine = replace(flow, times=np.concatenate([flow.times[:, :1], middles], 1))
        parts = (fine.solve(model, fit.starts), fine.controls(), fine.times[..., None])
        inputs = np.concatenate(parts, -1)[:, 1:].reshape(steps.size, -1)
        self._leaves = dict(zip(model.system.inputs, inputs.T.copy(), strict=True))
        self._rates, slopes = kernel.jacobians(model.held(), inputs)
        # The exponential of [[A h, h], [0, 0]] holds what a piece does to δx and to a constant δf.
        block = np.zeros((steps.size, 2 * count, 2 * count))
        block[:, :count, :count] = slopes * spread / spread[:, None] * steps.reshape(-1, 1, 1)
        block[:, :count, count:] = np.eye(count)
        found = torch.linalg.matrix_exp(torch.from_numpy(np.nan_to_num(block, posinf=0, neginf=0)))
        found = found.numpy().reshape(*steps.shape, 2, count, 2, count)[:, :, 0]
        found = found * (spread[:, None] / spread)[:, None]
        self._carry = np.ascontiguousarray(found[..., 0, :])
        self._push = found[..., 1, :] * steps[..., None, None]

    @np.errstate(all="ignore")
    def regression(self, rate: int) -> Regression | None:
        """With the starts, and the parameters of the other rates, free to follow."""
        windows, points, count = self._push.shape[:3]
        free = self._slopes.shape[-1] - count
        impulses = self._impulses(rate)
        present = self._rates[:, rate].reshape(windows, points, 1)
        target = impulses @ present - self._errors[..., None]
        others = self._slopes[..., :free][..., ~self._own(rate)]
        table = np.concatenate([self._slopes[..., free:], impulses, others, target], -1)
        if not np.isfinite(table).all():
            return None
        # In a window's triangular form, the starts take up the first rows, and δf the next ones.
        table = np.asarray(np.linalg.qr(table, "r"))[:, count:, count:]
        blocks = np.ascontiguousarray(table[:, :points, :points].mT)
        width = table.shape[-1] - points
        beyond = np.linalg.qr(table[:, points:, points:].reshape(-1, width), "r")
        rest = np.concatenate([table[:, :points, points:].reshape(-1, width), beyond])
        norms = np.linalg.norm(rest[:, :-1], axis=0) + 1e-300
        basis, sizes, _ = np.linalg.svd(rest[:, :-1] / norms, full_matrices=False)
        basis = basis[:, sizes > 1e-9]

        def effect(values: np.ndarray) -> np.ndarray:
            moved = values.reshape(-1, windows, points).swapaxes(0, 1) @ blocks
            found = np.zeros((len(values), len(rest)))
            found[:, : len(rest) - len(beyond)] = moved.swapaxes(0, 1).reshape(len(values), -1)
            found -= found @ basis @ basis.T
            return found

        return Regression(self._leaves, effect, rest[:, -1] - basis @ (rest[:, -1] @ basis))

    def _impulses(self, rate: int) -> np.ndarray:
        """(windows, residuals, points): what a unit of this rate at a point does to a residual."""
        windows, points, count = self._push.shape[:3]
        found = np.zeros((*self._weights.shape, points))
        moved = np.zeros((windows, count, points))
        for point in range(points):
            moved[..., :point] = self._carry[:, point] @ moved[..., :point]
            moved[..., point] = self._push[:, point, :, rate]
            found[:, 1 + point // self._pieces] = moved[:, : found.shape[2]]
        return (found * self._weights[..., None]).reshape(windows, -1, points)

    def _own(self, rate: int) -> np.ndarray:
        """Which of the free parameters are this rate's."""
        terms = self._model.system.terms
        parameters = self._model.parameters
        inside = nodes(term.expr for term in terms if term.rate == rate)
        own = parameters.among_free(*(leaf.value[0] for leaf in inside if leaf.op == "parameter"))
        own[parameters.among_free(TERMS)] = [term.rate == rate for term in terms]
        return own
