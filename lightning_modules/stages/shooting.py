"""The finish of an ODE fit: multiple shooting on the raw samples."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from datamodules.trajectories import Trajectories
from lightning_modules.fields.tunables import Tunables
from lightning_modules.fitting.least_squares import minimise
from lightning_modules.fitting.selection import effective_count, reselect
from lightning_modules.fitting.shooting import Shooting
from lightning_modules.flows.ordinary import OrdinaryFlow

if TYPE_CHECKING:
    from lightning_modules.first_order import FirstOrderModel

# Samples in a window, in successive epochs: short windows forgive a poor start.
WINDOWS = (12, 48, 160, 640)
# Samples that a fit of the polynomial looks at, and one of the network.
POLYNOMIAL_SAMPLES = 2**17
NETWORK_SAMPLES = 6000
# The solver's error over a window, as a multiple of that in one step.
SOLVER_DRIFT = 40


def window_lengths(model: "FirstOrderModel") -> list[int]:
    """Up to the first that holds a whole trajectory. Hidden starts would absorb a short one."""
    lengths = WINDOWS[1:] if model.spec["hidden"] else WINDOWS
    longest = int(model.data.observed().lengths.max())
    return [*lengths[: 1 + sum(length < longest for length in lengths[:-1])]]


def guided_windows(
    model: "FirstOrderModel", length: int, samples: int, whole: bool = False
) -> tuple[Trajectories, torch.Tensor]:
    """Windows of the training data, and a smooth estimate of the whole state along them."""
    flow, data = model.flow, model.interpolated(model.data.observed(whole))
    assert isinstance(flow, OrdinaryFlow)
    # Smoothing needs longer stretches than the windows, but not all of a very long record.
    stretches = data.windows(
        16 * max(length, 64),
        1,
        max(8, 2 * samples // min(16 * max(length, 64), data.times.shape[1])),
    )
    exact = model.data.noiseless and not model.spec["hidden"]
    both = replace(
        stretches,
        states=torch.cat(
            [stretches.states, stretches.states if exact else flow.guide(stretches)], -1
        ),
    )
    windows = both.windows(length, 1, max(8, samples // min(length, data.times.shape[1])))
    observed = data.states.shape[-1]
    guide = windows.states[..., observed:]
    guide = torch.where(guide.isfinite(), guide, guide[:, :1])
    return replace(windows, states=windows.states[..., :observed]), guide


def shoot(
    model: "FirstOrderModel",
    length: int,
    iterations: int,
    *,
    whole: bool = False,
    samples: int | None = None,
    select: bool = True,
) -> Iterator[float]:
    """Fit whatever the field has in use. A polynomial alone may also change its terms."""
    field, flow = model.field, model.flow
    assert isinstance(flow, OrdinaryFlow)
    samples = samples or (NETWORK_SAMPLES if field.uses_network else POLYNOMIAL_SAMPLES)
    windows, guide = guided_windows(model, length, samples, whole)
    problem = Shooting(
        field, windows, guide, model.weights_of(windows.states), 2 * flow.tolerance()
    )
    problem.drop_diverging()
    if not model.spec["hidden"]:
        problem.anchor(exact=model.data.noiseless)
    if field.uses_network or model.hparams["field"] != "default" or not select:
        problem.tunables = Tunables(field, network=True)
        ridge = problem.loss() / effective_count(problem)
        yield from minimise(
            problem, iterations, tolerance=1e-3, ridge=ridge, anchor=problem.vector()
        )
    else:
        # No term is worth a gain below the threshold, or one that may be the solver's own error.
        floor = max(model.threshold, (SOLVER_DRIFT * flow.tolerance()) ** 2) * problem.count
        yield from reselect(problem, iterations, floor, lambda: model.score().error)
