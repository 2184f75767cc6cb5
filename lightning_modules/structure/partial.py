"""The structure of a PDE: its walls, its modes, and the inputs of its network."""

import math

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import evenly
from lightning_modules.fields.expressions import nodes
from lightning_modules.fields.library import Scaling
from lightning_modules.fields.system import Model
from lightning_modules.fitting.matching import features
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.flows.partial import sampling_of
from lightning_modules.structure.geometry import apart, domain_of, walled_model
from lightning_modules.structure.terms import Choices, by_matching, with_subsets
from lightning_modules.structure.walls import domain_in
from lightning_modules.thresholds import MISFIT, STRUCTURE_EARNS, TINY
from solvers.spectral.sampling import PeriodicSampling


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
    other = apart(study).where(domain=study.domain._replace(fixed_mean=True))
    held = other.trial(by_matching(other))
    better = held.score.error < STRUCTURE_EARNS * own.score.error
    return (other, held.model) if better else (study, own.model)


def choose_partial(study: PartialStudy) -> tuple[PartialStudy, Model | None]:
    """A network sees only the derivatives that the best polynomial, which is also given, needs."""
    options = study.options
    require(not options["hidden"], "--model.hidden is for ODEs only")
    if best := walled_model(study):
        study = study.where(domain=domain_in(best))
    else:
        study = study.where(domain=domain_of(study.observed(), options["order"], "periodic"))
        if options["field"] == "default" and _keeps_mean(study):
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
    library = study.library
    device = study.source.device
    count = 40
    terms = library.candidates
    pointwise = sum(leaf.op != "slope" for leaf in library.arguments)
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
    kept = np.array([*[False] * count, *spatial, True])
    (totals, rows) = study.weak_form(values)
    subsets = []
    terms = tuple(term for term, keep in zip(terms, spatial, strict=True) if keep)
    for total in totals:
        across = total[~kept] / np.sqrt(total.diagonal()[~kept, None] + 1e-300)
        inverse = np.linalg.pinv(
            across[:, ~kept] / np.sqrt(total.diagonal()[~kept] + 1e-300), 1e-11, hermitian=True
        )
        left = total[np.ix_(kept, kept)] - across[:, kept].T @ inverse @ across[:, kept]
        subsets.append(Choices(left, terms, rows // 4).simplest(max(0.3, math.log(rows) / rows)))
    return with_subsets(library, terms, subsets)
