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
from lightning_modules.flows.partial import resolved
from lightning_modules.structure.boundary import Wishes, wishes_of
from lightning_modules.structure.snapshots import by_shooting
from lightning_modules.structure.terms import Choices, by_matching, with_subsets
from lightning_modules.structure.walls import domain_in, with_walls
from lightning_modules.thresholds import MISFIT
from solvers.spectral.seam import has_seam, is_even, lines_of

# Each further two orders would need another condition at each wall.
HIGHEST_WITH_WALLS = 2


def _snapshots(data: Trajectories) -> Tensor:
    rows = evenly(len(data), 16)
    samples = evenly(int(data.lengths.min()), 32)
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
    study.targets()
    scratch = replace(study, memo=dict(study.memo))  # whose models have the wrong walls
    fit = by_shooting(scratch, by_matching(scratch))
    wishes = wishes_of(study.options["boundary"], data.names)
    floor = study.options["threshold"] * fit.count
    model = with_walls(fit, _snapshots(data).double().numpy(), wishes, floor).model
    return study.where(domain=domain_in(model)), model


def choose_partial(study: PartialStudy) -> tuple[PartialStudy, Model | None]:
    """A network sees only the derivatives that the best polynomial, which is also given, needs."""
    options = study.options
    require(not options["hidden"], "--model.hidden is for ODEs only")
    study = study.where(domain=domain_of(study.observed(), options["order"], options["boundary"]))
    best = None
    if study.domain.walls:
        study, best = _with_conditions(study)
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
