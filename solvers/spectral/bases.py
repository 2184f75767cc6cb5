"""The bases that a roll-out holds its fields in. The stiff derivatives are diagonal in them.

Values at a basis's nodes are (..., *nodes), and coefficients are (..., states, *modes).
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from solvers.spectral import axis as matrices
from solvers.spectral.axis import Axis
from solvers.spectral.sampling import PeriodicSampling, across, along
from solvers.spectral.space import Grid, Operator, resample

# From a state's index and an operator to that derivative at the nodes.
Slopes = Callable[[int, Operator], Tensor]


class Condition(NamedTuple):
    """u_n = value − transfer · u  for one state at one wall, or u = value with no transfer."""

    axis: int
    side: int
    state: int
    value: Tensor | float
    transfer: Tensor | float | None


class Basis(Protocol):
    """`kept` marks the coefficients in use. If `exact`, a `symbol` is all of its derivative."""

    kept: Tensor
    exact: bool

    def placed(self, fields: Tensor) -> Tensor:
        """From the data's grid to the nodes."""

    def sampled(self, values: Tensor) -> Tensor:
        """From the nodes to the data's grid."""

    def started(self, fields: Tensor) -> Tensor:
        """The coefficients of states on the data's grid."""

    def transform(self, values: Tensor) -> Tensor:
        """The coefficients of states at the nodes."""

    def slopes(self, coefficients: Tensor, conditions: Sequence[Condition]) -> Slopes: ...

    def derivative(self, values: Tensor, operator: Operator) -> Tensor:
        """Of a field that the walls do not hold."""

    def symbol(self, state: int, operator: Operator) -> Tensor | None:
        """What a derivative multiplies the coefficients by, if it is diagonal."""


class FourierBasis:
    """The modes up to `modes`, on a grid that is fine enough to dealias their products."""

    exact = True

    def __init__(self, axes: Sequence[Axis], modes: Sequence[int], device: torch.device) -> None:
        self._given = PeriodicSampling(axes, modes, device)
        self.grid = Grid([8 * math.ceil(m / 3) for m in modes], self._given.grid.periods, device)
        self.kept = self.grid.within(modes)

    def placed(self, fields: Tensor) -> Tensor:
        return resample(self._given.cropped(fields), self.grid.shape)

    def sampled(self, values: Tensor) -> Tensor:
        return self._given.wrapped(resample(values, self._given.grid.shape))

    def started(self, fields: Tensor) -> Tensor:
        """Finer modes must not fold into those that are kept."""
        smooth = self._given.derivatives(fields)(Operator((0,) * len(self.grid.shape)))
        return self.transform(self.placed(smooth)) * self.kept

    def transform(self, values: Tensor) -> Tensor:
        return self.grid.transform(values)

    def slopes(self, coefficients: Tensor, conditions: Sequence[Condition]) -> Slopes:
        spectra = coefficients.unbind(-1 - len(self.grid.shape))
        return lambda state, operator: self.grid.derivative(spectra[state], operator)

    def derivative(self, values: Tensor, operator: Operator) -> Tensor:
        return self.grid.derivative(self.grid.transform(values), operator)

    def symbol(self, state: int, operator: Operator) -> Tensor:
        return self.grid.symbol(*operator.orders, inverse=operator.inverse)


class WalledBasis:
    """For each state, the eigenvectors of the second derivatives under its `conditions`.

    A fixed value is set at the wall's nodes. A flux enters through the weak form of the second
    derivative, so it leaves a state that does not diffuse alone.
    """

    exact = False

    def __init__(
        self,
        axes: Sequence[Axis],
        band: Sequence[int],
        modes: Sequence[int],
        states: int,
        conditions: Sequence[Condition],
        device: torch.device,
    ) -> None:
        def tensors(arrays: Sequence[np.ndarray]) -> list[Tensor]:
            return [torch.from_numpy(array).to(device) for array in arrays]

        self._count = len(axes)
        nodes = [*map(matrices.nodes, axes, modes)]
        self._weights = [each.weights for each in nodes]
        self._slope = tensors([each.slope for each in nodes])
        self._diffusion = tensors([*map(matrices.diffusion, axes, modes)])
        whole = [axis.most_functions for axis in axes]
        self._placing = tensors([*map(matrices.to_nodes, axes, whole, modes)])
        self._smoothing = tensors([*map(matrices.to_nodes, axes, band, modes)])
        self._sampling = tensors([*map(matrices.to_points, axes, modes)])
        self._eigenvalues: list[list[Tensor]] = []
        self._vectors: list[list[Tensor]] = []
        self._inverses: list[list[Tensor]] = []
        for state in range(states):
            transfers = [_transfers(conditions, state, k) for k in range(len(axes))]
            values, vectors = zip(*map(matrices.eigenmodes, axes, modes, transfers), strict=True)
            inverses = [v.T * w / w.sum() for v, w in zip(vectors, self._weights, strict=True)]
            self._eigenvalues.append([*torch.meshgrid(*tensors(values), indexing="ij")])
            self._vectors.append(tensors(vectors))
            self._inverses.append(tensors(inverses))
        self.kept = torch.ones_like(self._eigenvalues[0][0], dtype=torch.bool)

    def placed(self, fields: Tensor) -> Tensor:
        return across(self._placing, fields)

    def placed_on_wall(self, axis: int, values: Tensor) -> Tensor:
        """As `placed`, for values that lack this axis."""
        return across(self._placing[:axis] + self._placing[axis + 1 :], values)

    def sampled(self, values: Tensor) -> Tensor:
        return across(self._sampling, values)

    def started(self, fields: Tensor) -> Tensor:
        return self.transform(across(self._smoothing, fields))

    def transform(self, values: Tensor) -> Tensor:
        place = -1 - self._count
        return torch.stack([*map(across, self._inverses, values.unbind(place))], place)

    def slopes(self, coefficients: Tensor, conditions: Sequence[Condition]) -> Slopes:
        @cache
        def field(state: int) -> Tensor:
            values = across(self._vectors[state], coefficients.select(-1 - self._count, state))
            for own in conditions:
                if own.state == state and own.transfer is None:
                    self._wall(values, own)[...] = own.value
            return values

        def slope(state: int, operator: Operator) -> Tensor:
            if 2 not in operator.orders:
                return self.derivative(field(state), operator)
            axis = operator.orders.index(2)
            found = along(self._diffusion[axis], field(state), axis - self._count)
            for own in conditions:
                if (own.state, own.axis) == (state, axis) and own.transfer is not None:
                    flux = own.value - own.transfer * self._wall(field(state), own)
                    self._wall(found, own).add_(flux, alpha=1 / self._weights[axis][-own.side])
            return found

        return slope

    def _wall(self, values: Tensor, condition: Condition) -> Tensor:
        return values.select(condition.axis - self._count, -condition.side)

    def derivative(self, values: Tensor, operator: Operator) -> Tensor:
        for axis, order in enumerate(operator.orders):
            for _ in range(order):
                values = along(self._slope[axis], values, axis - self._count)
        return values

    def symbol(self, state: int, operator: Operator) -> Tensor | None:
        if not any(operator.orders):
            return self.kept.double()
        return self._eigenvalues[state][operator.orders.index(2)] if 2 in operator.orders else None


def _transfers(conditions: Sequence[Condition], state: int, axis: int) -> tuple[float, ...]:
    own = sorted(c for c in conditions if (c.state, c.axis) == (state, axis))
    return tuple(math.inf if c.transfer is None else float(c.transfer) for c in own)
