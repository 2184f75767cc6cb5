"""The stages that look for a short equation among terms with constants inside."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from lightning_modules.fields.expressions import operands
from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.plausibility import constant_sums
from lightning_modules.stages.base import SolveStage, Stage, Standing
from lightning_modules.stages.shooting import shot_again
from lightning_modules.structure.contest import (
    exact,
    is_noise,
)
from lightning_modules.structure.formulas import MOST_RATES, SEARCH_SAMPLES, best_formula, is_long
from lightning_modules.structure.sharing import leaks
from lightning_modules.structure.shooting import leaves_misfit, window_lengths
from lightning_modules.structure.terms import by_matching

# The search is for equations that a person would read.
MOST_STATES = 24
# A polynomial with an error below this is the truth, and no series.
SOLVED = 1e-15
# From noisy starts, a right equation's held-out error can be this many times a wrong one's.
CHANCE = 4.0


def formula_stages(study: OrdinaryStudy) -> list[Stage]:
    return _stages(study, "formulas", _in_doubt)


def _in_doubt(now: Standing) -> bool:
    """Whether the best model may be standing in for other terms."""
    study = now.study
    error = now.best_score.error
    if not _on_library(now):  # with latent states, which a driven machine is likely to have
        return error > study.options["threshold"] and not study.observed().names.controls
    if now.best.networks:
        return False
    if leaks(now.best, constant_sums(study)):
        return True
    if error <= study.options["threshold"]:
        return error > SOLVED and _may_be_series(now.best, constant=True)
    few = int(study.observed().lengths.sum()) <= SEARCH_SAMPLES
    return few or _may_be_series(now.best, constant=False) or leaves_misfit(study, now.best)


def replacing_stages(study: OrdinaryStudy) -> list[Stage]:
    def wanted(now: Standing) -> bool:
        few = study.library.open.sum() <= MOST_RATES
        return bool(few and now.best.networks) and _on_library(now)

    return _stages(study, "formulas for the network", wanted)


def _stages(study: OrdinaryStudy, name: str, wanted: Callable[[Standing], bool]) -> list[Stage]:
    options = study.options
    if study.structure.domain or options["field"] != "default" or not options["finish"]:
        return []
    if len(study.library.blank.system.states) > MOST_STATES:
        return []

    def solve(now: Standing) -> tuple[Model, float]:
        fit = best_formula(now.study, now.best if _on_library(now) else by_matching(now.study))
        # An approximation is a network's job, unless it is shorter than what it would replace.
        shorter = judge.cost(fit.model) < judge.cost(now.best) and not now.best.networks
        if is_long(fit.model) and not (shorter or exact(fit)):
            return now.best, fit.mean
        new = now.study.trial(fit.model)
        # Errors that are noise leave the held-out data little to say, but for their own chance.
        sure = is_noise(fit) or exact(fit)
        if sure or judge.confirms(new, judge.Trial(now.best, now.best_score)):
            return fit.model, fit.mean
        return now.best, fit.mean

    refit = partial(shot_again, rung=max(0, len(window_lengths(study)) - 2), select=False)
    return [SolveStage(name=name, solve=solve, wanted=wanted, refit=refit, leeway=CHANCE)]


def _on_library(now: Standing) -> bool:
    """Whether the best model is the library's blank one, with terms or a network added."""
    own = now.best.system
    added = own.jumps or own.starts or own.start_prior or own.statements
    return now.study.library.suits(now.best) and not added


def _may_be_series(model: Model, constant: bool) -> bool:
    """Whether a rate has many terms, or some that differ only in the power of one variable.

    It takes three if the zeroth power, the `constant`, counts. Noise leaves only two others.
    """
    terms = [(rate, operands(expr, "mul")) for rate, expr in model.system.terms]
    variables = {factor for _, factors in terms for factor in factors}
    powers = Counter(
        (rate, variable, *(factor for factor in factors if factor != variable))
        for rate, factors in terms
        for variable in (variables if constant else set(factors))
    )
    return max(powers.values(), default=0) >= 2 + constant or is_long(model)
