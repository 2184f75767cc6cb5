"""Fourier Neural ODEs: a field matched to spectral time derivatives."""

from functools import partial
from typing import Literal

from lightning_modules.callbacks import fourier_node
from lightning_modules.fields.expressions import TIME
from lightning_modules.fields.system import Model
from lightning_modules.first_order import FirstOrderModel
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.options import check
from lightning_modules.stages.base import GradientStage, SolveStage, Stage, Standing, adam_options
from lightning_modules.stages.formulas import formula_stages, replacing_stages
from lightning_modules.stages.latent import last_latent_stages, latent_stages, small_network_failed
from lightning_modules.stages.shooting import shooting_stage
from lightning_modules.stages.snapshots import snapshot_stage
from lightning_modules.structure.shooting import leaves_misfit
from lightning_modules.structure.snapshots import network_may_help
from lightning_modules.thresholds import (
    FEWEST_FOR_NETWORK,
    NETWORK_SLACK,
    SIMPLER,
    WHITE,
)


class FNODE(FirstOrderModel):
    def __init__(
        self,
        field: str = "default",
        loss: Literal["squared", "relative", "plain"] = "squared",
        hidden: int | None = None,
        angles: list[int] | None = None,
        interpolation: Literal["auto", "hold", "linear", "cubic", "quintic"] = "auto",
        derivative: Literal["fourier", "periodic", "central"] = "fourier",
        cutoff: int | list[int] | None = None,
        order: int | None = None,
        boundary: str | None = None,
        all_inputs: bool = False,
        augmentations: int = 3,
        threshold: float = 1e-8,
        finish: bool = True,
        refit: bool = True,
        second_order: bool = True,
        squared: bool = True,
        width: int | None = None,
        depth: int | list[int] | None = None,
        epochs: int | None = None,
        steps: int = 1000,
        batch_size: int = 256,
        learning_rate: float = 5e-3,
        learning_rate_decay: float = 0.002,
        weight_decay: float = 0.0,
        equations: list[str] | str | None = None,
        parameters: dict[str, float | list[float]] | None = None,
        per_trajectory: list[str] | None = None,
    ) -> None:
        """An ODE or PDE learnt by matching Fourier derivatives, with no solver in the gradient.

        Args:
            field: default (sparse polynomial plus network), linear, mlp, or a class path.
            loss: With relative, each residual is weighed by the size of its sample. plain is
                unweighted least squares in the data's units.
            hidden: Time derivatives of each state to add as unmeasured states. Chosen by default.
            angles: The places, from 0, of states that are angles in radians. Chosen by default.
            interpolation: Of sampled controls.
            derivative: periodic is the plain FFT, and central is the central difference.
            cutoff: The highest mode in time, K. Chosen for each channel by default. A list gives
                one for ODEs and one for each number of space axes.
            order: The highest spatial derivative. By default 4, or 2 in three dimensions.
            boundary: What holds at the ends of a field's axes. Found from the data by default.
            all_inputs: As published, show a PDE's network every derivative and match every mode.
            augmentations: The most times that Algorithm 1 doubles the samples.
            threshold: The validation score, a share of the variance, that ends the fit.
            finish: End with multiple shooting on the raw samples, where it helps.
            refit: End on the training and validation data together, for a user's file.
            second_order: Follow Adam with Levenberg-Marquardt on the matching loss.
            squared: False gives the paper's unsquared norm.
            width: Of the network's layers.
            depth: The network's hidden layers. A list is read as for cutoff.
            epochs: Of Adam, in each round of matching.
            steps: In an epoch of Adam.
            batch_size: Samples in a step of Adam.
            learning_rate: Adam's, at first.
            learning_rate_decay: The share of it that is left in the last epoch.
            weight_decay: Adam's.
            equations: Your own, such as "x' = -k*x + u", or the path of a file of them.
            parameters: For some of their parameters, a first guess or [low, high].
            per_trajectory: Those of their parameters that differ between trajectories.
        """
        super().__init__(augmenting=augmentations > 0)
        self.save_hyperparameters(logger=False)
        check(self.hparams)
        if augmentations:
            self.augmentation = fourier_node.Augmentation(self.schedule, augmentations)

    def progress(self) -> dict[str, float]:
        targets = self.schedule.now.study.targets() if self.trainer.state.fn == "fit" else None
        return {"samples/N": targets.samples, "samples/cutoff K": targets.cutoff} if targets else {}

    @property
    def _network_goal(self) -> float:
        return NETWORK_SLACK * self.hparams["threshold"]

    def refit_goal(self) -> float | None:
        return self._network_goal if self.hparams["refit"] else None

    def later_stages(self, study: OrdinaryStudy) -> list[Stage]:
        def inexact(now: Standing) -> bool:
            finish = self.hparams["finish"] and bool(now.winner)
            return finish and now.best_score.error > self.hparams["threshold"]

        if isinstance(study, PartialStudy):
            stages = [snapshot_stage(study)]
        else:
            stages = [shooting_stage(study, "shooting", wanted=inexact)]
        searches = [latent_stages(study), formula_stages(study)]
        # Controls hint at a machine, whose states are seldom all measured.
        first, second = searches if study.observed().names.controls else searches[::-1]
        stages += [*first, *second]
        if not study.has_network:
            return stages
        if study.structure.noisy and self.hparams["finish"]:
            stages.append(self._network_in_noise(study))
        else:
            stages += self._network_stages(study)
        return [*stages, *replacing_stages(study), *last_latent_stages(study)]

    def _network_in_noise(self, study: OrdinaryStudy) -> Stage:
        """Derivatives of noisy samples would mislead a network, so it learns by shooting alone."""

        def begin(now: Standing) -> Model:
            gain = study.library.rate_scale / 2
            return now.best if now.best.networks else study.with_network(now.best, gain)

        def wanted(now: Standing) -> bool:
            return _room_for_network(now) and leaves_misfit(now.study, now.best)

        return shooting_stage(study, "network shooting", True, wanted=wanted, begin=begin)

    def _network_stages(self, study: OrdinaryStudy) -> list[Stage]:
        options, goal = self.hparams, self._network_goal

        def needed(now: Standing) -> bool:
            if not study.has_terms:
                return True
            wrong = now.best_score.error > goal and now.best_score.whiteness < WHITE
            if not (wrong and _room_for_network(now)):
                return False
            if isinstance(study, PartialStudy):
                return network_may_help(study, now.best)
            return leaves_misfit(now.study, now.best)

        def unfinished(now: Standing) -> bool:
            ours = now.study.library.suits(now.model) and now.study.library.suits(now.best)
            return bool(now.model.networks) and ours and now.best_score.error > goal

        def before_shooting(now: Standing) -> Model:
            """A network that the derivatives have misled starts afresh beside the polynomial."""
            misled = now.score.error > (1 + SIMPLER) * now.best_score.error
            return fourier_node.with_network(now) if misled else now.model

        # The gradients of a CUDA graph do not accumulate.
        graphed = self.trainer.accumulate_grad_batches == 1
        epochs = options["epochs"] or (1 if study.has_terms else 12)
        adam = GradientStage(
            name="matching",
            objective=partial(fourier_node.adam_objective, graphed=graphed),
            begin=fourier_node.with_network,
            wanted=needed,
            goal=goal,
            augmented=not options["second_order"],
            **adam_options({**options, "epochs": epochs}),
        )
        second = SolveStage(
            name="second-order matching",
            solve=fourier_node.second_order,
            begin=lambda now: now.model,
            wanted=lambda now: options["second_order"] and unfinished(now),
            epochs=4,
            patience=1,
            goal=goal,
            augmented=True,
        )
        finish = shooting_stage(
            study,
            "network shooting",
            wanted=lambda now: options["finish"] and not study.structure.domain and unfinished(now),
            begin=before_shooting,
            goal=goal,
        )
        return [adam, second, finish]


def _room_for_network(now: Standing) -> bool:
    enough = now.study.targets().rates.numel() >= FEWEST_FOR_NETWORK
    system = now.best.system
    matched = not (system.jumps or TIME in system.parts)  # which the matching's samples lack
    room = enough and matched and now.study.library.suits(now.best)
    return room and not small_network_failed(now)
