"""What FNODE and NeuralODE share: the study of an ODE or a PDE, and the start of its fit."""

import math
from abc import abstractmethod
from functools import partial
from typing import Any

from lightning_modules.base import FieldModel
from lightning_modules.callbacks import fourier_node
from lightning_modules.fields.system import Model
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.fitting.study import Structure
from lightning_modules.fitting.written import WrittenOrdinary, WrittenPartial, WrittenStudy
from lightning_modules.reporting import linear
from lightning_modules.reporting.written import conclusion
from lightning_modules.stages.base import SolveStage, Stage, Standing, given_stage
from lightning_modules.stages.shooting import Solver, refit_stages
from lightning_modules.stages.written import written_stages
from lightning_modules.structure.ordinary import choose_ordinary
from lightning_modules.structure.partial import choose_partial


class FirstOrderModel(FieldModel):
    @abstractmethod
    def later_stages(self, study: OrdinaryStudy) -> list[Stage]:
        """Those between the least squares and the refit."""

    @abstractmethod
    def refit_goal(self) -> float | None:
        """The score at which the refit ends, if there is to be one."""

    def study_of(self, structure: Structure) -> OrdinaryStudy:
        written = self.hparams["equations"] is not None
        kinds = (WrittenOrdinary, WrittenPartial) if written else (OrdinaryStudy, PartialStudy)
        return kinds[bool(self.data.observed().grid)](self.data, self.hparams, structure)

    def plan(
        self, study: OrdinaryStudy, choose: bool, given: Model | None
    ) -> tuple[OrdinaryStudy, list[Stage]]:
        if isinstance(study, WrittenStudy):
            return self._written_plan(study, choose, given)
        found = None
        if choose and isinstance(study, PartialStudy):
            study, found = choose_partial(study.where(seen=None))
        elif choose and given is None:
            study, found = choose_ordinary(study)
        least_squares = SolveStage(
            name="least squares",
            solve=partial(fourier_node.least_squares, found=found),
            wanted=lambda now: study.has_terms,
            augmented=True,
        )
        second_order = partial(fourier_node.second_order, iterations=8, whole=True)
        matched: dict[str, Solver] = {
            "least squares": partial(fourier_node.least_squares, whole=True)
        }
        if self.hparams.get("second_order", True):
            matched |= {"matching": second_order, "second-order matching": second_order}
        else:  # Adam's network stays as it is
            matched["matching"] = lambda now: (now.model, math.nan)
        goal, later = self.refit_goal(), self.later_stages(study)
        own = {stage.name: stage.refit for stage in later if stage.refit}
        refit = [] if goal is None else refit_stages(study, goal, {**matched, **own})
        return study, [given_stage(given), least_squares, *later, *refit]

    def _written_plan(
        self, study: Any, choose: bool, given: Model | None
    ) -> tuple[OrdinaryStudy, list[Stage]]:
        if choose and isinstance(study, WrittenPartial):
            study, _ = choose_partial(study)  # for its modes and walls
        stages = written_stages(study, given)
        if choose and isinstance(study, WrittenOrdinary) and study.untold:
            study = study.where(history=study.history)
        return study, stages

    def conclude(self, now: Standing) -> tuple[dict[str, Any], dict[str, Any]]:
        if isinstance(now.study, WrittenStudy):
            return conclusion(now.study, now.best), {}
        facts: dict[str, Any] = {"lines": [] if now.best.system.domain else linear.lines(now.best)}
        if "cutoff" in self.hparams and not now.best.system.hides_states:
            targets = now.study.targets()
            cutoffs = (targets.band * targets.samples / 2).round().long().tolist()
            facts |= {"samples": targets.samples, "cutoffs": cutoffs}
        return facts, {}
