"""The flow of a PDE. It has a grid of its own, so the data's may be any."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.domain import WALLS, Domain, Wall
from lightning_modules.fields.expressions import TIME
from lightning_modules.fields.system import Model, System
from lightning_modules.flows.base import Rows
from lightning_modules.flows.discretised import CACHED_BLOCK, Discretised, field_of
from solvers.controls import Control, SampledControl
from solvers.spectral.axis import resolution
from solvers.spectral.exponential import Integrator
from solvers.spectral.sampling import PeriodicSampling, Sampling, WalledSampling
from solvers.spectral.seam import lines_of

# Local error, and the steps that a roll-out may take: in all, and for each of its samples.
STRICT = (1e-7, 4000, 8)
QUICK = (3e-6, 600, 2)
# A network is so many times less accurate than that, and dear to evaluate.
NETWORK_TOLERANCE = 30
# The local error that noise hides, as a share of it.
BELOW_NOISE = 2e-3
# A start with finer detail than the training data gets up to so many times their modes, and a
# quick flow so many times the steps.
MOST_REFINED = 4


def sampling_of(domain: Domain, device: torch.device, share: float = 0.5) -> Sampling:
    """By default half of the band is tested: derivatives magnify the noise and aliasing above."""
    if domain.walls:
        return WalledSampling(domain.grid, domain.band, device, share)
    return PeriodicSampling(domain.grid, domain.band, device, share, not domain.fixed_mean)


def resolved(domain: Domain, snapshots: Tensor) -> Domain:
    """With the band and the modes that (snapshots, *grid, states) on its points need."""
    axes = domain.grid
    if domain.walls:
        values = snapshots.nan_to_num().cpu().numpy()
        found = [resolution(axis, lines_of(values, k)) for k, axis in enumerate(axes)]
        band, modes = zip(*found, strict=True)
        return domain._replace(band=band, modes=modes)
    given = PeriodicSampling(axes, [1] * len(axes), snapshots.device)
    band = tuple(given.grid.band(given.cropped(snapshots.movedim(-1, 1))))
    # Products of excited modes excite further ones, which matter even if the grid hides them.
    modes = tuple(min(2 * k, 3 * n // 4) for k, n in zip(band, given.grid.shape, strict=True))
    return domain._replace(band=band, modes=modes)


def input_table(system: System, domain: Domain, states: Tensor, controls: Tensor) -> Tensor:
    """From (rows, *grid, channels) on the domain's points to the inputs, (rows, *grid, inputs)."""
    count = states.shape[-1]
    of_states = sampling_of(domain, states.device).derivatives
    of_controls = sampling_of(domain._replace(band=states.shape[1:-1]), states.device).derivatives
    derivatives = {k: of_states(states[..., k]) for k in range(count)}
    derivatives |= {count + k: of_controls(controls[..., k]) for k in domain.varying}
    columns = []
    for leaf in system.inputs:
        if leaf == TIME:
            columns.append(torch.zeros_like(states[..., 0]))
        elif leaf.op == "control":
            columns.append(controls[..., leaf.value])
        else:
            index, operator = field_of(leaf, count, len(domain.axes))
            columns.append(derivatives[index](operator))
    return torch.stack(columns, 1).movedim(1, -1)


