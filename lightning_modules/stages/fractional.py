"""The stages of a fractional fit, in their order."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_modules.fields.system import Model
from lightning_modules.fitting.fractional import FractionalStudy
from lightning_modules.fitting.settling import FractionalFit, plain
from lightning_modules.stages.base import REFIT, SolveStage, Stage, Standing
from lightning_modules.stages.joint import joint_stage
from lightning_modules.structure import diffusing
from lightning_modules.structure.fractional import (
    finished,
    network_added,
    started,
    takes_network,
)
from lightning_modules.structure.rivals import Contest, contest
from lightning_modules.thresholds import NETWORK_FLOOR, STRUCTURE_EARNS, UNSEEN_WORTH


def _solving(name: str, fitted: Callable[[Any, Model], FractionalFit], **rules: Any) -> Stage:
    def solve(now: Standing) -> tuple[Model, float]:
        fit = fitted(now.study, now.model)
        return fit.model, plain(now.study, fit).mean

    return SolveStage(name=name, solve=solve, **rules)


def contest_of(now: Standing) -> Contest:
    """Of the best model, which is a fractional one, with its ordinary rivals in training."""
    study = now.study
    if now.best.system.domain:  # whose only rival is the same equation at α = 1
        return Contest(None, math.inf, False, now.best_score.error * (1 - now.best_score.whiteness))
    return study.remembered("contest", lambda: contest(study, study.simulation(now.best)))


def field_stages() -> list[Stage]:
    return [
        _solving("start", lambda study, _: diffusing.searched(study)),
        _solving(REFIT, diffusing.refitted, leeway=UNSEEN_WORTH),
    ]


def fractional_stages(study: FractionalStudy) -> list[Stage]:
    options = study.options

    def may_add_network(now: Standing) -> bool:
        room = takes_network(study, now.best) and not now.best.networks
        return room and now.best_score.error > NETWORK_FLOOR

    def rival_wins(now: Standing) -> bool:
        allowed = options["ordinary"] and study.has_terms and bool(now.best.system.orders)
        return allowed and contest_of(now).rival is not None

    def rival(now: Standing) -> tuple[Model, float]:
        return contest_of(now).rival or now.best, math.nan

    start = _solving("start", lambda study, _: started(study), wanted=lambda now: options["start"])
    stages = [start, joint_stage(study)]
    if not options["finish"]:
        return stages
    # Stretches of one record are a weak check on a network. The judge has had its word inside a
    # finish and inside a contest.
    several = len(study.observed(whole=True)) > 1
    leeway = 1.0 if several else STRUCTURE_EARNS
    return [
        *stages,
        _solving("finish", finished, leeway=math.inf),
        _solving("network", network_added, wanted=may_add_network, leeway=leeway),
        SolveStage(name="ordinary rival", solve=rival, wanted=rival_wins, leeway=math.inf),
        _solving(REFIT, partial(finished, whole=True), leeway=UNSEEN_WORTH**2),
    ]
