"""Polynomials on one step, scaled to [0, 1], through its Radau points. The last point is 1.

The tables depend on neither the order nor the mesh, so each is made once.
"""

from functools import cache

import torch
from numpy.polynomial import legendre
from torch import Tensor

# Panels of `graded_rule` shrink by this factor. A Gauss point then gains 1.14 digits on each.
PANEL_RATIO = 3.0
DIGITS_PER_POINT = 1.14


def _gauss(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    places, weights = (torch.tensor(x, device=device) for x in legendre.leggauss(count))
    return (places + 1) / 2, weights / 2


def _barycentric(nodes: Tensor) -> Tensor:
    return 1 / (nodes[:, None] - nodes).fill_diagonal_(1).prod(1)


def _lagrange(nodes: Tensor, barycentric: Tensor, places: Tensor) -> Tensor:
    """Each node's Lagrange polynomial at `places`, along a new last axis."""
    distance = places[..., None] - nodes
    terms = barycentric / distance.masked_fill_(distance == 0, 1e-200)
    return terms.div_(terms.sum(-1, keepdim=True))


class Radau:
    """The rate is the polynomial through `points`. The state's also goes through 0."""

    def __init__(self, stages: int, device: torch.device) -> None:
        roots = legendre.legroots([0] * (stages - 1) + [-1, 1])
        self.points = (torch.tensor(roots, device=device) + 1) / 2
        self.points[-1] = 1
        self.first = float(self.points[0])
        self._closed = torch.cat([self.points.new_zeros(1), self.points])
        self._closed_barycentric = _barycentric(self._closed)
        # Takes values at 0 and the points to the first one's departure from the others' polynomial.
        self.departure = self._closed_barycentric / self._closed_barycentric[0]
        self._degrees = torch.arange(stages, device=device).double()
        places, weights = _gauss(stages, device)
        shifted = torch.special.legendre_polynomial_p(2 * places[:, None] - 1, self._degrees)
        projection = weights[:, None] * shifted * (2 * self._degrees + 1)
        # Legendre coefficients in u of the basis polynomial j at point i times 1 − u: (n, i × j).
        backwards = self.rate_basis(self.points[:, None] * (1 - places))
        self._coefficients = torch.einsum("iqj,qn->nij", backwards, projection).flatten(1)

    def rate_basis(self, places: Tensor) -> Tensor:
        return _lagrange(self.points, _barycentric(self.points), places)

    def state_basis(self, places: Tensor) -> Tensor:
        return _lagrange(self._closed, self._closed_barycentric, places)

    def means(self, alpha: Tensor) -> Tensor:
        """The mean of basis polynomial j before point i, weighted by the kernel: (..., i, j).

        `alpha` may be complex, and has a last axis of length one if it has any. The means of the
        Legendre polynomials under u^(α−1) are (α − 1) ⋯ (α − n) / (α + 1) ⋯ (α + n).
        """
        moments = ((alpha - self._degrees) / (alpha + self._degrees)).cumprod(-1)
        return (moments @ self._coefficients.to(moments.dtype)).unflatten(
            -1, (len(self.points), -1)
        )


@cache
def radau(stages: int, device: torch.device) -> Radau:
    with torch.inference_mode(False):
        return Radau(stages, device)


@cache
def graded_rule(
    stages: int, panels: int, digits: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Integrates the rate's basis against a kernel that is singular just beyond the step's end.

    The singularity may be as near as half the shortest panel. Returns the distances from the
    end, and weights shaped (distances, stages).
    """
    with torch.inference_mode(False):
        places, weights = _gauss(round(stages / 2 + digits / DIGITS_PER_POINT), device)
        edges = places.new_tensor([0, *(PANEL_RATIO**k for k in range(1 - panels, 1))])[:, None]
        distances = torch.lerp(edges[:-1], edges[1:], places).flatten()
        weights = (edges.diff(dim=0) * weights).flatten()
        return distances, weights[:, None] * radau(stages, device).rate_basis(1 - distances)
