"""Proposes a PDE's terms where those of plain matching simulate poorly."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from datamodules.trajectories import evenly
from lightning_modules.fields.expressions import slope
from lightning_modules.fields.library import degree
from lightning_modules.fields.system import Model, Term
from lightning_modules.fields.vocabulary import Sum, vocabulary, with_sums
from lightning_modules.fitting import judge
from lightning_modules.fitting.matching import by_rate, features
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.fitting.plausibility import extents
from lightning_modules.fitting.regression import Regression
from lightning_modules.flows.partial import input_table, sampling_of
from lightning_modules.structure.sums import proposed_sums
from lightning_modules.structure.terms import PRICES, Choices, with_subsets
from lightning_modules.thresholds import ROUNDING, USUAL_DEGREE
from solvers.spectral.space import Operator

# Between far snapshots, terms are matched in the waves up to each of these, and in each of these
# shares of the pairs, the calmest first. The pairs have about so many points, if there are enough.
LONG_WAVES = (2, 4, 1)
CALM_SHARES = (0.25, 0.5, 1.0)
PAIRED_POINTS = 2**15
FEWEST_PAIRS = 16
# The times that plain diffusion is given to cross the domain, as shares of a record.
CROSSINGS = (0.1, 1.0, 10.0, 100.0)
# The grid points, and the fewest snapshots, on which formulas are matched.
MATCHED_POINTS = 2**12
FEWEST_SNAPSHOTS = 8
# Formulas are of so many states and controls at most, since their search grows with each.
MOST_VARIABLES = 4


def of_slow_modes(study: PartialStudy, model: Model) -> Iterator[Model]:
    """The model with the terms that match the trapezoidal rule from one snapshot to the next.

    However far apart those are, it holds for waves that have hardly changed.
    """
    library = study.library
    table, change = _trapezoids(study)
    seen = set()
    for share, waves in itertools.product(CALM_SHARES, LONG_WAVES):
        band = (waves * (1 + bool(study.domain.walls)),) * study.axes
        space = sampling_of(study.domain._replace(band=band), table.device, share=1.0)
        calm = change.argsort()[: math.ceil(share * len(change))]
        rows = space.tested(table[:, calm]).flatten(1)
        totals = by_rate(rows @ rows.T, len(model.system.states))
        choices = [Choices(total, library.candidates, rows.shape[1] // 4) for total in totals]
        for price in PRICES[:2]:
            subsets = [each.simplest(price) for each in choices]
            found = model.with_terms(with_subsets(library, library.candidates, subsets).terms)
            if found.system.terms not in seen:
                seen.add(found.system.terms)
                yield found


def _trapezoids(study: PartialStudy) -> tuple[Tensor, Tensor]:
    """The terms and then the rates, as (columns, pairs, *grid), and how much each pair changes."""
    data = study.observed()
    blank = study.library.blank
    rows, first = torch.nonzero(data.times.diff() > 0).T
    kept = evenly(len(rows), max(FEWEST_PAIRS, PAIRED_POINTS // math.prod(data.grid)))
    pairs = data.cut(rows[kept], first[kept], first[kept] + 2)
    states = pairs.states.double()
    controls = pairs.control(pairs.times) if data.names.controls else states[..., :0]
    values = features(blank, study.library.candidates, states.device)
    ends = [
        values(input_table(blank.system, study.domain, states[:, k], controls[:, k]))
        for k in (0, 1)
    ]
    rates = (states.diff(dim=1) / pairs.per_sample(pairs.times.diff()))[:, 0]
    scaled = (states / states.new_tensor(blank.system.spread)).flatten(2, -2)
    size = scaled.var(2).mean((1, 2)) + ROUNDING
    table = torch.cat([(ends[0] + ends[1]) / 2, rates.movedim(-1, 0)])
    table /= size.sqrt().view(-1, *[1] * study.axes)
    return table, scaled.diff(dim=1).square().mean((1, 2, 3)) / size


def of_diffusion(study: PartialStudy, model: Model) -> Iterator[Model]:
    """Stable starts, for sensors that are too few to tell any derivative."""
    grid = study.domain.grid
    duration = float((study.observed().times[:, -1] - study.observed().times[:, 0]).max())
    orders = [Operator(tuple(row)) for row in (2 * np.eye(len(grid), dtype=int)).tolist()]
    for share in CROSSINGS if study.domain.order >= 2 else ():
        yield model.with_terms(
            {
                Term(state, slope(state, operator)): axis.length**2 / (share * duration)
                for state in range(len(model.system.states))
                for axis, operator in zip(grid, orders, strict=True)
            }
        )


def of_formulas(study: PartialStudy, model: Model) -> Iterator[Model]:
    """The model with the sums that match best, of the library's terms and wider reactions."""
    blank = study.library.blank
    variables = {leaf: extent for leaf, extent in extents(study).items() if leaf.op != "slope"}
    if len(variables) > MOST_VARIABLES:
        return
    samples = study.samples()
    samples = samples.draw(max(MATCHED_POINTS, FEWEST_SNAPSHOTS * samples.group))
    space = sampling_of(study.domain, torch.device("cpu"))
    shape = (samples.groups, *study.observed().grid)
    plain = [term for term in study.library.candidates if degree(term) <= USUAL_DEGREE]

    def tested(values: np.ndarray) -> np.ndarray:
        return space.tested(torch.from_numpy(values).view(-1, *shape)).flatten(1).numpy()

    def sums_for(rate: int) -> list[Sum]:
        leaves, weighted, rates = Regression.of_matching(blank, samples, rate)
        target = tested(rates)[0]
        weak = Regression(leaves, lambda values: tested(weighted(values)), target)
        forms = vocabulary(plain, variables, str(rate))
        return proposed_sums(forms, weak, PRICES[2], ROUNDING * float(target @ target))

    found = [*map(sums_for, range(len(blank.system.states)))]
    seen = set()
    for price in PRICES[:3]:
        sums = {rate: _cheapest(each, price) for rate, each in enumerate(found)}
        formula = with_sums(model, sums)
        if formula.system.terms not in seen:
            seen.add(formula.system.terms)
            yield formula


def _cheapest(sums: list[Sum], price: float) -> Sum:
    return min(sums, key=lambda each: judge.criterion(each.loss, each.cost, price, 0))
