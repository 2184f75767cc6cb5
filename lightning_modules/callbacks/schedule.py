"""The one owner of a fit's stage, patience, best model and stopping."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules import ranks
from datamodules.errors import require
from lightning_modules.fields.plain import from_plain, to_plain
from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.judge import Score, Trial
from lightning_modules.fitting.study import Study
from lightning_modules.stages.base import REFIT, GradientStage, SolveStage, Stage, Standing
from lightning_modules.thresholds import WHITE


class Schedule(Callback):
    """Decides at the end of each epoch, from a score that is the same in every process.

    Going back is keeping the older model. `deliver` is given the best one at the end.

    Attributes:
        waiting: The stage has ended, and the augmentation callback is to say what follows.
        record: A name, a score and whether the result was kept, for each stage that has run.
        unfitted: The best model before the refit, once that has replaced it.
        vector: What Adam moves in this epoch, if anything.
    """

    now: Standing

    def __init__(self, deliver: Callable[[Standing], None], augmenting: bool = False) -> None:
        self.stages: list[Stage] = []
        self.index = -1
        self.suffix = ""
        self.waiting = False
        self.record: list[tuple[str, float, bool]] = []
        self.unfitted: Model | None = None
        self.vector: Tensor | None = None
        self._deliver = deliver
        self._augmenting = augmenting
        self._stale = 0
        self._failed = False
        # The stage's best trial, its epoch, and the stage's least error.
        self._leader: tuple[Trial, int, float] | None = None
        self._begun = -1  # the Trainer's epoch that has been prepared
        self._losses: Iterator[Tensor] = iter(())
        self._trained: Callable[[], Model] | None = None  # if Adam has moved since `now`

    @property
    def stage(self) -> Stage:
        return self.stages[min(self.index, len(self.stages) - 1)]

    @property
    def epoch(self) -> int:
        return self.now.epoch

    @property
    def finished(self) -> bool:
        return self.index >= len(self.stages)

    @property
    def deliverable(self) -> bool:
        return bool(self.now.winner) and self.now.best_score.diverged < 1

    @property
    def model(self) -> Model:
        """The latest."""
        if self._trained is not None:
            self.now = self.now._replace(model=self._trained())
            self._trained = None
        return self.now.model

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def start(self, study: Study, stages: list[Stage]) -> None:
        """Enter the first stage, unless a checkpoint has said where we are."""
        self.stages = stages
        if self.index < 0:
            self.now = Standing(study, study.library.blank, Score(), study.library.blank, Score())
            self.advance()
        self.now = self.now._replace(study=study)
        study.source.steps = self.stage.steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = trainer.should_stop or self.finished

    def step(self) -> Tensor | float:
        """A loss for Adam to lower, or the plain value of one that the stage has lowered itself."""
        stage = self.stage
        fresh = self._begun != self._trainer.current_epoch
        self._begun = self._trainer.current_epoch  # also after a resume in the middle of an epoch
        if fresh and not self.finished and isinstance(stage, GradientStage):
            self._prepare_adam(stage)
        if fresh and not self.finished and isinstance(stage, SolveStage):
            model, loss = stage.solve(self.now)
            self.now = self.now._replace(model=model)
            return loss
        if self.vector is None:
            return math.nan
        found = next(self._losses, None)
        self._trained = self._result
        self._failed = found is None
        return math.nan if found is None else found

    def _prepare_adam(self, stage: GradientStage) -> None:
        """Give the optimiser the stage's own vector, so that it touches nothing else."""
        trainer = self._trainer
        (optimizer,) = trainer.optimizers
        seed = self.now.study.structure.seed + 1_000_003 * self._begun + 1009 * trainer.global_rank
        objective = stage.objective(self.now, torch.Generator().manual_seed(seed))
        vector = torch.tensor(objective.start, device=self.now.study.source.device).requires_grad_()
        (group,) = optimizer.param_groups
        moments = [*optimizer.state.values()]
        optimizer.state.clear()
        if self.epoch and moments and moments[0]:
            optimizer.state[vector] = moments[0]
        group["params"] = [vector]
        group["lr"] = stage.learning_rate(self.epoch)
        self.vector = vector
        self._losses = objective.losses(vector)
        self._result = lambda: objective.model(vector.detach().cpu().numpy().copy())

    def scored(self) -> Trial:
        if np.isfinite(self.model.parameters.flat.values).all():
            return self.now.study.trial(self.model)
        return Trial(self.model, Score(diverged=1.0))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.finished:
            return
        stage = self.stage
        trial = self.scored()
        finite = bool(np.isfinite(trial.model.parameters.flat.values).all())
        broken = any(ranks.gathered(self._failed or not finite))
        self.vector = None
        self._failed = False
        self._stale += 1
        if broken:
            self._fall_back("diverged" if finite else "turned NaN")
        else:
            self._lead(trial)
        self.now = self.now._replace(score=trial.score, epoch=self.epoch + 1)
        ended = self.epoch >= stage.epochs or self._stale >= stage.patience
        if broken or ended or trial.score.error <= stage.goal:
            self._judge()
            self.waiting = stage.augmented and self._augmenting
            if not self.waiting:
                self.advance()

    def _lead(self, trial: Trial) -> None:
        """A later epoch is the better one, unless held-out data object to it."""
        least = self._leader[2] if self._leader else math.inf
        rival = trial.score._replace(error=least)
        if judge.confirms(trial, Trial(trial.model, rival)):
            self._leader = trial, self.epoch, min(least, trial.score.error)
            if trial.score.error < 0.98 * least or trial.score.whiteness > WHITE:
                self._stale = 0

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Deliver the best so far, also when `max_epochs` or the user has cut the fit short."""
        if not self.finished and not (self._leader or self.now.winner):  # in its first epoch
            self._lead(self.scored())
        if not self.finished and self._leader:
            self._judge()
        require(
            self.now.winner,
            "the fit diverged before it had any model; try a lower --model.learning_rate",
        )
        self.now = self.now._replace(model=self.now.best)
        self._trained = None
        self._deliver(self.now)

    def _fall_back(self, cause: str) -> None:
        back = "; going back to the last good state" if self._leader or self.now.winner else ""
        self._trainer.lightning_module.print(f"The {self.stage.name} stage {cause}{back}.")

    def _judge(self) -> None:
        stage = self.stage
        now = self.now._replace(epoch=0)
        trial, epoch, _ = self._leader or (Trial(now.best, Score()), 0, 0)
        best = Trial(now.best, now.best_score)
        error = trial.score.error
        kept = self._leader is not None and trial.model is not now.best
        kept &= (
            error <= stage.goal < best.score.error
            or judge.confirms(trial, best, stage.leeway)
            or not now.winner
        )
        kept = kept and not (now.winner and now.study.drifts(trial, best))
        if self.deliverable and trial.score.diverged == 1:
            self._fall_back("diverged in validation")
        if kept:
            self.unfitted = best.model if stage.name == REFIT and now.winner else None
            now = now._replace(
                best=trial.model, best_score=trial.score, winner=stage.name, best_epoch=epoch
            )
        self.record.append((stage.name + self.suffix, error, kept))
        self.now = (
            now._replace(model=trial.model, score=trial.score)
            if self._leader or now.winner
            else now
        )
        self._leader = None
        self._stale = 0
        self._trained = None

    def repeat(self, suffix: str) -> None:
        """Run the stage that has just ended again, from its result."""
        self.waiting = False
        self.suffix = suffix

    def advance(self) -> None:
        self.repeat("")
        self.index += 1
        while not self.finished and not self.stage.wanted(self.now):
            self.index += 1
        if self.finished:
            self._trainer.should_stop = True
        if self.now.winner or not self.finished:
            self.now = self.now._replace(
                model=self.now.best if self.finished else self.stage.begin(self.now)
            )
        self.now.study.source.steps = self.stage.steps

    def state_dict(self) -> dict[str, Any]:
        if self.index < 0:
            return {}
        model = self.model
        now = self.now
        leader = self._leader
        return {
            "place": (self.index, self.suffix, self._stale),
            "record": self.record,
            "unfitted": self.unfitted and to_plain(self.unfitted),
            "now": (
                to_plain(model),
                (*now.score,),
                to_plain(now.best),
                (*now.best_score,),
                *now[5:],
            ),
            "leader": leader and (to_plain(leader[0].model), (*leader[0].score,), *leader[1:]),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def trial(model: dict[str, Any], score: tuple) -> Trial:
            return Trial(from_plain(model), Score(*score))

        now = state_dict["now"]
        leader = state_dict["leader"]
        self.index, self.suffix, self._stale = state_dict["place"]
        self.record = state_dict["record"]
        self.unfitted = state_dict["unfitted"] and from_plain(state_dict["unfitted"])
        self.now = Standing(None, *trial(*now[:2]), *trial(*now[2:4]), *now[4:])
        self._leader = leader and (trial(*leader[:2]), *leader[2:])
