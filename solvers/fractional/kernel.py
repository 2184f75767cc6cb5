"""Quadrature of the kernel τ^(α−1) / Γ(α): exact nearby, a sum of exponentials far away.

Everything is float64. Orders broadcast against the lags, and `derivative=True` gives the
derivative in α of the same quantity.
"""

import math
from functools import cache

import torch
from torch import Tensor

# Nodes that stand for every rate below 1 / span. They interpolate exp(−st) there to 5e-13.
SLOW_MODES = 10
# Im f(α + iε) / ε is the derivative in α, free of cancellation however small ε is.
COMPLEX_STEP = 1e-30


class Intervals:
    """Quadrature over [lag − step, lag]. An interval in the future, lag ≤ 0, gets zeros."""

    def __init__(self, lag: Tensor, step: Tensor, alpha: Tensor) -> None:
        past = lag > 0
        lag = torch.where(past, lag, step)
        self._alpha = alpha
        self._fraction = (step / lag).clamp_(max=1)
        self._log_ratio = torch.log1p(-self._fraction).clamp_(min=-1e30)
        self._log_lag = lag.log()
        self._size = (alpha * self._log_lag - alpha.lgamma()).exp_() * past
        self._powers = torch.stack([alpha, alpha + 1]).view(
            2, *[1] * (lag.ndim - alpha.ndim), *alpha.shape
        )
        self._moments = torch.expm1(self._powers * self._log_ratio).div_(-self._powers)

    def weights(self, derivative: bool = False) -> tuple[Tensor, Tensor]:
        """The kernel's mass over each interval, and the share of it that the later node takes.

        The mass is free of cancellation. The share's rounding error only moves weight between
        two neighbours, so it cannot add up.
        """
        moments, powers = self._moments, self._powers
        if derivative:
            slopes = (-self._log_ratio * (powers * self._log_ratio).exp() - moments) / powers
            moments = slopes.addcmul_(moments, self._log_lag - self._alpha.digamma())
        mass, higher = moments * self._size
        return mass, (mass - higher).div_(self._fraction)


@cache
def _slow_nodes() -> tuple[Tensor, Tensor]:
    """Chebyshev nodes in (0, 1), and their Vandermonde matrix."""
    with torch.inference_mode(False):
        index = torch.arange(SLOW_MODES, dtype=torch.float64)
        nodes = (1 - torch.cos(math.pi * (index + 0.5) / SLOW_MODES)) / 2
        return nodes, nodes ** index[:, None]


class Exponentials:
    """τ^(α−1) / Γ(α) ≈ Σ c_k(α) exp(−s_k τ) for τ in [shortest, span] and 0 < α < 2.

    This is the trapezoid rule in log s for (sin πα / π) ∫ s^−α exp(−sτ) ds. The rule's endless
    tail of slow rates has geometric moments, which `SLOW_MODES` nodes reproduce. The rates do
    not depend on α, so neither does the history that they accumulate.
    """

    def __init__(self, shortest: float, span: float, accuracy: float, device: torch.device) -> None:
        digits = -math.log(accuracy)
        self._span = span
        self._spacing = math.pi**2 / (digits + 3)
        count = math.ceil(math.log(digits * span / shortest) / self._spacing)
        self._log_fast = self._spacing * torch.arange(1, count + 1, device=device).double()
        self.rates = torch.cat([_slow_nodes()[0].to(device), self._log_fast.exp()]) / span

    def coefficients(self, alpha: Tensor, derivative: bool = False) -> Tensor:
        """c_k along the last axis, which has length one in `alpha`."""
        gap = 1 - alpha - COMPLEX_STEP * 1j  # which also gives the limit at α = 1
        size = torch.sin(math.pi * gap) * (-math.log(self._span) * gap).exp()
        size = size * (self._spacing / math.pi)
        powers = torch.arange(SLOW_MODES, device=alpha.device)
        moments = size / -torch.expm1(-self._spacing * (gap + powers))
        both = torch.cat([moments, size * (gap * self._log_fast).exp()], -1)
        both = both.imag / COMPLEX_STEP if derivative else both.real
        vandermonde = _slow_nodes()[1].to(alpha.device)
        slow = torch.linalg.solve(vandermonde, both[..., :SLOW_MODES, None])[..., 0]
        return torch.cat([slow, both[..., SLOW_MODES:]], -1)

    def decay(self, lag: Tensor) -> Tensor:
        """exp(−s_k lag) along a new last axis, kept clear of slow subnormal numbers."""
        return (lag[..., None] * -self.rates).clamp(min=-100).exp()

    def interval_weights(self, lag: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """As `Intervals.weights`, for each exponential, over [lag, lag + step]."""
        x = step[..., None] * self.rates
        mass = torch.expm1(-x) / -x
        series = 1 / 2 - x * (1 / 6 - x * (1 / 24 - x / 120))
        size = self.decay(lag) * step[..., None]
        return size * mass, size * torch.where(x < 2e-3, series, (1 - mass) / x)
