"""A study: the data of one fit under one structure, and all that follows from them alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from datamodules import ranks
from datamodules.base import TrajectoryData
from datamodules.cleaning import Limit, Wrap, at_limits
from datamodules.trajectories import Trajectories
from lightning_modules.fields.library import Library
from lightning_modules.fields.system import Domain, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.judge import Score, Trial
from lightning_modules.fitting.metrics import predicted_part, score_of
from lightning_modules.fitting.noise import Growth, levels
from lightning_modules.flows.ordinary import LOOSEST, tolerance_for

T = TypeVar("T")


class Structure(NamedTuple):
    """The choices that are made before any stage.

    Attributes:
        hidden: Time derivatives of each measured state that are states too.
        degree: Of the interpolation of sampled controls.
        angles: The states whose sines and cosines are candidates.
        seen: The inputs, and then those sines and cosines, that terms and a network may use.
        window: Samples in a validation roll-out.
        noisy: Noise leaves the derivatives of no use to a network.
        history: The samples that a forecast starts from, where the user has named none.
        wraps, limits: The angles that the data give within one turn, and the sensors' limits.
    """

    seed: int = 0
    hidden: int = 0
    degree: int = 3
    angles: tuple[int, ...] = ()
    seen: tuple[int, ...] | None = None
    window: int = 200
    noisy: bool = False
    history: int = 1
    domain: Domain | None = None
    wraps: tuple[Wrap, ...] = ()
    limits: tuple[Limit, ...] = ()


def with_start(data: Trajectories, history: int) -> Trajectories:
    """With `history` samples where there are none, and on until each state has been seen.

    A trajectory that never shows a state is all history, unless none of them shows it.
    """
    if data.grid:
        return data
    mask = data.mask
    shown = mask.any(1)
    first = torch.where(shown, mask.int().argmax(1) + 1, data.lengths[:, None] * shown.any(0))
    wanted = torch.where(data.context == 0, (data.lengths // 2).clamp(max=history), data.context)
    needed = first.amax(-1).maximum(wanted)
    if bool((needed >= data.lengths).all()):
        needed = wanted
    return replace(data, context=torch.where(needed > 1, needed, data.context))


@dataclass(frozen=True, eq=False)
class Study(ABC):
    """`options` are the model's. `memo` is shared with the studies that are made from this one."""

    source: TrajectoryData
    options: Mapping[str, Any]
    structure: Structure
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @abstractmethod
    def make_library(self) -> Library: ...

    @abstractmethod
    def make_validation(self) -> Trajectories: ...

    @abstractmethod
    def layers(self, inputs: int) -> tuple[str, Sequence[int]]:
        """A built-in network's activation and hidden sizes."""

    def where(self, **changes: Any) -> Self:
        return replace(self, structure=self.structure._replace(**changes))

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    @property
    def library(self) -> Library:
        return self.remembered(("library", self.structure), self.make_library)

    @cached_property
    def validation(self) -> Trajectories:
        """No history holds a sample at a sensor's limit, which would give a wrong start."""
        data = self.make_validation()
        if not self.structure.limits:
            return with_start(data, self.structure.history)
        saturated = at_limits(data, self.structure.limits) != 0
        masked = replace(data, states=data.states.masked_fill(saturated, torch.nan))
        masked = with_start(masked, self.structure.history)
        scored = data.per_sample(data.index >= masked.context.clamp(min=1)[:, None])
        return replace(masked, states=data.states.where(scored, masked.states))

    @property
    def has_terms(self) -> bool:
        return self.options["field"] in ("default", "linear")

    @property
    def has_network(self) -> bool:
        return self.options["field"] != "linear"

    def observed(self, whole: bool = False, saturated: bool = False) -> Trajectories:
        data = self.source.observed(whole, saturated)
        return replace(data, control=data.control.with_degree(self.structure.degree))

    def weights(self, model: Model, states: np.ndarray) -> np.ndarray:
        """What multiplies the error in each of these samples, under the chosen loss."""
        spread = np.array(model.system.output_spread)
        if self.options["loss"] == "relative":
            return 1 / np.fmax(abs(states), spread / 1000)  # a zero must not take all the weight
        if self.options["loss"] == "plain":
            return np.broadcast_to(np.square(spread).mean() ** -0.5, states.shape)
        if self.growth is None:
            return np.broadcast_to(1 / spread, states.shape)
        return 1 / (spread * self.growth.with_misfit(levels(states)))

    @property
    def growth(self) -> Growth | None:
        return self.remembered("growth", lambda: Growth.of(self.source.observed(whole=True)))

    def whole_fit(self, model: Model) -> Fit | None:
        """The model's simulation of all data from fitted starts, for its parameters' intervals."""
        return None

    def with_network(self, model: Model, gain: np.ndarray) -> Model:
        kind, hidden = self.layers(len(self.library.arguments))
        if self.options["field"] not in ("default", "mlp"):
            kind = self.options["field"]
            hidden = ()
        return self.library.with_network(model, kind, hidden, gain, self.structure.seed)

    def validated(self, model: Model) -> tuple[Score, Tensor]:
        """The score, which is the same in every process, and the forecasts behind it."""
        known = self._latest
        if model not in known:
            tolerance = LOOSEST / 10
            score, predicted = self._validate(model, tolerance)
            tight = tolerance_for(score.error**0.5)
            if 10 * tight < tolerance and not (model.system.domain or model.system.orders):
                score, predicted = self._validate(model, tight)
            known[model] = score, predicted
            if len(known) > 8:
                del known[next(iter(known))]
        return known[model]

    @property
    def _latest(self) -> dict[Model, tuple[Score, Tensor]]:
        key = ("scores", self.structure.hidden, self.structure.window, self.structure.history)
        return self.remembered(key, dict)

    def _validate(self, model: Model, tolerance: float) -> tuple[Score, Tensor]:
        data = self.validation
        parts = ranks.divided(
            lambda rows: forecast(model, data.take(rows), tolerance, self.source.device),
            ranks.blocks(len(data)),
        )
        predicted = torch.cat([*parts])
        weights = self.weights(model, data.states.numpy())
        shown = predicted
        if self.structure.limits:  # such a sample says only that the state was there or beyond
            beyond = at_limits(data, self.structure.limits) * (predicted - data.states) > 0
            shown = predicted.where(~(beyond & predicted.isfinite()), data.states)
        return score_of(shown.numpy(), predicted_part(data, model), weights), predicted

    def drifts(self, new: Trial, old: Trial) -> bool:
        """Whether `new` strays in runs that are longer than validation's, where `old` does not."""
        return False

    def trial(self, model: Model) -> Trial:
        return Trial(model, self.validated(model)[0])
