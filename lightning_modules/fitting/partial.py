"""The study of a PDE, whose rates are matched in the low modes of its snapshots."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from datamodules import ranks
from datamodules.targets import Targets, smoothed
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.expressions import Expr
from lightning_modules.fields.library import centred, partial_terms
from lightning_modules.fields.system import Domain, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.matching import Samples, by_rate, features
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.flows.partial import CACHED_BLOCK, PartialFlow, input_table
from solvers.spectral.space import Grid

# Points in the table of samples.
SAMPLES = 2**18
# A fit's own roll-outs: their grid points in all, and the samples that each is cut from.
POINTS, SPAN = 2**11, 1000


def _thinned(data: Trajectories, kept: Tensor, most: int) -> Trajectories:
    """At few of these times, so that steps can be long, unless a control jumps between them."""
    if not data.control.jumps(data.times).any():
        kept = kept[torch.linspace(0, len(kept) - 1, most).round().long().unique()]
    return replace(data, times=data.times[:, kept], states=data.states[:, kept])


class PartialStudy(OrdinaryStudy):
    @property
    def domain(self) -> Domain:
        assert self.structure.domain is not None
        return self.structure.domain

    def _low_modes(self, grid: Grid) -> Tensor:
        """Where rates are matched. High derivatives magnify the noise and the aliasing above."""
        return grid.within([max(min(k, 4), k // 2) for k in self.domain.band])

    def unweighted(self, targets: Targets) -> Samples:
        grid = Grid(targets.states.shape[1:-1], self.domain.periods, targets.states.device)
        points, low, system = math.prod(grid.shape), self._low_modes(grid), self.unscaled()
        rows = evenly(len(targets.states), max(8, SAMPLES // points))
        inputs = [
            input_table(system, self.domain, targets.states[k], targets.controls[k]).flatten(0, -2)
            for k in rows.split(max(1, 8 * CACHED_BLOCK // points))
        ]
        rates = targets.rates[rows].flatten(0, -2)
        weights = targets.trust[rows].sqrt().repeat_interleave(points)[:, None].expand_as(rates)

        def project(values: Tensor) -> Tensor:
            fields = values.reshape(-1, *grid.shape, values[0].numel()).movedim(-1, 1)
            kept = grid.transform(fields) * low.to(values.device)
            return grid.invert(kept).movedim(1, -1).reshape(values.shape)

        samples = Samples(torch.cat(inputs), rates, weights, points)
        return samples if self.options["all_inputs"] else samples._replace(project=project)

    def regression(self, terms: Sequence[Expr], whole: bool = False) -> tuple[np.ndarray, int]:
        return self.weak_form(features(self.library.blank, terms, self.source.device), whole)

    def weak_form(
        self, values: Callable[[Tensor], Tensor], whole: bool = False
    ) -> tuple[np.ndarray, int]:
        """As `regression`, for any function of the inputs."""
        targets, system, device = self.targets(whole), self.library.blank.system, self.source.device
        grid = Grid(targets.states.shape[1:-1], self.domain.periods, device)
        low = self._low_modes(grid)

        def gram(rows: Tensor) -> Tensor:
            states, rates, controls, trust = (part[rows] for part in targets[:4])
            fields = (
                values(input_table(system, self.domain, states, controls)),
                rates.movedim(-1, 0),
            )
            table = torch.cat([grid.transform(part)[..., low] for part in fields])
            table = torch.view_as_real(table * trust.sqrt()[:, None]).flatten(1)
            return table @ table.T

        points = 2 * CACHED_BLOCK if device.type == "cpu" else SAMPLES
        total = ranks.summed(gram, len(targets.states), points // math.prod(grid.shape), device)
        independent = len(targets.states) * int(low.sum()) * max(0.05, float(targets.band.max()))
        return by_rate(total, len(system.states)), max(64, int(independent))

    def candidates(self, blank: Model, inputs: Tensor) -> tuple[list[Expr], list[Expr]]:
        leaves = [leaf for leaf in blank.system.inputs if leaf.op != "time"]
        factors = dict(zip(leaves, centred(blank, inputs, leaves), strict=True))
        values, slopes = (
            [k for k in leaves if (k.op == "slope") == kind] for kind in (False, True)
        )
        first = [k for k in slopes if sum(k.value[1]) <= 1]
        terms = partial_terms(*([factors[k] for k in part] for part in (values, slopes, first)))
        return terms, [leaves[k] for k in self.structure.seen or range(len(leaves))]

    def _smoothed(self, data: Trajectories) -> tuple[Tensor, float]:
        derivative = self.derivative._replace(scheme="fourier", cutoff=None)
        states, _, _, (_, error) = smoothed(data.to(self.source.device), derivative)
        return states.cpu(), float(error.mean())

    def make_validation(self) -> Trajectories:
        """A few trajectories, smoothed if they are noisy."""
        data = self.source.splits.validation
        most = max(2, min(8, POINTS // math.prod(data.grid)))
        data = data.windows(SPAN, 1, most, (data.context - 1).clamp(min=0))
        data = replace(data, control=data.control.with_degree(self.structure.degree))
        (states, error), grid = self._smoothed(data), Grid(data.grid, data.periods)

        def in_band(fields: Tensor) -> Tensor:
            kept = grid.transform(fields.movedim(-1, 2)) * grid.within(self.domain.band)
            return grid.invert(kept).movedim(2, -1)

        # Noise shows in space as well. Roughness in time alone comes from sparse sampling.
        first = data.states[:, :1]
        if not float((first - in_band(first)).square().mean().sqrt()) > 0.2 * error > 0:
            return _thinned(data, data.index[0], 40)
        # Smoothing is poorest at a record's ends, which would make a poor start.
        data = _thinned(
            replace(data, states=states), data.index[0, int(data.lengths.min()) // 20 :], 40
        )
        return replace(data, states=in_band(data.states))

    def shooting(
        self, model: Model, length: int, samples: int, whole: bool = False
    ) -> Fit[Simulation]:
        """A few windows of the raw samples, from starts that are smoothed from both sides."""
        data = self.observed(whole)
        count = max(4, POINTS // math.prod(data.grid))
        stretches = data.windows(min(SPAN, int(data.lengths.median())), 1, count)
        rows = torch.arange(count) % len(stretches)
        lengths = stretches.lengths[rows]
        first = (lengths * torch.linspace(0.05, 0.7, count)).long()
        windows = stretches.cut(rows, first, (first + 2 + lengths // 4).minimum(lengths))
        windows, starts = (
            _thinned(windows, windows.index[0], 25),
            self._smoothed(stretches)[0][rows, first],
        )
        flow = PartialFlow(windows.times, windows.control, data.periods, self.source.device)
        truth = windows.states.double().numpy()
        residual = Simulation(flow, truth, self.weights(model, truth), starts.numpy())
        return Fit(residual, model, np.zeros((count, 0)))
