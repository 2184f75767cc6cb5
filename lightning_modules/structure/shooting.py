"""Improves an ODE or a PDE by multiple shooting on the raw samples."""

from dataclasses import replace

from lightning_modules.fields.reactions import reactions_of
from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit, affordable
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.simulation import anchored, fitted_starts, tuned
from lightning_modules.structure.contest import followed, is_white, lost, reweighed
from lightning_modules.structure.terms import reselected

# Samples in a window, in successive epochs: short windows forgive a poor start.
WINDOWS = (12, 48, 160, 640)
# The most samples in a fit, and the most multiplications in its Gram matrix.
MOST_SAMPLES = 2**17
MOST_PRODUCTS = 4e9
# Maximising the evidence gives a network's weights about this prior precision in noise.
PRIOR = 2.0
# The weight of an exact first sample. A looser start can tell a model what is to come.
PINNED = 1e4


def window_lengths(study: OrdinaryStudy, network: bool = False) -> list[int]:
    """Up to the first that holds a whole trajectory.

    A short one would be absorbed by hidden starts, and would teach a network the noise.
    """
    skip = study.structure.hidden or (network and study.structure.noisy)
    lengths = WINDOWS[1:] if skip else WINDOWS
    longest = int(study.observed().lengths.max())
    return [*lengths[: 1 + sum(length < longest for length in lengths[:-1])]]


def shoot(
    study: OrdinaryStudy,
    model: Model,
    length: int,
    iterations: int,
    *,
    whole: bool = False,
    samples: int = MOST_SAMPLES,
    select: bool = True,
) -> Fit:
    """Fit all that the model has. A polynomial alone may also change its terms."""
    system = model.system
    columns = len(affordable(model).parameters.vector) + len(system.states)
    samples = min(samples, int(MOST_PRODUCTS / len(system.outputs) / columns**2))
    fit = study.shooting(model, length, samples, whole)
    if system.domain:
        return fit.minimised(2, tolerance=1e-2)
    if not system.hides_states:
        fit = anchored(fit, PINNED)
        fit = replace(fit, starts=fitted_starts(fit.residual, model, fit.starts, 2))
    if model.networks and study.structure.noisy:  # the most probable weights
        fit = fit.regularised(PRIOR * fit.mean, about_zero=True)
        return fit.minimised(iterations + 4, tolerance=0.3 / fit.count)
    if model.networks:
        return fit.regularised(fit.loss / fit.noise.effective).minimised(iterations, tolerance=1e-3)
    fit = fit.minimised(iterations, tolerance=fit.precision)
    if (closer := tuned(fit)) is not fit:
        fit = closer.minimised(iterations, tolerance=closer.precision)
    # A term for one rate alone would undo what those that are shared keep constant.
    if not select or study.options["field"] != "default" or reactions_of(model):
        return fit

    def confirmed(new: Model, old: Model) -> bool:
        return judge.confirms(study.trial(new), study.trial(old))

    return reselected(
        fit, study.library, iterations, study.options["threshold"] * fit.count, confirmed
    )


def in_noise(study: OrdinaryStudy, model: Model) -> Fit:
    """A model that leaves only noise, fitted to all data in the longest windows that it follows."""
    for length in reversed(window_lengths(study)):
        fit = followed(study.shooting(model, length, MOST_SAMPLES, whole=True))
        if not lost(fit):
            break
    return reweighed(fit)


def leaves_misfit(study: OrdinaryStudy, model: Model) -> bool:
    """Whether roll-outs from fitted starts miss the training data by more than white noise.

    Windows in which chaos has its way tell nothing, so then shorter ones are asked.
    """

    def measure() -> bool:
        for length in reversed(window_lengths(study)[:3]):
            fit = study.shooting(model, length, MOST_SAMPLES // 6)
            fit = replace(fit, starts=fitted_starts(fit.residual, model, fit.starts))
            if not lost(fit) or study.observed().names.controls:
                break
        return not is_white(fit)

    return study.remembered(("misfit", model, study.structure), measure)
