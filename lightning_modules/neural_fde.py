"""Neural fractional differential equations: a field and its order, learnt through the solver."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from datamodules.errors import require
from lightning_modules.base import FieldModel
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.fitting.fractional import FractionalFit, FractionalStudy, settled
from lightning_modules.fitting.study import Structure
from lightning_modules.options import check
from lightning_modules.reporting import figures
from lightning_modules.reporting.order_interval import UNKNOWN, intervals
from lightning_modules.reporting.summary import order_labels
from lightning_modules.stages import joint
from lightning_modules.stages.base import (
    REFIT,
    GradientStage,
    SolveStage,
    Stage,
    Standing,
    adam_options,
    given_stage,
)
from lightning_modules.structure.fractional import finished, network_added, started
from lightning_modules.thresholds import NETWORK_FLOOR


class NeuralFDE(FieldModel):
    fractional = True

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

    @property
    def alpha(self) -> Tensor:
        """The order: a scalar, or one for each state."""
        return torch.tensor(self.fitted.parameters[ORDER].values).squeeze(0)

    def progress(self) -> dict[str, float]:
        orders = self.fitted.parameters[ORDER].values.tolist()
        return dict(zip(order_labels(self.fitted, "alpha"), orders, strict=True))

    def study_of(self, structure: Structure) -> FractionalStudy:
        grid = self.data.observed().grid
        require(not grid, "NeuralFDE does not fit fields on a grid; use fnode/file")
        return FractionalStudy(self.data, self.hparams, structure)

    def plan(
        self, study: FractionalStudy, choose: bool, given: Model | None
    ) -> tuple[FractionalStudy, list[Stage]]:
        options = self.hparams

        def solving(name: str, fitted: Callable[[Model], FractionalFit], **rules: Any) -> Stage:
            def solve(now: Standing) -> tuple[Model, float]:
                fit = fitted(now.model)
                return fit.model, fit.mean

            return SolveStage(name=name, solve=solve, **rules)

        def with_network(model: Model) -> FractionalFit:
            return network_added(study, study.corrected(settled(study.simulation(model))))

        def may_add_network(now: Standing) -> bool:
            several = len(study.observed(whole=True)) > 1
            room = study.has_network and not now.best.networks
            return several and room and now.best_score.error > NETWORK_FLOOR

        stages = [
            given_stage(given),
            solving("start", lambda model: started(study), wanted=lambda now: options["start"]),
            GradientStage(
                name="joint", begin=joint.begin, objective=joint.objective, **adam_options(options)
            ),
        ]
        # The judge has had its word inside a finish, and a record's last stretch tells little.
        finish = [
            solving("finish", lambda model: finished(study, model), leeway=math.inf),
            solving("network", with_network, wanted=may_add_network),
            solving(REFIT, lambda model: finished(study, model, whole=True), leeway=math.inf),
        ]
        return study, stages + finish * options["finish"]

    def conclude(self, now: Standing) -> tuple[dict[str, Any], dict[str, Any]]:
        model, orders = now.best, now.best.parameters[ORDER].values.tolist()
        sought = self.hparams["interval"]
        lows, highs, curves = zip(
            *(intervals(now.study, model) if sought else [UNKNOWN] * len(orders)), strict=True
        )
        facts: dict[str, Any] = {
            "alpha": sum(orders) / len(orders),
            "alpha_low": min(lows),
            "alpha_high": max(highs),
        }
        for stem, values in (("alpha", orders), ("alpha_low", lows), ("alpha_high", highs)):
            facts |= dict(zip(order_labels(model, stem), values, strict=True))
        lone = len(now.study.observed(whole=True)) == 1 and not model.system.controls
        facts |= {"lone_curve": lone, "interval": sought}
        named = dict(zip(order_labels(model, "α", " of "), curves, strict=True))
        return facts, {"alpha/profile": lambda: figures.profile(named, orders)} if all(
            curves
        ) else {}
