"""The lower-triangular matrix W of a scheme, z = y0 + W f(z), stored in linear space.

A row of W is one stage of one step. The implicit trapezoid has one stage. PECE has two, the
predictor and then the corrector. Steps are grouped in chunks: a chunk holds the exact weights
among its own rows, and sees everything earlier through a short vector that is carried along.
"""

from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from solvers.fractional.kernel import Exponentials, Intervals

Method = Literal["trapezoid", "pece"]
STAGES: dict[str, int] = {"trapezoid": 1, "pece": 2}

# Rows in a chunk. Even meshes share one chunk's weights, so on narrow problems it can be longer.
CHUNK_ROWS = 64
SHARED_CHUNK_ROWS = 256
NARROW = 16
# Collocation has few rows. With this many, a narrow solve to 1e-6 needs no exponentials.
COUPLED_CHUNK_ROWS = 96
# Chunks whose weights are formed in one go: their temporaries then stay in the cache.
CHUNKS_AT_ONCE = 16


class Chunk(NamedTuple):
    """integral = read @ carry + local @ rates; next carry = keep @ carry + write @ rates.

    The carry is the exponentials' history for each stage, then the rate at the last node.
    With several orders, `read` and `local` have two leading axes, (sample, state).
    """

    read: Tensor
    local: Tensor
    keep: Tensor
    write: Tensor

    def transposed(self) -> "Chunk":
        return Chunk(self.write.mT, self.local.mT, self.keep.mT, self.read.mT)


