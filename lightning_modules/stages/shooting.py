"""The stages that fit an ODE or a PDE to its raw samples."""

import math
from collections.abc import Callable
from typing import Any

from lightning_modules.fields.system import Model
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.stages.base import REFIT, SolveStage, Stage, Standing
from lightning_modules.structure.contest import lost
from lightning_modules.structure.shooting import in_noise, leaves_misfit, shoot, window_lengths
from lightning_modules.thresholds import TINY, UNSEEN_WORTH

Solver = Callable[[Standing], tuple[Model, float]]


def shooting_stage(study: OrdinaryStudy, name: str, network: bool = False, **rules: Any) -> Stage:
    lengths = window_lengths(study, network)

    def solve(now: Standing) -> tuple[Model, float]:
        fit = shoot(now.study, now.model, lengths[now.epoch], 10)
        return fit.model, fit.mean

    rules = {"goal": study.options["threshold"]} | rules
    return SolveStage(name=name, solve=solve, epochs=len(lengths), patience=2, **rules)


def _leaves_noise(now: Standing) -> bool:
    """Whether the best model is an ODE without a network, whose errors are noise and not tiny."""
    study = now.study
    plain = not (study.structure.domain or now.best.networks) and study.options["finish"]
    return plain and now.best_score.error > TINY and not leaves_misfit(study, now.best)


def shot_again(now: Standing, rung: int, select: bool = True) -> tuple[Model, float]:
    """An epoch of the refit, from this one of the lengths of window on.

    Where only noise is left the longest windows are best, whatever chance says in validation.
    """
    noise = _leaves_noise(now)
    if noise and now.epoch:
        return now.model, math.nan
    lengths = window_lengths(now.study, bool(now.model.networks))
    length = lengths[min(rung + now.epoch, len(lengths) - 1)]
    if noise and not select:
        fit = in_noise(now.study, now.model)
    else:
        fit = shoot(now.study, now.model, length, 8, whole=True, select=select)
        fit = in_noise(now.study, now.model if lost(fit) else fit.model) if noise else fit
    return fit.model, fit.mean


def refit_stages(study: OrdinaryStudy, goal: float, matched: dict[str, Solver]) -> list[Stage]:
    """Repeat what gave the best model, now with the validation data too.

    `matched` says how, for the stages that do not shoot.
    """

    def solve(now: Standing) -> tuple[Model, float]:
        if now.winner == "least squares" and _leaves_noise(now):
            return shot_again(now, 0)
        if now.winner in matched or (study.structure.domain and now.model.networks):
            return matched.get(now.winner, matched["matching"])(now)
        return shot_again(now, now.best_epoch)

    refit = SolveStage(name=REFIT, solve=solve, epochs=2, leeway=UNSEEN_WORTH, goal=goal)
    return [refit] if study.source.splits.whole is not None else []
