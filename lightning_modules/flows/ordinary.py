"""The flow of an ODE, whose state may have hidden derivatives after the observed part."""

import torch
from torch import Tensor

from datamodules.targets import Derivative, Targets, smoothed
from datamodules.trajectories import Trajectories
from lightning_modules.fields.field import Field, angle_count
from lightning_modules.fields.rate import FieldRate
from lightning_modules.fitting.history import (
    FEWEST_TO_JUDGE,
    fit_start,
    looks_like_noise,
    nearest_observed,
)
from lightning_modules.fitting.matching import Samples, regression
from lightning_modules.flows.base import Flow
from solvers.controls import Control
from solvers.ode import rollout

# The most history that a start is fitted to.
HISTORY = 64
REGRESSION_ROWS = 2**16
# The local error of a step: a share of the model's own error, within limits. A fit's own
# roll-outs are looser, and take few steps between two samples.
SOLVER_SHARE, LOOSEST = 2e-3, 1e-4
TOLERANCE, QUICK_TOLERANCE = 1e-11, 1e-7
QUICK_PIECES = 24


class OrdinaryFlow(Flow):
    def __init__(self, field: Field, hidden: int) -> None:
        self.field, self.rate, self.hidden = field, FieldRate(field), hidden
        # A hidden state stays the derivative of the one before it, but for a control's direct push.
        # A fit would otherwise drift to coordinates that the data's derivatives no longer guess.
        states = len(field.rate_scale)
        pushes = [
            len(term) == 1
            and term[0] >= states
            and term[0] < len(field.centre) - angle_count(field.angles)
            for term in field.terms
        ]
        field.adjustable[:, : states - states // (1 + hidden)] = field.mask.new_tensor(pushes)[
            :, None
        ]

    @property
    def spread(self) -> Tensor:
        return self.field.spread[: len(self.field.rate_scale)]

    def samples(self, targets: Targets) -> Samples:
        inputs = torch.cat([targets.states, targets.controls], -1)
        return Samples(
            inputs, targets.rates, targets.trust.sqrt()[:, None].expand_as(targets.rates)
        )

    def regression(self, targets: Targets, samples: Samples) -> tuple[Tensor, int]:
        rows = len(samples.inputs)
        samples = samples.take(slice(None, None, 1 + rows // REGRESSION_ROWS))
        independent = int(rows * max(0.02, float(targets.band.max())))
        return regression(self.field, samples), min(len(samples.inputs), max(independent, 16))

    def rollout(self, y0: Tensor, times: Tensor, control: Control) -> Tensor:
        if self.strict:
            tol = min(LOOSEST, max(TOLERANCE, SOLVER_SHARE / 10 * self.error))
            return rollout(self.rate, y0, times, control, self.spread, tol=tol)
        return rollout(
            self.rate, y0, times, control, self.spread, tol=self.tolerance(), most=QUICK_PIECES
        )

    def tolerance(self) -> float:
        """For a fit's own roll-outs."""
        return min(LOOSEST, max(QUICK_TOLERANCE, SOLVER_SHARE * self.error))

    def guide(self, data: Trajectories) -> Tensor:
        """A smooth, complete estimate of the whole state at every sample, from the data alone."""
        states = smoothed(data, Derivative(hidden=self.hidden))[0]
        observed = data.states.shape[-1]
        known = states[..., :observed]
        known.copy_(torch.where(known.isfinite(), known, data.states))
        latest = torch.where(states.isfinite(), data.index[..., None], 0).cummax(1).values
        states = states.gather(1, latest)
        return torch.where(states.isfinite(), states, self.field.centre[: states.shape[-1]])

    def start(self, history: Trajectories) -> Tensor:
        lengths = history.lengths
        rows = torch.arange(len(history), device=lengths.device)
        start = self.field.centre[: len(self.spread)].repeat(len(rows), 1)
        observed = history.states.shape[-1]
        start[:, :observed] = nearest_observed(history.states.flip(1), start[:, :observed])
        incomplete = ~history.mask[rows, lengths - 1].all(-1) | bool(self.hidden)
        rows = rows[(lengths > FEWEST_TO_JUDGE) | (incomplete & (lengths > 1))]
        for reach in (HISTORY, HISTORY // 4):
            if len(rows) == 0:
                break
            recent = history.cut(rows, (lengths[rows] - reach).clamp(min=0), lengths[rows])
            paths = self._fit(recent)
            errors = (paths[..., :observed] - recent.states) / self.spread[:observed]
            taken = (incomplete[rows] | looks_like_noise(errors)) & paths[:, -1].isfinite().all(-1)
            start[rows[taken]] = paths[taken, -1]
            exact = errors.abs().nan_to_num().amax((1, 2)) < 1e-4
            rows = rows[~taken & ~exact & (lengths[rows] > HISTORY // 4)]
        return start

    def _fit(self, recent: Trajectories) -> Tensor:
        """The path through these samples that fits them best."""

        def simulate(starts: Tensor) -> Tensor:
            rows = torch.arange(len(recent)).repeat(len(starts))
            paths = self.rollout(
                starts.flatten(0, 1), recent.times[rows], recent.control.take(rows)
            )
            return paths.unflatten(0, starts.shape[:2])

        if self.hidden:
            guess = self.guide(recent)[:, 0]
        else:
            guess = nearest_observed(recent.states, self.field.centre[: len(self.spread)])
        return fit_start(simulate, guess, recent.states, self.spread, 8 if self.strict else 4)[1]
