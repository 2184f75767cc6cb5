"""A field as the rate of an ODE."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from lightning_modules.fields.equation import coefficients
from lightning_modules.fields.field import Field
from solvers.ode import ArrayRate

ACTIVATIONS: dict[type, Callable[[np.ndarray], np.ndarray]] = {
    nn.Tanh: np.tanh,
    nn.SiLU: lambda x: x / (1 + np.exp(-x)),
}


class FieldRate:
    def __init__(self, field: Field) -> None:
        self.field = field

    def __call__(self, y: Tensor, u: Tensor) -> Tensor:
        return self.field(torch.cat([y, u], -1))

    @torch.no_grad()
    def on_arrays(self) -> ArrayRate | None:
        """With every scaling folded into the weights. None for a network of the user's own."""
        field = self.field
        layers = _layers(field) if field.uses_network else []
        if layers is None:
            return None
        weights = coefficients(field)[field.active].T.numpy()
        first, *others = field.active_factors.T.numpy()
        offset = field.offset[:, None].numpy() if field.offset.any() else None
        phases = field.phases.numpy()
        tables: dict[int, np.ndarray] = {}

        def rate(y: np.ndarray, u: np.ndarray) -> np.ndarray:
            states, given, count = len(y), len(y) + len(u), y.shape[1]
            if count not in tables:
                tables[count] = np.ones((len(field.centre) + 1, count))  # and the constant 1
            inputs = tables[count]
            inputs[:states], inputs[states:given] = y, u
            if len(phases):
                turning = phases @ inputs[:given]
                inputs[given:-1] = np.concatenate([np.sin(turning), np.cos(turning)])
            if offset is not None:
                inputs[:-1] -= offset
            terms = inputs.take(first, 0)
            for factor in others:
                terms *= inputs.take(factor, 0)
            for matrix, bias, activation in layers:
                inputs = activation(matrix.dot(inputs) + bias)
            return weights.dot(terms) + inputs if layers else weights.dot(terms)

        return rate


def _layers(field: Field) -> list[tuple[np.ndarray, np.ndarray, Callable]] | None:
    """From the inputs less their offsets, and a constant, to the network's part of the rate."""
    network = field.network
    if type(network) is not nn.Sequential:
        return None
    linears = [m for m in network if isinstance(m, nn.Linear)]
    matrices, biases = [m.weight for m in linears], [m.bias for m in linears]
    scaled = torch.diag(1 / field.reach)[field.seen]
    scaled = torch.cat([scaled, scaled @ (field.offset - field.centre)[:, None]], 1)
    folded = [matrices[0] @ scaled, *matrices[1:-1], field.network_scale[:, None] * matrices[-1]]
    shifts = [*biases[:-1], field.network_scale * biases[-1]]
    activations = [*(ACTIVATIONS[type(m)] for m in list(network)[1::2]), lambda x: x]
    return [
        (matrix.detach().numpy(), shift.detach().numpy()[:, None], activation)
        for matrix, shift, activation in zip(folded, shifts, activations, strict=True)
    ]
