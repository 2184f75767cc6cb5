"""Shooting for a PDE's few coefficients: roll-outs from smoothed starts against the raw samples."""

from copy import copy

import torch
from torch import Tensor

from datamodules import ranks
from datamodules.trajectories import Trajectories
from lightning_modules.fitting.least_squares import Normal, Problem, normal_equations
from lightning_modules.flows.base import Flow

# A coefficient's relative change in a finite difference, far above the solver's tolerance.
NUDGE = 2e-3


class FieldShooting(Problem):
    def __init__(self, flow: Flow, windows: Trajectories, starts: Tensor, weights: Tensor) -> None:
        super().__init__(flow.field)
        self._flow, self._windows, self._starts, self._weights = (
            copy(flow),
            windows,
            starts,
            weights,
        )
        self._flow.strict = False
        self._latest: tuple[Tensor, Tensor] | None = None

    @property
    def count(self) -> int:
        return int(self._windows.mask.count_nonzero())

    def _errors(self, rows: Tensor) -> Tensor:
        windows = self._windows.take(rows)
        paths = self._flow.rollout(self._starts[rows], windows.times, windows.control)
        return ((paths - windows.states) * self._weights[rows]).where(windows.mask, 0).flatten(2)

    def residuals(self) -> Tensor:
        if self._latest is None or not torch.equal(self.vector(), self._latest[0]):
            parts = ranks.divided(self._errors, ranks.blocks(len(self._starts)), self.local.device)
            self._latest = self.vector(), torch.cat([*parts])
        return self._latest[1]

    def normal(self) -> Normal:
        vector, residuals = self.vector(), self.residuals()

        def block(rows: Tensor) -> tuple[Tensor, Tensor]:
            slopes = []
            for move in torch.diag(NUDGE * vector):
                self.assign(vector + move)
                slopes.append((self._errors(rows) - residuals[rows]).flatten() / move.sum())
            self.assign(vector)
            return residuals[rows].reshape(1, -1), torch.stack(slopes, -1)[None]

        count = len(residuals)
        normal = normal_equations(block, count, count, 0, vector.device)
        return normal._replace(local=normal.local[:1])
