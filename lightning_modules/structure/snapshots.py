"""Improves a PDE by shooting: from each snapshot to the next, and then over longer windows."""

import math
from dataclasses import replace

from lightning_modules.fields.library import Library
from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.matching import features
from lightning_modules.fitting.partial import ONE_STEP, SPAN, FieldFit, PartialStudy
from lightning_modules.structure.terms import PRICES, Choices, reselected, with_subsets
from lightning_modules.structure.walls import freed, settled
from lightning_modules.thresholds import DENSE, NOISY, WHITE

# Shares of the band in which terms are matched anew. Long waves move little between snapshots.
SLOW_SHARES = (1 / 4, 1 / 8, 1 / 16)
# The most candidates, times the values at a time in the windows, whose sensitivities are taken.
MOST_OFFERED = 2**18
ITERATIONS = 8


def far_apart(study: PartialStudy) -> bool:
    """Whether the snapshots are too few for time derivatives."""
    plain = study.without_midpoints
    quick = float(plain.targets().band.max()) > DENSE
    return plain.roughness > NOISY and (quick or not study.has_noise)


def by_shooting(study: PartialStudy, model: Model, whole: bool = False) -> FieldFit:
    """With its walls' numbers and all but its networks fitted.

    A model of the library's terms may also change them, though not in the refit on `whole` data.
    """
    select = study.options["field"] != "linear" and not (whole or model.networks)
    networks = {name: model.parameters[name] for name in model.networks}
    model = model.held(*(name for name in model.parameters.blocks if name not in networks))
    lengths = [ONE_STEP] * far_apart(study)
    lengths += [SPAN] * (study.has_noise or bool(study.domain.walls) or not lengths)
    for length in lengths:
        fit = study.shooting(freed(model), length, 0, whole)
        floor = study.options["threshold"] * fit.count
        if select and length == ONE_STEP:
            fit = _best_start(study, fit, floor)
        fit = fit.minimised(ITERATIONS, tolerance=fit.precision, floor=floor / 1e4)
        if select:
            fit = _reselected(study, fit, floor)
        model = settled(fit.model)
    for name, block in networks.items():
        model = model.with_block(name, block)
    return fit.of(model)


def _best_start(study: PartialStudy, fit: FieldFit, floor: float) -> FieldFit:
    """Of the model and those that match ever longer waves."""
    library = study.library
    values = features(library.blank, library.candidates, study.source.device)
    fits = [fit]
    for share in SLOW_SHARES:
        totals, rows = study.weak_form(values, share=share)
        choices = [Choices(total, library.candidates, rows // 4) for total in totals]
        for price in PRICES[:2]:
            subsets = [each.simplest(price) for each in choices]
            terms = with_subsets(library, library.candidates, subsets).terms
            fits.append(fit.of(fit.model.with_terms(terms)))
    return min(fits, key=lambda f: judge.criterion(f.loss, judge.cost(f.model), PRICES[1], floor))


def _reselected(study: PartialStudy, fit: FieldFit, floor: float) -> FieldFit:
    """Terms may always be dropped. They are added where matching could not be trusted."""
    doubtful = far_apart(study) or study.has_noise or max(study.domain.band) < min(study.domain.modes) / 2
    wanting = doubtful and fit.loss > floor and not fit.noise.whiteness > WHITE
    offered = _offered(study.library, fit) if wanting else ()
    found = reselected(fit, replace(study.library, candidates=offered), ITERATIONS, floor)
    assert isinstance(found, FieldFit)
    return found


def _offered(library: Library, fit: FieldFit) -> tuple:
    """The simplest candidates, as many as can be afforded."""
    states = len(fit.model.system.states)
    most = MOST_OFFERED // (states * math.prod(fit.residual.truth[:, 0].shape))
    return tuple(sorted(library.candidates, key=judge.term_cost)[:most])
