"""Levenberg-Marquardt, for shared parameters plus a few that are local to each group of residuals.

The local ones are the starting states of trajectories or windows. They are eliminated from the
normal equations, so their number costs nothing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from datamodules import ranks
from lightning_modules.fields.field import Field
from lightning_modules.fields.tunables import Tunables

MOST_ANCHOR = 20


class Normal(NamedTuple):
    """The loss after a shared step δ, at best, is  loss + 2 gradient·δ + δ·gram·δ.

    The local step that goes with it is  −(local @ [δ, 1]).
    """

    loss: float
    gram: Tensor
    gradient: Tensor
    local: Tensor  # (groups, locals, shared + 1)


def normal_equations(
    block: Callable[[Tensor], tuple[Tensor, Tensor]],
    count: int,
    most: int,
    locals_: int,
    device: torch.device,
) -> Normal:
    """`block` maps up to `most` of the indices below `count` to residuals and their Jacobians.

    Those are (groups, rows) and (groups, rows, shared + locals). Processes divide the indices.
    """

    def share(rows: Tensor) -> tuple[Tensor, Tensor]:
        return _eliminate(map(block, rows.split(max(1, most))), locals_)

    totals, eliminated = zip(*ranks.divided(share, ranks.blocks(count), device), strict=True)
    total = sum(totals[1:], totals[0])
    return Normal(float(total[-1, -1]), total[:-1, :-1], total[:-1, -1], torch.cat(eliminated))


def _eliminate(blocks: Iterable[tuple[Tensor, Tensor]], locals_: int) -> tuple[Tensor, Tensor]:
    total, eliminated = None, []
    for residuals, jacobian in blocks:
        count = jacobian.shape[-1] - locals_
        shared = torch.cat([jacobian[..., :count], residuals[..., None]], -1)
        own = jacobian[..., count:]
        gram = own.mT @ own
        diagonal = gram.diagonal(dim1=-2, dim2=-1)
        diagonal += 1e-10 * diagonal + 1e-300
        solved = torch.linalg.solve_ex(gram, own.mT @ shared).result.nan_to_num(0, 0, 0)
        flat = (shared.baddbmm_(own, solved, alpha=-1) if locals_ else shared).flatten(0, 1)
        total = flat.T @ flat if total is None else total.addmm_(flat.T, flat)
        eliminated.append(solved)
    assert total is not None
    return total, torch.cat(eliminated)


class Problem(ABC):
    """A sum of squares in a field's tunables, followed by any extra parameters of the model."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.tunables = Tunables(field)
        self.local = field.centre.new_zeros(1, 0)

    @abstractmethod
    def residuals(self) -> Tensor:
        """(groups, samples, states), weighted, and zero where nothing was observed."""

    @abstractmethod
    def normal(self) -> Normal: ...

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of observed values."""

    def loss(self) -> float:
        loss = float(self.residuals().square().sum())
        return loss if math.isfinite(loss) else math.inf

    def vector(self) -> Tensor:
        return self.tunables.vector()

    def assign(self, vector: Tensor) -> None:
        self.tunables.assign(vector)

    def owner(self) -> nn.Module:
        """The module that holds every parameter."""
        return self.field

    def save(self) -> Callable[[], None]:
        """A function that puts the model and this problem back as they are now."""
        weights = {name: value.clone() for name, value in self.owner().state_dict().items()}
        attributes = dict(vars(self))

        def restore() -> None:
            self.owner().load_state_dict(weights)
            vars(self).update(attributes)

        return restore

    def bounds(self) -> tuple[Tensor, Tensor]:
        infinite = torch.full_like(self.vector(), math.inf)
        return -infinite, infinite

    def network_part(self) -> Tensor:
        """Which entries of the vector are the network's."""
        part = torch.zeros_like(self.vector(), dtype=torch.bool)
        part[self.tunables.coefficient_count : self.tunables.count] = True
        return part


def whiteness(residuals: Tensor) -> float:
    """About 1 for white noise along the second axis, and near 0 for a smooth misfit."""
    both = (residuals[:, 1:] != 0) & (residuals[:, :-1] != 0)
    sizes = (residuals[:, 1:].square() + residuals[:, :-1].square())[both].sum()
    return float(residuals.diff(dim=1)[both].square().sum() / sizes.clamp(min=1e-300))


def anchor_weight(residuals: Tensor) -> float:
    """How many times a trajectory's first sample should outweigh the others.

    A forecast starts from that sample. It is off by noise alone, while a smooth misfit is shared by
    many samples, and would otherwise pull the fitted start away from where forecasts begin.
    """
    return min(MOST_ANCHOR, max(1.0, 1.5 / max(whiteness(residuals), 1e-6) - 0.8))


def _step(gram: Tensor, gradient: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    """The minimum of the quadratic, with entries that would leave their bounds held on them."""
    step, free = torch.zeros_like(gradient), lowest < highest
    for _ in range(3):
        matrix = gram if bool(free.all()) else gram[free][:, free]
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            return step + math.nan
        pull = (gradient + gram @ (step * ~free))[free]
        step[free] = -torch.cholesky_solve(pull[:, None], factor)[:, 0]
        inside = (step >= lowest) & (step <= highest)
        step = step.clamp(lowest, highest)
        if inside.all():
            break
        free &= inside
    return step


@torch.no_grad()
def minimise(
    problem: Problem,
    iterations: int,
    *,
    tolerance: float = 1e-4,
    floor: float = 0.0,
    ridge: float = 0.0,
    anchor: Tensor | None = None,
    damping: float | None = None,
) -> Iterator[float]:
    """Yields the loss after each step, and stops at `floor` or when it falls by under `tolerance`.

    `ridge` adds that multiple of the squared distance of the network's weights from `anchor`.
    """
    network = problem.network_part()
    vector = problem.vector()
    anchor = torch.zeros_like(vector) if anchor is None else anchor
    penalty = ridge * network.double()
    lowest, highest = problem.bounds()

    def objective(at: Tensor) -> float:
        return problem.loss() + float((penalty * (at - anchor).square()).sum())

    loss, damping = objective(vector), damping or (1e-3 if network.any() else 1e-8)
    for _ in range(iterations):
        if not floor < loss < math.inf:
            return
        normal, local, restore = problem.normal(), problem.local, problem.save()
        gradient = normal.gradient + penalty * (vector - anchor)
        # The network's weights share one scale, since some of them have no effect at first.
        scale = normal.gram.diagonal().clone()
        scale[network] = scale[network].mean()
        scale = scale.clamp(min=1e-30 * float(scale.sum()) + 1e-300)
        for attempt in range(9):
            gram = normal.gram + torch.diag(penalty + damping * scale)
            step = _step(gram, gradient, lowest - vector, highest - vector)
            trial = math.inf
            if step.isfinite().all():
                problem.assign(vector + step)
                problem.local = local - normal.local @ torch.cat([step, step.new_ones(1)]) / (
                    1 + damping
                )
                trial = objective(vector + step)
            if trial <= loss:
                break
            if abs(trial - loss) <= 0.1 * tolerance * loss:
                break
            damping = max(damping, 1e-9) * 2 ** (attempt + 2)
        if not trial <= loss:
            restore()
            return
        vector, gain, loss = vector + step, loss - trial, trial
        damping = max(damping / (5 if attempt == 0 else 1.5), 1e-14)
        yield loss / problem.count
        if gain <= tolerance * loss and (attempt > 0 or damping < 1e-6):
            return


def run(steps: Iterable[float]) -> None:
    """Take all the steps of a fit whose progress nobody watches."""
    for _ in steps:
        pass
