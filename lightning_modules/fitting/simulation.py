"""The residual of any flow's simulation against the raw samples, and the estimate of starts."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

import numpy as np
import torch

from datamodules import ranks
from datamodules.trajectories import Trajectories
from lightning_modules.fields import kernel
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import Expr, nodes
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit, start_errors
from lightning_modules.fitting.noise import Noise
from lightning_modules.flows import driving
from lightning_modules.flows.base import Flow, Rows
from lightning_modules.thresholds import FEWEST_TO_JUDGE, NOISY_HISTORY
from solvers import threads
from solvers.least_squares import Normal

# The fewest values that are worth another process.
WORTH_DIVIDING = 2**11
# The share of the samples' step by which a delay is moved, for its sensitivity.
LAG_NUDGE = 0.01
F = TypeVar("F", bound=Flow)


def observed(model: Model, flow: Flow, states: np.ndarray) -> np.ndarray:
    """The outputs that go with these states."""
    if model.system.measures_states:
        return states[..., : len(model.system.outputs)]
    inputs = map(torch.from_numpy, (states, driving.drive(model, flow)))
    return Evaluator(model).outputs(*inputs).numpy()


@dataclass(frozen=True, eq=False)
class Simulation(Generic[F]):
    """`truth` is NaN where nothing was observed. `given` are the starts, if they are not fitted."""

    flow: F
    truth: np.ndarray
    weights: np.ndarray
    given: np.ndarray | None = None

    @cached_property
    def seen(self) -> np.ndarray:
        return np.isfinite(self.truth)

    def take(self, rows: Rows) -> Self:
        given = None if self.given is None else self.given[rows]
        return type(self)(self.flow.take(rows), self.truth[rows], self.weights[rows], given)

    @np.errstate(all="ignore")
    def weighed(self, outputs: np.ndarray) -> np.ndarray:
        return np.where(self.seen, (outputs - self.truth) * self.weights, 0)

    def own_errors(self, model: Model, starts: np.ndarray) -> np.ndarray:
        """As `errors`, in this process alone."""
        states = self.flow.solve(model, starts if self.given is None else self.given)
        return self.weighed(observed(model, self.flow, states))

    @np.errstate(all="ignore")
    def linearised(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The errors as (trajectories, rows), and their Jacobian. The starts' prior adds rows."""
        given = starts if self.given is None else self.given
        states, slopes = self.flow.sensitivities(model, given)
        count = len(model.system.outputs)
        if model.system.measures_states:
            outputs, slopes = states[..., :count], slopes[..., :count, :]
        else:
            inputs = np.concatenate([states, driving.drive(model, self.flow)], -1)
            outputs, own = kernel.jacobians(model, inputs.reshape(-1, inputs.shape[-1]), "outputs")
            slopes = driving.through(own.reshape(*self.truth.shape, -1), slopes)
        slopes = np.ascontiguousarray(slopes)
        slopes *= np.where(self.seen, self.weights, 0)[..., None]
        for place in driving.lagging(model) if model.system.delays else ():
            slopes[..., place] = self._by_difference(model, starts, place)
        errors = self.weighed(outputs.reshape(self.truth.shape)).reshape(len(starts), -1)
        slopes = slopes.reshape(*errors.shape, -1)
        if not (model.system.start_prior and starts.size):
            return errors, slopes
        misses, matrix = start_errors(model, starts)
        rows = np.zeros((*misses.shape, slopes.shape[-1]))
        rows[..., -starts.shape[1] :] = matrix
        return np.concatenate([errors, misses], 1), np.concatenate([slopes, rows], 1)

    def _by_difference(self, model: Model, starts: np.ndarray, place: int) -> np.ndarray:
        """In a delay's parameter, which moves the times at which the solver's steps end."""
        times, vector = np.asarray(self.flow.times), model.parameters.vector
        step = np.ptp(times, axis=1).max() / times.shape[1]
        reach = abs(kernel.jacobians(model, np.zeros((1, 0)), "lags")[1][0, :, place]).max()
        move = np.zeros_like(vector)
        move[place] = LAG_NUDGE * step / reach if step * reach > 0 else 1e-8
        after, before = (
            self.own_errors(model.with_vector(vector + way * move), starts) for way in (1, -1)
        )
        return (after - before) / (2 * move[place])

    def _shares(self) -> list[slice]:
        fewest = -(-WORTH_DIVIDING // self.truth[0].size)
        return [
            slice(int(k[0]), int(k[-1]) + 1) for k in ranks.blocks(len(self.truth), None, fewest)
        ]

    def errors(self, model: Model, starts: np.ndarray) -> np.ndarray:
        if len(shares := self._shares()) == 1:
            return self.own_errors(model, starts)
        parts = ranks.divided(lambda rows: self.take(rows).own_errors(model, starts[rows]), shares)
        return np.concatenate([*parts])

    def normal(self, model: Model, starts: np.ndarray) -> Normal:
        count, states = starts.shape[1], len(model.system.states)
        size = self.truth[0, ..., 0].size * states * (len(model.parameters.vector) + states)
        most, mapped = (
            max(1, self.flow.block // size),
            threads.mapped if kernel.compiles(model) else map,
        )

        def block(rows: slice) -> Normal:
            return Normal.of(*self.take(rows).linearised(model, starts[rows]), count)

        def share(rows: slice) -> Normal:
            blocks = [
                slice(k, min(k + most, rows.stop)) for k in range(rows.start, rows.stop, most)
            ]
            return Normal.joined(mapped(block, blocks))

        return Normal.joined(ranks.divided(share, self._shares()))


def residual_of(model: Model, flow: Flow, data: Trajectories) -> Simulation:
    truth = data.states.double().numpy()
    return Simulation(
        flow, truth, np.broadcast_to(1 / np.array(model.system.output_spread), truth.shape)
    )


def looks_like_noise(errors: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For each trajectory. A fit averages noise out, but the samples know better than a misfit."""
    enough = seen.any(-1).sum(1) > FEWEST_TO_JUDGE
    return enough & (Noise.of(errors, seen, keep=0).whiteness >= NOISY_HISTORY)


def tuned(fit: Fit[Simulation[F]]) -> Fit[Simulation[F]]:
    """With a flow that is accurate enough for it."""
    flow = fit.residual.flow.tuned(fit.model, fit.starts, math.sqrt(fit.mean))
    return (
        fit
        if flow is fit.residual.flow
        else replace(fit, residual=replace(fit.residual, flow=flow))
    )


def anchored(fit: Fit[Simulation[F]], most: float, rows: Rows = slice(None)) -> Fit[Simulation[F]]:
    """With the first samples weighed up, at `most` so many times, as far as errors are misfit.

    A forecast starts from that sample. It is off by noise alone, while a misfit is shared by many
    samples, and would otherwise pull the fitted start away from where forecasts begin.
    """
    weights = fit.residual.weights.copy()
    own = Noise.of(fit.errors, fit.residual.seen, keep=-1).nugget
    # A noisy state's start would take up the others' misfit, so it is held as the whole is.
    weights[rows, 0] /= np.minimum(own, fit.noise.nugget).clip(min=1 / most)
    return replace(fit, residual=replace(fit.residual, weights=weights))


def _shows(output: Expr, leaf: Expr) -> bool:
    """Whether it is the leaf, but for an offset or a sensor's limits."""
    passes = output.op in ("add", "min", "max")
    return output == leaf or (passes and any(_shows(arg, leaf) for arg in output.args))


def first_guess(model: Model, truth: np.ndarray) -> np.ndarray:
    """Each measured state's first value, and the centre of training for all else."""
    first = np.take_along_axis(truth, np.isfinite(truth).argmax(1)[:, None], 1)[:, 0]
    starts = np.tile(model.system.centre, (len(truth), 1))
    for column, expr in zip(first.T, model.system.outputs, strict=True):
        shown = [leaf for leaf in nodes([expr]) if leaf.op == "state"]
        if len(shown) == 1 and _shows(expr, shown[0]):
            np.copyto(starts[:, shown[0].value], column, where=np.isfinite(column))
    return starts


@np.errstate(all="ignore")
def fitted_starts(
    residual: Simulation, model: Model, starts: np.ndarray, iterations: int = 8
) -> np.ndarray:
    """Gauss-Newton on each trajectory's start, with the model as it is."""
    model, spread, starts = model.held(), model.system.scale[1], starts.copy()
    rows, best, step = np.arange(len(starts)), np.full(len(starts), math.inf), np.zeros_like(starts)
    for _ in range(iterations):
        trial = starts[rows] + step[rows] * spread
        errors, slopes = residual.take(rows).linearised(model, trial)
        loss, slopes = np.square(errors).sum(1), np.nan_to_num(slopes * spread, posinf=0, neginf=0)
        gram, pull = slopes.mT @ slopes, slopes.mT @ np.nan_to_num(errors)[..., None]
        newton = np.linalg.solve(gram + np.eye(len(spread)) * (1e-9 + 1e-12 * gram), -pull)
        better, gain = loss < best[rows], -(newton * pull).sum((1, 2))
        starts[rows[better]], best[rows[better]] = trial[better], loss[better]
        newton = np.nan_to_num(newton[..., 0], posinf=0, neginf=0).clip(-2, 2)
        step[rows] = np.where(better[:, None], newton, step[rows] / 4)
        settled = (better & (gain < 1e-4 * loss)) | (abs(step[rows]).max(1) < 1e-9)
        if len(rows := rows[~settled]) == 0:
            break
    return starts
