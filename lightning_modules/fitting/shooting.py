"""Multiple shooting for an ODE: short roll-outs against the raw samples, from fitted starts."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules import ranks
from datamodules.trajectories import Trajectories
from lightning_modules.fields.field import Field
from lightning_modules.fields.rate import FieldRate
from lightning_modules.fields.tunables import input_jacobian
from lightning_modules.fitting.least_squares import Normal, Problem, anchor_weight, normal_equations
from solvers.ode import local_errors, march, pieces_for, refine, stage_controls

# Sensitivities that are held at once.
BLOCK = 2**22
# The most steps between two samples.
MOST_PIECES = 16
# Noise that is below this share of the residuals, in the squares, leaves them mostly misfit.
MOSTLY_MISFIT = 0.02
PINNED = 1e3
# Fewer windows than this take as long to solve as one.
FEWEST_TO_DIVIDE = 64


class Shooting(Problem):
    """`guide` is a smooth estimate of the whole state at every sample of the windows."""

    def __init__(
        self, field: Field, windows: Trajectories, guide: Tensor, weights: Tensor, tolerance: float
    ) -> None:
        super().__init__(field)
        self._rate = FieldRate(field)
        self._truth = windows.states.nan_to_num()
        self._weights = weights * windows.mask
        self._spread = field.spread[: guide.shape[-1]]
        self._guide_errors = guide[..., : windows.states.shape[-1]] - self._truth
        self.local = guide[:, 0] / self._spread
        errors = local_errors(self._rate, guide, windows.times, windows.control, self._spread)
        typical = errors.nan_to_num(posinf=0).quantile(0.9, dim=0)
        mesh, self._places = refine(windows.times, pieces_for(typical, tolerance, MOST_PIECES))
        self._steps, self._controls = mesh.diff(), stage_controls(windows.control, mesh)
        self._latest: tuple[Tensor, Tensor] | None = None

    @property
    def count(self) -> int:
        return int(self._weights.count_nonzero())

    def _paths(self) -> Tensor:
        """The states at every node, kept until a parameter changes."""
        key = torch.cat([p.detach().flatten() for p in (*self.field.parameters(), self.local)])
        if self._latest is None or not torch.equal(key, self._latest[0]):
            starts = self.local * self._spread
            paths = ranks.divided(
                lambda rows: march(
                    self._rate, starts[rows], self._steps[rows], self._controls[rows]
                ),
                ranks.blocks(len(starts), fewest=FEWEST_TO_DIVIDE),
                starts.device,
            )
            self._latest = key, torch.cat([*paths])
        return self._latest[1]

    def residuals(self) -> Tensor:
        return (
            self._paths()[:, self._places, : self._truth.shape[-1]] - self._truth
        ) * self._weights

    def drop_diverging(self) -> None:
        """Leave out the windows that the present field cannot follow at all."""
        keep = self.residuals().abs().amax((1, 2)) < 100
        if keep.any():
            for name in ("_truth", "_guide_errors", "_weights", "local", "_steps", "_controls"):
                setattr(self, name, getattr(self, name)[keep])

    def anchor(self, exact: bool) -> None:
        """Hold each start near its sample, as far as the errors are misfit and not noise."""
        noise = (
            (self._guide_errors * self._weights).square().mean() / self.residuals().square().mean()
        ).nan_to_num(1)
        self._weights = self._weights.clone()
        self._weights[:, 0] *= (
            PINNED if exact else anchor_weight(self.residuals()) if noise < MOSTLY_MISFIT else 1
        )

    def normal(self) -> Normal:
        residuals, paths = self.residuals(), self._paths()
        states = paths.shape[-1]
        size = BLOCK // (paths[0].numel() * (self.tunables.count + states))

        def block(rows: Tensor) -> tuple[Tensor, Tensor]:
            slopes = self._sensitivities(paths[rows], self._steps[rows], self._controls[rows])
            slopes = slopes[:, :, : self._truth.shape[-1]] * self._weights[rows, ..., None]
            return residuals[rows].flatten(1), slopes.flatten(1, 2)

        return normal_equations(block, len(paths), size, states, paths.device)

    def _sensitivities(self, paths: Tensor, steps: Tensor, controls: Tensor) -> Tensor:
        """∂state/∂(parameters, start) at the samples: (windows, samples, states, columns).

        Each step is linearised at its midpoint. That is of second order only, which slows the
        iteration a little and does not change the loss that it lowers.
        """
        states = paths.shape[-1]
        middle = torch.cat([(paths[:, 1:] + paths[:, :-1]) / 2, controls.mean(2)], -1)
        inputs = middle.transpose(0, 1).flatten(0, 1)
        step = steps.T.reshape(-1, 1, 1)
        identity = torch.eye(states, dtype=paths.dtype, device=paths.device)
        slope = step * input_jacobian(self.field, inputs, states)
        average = identity + slope @ (identity / 2 + slope @ (identity / 6 + slope / 24))
        carry = (identity + slope @ average).unflatten(0, steps.T.shape)
        push = ((step * average) @ self.tunables.jacobian(inputs)).unflatten(0, steps.T.shape)
        slopes = pad(push, (0, states, 0, 0, 0, 0, 1, 0))
        slopes[0, :, :, -states:] = torch.diag(self._spread)
        for index, matrix in enumerate(carry):
            slopes[index + 1].baddbmm_(matrix, slopes[index])
        return slopes[self._places].transpose(0, 1)
