"""Neural ODEs, the papers' baseline: the same fields, trained through torchdiffeq."""

from typing import Literal

from datamodules.errors import require
from lightning_modules.callbacks.fourier_node import with_network
from lightning_modules.first_order import FirstOrderModel
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.study import Structure
from lightning_modules.options import check
from lightning_modules.stages import backpropagation
from lightning_modules.stages.base import GradientStage, Stage, adam_options
from lightning_modules.stages.shooting import shooting_stage


class NeuralODE(FirstOrderModel):
    def __init__(
        self,
        field: str = "default",
        loss: Literal["squared", "relative", "plain"] = "squared",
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
        equations: list[str] | str | None = None,
        parameters: dict[str, float | list[float]] | None = None,
        per_trajectory: list[str] | None = None,
    ) -> None:
        """An ODE learnt by backpropagation through the solver.

        Args:
            field: default (sparse polynomial plus network), linear, mlp, or a class path.
            loss: With relative, each residual is weighed by the size of its sample. plain is
                unweighted least squares in the data's units.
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
            equations: Your own, such as "x' = -k*x + u", or the path of a file of them.
            parameters: For some of their parameters, a first guess or [low, high].
            per_trajectory: Those of their parameters that differ between trajectories.
        """
        super().__init__()
        self.save_hyperparameters(logger=False)
        check(self.hparams)

    def study_of(self, structure: Structure) -> OrdinaryStudy:
        require(
            not self.data.observed().grid, "NeuralODE does not fit fields on a grid; use fnode/file"
        )
        return super().study_of(structure)

    def refit_goal(self) -> float | None:
        return self.hparams["threshold"] if self.hparams["finish"] else None

    def later_stages(self, study: OrdinaryStudy) -> list[Stage]:
        options, goal = self.hparams, self.hparams["threshold"]
        adam = GradientStage(
            name="backpropagation",
            objective=backpropagation.objective,
            begin=lambda now: with_network(now) if study.has_network else now.best,
            goal=goal,
            **adam_options(options),
        )
        finish = shooting_stage(
            study,
            "shooting",
            wanted=lambda now: options["finish"] and now.best_score.error > goal,
            begin=lambda now: now.model,
        )
        return [adam, finish]
