"""The structure of a PDE: its modes, and the inputs of its network."""

import math

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.expressions import nodes
from lightning_modules.fields.library import Scaling
from lightning_modules.fields.system import Domain, Model
from lightning_modules.fitting.matching import features
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.structure.terms import Choices, by_matching, with_subsets
from lightning_modules.thresholds import MISFIT
from solvers.spectral.space import Grid


def domain_of(data: Trajectories, order: int | None) -> Domain:
    """With the modes that the data excite."""
    rows, samples = evenly(len(data), 16), evenly(int(data.lengths.min()), 32)
    fields = data.states[rows[:, None], samples].flatten(0, 1).movedim(-1, 1)
    band = tuple(Grid(data.grid, data.periods).band(fields))
    # Products of excited modes excite further ones, which matter even if the grid hides them.
    modes = tuple(min(2 * k, 3 * n // 4) for k, n in zip(band, data.grid, strict=True))
    order = order or (4 if len(band) < 3 else 2)
    return Domain(data.names.space, tuple(map(float, data.periods)), band, modes, order)


def choose_partial(study: PartialStudy) -> tuple[PartialStudy, Model | None]:
    """A network sees only the derivatives that the best polynomial, which is also given, needs."""
    options = study.options
    require(not options["hidden"], "--model.hidden is for ODEs only")
    study = study.where(domain=domain_of(study.observed(), options["order"]))
    if options["all_inputs"] or not study.has_network:
        return study, None
    best = by_matching(study)
    used = set(nodes(term.expr for term in base_for_network(study, best).system.terms))
    inputs = enumerate(study.library.arguments)
    return study.where(
        seen=tuple(k for k, leaf in inputs if leaf.op != "slope" or leaf in used)
    ), best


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
