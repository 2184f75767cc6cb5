"""The finish of a fit: shooting on the raw samples."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from datamodules.targets import smoothed
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.tunables import Tunables
from lightning_modules.fitting.field_shooting import FieldShooting
from lightning_modules.fitting.least_squares import minimise, whiteness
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
# The narrower network for noisy data can afford more. Maximising the evidence gives its weights
# about this prior precision, whatever the system.
NOISY_SAMPLES, PRIOR = 20_000, 2.0
# The solver's error over a window, as a multiple of that in one step.
SOLVER_DRIFT = 40
# A PDE's windows: their grid points in all, the samples of the stretch that each is cut from, and
# the times at which it is compared.
FIELD_POINTS, FIELD_SPAN, FIELD_TIMES = 2**11, 1000, 24


def window_lengths(model: "FirstOrderModel", network: bool = False) -> list[int]:
    """Up to the first that holds a whole trajectory.

    A short one would be absorbed by hidden starts, and would teach a network the noise.
    """
    skip = model.spec["hidden"] or (network and model.spec.get("noisy"))
    lengths = WINDOWS[1:] if skip else WINDOWS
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


def _problem(model: "FirstOrderModel", length: int, samples: int, whole: bool = False) -> Shooting:
    assert isinstance(model.flow, OrdinaryFlow)
    windows, guide = guided_windows(model, length, samples, whole)
    weights, tolerance = model.weights_of(windows.states), 2 * model.flow.tolerance()
    problem = Shooting(model.field, windows, guide, weights, tolerance)
    problem.drop_diverging()
    if not model.spec["hidden"]:
        problem.anchor(exact=model.data.noiseless)
    return problem


@torch.no_grad()
def leaves_misfit(model: "FirstOrderModel") -> bool:
    """Whether roll-outs from fitted starts miss the training data by more than white noise."""
    problem = _problem(model, window_lengths(model)[:3][-1], NOISY_SAMPLES)
    problem.tunables = Tunables(model.field, torch.zeros_like(model.field.mask))
    problem.local = problem.local - problem.normal().local[..., -1]
    return not whiteness(problem.residuals()) > 1 - 2 / problem.count**0.5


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
    in_noise = field.uses_network and model.spec.get("noisy")
    samples = samples or (
        NOISY_SAMPLES if in_noise else NETWORK_SAMPLES if field.uses_network else POLYNOMIAL_SAMPLES
    )
    problem = _problem(model, length, samples, whole)
    if in_noise:  # the most probable weights, for residuals that are noise
        problem.tunables = Tunables(field, network=True)
        ridge = PRIOR * problem.loss() / problem.count
        yield from minimise(problem, iterations + 4, tolerance=0.3 / problem.count, ridge=ridge)
    elif field.uses_network or model.hparams["field"] != "default" or not select:
        problem.tunables = Tunables(field, network=True)
        ridge = problem.loss() / effective_count(problem)
        yield from minimise(
            problem, iterations, tolerance=1e-3, ridge=ridge, anchor=problem.vector()
        )
    else:
        # No term is worth a gain below the threshold, or one that may be the solver's own error.
        floor = max(model.threshold, (SOLVER_DRIFT * flow.tolerance()) ** 2) * problem.count
        yield from reselect(problem, iterations, floor, lambda: model.score().error)


def shoot_fields(model: "FirstOrderModel", whole: bool = False) -> Iterator[float]:
    """Takes from a PDE's coefficients the bias that smoothing has given them."""
    data = model.data.observed(whole)
    count = max(4, FIELD_POINTS // math.prod(data.grid))
    # Each start is smoothed from both sides, so a stretch leads up to it.
    span = min(FIELD_SPAN, int(data.lengths.min()))
    stretches = model.interpolated(data.windows(span, 1, count))
    states = smoothed(stretches, model.derivative()._replace(scheme="fourier", cutoff=None))[0]
    rows = torch.arange(count, device=model.device) % len(stretches)
    lengths = stretches.lengths[rows]
    first = (lengths * torch.linspace(0.05, 0.7, count, device=model.device)).long()
    windows = stretches.cut(rows, first, (first + 2 + lengths // 4).minimum(lengths))
    kept = torch.cat([torch.zeros(1).long(), evenly(windows.times.shape[1], FIELD_TIMES)]).unique()
    if not windows.control.jumps(windows.times).any():  # a step must not straddle them
        windows = replace(windows, times=windows.times[:, kept], states=windows.states[:, kept])
    problem = FieldShooting(
        model.flow, windows, states[rows, first], model.weights_of(windows.states)
    )
    yield from minimise(problem, 2, tolerance=1e-2)
