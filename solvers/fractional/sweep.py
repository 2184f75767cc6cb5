"""Substitution through the linear equations  integral = W rates,  rates = offset + gain · integral.

A Newton step, a plain fractional integral, the adjoint and the forward sensitivities are all
this one sweep. Tensors are float64, shaped (rows, samples, states, columns).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from solvers.fractional.memory import Chunk, Memory

# Entries of the triangular systems solved in one call: their cost then equals the call's overhead.
TILE_ENTRIES = 2**16
# Tiles whose systems are kept for the next iteration: about 16 MB.
KEPT_TILES = 32
# The same for coupled stages, whose systems are not triangular and cost a factorisation.
COUPLED_TILE_ENTRIES = 2**14


def _mix(weights: Tensor, values: Tensor) -> Tensor:
    """weights @ values along the rows, for values of (rows, samples × states × columns)."""
    if weights.ndim == 2:
        return weights @ values
    groups = weights.shape[0] * weights.shape[1]
    grouped = values.view(len(values), groups, -1).transpose(0, 1)
    return (weights.flatten(0, 1) @ grouped).transpose(0, 1).flatten(1)


def apply(matrices: Tensor, values: Tensor) -> Tensor:
    """matrices @ values, without the cost of a batched product where they are 1 × 1."""
    return matrices * values if matrices.shape[-1] == 1 else matrices @ values


def _invert(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Inverses, and numbers with the determinants' signs. LAPACK is slow on many tiny matrices."""
    size = matrices.shape[-1]
    if size == 1:
        return matrices.reciprocal(), matrices
    if size > 3:
        sign = torch.linalg.slogdet(matrices).sign
        return torch.linalg.inv_ex(matrices).inverse, sign[..., None, None]
    if size == 2:
        cofactors = matrices.flip(-2, -1) * matrices.new_tensor([[1, -1], [-1, 1]])
    else:
        cofactors = torch.linalg.cross(matrices.roll(-1, -2), matrices.roll(1, -2))
    determinant = (matrices[..., :1, :] * cofactors[..., :1, :]).sum(-1, keepdim=True)
    return cofactors.mT / determinant, determinant


class Feedback(NamedTuple):
    """Jacobians (rows, samples, states, states), with each row's own implicit equation solved."""

    jacobian: Tensor
    resolvent: Tensor | None  # (I − jacobian · diagonal)⁻¹; None where a step has stages
    gain: Tensor  # resolvent · jacobian
    determinant: Tensor | None  # has the sign of the resolvent's; (rows, samples, 1, 1)

    @classmethod
    def of(cls, jacobian: Tensor, memory: Memory, rows: slice) -> "Feedback":
        if memory.stages > 1:
            return cls(jacobian, None, jacobian, None)
        states = jacobian.shape[-1]
        identity = torch.eye(states, dtype=jacobian.dtype, device=jacobian.device)
        matrix = identity - jacobian * memory.diagonal[rows, :, None]
        resolvent, determinant = _invert(matrix)
        return cls(jacobian, resolvent, apply(resolvent, jacobian), determinant)


class _System(NamedTuple):
    """A unit triangular matrix, or LU factors with their pivots."""

    matrix: Tensor
    pivots: Tensor | None


