"""The stages that fit an ODE or a PDE to its raw samples."""

from collections.abc import Callable
from typing import Any

from lightning_modules.fields.system import Model
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.stages.base import REFIT, SolveStage, Stage, Standing
from lightning_modules.structure.shooting import shoot, window_lengths
from lightning_modules.thresholds import UNSEEN_WORTH

Solver = Callable[[Standing], tuple[Model, float]]


def shooting_stage(study: OrdinaryStudy, name: str, network: bool = False, **rules: Any) -> Stage:
    lengths = window_lengths(study, network)

    def solve(now: Standing) -> tuple[Model, float]:
        fit = shoot(now.study, now.model, lengths[now.epoch], 10)
        return fit.model, fit.mean

    if study.structure.domain:  # smoothed validation data share the bias that it removes
        return SolveStage(name=name, solve=solve, leeway=UNSEEN_WORTH, **rules)
    rules = {"goal": study.options["threshold"]} | rules
    return SolveStage(name=name, solve=solve, epochs=len(lengths), patience=2, **rules)


def refit_stages(study: OrdinaryStudy, goal: float, matched: dict[str, Solver]) -> list[Stage]:
    """Repeat what gave the best model, now with the validation data too.

    `matched` says how, for the stages that do not shoot.
    """

    def solve(now: Standing) -> tuple[Model, float]:
        if now.winner in matched or (study.structure.domain and now.model.networks):
            return matched.get(now.winner, matched["matching"])(now)
        lengths = window_lengths(study, bool(now.model.networks))
        length = lengths[min(now.best_epoch + now.epoch, len(lengths) - 1)]
        fit = shoot(now.study, now.model, length, 8, whole=True)
        return fit.model, fit.mean

    refit = SolveStage(name=REFIT, solve=solve, epochs=2, leeway=UNSEEN_WORTH, goal=goal)
    return [refit] if study.source.splits.whole is not None else []
