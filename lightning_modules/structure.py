"""Chooses a first-order model's structure from the data, before any training."""

import itertools
import math
from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import evenly
from lightning_modules.fields.field import Field, with_angles
from lightning_modules.fields.library import ordinary_terms, partial_terms
from lightning_modules.fitting.least_squares import run
from lightning_modules.fitting.matching import Samples, linear_candidate
from lightning_modules.metrics import NOISE, Score
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.stages import matching, shooting
from lightning_modules.stages.base import POOR
from solvers.spectral.space import Grid, operators

if TYPE_CHECKING:
    from lightning_modules.first_order import FirstOrderModel

# The history that `test` gives a model with hidden states, unless it is told otherwise.
HIDDEN_HISTORY = 50
MOST_HIDDEN, MOST_STATES, SHORTEST_FOR_HIDDEN = 2, 8, 50
# Hidden states are tried only where more than this share of a rate is no function of the inputs.
UNEXPLAINED = 0.01
# A structure must cut the validation error to this share. One with two hidden states is tried
# after one has failed only if the error is still hopeless.
EARNS, HOPELESS = 0.7, 0.1
# A held control is assumed where it leaves this share of what a smooth one leaves unexplained.
HELD = 0.3
MOST_ANGLES = 4
# Samples in a validation window.
WINDOW = 200
TRIAL_SAMPLES = 2**13


@torch.no_grad()
def choose_structure(model: "FirstOrderModel") -> None:
    (_partial if model.data.observed().grid else _ordinary)(model)


def _stand_in(model: "FirstOrderModel", choosing: bool = True) -> Field:
    """Give the model a plain polynomial field, and its best terms, to try a structure with."""
    own = model.field
    model.field = trial = Field(
        len(model.input_names),
        len(own.rate_scale),
        own.terms or model.spec["terms"],
        None,
        None,
        own.angles,
    )
    model.flow = model.flow_of(trial)
    samples = model.samples()
    trial.standardise(samples.inputs, own.rate_scale)
    if choosing:
        matching.choose_polynomial(model, samples)
    return trial


