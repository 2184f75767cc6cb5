"""Meshes: increasing float64 times that count from the origin."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from solvers.fractional.radau import radau

# Multiples of the golden ratio, modulo 1, spread evenly and never repeat.
GOLDEN = (5**0.5 - 1) / 2


def interpolate(mesh: Tensor, values: Tensor, times: Tensor) -> Tensor:
    """Linear interpolation along the first axis of `values`, held beyond the mesh's end."""
    right = torch.searchsorted(mesh, times.contiguous()).clamp(1, len(mesh) - 1)
    share = ((times - mesh[right - 1]) / (mesh[right] - mesh[right - 1])).clamp(max=1)
    return torch.lerp(values[right - 1], values[right], share.view(-1, *[1] * (values.ndim - 1)))


def evaluate(mesh: Tensor, values: Tensor, times: Tensor) -> Tensor:
    """As `interpolate`, by polynomials where `values` are at 0 and every step's Radau points."""
    stages = (len(values) - 1) // (len(mesh) - 1)
    if stages == 1:
        return interpolate(mesh, values, times)
    step = torch.searchsorted(mesh[1:-1], times)
    start = mesh[step]
    places = ((times - start) / (mesh[1:][step] - start)).clamp_(max=1)
    weights = radau(stages, mesh.device).state_basis(places)
    rows = torch.arange(stages + 1, device=mesh.device).add(step[:, None], alpha=stages)
    sums = embedding_bag(rows, values.flatten(1), per_sample_weights=weights, mode="sum")
    return sums.view(-1, *values.shape[1:])


def extrapolate(
    times: Tensor, values: Callable[[list[int]], Tensor], rows: slice, known: slice
) -> Tensor:
    """A guess at `rows` from the `known` rows next to them, on either side.

    It is the parabola through three of them, or the nearest value where they cover too little time.
    """
    before = known.stop <= rows.start
    nearest, furthest = (known.stop - 1, rows.stop - 1) if before else (known.start, rows.start)
    spacing = 2 * ((rows.stop - rows.start + 3) // 4)  # even, so that PECE's stages do not mix
    if known.stop - known.start > 2 * spacing:
        nodes = [nearest + k * (-spacing if before else spacing) for k in range(3)]
        a, b, c, end = times[[*nodes, furthest]].tolist()
        if a != b != c and abs(end - a) <= 2 * abs(a - c):
            basis = [
                [q * r / scale, -(q + r) / scale, 1 / scale]
                for p, q, r in ((0, b - a, c - a), (b - a, 0, c - a), (c - a, 0, b - a))
                for scale in [(p - q) * (p - r)]
            ]
            powers = torch.linalg.vander(times[rows] - a, N=3)
            return torch.tensordot(powers @ times.new_tensor(basis).T, values(nodes), 1)
    return values([nearest])


def subdivide(mesh: Tensor, pieces: Tensor | int) -> Tensor:
    """Cut each interval into its number of equal pieces. The old nodes stay, bit for bit."""
    pieces = torch.as_tensor(pieces, device=mesh.device).long().expand(len(mesh) - 1)
    interval = torch.repeat_interleave(pieces)
    place = torch.arange(len(interval), device=mesh.device) - (pieces.cumsum(0) - pieces)[interval]
    nodes = mesh[interval] + place * (mesh.diff() / pieces)[interval]
    return torch.cat([nodes, mesh[-1:]]).unique_consecutive()


def split(mesh: Tensor) -> Tensor:
    """Cut each interval in two, at a place in its middle third that differs from one to the next.

    A forcing whose period divides the steps would look the same at the midpoints as at the nodes.
    """
    turns = torch.arange(len(mesh) - 1, dtype=mesh.dtype, device=mesh.device) * GOLDEN + 0.5
    cuts = mesh[:-1] + mesh.diff() * (1 + turns.frac()) / 3
    return torch.cat([torch.stack([mesh[:-1], cuts], 1).flatten(), mesh[-1:]]).unique_consecutive()


def graded(times: Tensor, depth: float, ratio: float = 2.0, steps: int = 16) -> Tensor:
    """A mesh through `times` that resolves t^α at the origin.

    It reaches down to `depth` times the first output. No node is more than `ratio` times the one
    before it, and no step is longer than the span over `steps`.
    """
    ends = torch.cat([times[1:2] * depth, times[1:]])
    pieces = (ends.log().diff() / math.log(ratio) - 1e-9).ceil().clamp(min=1).long()
    inner = subdivide(ends.log(), pieces).exp()
    inner[torch.searchsorted(inner, ends * (1 - 1e-13)).clamp(max=len(inner) - 1)] = ends
    mesh = torch.cat([times, inner]).unique()
    return subdivide(mesh, (mesh.diff() * (steps / mesh[-1]) - 1e-9).ceil().clamp(min=1))


def evened(times: Tensor, rounding: float) -> Tensor | None:
    """The even mesh that `times` are within `rounding` of, if there is one."""
    even = torch.linspace(0, float(times[-1]), len(times), dtype=times.dtype, device=times.device)
    limit = min(rounding, 0.05 * float(even[1]))
    return even if float((times - even).abs().max()) <= limit else None
