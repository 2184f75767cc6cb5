"""The parameters of a field that a second-order method moves, as one vector."""

import torch
from torch import Tensor
from torch.func import functional_call, jacrev, vmap

from lightning_modules.fields.field import Field

# A network with more weights than this has only its smaller layers moved.
MOST_WEIGHTS = 1200


class Tunables:
    """The coefficients in `terms` (the field's own by default), then the network's weights."""

    def __init__(self, field: Field, terms: Tensor | None = None, network: bool = False) -> None:
        self.field = field
        self.terms = (field.mask if terms is None else terms) & field.adjustable
        self._term, self._output = torch.nonzero(self.terms).T
        self.coefficient_count = len(self._term)
        self._weights: dict[str, Tensor] = {}
        if network and field.network is not None and field.uses_network:
            named = [item for item in field.network.named_parameters() if item[1].requires_grad]
            room = MOST_WEIGHTS
            for name, weight in sorted(named, key=lambda item: item[1].numel()):
                if weight.numel() <= room:
                    self._weights[name] = weight
                    room -= weight.numel()
        self.count = self.coefficient_count + sum(w.numel() for w in self._weights.values())

    def vector(self) -> Tensor:
        parts = [self.field.coefficients[self._term, self._output], *self._weights.values()]
        return torch.cat([part.detach().flatten() for part in parts])

    @torch.no_grad()
    def assign(self, vector: Tensor) -> None:
        sizes = [self.coefficient_count, *(weight.numel() for weight in self._weights.values())]
        coefficients, *weights = vector.split(sizes)
        self.field.coefficients[self._term, self._output] = coefficients
        for weight, values in zip(self._weights.values(), weights, strict=True):
            weight.copy_(values.view_as(weight))

    @torch.no_grad()
    def jacobian(self, inputs: Tensor) -> Tensor:
        """The rates' derivatives at `inputs` (rows, inputs), as (rows, outputs, count)."""
        field = self.field
        jacobian = inputs.new_empty(len(inputs), len(field.rate_scale), self.count)
        values = field.monomials(inputs, field.factors[self._term])
        selector = torch.diag(field.rate_scale)[:, self._output]
        torch.mul(values[:, None], selector, out=jacobian[..., : self.coefficient_count])
        if self._weights:
            network = field.network
            assert network is not None

            def rate(weights: dict[str, Tensor], row: Tensor) -> Tensor:
                return functional_call(network, weights, row[None])[0] * field.network_scale

            weights = {name: weight.detach() for name, weight in self._weights.items()}
            slopes = vmap(jacrev(rate), (None, 0))(weights, field.network_inputs(inputs))
            start = self.coefficient_count
            for slope in slopes.values():
                flat = slope.flatten(2) if slope.ndim > 2 else slope[..., None]
                jacobian[..., start : start + flat.shape[-1]] = flat
                start += flat.shape[-1]
        return jacobian


@torch.no_grad()
def input_jacobian(field: Field, inputs: Tensor, count: int) -> Tensor:
    """The rates' derivatives in the first `count` inputs: (rows, outputs, count)."""
    steps = 1e-5 * field.spread[:count]
    moves = (
        torch.eye(count, inputs.shape[-1], dtype=inputs.dtype, device=inputs.device)
        * steps[:, None]
    )
    slopes = [(field(inputs + move) - field(inputs - move)) for move in moves]
    return torch.stack(slopes, -1) / (2 * steps)
