"""What FNODE and NeuralODE share: a field of first order in time, and its flow."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from datamodules.targets import Derivative, Targets
from datamodules.trajectories import Trajectories
from lightning_modules.base import FieldModel
from lightning_modules.fields.equation import right_hand_sides
from lightning_modules.fields.field import Field
from lightning_modules.fitting.history import FEWEST_TO_JUDGE
from lightning_modules.fitting.matching import Samples
from lightning_modules.flows.base import Flow
from lightning_modules.flows.ordinary import OrdinaryFlow
from lightning_modules.flows.partial import PartialFlow, partial_validation
from lightning_modules.metrics import NOISE, Score
from lightning_modules.options import INTERPOLATIONS, for_axes
from lightning_modules.stages import matching, shooting
from lightning_modules.stages.base import MUST_NOT_BREAK, REFIT, SolveStage, Stage
from lightning_modules.structure.ordinary import OrdinarySearch
from lightning_modules.structure.partial import choose_partial
from solvers.spectral.space import Operator, operators

# Validation runs side by side on windows of the trajectories, each after some history.
FEWEST_WINDOWS, MOST_WINDOWS = 8, 128
MOST_HISTORY = 32
# Longer windows pin the field down better than noisy validation can show, so they may score this
# much worse.
LONGER_WINDOWS = 0.02


class FirstOrderModel(FieldModel):
    small_network = (24, 2, "tanh")
    paper_network = (64, 3, "silu")
    flow: Flow

    @property
    def threshold(self) -> float:
        return self.hparams["threshold"]

    @torch.no_grad()
    def prepare(self) -> None:
        if self.data.observed().grid:
            choose_partial(self)
        else:
            OrdinarySearch(self).run()

    def adopt(self, structure: dict[str, Any]) -> None:
        """Build the model with this structure, and scale it to the training data."""
        data = self.data.observed()
        self.build(
            {"names": [list(part) for part in data.names], "seed": torch.initial_seed() % 2**31}
            | structure
        )
        vars(self).pop("validation_set", None)
        inputs, rates, *_ = self.flow.samples(self.targets())
        size = rates.square().mean(0).sqrt()
        self.field.standardise(inputs, size)
        slowest = self.field.spread[: len(size)] / float(data.times.max())
        self.field.rate_scale.copy_(torch.where(size > 1e-9 * slowest, size, slowest))

    def build(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.field = self.make_field(
            len(self.input_names), len(self.names.states) * (1 + spec["hidden"])
        )
        self.flow = self.flow_of(self.field)
        self.flow.error = spec.get("error", 0.0)

    def flow_of(self, field: Field) -> Flow:
        if self.names.space:
            return PartialFlow(
                field,
                self._operators,
                self.spec["periods"],
                self.spec["band"],
                self.spec["modes"],
                weak=not self.hparams["all_inputs"],
            )
        return OrdinaryFlow(field, self.spec["hidden"])

    @property
    def _operators(self) -> list[Operator]:
        return operators(len(self.names.space), self.spec["order"]) if self.names.space else []

    @property
    def input_names(self) -> list[str]:
        """States, hidden states, controls, and then each operator on each state."""
        states, controls, space = self.names
        chain = [name + "'" * order for order in range(1 + self.spec["hidden"]) for name in states]
        return [
            *chain,
            *controls,
            *(op.label(name, space) for op in self._operators for name in states),
        ]

    def derivative(self) -> Derivative:
        cutoff = for_axes(self.hparams.get("cutoff"), len(self.names.space))
        scheme = self.hparams.get("derivative", "fourier")
        return Derivative(scheme, cutoff, self.spec["degree"], self.spec["hidden"])

    def targets(self, whole: bool = False) -> Targets:
        return self.data.targets(self.derivative(), whole)

    def roughness(self) -> float:
        """The squared error of a sample predicted from its neighbours, over the variance."""
        return float((self.targets().error / self.spread).square().mean())

    def samples(self, whole: bool = False) -> Samples:
        samples = self.flow.samples(self.targets(whole))
        if self.hparams["loss"] == "squared":
            return samples
        weights = self.weights_of(samples.inputs[:, : len(self.spread)]) * self.spread
        weights = weights.repeat(1, 1 + self.spec["hidden"])
        return samples._replace(weights=samples.weights * weights / weights.mean(0))

    def make_validation_set(self) -> Trajectories:
        data = self.data.splits.validation
        if data.grid:
            return partial_validation(self.interpolated(data), self.derivative(), self.spec["band"])
        window = self.spec["window"]
        history = min(MOST_HISTORY, int(data.lengths.max()) // 8)
        history = (
            history
            if history > FEWEST_TO_JUDGE and not self.data.noiseless
            else 1 + 2 * self.spec["hidden"]
        )
        first = (data.context - history).clamp(min=0)
        scored = data.lengths - first
        # Few windows would reward a model that happens to suit their starts, so these are
        # staggered.
        copies = -(-FEWEST_WINDOWS // int((-(-scored // window)).sum()))
        rows = torch.arange(len(data)).repeat_interleave(copies)
        delay = (
            torch.arange(copies).repeat(len(data)) * scored[rows].clamp(max=window) // (2 * copies)
        )
        windows = data.take(rows).windows(
            window + history, history, MOST_WINDOWS, first[rows] + delay
        )
        return windows if len(windows) else data

    def note_best(self, score: Score) -> None:
        self.flow.error = self.spec["error"] = (
            min(1.0, score.error * max(0.0, 1 - score.whiteness / NOISE)) ** 0.5
        )

    def least_squares_stage(self) -> Stage:
        return SolveStage(
            name="least squares",
            solve=lambda epoch: matching.least_squares(self),
            steps=1,
            augmented=True,
        )

    def shooting_stage(
        self, name: str, wanted: Callable[[Score], bool], network: bool = False, **rules: Any
    ) -> Stage:
        lengths = shooting.window_lengths(self, network)
        rules.setdefault("goal", self.threshold)
        return SolveStage(
            name=name,
            solve=lambda epoch: shooting.shoot(self, lengths[epoch], 10),
            wanted=wanted,
            steps=20,
            epochs=len(lengths),
            patience=2,
            leeway=LONGER_WINDOWS,
            **rules,
        )

    def refit_stages(self, goal: float) -> list[Stage]:
        """Repeat what gave the best model, now with the validation data too."""

        def solve(epoch: int) -> Iterator[float]:
            if self.schedule.winner == "least squares":
                return matching.least_squares(self, whole=True)
            if self.schedule.winner in ("matching", "second-order matching"):
                return matching.second_order(self, epoch, 8, whole=True)
            if self.names.space:
                return shooting.shoot_fields(self, whole=True)
            lengths = shooting.window_lengths(self, self.field.uses_network)
            return shooting.shoot(
                self,
                lengths[min(self.schedule.best_epoch + epoch, len(lengths) - 1)],
                8,
                whole=True,
            )

        refit = SolveStage(
            name=REFIT,
            solve=solve,
            steps=20,
            epochs=2,
            leeway=LONGER_WINDOWS,
            demand=MUST_NOT_BREAK,
            goal=goal,
        )
        return [refit] if self.data.splits.whole is not None else []

    def extrapolate(self, history: Trajectories, data: Trajectories) -> Tensor:
        flow = self.flow.on(data)
        last, lengths = history.lengths - 1, data.lengths
        rows = torch.arange(len(data), device=last.device)
        ahead = (last[:, None] + data.index[:, : int((lengths - last).max())]).minimum(
            lengths[:, None] - 1
        )
        paths = flow.rollout(flow.start(history), data.times.gather(1, ahead), data.control)
        since = (data.index - last[:, None]).clamp(0, ahead.shape[1] - 1)
        states = paths[rows[:, None], since, ..., : data.states.shape[-1]]
        return states.masked_fill_(data.per_sample(data.index < last[:, None]), torch.nan)

    def conclude(self) -> None:
        whole = self.schedule.winner == REFIT
        targets = self.targets(whole)
        self.facts["network_share"] = self.field.network_share(self.samples(whole).inputs)
        if "cutoff" in self.hparams:
            self.facts |= {
                "samples": targets.samples,
                "cutoffs": (targets.band * targets.samples / 2).round().long().tolist(),
            }

    @property
    def equation(self) -> str:
        pairs = zip(self.input_names, right_hand_sides(self.field, self.input_names), strict=False)
        return "\n".join(f"d{name}/dt = {side}" for name, side in pairs)

    def summary(self) -> list[str]:
        names, lines = self.input_names, self.equation.splitlines()
        if "γ[" in self.equation:
            lines.append("γ[s] is the stream function: Δγ = −s.")
        if "cutoffs" in self.facts:
            each = ", ".join(
                f"{k} for {name}"
                for k, name in zip(self.facts["cutoffs"], self.names.states, strict=True)
            )
            lines.append(
                f"Cutoff K in time: {each}, of N = {self.facts['samples']} samples "
                "(--model.cutoff)."
            )
        if self.names.space:
            lines.append(
                f"Modes in space that the data excite: {self.spec['band']}; in roll-outs: "
                f"{self.spec['modes']}."
            )
        if self.field.angles:
            lines.append(
                f"Angles: {', '.join(names[k] for k in self.field.angles)} (--model.angles)."
            )
        if self.spec["hidden"]:
            lines.append(
                f"Hidden states: {self.spec['hidden']} time derivative(s) of each state "
                "(--model.hidden)."
            )
        if self.spec["degree"] != INTERPOLATIONS["cubic"]:
            name = next(name for name, k in INTERPOLATIONS.items() if k == self.spec["degree"])
            lines.append(f"Controls between samples: {name} (--model.interpolation).")
        return lines
