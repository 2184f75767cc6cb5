"""95 % intervals for the parameters outside networks, from the linearised fit.

With the Jacobian J and the residuals' covariance C, that of the parameters is the sandwich
(JᵀJ)⁻¹ JᵀCJ (JᵀJ)⁻¹. Each state has its own block of C, from an autoregression of its residuals.
"""

import math
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit, unknowns
from lightning_modules.fitting.matching import Matching
from lightning_modules.fitting.noise import correlation
from lightning_modules.fitting.partial import ONE_STEP, SPAN, PartialStudy
from lightning_modules.fitting.study import Study
from lightning_modules.thresholds import ROUNDING
from solvers.least_squares import Normal

# The highest order of the residuals' autoregression.
MOST_LAGS = 8
# The grid points on which a field's rates are matched.
POINTS = 2**15


class Uncertainty(NamedTuple):
    """Over `places` in the model's vector. The ends are infinite where the data say nothing."""

    places: np.ndarray
    low: np.ndarray
    high: np.ndarray
    covariance: np.ndarray


def uncertainty(study: Study, model: Model, fit: Fit | None) -> Uncertainty | None:
    """`fit` is the study's whole fit of this model. Without one, a field's rates are matched."""
    places = np.flatnonzero(~model.parameters.among_free(*model.networks))
    plain = model.held(*(name for name in model.parameters.blocks if name not in model.networks))
    classical = study.options["loss"] == "plain"
    with np.errstate(all="ignore"):
        if len(places) and fit is not None:
            return _sandwich(plain, places, *_simulated(fit.of(plain), classical))
        if len(places) and isinstance(study, PartialStudy):
            of_field = _shot if study.has_sensors or study.far_apart else _matched
            return _sandwich(plain, places, *of_field(study.without_midpoints, plain))
    return None


def _shot(study: PartialStudy, model: Model) -> tuple[Normal, np.ndarray, float, float]:
    """A window of shooting counts as one sample, since its errors share those of its start."""
    fit = study.shooting(model, SPAN if study.has_sensors else ONE_STEP, 0, whole=True)
    errors, slopes = fit.residual.linearised(model, fit.starts)
    pulls = np.einsum("wr,wrp->wp", errors, slopes)
    pulls -= pulls.mean(0)
    freedom = max(1, len(pulls) - 1)
    return Normal.of(errors, slopes, 0), pulls.T @ pulls * len(pulls) / freedom, fit.mean, freedom


def _matched(study: PartialStudy, model: Model) -> tuple[Normal, np.ndarray, float, float]:
    """A snapshot counts as one sample, and as less where smoothing has tied it to the next."""
    whole = study.source.splits.whole is not None
    targets = study.targets(whole)
    samples = study.samples(whole)
    drawn = samples.draw(max(POINTS, 8 * samples.group))
    normal = Matching.fit(model, drawn, study.library.rate_scale).normal()
    independent = max(4.0, len(targets.states) * max(0.05, float(targets.band.max())))
    variance = normal.loss / independent
    return normal, variance * normal.gram, variance, independent


def _simulated(fit: Fit, classical: bool) -> tuple[Normal, np.ndarray, float, float]:
    """The normal equations, JᵀCJ, the residuals' variance, and its degrees of freedom.

    `classical` takes all residuals as independent and of one size, as published tables do.
    """
    residual = fit.residual
    errors, slopes = residual.linearised(fit.model, fit.starts)
    count = len(fit.model.parameters.vector)
    normal = Normal.of(errors, slopes, slopes.shape[-1] - count)
    # With the starts eliminated. The last rows, if any, are those of their prior.
    table = np.concatenate([slopes[..., :count], errors[..., None]], -1)
    starts = np.count_nonzero(slopes[..., count:].any(1))  # written ones have no effect
    table -= slopes[..., count:] @ normal.local
    prior = table[:, residual.seen[0].size :, :-1].reshape(-1, count)
    table = table[:, : residual.seen[0].size].reshape(*residual.seen.shape, -1)
    observed = residual.seen
    if observed.ndim > 3:  # each point of a field counts as a trajectory
        table = np.moveaxis(table, 1, -3).reshape(-1, observed.shape[1], *table.shape[-2:])
        observed = np.moveaxis(observed, 1, -2).reshape(table.shape[:-1])
    slopes = table[..., :-1]
    errors = table[..., -1] - slopes @ (_inverse(normal.gram)[0] @ normal.gradient)
    fitted = (count + starts) / fit.count  # the share of the samples that the fit uses up
    spare = max(1.0, fit.count * (1 - fitted))
    variance = float(np.square(errors).sum() / spare)
    if classical:
        return normal, variance * normal.gram, variance, spare
    meat = variance * prior.T @ prior
    freedom = []
    for state in range(errors.shape[-1]):
        seen = observed[..., state]
        if seen.any():
            own, left = _meat(slopes[:, :, state], errors[..., state], seen, fitted)
            meat += own
            freedom.append(left)
    return normal, meat, variance, float(np.mean(freedom))


