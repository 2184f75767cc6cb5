"""Chooses a first-order model's structure from the data, before any training."""

from typing import TYPE_CHECKING

import torch

from datamodules.errors import require
from datamodules.trajectories import evenly
from lightning_modules.base import INTERPOLATIONS
from lightning_modules.fields.field import Field
from lightning_modules.fields.library import ordinary_terms, partial_terms
from lightning_modules.fitting.matching import candidates, choose
from solvers.spectral.space import Grid, operators

if TYPE_CHECKING:
    from lightning_modules.first_order import FirstOrderModel

# The history that `test` gives a model with hidden states, unless it is told otherwise.
HIDDEN_HISTORY = 50


@torch.no_grad()
def choose_structure(model: "FirstOrderModel") -> None:
    (_partial if model.data.observed().grid else _ordinary)(model)


def _ordinary(model: "FirstOrderModel") -> None:
    names = model.data.observed().names

    def adopt(hidden: int, degree: int) -> None:
        terms = ordinary_terms(len(names.states) * (1 + hidden) + len(names.controls))
        model.adopt({"hidden": hidden, "degree": degree, "history": HIDDEN_HISTORY if hidden else 1, "terms": terms})

    adopt(model.hparams["hidden"] or 0, INTERPOLATIONS.get(model.hparams["interpolation"], 3))


def _partial(model: "FirstOrderModel") -> None:
    """The modes that the data excite, and the derivatives that the best polynomial needs."""
    data, options = model.data.observed(), model.hparams
    require(not options["hidden"], "--model.hidden is for ODEs only")
    rows, samples = evenly(len(data), 16), evenly(int(data.lengths.min()), 32)
    band = Grid(data.grid, data.periods).band(data.states[rows[:, None], samples].flatten(0, 1).movedim(-1, 1))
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
    own, inputs = model.field, len(model.input_names)
    model.field = trial = Field(inputs, states, structure["terms"], None)
    model.flow = model.flow_of(trial)
    trial.standardise(model.samples().inputs, own.rate_scale)
    grams, count = model.flow.regression(model.targets(), model.samples())
    choose(trial, candidates(trial, grams, count, dense=False), model.score, model.threshold)
    used = {place for k in torch.nonzero(trial.mask.any(1))[:, 0].tolist() for place in trial.terms[k]}
    model.adopt(structure | {"seen": sorted(used | set(range(pointwise)))})
    if model.field.terms:
        model.field.set_polynomial(trial.coefficients)
