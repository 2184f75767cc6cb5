"""What a fit of written equations adds to its report."""

import math
from typing import Any

import numpy as np
import torch

from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.language import line_of
from lightning_modules.fields.system import NAMED, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.written import WrittenStudy
from lightning_modules.reporting.intervals import Uncertainty, uncertainty
from lightning_modules.reporting.profiles import profiled
from lightning_modules.structure.multistart import downhill
from lightning_modules.structure.population import Population
from lightning_modules.structure.written import BEFORE, optima

# Twice the log of a likelihood ratio that 95 % intervals allow.
ALIKE = 3.84
CURVE_POINTS = 101


def conclusion(study: WrittenStudy, model: Model) -> dict[str, Any]:
    """As facts: profile intervals, notes, each trajectory's parameters, and the learnt curves."""
    notes = [*_miscased(model), *_before_the_record(model)]
    fit = study.whole_fit(model)
    if fit is not None and not math.isfinite(fit.loss):
        return {"notes": notes}
    doubt = uncertainty(study, model, fit)
    intervals = profiled(fit, doubt) if fit and doubt and not model.system.domain else {}
    each = _by_trajectory(fit) if fit else {}
    lines = [
        f"Between trajectories, {name} has the mean {found['mean']:.4g} and the standard "
        f"deviation {found['spread']:.2g}."
        for name, found in each.items()
    ]
    notes += _rival(study, model, doubt, intervals) if doubt else []
    facts = {"notes": notes, "lines": lines, "intervals": intervals, "parameters": each}
    return facts | {"functions": _curves(study, model, fit)}


def _miscased(model: Model) -> list[str]:
    columns = {name.casefold(): name for name in (*model.system.measured, *model.system.controls)}
    return [
        f"{name} is fitted as a parameter, and differs only by case from the column "
        f"{columns[name.casefold()]!r}."
        for name in model.system.names
        if name.casefold() in columns
    ]


def _before_the_record(model: Model) -> list[str]:
    return [
        f"Before a record begins, a delayed control is taken as {100 * share:.0f} % of its first "
        "value, which fits best."
        for share in model.parameters[BEFORE].values
    ]


def _by_trajectory(fit: Fit) -> dict[str, dict[str, Any]]:
    population, evaluator = Population.of(fit.model), Evaluator(fit.model)
    if not population.places:
        return {}
    first = np.asarray(fit.residual.flow.times)[:, 0] == 0
    starts = torch.from_numpy(fit.starts[first] if first.any() else fit.starts)
    table = evaluator.function(population.values(fit.model))(evaluator.leaves(starts)).numpy()
    return {
        fit.model.system.names[place]: {
            "mean": float(values.mean()),
            "spread": float(values.std(ddof=min(1, len(values) - 1))),
            "each": values.tolist(),
        }
        for place, values in zip(population.places, table, strict=True)
    }


def _rival(
    study: WrittenStudy, model: Model, doubt: Uncertainty, intervals: dict[str, Any]
) -> list[str]:
    """Another optimum that fits alike, with parameters far outside of their intervals."""
    named, names = model.parameters[NAMED], model.system.names
    best, *others = optima(study)
    rows = np.searchsorted(doubt.places, np.flatnonzero(model.parameters.among_free(NAMED)))
    width = np.full(len(names), math.inf)
    width[named.free] = (doubt.high - doubt.low)[rows]
    for name, (_, low, high) in intervals.items():
        width[names.index(name)] = high - low
    own = best.fit.model.parameters[NAMED].values
    allowed = best.fit.mean * (1 + ALIKE / best.fit.noise.effective) + 1e-14
    alike = [k.fit for k in others if k.level == best.level and k.fit.mean <= allowed]
    for fit in alike:
        values = fit.model.parameters[NAMED].values
        apart = abs(values - own) > np.maximum(2 * width, 0.05 * abs(own))
        if apart.any() and not (model.networks or Population.of(model).places):
            values = (
                downhill(study.settled(fit.model, whole=True)[0]).model.parameters[NAMED].values
            )
            listed = ", ".join(f"{names[k]} = {values[k]:.3g}" for k in np.flatnonzero(apart))
            return [
                f"A second solution fits alike, with {listed}. Give a guess or bounds with "
                "--model.parameters to choose."
            ]
    return []


def _curves(study: WrittenStudy, model: Model, fit: Fit | None) -> list[dict[str, Any]]:
    """Each unknown function against each argument, with the others at their medians."""
    evaluator, curves = Evaluator(model), []
    for unknown, network in zip(study.written.unknowns, model.system.networks, strict=True):
        leaves = evaluator.leaves(study.inputs_along(fit))
        seen = evaluator.function(model.arguments(network.name))(leaves)
        line = torch.tensor(model.parameters[line_of(network.name)].values)
        for place, argument in enumerate(unknown.words):
            table = seen.median(1).values[:, None].repeat(1, CURVE_POINTS)
            table[place] = torch.linspace(*seen[place].aminmax(), CURVE_POINTS, dtype=seen.dtype)
            values = line[0] + line[1:] @ table + evaluator.network(network)(*table)[:, 0]
            label = f"net({', '.join(unknown.words)}) in {unknown.label}"
            curves.append(
                {
                    "name": label,
                    "argument": argument,
                    "x": table[place].tolist(),
                    "y": values.tolist(),
                }
            )
    return curves
