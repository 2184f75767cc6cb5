"""The summary that a fit prints."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_modules.fields.expressions import nodes, state
from lightning_modules.fields.system import Model
from lightning_modules.fitting.study import Structure
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.reporting import equations
from lightning_modules.reporting.report import digits_of

# Parameters whose intervals are printed. The report has all.
MOST_LISTED = 30


def of_stages(record: Sequence[tuple[str, float, bool]]) -> list[str]:
    lines = [
        f"  {name:<34} {error:9.2e}{'' if kept else '  (not kept)'}" for name, error, kept in record
    ]
    return ["Stages, with their validation error as a share of the variance:", *lines] * bool(lines)


def of_equations(model: Model, facts: Mapping[str, Any]) -> list[str]:
    """With each number to the digits that it earns."""
    return equations.lines(model, facts.get("digits", equations.DIGITS))


def of_model(model: Model, structure: Structure, facts: Mapping[str, Any]) -> list[str]:
    system = model.system
    lines = of_equations(model, facts)
    if any("γ[" in line for line in lines):
        lines.append("γ[s] is the stream function: Δγ = −s.")
    lines += _of_parameters(facts.get("report", {}).get("parameters", {}))
    if "cutoffs" in facts:
        pairs = zip(facts["cutoffs"], system.measured, strict=True)
        each = ", ".join(f"{cutoff} for {name}" for cutoff, name in pairs)
        lines.append(
            f"Cutoff K in time: {each}, of N = {facts['samples']} samples (--model.cutoff)."
        )
    if system.domain:
        lines += system.domain.lines(system.states)
    turned = {*nodes(part for part in system.parts if part.op in ("sin", "cos"))}
    if angles := [system.states[k] for k in structure.angles if state(k) in turned]:
        lines.append(f"Angles: {', '.join(angles)} (--model.angles).")
    if structure.hidden:
        lines.append(
            f"Hidden states: {structure.hidden} time derivative(s) of each state (--model.hidden)."
        )
    if system.degree != INTERPOLATIONS["cubic"]:
        name = next(name for name, k in INTERPOLATIONS.items() if k == system.degree)
        lines.append(f"Controls between samples: {name} (--model.interpolation).")
    if "lines" not in facts and "alpha" in facts:
        lines.append(f"α = {facts['alpha']:.4f}.")
    if facts.get("network_share"):
        lines.append(f"Network's share of the rate: {100 * facts['network_share']:.3g} %")
    return [*lines, *facts.get("lines", [])]


def _of_parameters(parameters: Mapping[str, Mapping[str, Any]]) -> list[str]:
    lines = []
    width = max(map(len, parameters), default=0)
    for label, found in [*parameters.items()][:MOST_LISTED]:
        size = math.floor(math.log10(abs(found["value"] or 1)))
        decimals = digits_of(found) - 1 - size
        value, low, high = (
            "?" if found[key] is None else f"{round(found[key], decimals):.10g}"
            for key in ("value", "low", "high")
        )
        lines.append(f"    {label:<{width}}  {value:>11}  [{low}, {high}]")
    if len(parameters) > MOST_LISTED:
        lines.append(f"    and {len(parameters) - MOST_LISTED} more; see fit --output")
    return ["Parameters, with 95 % intervals:", *lines] * bool(lines)


def of_report(report: Mapping[str, Any], said: Sequence[str]) -> list[str]:
    """Without the notes that are among the lines already `said`."""
    baselines = report["baselines"]
    each = ", ".join(f"{size:.3g} for {name}" for name, size in report["rmse"].items())
    return [
        *(f"Note: {note}" for note in report["notes"] if note not in said),
        f"Held-out error: {report['error']:.3g} of the variance. The mean has "
        f"{baselines['mean']:.3g}, and the best linear model {baselines['linear']:.3g}.",
        f"Its RMS in the data's units: {each}.",
        f"Verdict: {report['verdict']}. {report['reason']}",
    ]
