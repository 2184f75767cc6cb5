"""A start without simulation: for each α, least squares on  y = y0 + direct · u + I^α f(y, u)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lightning_modules.fields.expressions import Expr
from lightning_modules.fields.library import Library
from lightning_modules.fields.system import ORDER, Term
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.fractional import with_direct, with_orders, with_slopes
from lightning_modules.fitting.matching import features
from lightning_modules.fitting.settling import FractionalFit, uncorrected
from lightning_modules.fitting.simulation import Simulation, first_guess

BELOW_ONE = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
ABOVE_ONE = (1.05, 1.2, 1.35, 1.5, 1.65, 1.8, 1.9, 1.97)
# At a low order the integral is nearly its integrand, which flatters the least squares. So these
# are simulated beside the two orders that they favour.
ALWAYS_SIMULATED = (0.5, 0.9)


class Regression(NamedTuple):
    loss: float
    shared: np.ndarray
    own: np.ndarray  # (trajectories, columns)


def regressed(residual: Simulation, place: int, shared: np.ndarray, own: np.ndarray) -> Regression:
    """Of one output on columns of (trajectories, samples, columns).

    Each trajectory has its `own` columns' coefficients to itself, as it has its start.
    """
    truth = residual.truth[..., place, None]
    weights = residual.weights[..., place, None] * np.isfinite(truth)
    table = np.concatenate([shared, np.nan_to_num(truth)], -1) * weights
    own = own * weights
    norms = np.linalg.norm(own, axis=1, keepdims=True) + 1e-300
    parts = np.linalg.pinv(own / norms, 1e-7) @ table / norms.mT
    table = (table - own @ parts).reshape(-1, table.shape[-1])
    norms = np.linalg.norm(table[:, :-1], axis=0) + 1e-300
    solution = np.linalg.lstsq(table[:, :-1] / norms, table[:, -1], 1e-7)[0] / norms
    signed = np.append(-solution, 1)
    return Regression(float(np.square(table @ signed).sum()), solution, parts @ signed)


class Scan:
    """The fractional integrals of terms along the paths that `fit` is fitted to."""

    def __init__(self, fit: FractionalFit, library: Library) -> None:
        self.residual = uncorrected(fit).residual
        self.library = library
        self._known: dict[tuple[float, tuple[Expr, ...]], np.ndarray] = {}

    def inputs(self, alpha: float) -> torch.Tensor:
        """On the mesh. Between samples, a solution of an order below 1 is nearly linear in t^α."""
        flow, truth, seen = self.residual.flow, self.residual.truth, self.residual.seen
        power = min(alpha, 1.0)
        mesh = flow.mesh.numpy() ** power
        times = (flow.times.numpy() / flow.unit) ** power
        paths = np.tile(self.library.blank.system.centre, (len(mesh), len(truth), 1))
        for row, state in zip(*np.nonzero(seen.any(1)), strict=True):
            own = seen[row, :, state]
            paths[:, row, state] = np.interp(mesh, times[row, own], truth[row, own, state])
        return torch.cat([torch.from_numpy(paths), flow.on_mesh], -1)

    def values(self, exprs: Sequence[Expr], alpha: float) -> np.ndarray:
        """Along the paths, as (nodes, trajectories, expressions)."""
        inputs = self.inputs(alpha)
        return features(self.library.blank, exprs, inputs.device)(inputs).movedim(0, -1).numpy()

    def _integrals(self, exprs: tuple[Expr, ...], alpha: float) -> np.ndarray:
        if (alpha, exprs) not in self._known:
            flow = self.residual.flow
            self._known[alpha, exprs] = flow.sampled(
                flow.response(self.values(exprs, alpha), alpha)
            )
        return self._known[alpha, exprs]

    def solved(
        self, alpha: float, terms: Sequence[Term], direct: bool, slopes: bool = False
    ) -> tuple[float, FractionalFit]:
        """The loss of the least squares, and the fit that they give."""
        flow, blank = self.residual.flow, self.library.blank
        controls = flow.controls()[..., : None if direct else 0]
        own = flow.times.numpy()[..., None] ** np.arange(1 + slopes)
        coefficients: dict[Term, float] = {}
        found = []
        for place in range(len(blank.system.states)):
            mine = [term for term in terms if term.rate == place]
            integrals = self._integrals(tuple(term.expr for term in mine), alpha)
            found.append(regressed(self.residual, place, np.dstack([integrals, controls]), own))
            coefficients |= dict(zip(mine, found[-1].shared, strict=False))
        gains = np.array([each.shared[len(each.shared) - controls.shape[-1] :] for each in found])
        model = with_orders(blank, np.full_like(blank.parameters[ORDER].values, alpha))
        model = with_direct(model, gains if gains.size else None).with_terms(coefficients)
        starts = np.dstack([each.own for each in found]).reshape(len(own), -1)
        fit = Fit(self.residual, with_slopes(model) if slopes else model, starts)
        return sum(each.loss for each in found), fit

    def best(
        self, degree: int, direct: bool, orders: Sequence[float] = BELOW_ONE, slopes: bool = False
    ) -> FractionalFit:
        """The start, with every term up to `degree`, that simulates best."""
        terms = self.library.terms(degree)
        found = {alpha: self.solved(alpha, terms, direct, slopes) for alpha in orders}
        ranked = sorted(orders, key=lambda alpha: found[alpha][0])
        chosen = ranked[:2] + [alpha for alpha in ranked[2:] if alpha in ALWAYS_SIMULATED]
        return closest([found[alpha][1] for alpha in chosen])


def closest(fits: Sequence[FractionalFit]) -> FractionalFit:
    """Errors of quadrature in the first step end up in a start, so the sample is tried too."""
    plain = (fit for fit in fits if fit.model.system.measures_states)
    sampled = [replace(fit, starts=first_guess(fit.model, fit.residual.truth)) for fit in plain]
    return min([*fits, *sampled], key=lambda fit: fit.loss)
