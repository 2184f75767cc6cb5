"""The structure of a PDE: its modes, and the inputs of its network."""

from typing import TYPE_CHECKING

import torch

from datamodules.errors import require
from datamodules.trajectories import evenly
from lightning_modules.fields.library import partial_terms
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.stages import matching
from lightning_modules.structure.trials import stand_in
from solvers.spectral.space import Grid, operators

if TYPE_CHECKING:
    from lightning_modules.first_order import FirstOrderModel


def choose_partial(model: "FirstOrderModel") -> None:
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
    trial = stand_in(model)
    terms = trial.mask
    poor = model.score().error > matching.GOOD_POLYNOMIAL
    if poor and (base := model.flow.beside_network(model.targets())) is not None:
        terms = base != 0
    used = {place for k in torch.nonzero(terms.any(1))[:, 0].tolist() for place in trial.terms[k]}
    model.adopt(structure | {"seen": sorted(used | set(range(pointwise)))})
    if model.field.terms:
        model.field.set_polynomial(trial.coefficients)
