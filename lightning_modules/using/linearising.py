"""`model.linearise`: the linear system that a model is near one state."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.functional import jacobian

from datamodules.errors import require
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import ZERO
from lightning_modules.fields.system import Model
from lightning_modules.flows.driving import lags
from lightning_modules.using.arguments import as_tensor

# How far from rest, in spreads per time constant, a state that was searched for may be.
AT_REST = 1e-6


def _vector(values: Any, kind: str, *choices: tuple[str, ...]) -> Tensor:
    vector = torch.atleast_1d(as_tensor(values).detach())
    require(
        vector.shape in [(len(names),) for names in choices] and vector.isfinite().all(),
        f"{kind} must be a finite number for each of [{', '.join(choices[0])}]",
    )
    return vector


@np.errstate(all="ignore")
def _at_rest(evaluator: Evaluator, drive: Tensor, measured: Tensor | None) -> Tensor:
    """The state with these outputs whose rates are least, or one where they are all zero."""
    from scipy.optimize import least_squares

    system = evaluator.system
    centre, spread = torch.from_numpy(system.scale)
    speed = jacobian(lambda z: evaluator.rates(centre + spread * z, drive) / spread, 0 * centre)
    fastest = float(speed.nan_to_num(posinf=0, neginf=0).abs().max()) or 1.0

    def misses(z: Tensor) -> Tensor:
        rates = evaluator.rates(centre + spread * z, drive) / spread / fastest
        if measured is None:
            return rates
        shown = evaluator.outputs(centre + spread * z, drive)
        return torch.cat([AT_REST * rates, (shown - measured) / z.new_tensor(system.output_spread)])

    found = least_squares(
        lambda z: misses(torch.from_numpy(z)).numpy(),
        np.zeros(len(centre)),
        lambda z: jacobian(misses, torch.from_numpy(z)).numpy(),
        gtol=None,
        ftol=None,
        xtol=1e-12,
    )
    sought = "at rest under these controls" if measured is None else "with these outputs"
    require(
        abs(found.fun).max() < (AT_REST if measured is None else AT_REST**0.5),
        f"no state {sought} was found; pass one with {', '.join(system.states)}",
    )
    return centre + spread * torch.from_numpy(found.x)


def _pade(lag: float, order: int) -> tuple[np.ndarray, ...]:
    """A, B, C and D of Padé's approximant to exp(−lag s)."""
    from scipy.signal import tf2ss

    if order == 0 or lag <= 0:
        return np.zeros((0, 0)), np.zeros((0, 1)), np.zeros((1, 0)), np.ones((1, 1))
    powers = np.arange(order, -1, -1)
    below = np.array([math.comb(order, k) / math.perm(2 * order, k) for k in powers])
    scale = below[0] ** (1 / order)  # which brings its poles near the unit circle
    below /= scale**powers
    a, b, c, d = tf2ss(below * (-1.0) ** powers, below)
    return a / (lag * scale), b / (lag * scale), c, d


def linearise(model: Model, state: Any, controls: Any, t: float, pade: int) -> Any:
    """See `Usable.linearise`."""
    from scipy.linalg import block_diag
    from scipy.signal import StateSpace

    system = model.system
    evaluator = Evaluator(model)
    require(not system.domain, "a PDE has no finite state to linearise in")
    require(
        not system.orders or bool((evaluator.orders() == 1).all()),
        "a fractional system has memory, which no StateSpace holds",
    )
    require(isinstance(pade, int) and 0 <= pade <= 20, "pade must be a whole number up to 20")
    count = len(system.states)
    inputs = len(system.controls)
    u = _vector([0] * inputs if controls is None else controls, "controls", system.controls)
    sources = [delay.control for delay in system.delays]
    drive = torch.cat([u, u[sources], u.new_tensor([t])])
    x = None if state is None else _vector(state, "state", system.states, system.measured)
    x = x if x is not None and len(x) == count else _at_rest(evaluator, drive, x)

    sizes = [ZERO] * count
    for place, expr in system.jumps:
        sizes[place] += expr

    def results(point: Tensor) -> Tensor:
        """A dose is an impulse in its control, so its jump counts as a rate."""
        doses = evaluator.function(sizes)(evaluator.leaves(torch.cat([x, point[count:]])))
        rates = evaluator.rates(point) / system.time_unit + doses
        return torch.cat([rates, evaluator.outputs(point[:count], point[count:])])

    slopes = jacobian(results, torch.cat([x, drive])).numpy()
    require(np.isfinite(slopes).all(), "the equations have no derivative at this state")
    in_states, in_controls, in_delayed = np.split(slopes[:, :-1], [count, count + inputs], 1)
    filters = [_pade(lag, pade) for lag in lags(model)]
    a, b, c, d = (block_diag(np.zeros((0, 0)), *(f[k] for f in filters)) for k in range(4))
    chosen = np.eye(inputs)[sources]
    on_states = np.hstack([in_states, in_delayed @ c])
    on_controls = in_controls + in_delayed @ d @ chosen
    return StateSpace(
        np.vstack([on_states[:count], np.hstack([np.zeros((len(a), count)), a])]),
        np.vstack([on_controls[:count], b @ chosen]),
        on_states[count:],
        on_controls[count:],
    )
