"""Peers for PDEs: neuraloperator's FNO, and a convolutional Neural ODE on torchdiffeq.

Both advance the field by `STRIDE` samples, and are scored at those times alone.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torchdiffeq import odeint

from baselines.common import Forecast, best_of, spread_of, train
from datamodules import Trajectories

STRIDE = 20
# The controls are given at this many times in a stride: the nodes of two rk4 steps.
NODES = 7
RATES = (2e-3, 1e-2)
# Processor seconds for each trial, and for the winner's training.
TRIAL, FINAL = 4, 20
BATCH_POINTS = 2048


def strided(data: Trajectories) -> Trajectories:
    return replace(data, times=data.times[:, ::STRIDE], states=data.states[:, ::STRIDE])


class Operator(nn.Module):
    def __init__(self, axes: int) -> None:
        from neuralop.models import FNO

        super().__init__()
        self.network = FNO(
            n_modes=(32,) if axes == 1 else (16, 16),
            in_channels=1 + NODES,
            out_channels=1,
            hidden_channels=24,
        )

    def forward(self, s: Tensor, u: Tensor) -> Tensor:
        return s + 0.2 * self.network(torch.cat([s, u], 1))


class Ode(nn.Module):
    def __init__(self, axes: int) -> None:
        super().__init__()
        kind, size = (nn.Conv1d, 7) if axes == 1 else (nn.Conv2d, 5)
        self.network = nn.Sequential(
            kind(2, 32, size, padding="same", padding_mode="circular"),
            nn.SiLU(),
            kind(32, 32, 1),
            nn.SiLU(),
            kind(32, 1, size, padding="same", padding_mode="circular"),
        )

    def forward(self, s: Tensor, u: Tensor) -> Tensor:
        def func(t: Tensor, s: Tensor) -> Tensor:
            return 0.2 * self.network(torch.cat([s, u[:, round(6 * float(t)), None]], 1))

        return odeint(func, s, torch.tensor([0, 0.5, 1]), method="rk4")[-1]


def fit(data: Trajectories, validation: Trajectories, kind: type[nn.Module]) -> Forecast:
    spread = float(spread_of(data.take(torch.arange(min(10, len(data))))))
    size = float(data.control(strided(data).times).std())
    shares = torch.linspace(0, 1, NODES, dtype=torch.float64)

    def advance(model: nn.Module, s: Tensor, part: Trajectories, ends: Tensor) -> Tensor:
        u = part.control(torch.lerp(ends[:, :1], ends[:, 1:], shares))[..., 0].float()
        return model(s.movedim(-1, 1) / spread, u / size).movedim(1, -1) * spread

    def trained(rate: float, seconds: float) -> Forecast:
        model, batch = kind(len(data.grid)), max(4, BATCH_POINTS // data.states[0, 0].numel())

        def loss() -> Tensor:
            rows = torch.randint(len(data), (batch, 1))
            samples = torch.randint(data.times.shape[1] - STRIDE, (batch, 1))
            samples = samples + torch.tensor([0, STRIDE])
            before, after = data.states[rows, samples].unbind(1)
            moved = advance(model, before, data.take(rows[:, 0]), data.times[rows, samples])
            return ((moved - after) / spread).square().mean()

        @torch.no_grad()
        def forecast(new: Trajectories) -> Tensor:
            states = [new.states[:, 0]]
            for k in range(new.times.shape[1] - 1):
                states.append(advance(model, states[-1], new, new.times[:, k : k + 2]))
            return torch.stack(states, 1)

        train(model, loss, rate, seconds)
        return forecast

    return tuned(trained, validation, spread)


def tuned(
    trained: Callable[[float, float], Forecast], validation: Trajectories, spread: float
) -> Forecast:
    """A short trial at each learning rate, and a longer run at the better one."""
    few, unit = strided(validation.take(torch.arange(4))), torch.tensor(spread)
    best = best_of(((trained(rate, TRIAL), rate) for rate in RATES), few, unit)
    return best_of([best, (trained(best[1], FINAL), best[1])], few, unit)[0]
