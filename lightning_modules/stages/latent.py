"""The stages that look for latent states, dead times, doses and static functions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.judge import Trial
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.record import Judged
from lightning_modules.stages.base import SolveStage, Stage, Standing
from lightning_modules.structure import latent
from lightning_modules.structure.couplings import has_form
from lightning_modules.structure.linear import latent_linear, measured_linear
from lightning_modules.structure.orders import is_noise
from lightning_modules.structure.ordinary import may_hide
from lightning_modules.structure.shooting import leaves_misfit
from lightning_modules.thresholds import RICHER, STRUCTURE_EARNS, TINY, UNSEEN_WORTH, WHITE

# A model that does this many times better than a linear one has found what the linear one lacks.
FAR = 100
# The same without controls, where only several measured states can make a search needless.
FAR_UNFORCED = 4
# A held-out error of this many times the one in training means overfitting.
OVERFIT = 1.5


class Proposer(NamedTuple):
    name: str
    search: Callable[[Standing], Judged]
    wanted: Callable[[Standing], bool]


def _linear_wanted(now: Standing) -> bool:
    study = now.study
    error = now.best_score.error
    if error <= TINY or not (now.winner in _NAMES or leaves_misfit(study, now.best)):
        return False
    if study.structure.hidden or study.structure.limits or now.winner in _NAMES:
        return True
    names = study.observed().names
    far = FAR if names.controls or len(names.states) == 1 else FAR_UNFORCED
    return measured_linear(study).error < far * error


def _nonlinear_wanted(now: Standing) -> bool:
    """Where all that matters is measured, the library's terms and network do this job."""
    if not _linear_wanted(now) or now.best_score.whiteness > 1:
        return False
    study = now.study
    linear = latent.linear(now.study)
    if is_noise(linear.fit):
        return False
    if study.structure.hidden or study.structure.limits or now.winner in _NAMES:
        return True
    rival = max(now.best_score.error, STRUCTURE_EARNS * measured_linear(study).error)
    return linear.error < rival or may_hide(study)


def _polynomial(now: Standing) -> bool:
    """Whether the library's terms have explained most of what a linear model leaves."""
    return now.winner not in _NAMES and latent.linear(now.study).error > FAR * now.best_score.error


def _statics_wanted(now: Standing) -> bool:
    return _nonlinear_wanted(now) and not _polynomial(now)


def _misfit(now: Standing) -> bool:
    """Whether static functions have left much of what a linear model misses."""
    study = now.study
    return _statics_wanted(now) and not has_form(latent.statics(study), latent.linear(study))


def _network_wanted(now: Standing) -> bool:
    misfit = _misfit(now) and now.best_score.whiteness < WHITE
    return misfit and not has_form(latent.terms(now.study), latent.statics(now.study))


def _terms(now: Standing) -> Judged:
    return latent.plain_terms(now.study) if _polynomial(now) else latent.terms(now.study)


def _network(now: Standing) -> Judged:
    """More starts are for a first network that overfits, or that misses what terms have found."""
    first = latent.network(now.study)
    faulty = first.error > min(OVERFIT * first.fit.mean, latent.terms(now.study).error)
    hopeful = faulty and first.error < UNSEEN_WORTH**2 * now.best_score.error
    scarce = not latent_linear(now.study).record.plentiful
    return latent.networks(now.study) if hopeful and scarce else first


def _terms_wanted(now: Standing) -> bool:
    """Terms are picked on the held-out data, so their training error has to be low too."""
    if _nonlinear_wanted(now) and _polynomial(now):
        return True
    if not _misfit(now) or (terms := latent.terms(now.study)) is latent.statics(now.study):
        return False
    expected = max(terms.error, OVERFIT * terms.fit.mean)
    return not _network_wanted(now) or expected < (1 - RICHER) * _network(now).error


