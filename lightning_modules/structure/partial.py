"""The structure of a PDE: its walls, its modes, and the inputs of its network."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.domain import Domain, Wall
from lightning_modules.fields.expressions import nodes
from lightning_modules.fields.library import Scaling
from lightning_modules.fields.system import Model
from lightning_modules.fitting.matching import features
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.flows.partial import resolved, sampling_of
from lightning_modules.structure.boundary import Wishes, wishes_of
from lightning_modules.structure.snapshots import by_shooting
from lightning_modules.structure.terms import Choices, by_matching, with_subsets
from lightning_modules.structure.walls import domain_in, with_walls
from lightning_modules.thresholds import MISFIT, STRUCTURE_EARNS, TINY
from solvers.spectral.sampling import PeriodicSampling
from solvers.spectral.seam import has_seam, is_even, lines_of

# Each further two orders would need another condition at each wall.
HIGHEST_WITH_WALLS = 2


def _snapshots(data: Trajectories) -> Tensor:
    rows = evenly(len(data), 16)
    count = min(32, int(data.lengths.max()))
    samples = (2 * torch.arange(count) + 1) * data.lengths[rows, None] // (2 * count)
    return data.states[rows[:, None], samples].flatten(0, 1)


def _is_periodic(domain: Domain, index: int, data: Trajectories, wishes: Wishes) -> bool:
    axis = domain.axis(index)
    even = is_even(np.array(axis.points))
    asked = {wish.kind == "periodic" for place, wish in wishes.items() if place[0] == index}
    if not asked:
        lines = lines_of(_snapshots(data).numpy(), index)[:, : len(axis.points) - axis.repeats_end]
        return not data.coordinates or (even and not has_seam(lines))
    name = domain.axes[index]
    require(len(asked) == 1, f"--model.boundary: {name!r} must be periodic for all states or none")
    require(
        even or True not in asked,
        f"--model.boundary: {name!r} needs 8 or more evenly spaced points to be periodic",
    )
    return asked.pop()


def domain_of(data: Trajectories, order: int | None, boundary: str | None = None) -> Domain:
    """With the modes that the data excite, and with measured walls where it is not periodic."""
    wishes = wishes_of(boundary, data.names)
    axes = range(len(data.grid))
    domain = Domain(data.names.space, tuple(map(float, data.periods)), data.grid, data.grid, 0)
    domain = domain.on(data.grid, domain.periods, data.coordinates)
    walled = [axis for axis in axes if not _is_periodic(domain, axis, data, wishes)]
    states = range(len(data.names.states))
    walls = tuple(Wall(axis, side, k) for axis in walled for side in (0, 1) for k in states)
    require(
        not walls or (order or 0) <= HIGHEST_WITH_WALLS,
        f"--model.order can be at most {HIGHEST_WITH_WALLS} for a field with walls; "
        "if it has none, give --model.boundary periodic",
    )
    order = order or (HIGHEST_WITH_WALLS if walls or len(axes) == 3 else 4)
    domain = domain._replace(order=order, walls=walls, varying=_varying(data))
    return resolved(domain, _snapshots(data))


def _varying(data: Trajectories) -> tuple[int, ...]:
    """The controls that are not the same all over the grid."""
    if not data.names.controls:
        return ()
    rows = evenly(len(data), 16)
    times = data.times[rows][:, evenly(data.times.shape[1], 8)]
    values = data.control.take(rows)(times).flatten(2, -2)
    return tuple(torch.nonzero((values != values[:, :, :1]).flatten(0, 2).any(0))[:, 0].tolist())


def _with_conditions(study: PartialStudy) -> tuple[PartialStudy, Model]:
    """With the walls that suit the best polynomial between measured ones, which is also given."""
    data = study.observed()
    scratch = _apart(study)
    fit = by_shooting(scratch, by_matching(scratch))
    wishes = wishes_of(study.options["boundary"], data.names)
    floor = study.options["threshold"] * fit.count
    model = with_walls(fit, _snapshots(data).double().numpy(), wishes, floor).model
    return study.where(domain=domain_in(model)), model


def _keeps_mean(study: PartialStudy) -> bool:
    """Whether each state's mean over the period stays as it is, but for noise."""
    targets = study.targets()
    space = sampling_of(study.domain, targets.rates.device)
    assert isinstance(space, PeriodicSampling)
    rates = space.cropped(targets.rates[evenly(len(targets.rates), 256)].movedim(-1, 0)).flatten(2)
    return bool((rates.mean(2).square().mean(1) < MISFIT * rates.square().mean((1, 2))).all())


