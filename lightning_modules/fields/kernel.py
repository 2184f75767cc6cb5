"""A model evaluated by the compiled kernel, for all that is sequential or needs Jacobians."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.func import jacrev, vmap

from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import ONE, Expr, operands
from lightning_modules.fields.networks import Network
from lightning_modules.fields.system import Model, System
from solvers.compiled.tape import Program, Tape

Part = Literal["rates", "outputs", "origins", "lags"]


def compiles(model: Model) -> bool:
    """A user's own module is torch code, which only torch can run."""
    return all(network.built_in for network in model.system.networks)


def program(model: Model, part: Part = "rates") -> Program:
    key, compiled = (part, model.parameters.layout), model.system.compiled
    if key not in compiled:
        compiled[key] = _record(model, part)
    return compiled[key].bind(*model.parameters.flat[:2])


def check(model: Model) -> None:
    """Raise where a model's parts do not fit together, since the kernel checks no index."""
    system = model.system
    lengths = {len(part) for part in (system.states, system.rates, system.centre, system.spread)}
    outputs = {len(part) for part in (system.measured, system.outputs, system.output_spread)}
    if len(lengths) > 1 or len(outputs) > 1 or len(system.orders) not in {0, 1, *lengths}:
        raise ValueError("the system's parts differ in length")
    if any(not 0 <= delay.control < len(system.controls) for delay in system.delays):
        raise ValueError("a delayed control is not among the controls")
    if compiles(model):
        program(model, "rates")
    for part in ("outputs", "origins", "lags"):
        program(model, part)


def _record(model: Model, part: Part) -> Tape:
    system, networks = model.system, {n.name: n for n in model.system.networks}
    tape = Tape(len(system.states), len(system.inputs))
    places = {name: range(start, end) for name, start, end in model.parameters.layout}
    known: dict[Expr, Any] = {leaf: register for register, leaf in enumerate(system.inputs)}

    def record(expr: Expr) -> Any:
        if expr not in known:
            known[expr] = write(expr, [record(arg) for arg in expr.args])
        return known[expr]

    def write(expr: Expr, args: list[Any]) -> Any:
        match expr.op:
            case "number":
                return tape.constant(expr.value)
            case "parameter":
                return tape.parameter(places[expr.value[0]][expr.value[1]])
            case "output":
                return record(system.outputs[expr.value])
            case "net":
                return _network(tape, networks[expr.value], args, places[expr.value])
            case "item":
                return args[0][expr.value]
        return tape.apply(expr.op, *args)

    def pair(expr: Expr) -> tuple[int, int]:
        first, second = expr.args if expr.op == "mul" else (ONE, expr)
        return record(first), record(second)

    sums = _sums(system, part)
    tape.close([[pair(e) for each in parts for e in operands(each, "add")] for parts in sums])
    return tape


def _sums(system: System, part: Part) -> list[list[Expr]]:
    """A system that jumps has a second result for each state, after all of the rates."""
    if part == "rates":
        return system.summands() + [[jump] for jump in system.increments() if system.jumps]
    if part == "origins":
        return [[expr] for expr in system.origins()]
    return [[expr] for expr in (system.outputs if part == "outputs" else _lags(system))]


def _lags(system: System) -> list[Expr]:
    return [delay.lag for delay in system.delays]


def _network(tape: Tape, network: Network, args: list[int], weights: range) -> list[int]:
    if (len(args), len(weights)) != (network.sizes[0], sum(network.parts)) or min(
        network.sizes
    ) < 1:
        raise ValueError("a network does not fit its inputs or its weights")
    values: Any = [
        tape.apply("mul", tape.apply("sub", arg, tape.constant(centre)), tape.constant(1 / reach))
        for arg, centre, reach in zip(args, network.centre, network.reach, strict=True)
    ]
    for layer, size in enumerate(network.sizes[1:]):
        activation = network.kind if layer < len(network.sizes) - 2 else None
        values = tape.dense(values, size, activation, weights[sum(network.parts[: 2 * layer])])
    gains = zip(values, network.gain, strict=True)
    return [tape.apply("mul", value, tape.constant(gain)) for value, gain in gains]


def jacobians(
    model: Model, inputs: np.ndarray, part: Part = "rates"
) -> tuple[np.ndarray, np.ndarray]:
    """The values at each row of inputs, and their derivatives in the free parameters and states.

    The table may leave out inputs at its end that the model does not use.
    """
    vector, count = model.parameters.vector, len(model.system.states)
    if part != "rates" or compiles(model):
        from solvers.compiled import interpreter

        tape = program(model, part)
        tape = tape._replace(results=count) if part == "rates" else tape
        return interpreter.jacobians(tape, inputs, len(vector))

    def rates(unknowns: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        evaluator = Evaluator.of_vector(model, unknowns[:-count])
        values = evaluator.rates(unknowns[None, -count:], others[None])[0]
        return values, values

    def row(given: Tensor) -> tuple[Tensor, Tensor]:
        unknowns = torch.cat([torch.from_numpy(vector), given[:count]])
        return jacrev(rates, has_aux=True)(unknowns, given[count:])

    slopes, values = vmap(row, chunk_size=1024)(torch.from_numpy(inputs))
    return values.numpy(), slopes.numpy()
