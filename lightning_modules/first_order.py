"""What FNODE and NeuralODE share: a field of first order in time, and its flow."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from datamodules.targets import Derivative, Targets
from datamodules.trajectories import Trajectories
from lightning_modules.base import INTERPOLATIONS, FieldModel, for_axes
from lightning_modules.fields.equation import right_hand_sides
from lightning_modules.fields.library import ordinary_terms
from lightning_modules.fitting.history import FEWEST_TO_JUDGE
from lightning_modules.fitting.matching import Samples
from lightning_modules.flows.base import Flow
from lightning_modules.flows.ordinary import OrdinaryFlow
from lightning_modules.metrics import Score
from lightning_modules.stages import matching, shooting
from lightning_modules.stages.base import MUST_NOT_BREAK, SolveStage, Stage
from lightning_modules.structure import choose_structure

# Validation runs side by side on stretches of up to this many samples, after some history.
VALIDATION_WINDOW = 200
FEWEST_WINDOWS, MOST_WINDOWS = 8, 128
MOST_HISTORY = 32
# The history that `test` gives a model with hidden states, unless it is told otherwise.
HIDDEN_HISTORY = 50


class FirstOrderModel(FieldModel):
    small_network = (24, 2, "tanh")
    paper_network = (64, 3, "silu")
    flow: Flow

    @property
    def threshold(self) -> float:
        return self.hparams["threshold"]

    def prepare(self) -> None:
        choose_structure(self)

    def adopt(self, hidden: int, degree: int) -> None:
        """Build the model with this structure, and scale it to the training data."""
        data = self.data.observed()
        self.build(
            {
                "names": [list(part) for part in data.names],
                "hidden": hidden,
                "degree": degree,
                "history": HIDDEN_HISTORY if hidden else 1,
                "seed": torch.initial_seed() % 2**31,
                "terms": ordinary_terms(len(data.names.states) * (1 + hidden) + len(data.names.controls)),
            }
        )
        inputs, rates, _ = self.flow.samples(self.targets())
        size = rates.square().mean(0).sqrt()
        self.field.standardise(inputs, size)
        still = size * float(data.times.max()) <= 1e-9 * self.field.spread[: len(size)]
        self.field.rate_scale[still] = self.field.spread[: len(size)][still] / float(data.times.max())

    def build(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        outputs = len(self.names.states) * (1 + spec["hidden"])
        self.field = self.make_field(outputs + len(self.names.controls), outputs, spec["terms"])
        self.flow = OrdinaryFlow(self.field, spec["hidden"])

    @property
    def input_names(self) -> list[str]:
        states = [name + "'" * order for order in range(1 + self.spec["hidden"]) for name in self.names.states]
        return [*states, *self.names.controls]

    def derivative(self) -> Derivative:
        cutoff = for_axes(self.hparams.get("cutoff"), len(self.names.space))
        scheme = self.hparams.get("derivative", "fourier")
        return Derivative(scheme, cutoff, self.spec["degree"], self.spec["hidden"])

    def targets(self, whole: bool = False) -> Targets:
        return self.data.targets(self.derivative(), whole)

    def samples(self, whole: bool = False) -> Samples:
        samples = Samples(*(part.to(self.device) for part in self.flow.samples(self.targets(whole))))
        if self.hparams["loss"] == "squared":
            return samples
        weights = self.weights_of(samples.inputs[:, : len(self.spread)]) * self.spread
        weights = weights.repeat(1, 1 + self.spec["hidden"])
        return samples._replace(weights=samples.weights * weights / weights.mean(0))

    def make_validation_set(self) -> Trajectories:
        data = self.data.splits.validation
        history = min(MOST_HISTORY, int(data.lengths.max()) // 8)
        history = history if history > FEWEST_TO_JUDGE else 1 + 2 * self.spec["hidden"]
        first = (data.context - history).clamp(min=0)
        scored = data.lengths - first
        # Few windows would reward a model that happens to suit their starts, so these are staggered.
        copies = -(-FEWEST_WINDOWS // int((-(-scored // VALIDATION_WINDOW)).sum()))
        rows = torch.arange(len(data)).repeat_interleave(copies)
        delay = torch.arange(copies).repeat(len(data)) * scored[rows].clamp(max=VALIDATION_WINDOW) // (2 * copies)
        windows = data.take(rows).windows(VALIDATION_WINDOW + history, history, MOST_WINDOWS, first[rows] + delay)
        return windows if len(windows) else data

    def least_squares_stage(self) -> Stage:
        return SolveStage(name="least squares", solve=lambda epoch: matching.least_squares(self), steps=1, augmented=True)

    def shooting_stage(self, name: str, wanted: Callable[[Score], bool], **rules: Any) -> Stage:
        return SolveStage(
            name=name,
            solve=lambda epoch: shooting.shoot(self, shooting.WINDOWS[epoch], 10),
            wanted=wanted,
            steps=20,
            epochs=len(shooting.WINDOWS),
            patience=2,
            **{"goal": self.threshold} | rules,
        )

    def refit_stages(self, goal: float) -> list[Stage]:
        """Repeat what gave the best model with the validation data too, where they are to be used."""

        def solve(epoch: int) -> Iterator[float]:
            if self.schedule.kept("least squares"):
                return matching.least_squares(self, whole=True)
            if self.schedule.kept("matching"):
                return matching.second_order(self, epoch, 8, whole=True)
            return shooting.shoot(self, shooting.WINDOWS[1 + epoch], 6, whole=True)

        refit = SolveStage(name="refit on all data", solve=solve, steps=20, epochs=2, demand=MUST_NOT_BREAK, goal=goal)
        return [refit] if self.data.splits.whole is not None else []

    def extrapolate(self, history: Trajectories, data: Trajectories) -> Tensor:
        last, lengths = history.lengths - 1, data.lengths
        rows = torch.arange(len(data), device=last.device)
        ahead = (last[:, None] + data.index[:, : int((lengths - last).max())]).minimum(lengths[:, None] - 1)
        paths = self.flow.rollout(self.flow.start(history), data.times.gather(1, ahead), data.control)
        since = (data.index - last[:, None]).clamp(0, ahead.shape[1] - 1)
        states = paths[rows[:, None], since, ..., : data.states.shape[-1]]
        return states.masked_fill_(data.per_sample(data.index < last[:, None]), torch.nan)

    def conclude(self) -> None:
        inputs = self.samples().inputs
        self.facts["network_share"] = self.field.network_share(inputs)

    def summary(self) -> list[str]:
        names = self.input_names
        sides = right_hand_sides(self.field, names)
        lines = [f"d{name}/dt = {side}" for name, side in zip(names, sides, strict=False)]
        if self.spec["hidden"]:
            lines.append(f"Hidden states: {self.spec['hidden']} time derivative(s) of each state (--model.hidden).")
        if self.spec["degree"] != INTERPOLATIONS["cubic"]:
            name = next(name for name, k in INTERPOLATIONS.items() if k == self.spec["degree"])
            lines.append(f"Controls between samples: {name} (--model.interpolation).")
        return lines
