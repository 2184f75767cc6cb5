"""Fourier Neural ODEs: a field matched to spectral time derivatives."""

from functools import partial
from typing import Literal

from datamodules.targets import Derivative
from lightning_modules.callbacks.augmentation import Augmentation
from lightning_modules.first_order import FirstOrderModel
from lightning_modules.metrics import NOISE, NOISY, Score
from lightning_modules.options import check
from lightning_modules.stages import matching, shooting
from lightning_modules.stages.base import (
    MUST_EARN_ITS_PLACE,
    MUST_NOT_BREAK,
    MUST_NOT_HARM,
    GradientStage,
    SolveStage,
    Stage,
)

# Fewer training values than this cannot teach a network anything that a polynomial misses.
FEWEST_FOR_NETWORK = 100
# A cutoff below this share of the Nyquist frequency means that the samples are dense enough.
DENSE = 0.3
# Midpoints can only help where the samples' roughness is at least this share of the error.
SPARSE = 3e-3
# Where the samples' roughness is below this share of the error, the derivatives are as good as
# exact.
EXACT = 1e-4
# A network stops at this multiple of the threshold, since each further digit takes it seconds.
NETWORK_SLACK = 100
# Above this validation error the field is far from the truth, and shooting makes the best of that.
MISFIT = 1e-4
# A matched network that is this many times worse than the polynomial alone is no start for
# shooting.
MISLED = 1.1
# Each of a PDE's coefficients costs shooting a roll-out.
MOST_SHOT_TERMS = 12


