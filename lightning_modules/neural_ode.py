"""Neural ODEs, the papers' baseline: the same fields, trained through torchdiffeq."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from datamodules import ranks
from datamodules.errors import require
from lightning_modules.first_order import FirstOrderModel
from lightning_modules.flows.ordinary import OrdinaryFlow
from lightning_modules.options import check
from lightning_modules.stages import matching, shooting
from lightning_modules.stages.base import GradientStage, Stage
from solvers.ode import adaptive, march, stage_controls

TRAINING_SAMPLES = 2**17


class NeuralODE(FirstOrderModel):
    def __init__(
        self,
        field: str = "default",
        loss: Literal["squared", "relative"] = "squared",
        hidden: int | None = 0,
        angles: list[int] | None = None,
        interpolation: Literal["auto", "hold", "linear", "cubic", "quintic"] = "auto",
        method: Literal["rk4", "euler", "dopri5"] = "rk4",
        window: int = 12,
        threshold: float = 1e-8,
        finish: bool = True,
        width: int | None = None,
        depth: int | None = None,
        epochs: int = 8,
        steps: int = 100,
        batch_size: int = 64,
        learning_rate: float = 5e-3,
        learning_rate_decay: float = 0.01,
        weight_decay: float = 0.0,
    ) -> None:
        """An ODE learnt by backpropagation through the solver.

        Args:
            field: default (sparse polynomial plus network), linear, mlp, or a class path.
            loss: With relative, each residual is weighed by the size of its sample.
            hidden: Time derivatives of each state to add as unmeasured states. null chooses.
            angles: The places, from 0, of states that are angles in radians. Chosen by default.
            interpolation: Of sampled controls.
            method: torchdiffeq's solver. The fixed-step ones step on the samples.
            window: Samples in each training roll-out.
            threshold: The validation score, a share of the variance, that ends the fit.
            finish: End with second-order multiple shooting.
            width: Of the network's layers.
            depth: The network's hidden layers.
            epochs: Of Adam.
            steps: In an epoch.
            batch_size: Roll-outs in a step.
            learning_rate: Adam's, at first.
            learning_rate_decay: The share of it that is left in the last epoch.
            weight_decay: Adam's.
        """
        super().__init__()
        self.save_hyperparameters(logger=False)
        check(self.hparams)

    def prepare(self) -> None:
        require(
            not self.data.observed().grid, "NeuralODE does not fit fields on a grid; use fnode/file"
        )
        super().prepare()

    def _losses(self, generator: torch.Generator) -> Iterator[Tensor]:
        options, flow = self.hparams, self.flow
        assert isinstance(flow, OrdinaryFlow)
        windows, guide = shooting.guided_windows(
            self, options["window"], TRAINING_SAMPLES, whole=not options["finish"]
        )
        observed, method = len(self.spread), options["method"]
        starts = guide[:, 0].clone()
        if (
            options["window"] >= self.data.observed().times.shape[1]
        ):  # whole trajectories, as published
            starts[:, :observed] = torch.where(
                windows.mask[:, 0], windows.states[:, 0], starts[:, :observed]
            )
        weights, truth = self.weights_of(windows.states) * windows.mask, windows.states.nan_to_num()
        controls = stage_controls(
            windows.control, windows.times, "rk4" if method == "dopri5" else method
        )
        own = ranks.own_share(len(windows))
        while True:
            rows = own[torch.randperm(len(own), generator=generator)[: options["batch_size"]]]
            times = windows.times[rows]
            if method != "dopri5":
                paths = march(flow.rate, starts[rows], times.diff(), controls[rows], method)
            else:
                try:
                    paths = adaptive(
                        flow.rate, starts[rows], times, windows.control.take(rows), flow.spread
                    )
                except AssertionError:  # torchdiffeq's way to say that the field has grown stiff
                    return
            yield ((paths[..., :observed] - truth[rows]) * weights[rows]).square().mean()

    def _begin(self) -> None:
        if self.field.network is not None:
            matching.switch_network_on(self)

    def plan(self) -> list[Stage]:
        options = self.hparams
        adam = GradientStage(
            name="backpropagation",
            losses=self._losses,
            begin=self._begin,
            steps=options["steps"],
            epochs=options["epochs"],
            rate=options["learning_rate"],
            decay=options["learning_rate_decay"],
            goal=self.threshold,
        )
        return [
            *([self.least_squares_stage()] if self.field.terms else []),
            adam,
            self.shooting_stage(
                "shooting",
                lambda score: options["finish"] and score.error > self.threshold,
                continues=True,
            ),
            *(self.refit_stages(self.threshold) if options["finish"] else []),
        ]