def _with_fixed_mean(study: PartialStudy) -> tuple[PartialStudy, Model]:
    """Where the best polynomial does not keep the mean by itself, something else may."""
    own = study.trial(by_matching(study))
    if own.score.error <= TINY:
        return study, own.model
    other = _apart(study).where(domain=study.domain._replace(fixed_mean=True))
    held = other.trial(by_matching(other))
    better = held.score.error < STRUCTURE_EARNS * own.score.error
    return (other, held.model) if better else (study, own.model)


def _apart(study: PartialStudy) -> PartialStudy:
    """With the same derivatives in time, but no models that are remembered for the other."""
    targets = study.targets()
    return replace(study, memo={key: v for key, v in study.memo.items() if v is targets})


def choose_partial(study: PartialStudy) -> tuple[PartialStudy, Model | None]:
    """A network sees only the derivatives that the best polynomial, which is also given, needs."""
    options = study.options
    require(not options["hidden"], "--model.hidden is for ODEs only")
    study = study.where(domain=domain_of(study.observed(), options["order"], options["boundary"]))
    best = None
    if study.domain.walls:
        study, best = _with_conditions(study)
    elif options["field"] == "default" and _keeps_mean(study):
        study, best = _with_fixed_mean(study)
    if options["all_inputs"] or not study.has_network:
        return study, best
    best = best or by_matching(study)
    used = set(nodes(term.expr for term in base_for_network(study, best).system.terms))
    leaves = [leaf for leaf in study.library.blank.system.inputs if leaf.op != "time"]
    seen = tuple(k for k, leaf in enumerate(leaves) if leaf.op != "slope" or leaf in used)
    return study.where(seen=seen), best


def base_for_network(study: PartialStudy, model: Model) -> Model:
    """A poor polynomial may have used derivatives to mimic a reaction.

    It gives way to the terms with derivatives that are needed if the reaction may be any smooth
    function. Random features of the states and controls stand for that, and are projected out.
    """
    if study.trial(model).score.error <= MISFIT:
        return model
    library, device, count = study.library, study.source.device, 40
    terms, pointwise = library.candidates, sum(leaf.op != "slope" for leaf in library.arguments)
    centre, _, reach, _ = Scaling.of(library.probe[:, :pointwise])
    random = np.random.default_rng(0).standard_normal((pointwise + 1, count))
    matrix = random[:-1] / reach[:, None]
    directions, shifts = (
        torch.from_numpy(x).to(device) for x in (matrix, random[-1] - centre @ matrix)
    )
    monomials = features(library.blank, terms, device)

    def values(inputs: Tensor) -> Tensor:
        smooth = (inputs[..., :pointwise] @ directions + shifts).tanh()
        return torch.cat([smooth.movedim(-1, 0), monomials(inputs)])

    spatial = [any(node.op == "slope" for node in nodes([term])) for term in terms]
    kept, (totals, rows), subsets = (
        np.array([*[False] * count, *spatial, True]),
        study.weak_form(values),
        [],
    )
    terms = tuple(term for term, keep in zip(terms, spatial, strict=True) if keep)
    for total in totals:
        across = total[~kept] / np.sqrt(total.diagonal()[~kept, None] + 1e-300)
        inverse = np.linalg.pinv(
            across[:, ~kept] / np.sqrt(total.diagonal()[~kept] + 1e-300), 1e-11, hermitian=True
        )
        left = total[np.ix_(kept, kept)] - across[:, kept].T @ inverse @ across[:, kept]
        subsets.append(Choices(left, terms, rows // 4).simplest(max(0.3, math.log(rows) / rows)))
    return with_subsets(library, terms, subsets)
