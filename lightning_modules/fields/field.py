"""A field: a sparse polynomial, a network, or their sum, in the user's units."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from lightning_modules.fields.library import Term

# An input whose mean is this many deviations from zero is centred before it enters a monomial.
FAR_FROM_ZERO = 20


def angle_names(names: Sequence[str]) -> list[str]:
    """Of the inputs that `with_angles` adds for angles of these names."""
    phases = [*names, *(f"{a} - {b}" for a, b in combinations(names, 2))]
    return [f"{kind}({phase})" for kind in ("sin", "cos") for phase in phases]


def angle_phases(angles: Sequence[int], inputs: int) -> Tensor:
    """(phases, inputs): the matrix that gives each angle, and then each difference of two."""
    own = torch.eye(inputs, dtype=torch.float64)[list(angles)]
    return torch.cat([own, *((a - b)[None] for a, b in combinations(own, 2))])


def with_angles(inputs: Tensor, phases: Tensor) -> Tensor:
    """With the sines and cosines of these phases after the others."""
    turning = inputs @ phases.T.to(inputs)
    return torch.cat([inputs, turning.sin(), turning.cos()], -1)


def angle_count(angles: Sequence[int]) -> int:
    return len(angles) * (len(angles) + 1)


class Field(nn.Module):
    """Maps inputs (..., inputs) to rates (..., outputs).

    `terms` is the library. Which of them are in use, and whether the network is, are values like
    any weight, so the module's structure stays fixed while a fit changes its mind. The network
    sees the inputs listed in `seen`, which are all of them by default. Inputs listed in `angles`
    give rise to further ones: see `with_angles`.
    """

    spread: Tensor  # the inputs' standard deviation
    centre: Tensor  # with `reach`, scales the network's inputs
    reach: Tensor
    offset: Tensor  # with `size`, scales the polynomial's
    size: Tensor
    rate_scale: Tensor
    network_scale: Tensor  # zero while the network is off
    mask: Tensor  # (terms, outputs)
    adjustable: Tensor  # (terms, outputs): those that a second-order fit may move, add or drop
    phases: Tensor
    factors: Tensor
    active: Tensor  # the terms in use
    active_factors: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        terms: Sequence[Term],
        network: nn.Module | None,
        seen: Sequence[int] | None = None,
        angles: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.terms, self.network, self.angles = list(terms), network, list(angles)
        self.register_buffer("phases", angle_phases(angles, inputs), persistent=False)
        inputs += angle_count(angles)
        self.seen = list(range(inputs) if seen is None else seen)
        self.coefficients = nn.Parameter(torch.zeros(len(terms), outputs))
        for name, values in {
            "centre": torch.zeros(inputs),
            "spread": torch.ones(inputs),
            "reach": torch.ones(inputs),
            "offset": torch.zeros(inputs),
            "size": torch.ones(inputs),
            "rate_scale": torch.ones(outputs),
            "network_scale": torch.zeros(outputs),
            "mask": torch.zeros(len(terms), outputs, dtype=torch.bool),
        }.items():
            self.register_buffer(name, values)
        degree = max([1, *map(len, terms)])
        padded = [
            [*term, *[inputs] * (degree - len(term))] for term in terms
        ]  # with the constant 1
        self.register_buffer(
            "factors", torch.tensor(padded).long().view(-1, degree), persistent=False
        )
        self.register_buffer("adjustable", torch.ones_like(self.mask), persistent=False)
        self.double()
        self.register_load_state_dict_post_hook(Field._refresh)
        self._refresh()

    def _refresh(self, *_: object) -> None:
        active = torch.nonzero(self.mask.any(1))[:, 0]
        degree = max([1, *(len(self.terms[k]) for k in active.tolist())])
        self.register_buffer("active", active, persistent=False)
        self.register_buffer("active_factors", self.factors[active, :degree], persistent=False)
        self.uses_network = self.network is not None and bool(self.network_scale.any())

    def _expanded(self, inputs: Tensor) -> Tensor:
        return with_angles(inputs, self.phases) if self.angles else inputs

    @torch.no_grad()
    def standardise(self, inputs: Tensor, rate_scale: Tensor) -> None:
        """Take the scaling from a table of inputs, so that no unit matters."""
        inputs = self._expanded(inputs)
        centre, spread = inputs.mean(0), inputs.std(0, correction=0)
        constant = spread <= 1e-12 * centre.abs()
        spread = torch.where(constant, torch.where(centre == 0, 1, centre.abs()), spread)
        # A short transient hardly shows in the deviation, but the network has to cover it.
        self.reach.copy_(spread.maximum((inputs - centre).abs().amax(0) / 3))
        digit = 10 ** spread.log10().floor()  # a round offset keeps the equation readable
        offset = torch.where(
            centre.abs() > FAR_FROM_ZERO * self.reach, (centre / digit).round() * digit, 0
        )
        offset = torch.where(constant, centre, offset)
        self.centre.copy_(centre)
        self.spread.copy_(spread)
        self.offset.copy_(offset)
        self.size.copy_(torch.hypot(self.reach, centre - offset))
        self.rate_scale.copy_(rate_scale)

    @torch.no_grad()
    def set_polynomial(self, coefficients: Tensor, mask: Tensor | None = None) -> None:
        self.mask.copy_(coefficients != 0 if mask is None else mask)
        self.coefficients.copy_(coefficients * self.mask)
        self._refresh()

    @torch.no_grad()
    def switch_network_on(self, scale: Tensor) -> None:
        """`scale` is the size of what the network has to add to each rate."""
        self.network_scale.copy_(scale)
        self._refresh()

    def monomials(self, inputs: Tensor, factors: Tensor | None = None) -> Tensor:
        """The values of the library's terms, or of those with these `factors`."""
        scaled = nn.functional.pad(
            (self._expanded(inputs) - self.offset) / self.size, (0, 1), value=1.0
        )
        first, *others = (self.factors if factors is None else factors).unbind(1)
        flat = scaled.reshape(-1, scaled.shape[-1]).T.contiguous()
        product = flat.index_select(0, first)
        for factor in others:
            product = product * flat.index_select(0, factor)
        return product.T.reshape(*inputs.shape[:-1], len(first))

    def polynomial(self, inputs: Tensor) -> Tensor:
        weights = (self.coefficients * self.mask)[self.active] * self.rate_scale
        return self.monomials(inputs, self.active_factors) @ weights

    def network_inputs(self, inputs: Tensor) -> Tensor:
        """Scaled, from all of the inputs or from just those that the network sees."""
        inputs = self._expanded(inputs)
        if len(self.seen) == len(self.centre):
            return (inputs - self.centre) / self.reach
        inputs = inputs if inputs.shape[-1] == len(self.seen) else inputs[..., self.seen]
        return (inputs - self.centre[self.seen]) / self.reach[self.seen]

    def residual(self, inputs: Tensor) -> Tensor:
        """The network's part of the rate."""
        assert self.network is not None
        return self.network(self.network_inputs(inputs)) * self.network_scale

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.uses_network:
            return self.polynomial(inputs)
        if len(self.active) == 0:
            return self.residual(inputs)
        return self.polynomial(inputs) + self.residual(inputs)

    @torch.no_grad()
    def network_share(self, inputs: Tensor) -> float:
        """The network's RMS over the sum of the two parts', for the rate where it is largest."""
        if not self.uses_network:
            return 0.0
        network, polynomial = (
            part(inputs).norm(dim=0) for part in (self.residual, self.polynomial)
        )
        return float((network / (network + polynomial).clamp(min=1e-300)).max())
