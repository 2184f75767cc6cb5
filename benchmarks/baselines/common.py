"""What the peers share: one score, one training budget, and a start from the history."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from datamodules import Trajectories

Forecast = Callable[[Trajectories], Tensor]

# (samples, degree) of the local polynomials that give a peer its hidden state, the derivative.
SLOPES = ((7, 5), (11, 2))


def spread_of(data: Trajectories) -> Tensor:
    values = data.states.double().flatten(0, -2)
    return (values - values.nanmean(0)).square().nanmean(0).sqrt()


def error(predicted: Tensor, data: Trajectories, spread: Tensor, cap: float = math.inf) -> float:
    """The RMSE over `spread` after the history. Only choices between settings use a `cap`."""
    scored = data.mask & data.per_sample(data.index >= data.context.clamp(min=1)[:, None])
    errors = ((predicted - data.states) / spread)[scored].nan_to_num(math.inf, math.inf, math.inf)
    return float(errors.clamp(-cap, cap).square().mean().sqrt())


def best_of(candidates: Iterable[tuple], validation: Trajectories, spread: Tensor) -> tuple:
    """Among (forecast, setting) pairs, the one that rolls out best on the validation data."""
    return min(candidates, key=lambda pair: error(pair[0](validation), validation, spread, 5))


def train(model: nn.Module, loss: Callable[[], Tensor], rate: float, seconds: float) -> None:
    """Adam for this much processor time, along a cosine."""
    optimizer, begin = torch.optim.Adam(model.parameters(), foreach=True), time.process_time()
    while (share := (time.process_time() - begin) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * share)) / 2
        optimizer.zero_grad()
        loss().backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


def with_slopes(data: Trajectories, slope: tuple[int, int] | None) -> Trajectories:
    """With each state's time derivative as a further state."""
    from scipy.signal import savgol_filter

    if slope is None:
        return data
    rates = torch.full_like(data.states, math.nan)
    for row, length in enumerate(data.lengths.tolist()):
        change, pace = (
            savgol_filter(x[row, :length].numpy(), *slope, deriv=1, axis=0)
            for x in (data.states, data.times)
        )
        rates[row, :length] = torch.from_numpy(change / pace[:, None])
    return replace(data, states=torch.cat([data.states, rates], -1))


def simulator(rate: Callable, slope: tuple[int, int] | None, pieces: int = 2) -> Forecast:
    """Batched rk4 in NumPy on `rate(y, u)`, from the end of each history."""

    def forecast(data: Trajectories) -> Tensor:
        history = with_slopes(data.history(), slope)
        last, rows = history.lengths - 1, torch.arange(len(data))
        times = data.times.gather(1, (last[:, None] + data.index).clamp(max=data.index[0, -1]))
        times = times[:, : int((data.lengths - last).max())]
        shares = torch.linspace(0, 1, 2 * pieces + 1, dtype=torch.float64)
        nodes = torch.lerp(times[:, :-1, None], times[:, 1:, None], shares)
        controls = data.control(nodes.flatten(1)).unflatten(1, nodes.shape[1:]).numpy()
        path = [history.states[rows, last].numpy()]
        with np.errstate(all="ignore"):
            for k, h in enumerate(times.diff().T.numpy()[..., None] / pieces):
                y = path[-1]
                for piece in range(pieces):
                    u = controls[:, k, 2 * piece :]
                    a = rate(y, u[:, 0])
                    b = rate(y + h / 2 * a, u[:, 1])
                    c = rate(y + h / 2 * b, u[:, 1])
                    y = y + h / 6 * (a + 2 * b + 2 * c + rate(y + h * c, u[:, 2]))
                path.append(y)
        since = (data.index - last[:, None]).clamp(0, len(path) - 1)
        states = torch.from_numpy(np.stack(path, 1))
        return states[rows[:, None], since, : data.states.shape[-1]]

    return forecast
