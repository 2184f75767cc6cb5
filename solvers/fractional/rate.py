"""The right-hand side, evaluated at many times in one call."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Func = Callable[[Tensor, Tensor], Tensor]


class Rate:
    """Maps states (rows, samples, states) at `times` (rows,) to rates of the same shape."""

    # Whether many rows cost little more than one.
    batched = True
    # Calls that have been made, and after how many a solve gives up.
    calls = 0
    most_calls = math.inf

    def __init__(self, func: Func, dtype: torch.dtype = torch.float64) -> None:
        self._func, self.dtype = func, dtype

    def __call__(self, times: Tensor, states: Tensor) -> Tensor:
        return self._func(times, states)

    @torch.no_grad()
    def linearise(self, times: Tensor, states: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """Rates and Jacobians in float64, by differences in proportion to `size`.

        Newton's method needs no better, and differences also work in inference mode and
        for a func that autograd cannot follow.
        """
        count = states.shape[-1]
        step = torch.finfo(self.dtype).eps ** 0.5 * torch.where(size > 0, size, 1)
        states = states.to(self.dtype)
        moved = states + step.to(self.dtype)
        chosen = torch.eye(count + 1, count, dtype=torch.bool, device=states.device)
        copies = torch.where(chosen[:, None, None], moved, states)
        rates = self(times.repeat(count + 1), copies.flatten(0, 1)).view(copies.shape).double()
        change = (rates[:-1] - rates[-1]).permute(1, 2, 3, 0)
        return rates[-1], change / (moved - states)[..., None, :]


class MappedRate(Rate):
    """The rate of a func that takes one time and one state shaped like `y0`."""

    def __init__(self, func: Func, y0: Tensor) -> None:
        super().__init__(func, y0.dtype)
        self._shape = y0.shape
        self._vmapped = torch.vmap(func)

    def __call__(self, times: Tensor, states: Tensor) -> Tensor:
        shaped = states.reshape(-1, *self._shape)
        if self.batched and len(times) > 1:
            try:
                return self._vmapped(times, shaped).reshape(states.shape)
            except Exception:  # a fault of func's own is raised again by the plain calls below
                self.batched = False
        # The copies guard against a func that returns the same buffer each time.
        rates = [self._func(t, y).clone() for t, y in zip(times, shaped, strict=True)]
        if rates[0].shape != self._shape:
            raise ValueError(
                f"func returned shape {tuple(rates[0].shape)} for y of shape {tuple(self._shape)}"
            )
        return torch.stack(rates).reshape(states.shape)
