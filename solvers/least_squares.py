"""Levenberg-Marquardt, for shared unknowns plus a few that are local to each group of residuals.

The local ones are the starting states of trajectories or windows. They are eliminated from the
normal equations, so their number costs nothing.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch


class Normal(NamedTuple):
    """The loss after a shared step δ, at best, is  loss + 2 gradient·δ + δ·gram·δ.

    The local step that goes with it is  −(local @ [δ, 1]).
    """

    total: np.ndarray  # the Gram matrix of the Jacobian, with the residuals as a last column
    local: np.ndarray  # (groups, locals, shared + 1)

    @property
    def loss(self) -> float:
        return float(self.total[-1, -1])

    @property
    def gram(self) -> np.ndarray:
        return self.total[:-1, :-1]

    @property
    def gradient(self) -> np.ndarray:
        return self.total[:-1, -1]

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, residuals: np.ndarray, jacobian: np.ndarray, locals_: int) -> "Normal":
        """From (groups, rows) and (groups, rows, shared + locals)."""
        count = jacobian.shape[-1] - locals_
        shared = np.concatenate([jacobian[..., :count], residuals[..., None]], -1)
        own = np.ascontiguousarray(jacobian[..., count:])
        gram = own.mT @ own
        norms = np.sqrt(gram.diagonal(0, 1, 2) + 1e-200)[..., None]
        gram = gram / norms / norms.mT + 1e-10 * np.eye(locals_)
        solved = np.linalg.inv(gram) / norms / norms.mT @ (own.mT @ shared)
        solved[~np.isfinite(solved)] = 0
        if locals_:
            shared -= own @ solved
        flat = shared.reshape(-1, count + 1)
        return cls(flat.T @ flat, solved)

    @classmethod
    def joined(cls, parts: Iterable["Normal"]) -> "Normal":
        """For all of these groups together."""
        total, local = np.zeros(()), []
        for part in parts:
            total = total + part.total
            local.append(part.local)
        return cls(total, np.concatenate(local))


class Unknowns(NamedTuple):
    """The shared ones. `precision` times the squared distance from `centre` adds to the loss.

    Those that are `alike` are damped on one scale, as suits weights that have no effect at first.
    """

    values: np.ndarray
    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    precision: np.ndarray
    alike: np.ndarray

    def penalty(self, values: np.ndarray) -> float:
        return float(self.precision @ (values - self.centre) ** 2)


class Minimum(NamedTuple):
    """`loss` is without the penalty. `normal` is the latest linearisation, if one was needed."""

    values: np.ndarray
    local: np.ndarray
    loss: float
    normal: Normal | None


def _step(gram: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The minimum of the quadratic, with entries that would leave their bounds held on them."""
    step, free = np.zeros_like(gradient), low < high
    while free.any():
        matrix = gram if free.all() else gram[np.ix_(free, free)]
        factor, failed = torch.linalg.cholesky_ex(torch.from_numpy(matrix))
        pull = torch.from_numpy((gradient + gram @ (step * ~free))[free, None])
        step[free] = math.nan if failed else -torch.cholesky_solve(pull, factor)[:, 0].numpy()
        outside = (step < low) | (step > high)
        step, free = step.clip(low, high), free & ~outside
        if not outside.any():
            break
    return step


@np.errstate(all="ignore")
def minimise(
    loss_at: Callable[[np.ndarray, np.ndarray], float],
    normal_at: Callable[[np.ndarray, np.ndarray], Normal],
    unknowns: Unknowns,
    start: Minimum,
    iterations: int,
    *,
    tolerance: float = 1e-4,
    floor: float = 0.0,
    damping: float | None = None,
) -> Minimum:
    """Stops at `floor`, or when the loss falls by less than the share `tolerance`.

    The two functions take the shared and the local unknowns.
    """
    values, local, loss, normal = start
    _, low, high, centre, precision, alike = unknowns
    damping = damping or (1e-3 if alike.any() else 1e-8)
    for _ in range(iterations):
        objective = loss + unknowns.penalty(values)
        if not floor < objective < math.inf:
            break
        normal = normal_at(values, local)
        gradient = normal.gradient + precision * (values - centre)
        scale = normal.gram.diagonal().copy()
        scale[alike] = scale[alike].sum() / max(1, alike.sum())
        scale[scale == 0] = 1
        for attempt in range(9):
            gram = normal.gram.copy()
            gram.flat[:: len(gram) + 1] += precision + damping * scale
            step, gain = _step(gram, gradient, low - values, high - values), -math.inf
            if np.isfinite(step).all():
                moved = local - normal.local @ np.append(step, 1) / (1 + damping)
                trial = loss_at(values + step, moved)
                gain = objective - trial - unknowns.penalty(values + step)
            if gain >= -0.1 * tolerance * objective:
                break
            damping = max(damping, 1e-9) * 2 ** (attempt + 2)
        if not gain >= 0:
            break
        values, local, loss = values + step, moved, trial
        damping = max(damping / (5 if attempt == 0 else 1.5), 1e-14)
        if gain <= tolerance * (objective - gain) and (attempt > 0 or damping < 1e-6):
            break
    return Minimum(values, local, loss, normal)
