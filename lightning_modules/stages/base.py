"""What the schedule asks of a stage, and its two kinds. Values go in, and values come out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_modules.fields.system import Model
from lightning_modules.fitting.judge import Score

REFIT = "refit on all data"


class Standing(NamedTuple):
    """Where a fit is.

    Attributes:
        model, score: The latest, which need not have been kept.
        best, best_score: What the fit would deliver now. Before any stage, a blank model.
        winner, best_epoch: The stage that gave it, and the epoch in that.
        epoch: Of the present stage.
    """

    study: Any
    model: Model
    score: Score
    best: Model
    best_score: Score
    winner: str = ""
    best_epoch: int = 0
    epoch: int = 0


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Attributes:
    wanted: Whether to run.
    begin: The model to start from.
    leeway: See `judge.confirms`.
    patience: Epochs without a better score after which the stage ends.
    goal: A score at which it ends.
    augmented: Its targets gain from Algorithm 1, after which it runs again.
        refit: How the refit on all data treats a model that this stage has given.
    """

    name: str
    epochs: int = 1
    steps: int = 1
    wanted: Callable[[Standing], bool] = lambda now: True
    begin: Callable[[Standing], Model] = lambda now: now.best
    leeway: float = 1.0
    patience: float = math.inf
    goal: float = 0.0
    augmented: bool = False
    refit: Callable[[Standing], tuple[Model, float]] | None = None


@dataclass(frozen=True, kw_only=True)
class SolveStage(Stage):
    """An epoch is one call of `solve`, which gives a model and its loss."""

    solve: Callable[[Standing], tuple[Model, float]]


class Objective(NamedTuple):
    """A vector for Adam to move, its losses, and the model that it stands for.

    The losses end only if the solver fails.
    """

    start: np.ndarray
    losses: Callable[[Tensor], Iterator[Tensor]]
    model: Callable[[np.ndarray], Model]


@dataclass(frozen=True, kw_only=True)
class GradientStage(Stage):
    """Adam, at a rate that falls along a cosine to `rate × decay`.

    The generator is seeded from the epoch, so that a resumed fit draws the same batches.
    """

    objective: Callable[[Standing, torch.Generator], Objective]
    rate: float
    decay: float

    def learning_rate(self, epoch: int) -> float:
        fall = (1 + math.cos(math.pi * epoch / max(1, self.epochs - 1))) / 2
        return self.rate * (self.decay + (1 - self.decay) * fall)


def adam_options(options: Any) -> dict[str, Any]:
    """A model's, under the names of a `GradientStage`."""
    rates = {"rate": options["learning_rate"], "decay": options["learning_rate_decay"]}
    return rates | {"steps": options["steps"], "epochs": options["epochs"]}


def given_stage(given: Model | None) -> Stage:
    """Enters the model of a checkpoint, as the one to beat and to go on from."""

    def solve(now: Standing) -> tuple[Model, float]:
        assert given is not None
        own = now.study.library.blank.system
        names = ["controls", "measured", "output_spread", "domain"]
        if (given.system.outputs, len(given.system.states)) == (own.outputs, len(own.states)):
            names += ["states", "centre", "spread"]
        return given.where(**{name: getattr(own, name) for name in names}), math.nan

    return SolveStage(name="given model", solve=solve, wanted=lambda now: given is not None)