class Sweep:
    """Works through W's rows in order of time, or through those of its transpose in reverse.

    `first_rate` (samples, states, columns) is the rate at the origin, or zeros for the transpose.
    A range of rows can be solved again and again before the next one is started.
    """

    def __init__(
        self,
        memory: Memory,
        first_rate: Tensor,
        *,
        transposed: bool = False,
        chunks: list[Chunk] | None = None,
    ) -> None:
        self._chunks = chunks or memory.chunks
        self._length = memory.chunk_rows
        self._transposed = transposed
        self._coupled, self._stages = memory.coupled, memory.stages
        self._shape = first_rate.shape
        self._feedback: Feedback | None = None
        self._systems: dict[int, _System] = {}  # of that feedback's tiles, by first row
        self._rates = first_rate.new_empty(len(self._chunks) * self._length, first_rate.numel())
        self._rates[memory.rows :] = 0
        self.rates = self._rates[: memory.rows].view(-1, *self._shape)
        carry = first_rate.new_zeros(self._chunks[0].keep.shape[-1], first_rate.numel())
        carry[-1] = first_rate.flatten()
        self._carries = {len(self._chunks) - 1 if transposed else 0: carry}

    @property
    def first_rate_gradient(self) -> Tensor:
        """What a finished transposed sweep leaves for the rate at the origin."""
        return self._carries[-1][-1].view(self._shape)

    def solve(self, rows: slice, offset: Tensor, feedback: Feedback | None = None) -> Tensor:
        """The integral at `rows`. The rates there are left in `self.rates`."""
        tile = self._length
        if feedback is not None:
            tile = self._tile_rows()
            if feedback is not self._feedback:
                self._feedback, self._systems = feedback, {}
            if feedback.resolvent is not None:
                offset = apply(feedback.resolvent, offset)
        else:
            self.rates[rows] = offset
        parts = []
        for index, begin, end in self._tiles(rows, tile):
            chunk = self._chunks[index].transposed() if self._transposed else self._chunks[index]
            start = index * self._length
            rates = self._rates[start : start + self._length]
            read, local = chunk.read, chunk.local
            whole = end - begin == self._length
            if not whole:
                read, local = read[..., begin:end, :], local[..., begin:end, :]
            carry = self._carries[index]
            integral = _mix(read, carry)
            solved = slice(end, self._length) if self._transposed else slice(0, begin)
            if solved.start < solved.stop:
                integral += _mix(local[..., solved], rates[solved])
            own = rates if whole else rates[begin:end]
            local = local if whole else local[..., begin:end]
            if feedback is not None:
                here = slice(start + begin - rows.start, start + end - rows.start)
                gain = feedback.gain[here]
                system = self._systems.get(start + begin)
                if system is None:
                    system = self._system(local, gain)
                    if len(self._systems) < KEPT_TILES:
                        self._systems[start + begin] = system
                right = offset[here] + apply(gain, integral.view(-1, *self._shape))
                solution = self._substitute(system, right)
                own.view(-1, *self._shape).copy_(solution)
            parts.append(integral.add_(_mix(local, own)))
            if begin == 0 if self._transposed else end == self._length:
                following = index + (-1 if self._transposed else 1)
                self._carries[following] = _mix(chunk.write, rates).addmm_(chunk.keep, carry)
        if self._transposed:
            parts.reverse()
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(-1, *self._shape)

    def _tile_rows(self) -> int:
        entries, unit = (COUPLED_TILE_ENTRIES, self._stages) if self._coupled else (TILE_ENTRIES, 1)
        return unit * max(1, int(math.sqrt(entries / self._shape[0]) / self._shape[1] / unit))

    def _tiles(self, rows: slice, tile: int) -> Iterator[tuple[int, int, int]]:
        """(chunk, first row in it, end row in it), in the order of the sweep."""
        tiles = []
        row = rows.start
        while row < rows.stop:
            index, begin = divmod(row, self._length)
            count = min(tile, self._length - begin, rows.stop - row)
            tiles.append((index, begin, begin + count))
            row += count
        return reversed(tiles) if self._transposed else iter(tiles)

    def _system(self, local: Tensor, gain: Tensor) -> _System:
        matrix = self._matrix(local, gain)
        if not self._coupled:
            return _System(matrix, None)
        matrix.diagonal(dim1=-2, dim2=-1).add_(1)
        return _System(*torch.linalg.lu_factor_ex(matrix)[:2])

    def _matrix(self, local: Tensor, gain: Tensor) -> Tensor:
        """−gain · local for each sample: a tile's system, less the identity."""
        rows, samples, states, _ = gain.shape
        if rows == 1:
            return gain[0]
        # With one state, the triangular solve itself ignores the diagonal and beyond.
        if states > 1 and not self._coupled:
            local = local.triu(1) if self._transposed else local.tril(-1)
        # Spread both factors over whole matrix rows, so that the product runs at full speed.
        if local.ndim == 2:
            spread = local.repeat_interleave(states, 1)[:, None] if states > 1 else local[:, None]
        else:
            spread = local.permute(0, 2, 3, 1).flatten(2)[:, :, None]
        gain = gain.transpose(0, 1).neg()
        gain = gain.repeat(1, 1, 1, rows) if states > 1 else gain.contiguous()
        return (gain * spread).reshape(samples, rows * states, rows * states)

    def _substitute(self, system: _System, right: Tensor) -> Tensor:
        rows, samples, states, columns = right.shape
        if rows == 1:
            return right
        right = right.transpose(0, 1).reshape(samples, rows * states, columns)
        if system.pivots is None:
            solution = torch.linalg.solve_triangular(
                system.matrix, right, upper=self._transposed, unitriangular=True
            )
        else:
            solution = torch.linalg.lu_solve(system.matrix, system.pivots, right)
        return solution.unflatten(1, (rows, states)).transpose(0, 1)


def integrate(
    memory: Memory, rates: Tensor, feedback: Feedback | None = None, *, derivative: bool = False
) -> Tensor:
    """W rates, or ∂W/∂α rates, at every row. `rates` starts with the one at the origin."""
    sweep = Sweep(memory, rates[0], chunks=memory.order_derivative if derivative else None)
    return sweep.solve(slice(0, memory.rows), rates[1:], feedback)
