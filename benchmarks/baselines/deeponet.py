"""DeepXDE's DeepONet, as in the paper: from the start and the controls to the field anywhere."""

import math
import os

import torch
from torch import Tensor

from baselines.common import Forecast, spread_of, train
from baselines.grids import strided, tuned
from datamodules import Trajectories

WIDTH = 128
BATCH_POINTS = 512


def _sensors(data: Trajectories) -> Tensor:
    """A generated control is a profile plus a signal, so one time and one place tell all of it."""
    u = data.control(data.times).flatten(2)
    return torch.cat([data.states[:, 0].flatten(1), u[:, 0], u[:, :, 0]], 1).float()


def _places(data: Trajectories) -> Tensor:
    """Each sample's time, and its point on a circle for each periodic axis."""
    axes = [torch.arange(size) * 2 * math.pi / size for size in data.grid]
    t, *x = torch.meshgrid(torch.linspace(-2, 2, data.times.shape[1]), *axes, indexing="ij")
    waves = [wave(k * angle) for angle in x for k in (1, 2) for wave in (torch.cos, torch.sin)]
    return torch.stack([t, *waves], -1).flatten(0, -2)


def fit(data: Trajectories, validation: Trajectories) -> Forecast:
    os.environ["DDE_BACKEND"] = "pytorch"
    from deepxde.nn import DeepONetCartesianProd

    data = strided(data)
    spread = float(spread_of(data))
    sensors, places, truth = _sensors(data), _places(data), data.states.flatten(1).float() / spread
    centre = sensors.mean(0)
    size = (sensors - centre).std()
    sensors = (sensors - centre) / size

    def trained(rate: float, seconds: float) -> Forecast:
        layers = ([inputs.shape[1], *[WIDTH] * 4] for inputs in (sensors, places))
        model = DeepONetCartesianProd(*layers, "gelu", "Glorot normal")

        def loss() -> Tensor:
            points = torch.randint(len(places), (BATCH_POINTS,))
            return (model((sensors, places[points])) - truth[:, points]).square().mean()

        @torch.no_grad()
        def forecast(new: Trajectories) -> Tensor:
            return spread * model(((_sensors(new) - centre) / size, places)).view(new.states.shape)

        train(model, loss, rate, seconds)
        return forecast

    return tuned(trained, validation, spread)