class Memory:
    """W on `mesh` (float64, from 0), for an order that is a scalar or (samples, states)."""

    # Whether a stage depends on the later ones of its step. Each is then a part of the solution.
    coupled = False
    # Where a step's first stage is, as a share of the step.
    _first_place = 1.0

    def __init__(
        self,
        mesh: Tensor,
        alpha: Tensor,
        method: Method = "trapezoid",
        *,
        even: bool = False,
        width: int = 1,
        accuracy: float = 1e-13,
    ) -> None:
        self.stages = STAGES[method]
        self._lay_out(mesh, alpha, even, width, accuracy)

    def _lay_out(
        self, mesh: Tensor, alpha: Tensor, even: bool, width: int, accuracy: float
    ) -> None:
        self.mesh = mesh
        self.alpha = alpha.detach().double()
        steps = len(mesh) - 1
        self.rows = steps * self.stages
        self._even = even
        narrow = SHARED_CHUNK_ROWS if even else COUPLED_CHUNK_ROWS if self.coupled else CHUNK_ROWS
        longest = (narrow if width <= NARROW else CHUNK_ROWS) // self.stages
        longest = steps if steps <= (longest if even else 2 * longest) else longest
        self._count = -(-steps // longest)
        length = -(-steps // self._count)
        self.chunk_rows = length * self.stages
        if extra := self._count * length - steps:
            beyond = torch.arange(1, extra + 1, device=mesh.device)
            mesh = torch.cat([mesh, mesh[-1] + beyond * (mesh[-1] - mesh[-2])])
        nodes = mesh.unfold(0, length + 1, length)
        self._nodes = (nodes[:1],) if even else nodes.split(CHUNKS_AT_ONCE)
        self._last_step: Intervals | None = None
        self._far = None
        if self._count > 1:
            shortest = self._first_place * float((nodes[1:, 1] - nodes[1:, 0]).min())
            self._far = Exponentials(shortest, float(mesh[-1]), accuracy, mesh.device)
        self._transfers = [self._transfer(nodes) for nodes in self._nodes]
        self.chunks = self._chunks(derivative=False)

    @cached_property
    def times(self) -> Tensor:
        """The time of each row."""
        return self.mesh[1:] if self.stages == 1 else self.mesh[1:].repeat_interleave(self.stages)

    @cached_property
    def order_derivative(self) -> list[Chunk]:
        """The chunks of ∂W/∂α."""
        return self._chunks(derivative=True)

    @cached_property
    def diagonal(self) -> Tensor:
        """The weight of each step's newest rate, h^α / Γ(α + 2), as (steps, samples, states)."""
        step = self.mesh.diff()[:, None, None]
        return step**self.alpha * (-torch.lgamma(self.alpha + 2)).exp()

    def _chunks(self, derivative: bool) -> list[Chunk]:
        alpha = self.alpha[..., None, None] if self.alpha.ndim else self.alpha
        coefficients = self._far.coefficients(alpha, derivative) if self._far else None
        chunks: list[Chunk] = []
        for nodes, transfer in zip(self._nodes, self._transfers, strict=True):
            read, local = self._weights(nodes, alpha, coefficients, derivative)
            parts = (read, local, *transfer)
            chunks += [Chunk(*(part[k] for part in parts)) for k in range(len(nodes))]
        return chunks * self._count if self._even else chunks

    def _rules(self, mass: Tensor, later: Tensor) -> list[Tensor]:
        """Weights of the nodes for each stage's rule, from those of the intervals (last axis)."""
        trapezoid = pad(mass - later, (0, 1))
        trapezoid[..., 1:] += later
        return [trapezoid] if self.stages == 1 else [pad(mass, (0, 1)), trapezoid]

    def _by_row(self, weights: Tensor) -> Tensor:
        """Spread weights of nodes over rows: only a step's last stage enters the history."""
        if self.stages == 1:
            return weights
        return torch.stack([torch.zeros_like(weights), weights], -1).flatten(-2)

    def _weights(
        self, nodes: Tensor, alpha: Tensor, coefficients: Tensor | None, derivative: bool
    ) -> tuple[Tensor, Tensor]:
        """`read` and `local` for chunks whose nodes are (chunks, steps + 1)."""
        nodes = nodes[:, None, None] if alpha.ndim else nodes
        if self._even:
            # Toeplitz: the weights of the last step hold those of all the others.
            if self._last_step is None:
                lag = nodes[..., None, 1:].flip(-1)
                self._last_step = Intervals(lag, lag[..., -1:], alpha)
            mass, later = self._last_step.weights(derivative)
            edges = [edge.flip(-1).mT for edge in (mass, mass - later)[-self.stages :]]
            steps = mass.shape[-1]
            inner = [
                pad(rule[..., 0, 1:], (0, steps - 1)).unfold(-1, steps, 1).flip(-2)
                for rule in self._rules(mass, later)
            ]
        else:
            lag = nodes[..., 1:, None] - nodes[..., None, :-1]
            intervals = Intervals(lag, nodes.diff()[..., None, :], alpha)
            rules = self._rules(*intervals.weights(derivative))
            edges, inner = [rule[..., :1] for rule in rules], [rule[..., 1:] for rule in rules]
        if self._far is not None and coefficients is not None:
            modes = self._far.decay(nodes[..., 1:] - nodes[..., :1]) * coefficients
            size = modes.shape[-1]
            edges = [
                torch.cat([pad(modes, (stage * size, (self.stages - 1 - stage) * size)), edge], -1)
                for stage, edge in enumerate(edges)
            ]
        if self.stages == 1:
            return edges[0], inner[0]
        # PECE: the corrector's newest rate is the one at the predictor.
        newest = inner[1].diagonal(dim1=-2, dim2=-1)
        corrector = torch.stack([newest.diag_embed(), inner[1].tril(-1)], -1).flatten(-2)
        local = torch.stack([self._by_row(inner[0]), corrector], -2).flatten(-3, -2)
        return torch.stack(edges, -2).flatten(-3, -2), local

    def _transfer(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """`keep` and `write` for chunks whose nodes are (chunks, steps + 1)."""
        if self._far is None:
            return nodes.new_zeros(1, 1, 1), nodes.new_zeros(1, 1, self.chunk_rows)
        mass, later = self._far.interval_weights(nodes[:, -1:] - nodes[:, 1:], nodes.diff())
        weights = pad(torch.cat(self._rules(mass.mT, later.mT), -2), (0, 0, 0, 1))
        weights[:, -1, -1] = 1
        decay = self._far.decay(nodes[:, -1] - nodes[:, 0]).repeat(1, self.stages)
        keep = pad(decay, (0, 1)).diag_embed()
        keep[..., -1] = weights[..., 0]
        return keep, self._by_row(weights[..., 1:])
