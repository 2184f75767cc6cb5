"""What the schedule asks of a stage, and the two kinds of stage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_modules.metrics import Score

# A stage's result is kept if its validation error is below this many times the best so far.
MUST_IMPROVE = 1.0
MUST_EARN_ITS_PLACE = 0.85  # for a network, which extrapolates worse than the polynomial alone
MUST_NOT_HARM = 1.1  # for one that is sounder in itself, where noise blurs the comparison
MUST_NOT_BREAK = 2.0  # for one whose worth validation cannot see, as the refit on its data
ALWAYS = math.inf

REFIT = "refit on all data"


@dataclass(kw_only=True)
class Stage(ABC):
    """Attributes:
    wanted: Whether to run, given the score of the best model so far.
    begin: Changes values of the model before the first epoch.
    demand: See `MUST_IMPROVE`.
    beyond_noise: The demand is on the part of the error that is not noise.
    continues: It goes on from the last stage's result, even if that was not kept.
    patience: Epochs without a better score after which the stage ends.
    leeway: The share by which an epoch may score worse than the one before, and still replace it.
    goal: A score at which the stage ends.
    augmented: Its targets gain from Algorithm 1, after which it runs again.
    diverged: A roll-out of its training has failed in this epoch.
    """

    name: str
    steps: int
    epochs: int = 1
    wanted: Callable[[Score], bool] = lambda score: True
    begin: Callable[[], None] = lambda: None
    demand: float = MUST_IMPROVE
    beyond_noise: bool = False
    continues: bool = False
    patience: int = 1_000_000
    leeway: float = 0.0
    goal: float = 0.0
    augmented: bool = False
    diverged: bool = field(default=False, init=False)

    def bar(self, best: Score, has_network: bool) -> float:
        """The error below which the stage's result replaces the best so far."""
        demand = max(self.demand, MUST_IMPROVE) if has_network else self.demand
        if self.beyond_noise:
            demand = 1 - (1 - demand) * max(0.1, 1 - best.whiteness)
        return math.inf if demand == ALWAYS else max(demand * best.error, self.goal)

    def learning_rate(self, epoch: int) -> float:
        return 0.0

    @abstractmethod
    def start_epoch(self, epoch: int, generator: torch.Generator) -> None:
        """`generator` is seeded from the epoch, so that a resumed fit draws the same batches."""

    @abstractmethod
    def step(self, index: int) -> Tensor | float:
        """A loss for Adam to lower, or the plain value of one that the stage has lowered itself."""


@dataclass(kw_only=True)
class GradientStage(Stage):
    """Adam on `losses(generator)`, at a rate that falls along a cosine to `rate × decay`.

    The losses end only if the solver fails.
    """

    losses: Callable[[torch.Generator], Iterator[Tensor]]
    rate: float
    decay: float = 0.01
    _losses: Iterator[Tensor] = field(init=False)

    def learning_rate(self, epoch: int) -> float:
        fall = (1 + math.cos(math.pi * epoch / max(1, self.epochs - 1))) / 2
        return self.rate * (self.decay + (1 - self.decay) * fall)

    def start_epoch(self, epoch: int, generator: torch.Generator) -> None:
        self._losses, self.diverged = self.losses(generator), False

    def step(self, index: int) -> Tensor | float:
        loss = next(self._losses, None)
        self.diverged = loss is None
        return math.nan if loss is None else loss


@dataclass(kw_only=True)
class SolveStage(Stage):
    """Each epoch runs `solve(epoch)` to its end. It yields a loss whenever it has moved."""

    solve: Callable[[int], Iterator[float]]
    _losses: Iterator[float] = field(init=False)
    _loss: float = math.nan

    def start_epoch(self, epoch: int, generator: torch.Generator) -> None:
        self._losses, self._loss = self.solve(epoch), math.nan

    @torch.no_grad()
    def step(self, index: int) -> float:
        for self._loss in self._losses:  # noqa: B020
            if index < self.steps - 1:
                break
        return self._loss
