"""Which axes of a field are periodic, and which have walls."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.domain import Domain, Wall
from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.partial import SPAN, FieldFit, PartialStudy
from lightning_modules.flows.partial import resolved
from lightning_modules.structure.boundary import Wishes, wishes_of
from lightning_modules.structure.snapshots import by_shooting, is_noise
from lightning_modules.structure.terms import by_matching
from lightning_modules.structure.walls import domain_in, with_walls
from lightning_modules.thresholds import MISFIT, STRUCTURE_EARNS, TINY
from solvers.spectral.seam import DOUBTFUL, SEAM, is_even, lines_of, seam_of

# Each further two orders would need another condition at each wall.
HIGHEST_WITH_WALLS = 2
# The parts of an axis whose errors are compared.
ZONES = 4


def _snapshots(data: Trajectories) -> Tensor:
    rows = evenly(len(data), 16)
    count = min(32, int(data.lengths.max()))
    samples = (2 * torch.arange(count) + 1) * data.lengths[rows, None] // (2 * count)
    return data.states[rows[:, None], samples].flatten(0, 1)


def _seams(data: Trajectories, wishes: Wishes) -> list[float]:
    """For each axis: −∞ if it is known to be periodic, and ∞ if it is known not to be."""
    found = []
    for index, axis in enumerate(_periodic(data).grid):
        name = data.names.space[index]
        even = is_even(np.array(axis.points))
        asked = {wish.kind == "periodic" for place, wish in wishes.items() if place[0] == index}
        require(len(asked) < 2, f"--model.boundary: {name!r} is periodic for all states or none")
        require(
            even or True not in asked,
            f"--model.boundary: {name!r} needs 8 or more evenly spaced points to be periodic",
        )
        if asked or not (even and data.coordinates):
            found.append(-math.inf if even and False not in asked else math.inf)
        else:
            lines = lines_of(_snapshots(data).numpy(), index)
            found.append(seam_of(lines[:, : len(axis.points) - axis.repeats_end]))
    return found


def _periodic(data: Trajectories) -> Domain:
    domain = Domain(data.names.space, tuple(map(float, data.periods)), data.grid, data.grid, 0)
    return domain.on(data.grid, domain.periods, data.coordinates)


def domain_of(data: Trajectories, order: int | None, boundary: str | None = None) -> Domain:
    """With the modes that the data excite, and with measured walls where they have a seam."""
    seams = _seams(data, wishes_of(boundary, data.names))
    return _with_measured(data, order, [seam > SEAM for seam in seams])


def _with_measured(data: Trajectories, order: int | None, walled: Sequence[bool]) -> Domain:
    places = (np.flatnonzero(walled).tolist(), (0, 1), range(len(data.names.states)))
    walls = tuple(itertools.starmap(Wall, itertools.product(*places)))
    require(
        not walls or (order or 0) <= HIGHEST_WITH_WALLS,
        f"--model.order can be at most {HIGHEST_WITH_WALLS} for a field with walls; "
        "if it has none, give --model.boundary periodic",
    )
    order = order or (HIGHEST_WITH_WALLS if walls or len(walled) == 3 else 4)
    domain = _periodic(data)._replace(order=order, walls=walls, varying=_varying(data))
    return resolved(domain, _snapshots(data))


def _varying(data: Trajectories) -> tuple[int, ...]:
    """The controls that are not the same all over the grid."""
    if not data.names.controls:
        return ()
    rows = evenly(len(data), 16)
    times = data.times[rows][:, evenly(data.times.shape[1], 8)]
    values = data.control.take(rows)(times).flatten(2, -2)
    return tuple(torch.nonzero((values != values[:, :, :1]).flatten(0, 2).any(0))[:, 0].tolist())


def _with_conditions(study: PartialStudy, walled: Sequence[bool], wishes: Wishes) -> FieldFit:
    """The best equation between measured walls on these axes, and then the walls that suit it."""
    data = study.observed()
    study = apart(study.where(domain=_with_measured(data, study.options["order"], walled)))
    fit = by_shooting(study, by_matching(study))
    floor = study.options["threshold"] * fit.count
    return with_walls(fit, _snapshots(data).double().numpy(), wishes, floor)


def _missed_at_seams(study: PartialStudy) -> list[bool]:
    """For each axis of a noisy field: whether a periodic equation errs most where the ends meet."""
    study = apart(
        study.where(domain=domain_of(study.observed(), study.options["order"], "periodic"))
    )
    if not study.has_noise:
        return [False] * study.axes
    fit = study.shooting(by_matching(study), SPAN, 0)
    squares = np.nan_to_num(np.square(fit.errors), posinf=0).sum(-1)
    found = []
    for axis, size in enumerate(study.observed().grid, 2):
        line = np.moveaxis(squares, axis, 0).reshape(size, -1).mean(1)
        zones = np.array_split(np.roll(line, size // ZONES // 2), ZONES)
        found.append(not is_noise(fit) and np.argmax([*map(np.mean, zones)]) == 0)
    return found


def walled_model(study: PartialStudy) -> Model | None:
    """None if the field is plainly periodic. Where its seams leave doubt, both ways are fitted.

    A front may stand on a period's seam, and noise may hide a wall's kink.
    """
    wishes = wishes_of(study.options["boundary"], study.observed().names)
    seams = _seams(study.observed(), wishes)
    high_order = (study.options["order"] or 0) > HIGHEST_WITH_WALLS
    walled = [seam > (SEAM if high_order else DOUBTFUL) for seam in seams]
    if not (any(walled) or high_order) and max(seams) > -math.inf:
        missed = _missed_at_seams(study)
        walled = [seam > -math.inf and own for seam, own in zip(seams, missed, strict=True)]
    if not any(walled):
        return None
    fitted = cache(lambda *walled: _with_conditions(study, walled, wishes))
    if max(seams) <= SEAM:
        periodic = fitted(*[False] * len(seams))
        if periodic.mean <= TINY or is_noise(periodic):
            return None
    fit = fitted(*walled)
    measured = {wall.axis for wall in domain_in(fit.model).measured}
    poor = fit.mean > MISFIT and not is_noise(fit)
    sure = [
        seam == math.inf or (seam > SEAM and not poor and axis not in measured)
        for axis, seam in enumerate(seams)
    ]
    if sure == walled:
        return fit.model
    other = fitted(*sure)
    # Walls earn their place by the share of the error that is not noise.
    misfit = 1 - min(1.0, float(other.noise.whiteness))
    bar = 1 - STRUCTURE_EARNS * misfit - judge.price(other)
    better = fit.mean + study.options["threshold"] < max(bar, STRUCTURE_EARNS / 2) * other.mean
    return fit.model if better else other.model if any(sure) else None


def apart(study: PartialStudy) -> PartialStudy:
    """With the same derivatives in time, but no models that are remembered for another domain."""
    targets = study.targets()
    return replace(study, memo={key: v for key, v in study.memo.items() if v is targets})
