"""Fits of whole trajectories on a coarse mesh: how each is settled, and how two are compared."""

import math
from dataclasses import replace

import numpy as np

from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.simulation import Simulation, anchored, fitted_starts, tuned
from lightning_modules.fitting.study import Study
from lightning_modules.flows.fractional import FractionalFlow
from lightning_modules.thresholds import NETWORK_FLOOR, TERM_FLOOR

FractionalFit = Fit[Simulation[FractionalFlow]]
ITERATIONS = 12
# The mesh's error grows with the solution, and is at most about this share of it.
MESH_SHARE = 1e-4
# How many times a first sample may outweigh the others.
MOST_ANCHOR = 50


def settled(fit: FractionalFit) -> FractionalFit:
    """With the states at the origin fitted to the model as it is."""
    return replace(fit, starts=fitted_starts(fit.residual, fit.model, fit.starts, 3))


def under(fit: FractionalFit, weights: np.ndarray) -> FractionalFit:
    if weights is fit.residual.weights:
        return fit
    return replace(fit, residual=replace(fit.residual, weights=weights))


def plain(study: Study, fit: FractionalFit) -> FractionalFit:
    """Under the weights of the chosen loss alone."""
    return under(fit, study.weights(fit.model, fit.residual.truth))


def uncorrected(fit: FractionalFit) -> FractionalFit:
    return replace(fit, residual=replace(fit.residual, flow=fit.residual.flow.uncorrected()))


def corrected(study: Study, fit: FractionalFit) -> FractionalFit:
    """With the mesh's error taken out, and the samples weighed by what is left.

    Where the residuals are smaller than that, they are weighed against it and not the noise.
    """
    fit = plain(study, tuned(fit))
    if not math.isfinite(fit.loss):
        return fit
    residual = fit.residual
    noise = 1.5 * max(1e-10, float(np.median(abs(fit.errors[residual.seen]))))
    size = np.fmax.accumulate(np.nan_to_num(abs(residual.truth)), 1) * residual.weights
    shares = 1 / np.hypot(noise, MESH_SHARE * size)
    fit = under(fit, residual.weights * shares / shares[residual.seen].min())
    if free_starts(fit) > len(fit.model.system.outputs):  # no forecast starts from one sample
        return fit
    return anchored(fit, MOST_ANCHOR, np.flatnonzero(residual.flow.times[:, 0] == 0))


def solver_error(fit: FractionalFit) -> float:
    residual = fit.residual
    return float(np.linalg.norm(residual.flow.error * residual.weights * residual.seen))


def floor(fit: FractionalFit) -> float:
    """The loss that may be put down to the solver, or is too small to matter."""
    size = float(np.nansum(np.square(fit.residual.truth * fit.residual.weights)))
    negligible = TERM_FLOOR * np.clip(size, fit.count, 1e4 * fit.count)
    return negligible + min(solver_error(fit) ** 2, MESH_SHARE**2 * size)


def is_exact(fit: FractionalFit) -> bool:
    return fit.loss <= 3 * floor(fit)


def is_white(fit: FractionalFit) -> bool:
    return fit.is_white(3)


def refined(study: Study, fit: FractionalFit, iterations: int = ITERATIONS) -> FractionalFit:
    """Levenberg-Marquardt on all that is in use, with the mesh's error taken out."""
    for _ in range(3 if fit.model.networks else 2):
        fit = corrected(study, fit)
        if fit.model.networks:
            least = NETWORK_FLOOR * fit.count / 100
            fit = fit.regularised(fit.mean).minimised(iterations, tolerance=3e-3, floor=least)
        else:
            fit = fit.minimised(iterations, tolerance=fit.precision, floor=floor(fit) / 100)
    return fit


def roughly(study: Study, fit: FractionalFit, iterations: int = 2 * ITERATIONS) -> FractionalFit:
    """Into the right valley, from a start that may be far off."""
    return plain(study, fit).minimised(iterations, tolerance=1e-2, damping=1e-5)


def free_starts(fit: FractionalFit) -> int:
    """Of each trajectory."""
    return len(fit.model.system.states) - len(fit.model.system.starts)


def alike(study: Study, *fits: FractionalFit) -> tuple[FractionalFit, list[FractionalFit]]:
    """The closest fit, and all under its weights, since those tell them apart."""
    closest = min(fits, key=lambda fit: plain(study, fit).loss)
    others = (under(fit, closest.residual.weights) for fit in fits)
    pairs = zip(fits, others, strict=True)
    return closest, [fit if fit is other else settled(other) for fit, other in pairs]


def criterion(fit: FractionalFit, closest: FractionalFit, networks: bool = True) -> float:
    """The judge's, with Akaike's price on the fitted starts: each only takes up one residual.

    Without `networks`, their weights are free of charge.
    """
    starts = 2 * free_starts(fit) * (len(fit.starts) - 1) / closest.noise.effective
    weights = sum(len(fit.model.parameters[name].values) for name in fit.model.networks)
    cost = judge.cost(fit.model) - (0 if networks else weights)
    return judge.criterion(fit.loss, cost, judge.price(closest), floor(closest)) + starts


def better(study: Study, new: FractionalFit, old: FractionalFit) -> FractionalFit:
    if is_exact(new) and is_exact(old):  # what is left is where each minimisation has stopped
        return min(old, new, key=lambda fit: judge.cost(fit.model))
    closest, (first, second) = alike(study, new, old)
    return new if criterion(first, closest) < criterion(second, closest) else old
