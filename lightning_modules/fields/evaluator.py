"""A model evaluated by torch: for gradients, devices, fields on a grid, and export."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_modules.fields.expressions import ZERO, Expr, nodes, output, substituted
from lightning_modules.fields.networks import ACTIVATIONS, Network
from lightning_modules.fields.system import TERMS, Model

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")},
    **{
        name: getattr(torch, name)
        for name in ["div", "sin", "cos", "tan", "exp", "log", "sqrt", "abs", "sign"]
    },
    **{"min": torch.minimum, "max": torch.maximum},
    **ACTIVATIONS,
}
Leaves = Mapping[Expr, Tensor]


class Evaluator:
    """`values` stands for all of the parameters, as one vector that may need gradients."""

    def __init__(
        self,
        model: Model,
        device: torch.device | None = None,
        values: Tensor | None = None,
        functions: dict[str, Callable[..., Tensor]] = FUNCTIONS,
    ) -> None:
        self.system, self._functions = model.system, functions
        if values is None:
            values = torch.tensor(model.parameters.flat.values, device=device)
        self._values = values
        self._blocks = {name: values[start:end] for name, start, end in model.parameters.layout}

    @classmethod
    def of_vector(cls, model: Model, vector: Tensor) -> "Evaluator":
        """With `vector` for the free parameters."""
        flat = model.parameters.flat
        places = torch.from_numpy(np.flatnonzero(flat.free)).to(vector.device)
        return cls(model, values=vector.new_tensor(flat.values).index_put((places,), vector))

    def leaves(self, inputs: Tensor) -> dict[Expr, Tensor]:
        """From a table with the system's inputs, or the first of them, along its last axis."""
        return dict(zip(self.system.inputs, inputs.unbind(-1), strict=False))

    def network(self, network: Network) -> Callable[..., Tensor]:
        core = network.core(self._blocks[network.name], self._functions)
        centre, reach, gain = map(self._values.new_tensor, network[3:6])
        return lambda *args: (
            core((torch.stack(torch.broadcast_tensors(*args), -1) - centre) / reach) * gain
        )

    def function(
        self, exprs: Sequence[Expr], given: Sequence[Expr] = ()
    ) -> Callable[[Leaves], Tensor]:
        """From the leaves to the values of `exprs`, along a new first axis.

        Outputs follow from their definitions, but for those that will be `given` as leaves.
        """
        outputs = {
            output(k): e for k, e in enumerate(self.system.outputs) if output(k) not in given
        }
        if any(node in outputs for node in nodes(exprs) if node.op == "output"):
            exprs = [substituted(expr, outputs) for expr in exprs]
        slots = {node: slot for slot, node in enumerate(nodes(exprs))}
        known: list[Any] = [self._constant(node) for node in slots]
        leaves = [(slots[n], n) for n in slots if not n.args and known[slots[n]] is None]
        steps = [(slots[n], self._step(n), [slots[a] for a in n.args]) for n in slots if n.args]
        results, zero = [slots[expr] for expr in exprs], self._values.new_zeros(())

        def evaluate(given: Leaves) -> Tensor:
            values, like = known.copy(), next(iter(given.values()), zero)
            for slot, leaf in leaves:
                values[slot] = given[leaf]
            for slot, step, args in steps:
                values[slot] = step(*[values[arg] for arg in args])
            found = [values[k] if values[k].ndim else values[k].expand_as(like) for k in results]
            return torch.stack(found) if found else like.new_zeros(0, *like.shape)

        return evaluate

    def _constant(self, node: Expr) -> Tensor | None:
        if node.op == "parameter":
            return self._blocks[node.value[0]][node.value[1]]
        return self._values.new_full((), node.value) if node.op == "number" else None

    def _step(self, node: Expr) -> Callable[..., Tensor]:
        if node.op == "net":
            return self.network(next(n for n in self.system.networks if n.name == node.value))
        if node.op == "item":
            return partial(torch.select, dim=-1, index=node.value)
        return self._functions[node.op]

    def rates_from(self, given: Sequence[Expr] = ()) -> Callable[[Leaves], Tensor]:
        """From the leaves to the rates, along a last axis. The terms are one matrix product."""
        terms, count = self.system.terms, len(self.system.rates)
        fixed = [*self.system.rates] if not terms or set(self.system.rates) != {ZERO} else []
        places = {expr: k for k, expr in enumerate(dict.fromkeys(term.expr for term in terms))}
        values = self.function([*fixed, *places], given)
        if not terms:
            return lambda leaves: values(leaves).movedim(0, -1)
        where = torch.tensor([(len(fixed) + places[term.expr], term.rate) for term in terms])
        matrix = torch.eye(len(fixed) + len(places), count).to(self._values) * bool(fixed)
        matrix = matrix.index_put(tuple(where.T.to(matrix.device)), self._blocks[TERMS])
        return lambda leaves: torch.tensordot(values(leaves), matrix, ([0], [0]))

    @cached_property
    def _rates(self) -> Callable[[Leaves], Tensor]:
        return self.rates_from()

    def rates(self, *columns: Tensor) -> Tensor:
        """From the system's inputs, in one or more tables that stand side by side."""
        values = [column for table in columns for column in table.unbind(-1)]
        return self._rates(dict(zip(self.system.inputs, values, strict=False)))

    def outputs(self, states: Tensor, controls: Tensor) -> Tensor:
        if self.system.measures_states:
            return states[..., : len(self.system.outputs)]
        leaves = self.leaves(torch.cat([states, controls], -1))
        return self.function(self.system.outputs)(leaves).movedim(0, -1)

    def orders(self) -> Tensor:
        return self.function(self.system.orders)({})
