"""Derivatives and the weak form on the data's own grid. Fields are (..., *grid)."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from solvers.spectral.axis import Axis, fitted, tests
from solvers.spectral.space import Grid, Operator

# The fewest Fourier modes that are matched, where the data have so many.
FEWEST_TESTED = 4


class Sampling(Protocol):
    """Derivatives keep the modes in `band`. A share of those is `tested`, from the longest wave."""

    def derivatives(self, fields: Tensor) -> Callable[[Operator], Tensor]:
        """Of order zero, that is the smoothed fields."""

    def tested(self, fields: Tensor) -> Tensor:
        """Their real coefficients in the weak form, along one last axis."""

    def projected(self, fields: Tensor) -> Tensor:
        """With only what is tested."""


def along(matrix: Tensor, values: Tensor, axis: int) -> Tensor:
    """The matrix times each line along an axis, which counts from the last as −1."""
    if axis == -2:
        return matrix @ values
    if axis == -1:
        return values @ matrix.T
    return (values.movedim(axis, -1) @ matrix.T).movedim(-1, axis)


def across(matrices: Sequence[Tensor], values: Tensor) -> Tensor:
    """One matrix along each of the last axes."""
    for axis, matrix in enumerate(matrices, -len(matrices)):
        values = along(matrix, values, axis)
    return values


class PeriodicSampling:
    def __init__(
        self,
        axes: Sequence[Axis],
        band: Sequence[int],
        device: torch.device,
        share: float = 1.0,
        tests_mean: bool = True,
    ) -> None:
        self._repeated = [k for k, axis in enumerate(axes, -len(axes)) if axis.repeats_end]
        shape = [len(axis.points) - axis.repeats_end for axis in axes]
        self.grid = Grid(shape, [axis.length for axis in axes], device)
        self._kept = self.grid.within(band)
        self._low = self.grid.within([max(min(k, FEWEST_TESTED), int(k * share)) for k in band])
        self._low[(0,) * len(axes)] = tests_mean

    def cropped(self, fields: Tensor) -> Tensor:
        """Without a last point that is the first again."""
        for axis in self._repeated:
            fields = fields.narrow(axis, 0, self.grid.shape[axis])
        return fields

    def wrapped(self, fields: Tensor) -> Tensor:
        for axis in self._repeated:
            fields = torch.cat([fields, fields.narrow(axis, 0, 1)], axis)
        return fields

    def _spectrum(self, fields: Tensor) -> Tensor:
        return self.grid.transform(self.cropped(fields))

    def derivatives(self, fields: Tensor) -> Callable[[Operator], Tensor]:
        spectrum = self._spectrum(fields) * self._kept
        return lambda operator: self.wrapped(self.grid.derivative(spectrum, operator))

    def tested(self, fields: Tensor) -> Tensor:
        return torch.view_as_real(self._spectrum(fields)[..., self._low]).flatten(-2)

    def projected(self, fields: Tensor) -> Tensor:
        return self.wrapped(self.grid.invert(self._spectrum(fields) * self._low.to(fields.device)))


class WalledSampling:
    def __init__(
        self, axes: Sequence[Axis], band: Sequence[int], device: torch.device, share: float
    ) -> None:
        self._axes = axes
        self._band = band
        self._share = share
        self._device = device
        self._matrices: dict[tuple[int, int], Tensor] = {}

    def _matrix(self, index: int, order: int) -> Tensor:
        if (index, order) not in self._matrices:
            axis = self._axes[index]
            matrix = fitted(axis, self._band[index], np.array(axis.points), order)
            self._matrices[index, order] = torch.from_numpy(matrix).to(self._device)
        return self._matrices[index, order]

    @cached_property
    def _tests(self) -> list[Tensor]:
        counts = (max(FEWEST_TESTED, int(k * self._share)) for k in self._band)
        return [torch.from_numpy(rows).to(self._device) for rows in map(tests, self._axes, counts)]

    def derivatives(self, fields: Tensor) -> Callable[[Operator], Tensor]:
        def derivative(operator: Operator) -> Tensor:
            return across([self._matrix(*pair) for pair in enumerate(operator.orders)], fields)

        return derivative

    def tested(self, fields: Tensor) -> Tensor:
        return across(self._tests, fields).flatten(-len(self._axes))

    def projected(self, fields: Tensor) -> Tensor:
        rows = [matrix.to(fields.device) for matrix in self._tests]
        with torch.autocast(fields.device.type, enabled=False):
            return across([matrix.T for matrix in rows], across(rows, fields))
