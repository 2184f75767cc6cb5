"""The structure of an ODE: its controls' interpolation, its angles and its hidden states."""

import math
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from torch import Tensor

from datamodules.errors import require
from lightning_modules.fields.field import angle_count
from lightning_modules.fields.library import ordinary_terms
from lightning_modules.fitting.least_squares import run
from lightning_modules.fitting.matching import linear_candidate
from lightning_modules.metrics import NOISE, NOISY, Score
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.stages import shooting
from lightning_modules.structure.trials import find_angles, find_sines, stand_in, unexplained

if TYPE_CHECKING:
    from lightning_modules.first_order import FirstOrderModel

# The history that `test` gives a model with hidden states, unless it is told otherwise.
HIDDEN_HISTORY = 50
MOST_HIDDEN, MOST_STATES, SHORTEST_FOR_HIDDEN = 2, 8, 50
# Shares of a rate that are no function of the inputs, from which a cause is sought, and from
# which, on top of a multiple of what noise accounts for, hidden states are tried.
SUSPICIOUS, HIDING, NOISE_MARGIN = 1e-3, 0.03, 4
# A held control is assumed where it leaves this share of what a smooth one leaves unexplained.
HELD = 0.3
# The share to which hidden states, and another interpolation, must cut the validation error.
HIDDEN_EARNS, DEGREE_EARNS = 0.5, 0.7
# A validation error above which a model has the behaviour wrong, and not just its details.
HOPELESS = 0.1
# A validation error above which a trial also starts from the full linear field.
POOR = 0.01
# Below this cutoff, as a share of the Nyquist frequency, roughness is not due to sparse sampling.
DENSE = 0.5
# Samples in a validation window, and in a trial's shooting.
WINDOW = 200
TRIAL_SAMPLES = 2**13

Weights = dict[str, Tensor]


