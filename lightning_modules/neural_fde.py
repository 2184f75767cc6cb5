"""Neural fractional differential equations: a field and its order, learnt through the solver."""

from typing import Any, Literal

import torch
from torch import Tensor

from datamodules.errors import require
from lightning_modules.base import FieldModel
from lightning_modules.fields.system import Model
from lightning_modules.fitting.diffusing import FractionalFieldStudy
from lightning_modules.fitting.fractional import FractionalStudy
from lightning_modules.fitting.study import Structure, Study
from lightning_modules.fitting.written_fractional import WrittenFractional
from lightning_modules.options import check
from lightning_modules.reporting import figures, memory
from lightning_modules.reporting.order_interval import Interval, field_interval, intervals
from lightning_modules.reporting.written import conclusion
from lightning_modules.stages.base import Stage, Standing, given_stage
from lightning_modules.stages.fractional import contest_of, field_stages, fractional_stages
from lightning_modules.stages.written import written_stages
from lightning_modules.structure.elements import MOST_ELEMENTS
from lightning_modules.structure.geometry import domain_of


class NeuralFDE(FieldModel):
    fractional = True

    def __init__(
        self,
        field: str = "default",
        loss: Literal["squared", "relative", "plain"] = "squared",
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
        epochs: int | None = None,
        steps: int | None = None,
        learning_rate: float | None = None,
        learning_rate_decay: float | None = None,
        weight_decay: float = 0.0,
        elements: int | None = None,
        ordinary: bool = True,
        boundary: str | None = None,
        equations: list[str] | str | None = None,
        parameters: dict[str, float | list[float]] | None = None,
        per_trajectory: list[str] | None = None,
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
            epochs: Of the joint stage. By default 2, or 12 where that stage has to do the work.
            steps: Of Adam, in an epoch. By default 12, or likewise 80.
            learning_rate: Adam's, at first. After a scan its steps are scaled to the error left.
            learning_rate_decay: The share of it that is left in the last epoch.
            weight_decay: Adam's.
            elements: The most linear fractional elements whose sum may be the model, up to 3.
            ordinary: Deliver an ordinary model with hidden states, where that is the better one.
            boundary: What holds at the ends of a field's axes. Found from the data by default.
            equations: Your own, in which ' is D^α, or the path of a file of them.
            parameters: For some of their parameters, a first guess or [low, high].
            per_trajectory: Those of their parameters that differ between trajectories.
        """
        super().__init__()
        self.save_hyperparameters(logger=False)
        check(self.hparams)
        require(
            method == "trapezoid" or not (start or finish or interval),
            "--model.method pece needs --model.start, --model.finish and --model.interval false",
        )
        require(
            elements is None or 1 <= elements <= MOST_ELEMENTS,
            f"--model.elements must be from 1 to {MOST_ELEMENTS}, not {elements}",
        )

    @property
    def alpha(self) -> Tensor:
        """The order: a scalar, or one for each state or element. An ordinary model's is 1."""
        return torch.tensor(memory.orders(self.fitted), dtype=torch.float64).squeeze(0)

    def progress(self) -> dict[str, float]:
        model = self.fitted
        return dict(zip(memory.labels(model, "alpha"), memory.orders(model), strict=True))

    def study_of(self, structure: Structure) -> Study:
        options = self.hparams
        if not self.data.observed().grid:
            kind = FractionalStudy if options["equations"] is None else WrittenFractional
            return kind(self.data, options, structure)
        plain = options["field"] in ("default", "linear") and options["equations"] is None
        require(
            plain
            and options["start"]
            and not (options["order_per_state"] or options["time_input"]),
            "a field with memory takes library terms under one order, so it cannot have a network, "
            "--model.equations, --model.start false, --model.order_per_state or --model.time_input",
        )
        return FractionalFieldStudy(self.data, {**options, "all_inputs": False}, structure)

    def plan(self, study: Any, choose: bool, given: Model | None) -> tuple[Study, list[Stage]]:
        if isinstance(study, WrittenFractional):
            return study, written_stages(study, given)
        if isinstance(study, FractionalStudy):
            return study, [given_stage(given), *fractional_stages(study)]
        if choose:
            study = study.where(domain=domain_of(study.observed(), None, self.hparams["boundary"]))
        return study, field_stages()

    def _deliver(self, now: Standing) -> None:
        study = now.study.suited(now.best)
        self.structure = study.structure
        super()._deliver(now._replace(study=study))

    def conclude(self, now: Standing) -> tuple[dict[str, Any], dict[str, Any]]:
        model, study = now.best, now.study
        found: list[Interval] | None = None
        system = model.system
        if self.hparams["interval"] and system.orders:
            found = [field_interval(study, model)] if system.domain else intervals(study, model)
        contest = contest_of(now) if self.hparams["finish"] and system.orders else None
        has_free_form = not (system.controls or system.domain or system.statements)
        lone_curve = len(study.observed(whole=True)) == 1 and has_free_form
        facts = memory.facts(model, found, contest, lone_curve)
        if isinstance(study, WrittenFractional):
            own = conclusion(study, model)
            facts = own | facts | {key: own.get(key, []) + facts[key] for key in ("notes", "lines")}
            facts["intervals"] = own.get("intervals", {}) | facts.get("intervals", {})
        if not (found and all(each.curve for each in found)):
            return facts, {}
        curves = zip(memory.labels(model, "α", " of "), found, strict=True)
        named = {label: each.curve for label, each in curves}
        return facts, {"alpha/profile": lambda: figures.profile(named, memory.orders(model))}
