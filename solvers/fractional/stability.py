"""Finds the step at which PECE has gone unstable, while its values are still finite."""

import torch
from torch import Tensor

from solvers.errors import SolverError


def check_explicit(diagonal: Tensor, times: Tensor, states: Tensor, rates: Tensor) -> None:
    """Raise where the gap between predictor and corrector grows because the step is too long.

    On D^α y = −λy, PECE is stable while λ h^α / Γ(α + 2) < 1. That number is the factor by which a
    further correction would change the gap, so the two stages measure it. Oscillations go
    unstable sooner, hence the second condition: a smaller factor, but a gap that ruins the result.
    """
    size = states[1::2].abs().cummax(0).values.clamp(min=1e-300)
    difference = states[1::2] - states[::2]
    gap = (difference / size).norm(dim=-1)
    factor = (diagonal[: len(gap)] * (rates[1::2] - rates[::2]) / size).norm(dim=-1) / gap
    grows = (difference[1:] / size[1:]).norm(dim=-1) > (difference[:-1] / size[1:]).norm(dim=-1)
    diverges = ((factor > 1) & (gap > 1e-3))[1:]
    spirals = ((factor > 0.5) & (gap > 0.25))[1:] & (size[1:] > size[:-1]).any(-1)
    bad = grows & (diverges | spirals)
    found = torch.nonzero(bad[1:] & bad[:-1])
    if len(found):
        step, sample = found[0].tolist()
        cause = "the explicit step is unstable; use shorter steps or method='trapezoid'"
        raise SolverError(cause, float(times[2 * step + 2]), sample)
