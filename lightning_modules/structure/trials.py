"""Ways to try a structure: a polynomial that stands in, and a regression with no roll-out."""

import itertools
import math
from typing import TYPE_CHECKING

import torch

from lightning_modules.fields.field import Field, angle_count, angle_phases, with_angles
from lightning_modules.fields.library import ordinary_terms
from lightning_modules.fitting.matching import ROUNDING, Samples, regression
from lightning_modules.fitting.selection import EXACT, simplest, subsets
from lightning_modules.stages import matching

if TYPE_CHECKING:
    from lightning_modules.first_order import FirstOrderModel

MOST_ANGLES = 4
# Angles must cut what is unexplained to this share, and each further one to the second.
ANGLES_EARN, FURTHER_ANGLES_EARN = 0.35, 0.7
# Over fewer radians than this, a sine is as good as a line.
LEAST_SWING = 0.5
# What a sine costs beyond another term, so that x and sin x never stand in for x and x³.
WAVE_COST = 0.6


def stand_in(model: "FirstOrderModel", choosing: bool = True) -> Field:
    """Give the model a plain polynomial field, and its best terms, to try a structure with."""
    own = model.field
    model.field = trial = Field(
        len(model.input_names),
        len(own.rate_scale),
        own.terms or model.spec["terms"],
        None,
        None,
        own.angles,
    ).to(model.device)
    model.flow = model.flow_of(trial)
    samples = model.samples()
    trial.standardise(samples.inputs, own.rate_scale)
    if choosing:
        matching.choose_polynomial(model, samples)
    return trial


def unexplained(samples: Samples) -> float:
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


def find_angles(samples: Samples, states: int, left: float) -> tuple[list[int], float]:
    """The states that act through their sine and cosine alone, and what is then `left` over."""
    samples = samples.take(slice(6000))
    swing = samples.inputs[:, :states].amax(0) - samples.inputs[:, :states].amin(0)
    turning = torch.nonzero(swing > math.pi)[:MOST_ANGLES, 0].tolist()
    best: list[int] = []
    bar = ANGLES_EARN * left
    for count in range(1, len(turning) + 1):
        for angles in itertools.combinations(turning, count):
            table = with_angles(samples.inputs, angle_phases(angles, samples.inputs.shape[1]))
            table = table[:, [k for k in range(table.shape[1]) if k not in angles]]
            if (share := unexplained(samples._replace(inputs=table))) < bar:
                best, left, bar = list(angles), share, FURTHER_ANGLES_EARN * share
    return best, left


def find_sines(samples: Samples, states: int, noisy: bool) -> tuple[list[int], bool]:
    """The states whose sine or cosine makes a rate simpler, and exact or as good as noise allows.

    A small swing hides them from `find_angles`. Also gives whether they act in no other way.
    """
    samples = samples.draw(6000, torch.Generator().manual_seed(0))
    rows, inputs = samples.inputs.shape
    swing = samples.inputs[:, :states].amax(0) - samples.inputs[:, :states].amin(0)
    angles = torch.nonzero((swing > LEAST_SWING) & (swing < 1e3))[:MOST_ANGLES, 0].tolist()
    if not angles:
        return [], True
    plain, cosines = ordinary_terms(inputs), angle_count(angles) // 2
    waves = {inputs + first + k: angle for first in (0, cosines) for k, angle in enumerate(angles)}
    field = Field(inputs, states, [*plain, *([k] for k in waves)], None, None, angles)
    field.to(swing.device).standardise(samples.inputs, samples.rates.norm(dim=0) + 1e-300)
    found, used = set(), set()
    for gram in regression(field, samples):
        total, price = float(gram[-1, -1]), max(0.04, math.log(rows) / rows)
        without, best = (
            simplest(
                subsets(gram[:n, :n], gram[:n, -1], total, field.terms[:n], min(12, rows // 4)),
                price,
                ROUNDING * total,
            )
            for n in (len(plain), len(field.terms))
        )
        places = [place for k in best.columns for place in field.terms[k]]
        turning = [waves[place] for place in places if place in waves]
        exact = best.loss + ROUNDING * total < without.loss / EXACT
        simpler = best.cost + WAVE_COST * len(turning) < without.cost
        if turning and simpler and (exact or (noisy and best.loss < (1 + price) * without.loss)):
            found |= set(turning)
        used |= set(places)
    return sorted(found), not found & used