class OrdinarySearch:
    """Each choice that the user has left open is made in turn, the cheapest first."""

    def __init__(self, model: "FirstOrderModel") -> None:
        self.model, self.data, self.options = model, model.data.observed(), model.hparams
        self.states = len(self.data.names.states)
        self.choice: dict[str, Any] = {
            "hidden": self.options["hidden"] or 0,
            "degree": INTERPOLATIONS.get(self.options["interpolation"], 3),
            "angles": self.options["angles"] or [],
            "window": WINDOW,
        }
        require(
            all(0 <= k < self.states for k in self.choice["angles"]),
            f"--model.angles takes places among the states, from 0 to {self.states - 1}",
        )
        self.only_turning = True  # angles act through their sines and cosines alone
        sampled = self.data.control.with_degree(0) is not self.data.control
        self.may_interpolate = sampled and self.options["interpolation"] == "auto"

    def run(self) -> None:
        model = self.model
        self._adopt()
        left = self._explain(unexplained(model.samples()))
        autonomous = not self.data.names.controls and int(self.data.lengths.max()) > WINDOW
        if autonomous and left > SUSPICIOUS:
            stand_in(model)
            # In chaos all long runs fail alike, so only short ones tell models apart.
            self.choice["window"] //= 4 if model.score().error > HOPELESS else 1
            self._adopt()
        may_hide = self._may_hide(left)
        if (
            self.options["field"] == "default"
            and not (may_hide or self.choice["hidden"])
            and self._noisy()
        ):
            self.choice["noisy"] = True
            self._adopt()
        if not (may_hide or self.may_interpolate):
            return
        score, weights = self._trial(self.choice["hidden"])
        for hidden in range(1, MOST_HIDDEN + 1) if may_hide else ():
            settled = self.choice["hidden"] < hidden - 1 and score.error < HOPELESS
            if settled or score.whiteness > NOISE or self.states * (1 + hidden) > MOST_STATES:
                break
            other, other_weights = self._trial(hidden)
            if other.error < HIDDEN_EARNS * score.error:
                score, weights, self.choice["hidden"] = other, other_weights, hidden
        if self.may_interpolate and score.error > 100 * model.threshold:
            self.choice["degree"] = self._best_degree(score, weights)
        self._adopt()
        if self.choice["hidden"] and model.field.terms:  # matching alone would not find it again
            model.field.set_polynomial(weights["coefficients"])

    def _adopt(self, **changes: Any) -> None:
        choice = self.choice | changes
        hidden, angles = choice["hidden"], choice["angles"]
        count = self.states * (1 + hidden) + len(self.data.names.controls) + angle_count(angles)
        seen = [k for k in range(count) if k not in angles or not self.only_turning]
        terms = [[seen[k] for k in term] for term in ordinary_terms(len(seen))]
        history = HIDDEN_HISTORY if hidden else 1
        self.model.adopt(choice | {"terms": terms, "seen": seen, "history": history})

    def _explain(self, left: float) -> float:
        """Take a held control and angles if they account for the rates. Gives what is left then."""
        if self.may_interpolate and left > SUSPICIOUS:
            self._adopt(degree=0)
            if (held := unexplained(self.model.samples())) < HELD * left:
                self.choice["degree"], left = 0, held
            self._adopt()
        if self.options["angles"] is not None or self.options["field"] == "linear":
            return left
        if left > SUSPICIOUS:
            self.choice["angles"], left = find_angles(self.model.samples(), self.states, left)
        if not (self.choice["angles"] or self.choice["hidden"]) and self.model.field.terms:
            self.choice["angles"], self.only_turning = find_sines(
                self.model.samples(), self.states, self._noisy()
            )
        if self.choice["angles"]:
            self._adopt()
        return left

    def _noisy(self) -> bool:
        """Whether dense samples carry enough noise to leave a network little to learn."""
        return self.model.roughness() > NOISY and float(self.model.targets().band.max()) < DENSE

    def _may_hide(self, left: float) -> bool:
        lengths, targets = self.data.lengths, self.model.targets()
        short = (
            int(lengths.max()) < SHORTEST_FOR_HIDDEN or int(lengths.sum()) < 2 * SHORTEST_FOR_HIDDEN
        )
        if short or self.options["hidden"] is not None:
            return False
        # White noise, cut off at the band and differentiated, has this variance.
        step = float(((self.data.times[:, -1] - self.data.times[:, 0]) / (lengths - 1)).median())
        noise = (targets.error * math.pi * targets.band / step).square() * targets.band / 3
        share = float((noise / self.model.field.rate_scale.square()).max())
        return left > HIDING + NOISE_MARGIN * share

    def _after_shooting(self, lengths: list[int], select: bool = False) -> Score:
        model, best = self.model, self.model.score()
        for index, length in enumerate(lengths) if best.error > model.threshold else ():
            before = deepcopy(model.field.state_dict())
            run(
                shooting.shoot(model, length, 5, samples=TRIAL_SAMPLES, select=select and not index)
            )
            if (score := model.score()).error < best.error:
                best = score
            else:
                model.field.load_state_dict(before)
        return best

    def _trial(self, hidden: int) -> tuple[Score, Weights]:
        """From the sparse polynomial, and from the full linear one, which is harder to mislead."""
        model = self.model
        self._adopt(hidden=hidden)
        field, lengths = stand_in(model), shooting.window_lengths(model)
        model.note_best(model.score())
        results = [(self._after_shooting(lengths[:2], select=True), deepcopy(field.state_dict()))]
        if results[0][0].error > POOR:
            grams, _ = model.flow.regression(model.targets(), model.samples())
            field.set_polynomial(linear_candidate(field, grams))
            results.append((self._after_shooting(lengths[:3]), field.state_dict()))
        return min(results, key=lambda result: result[0].error)

    def _best_degree(self, score: Score, weights: Weights) -> int:
        """The controls' interpolation, among those that move the roll-outs by about their error."""
        model, best, bar = self.model, self.choice["degree"], DEGREE_EARNS * score.error
        self._adopt()
        field = stand_in(model, choosing=False)
        model.note_best(score)

        def forecast(degree: int) -> Tensor:
            field.load_state_dict(weights)
            model.spec["degree"] = degree
            return model.forecast(model.validation_set, strict=False) / model.spread

        before = forecast(best)
        for degree in sorted(set(INTERPOLATIONS.values()) - {best}, reverse=True):
            if float((forecast(degree) - before).square().nanmean()) > 0.1 * score.error:
                error = self._after_shooting(shooting.window_lengths(model)[:1]).error
                best, bar = (degree, error) if error < bar else (best, bar)
        return best
