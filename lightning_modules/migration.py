"""Checkpoints of earlier formats, rewritten in today's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_modules.fields.domain import Domain
from lightning_modules.fields.expressions import (
    TIME,
    ZERO,
    control,
    output,
    product,
    state,
)
from lightning_modules.fields.library import waves
from lightning_modules.fields.networks import BUILT_IN, Network, from_tensors
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.plain import to_plain
from lightning_modules.fields.system import Model, System, Term
from lightning_modules.fitting.fractional import with_direct, with_orders
from lightning_modules.fitting.study import Structure


def from_format_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held a module's tensors, and a `spec` of its structure.

    The stages have changed since, so a fit cannot be resumed. It starts anew from its best model.
    """
    saved = dict(checkpoint["fieldfit"])
    spec = saved.pop("spec")
    axes, domain = tuple(spec["names"][2]), None
    if axes:
        domain = (axes, *(tuple(spec[key]) for key in ("periods", "band", "modes")), spec["order"])
    known = {key: spec[key] for key in Structure._fields if key in spec}
    known |= {key: tuple(known[key]) for key in ("angles", "seen") if key in known}
    structure = Structure(**known, domain=Domain.restored(domain) if domain else None)
    schedule = checkpoint.get("callbacks", {}).get("Schedule", {})
    best = schedule.get("best_weights") or schedule.get("stage_weights")
    latest, best = (
        weights and to_plain(_model(saved, spec, structure, weights))
        for weights in (checkpoint["state_dict"], best)
    )
    saved |= {"format": 2, "structure": structure._asdict() | {"domain": domain}}
    return {"fieldfit": saved | {"equations": latest, "best": best}}


def _model(
    saved: dict[str, Any], spec: dict[str, Any], structure: Structure, weights: dict[str, Tensor]
) -> Model:
    options, fractional = saved["options"], saved["model"] == "NeuralFDE"
    own = {
        key.removeprefix("flow.").removeprefix("field."): value for key, value in weights.items()
    }
    centre, spread, reach, offset, size = (
        own[key].tolist() for key in ("centre", "spread", "reach", "offset", "size")
    )
    measured, controls, _ = map(tuple, spec["names"])
    states = tuple(name + "'" * order for order in range(1 + structure.hidden) for name in measured)
    count, outputs = len(states), tuple(map(state, range(len(measured))))
    scales = (tuple(centre[:count]), tuple(spread[:count]), tuple(spread[: len(measured)]))
    unit = float(own.get("time_scale", 1))
    system = System(
        states,
        controls,
        measured,
        (ZERO,) * count,
        outputs,
        *scales,
        structure.degree,
        time_unit=unit,
        domain=structure.domain,
    )
    model, inputs = Model(system), [leaf for leaf in system.inputs if leaf != TIME]
    inputs += waves([*map(state, structure.angles)])
    if fractional:
        inputs = [*map(output, range(count)), *map(control, range(len(controls)))]
        if options["time_input"]:  # which was counted in the system's unit
            inputs.append(TIME)
            for values in (centre, reach, offset, size):
                values[-1] *= unit
        hidden = torch.tanh(own["order.hidden.0.weight"][:, 0] * 0.99 + own["order.hidden.0.bias"])
        alpha = torch.sigmoid(own["order.output.weight"] @ hidden + own["order.output.bias"])
        model = with_orders(model, torch.where(own["order.whole"], 1.0, alpha).tolist())
        gains = (own["gain"] * own["has_direct"]).numpy() * np.outer(
            spread[:count], np.reciprocal(size[count : count + len(controls)])
        )
        model = with_direct(model, gains if gains.any() else None)
    library = [term for term in spec["terms"] if options["field"] == "default" or len(term) <= 1]
    table, terms = (own["coefficients"] * own["mask"] * own["rate_scale"]).numpy(), {}
    for rate, row in zip(*np.nonzero(table.T), strict=True):
        term = Term(int(rate), product(inputs[k] - offset[k] for k in library[row]))
        terms[term] = table[row, rate] / np.prod([size[k] for k in library[row]])
    model = model.with_terms(terms)
    if not own["network_scale"].any():
        return model
    seen = structure.seen or range(len(inputs))
    scaling = (
        *(tuple(values[k] for k in seen) for values in (centre, reach)),
        tuple(own["network_scale"].tolist()),
    )
    named = {
        key.removeprefix("network."): value
        for key, value in own.items()
        if key.startswith("network.")
    }
    network = Network("network", options["field"], (len(seen), count), *scaling)
    if options["field"] in BUILT_IN:
        kind = "silu" if options["field"] == "mlp" and not fractional else "tanh"
        sizes = (len(seen), *(len(value) for key, value in named.items() if key.endswith("bias")))
        block = Block.of(torch.cat([value.t().flatten() for value in named.values()]).numpy())
        network = network._replace(kind=kind, sizes=sizes)
    else:
        network, block = from_tensors(
            network, named, [value.is_floating_point() for value in named.values()]
        )
    return model.with_network(network, block, [inputs[k] for k in seen])
