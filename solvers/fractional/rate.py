"""The right-hand side, evaluated at many times in one call."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

Func = Callable[[Tensor, Tensor], Tensor]
# A user's func may also return a number, a NumPy array or a list.
UserFunc = Callable[[Tensor, Tensor], Any]


class Rate:
    """Maps states (rows, samples, states) at `times` (rows,) to rates of the same shape."""

    # Whether many rows cost little more than one.
    batched = True
    # Calls that have been made, and after how many a solve gives up.
    calls = 0
    most_calls = math.inf

    def __init__(self, func: Func, dtype: torch.dtype = torch.float64) -> None:
        self._func, self.dtype, self.time_dtype = func, dtype, dtype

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
    """The rate of a func that takes one time and one state shaped like `y0`.

    Times that are wider than the state, as `first_time` shows, stay so unless func refuses them,
    as a float32 network does.
    """

    def __init__(self, func: UserFunc, y0: Tensor, first_time: Tensor) -> None:
        super().__init__(self._evaluate, y0.dtype)
        self._user_func, self._shape = func, y0.shape
        self._vmapped = torch.vmap(self._evaluate)
        if first_time.dtype == torch.float64 != y0.dtype:
            with suppress(Exception), torch.no_grad():  # a fault of func's own will come again
                func(first_time, y0.detach().clone())
                self.time_dtype = torch.float64

    def _evaluate(self, t: Tensor, y: Tensor) -> Tensor:
        returned = self._user_func(t, y)
        rate = _as_tensor(returned, y)
        if isinstance(returned, Tensor):
            return rate
        if y.requires_grad and torch.is_grad_enabled() and not rate.requires_grad:
            moved = _as_tensor(self._user_func(t, y.detach() * 1.001 + 1e-3), y)
            if not torch.equal(moved, rate):
                raise TypeError("func depends on y, so it must return a tensor to give gradients")
        return rate.expand(self._shape) if rate.ndim == 0 else rate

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


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(like.dtype)
    if isinstance(value, list | tuple):  # stacked, so that its tensors keep their gradients
        return torch.stack([_as_tensor(item, like) for item in value])
    if value is None:
        raise TypeError("func returned None in place of the rate")
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)
