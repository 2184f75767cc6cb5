"""What a model's delays and written starts make of any flow's controls and starts."""

import numpy as np
import torch

from lightning_modules.fields import kernel
from lightning_modules.fields.expressions import TIME, nodes
from lightning_modules.fields.system import Model
from lightning_modules.flows.base import Flow
from solvers.controls import Control, DelayedControl


def lags(model: Model) -> np.ndarray:
    if not model.system.delays:
        return np.zeros(0)
    return kernel.jacobians(model, np.zeros((1, 0)), "lags")[0][0]


def lagging(model: Model) -> np.ndarray:
    """The places among the free parameters of those that a delay depends on."""
    parameters, marks = model.parameters, np.zeros_like(model.parameters.flat.free)
    first = {name: start for name, start, _ in parameters.layout}
    for leaf in nodes(delay.lag for delay in model.system.delays):
        if leaf.op == "parameter":
            marks[first[leaf.value[0]] + leaf.value[1]] = True
    return np.flatnonzero(marks[parameters.flat.free])


def with_delays(model: Model, control: Control) -> Control:
    """With a further channel for each of the model's delays."""
    sources = tuple(delay.control for delay in model.system.delays)
    return DelayedControl(control, sources, tuple(lags(model).tolist())) if sources else control


def drive(model: Model, flow: Flow) -> np.ndarray:
    """The inputs after the states, at the samples, as far as the model uses them."""
    system = model.system
    if not (system.delays or TIME in system.parts):
        return flow.controls()
    times = torch.as_tensor(flow.times)
    values = with_delays(model, flow.control)(times)
    clock = times.reshape(*times.shape, *[1] * (values.ndim - 2))
    return torch.cat([values, clock.expand(*values.shape[:-1], 1)], -1).numpy()


def at_origin(model: Model, control: Control, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts with the written ones in place, and their derivatives as a flow has them."""
    first = with_delays(model, control)(torch.zeros(len(starts), 1, dtype=torch.float64))
    return kernel.jacobians(model, np.concatenate([starts, first[:, 0].numpy()], -1), "origins")


def through(slopes: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """The chain rule, for derivatives in the parameters and then in states that have `inner`."""
    free = slopes.shape[-1] - inner.shape[-2]
    total = slopes[..., free:] @ inner
    total[..., :free] += slopes[..., :free]
    return total