def _unexplained(samples: Samples) -> float:
    """The largest share of a rate that no smooth function of the inputs predicts.

    Random features are fitted to every other stretch of the table and tested on the rest.
    """
    generator = torch.Generator().manual_seed(0)
    inputs, rates, weights, *_ = samples.draw(6000, generator)
    x = (inputs - inputs.mean(0)) / inputs.std(0).clamp(min=1e-300)
    count = min(300, len(x) // 6)
    directions, shifts = (
        torch.randn(rows, count, generator=generator).to(x) for rows in (x.shape[1], 1)
    )
    features = (
        torch.cat([x, x[:, :1] * 0 + 1, (x @ directions / x.shape[1] ** 0.5 + shifts).tanh()], 1)
        * weights[:, :1]
    )
    rates = rates * weights[:, :1]
    gram = features[::2].T @ features[::2] + 1e-6 * torch.eye(features.shape[1], device=x.device)
    errors = features[1::2] @ torch.linalg.solve(gram, features[::2].T @ rates[::2]) - rates[1::2]
    return float((errors.abs().mean(0) / rates.abs().mean(0).clamp(min=1e-300)).max() ** 2)


def _find_angles(samples: Samples, states: int, unexplained: float) -> tuple[list[int], float]:
    """The states that act through their sine and cosine alone, and what is then unexplained."""
    inputs = samples.inputs
    swing = inputs[:, :states].amax(0) - inputs[:, :states].amin(0)
    turning = torch.nonzero(swing > math.pi)[:MOST_ANGLES, 0].tolist()
    best, bar = [], EARNS * unexplained / 2
    for count in range(1, len(turning) + 1):
        for angles in map(list, itertools.combinations(turning, count)):
            table = with_angles(inputs[:6000], angles)
            table = table[:, [k for k in range(table.shape[1]) if k not in angles]]
            left = _unexplained(samples.take(slice(6000))._replace(inputs=table))
            if left < bar:
                best, unexplained, bar = angles, left, EARNS * left
    return best, unexplained


def _ordinary(model: "FirstOrderModel") -> None:
    data, options = model.data.observed(), model.hparams
    states, controls = len(data.names.states), len(data.names.controls)

    angles: list[int] = options["angles"] or []
    require(
        all(0 <= k < states for k in angles),
        f"--model.angles takes places among the states, from 0 to {states - 1}",
    )

    window = WINDOW

    def adopt(hidden: int, degree: int) -> None:
        count = states * (1 + hidden) + controls + 2 * len(angles)
        seen = [k for k in range(count) if k not in angles]
        terms = [[seen[k] for k in term] for term in ordinary_terms(len(seen))]
        structure = {"hidden": hidden, "degree": degree, "history": HIDDEN_HISTORY if hidden else 1}
        model.adopt(structure | {"window": window, "terms": terms, "seen": seen, "angles": angles})

    def after_shooting(*lengths: int, select: bool = False) -> Score:
        best = model.score()
        for length in lengths if best.error > model.threshold else ():
            restore = deepcopy(model.field.state_dict())
            run(
                shooting.shoot(
                    model, length, 5, samples=TRIAL_SAMPLES, select=select and length == lengths[0]
                )
            )
            if (score := model.score()).error < best.error:
                best = score
            else:
                model.field.load_state_dict(restore)
        return best

    def trial(hidden: int) -> tuple[Score, dict[str, Tensor]]:
        """From the sparse polynomial, and from the full linear one, which is harder to mislead."""
        adopt(hidden, degree)
        field, lengths = _stand_in(model), shooting.window_lengths(model)
        model.note_best(model.score())
        results = [(after_shooting(*lengths[:2], select=True), deepcopy(field.state_dict()))]
        if results[0][0].error > POOR:
            grams, _ = model.flow.regression(model.targets(), model.samples())
            field.set_polynomial(linear_candidate(field, grams))
            results.append((after_shooting(*lengths[:3]), field.state_dict()))
        return min(results, key=lambda result: result[0].error)

    hidden, degree = options["hidden"] or 0, INTERPOLATIONS.get(options["interpolation"], 3)
    adopt(hidden, degree)
    enough = (
        int(data.lengths.max()) >= SHORTEST_FOR_HIDDEN
        and int(data.lengths.sum()) >= 2 * SHORTEST_FOR_HIDDEN
    )
    unexplained = _unexplained(model.samples())
    may_hold = (
        options["interpolation"] == "auto" and data.control.with_degree(0) is not data.control
    )
    if (
        may_hold and unexplained > UNEXPLAINED / 10
    ):  # a control held for each sample ruins the spectrum
        adopt(hidden, 0)
        held = _unexplained(model.samples())
        degree, unexplained = (0, held) if held < HELD * unexplained else (degree, unexplained)
        adopt(hidden, degree)
    if (
        options["angles"] is None
        and options["field"] != "linear"
        and unexplained > UNEXPLAINED / 10
    ):
        angles, unexplained = _find_angles(model.samples(), states, unexplained)
        adopt(hidden, degree)
    if not controls and unexplained > UNEXPLAINED / 10 and int(data.lengths.max()) > WINDOW:
        _stand_in(model)
        window //= 4 if model.score().error > HOPELESS else 1  # in chaos, all long runs fail alike
        adopt(hidden, degree)
    may_hide = options["hidden"] is None and enough and unexplained > UNEXPLAINED
    if not (may_hide or may_hold):
        return
    score, weights = trial(hidden)
    for more in range(1, MOST_HIDDEN + 1) if may_hide else ():
        settled = score.whiteness > NOISE or (hidden < more - 1 and score.error < HOPELESS)
        if settled or states * (1 + more) > MOST_STATES:
            break
        other, other_weights = trial(more)
        if other.error < EARNS * score.error:
            score, weights, hidden = other, other_weights, more
    if may_hold and score.error > 100 * model.threshold:
        adopt(hidden, degree)
        _stand_in(model, choosing=False).load_state_dict(weights)
        model.note_best(score)
        degree = _best_degree(
            model, score, lambda: after_shooting(shooting.window_lengths(model)[0])
        )
    adopt(hidden, degree)
    if hidden and model.field.terms:  # matching alone would not find this polynomial again
        model.field.set_polynomial(weights["coefficients"])


def _best_degree(model: "FirstOrderModel", score: Score, refit: Callable[[], Score]) -> int:
    """The controls' interpolation, among those that move the roll-outs by about their error."""
    best, bar = model.spec["degree"], EARNS * score.error
    weights, data = deepcopy(model.field.state_dict()), model.validation_set
    model.flow.strict = False
    before = model.forecast(data)
    for degree in [other for other in (5, 3, 1, 0) if other != best]:
        model.field.load_state_dict(weights)
        model.spec["degree"], model.flow.strict = degree, False
        moved = float(((model.forecast(data) - before) / model.spread).square().nanmean())
        if moved > 0.1 * score.error and (error := refit().error) < bar:
            best, bar = degree, error
    return best


def _partial(model: "FirstOrderModel") -> None:
    """The modes that the data excite, and the derivatives that the best polynomial needs."""
    data, options = model.data.observed(), model.hparams
    require(not options["hidden"], "--model.hidden is for ODEs only")
    rows, samples = evenly(len(data), 16), evenly(int(data.lengths.min()), 32)
    band = Grid(data.grid, data.periods).band(
        data.states[rows[:, None], samples].flatten(0, 1).movedim(-1, 1)
    )
    order = options["order"] or (4 if len(band) < 3 else 2)
    states, pointwise = len(data.names.states), len(data.names.states) + len(data.names.controls)
    orders = [sum(op.orders) for op in operators(len(band), order) for _ in range(states)]
    structure = {
        "hidden": 0,
        "degree": INTERPOLATIONS.get(options["interpolation"], 3),
        "order": order,
        "periods": list(data.periods),
        "band": band,
        # Products of excited modes excite further ones, which matter even if the grid hides them.
        "modes": [min(2 * k, 3 * n // 4) for k, n in zip(band, data.grid, strict=True)],
        "terms": partial_terms(pointwise, orders),
    }
    model.adopt(structure)
    if options["all_inputs"] or model.field.network is None:
        return
    trial = _stand_in(model)
    terms = trial.mask
    poor = model.score().error > matching.GOOD_POLYNOMIAL
    if poor and (base := model.flow.beside_network(model.targets())) is not None:
        terms = base != 0
    used = {place for k in torch.nonzero(terms.any(1))[:, 0].tolist() for place in trial.terms[k]}
    model.adopt(structure | {"seen": sorted(used | set(range(pointwise)))})
    if model.field.terms:
        model.field.set_polynomial(trial.coefficients)
