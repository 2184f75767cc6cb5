"""Gradients of the discrete solution, by one transposed sweep.

With z = base + W(α) f(z) and an incoming gradient g, the adjoint λ solves λ = g + Jᵀ Wᵀ λ.
Then base receives λ, α receives λ · ∂W/∂α f, and the rates receive Wᵀ λ, which autograd takes on
to whatever f depends on.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from solvers.fractional.march import ITERATIONS, March, Tolerance, Window
from solvers.fractional.memory import Memory
from solvers.fractional.mesh import extrapolate
from solvers.fractional.sweep import Feedback, Sweep, integrate

# The graph is taken one iterate before the solution, so a tighter adjoint would gain nothing.
GRADIENT_SLACK = 10


def _pull_back(window: Window, cotangent: Tensor) -> Tensor:
    """Jᵀ cotangent, for each row and sample."""
    if not window.rates.requires_grad:
        return torch.zeros_like(cotangent)
    (gradient,) = torch.autograd.grad(
        window.rates,
        window.states,
        cotangent.to(window.rates.dtype),
        retain_graph=True,
        materialize_grads=True,
    )
    return gradient


def _by_iteration(sweep: Sweep, window: Window, incoming: Tensor, times: Tensor) -> Tensor | None:
    """Wᵀ λ in a window from vector-Jacobian products alone, or None if that is too slow."""
    tolerance = Tolerance(*(GRADIENT_SLACK * t for t in Tolerance.of(window.states.dtype)))
    guess, later = incoming[window.rows], slice(window.rows.stop, len(times))
    if later.start < later.stop:
        guess = guess + extrapolate(
            times, lambda at: sweep.rates[at, ..., 0] - incoming[at], window.rows, later
        )
    pulled, previous = sweep.solve(window.rows, guess[..., None])[..., 0], math.inf
    for iteration in range(2 * ITERATIONS):
        adjoint = incoming[window.rows] + _pull_back(window, pulled)
        updated = sweep.solve(window.rows, adjoint[..., None])[..., 0]
        size = updated.abs().amax(0).clamp(min=1e-300)
        change = float(((updated - pulled).abs_().amax(0) / size).max())
        if tolerance.met(change, previous):
            return updated
        if iteration > 3 and not change < previous:
            break
        pulled, previous = updated, change
    return None


def _by_jacobians(sweep: Sweep, memory: Memory, window: Window, incoming: Tensor) -> Tensor:
    units = torch.eye(incoming.shape[-1], dtype=window.rates.dtype, device=incoming.device)
    columns = [_pull_back(window, unit.expand_as(incoming)) for unit in units]
    feedback = Feedback.of(torch.stack(columns, -1).double(), memory, window.rows)
    return sweep.solve(window.rows, incoming[..., None], feedback)[..., 0]


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, march: March, memory: Memory, base: Tensor, alpha: Tensor, *rates: Tensor
    ) -> Tensor:
        # Saved tensors are released after the backward pass; attributes of ctx are not.
        inputs = [window.states for window in march.windows]
        ctx.save_for_backward(march.rates, *rates, *inputs)
        ctx.memory, ctx.times = memory, march.times
        ctx.windows = [(window.rows, window.newton) for window in march.windows]
        return march.states.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        memory, count = ctx.memory, len(ctx.windows)
        all_rates, first_rate, *saved = ctx.saved_tensors
        sweep = Sweep(memory, torch.zeros_like(first_rate)[..., None], transposed=True)
        adjoint = sweep.rates[..., 0]
        gradients = []
        for index, (rows, newton) in reversed(list(enumerate(ctx.windows))):
            window = Window(rows, saved[count + index], saved[index], newton)
            pulled = None if newton else _by_iteration(sweep, window, incoming, ctx.times)
            if pulled is None:
                pulled = _by_jacobians(sweep, memory, window, incoming[rows])
            gradients.append(pulled.to(window.rates.dtype))
        order = None
        if ctx.needs_input_grad[3]:
            rates = torch.cat([first_rate[None], all_rates])[..., None]
            change = integrate(memory, rates, derivative=True)[..., 0]
            order = (adjoint * change).sum_to_size(memory.alpha.shape)
        return None, None, adjoint, order, sweep.first_rate_gradient[..., 0], *gradients[::-1]


def attach(march: March, memory: Memory, base: Tensor, alpha: Tensor, first_rate: Tensor) -> Tensor:
    """The states of a finished march, as a differentiable function of its inputs."""
    rates = [window.rates for window in march.windows]
    solution: Tensor = _Solution.apply(march, memory, base, alpha, first_rate, *rates)
    return solution
