"""Neural fractional differential equations: a field and its order, learnt through the solver."""

import math
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import Trajectories, evenly
from lightning_modules import figures
from lightning_modules.base import FieldModel
from lightning_modules.fields.equation import right_hand_sides
from lightning_modules.fields.field import Field
from lightning_modules.fields.library import USUAL_DEGREE, ordinary_terms
from lightning_modules.fields.tunables import Tunables
from lightning_modules.fitting.profile import Profile
from lightning_modules.fitting.scan import Scan
from lightning_modules.fitting.simulation import LOWEST_ORDER, SimulationFit
from lightning_modules.flows.fractional import FractionalFlow
from lightning_modules.metrics import Score
from lightning_modules.options import INTERPOLATIONS, check
from lightning_modules.stages import fractional
from lightning_modules.stages.base import (
    ALWAYS,
    MUST_EARN_ITS_PLACE,
    REFIT,
    GradientStage,
    SolveStage,
    Stage,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# An interval wider than this says that the data do not determine the order.
UNDETERMINED = 0.1
# Validation trajectories. More would cost more than the fit.
MOST_VALIDATED = 32


class NeuralFDE(FieldModel):
    small_network = (32, 1, "tanh")
    paper_network = (64, 2, "tanh")
    flow: FractionalFlow

    def __init__(
        self,
        field: str = "default",
        loss: Literal["squared", "relative"] = "squared",
        time_input: bool = False,
        order_per_state: bool = False,
        direct: bool | None = None,
        interpolation: Literal["auto", "hold", "linear", "cubic", "quintic"] = "auto",
        method: Literal["trapezoid", "pece"] = "trapezoid",
        start: bool = True,
        finish: bool = True,
        interval: bool = True,
        width: int | None = None,
        depth: int | None = None,
        epochs: int = 2,
        steps: int = 12,
        learning_rate: float = 2e-4,
        learning_rate_decay: float = 0.2,
        weight_decay: float = 0.0,
    ) -> None:
        """A Caputo equation D^α y = f(y, u), with α learnt too.

        Args:
            field: default (sparse polynomial plus network), linear, mlp, or a class path.
            loss: With relative, each residual is weighed by the size of its sample.
            time_input: Give the field the time since the origin as an input.
            order_per_state: Learn one α for each state.
            direct: Let controls reach the states at once, as y = z + c u. Chosen by default.
            interpolation: Of sampled controls.
            method: pece steps on the data's own grid, as published, and needs start and finish off.
            start: Begin with a scan of α that needs no simulation. Without it α starts at 0.99.
            finish: End with Levenberg-Marquardt.
            interval: Find a 95 % interval for α.
            width: Of the network's layers.
            depth: The network's hidden layers.
            epochs: Of the joint stage.
            steps: Of Adam, in an epoch of the joint stage.
            learning_rate: Adam's, at first.
            learning_rate_decay: The share of it that is left in the last epoch.
            weight_decay: Adam's.
        """
        super().__init__()
        self.save_hyperparameters(logger=False)
        check(self.hparams)
        require(
            method == "trapezoid" or not (start or finish or interval),
            "--model.method pece needs --model.start, --model.finish and --model.interval false",
        )
        self._curves: dict[str, list[tuple[float, float]]] = {}

    @property
    def field(self) -> Field:  # type: ignore[override]
        return self.flow.field

    @property
    def alpha(self) -> Tensor:
        """The order: a scalar, or one for each state."""
        return self.flow.order().detach().squeeze(0)

    @property
    def input_names(self) -> list[str]:
        return [
            *self.names.states,
            *self.names.controls,
            *(["t"] if self.hparams["time_input"] else []),
        ]

    def build(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        states, controls, _ = map(len, self.names)
        field = self.make_field(len(self.input_names), states)
        orders = states if self.hparams["order_per_state"] else 1
        self.flow = FractionalFlow(field, orders, controls, self.hparams["time_input"])
        self.flow.to(self.device)

    def prepare(self) -> None:
        data = self.data.observed(whole=True).to(self.device)
        require(not data.grid, "NeuralFDE does not fit fields on a grid; use fnode/file")
        inputs = len(data.names.states) + len(data.names.controls) + self.hparams["time_input"]
        self.build(
            {
                "names": [list(part) for part in data.names],
                "degree": INTERPOLATIONS.get(self.hparams["interpolation"], 3),
                "seed": torch.initial_seed() % 2**31,
                "terms": [term for term in ordinary_terms(inputs) if len(term) <= USUAL_DEGREE],
            }
        )
        # The published recipe keeps the data's own unit of time.
        self.flow.time_scale.fill_(
            data.times[data.times > 0].median() if self.hparams["start"] else 1
        )
        table = self._inputs(data)
        self.field.standardise(table, torch.ones(len(data.names.states)))
        self.field.rate_scale.copy_(self.spread)
        if not self.hparams["start"] and self.field.network is not None:
            self.field.switch_network_on(self.field.rate_scale)

    def _inputs(self, data: Trajectories) -> Tensor:
        """The field's inputs at the samples, with empty cells at their state's mean."""
        columns = [
            torch.where(data.mask, data.states, data.states.nanmean((0, 1))),
            data.control(data.times),
        ]
        columns += (
            [data.times[..., None] / self.flow.time_scale] if self.hparams["time_input"] else []
        )
        return torch.cat(columns, -1)[data.mask.any(-1)]

    def make_validation_set(self) -> Trajectories:
        data = self.data.splits.validation
        return data.take(evenly(len(data), MOST_VALIDATED))

    def problem(self, whole: bool = False) -> SimulationFit:
        whole = whole or not self.hparams["finish"]  # there is then no refit to see the rest
        data = self.interpolated(self.data.observed(whole))
        return SimulationFit(self.flow, data, self.weights_of, self.hparams["method"])

    def plan(self) -> list[Stage]:
        options = self.hparams

        def solving(name: str, solve: Any, **rules: Any) -> Stage:
            return SolveStage(name=name, solve=lambda epoch: solve(self), steps=40, **rules)

        def may_add_network(score: Score) -> bool:
            several = len(self.data.observed(whole=True)) > 1
            return (
                several
                and self.field.network is not None
                and not self.field.uses_network
                and score.error > fractional.NETWORK_FLOOR
            )

        joint = GradientStage(
            name="joint",
            losses=partial(fractional.joint_losses, self),
            steps=options["steps"],
            epochs=options["epochs"],
            rate=options["learning_rate"],
            decay=options["learning_rate_decay"],
        )
        stages: list[Stage] = (
            [solving("start", fractional.start), joint] if options["start"] else [joint]
        )
        if options["finish"]:
            stages.append(solving("finish", fractional.finish, demand=ALWAYS))
            stages.append(
                solving(
                    "network",
                    fractional.network,
                    demand=MUST_EARN_ITS_PLACE,
                    wanted=may_add_network,
                )
            )
            stages.append(solving(REFIT, partial(fractional.finish, whole=True), demand=ALWAYS))
        return stages

    def progress(self) -> dict[str, float]:
        return dict(zip(self._labels("alpha"), self.flow.order().tolist(), strict=True))

    def _labels(self, stem: str) -> list[str]:
        return (
            [f"{stem}/{name}" for name in self.names.states]
            if len(self.flow.order.whole) > 1
            else [stem]
        )

    def extrapolate(self, history: Trajectories, data: Trajectories) -> Tensor:
        return self.flow.extrapolate(history, data)

    @torch.no_grad()
    def conclude(self) -> None:
        data = self.interpolated(self.data.observed(whole=True))
        orders = self.flow.order().tolist()
        lows, highs = [LOWEST_ORDER] * len(orders), [1.0] * len(orders)
        problem = self.problem(whole=True)
        if self.hparams["interval"]:
            weights = deepcopy(self.flow.state_dict())
            fractional.settle_starts(problem)
            problem.correct()
            if math.isfinite(problem.loss()):
                problem.tunables = Tunables(self.field)
                scan = (
                    None
                    if self.field.uses_network or len(orders) > 1
                    else Scan(problem, self.field)
                )
                if self.field.network is not None:
                    fractional.switch_network_on(problem)
                profile = Profile(problem, scan)
                intervals = [profile.interval(index) for index in range(len(orders))]
                lows, highs = (
                    [found.low for found in intervals],
                    [found.high for found in intervals],
                )
                self._curves = {
                    label.replace("alpha", "α").replace("/", " of "): found.curve
                    for label, found in zip(self._labels("alpha"), intervals, strict=True)
                }
            self.flow.load_state_dict(weights)
        self.facts = {
            "alpha": sum(orders) / len(orders),
            "alpha_low": min(lows),
            "alpha_high": max(highs),
        }
        for stem, values in (("alpha", orders), ("alpha_low", lows), ("alpha_high", highs)):
            self.facts |= dict(zip(self._labels(stem), values, strict=True))
        self.facts["network_share"] = self.field.network_share(self._inputs(data))
        self.facts["lone_curve"] = len(data) == 1 and not self.names.controls

    def figures(self) -> dict[str, "Figure"]:
        orders = self.flow.order().tolist()
        return {"alpha/profile": figures.profile(self._curves, orders)} if self._curves else {}

    @property
    def equation(self) -> str:
        flow, names = self.flow, self.input_names
        if self.hparams["time_input"]:
            names[-1] = f"(t/{float(flow.time_scale):.6g})"
        sides = right_hand_sides(self.field, names, flow.time_scale ** -flow.order().detach())
        lines = []
        for name, side, gains in zip(self.names.states, sides, flow.direct.tolist(), strict=True):
            direct = "".join(
                f" {'-' if c > 0 else '+'} {abs(c):.6g} {u}"
                for c, u in zip(gains, self.names.controls, strict=True)
                if c
            )
            lines.append(f"D^α {f'({name}{direct})' if direct else name} = {side}")
        return "\n".join(lines)

    def summary(self) -> list[str]:
        lines, interval = self.equation.splitlines(), self.hparams["interval"]
        for keys in zip(*map(self._labels, ("alpha", "alpha_low", "alpha_high")), strict=True):
            alpha, low, high = (self.facts[key] for key in keys)
            symbol = keys[0].replace("alpha", "α").replace("/", " of ")
            if not interval:
                lines.append(f"{symbol} = {alpha:.4f}. No interval was sought for it.")
                continue
            lines.append(f"{symbol} = {alpha:.4f}, with the 95 % interval [{low:.4f}, {high:.4f}].")
            if high - low > UNDETERMINED:
                lines.append(
                    f"The data do not determine {symbol}: "
                    "each order in the interval has a field that fits. "
                    "More initial states would narrow it."
                )
            elif high == 1:
                lines.append(
                    "The data show no memory: an ordinary differential equation fits them as well."
                )
        if self.facts["lone_curve"] and interval:
            lines.append(
                "This α assumes the simplest field that fits, "
                "since one curve can suit almost any order."
            )
        return lines
