"""A Neural ODE by multiple shooting on torchdiffeq, with learnt starts that have to join up."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn
from torchdiffeq import odeint

from baselines.common import SLOPES, Forecast, best_of, simulator, spread_of, train, with_slopes
from datamodules import Trajectories

WINDOWS, RATES = (5, 17), (3e-3, 1.5e-2)
# Processor seconds for each trial, and for the winner's training.
TRIAL, FINAL = 3, 20
BATCH = 128


class Shooting(nn.Module):
    """In standardised units, with a linear field beside a 2 × 64 network."""

    def __init__(self, data: Trajectories, slope: tuple | None, window: int) -> None:
        super().__init__()
        self.observed, self.slope = data.states.shape[-1], slope
        data = with_slopes(data, slope)
        table = torch.cat([data.states, data.control(data.times)], -1)[data.mask.all(-1)]
        self.centre, self.spread = table.mean(0), table.std(0)
        count = data.states.shape[-1]
        windows = data.windows(window, 1, 10**6)
        states = ((windows.states - self.centre[:count]) / self.spread[:count]).float()
        # The unit of time in which the states move by about one.
        self.pace = float((states.diff(dim=1) / windows.times.diff()[..., None]).abs().nanmedian())
        self.steps = (windows.times.diff() * self.pace).float()
        thirds = torch.lerp(
            windows.times[:, :-1, None],
            windows.times[:, 1:, None],
            torch.arange(4, dtype=torch.float64) / 3,
        )
        controls = windows.control(thirds.flatten(1))
        self.controls = ((controls - self.centre[count:]) / self.spread[count:]).float()
        self.truth, self.mask = states.nan_to_num(), states.isfinite()
        self.joined = windows.times[:, -1] == windows.times[:, 0].roll(-1)
        self.starts = nn.Parameter(self.truth[:, 0].clone())
        self.linear = nn.Linear(table.shape[1], count)
        self.network = nn.Sequential(
            nn.Linear(table.shape[1], 64),
            nn.SiLU(),
            nn.Linear(64, 64),
            nn.SiLU(),
            nn.Linear(64, count),
        )

    def loss(self) -> Tensor:
        rows = torch.randperm(len(self.starts))[:BATCH]
        controls, steps = iter(self.controls[rows].unbind(1)), self.steps[rows]
        calls = itertools.count()

        def func(_: Tensor, y: Tensor) -> Tensor:
            x = torch.cat([y, next(controls)], -1)
            return (self.linear(x) + self.network(x)) * steps[:, next(calls) // 4, None]

        clock = torch.arange(steps.shape[1] + 1.0)
        paths = odeint(func, self.starts[rows], clock, method="rk4").transpose(0, 1)
        misfit = ((paths - self.truth[rows]) * self.mask[rows])[..., : self.observed]
        gaps = (paths[:, -1] - self.starts[(rows + 1) % len(self.starts)]) * self.joined[rows, None]
        return misfit.square().mean() + gaps.square().mean()

    def forecast(self) -> Forecast:
        centre, spread = self.centre.numpy(), self.spread.numpy()
        direct, *layers = (
            (layer.weight.detach().double().numpy().T, layer.bias.detach().double().numpy())
            for layer in (self.linear, *self.network[::2])
        )

        def rate(y: np.ndarray, u: np.ndarray) -> np.ndarray:
            x = values = (np.concatenate([y, u], 1) - centre) / spread
            for weight, bias in layers[:-1]:
                values = values @ weight + bias
                values = values / (1 + np.exp(-values))
            total = x @ direct[0] + direct[1] + values @ layers[-1][0] + layers[-1][1]
            return total * (self.pace * spread[: y.shape[1]])

        return simulator(rate, self.slope, pieces=1)


def fit(data: Trajectories, validation: Trajectories, hidden: bool) -> Forecast:
    def trained(setting: tuple, seconds: float) -> tuple[Forecast, tuple]:
        model = Shooting(data, *setting[:2])
        train(model, model.loss, setting[2], seconds)
        return model.forecast(), setting

    settings = itertools.product(SLOPES if hidden else [None], WINDOWS, RATES)
    best = best_of((trained(each, TRIAL) for each in settings), validation, spread_of(data))
    return best_of([best, trained(best[1], FINAL)], validation, spread_of(data))[0]