PROPOSERS = (
    Proposer("latent linear model", lambda now: latent.linear(now.study), _linear_wanted),
    Proposer("static functions", lambda now: latent.statics(now.study), _statics_wanted),
    Proposer("latent network", _network, _network_wanted),
    Proposer("latent terms", _terms, _terms_wanted),
)


def _offer(proposer: Proposer, now: Standing) -> Judged:
    found = proposer.search(now)
    # On part of a long record a model does worse than it will on all of it.
    hopeful = found.error < UNSEEN_WORTH**2 * now.best_score.error
    return latent.completed(found, now.study) if hopeful else found


def _replaces(found: Judged, now: Standing, share: float) -> bool:
    """Whether it cuts the error to this share, or does as well as noise allows."""
    cuts = found.error < (1 if is_noise(found.fit) else share) * now.best_score.error
    simpler = is_noise(found.fit) and judge.cost(found.trial.model) < judge.cost(now.best)
    return cuts or simpler


def _all_measured(now: Standing) -> bool:
    """Whether clean rates show nothing hidden, so that a network on the states should go first."""
    study = now.study
    hides = study.structure.hidden or now.winner in _NAMES
    return not (hides or study.structure.noisy or may_hide(study))


def _solve(proposer: Proposer, now: Standing) -> tuple[Model, float]:
    """A narrow winner waits for `last_latent_stages`, or it would keep the network from running."""
    found = _offer(proposer, now)
    first = not (now.study.structure.hidden or now.winner in _NAMES)
    held_back = not _replaces(found, now, STRUCTURE_EARNS if first else 1)
    if held_back and judge.confirms(found.trial, Trial(now.best, now.best_score)):
        return now.best, found.fit.mean
    return found.trial.model, found.fit.mean


def _best_offer(now: Standing) -> Judged | None:
    """The last of those that would have replaced the best model, one after another."""
    leader = None
    for proposer in PROPOSERS:
        if now.winner not in _NAMES and proposer.wanted(now):
            found = _offer(proposer, now)
            rival = leader.trial if leader else Trial(now.best, now.best_score)
            if _replaces(found, now, 1) and judge.confirms(found.trial, rival):
                leader = found
    return leader


def _refit(now: Standing) -> tuple[Model, float]:
    found = latent.refitted(now.model, now.study)
    return found.trial.model, found.fit.mean


_NAMES = {proposer.name for proposer in PROPOSERS}


def _applies(study: OrdinaryStudy) -> bool:
    """`--model.hidden` and `--model.field` each say what the model is to be."""
    options = study.options
    chosen = options["field"] == "default" and options["hidden"] is None
    return chosen and options["finish"] and study.structure.domain is None


def small_network_failed(now: Standing) -> bool:
    """Whether one was tried on latent states in vain, so that a large one could only overfit."""
    hidden = bool(now.study.structure.hidden) and _applies(now.study)
    return hidden and now.winner not in _NAMES and _network_wanted(now)


def latent_stages(study: OrdinaryStudy) -> list[Stage]:
    def stage(proposer: Proposer) -> Stage:
        def wanted(now: Standing) -> bool:
            """A nonlinear search may wait for `last_latent_stages`, and then prove needless."""
            return (proposer is PROPOSERS[0] or not _all_measured(now)) and proposer.wanted(now)

        solve = partial(_solve, proposer)
        return SolveStage(name=proposer.name, solve=solve, wanted=wanted, refit=_refit)

    return [*map(stage, PROPOSERS)] if _applies(study) else []


def last_latent_stages(study: OrdinaryStudy) -> list[Stage]:
    """After the network: the latent model that was held back, if it is still the best."""

    def solve(now: Standing) -> tuple[Model, float]:
        leader = _best_offer(now)
        assert leader is not None
        return leader.trial.model, leader.fit.mean

    def wanted(now: Standing) -> bool:
        return _best_offer(now) is not None

    stage = SolveStage(name="latent model", solve=solve, wanted=wanted, refit=_refit)
    return [stage] if _applies(study) else []
