"""What an exported file takes and gives, whatever its format."""

import functools
import operator
from typing import Any, NamedTuple

from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import Expr, nodes, output, substituted
from lightning_modules.fields.naming import name_of
from lightning_modules.fields.system import Model, System
from lightning_modules.flows.driving import lags
from lightning_modules.reporting.equations import direct_gains, rate_units


def rates_of(model: Model) -> list[Expr]:
    """With their terms, and in the user's unit of time."""
    sums = (functools.reduce(operator.add, parts) for parts in model.system.summands())
    return [rate * unit for rate, unit in zip(sums, rate_units(model).tolist(), strict=True)]


def in_states(system: System, expr: Expr) -> Expr:
    """With each output's definition in its place."""
    return substituted(expr, {output(k): each for k, each in enumerate(system.outputs)})


class Interface(NamedTuple):
    """`results` has the rates, and the outputs, jumps and starts where the model has any."""

    inputs: list[Expr]
    results: dict[str, list[Expr]]
    metadata: dict[str, Any]

    @classmethod
    def of(cls, model: Model, timed: bool = False, from_outputs: bool = False) -> "Interface":
        """With `from_outputs`, fractional rates that see only the outputs take them as inputs."""
        system = model.system
        rates = rates_of(model)
        from_outputs &= bool(system.orders) and not (system.hides_states or system.statements)
        from_outputs &= all(leaf.op != "state" for leaf in nodes(rates))
        results = {"rates": rates if from_outputs else [in_states(system, e) for e in rates]}
        if not (system.measures_states or from_outputs):
            results["outputs"] = [*system.outputs]
        if system.jumps:
            results["jumps"] = system.increments()
        if system.starts:
            results["starts"] = system.origins()
        used = {leaf.op if leaf.op == "time" else leaf for leaf in system.parts}
        used |= {"state", "control", "delayed", *["time"] * timed}
        inputs = [leaf for leaf in system.inputs if {leaf, leaf.op} & used]
        if from_outputs:
            inputs[: len(rates)] = map(output, range(len(rates)))
        return cls(inputs, results, _metadata(model, inputs) | {"results": [*results]})


def _metadata(model: Model, inputs: list[Expr]) -> dict[str, Any]:
    system = model.system
    delays = [
        (system.controls[delay.control], lag)
        for delay, lag in zip(system.delays, lags(model).tolist(), strict=True)
    ]

    def name(leaf: Expr) -> str:
        if leaf.op == "delayed":
            return "{}(t - {:.6g})".format(*delays[leaf.value])
        derivative = leaf.op == "state" and system.states[leaf.value].endswith("'")
        return system.states[leaf.value] if derivative else name_of(leaf, system)

    names = [*map(name, inputs)]
    metadata: dict[str, Any] = {
        "kind": "PDE" if system.domain else "FDE" if system.orders else "ODE",
        "inputs": names,
        "states": names[: len(system.states)],
        "controls": [*system.controls],
        "outputs": [*system.measured],
        "delays": [*map(list, delays)],
        "alpha": Evaluator(model).orders().squeeze().tolist() if system.orders else 1.0,
    }
    if system.domain:
        metadata |= {"space": [*system.domain.axes], "periods": [*system.domain.periods]}
        metadata["boundaries"] = system.domain.lines(system.states)[:-1]
    if system.orders:
        metadata["direct"] = direct_gains(model).tolist()
    return metadata
