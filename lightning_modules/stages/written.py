"""The stages that fit a user's own equations."""

import math

from lightning_modules.fields.system import Model
from lightning_modules.fitting.written import WrittenStudy
from lightning_modules.stages.base import REFIT, SolveStage, Stage
from lightning_modules.structure.written import SEARCHED, fitted, polished


def written_stages(study: WrittenStudy, given: Model | None) -> list[Stage]:
    """The equations are the user's, so held-out data score them and choose nothing."""
    study.memo["given"] = given
    study.rungs(most=SEARCHED)  # which refuses a mistake before anything runs
    whole = study.source.splits.whole is not None and study.options.get("refit", True)
    return [
        SolveStage(name="equations", solve=lambda now: fitted(now.study)),
        SolveStage(
            name=REFIT if whole else "all training data",
            solve=lambda now: polished(now.study, now.best, whole),
            leeway=math.inf,
        ),
    ]