class FNODE(FirstOrderModel):
    augmentation: Augmentation | None

    def __init__(
        self,
        field: str = "default",
        loss: Literal["squared", "relative"] = "squared",
        hidden: int | None = None,
        angles: list[int] | None = None,
        interpolation: Literal["auto", "hold", "linear", "cubic", "quintic"] = "auto",
        derivative: Literal["fourier", "periodic", "central"] = "fourier",
        cutoff: int | list[int] | None = None,
        order: int | None = None,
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
    ) -> None:
        """An ODE or PDE learnt by matching Fourier derivatives, with no solver in the gradient.

        Args:
            field: default (sparse polynomial plus network), linear, mlp, or a class path.
            loss: With relative, each residual is weighed by the size of its sample.
            hidden: Time derivatives of each state to add as unmeasured states. Chosen by default.
            angles: The places, from 0, of states that are angles in radians. Chosen by default.
            interpolation: Of sampled controls.
            derivative: periodic is the plain FFT, and central is the central difference.
            cutoff: The highest mode in time, K. Chosen for each channel by default. A list gives
                one for ODEs and one for each number of space axes.
            order: The highest spatial derivative. By default 4, or 2 in three dimensions.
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
        """
        super().__init__()
        self.save_hyperparameters(logger=False)
        check(self.hparams)
        self.augmentation = Augmentation(self, augmentations) if augmentations else None

    def derivative(self) -> Derivative:
        derivative = super().derivative()
        if derivative.cutoff is None or self.augmentation is None:
            return derivative
        return derivative._replace(cutoff=derivative.cutoff * 2**self.augmentation.doublings)

    def gains_from_midpoints(self, error: float) -> bool:
        """Whether sparse samples, not noise or the field, may be what limits the fit."""
        if self.spec["hidden"]:
            return False
        if self.hparams["cutoff"] is not None or self.hparams["derivative"] != "fourier":
            return True
        if self.augmentation is not None and self.augmentation.doublings:
            return True
        return float(self.targets().band.max()) > DENSE and self.roughness() > SPARSE * error

    def progress(self) -> dict[str, float]:
        targets = self.targets() if self.trainer.state.fn == "fit" else None
        return {"samples/N": targets.samples, "samples/cutoff K": targets.cutoff} if targets else {}

    def plan(self) -> list[Stage]:
        return [
            *(
                [self.least_squares_stage(), self._finish(network=False)]
                if self.field.terms
                else []
            ),
            *(self._network_stages() if self.field.network is not None else []),
            *(self.refit_stages(self._goal(network=True)) if self.hparams["refit"] else []),
        ]

    def _goal(self, network: bool) -> float:
        return self.threshold * (NETWORK_SLACK if network else 1)

    def _network_in_noise(self) -> Stage:
        """Derivatives of noisy samples would mislead a network, so it learns by shooting alone."""
        return self.shooting_stage(
            "network shooting",
            lambda score: self._enough_for_network() and shooting.leaves_misfit(self),
            network=True,
            begin=lambda: self.field.switch_network_on(self.field.rate_scale / 2),
            demand=MUST_EARN_ITS_PLACE,
            beyond_noise=True,
        )

    def _enough_for_network(self) -> bool:
        return self.targets().rates.numel() >= FEWEST_FOR_NETWORK

    def _network_stages(self) -> list[Stage]:
        if self.spec.get("noisy") and self.hparams["finish"]:
            return [self._network_in_noise()]
        options, goal, alone = self.hparams, self._goal(network=True), not self.field.terms

        def needed(score: Score) -> bool:
            wrong = score.error > goal and score.whiteness < NOISE
            return alone or (wrong and self._enough_for_network())

        def unfinished(score: Score) -> bool:
            return options["second_order"] and self.field.uses_network and score.error > goal

        adam = GradientStage(
            name="matching",
            losses=partial(matching.gradient_losses, self),
            begin=partial(matching.switch_network_on, self),
            wanted=needed,
            steps=options["steps"],
            epochs=options["epochs"] or (12 if alone else 1),
            rate=options["learning_rate"],
            decay=options["learning_rate_decay"],
            demand=MUST_EARN_ITS_PLACE,
            goal=goal,
            augmented=not options["second_order"],
        )
        second = SolveStage(
            name="second-order matching",
            solve=lambda epoch: matching.second_order(self, epoch, 12),
            wanted=unfinished,
            steps=12,
            epochs=4,
            patience=1,
            demand=MUST_EARN_ITS_PLACE,
            continues=True,
            goal=goal,
            augmented=True,
        )
        return [adam, second, self._finish(network=True)]

    def _before_network_finish(self) -> None:
        """A network that the derivatives have misled starts afresh beside the best polynomial."""
        schedule = self.schedule
        if self.field.terms and schedule.record[-1][1] > MISLED * schedule.best.error:
            self.load_state_dict(schedule.best_weights)
            matching.switch_network_on(self)

    def _field_finish(self) -> Stage:
        def helps(score: Score) -> bool:
            few = 0 < int(self.field.mask.sum()) <= MOST_SHOT_TERMS
            noisy = self.roughness() > NOISY and score.error > self.threshold
            return self.hparams["finish"] and few and noisy

        return SolveStage(
            name="shooting",
            solve=lambda epoch: shooting.shoot_fields(self),
            wanted=helps,
            steps=2,
            demand=MUST_NOT_BREAK,  # smoothed validation data share the bias that it removes
        )

    def _finish(self, network: bool) -> Stage:
        if self.names.space and not network:
            return self._field_finish()
        goal = self._goal(network)

        def helps(score: Score) -> bool:
            if (
                self.names.space
                or not self.hparams["finish"]
                or network != self.field.uses_network
                or score.error <= goal
            ):
                return False
            last = network or self.field.network is None or not self._enough_for_network()
            inexact = (
                self.roughness() > EXACT * score.error or self.hparams["derivative"] != "fourier"
            )
            return inexact or (last and score.error > MISFIT)

        if network:
            return self.shooting_stage(
                "network shooting",
                helps,
                continues=True,
                begin=self._before_network_finish,
                demand=MUST_EARN_ITS_PLACE,
                goal=goal,
            )
        return self.shooting_stage("shooting", helps, demand=MUST_NOT_HARM)
