"""W for collocation at Radau points: on each step the rate is one polynomial through its stages.

The stages of a step depend on each other, so W is lower triangular by blocks.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from solvers.fractional.kernel import COMPLEX_STEP
from solvers.fractional.memory import Memory
from solvers.fractional.radau import PANEL_RATIO, graded_rule, radau


class Collocation(Memory):
    """With s stages the error is of order s + α where the rate is smooth.

    The weights between nearby steps may have a relative error of `enough`.
    """

    coupled = True

    def __init__(
        self,
        mesh: Tensor,
        alpha: Tensor,
        stages: int,
        *,
        even: bool = False,
        width: int = 1,
        accuracy: float = 1e-13,
        enough: float = 0.0,
    ) -> None:
        self.stages, self.radau = stages, radau(stages, mesh.device)
        self._first_place = self.radau.first
        self.steps = steps = mesh.diff()
        shrinkage = float((steps[:-1] / steps[1:]).max()) if len(steps) > 1 else 1.0
        panels = 1 + max(0, math.ceil(math.log(shrinkage / (2 * self._first_place), PANEL_RATIO)))
        digits = round(-math.log10(max(accuracy, enough)))
        self._distances, self._quadrature = graded_rule(stages, panels, digits, mesh.device)
        self._lay_out(mesh, alpha, even, width, accuracy)

    @cached_property
    def times(self) -> Tensor:
        return torch.lerp(self.mesh[:-1, None], self.mesh[1:, None], self.radau.points).flatten()

    def _weights(
        self, nodes: Tensor, alpha: Tensor, coefficients: Tensor | None, derivative: bool
    ) -> tuple[Tensor, Tensor]:
        nodes = nodes[:, None, None] if alpha.ndim else nodes
        starts, steps = nodes[..., :-1, None], nodes.diff()[..., None]
        offsets, count = steps * self.radau.points, steps.shape[-2]
        order = alpha[..., None] if alpha.ndim else alpha
        later, earlier = torch.tril_indices(count, count, -1, device=nodes.device)
        gaps = (starts[..., later, :] - starts[..., earlier + 1, :]) + offsets[..., later, :]
        between = self._between(gaps[..., None], steps[..., earlier, :, None], order, derivative)
        own = self._own(offsets[..., None], order, derivative)
        blocks = own.movedim(-3, -1).diag_embed(dim1=-4, dim2=-3)
        blocks[..., later, earlier, :, :] = between
        local = blocks.transpose(-3, -2).reshape(*own.shape[:-3], self.chunk_rows, -1)
        if self._far is None or coefficients is None:
            return torch.zeros_like(local[..., :1]), local
        lags = (starts - nodes[..., :1, None] + offsets).flatten(-2)
        return pad(self._far.decay(lags) * coefficients, (0, 1)), local

    def _own(self, offsets: Tensor, alpha: Tensor, derivative: bool) -> Tensor:
        """Exact weights within each step, for stages at `offsets` from its start."""
        mass = offsets**alpha / (alpha + 1).lgamma().exp()
        order = alpha[..., 0] if alpha.ndim else alpha
        if not derivative:
            return mass * self.radau.means(order)
        means = self.radau.means(order + COMPLEX_STEP * 1j)
        growth = offsets.log() - (alpha + 1).digamma()
        return mass * (growth * means.real + means.imag / COMPLEX_STEP)

    def _between(self, gaps: Tensor, steps: Tensor, alpha: Tensor, derivative: bool) -> Tensor:
        """Weights of `steps` that ended `gaps` ago."""
        log_lag = torch.addcmul(gaps, steps, self._distances).log_()
        kernel = torch.addcmul(-alpha.lgamma(), log_lag, alpha - 1).exp_()
        if derivative:
            kernel *= log_lag - alpha.digamma()
        return (kernel @ self._quadrature).mul_(steps)

    def _transfer(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        if self._far is None:
            return super()._transfer(nodes)
        steps = nodes.diff()[..., None]
        within = self._quadrature.T @ self._far.decay(steps * self._distances)
        since = self._far.decay(nodes[:, -1:] - nodes[:, 1:]) * steps
        write = (within * since[..., None, :]).flatten(1, 2)
        keep = self._far.decay(nodes[:, -1] - nodes[:, 0])
        return pad(keep, (0, 1)).diag_embed(), pad(write, (0, 1)).mT
