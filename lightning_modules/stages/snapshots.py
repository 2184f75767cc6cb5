"""The stage that fits a PDE to its raw snapshots."""

from functools import partial

from lightning_modules.fields.system import Model
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.stages.base import SolveStage, Stage, Standing
from lightning_modules.structure.snapshots import by_shooting
from lightning_modules.thresholds import NOISY, TINY, UNSEEN_WORTH


def snapshot_stage(study: PartialStudy) -> Stage:
    def wanted(now: Standing) -> bool:
        error = now.best_score.error
        if not (study.options["finish"] and now.winner) or error <= study.options["threshold"]:
            return False
        return error > TINY or bool(study.domain.walls) or now.study.roughness > NOISY

    def solve(now: Standing, whole: bool = False) -> tuple[Model, float]:
        fit = by_shooting(now.study, now.model, whole)
        return fit.model, fit.mean

    return SolveStage(
        name="shooting",
        solve=solve,
        wanted=wanted,
        # Smoothed validation data share the bias that shooting removes.
        leeway=UNSEEN_WORTH if study.has_noise else 1.0,
        refit=partial(solve, whole=True),
    )
