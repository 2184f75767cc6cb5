"""Notes on a model: what the data leave open, what it does not use, and where it misses."""

from collections.abc import Mapping, Sequence

import numpy as np

from datamodules.cleaning import rows_text
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import nodes
from lightning_modules.fields.system import Model, Term
from lightning_modules.fitting import judge
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.study import Study
from lightning_modules.reporting import equations
from lightning_modules.reporting.checks import Runs

# Parameters, and pairs of terms, that a note names.
MOST_NAMED = 4
# The rows of the library's table on which terms are compared, and the share that is rounding.
ROWS, SAME = 2048, 1e-8
# A miss is local if a hundredth of the samples hold this share of the error. Noise gives 0.08.
LOCAL = 0.7
# Errors below this many deviations are not worth a note.
NOTABLE = 0.2


def unused_controls(model: Model, ranges: Sequence[Sequence[float]]) -> list[str]:
    system = model.system
    used = {part.value for part in system.parts if part.op == "control"}
    used |= {delay.control for delay in system.delays}
    used |= {part.value[0] - len(system.states) for part in system.parts if part.op == "slope"}
    swings = np.ptp(ranges, axis=0)
    notes = []
    for place, name in enumerate(system.controls):
        if swings[place] == 0 and not system.statements:
            notes.append(f"The control {name!r} never changes, so its effect is undetermined.")
        elif place not in used:
            notes.append(f"The control {name!r} is unused: the model does not depend on it.")
    return notes


def undetermined(parameters: Mapping[str, Mapping[str, float | None]]) -> list[str]:
    """Those whose interval has no end, or holds zero."""
    vague = [
        name
        for name, found in parameters.items()
        if found["low"] is None or found["high"] is None or found["low"] < 0 < found["high"]
    ]
    more = f" and {len(vague) - MOST_NAMED} more" * (len(vague) > MOST_NAMED)
    named = ", ".join(f'"{name}"' for name in vague[:MOST_NAMED]) + more
    return [f"Undetermined, even in sign: {named}."] * bool(vague)


def alike_terms(study: Study, model: Model, parameters: Mapping[str, Mapping]) -> list[str]:
    """Terms that another, no longer, could replace within the uncertainty of the coefficient.

    Beside the rate's other terms, the two then enclose an angle whose sine is below the
    coefficient's relative error.
    """
    library = study.library
    system = model.system
    if (
        system.inputs != library.blank.system.inputs
        or system.outputs != library.blank.system.outputs
    ):
        return []
    # Noise in a field parts its values from its derivatives, which are filtered.
    blur = 2 * study.roughness if isinstance(study, OrdinaryStudy) and system.domain else 0.0
    own = [term.expr for term in system.terms]
    longest = max(map(judge.term_cost, own), default=0)
    rivals = [expr for expr in library.candidates if judge.term_cost(expr) <= longest]
    if not rivals:
        return []
    evaluator = Evaluator(model)
    probe = library.probe[:: 1 + len(library.probe) // ROWS]
    table = evaluator.function([*own, *rivals])(evaluator.leaves(probe)).T.numpy()
    table = np.nan_to_num(table / (np.linalg.norm(table, axis=0) + 1e-300), posinf=0, neginf=0)
    pairs = []
    for place, term in enumerate(system.terms):
        found = parameters.get(label := _label(model, term), {})
        if None in (found.get("low"), found.get("high")) or not found["value"]:
            continue
        doubt = ((found["high"] - found["low"]) / 2 / found["value"]) ** 2
        others = [k for k, each in enumerate(system.terms) if each.rate == term.rate and k != place]
        basis = np.linalg.qr(table[:, others])[0]
        rest = table - basis @ (basis.T @ table)
        sizes = np.square(rest).sum(0)
        sines = 1 - (rest[:, place] @ rest) ** 2 / (sizes[place] * sizes + 1e-300)
        close = ((sines < doubt + blur + SAME) & (sizes > SAME) & (doubt < 1))[len(own) :]
        swaps = [rivals[k] for k in np.flatnonzero(close) if rivals[k] != term.expr]
        swaps = [expr for expr in swaps if judge.term_cost(expr) <= judge.term_cost(term.expr)]
        pairs += [f'"{label}" from "{_label(model, Term(term.rate, expr))}"' for expr in swaps[:1]]
    advice = "More varied starts or controls would."
    return [f"The data cannot tell {', nor '.join(pairs[:MOST_NAMED])}. {advice}"] * bool(pairs)


def _label(model: Model, term: Term) -> str:
    """That of the term's coefficient. It is empty for a term with parameters inside."""
    if any(part.op == "parameter" for part in nodes([term.expr])):
        return ""
    alone = model.held().with_terms({term: 1.0})
    return equations.labels(alone)[0] or ""


def local_misses(own: Runs) -> list[str]:
    """Says where, if a few rows hold most of the error over all of the data."""
    squares = np.nan_to_num(np.square(own.errors()), posinf=0).max(-1)
    if squares.ndim != 2 or squares.size < 100:
        return []
    count = squares.size // 100
    worst = np.partition(squares.ravel(), -count)[-count:]
    if worst.sum() <= LOCAL * squares.sum() or worst.max() < NOTABLE**2:
        return []
    rows, samples = np.nonzero(squares >= max(worst.min(), worst.max() / 100))
    where = rows_text(rows, samples, len(squares) > 1)
    return [f"Most of the model's error on its own data lies in {where}."]
