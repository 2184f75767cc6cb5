"""A 95 % interval for an order, from the loss with everything else refitted."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.system import DIRECT, ORDER, Model
from lightning_modules.fitting.diffusing import FractionalFieldStudy
from lightning_modules.fitting.fit import affordable, unknowns
from lightning_modules.fitting.fractional import LOWEST_ORDER, FractionalStudy, has_slopes
from lightning_modules.fitting.partial import WINDOW_WORTH
from lightning_modules.fitting.settling import FractionalFit, corrected, solver_error
from lightning_modules.fitting.simulation import tuned
from lightning_modules.structure.fractional import has_polynomial, takes_network, with_network
from lightning_modules.structure.scan import Scan, closest

# Moves of α: the longest between two refits, one over which neither a refit's start nor the mesh's
# correction can be relied on, and the least that is told apart.
LONGEST_STEP, FAR, RESOLUTION = 0.15, 0.015, 3e-4
# The prior's precision on each of the network's weights: together they may add as much as the rate.
PRIOR = 30


class Interval(NamedTuple):
    low: float
    high: float
    curve: list[tuple[float, float]]  # α, and its excess loss as a share of the limit


UNKNOWN = Interval(LOWEST_ORDER, 1.0, [])


def intervals(study: FractionalStudy, model: Model) -> list[Interval]:
    fit = corrected(study, study.whole_fit(model))
    count = len(model.parameters[ORDER].values)
    if not math.isfinite(fit.loss):
        return [UNKNOWN] * count
    profile = _Profile(study, fit)
    return [profile.interval(index) for index in range(count)]


def field_interval(study: FractionalFieldStudy, model: Model) -> Interval:
    """From the loss's curvature, since a field's roll-outs are too dear for a profile."""
    fit = study.whole_fit(model)
    normal = fit.normal()
    if not np.isfinite(normal.total).all():
        return UNKNOWN
    (place,) = np.flatnonzero(model.parameters.among_free(ORDER))
    # The errors of a trajectory share those of its start, and include the mesh's.
    worth = min(fit.noise.effective, WINDOW_WORTH * len(fit.starts))
    reach = max(
        RESOLUTION, 2 * math.sqrt(_inverse(normal.gram)[place, place] * normal.loss / worth)
    )
    alpha = float(model.parameters[ORDER].values[0])
    return Interval(max(LOWEST_ORDER, alpha - reach), min(1.0, alpha + reach), [])


def _inverse(gram: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.outer(*[gram.diagonal() + 1e-150] * 2))
    return np.linalg.pinv(gram / scale, 1e-16, hermitian=True) / scale


def _pinned(fit: FractionalFit, index: int, alpha: float) -> FractionalFit:
    block = fit.model.parameters[ORDER]
    own = np.arange(len(block.values)) == index
    fields = {
        name: np.where(own, alpha, getattr(block, name)) for name in ("values", "low", "high")
    }
    return fit.of(fit.model.changed(ORDER, **fields))


class _Profile:
    """A prior on the network's weights lets the field bend as a smooth law would, and no further.

    For a polynomial with one order, a scan offers fresh starts far from the estimate.
    """

    def __init__(self, study: FractionalStudy, fit: FractionalFit) -> None:
        from scipy.special import stdtrit

        self._scan = Scan(fit, study.library) if has_polynomial(fit.model) else None
        self._given = fit.model
        fit = with_network(study, fit) if takes_network(study, fit.model) else fit
        fit = fit.of(affordable(fit.model))
        self._first = fit = fit.regularised(
            PRIOR * max(fit.loss, solver_error(fit) ** 2) / fit.count
        )
        self._centre = fit = self._refitted(fit, 6)
        normal = fit.normal()
        self._covariance = _inverse(normal.gram + np.diag(unknowns(fit.model).precision))
        self._start_gain = normal.local[..., :-1]
        fitted = float((self._covariance * normal.gram).sum()) + fit.starts.size
        freedom = max(3.0, fit.noise.effective * (1 - fitted / fit.count))
        excess = fit.penalised * float(stdtrit(freedom, 0.975)) ** 2 / freedom
        # The solver's error may lie along the very direction in which α moves the residuals.
        self._allowed = (math.sqrt(excess) + 2 * solver_error(fit)) ** 2 + 1e-300

    @staticmethod
    def _refitted(fit: FractionalFit, iterations: int, far: bool = False) -> FractionalFit:
        if far:
            fit = tuned(_Profile._refitted(fit, 2 * iterations))
        return fit.minimised(iterations, tolerance=fit.precision, damping=1e-9)

    def _excess(self, fit: FractionalFit | None) -> float:
        return math.inf if fit is None else (fit.penalised - self._centre.penalised) / self._allowed

    def _afresh(self, alpha: float) -> FractionalFit | None:
        """From the scan's polynomial at this order, unless that is far too poor to mend."""
        if self._scan is None:
            return None
        model = self._first.model
        form = (DIRECT in model.parameters.blocks, has_slopes(model))
        fresh = closest([self._scan.solved(alpha, self._given.system.terms, *form)[1]])
        fresh = _pinned(fresh, 0, alpha).minimised(12, tolerance=1e-3)
        if not fresh.loss < 100 * self._centre.penalised:
            return None
        model = model.where(terms=fresh.model.system.terms)
        for name, block in fresh.model.parameters.blocks.items():
            model = model.with_block(name, block)
        return self._refitted(fresh.of(model), 3, far=True)

    def interval(self, index: int) -> Interval:
        curve = [(float(self._centre.model.parameters[ORDER].values[index]), 0.0)]
        block = self._given.parameters[ORDER]
        estimate = float(block.values[index])
        ends = (LOWEST_ORDER, float(block.high[index]))
        low, high = (self._beyond(self._edge(index, end, curve), end, curve) for end in ends)
        low = max(ends[0], min(low, estimate - RESOLUTION))
        return Interval(low, min(ends[1], max(high, estimate + RESOLUTION)), curve)

    def _beyond(self, edge: float, bound: float, curve: list[tuple[float, float]]) -> float:
        """`edge`, unless fresh starts fit well outside it, in a valley too curved to walk along."""
        while edge != bound:
            probe = edge + math.copysign(min(LONGEST_STEP, abs(bound - edge)), bound - edge)
            if not (excess := self._excess(self._afresh(probe))) <= 1:
                break
            curve.append((probe, excess))
            edge = bound if abs(bound - probe) < RESOLUTION else probe
        return edge

    def _edge(self, index: int, bound: float, curve: list[tuple[float, float]]) -> float:
        """Walk from the best order towards `bound`, until the excess loss reaches the limit."""
        last = self._centre
        place = np.flatnonzero(last.model.parameters.among_free(ORDER))[index]
        centre = float(last.model.parameters.vector[place])
        variance = max(1e-300, self._covariance[place, place])
        direction = self._covariance[:, place] / variance
        start_direction = -self._start_gain @ direction
        side = math.copysign(1, bound - centre)
        limits = unknowns(last.model)[1:3]
        # The furthest distance that is inside and the nearest outside, each with its root excess.
        inside = height = 0.0
        outside = (math.inf, math.inf)
        reach = max(RESOLUTION / 10, 1.1 * math.sqrt(self._allowed * variance))
        for _ in range(10):
            if inside >= abs(bound - centre):
                return bound
            reach = min(reach, inside + LONGEST_STEP, abs(bound - centre))
            move = side * (reach - inside)
            alpha = centre + side * reach
            vector = last.model.parameters.vector
            model = last.model.with_vector((vector + move * direction).clip(*limits))
            along = replace(last, model=model, starts=last.starts + move * start_direction)
            # Along the valley as it has run so far, or else straight across.
            fit = min((_pinned(each, index, alpha) for each in (along, last)), key=lambda f: f.loss)
            fit = self._refitted(fit, 3, far=reach > FAR)
            if self._excess(fit) > 1 and reach - inside > FAR:  # it may just have lost its way
                second = self._afresh(alpha) if self._scan else self._refitted(fit, 3, far=True)
                fit = min(fit, second or fit, key=self._excess)
            curve.append((alpha, self._excess(fit)))
            if (root := math.sqrt(max(self._excess(fit), 0.0))) <= 1:
                direction = (fit.model.parameters.vector - vector) / move
                start_direction = (fit.starts - last.starts) / move
                last = fit
                inside = reach
                height = root
            else:
                outside = (reach, root)
            if outside[0] == math.inf:
                reach = inside * min(4.0, 1.3 / max(height, 0.1))
                continue
            share = (1 - height) / (outside[1] - height)
            if outside[1] < (1.5 if outside[0] > FAR else 4):  # the root is nearly linear here
                return centre + side * (inside + share * (outside[0] - inside))
            if outside[0] - inside < max(RESOLUTION, 0.2 * outside[0]):
                break
            reach = inside + min(0.8, max(0.3, 1.1 * share)) * (outside[0] - inside)
        return bound if outside[0] == math.inf else centre + side * outside[0]
