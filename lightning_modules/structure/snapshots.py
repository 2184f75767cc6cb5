"""Improves a PDE by shooting: from each snapshot to the next, and then over longer windows."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lightning_modules.fields.expressions import Expr
from lightning_modules.fields.system import Model
from lightning_modules.fields.vocabulary import without_unused
from lightning_modules.fitting import judge
from lightning_modules.fitting.partial import ONE_STEP, SPAN, FieldFit, PartialStudy
from lightning_modules.structure.field_terms import of_diffusion, of_formulas, of_slow_modes
from lightning_modules.structure.terms import PRICES, reselected
from lightning_modules.structure.walls import freed, settled
from lightning_modules.thresholds import TINY

# The most candidates, times the values at one time in the windows, whose sensitivities are taken.
MOST_OFFERED = 2**18
ITERATIONS = 8
# Of the models that are proposed, so many are fitted.
FINALISTS = 3
# Time derivatives cannot teach a model that is this many times better than their interpolation.
TOO_COARSE = 100
# Errors this white are noise, and what that does to the starts.
NEARLY_WHITE = 0.95


def network_may_help(study: PartialStudy, model: Model) -> bool:
    """It needs derivatives, and a misfit, which smoothed validation data always show."""
    coarse = study.far_apart and study.roughness > TOO_COARSE * study.trial(model).score.error
    if study.has_sensors or coarse:
        return False
    return not (study.has_noise and is_noise(study.shooting(model, SPAN, 0)))


def is_noise(fit: FieldFit) -> bool:
    return math.isfinite(fit.loss) and bool(fit.noise.whiteness > NEARLY_WHITE)


def by_shooting(study: PartialStudy, model: Model, whole: bool = False) -> FieldFit:
    """With its walls' numbers, and all but its networks, fitted.

    Its terms may change too, though not in the refit on `whole` data.
    """
    select = study.options["field"] != "linear" and not (whole or model.networks)
    networks = {name: model.parameters[name] for name in model.networks}
    model = model.held(*(name for name in model.parameters.blocks if name not in networks))
    # Between sensors a start is a guess, which only a longer window forgets.
    lengths = [ONE_STEP] * (study.far_apart and not study.has_sensors)
    lengths += [SPAN] * (study.has_noise or bool(study.domain.walls) or not lengths)
    for length in lengths:
        fit = study.shooting(freed(model), length, 0, whole)
        floor = study.options["threshold"] * fit.count
        if select and fit.loss > floor and (length == ONE_STEP or study.has_sensors):
            others = [*of_slow_modes(study, fit.model), *of_diffusion(study, fit.model)]
            fit = _best_minimised([fit, *map(fit.of, others)], PRICES[1], floor)
        else:
            fit = _minimised(fit, floor)
        if select:
            fit = _with_other_terms(study, fit, floor, wider=length == lengths[-1])
        model = settled(without_unused(fit.model))
    for name, block in networks.items():
        model = model.with_block(name, block)
    return fit.of(model)


def _minimised(fit: FieldFit, floor: float) -> FieldFit:
    return fit.minimised(ITERATIONS, tolerance=fit.precision, floor=floor / 1e4)


def _best_minimised(fits: Sequence[FieldFit], price: float, floor: float) -> FieldFit:
    def worth(fit: FieldFit) -> float:
        return judge.criterion(fit.loss, judge.cost(fit.model), price, floor)

    found = []
    for fit in sorted(fits, key=worth)[:FINALISTS]:
        found.append(_minimised(fit, floor))
        if found[-1].mean <= TINY or is_noise(found[-1]):
            break
    return min(found, key=worth)


def _with_other_terms(study: PartialStudy, fit: FieldFit, floor: float, wider: bool) -> FieldFit:
    """Terms may always be dropped. They are added where matching could not be trusted."""
    doubtful = study.far_apart or study.has_noise or study.has_sensors
    adds = doubtful and fit.loss > floor and not is_noise(fit)
    fit = _reselected(study, fit, _offered(study, fit) if adds else (), floor)
    shaped = any(judge.functions_in(term.expr) for term in fit.model.system.terms)
    if not wider or shaped or study.has_sensors or fit.mean <= TINY or is_noise(fit):
        return fit
    formulas = [fit.of(model) for model in of_formulas(study, fit.model)]
    if formulas:
        price = judge.price(fit)
        found = _best_minimised(formulas, max(price, PRICES[2]), floor)
        if judge.prefers(found, fit, price, floor):
            return _reselected(study, found, (), floor)
    return fit


def _reselected(
    study: PartialStudy, fit: FieldFit, offered: tuple[Expr, ...], floor: float
) -> FieldFit:
    def confirmed(new: Model, old: Model) -> bool:
        """A few noisy windows may not show a faint term that matching has found in all the data."""
        dropped = study.has_noise and not study.has_sensors and judge.cost(new) < judge.cost(old)
        return not dropped or judge.confirms(study.trial(settled(new)), study.trial(settled(old)))

    library = replace(study.library, candidates=offered)
    found = reselected(fit, library, ITERATIONS, floor, confirmed)
    assert isinstance(found, FieldFit)
    return found


def _offered(study: PartialStudy, fit: FieldFit) -> tuple[Expr, ...]:
    """The simplest candidates, as many as can be afforded."""
    most = MOST_OFFERED // (len(fit.model.system.states) * fit.residual.truth[:, 0].size)
    return tuple(sorted(study.library.candidates, key=judge.term_cost)[:most])
