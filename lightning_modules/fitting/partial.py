"""The study of a PDE, whose rates are matched in the long waves of its snapshots."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from datamodules import ranks
from datamodules.targets import Targets, smoothed
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.domain import Domain
from lightning_modules.fields.expressions import ONE, Expr
from lightning_modules.fields.library import centred, partial_terms
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.matching import Samples, by_rate, features
from lightning_modules.fitting.noise import Noise
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.flows.discretised import CACHED_BLOCK
from lightning_modules.flows.partial import PartialFlow, input_table, sampling_of
from lightning_modules.thresholds import DENSE, NOISY
from solvers.spectral.space import Operator

# Points in the table of samples.
SAMPLES = 2**18
# A fit's own roll-outs: their grid points in all, and the samples that each is cut from.
POINTS = 2**11
SPAN = 1000
# From so many points on that is fewer samples, down to the fewest that tell models apart.
FINE_GRID = 2**10
SHORTEST_SPAN = 40
# The samples that are compared in a validation roll-out, and in a window of shooting.
VALIDATION_TIMES = 40
SHOOTING_TIMES = 25
# A measured wall needs a step for each sample, so a window has at most this many.
LONGEST_MEASURED = 100
# The `length` of shooting from each snapshot to the next.
ONE_STEP = 2
# Samples with less roughness than this have no more noise than rounding gives.
ROUNDED = 1e-9
# A cutoff in time below this may only mean that the snapshots are too far apart to follow.
FEWEST_WAVES = 4
# An axis between walls with fewer points than this has sensors, and no grid.
SENSORS = 12
# All errors in a window share those of its start, so it is worth about this many samples.
WINDOW_WORTH = 32


@dataclass(frozen=True, eq=False)
class FieldFit(Fit[Simulation[PartialFlow]]):
    @cached_property
    def noise(self) -> Noise:
        found = Noise.of(self.errors, self.residual.seen)
        return found._replace(count=np.minimum(found.count, WINDOW_WORTH * len(self.starts)))


def _span(data: Trajectories) -> int:
    """A finer grid needs shorter steps too."""
    share = min(1.0, FINE_GRID / math.prod(data.grid)) ** 1.5
    return max(SHORTEST_SPAN, round(SPAN * share))


def _thinned(data: Trajectories, first: int, most: int, domain: Domain) -> Trajectories:
    """At few times, so that steps can be long, unless a wall or a control moves between them."""
    kept = data.index[0, first:]
    if not (domain.measured or data.control.jumps(data.times).any()):
        kept = kept[torch.linspace(0, len(kept) - 1, most).round().long().unique()]
    return replace(data, times=data.times[:, kept], states=data.states[:, kept])


class PartialStudy(OrdinaryStudy):
    @cached_property
    def domain(self) -> Domain:
        assert self.structure.domain is not None
        data = self.source.observed()
        return self.structure.domain.on(data.grid, data.periods, data.coordinates)

    def unweighted(self, targets: Targets) -> Samples:
        space = sampling_of(self.domain, targets.states.device)
        shape = targets.states.shape[1:-1]
        points = math.prod(shape)
        system = self.unscaled()
        rows = evenly(len(targets.states), max(8, SAMPLES // points))
        inputs = [
            input_table(system, self.domain, targets.states[k], targets.controls[k]).flatten(0, -2)
            for k in rows.split(max(1, 8 * CACHED_BLOCK // points))
        ]
        rates = targets.rates[rows].flatten(0, -2)
        weights = targets.trust[rows].sqrt().repeat_interleave(points)[:, None].expand_as(rates)

        def project(values: Tensor) -> Tensor:
            fields = values.reshape(-1, *shape, values[0].numel()).movedim(-1, 1)
            return space.projected(fields).movedim(1, -1).reshape(values.shape)

        samples = Samples(torch.cat(inputs), rates, weights, points)
        return samples if self.options["all_inputs"] else samples._replace(project=project)

    def regression(self, terms: Sequence[Expr], whole: bool = False) -> tuple[np.ndarray, int]:
        return self.weak_form(features(self.library.blank, terms, self.source.device), whole)

    def weak_form(
        self, values: Callable[[Tensor], Tensor], whole: bool = False
    ) -> tuple[np.ndarray, int]:
        """As `regression`, for any function of the inputs."""
        targets = self.targets(whole)
        system = self.library.blank.system
        device = self.source.device
        space = sampling_of(self.domain, device)

        def gram(rows: Tensor) -> Tensor:
            states, rates, controls, trust = (part[rows] for part in targets[:4])
            terms = values(input_table(system, self.domain, states, controls))
            table = torch.cat([space.tested(terms), space.tested(rates.movedim(-1, 0))])
            table = (table * trust.sqrt()[:, None]).flatten(1)
            return table @ table.T

        snapshot = targets.states[0, ..., 0]
        points = 2 * CACHED_BLOCK if device.type == "cpu" else SAMPLES
        total = ranks.summed(gram, len(targets.states), points // snapshot.numel(), device)
        waves = len(space.tested(snapshot)) / 2
        independent = len(targets.states) * waves * max(0.05, float(targets.band.max()))
        return by_rate(total, len(system.states)), max(64, int(independent))

    def candidates(self, blank: Model, inputs: Tensor) -> tuple[list[Expr], list[Expr]]:
        """A control's derivatives come only as they do from a flux: linear in the states."""
        count = len(blank.system.states)
        leaves = [leaf for leaf in blank.system.inputs if leaf.op != "time"]
        factors = dict(zip(leaves, centred(blank, inputs, leaves), strict=True))
        values = [leaf for leaf in leaves if leaf.op != "slope"]
        slopes = [leaf for leaf in leaves if leaf.op == "slope" and leaf.value[0] < count]
        first = [leaf for leaf in slopes if sum(leaf.value[1]) <= 1]
        terms = partial_terms(*([factors[k] for k in part] for part in (values, slopes, first)))
        own = [*values, *slopes]
        for leaf in leaves[len(own) :]:
            gradients = [k for k in first if not k.value[2] and sum(leaf.value[1]) == 1]
            partners = itertools.chain(values[:count], gradients)
            terms += [leaf * other for other in (ONE, *map(factors.__getitem__, partners))]
        return terms, [leaves[k] for k in self.structure.seen or range(len(own))]

    def _in_time(self, data: Trajectories) -> tuple[Tensor, float]:
        """The states smoothed in time, and their roughness."""
        derivative = self.derivative._replace(scheme="fourier", cutoff=None)
        states, _, _, (_, error) = smoothed(data.to(self.source.device), derivative)
        return states.cpu(), float(error.mean())

    def _in_space(self, states: Tensor) -> Tensor:
        """(trajectories, samples, *grid, states), with only the modes in the band."""
        derivatives = sampling_of(self.domain, states.device).derivatives(states.movedim(-1, 2))
        return derivatives(Operator((0,) * self.axes)).movedim(2, -1)

    @property
    def has_sensors(self) -> bool:
        """Whether an axis has too few points to tell derivatives, or noise."""
        return any(not axis.periodic and len(axis.points) < SENSORS for axis in self.domain.grid)

    @cached_property
    def has_noise(self) -> bool:
        """Roughness is noise if the samples are dense in time, or if it shows in space too."""
        targets = self.targets_of_samples
        if self.without_midpoints.roughness <= ROUNDED:
            return False
        dense = float(targets.band.max()) < DENSE
        if self.has_sensors or (dense and targets.cutoff >= FEWEST_WAVES):
            return dense
        data = self.source.observed()
        first = data.states[evenly(len(data), 8), :1].double()
        lost = float((first - self._in_space(first)).square().mean().sqrt())
        return lost > 0.2 * float(targets.error.mean())

    @property
    def far_apart(self) -> bool:
        """Whether the snapshots are too few for time derivatives."""
        quick = float(self.targets_of_samples.band.max()) > DENSE
        return self.without_midpoints.roughness > NOISY and (quick or not self.has_noise)

    @property
    def without_midpoints(self) -> Self:
        return replace(self, fill=None, doublings=0)

    @property
    def targets_of_samples(self) -> Targets:
        return self.without_midpoints.targets()

    def make_validation(self) -> Trajectories:
        return self.runs_of(self.source.splits.validation)

    def runs_of(self, data: Trajectories) -> Trajectories:
        """A few of the trajectories, smoothed if they are noisy."""
        most = max(2, min(8, POINTS // math.prod(data.grid)))
        data = data.windows(_span(data), 1, most, (data.context - 1).clamp(min=0))
        data = replace(data, control=data.control.with_degree(self.structure.degree))
        if not self.has_noise:
            return _thinned(data, 0, VALIDATION_TIMES, self.domain)
        # Smoothing is poorest at a record's ends, which would make a poor start.
        data = replace(data, states=self._in_time(data)[0])
        data = _thinned(data, int(data.lengths.min()) // 20, VALIDATION_TIMES, self.domain)
        return replace(data, states=self._in_space(data.states))

    def shooting(self, model: Model, length: int, samples: int, whole: bool = False) -> FieldFit:
        """A few windows of the raw samples. In noise, their starts are smoothed from both sides.

        A window is `ONE_STEP`, or else a quarter of a record. Between sensors a start is a guess,
        so there it is all of one.
        """
        data = self.observed(whole)
        domain = model.system.domain
        assert domain is not None
        typical = min(_span(data), int(data.lengths.median()))
        longest = typical if self.has_sensors else ONE_STEP + typical // 4
        span = ONE_STEP if length <= ONE_STEP else max(ONE_STEP, longest)
        span = min(span, LONGEST_MEASURED) if domain.measured else span
        count = max(4, POINTS // math.prod(data.grid))
        count = min(count, -(-int((data.lengths - 1).sum()) // (span - 1)))
        stretches = data.windows(typical, 1, count)
        rows = torch.arange(count) % len(stretches)
        lengths = stretches.lengths[rows]
        # A first snapshot need not obey the walls, and is the hardest to smooth.
        earliest = (lengths // 20).clamp(min=int(bool(domain.walls))).minimum(lengths - 2)
        first = earliest + ((lengths - span - earliest).clamp(min=0) * torch.linspace(0, 1, count))
        first = first.round().long()
        windows = stretches.cut(rows, first, (first + span).minimum(lengths))
        windows = _thinned(windows, 0, SHOOTING_TIMES, domain)
        source = self._in_time(stretches)[0] if self.has_noise else stretches.states
        flow = PartialFlow(windows.times, windows.control, stretches, rows, self.source.device)
        if self.has_noise or self.has_sensors:
            flow = replace(flow, noise=math.sqrt(self.without_midpoints.roughness))
        truth = np.where(domain.inside(data.states.shape[2:]), windows.states.double(), math.nan)
        truth[:, 0] = math.nan
        starts = source[rows, first].double().numpy()
        residual = Simulation(flow, truth, self.weights(model, truth), starts)
        return FieldFit(residual, model, np.zeros((count, 0)))
