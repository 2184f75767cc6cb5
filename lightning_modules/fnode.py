"""Fourier Neural ODEs: a field matched to spectral time derivatives."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from datamodules.targets import Derivative
from lightning_modules.callbacks.augmentation import Augmentation
from lightning_modules.first_order import FirstOrderModel
from lightning_modules.metrics import Score
from lightning_modules.stages import matching, shooting
from lightning_modules.stages.base import (
    MUST_EARN_ITS_PLACE,
    MUST_NOT_BREAK,
    MUST_NOT_HARM,
    GradientStage,
    SolveStage,
    Stage,
)

# Validation errors at least this white are noise, which no network can explain.
NOISE = 0.9
# Fewer training values than this cannot teach a network anything that a polynomial misses.
FEWEST_FOR_NETWORK = 100
# A cutoff below this share of the Nyquist frequency means that the samples are dense enough.
DENSE = 0.3


class FNODE(FirstOrderModel):
    augmentation: Augmentation | None

    def __init__(
        self,
        field: str = "default",
        loss: Literal["squared", "relative"] = "squared",
        hidden: int | None = None,
        interpolation: Literal["auto", "hold", "linear", "cubic", "quintic"] = "auto",
        derivative: Literal["fourier", "periodic", "central"] = "fourier",
        cutoff: int | list[int] | None = None,
        augmentations: int = 3,
        threshold: float = 1e-8,
        finish: bool = True,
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
            interpolation: Of sampled controls.
            derivative: periodic is the plain FFT, and central is the central difference.
            cutoff: The highest mode in time, K. Chosen for each channel by default. A list gives
                one for ODEs and one for each number of space axes.
            augmentations: The most times that Algorithm 1 doubles the samples.
            threshold: The validation score, a share of the variance, that ends the fit.
            finish: End with multiple shooting on the raw samples, where it helps.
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
        self.check_options()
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
        targets = self.targets()
        rough = float((targets.error.to(self.device) / self.spread).square().mean())
        return float(targets.band.max()) > DENSE and rough > 1e-4 * error

    def progress(self) -> dict[str, float]:
        targets = self.targets() if self.trainer.state.fn == "fit" else None
        return {"N": targets.samples, "K": targets.cutoff} if targets else {}

    def plan(self) -> list[Stage]:
        field, options = self.field, self.hparams
        polynomial = bool(field.terms)
        finish = options["finish"] and not self.names.space

        def unfinished(score: Score) -> bool:
            return score.error > self.threshold

        def needs_network(score: Score) -> bool:
            enough = self.targets().rates.numel() >= FEWEST_FOR_NETWORK
            return not polynomial or (enough and unfinished(score) and score.whiteness < NOISE)

        def network_is_on(score: Score) -> bool:
            return field.uses_network and unfinished(score)

        def finishing(name: str, **rules: object) -> Stage:
            def solve(epoch: int) -> Iterator[float]:
                return shooting.shoot(self, shooting.WINDOWS[epoch], 10)

            return SolveStage(name=name, solve=solve, steps=20, epochs=len(shooting.WINDOWS), patience=2, goal=self.threshold, **rules)  # type: ignore[arg-type]

        stages: list[Stage] = []
        if polynomial:
            stages.append(SolveStage(name="least squares", solve=lambda epoch: matching.least_squares(self), steps=1, augmented=True))
            stages += [finishing("shooting", wanted=unfinished, demand=MUST_NOT_HARM)] if finish else []
        if field.network is not None:
            second = options["second_order"]
            stages.append(
                GradientStage(
                    name="matching",
                    losses=partial(matching.gradient_losses, self),
                    begin=partial(matching.switch_network_on, self),
                    wanted=needs_network,
                    steps=options["steps"],
                    epochs=options["epochs"] or (2 if polynomial else 20),
                    rate=options["learning_rate"],
                    decay=options["learning_rate_decay"] if not polynomial else 0.2,
                    demand=MUST_EARN_ITS_PLACE if polynomial else 1.0,
                    provisional=second or finish,
                    goal=self.threshold,
                    augmented=not second,
                )
            )
            if second:
                stages.append(
                    SolveStage(
                        name="second-order matching",
                        solve=lambda epoch: matching.second_order(self, epoch, 15),
                        wanted=network_is_on,
                        steps=15,
                        epochs=4,
                        patience=1,
                        demand=MUST_EARN_ITS_PLACE if polynomial else 1.0,
                        provisional=finish,
                        goal=self.threshold,
                        augmented=True,
                    )
                )
            if finish:
                stages.append(finishing("network shooting", wanted=network_is_on, demand=MUST_EARN_ITS_PLACE))
        if self.data.splits.whole is not None:
            stages.append(SolveStage(name="refit on all data", solve=self._refit, steps=20, epochs=2, demand=MUST_NOT_BREAK, goal=self.threshold))
        return stages

    def _refit(self, epoch: int) -> Iterator[float]:
        """Repeat what gave the best model, now with the validation data too."""
        if self.schedule.kept("shooting"):
            yield from shooting.shoot(self, shooting.WINDOWS[1 + epoch], 6, whole=True)
        elif self.field.uses_network:
            yield from matching.second_order(self, epoch, 8, whole=True)
        else:
            yield from matching.least_squares(self, whole=True)
