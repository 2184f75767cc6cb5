"""The study of a system with memory, which is simulated whole, from its origin."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.expressions import ZERO, control, output, parameter, state
from lightning_modules.fields.library import Library, Scaling, centred, ordinary_terms, probe_of
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import DIRECT, ORDER, Model, System
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.forecast import origins
from lightning_modules.fitting.simulation import Simulation, anchored, fitted_starts, tuned
from lightning_modules.fitting.study import Study
from lightning_modules.flows.fractional import FractionalFlow
from lightning_modules.thresholds import USUAL_DEGREE

LOWEST_ORDER = 0.02
# The samples of each trajectory, and the trajectories, that a fit looks at.
MOST_NODES, MOST_TRAJECTORIES = 8000, 64
FractionalFit = Fit[Simulation[FractionalFlow]]


def with_orders(model: Model, alpha: Sequence[float] | np.ndarray) -> Model:
    """As plain parameters. The orders of a model need not be."""
    plain = model.where(orders=tuple(parameter(ORDER, k) for k in range(len(alpha))))
    return plain.with_block(ORDER, Block.of(alpha, low=LOWEST_ORDER, high=1.0))


def with_direct(model: Model, gains: np.ndarray | None) -> Model:
    """Each output is its state, plus these (states, controls) times the controls."""
    outputs = [*map(state, range(len(model.system.outputs)))]
    for place, (row, column) in enumerate(np.ndindex(gains.shape) if gains is not None else ()):
        outputs[row] += parameter(DIRECT, place) * control(column)
    block = None if gains is None else Block.of(gains.ravel())
    return model.where(outputs=tuple(outputs)).with_block(DIRECT, block)


def _shortened(data: Trajectories) -> Trajectories:
    """At most `MOST_NODES` samples: the first, where thinning would miss what a control does."""
    count = data.times.shape[1]
    if count <= MOST_NODES or data.names.controls:
        return data.until(data.lengths.clamp(max=MOST_NODES))
    shares = torch.linspace(0, 1, MOST_NODES, dtype=torch.float64) ** 2
    kept = ((count - 1) * shares).round().long().unique()
    return replace(data, times=data.times[:, kept], states=data.states[:, kept])


class FractionalStudy(Study):
    def make_library(self) -> Library:
        data, options = self.observed(whole=True), self.options
        filled = torch.where(data.mask, data.states, data.states.nanmean((0, 1)))
        inputs = torch.cat([filled, data.control(data.times), data.times[..., None]], -1)
        inputs, (measured, controls, _) = inputs[data.mask.any(-1)], data.names
        count = len(measured)
        centre, spread, *_ = (tuple(part.tolist()) for part in Scaling.of(inputs[:, :count]))
        # The published recipe keeps the data's own unit of time.
        unit = float(data.times[data.times > 0].median()) if options["start"] else 1.0
        parts = (measured, controls, measured, (ZERO,) * count, (*map(state, range(count)),))
        system = System(*parts, centre, spread, spread, self.structure.degree, time_unit=unit)
        blank = with_orders(Model(system), [0.99] * (count if options["order_per_state"] else 1))
        seen = [
            *map(output, range(count)),
            *system.inputs[count : None if options["time_input"] else -1],
        ]
        # Beside a network alone, a quadratic stands in while the order is sought.
        highest = {"default": USUAL_DEGREE, "linear": 1}.get(
            options["field"], 2 if len(seen) < 12 else 1
        )
        terms = ordinary_terms(centred(blank, inputs, seen), highest)
        return Library(blank, tuple(terms), tuple(seen), probe_of(inputs), np.array(spread))

    def layers(self, inputs: int) -> tuple[str, Sequence[int]]:
        width, depth = (64, 2) if self.options["field"] == "mlp" else (32, 1)
        return "tanh", [self.options["width"] or width] * (self.options["depth"] or depth)

    def make_validation(self) -> Trajectories:
        data = self.source.splits.validation
        return data.take(evenly(len(data), MOST_TRAJECTORIES // 2))

    def training(self, whole: bool) -> Trajectories:
        data = self.observed(whole or not self.options["finish"])  # there is then no refit
        return _shortened(data.take(evenly(len(data), MOST_TRAJECTORIES)))

    def simulation(self, model: Model, whole: bool = False) -> FractionalFit:
        """From the first samples."""
        data = self.training(whole)
        flow, truth = (
            FractionalFlow.of(data.times, data.control, model.system.time_unit),
            data.states.numpy(),
        )
        return Fit(Simulation(flow, truth, self.weights(model, truth)), model, origins(model, data))

    def corrected(self, fit: FractionalFit) -> FractionalFit:
        """With the mesh's error taken out, and the samples weighed by what is left.

        That error grows with the solution. Where the residuals are under a ten-thousandth of the
        solution, they are weighed against it and not against the noise.
        """
        fit, plain = tuned(fit), self.weights(fit.model, fit.residual.truth)
        residual, fit = fit.residual, replace(fit, residual=replace(fit.residual, weights=plain))
        if not np.isfinite(fit.loss):
            return fit
        noise = 1.5 * max(1e-10, float(np.median(abs(fit.errors[residual.seen]))))
        size = np.fmax.accumulate(np.nan_to_num(abs(residual.truth)), 1) * plain
        shares = 1 / np.hypot(noise, 1e-4 * size)
        weights = plain * shares / shares[residual.seen].min()
        fit = replace(fit, residual=replace(residual, weights=weights))
        return anchored(fit, np.flatnonzero(residual.flow.times[:, 0] == 0))


def settled(fit: FractionalFit) -> FractionalFit:
    """With the states at the origin fitted to the model as it is."""
    return replace(fit, starts=fitted_starts(fit.residual, fit.model, fit.starts, 3))


def solver_error(fit: FractionalFit) -> float:
    residual = fit.residual
    return float(np.linalg.norm(residual.flow.error * residual.weights * residual.seen))
