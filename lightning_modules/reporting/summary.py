"""The summary that a fit prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_modules.fields.system import Model
from lightning_modules.fitting.judge import Score
from lightning_modules.fitting.study import Structure
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.reporting import equations

# An interval wider than this says that the data do not determine the order.
UNDETERMINED = 0.1


def order_labels(model: Model, stem: str, joint: str = "/") -> list[str]:
    system = model.system
    return [stem + joint + name for name in system.states] if len(system.orders) > 1 else [stem]


def of_stages(record: Sequence[tuple[str, float, bool]], best: Score) -> list[str]:
    lines = ["Stages, with their validation error as a share of the variance:"]
    lines += [
        f"  {name:<34} {error:9.2e}{'' if kept else '  (not kept)'}" for name, error, kept in record
    ]
    lines.append(f"Validation error: {best.error:.3g} of the variance.")
    if best.diverged:
        lines.append(f"Warning: {100 * best.diverged:.2g} % of the validation roll-outs diverge.")
    return lines


def of_model(model: Model, structure: Structure, facts: Mapping[str, Any]) -> list[str]:
    system, lines = model.system, equations.lines(model)
    if any("γ[" in line for line in lines):
        lines.append("γ[s] is the stream function: Δγ = −s.")
    if "cutoffs" in facts:
        each = ", ".join(
            f"{k} for {name}" for k, name in zip(facts["cutoffs"], system.measured, strict=True)
        )
        lines.append(
            f"Cutoff K in time: {each}, of N = {facts['samples']} samples (--model.cutoff)."
        )
    if system.domain:
        band, modes = [*system.domain.band], [*system.domain.modes]
        lines.append(f"Modes in space that the data excite: {band}; in roll-outs: {modes}.")
    if structure.angles:
        lines.append(
            f"Angles: {', '.join(system.states[k] for k in structure.angles)} (--model.angles)."
        )
    if structure.hidden:
        lines.append(
            f"Hidden states: {structure.hidden} time derivative(s) of each state (--model.hidden)."
        )
    if system.degree != INTERPOLATIONS["cubic"]:
        name = next(name for name, k in INTERPOLATIONS.items() if k == system.degree)
        lines.append(f"Controls between samples: {name} (--model.interpolation).")
    lines += _of_orders(model, facts) if system.orders else []
    return [*lines, f"Network's share of the rate: {100 * facts['network_share']:.3g} %"]


def _of_orders(model: Model, facts: Mapping[str, Any]) -> list[str]:
    lines, keys = [], (order_labels(model, stem) for stem in ("alpha", "alpha_low", "alpha_high"))
    for symbol, *own in zip(order_labels(model, "α", " of "), *keys, strict=True):
        alpha, low, high = (facts[key] for key in own)
        if not facts["interval"]:
            lines.append(f"{symbol} = {alpha:.4f}. No interval was sought for it.")
            continue
        lines.append(f"{symbol} = {alpha:.4f}, with the 95 % interval [{low:.4f}, {high:.4f}].")
        if high - low > UNDETERMINED:
            lines.append(
                f"The data do not determine {symbol}: each order in the interval has a field that "
                "fits. More initial states would narrow it."
            )
        elif high == 1:
            lines.append(
                "The data show no memory: an ordinary differential equation fits them as well."
            )
    if facts["lone_curve"] and facts["interval"]:
        lines.append(
            "This α assumes the simplest field that fits, since one curve can suit almost any order."
        )
    return lines