@dataclass(frozen=True, eq=False)
class PartialFlow:
    """Without `strict` it is only fit to rank models.

    Attributes:
        record, rows: Each trajectory is part of that row of the record, which has the grid and
            the values on measured walls.
        noise: Of the samples that it is compared with, over their spread. Steps are the longer.
    """

    times: Tensor
    control: Control
    record: Trajectories
    rows: Tensor
    device: torch.device
    strict: bool = False
    noise: float = 0.0
    splines: dict[tuple[Wall, ...], Control] = field(default_factory=dict)  # for all copies
    block = 2**23

    @classmethod
    def of(cls, data: Trajectories, device: torch.device, strict: bool = False) -> Self:
        return cls(data.times, data.control, data, torch.arange(len(data)), device, strict)

    def take(self, rows: Rows) -> Self:
        chosen = torch.from_numpy(np.arange(len(self.times))[rows])
        control = self.control.take(chosen)
        return replace(self, times=self.times[chosen], control=control, rows=self.rows[chosen])

    def controls(self) -> np.ndarray:
        return self.control(self.times).numpy()

    def tuned(self, model: Model, starts: np.ndarray, error: float) -> Self:
        return self

    def solve(self, model: Model, starts: np.ndarray) -> np.ndarray:
        states = np.empty((*self.times.shape, *starts.shape[1:]))
        for index, members in enumerate(self._solved(model, self.discretised(model, starts))):
            states[:, index] = members[0]
        return states

    @np.errstate(all="ignore")
    def sensitivities(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By differences between the members of one roll-out, which take the same steps."""
        pde = self.discretised(model, starts, nudged=True)
        states = np.empty((*self.times.shape, *starts.shape[1:]))
        slopes = np.empty((*states.shape, len(pde.nudges)))
        for index, members in enumerate(self._solved(model, pde)):
            states[:, index] = members[0]
            slopes[:, index] = np.moveaxis(members[1:] - members[0], 0, -1) / pde.nudges
        return states, slopes

    @property
    def _duration(self) -> float:
        return float((self.times[:, -1] - self.times[:, 0]).max()) or 1.0

    @torch.no_grad()
    def _solved(self, model: Model, pde: Discretised) -> Iterator[np.ndarray]:
        times = self.times.to(self.device)
        tol, total, each = STRICT if self.strict else QUICK
        tol *= NETWORK_TOLERANCE if model.networks else 1
        tol = max(tol, BELOW_NOISE * self.noise)
        steps = max(total, each * times.shape[1])
        if pde.linear[0].numel() > CACHED_BLOCK:  # so fine a grid may need more, to stay stable
            steps = min(max(steps, math.ceil(self._duration * pde.advection)), MOST_REFINED * steps)
        shortest = self._duration / steps
        integrator = Integrator(pde.linear, pde.basis.kept, pde.rest, pde.drive)
        spread = times.new_tensor(model.system.spread)
        found = integrator.solve(pde.start, times, shortest, tol, spread)
        for time, s in zip(times.split(1, 1), found, strict=True):
            states = pde.sampled(s, pde.at_walls(time)[0])
            yield states.masked_fill_(states.isinf(), math.nan).cpu().numpy()

    @torch.no_grad()
    def discretised(self, model: Model, starts: np.ndarray, nudged: bool = False) -> Discretised:
        """If it is `nudged`, it has a member for the sensitivity in each free parameter."""
        assert model.system.domain is not None
        domain = model.system.domain.with_numbers(model.parameters[WALLS].values)
        domain = domain.on(starts.shape[1:-1], self.record.periods, self.record.coordinates)
        y0 = torch.from_numpy(starts).to(self.device)
        control = self.control.to(self.device)
        times = self.times[:, evenly(self.times.shape[1], 5)].to(self.device)
        return Discretised(
            model,
            _refined(domain, y0) if self.strict else domain,
            y0.movedim(-1, 1),
            control,
            self._measured(model.system, domain),
            _probe(model.system, domain, y0, control(times)),
            self._duration if nudged else None,
        )

    def _measured(self, system: System, domain: Domain) -> Callable[[Tensor], list[Tensor]]:
        """From times to the values on each measured wall, as (trajectories, times, *its grid)."""
        walls = tuple(Wall(*wall[:3]) for wall in domain.measured)
        if not walls:
            return lambda times: []
        record = self.record
        faces = [record.states[..., w.state].select(2 + w.axis, -w.side) for w in walls]
        tables = [face.reshape(*record.times.shape, -1) for face in faces]
        if walls not in self.splines:
            for wall, table in zip(walls, tables, strict=True):
                require(
                    table[record.index < record.lengths[:, None]].isfinite().all(),
                    f"this model takes {system.states[wall.state]!r} at {domain.axes[wall.axis]} = "
                    f"{domain.points[wall.axis][-wall.side]:g} from the data: give it at every "
                    "time, or fit again with another --model.boundary",
                )
            self.splines[walls] = SampledControl(
                record.times, torch.cat(tables, -1), record.lengths
            )
        spline = self.splines[walls].with_degree(system.degree).take(self.rows).to(self.device)

        def values(times: Tensor) -> list[Tensor]:
            parts = spline(times).split([table.shape[-1] for table in tables], -1)
            pairs = zip(parts, faces, strict=True)
            return [part.reshape(*times.shape, *face.shape[2:]) for part, face in pairs]

        return values


def _refined(domain: Domain, starts: Tensor) -> Domain:
    own = resolved(domain, starts)
    needed = own.modes if domain.walls else own.band
    pairs = zip(domain.modes, needed, strict=True)
    modes = tuple(max(usual, min(count, MOST_REFINED * usual)) for usual, count in pairs)
    band = tuple(map(max, domain.band, own.band)) if domain.walls else domain.band
    return domain._replace(band=band, modes=modes)


def _probe(system: System, domain: Domain, y0: Tensor, controls: Tensor) -> Tensor:
    """A table of inputs, from a few of the starts under their controls at several times."""
    rows = evenly(len(y0), max(1, CACHED_BLOCK // y0[0].numel())).to(y0.device)
    starts = y0[rows].repeat_interleave(controls.shape[1], 0)
    controls = controls[rows].flatten(0, 1)
    inputs = input_table(system, domain, starts, controls).flatten(0, -2)
    return inputs[evenly(len(inputs), 1024).to(y0.device)].nan_to_num()