def _meat(
    slopes: np.ndarray, errors: np.ndarray, seen: np.ndarray, fitted: float
) -> tuple[np.ndarray, float]:
    """JᵀCJ for one state, as a sum over frequencies, and the degrees of freedom of C."""
    count = int(seen.sum())
    polynomial = _autoregression(errors, seen)
    size = 2 * errors.shape[1]
    power = abs(np.fft.rfft(polynomial, max(size, len(polynomial)))) ** -2.0
    power /= np.fft.irfft(power)[0]
    independent = count / max(1.0, float(power[0]))
    freedom = max(independent - fitted * count, independent / 4, 1.0)
    variance = np.square(errors).sum() / count * max(independent / freedom, 1.0)
    coloured = slopes
    if len(polynomial) > 1:
        spectrum = np.fft.rfft(slopes, size, 1) * power[:, None]
        coloured = np.fft.irfft(spectrum, size, 1)[:, : errors.shape[1]]
    return variance * np.tensordot(slopes, coloured, ((0, 1), (0, 1))), freedom


def _autoregression(errors: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Its polynomial, by Levinson's recursion, of the order that Schwarz's criterion picks."""
    count = int(seen.sum())
    lags = min(MOST_LAGS, errors.shape[1] // 4)
    errors = np.where(seen, errors, math.nan)
    past = correlation(errors, errors, lags)
    polynomial = best = np.ones(1)
    left = 1.0
    least = 0.0
    for order in range(1, lags + 1):
        reflection = -(polynomial @ past[order:0:-1]) / left
        if not abs(reflection) < 1:
            break
        polynomial = np.append(polynomial, 0) + reflection * np.append(0, polynomial[::-1])
        left *= 1 - reflection**2
        if (criterion := count * math.log(left) + order * math.log(count)) < least:
            best = polynomial
            least = criterion
    # A fit takes the slow part out of its residuals, which so can only seem less correlated.
    return best if best.sum() < 1 else np.ones(1)


def _inverse(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In the directions that rounding leaves; and which unknowns have a part in the others."""
    if not np.isfinite(gram).all():
        return np.zeros_like(gram), np.ones(len(gram), bool)
    norms = np.sqrt(gram.diagonal() + 1e-300)
    values, vectors = np.linalg.eigh(gram / norms / norms[:, None])
    sound = values > ROUNDING
    inverse = (vectors[:, sound] / values[sound]) @ vectors[:, sound].T
    return inverse / norms / norms[:, None], np.square(vectors[:, ~sound]).sum(1) > 1e-4


def _sandwich(
    model: Model,
    places: np.ndarray,
    normal: Normal,
    meat: np.ndarray,
    variance: float,
    freedom: float,
) -> Uncertainty | None:
    """The interval is about the least-squares values, and is stretched to hold the model's own."""
    from scipy.special import stdtrit

    if not (np.isfinite(normal.total).all() and np.isfinite(meat).all()):
        return None
    values, low, high, centre, precision, _ = unknowns(model)
    inverse, lost = _inverse(normal.gram + np.diag(precision))
    covariance = inverse @ (meat + variance * np.diag(precision)) @ inverse
    best = values - inverse @ (normal.gradient + precision * (values - centre))
    reach = stdtrit(freedom, 0.975) * np.sqrt(covariance.diagonal().clip(min=0))
    reach[lost] = math.inf
    ends = (np.minimum(values, best - reach), np.maximum(values, best + reach))
    return Uncertainty(places, ends[0].clip(low, high), ends[1].clip(low, high), covariance)


def earned_digits(value: float, low: float, high: float, most: int) -> int:
    """Down to the place of the first digit of half the interval's width, or two if that is a 1."""
    reach = (high - low) / 2
    if value == 0 or reach == 0:
        return most
    if not reach < abs(value):
        return 2
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(reach / 2)) + 1
    return min(most, max(2, digits))
