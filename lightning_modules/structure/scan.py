"""A start without simulation: for each α, least squares on  y = y0 + direct · u + I^α f(y, u)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from lightning_modules.fields.expressions import Expr
from lightning_modules.fields.library import Library
from lightning_modules.fields.system import ORDER, Term
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.fractional import FractionalFit, with_direct, with_orders
from lightning_modules.fitting.matching import features
from lightning_modules.fitting.simulation import first_guess

ORDERS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)


class Scan:
    """The fractional integrals of terms along the paths that `fit` is fitted to."""

    def __init__(self, fit: FractionalFit, library: Library) -> None:
        flow = replace(fit.residual.flow, correction=np.zeros(()), error=np.zeros(()))
        self.residual, self.library = replace(fit.residual, flow=flow), library
        self._exprs = [*dict.fromkeys([*library.candidates, *(t.expr for t in fit.model.terms)])]
        self._known: dict[float, dict[Expr, np.ndarray]] = {}

    def inputs(self, alpha: float) -> torch.Tensor:
        """On the mesh. Between samples, a solution is nearly linear in t^α."""
        flow, truth, seen = self.residual.flow, self.residual.truth, self.residual.seen
        mesh, times = flow.mesh.numpy() ** alpha, (flow.times.numpy() / flow.unit) ** alpha
        paths = np.tile(self.library.blank.system.centre, (len(mesh), len(truth), 1))
        for row, state in zip(*np.nonzero(seen.any(1)), strict=True):
            own = seen[row, :, state]
            paths[:, row, state] = np.interp(mesh, times[row, own], truth[row, own, state])
        return torch.cat([torch.from_numpy(paths), flow.on_mesh], -1)

    def _integrals(self, alpha: float) -> dict[Expr, np.ndarray]:
        if alpha not in self._known:
            flow, inputs = self.residual.flow, self.inputs(alpha)
            values = features(self.library.blank, self._exprs, inputs.device)(inputs)
            sampled = flow.integral(values.movedim(0, -1).numpy(), alpha)
            self._known[alpha] = dict(zip(self._exprs, np.moveaxis(sampled, -1, 0), strict=True))
        return self._known[alpha]

    def solved(
        self, alpha: float, terms: Sequence[Term], direct: bool
    ) -> tuple[float, FractionalFit]:
        """The loss of the least squares, and the fit that they give."""
        residual, integrals, blank = self.residual, self._integrals(alpha), self.library.blank
        controls = np.moveaxis(residual.flow.controls(), -1, 0) if direct else []
        starts, loss = first_guess(blank, residual.truth), 0.0
        coefficients, gains = {}, np.zeros((starts.shape[1], len(controls)))
        for state in range(starts.shape[1]):
            own, truth = [term for term in terms if term.rate == state], residual.truth[..., state]
            table = np.stack(
                [*(integrals[t.expr] for t in own), *controls, np.nan_to_num(truth)], -1
            )
            weights = (residual.weights[..., state] * np.isfinite(truth))[..., None]
            # Each trajectory's own constant is its state at the origin.
            means = (table * weights**2).sum(1) / ((weights**2).sum(1) + 1e-300)
            centred = ((table - means[:, None]) * weights).reshape(-1, table.shape[-1])
            norms = np.linalg.norm(centred[:, :-1], axis=0) + 1e-300
            solution = np.linalg.lstsq(centred[:, :-1] / norms, centred[:, -1], 1e-7)[0] / norms
            loss += float(np.square(centred @ np.append(solution, -1)).sum())
            coefficients |= dict(zip(own, solution, strict=False))
            gains[state], starts[:, state] = solution[len(own) :], means @ np.append(-solution, 1)
        model = with_orders(blank, np.full_like(blank.parameters[ORDER].values, alpha))
        model = with_direct(model, gains if gains.size else None).with_terms(coefficients)
        return loss, Fit(residual, model, starts)

    def best(self, degree: int, direct: bool) -> FractionalFit:
        """The start, with every term up to `degree`, that simulates best."""
        terms = self.library.terms(degree)
        ranked = sorted((self.solved(alpha, terms, direct) for alpha in ORDERS), key=lambda x: x[0])
        # At a low order the integral is nearly its integrand, which flatters the least squares.
        fits = [fit for _, fit in ranked]
        return closest(
            fits[:2] + [f for f in fits[2:] if f.model.parameters[ORDER].values[0] in (0.5, 0.9)]
        )


def closest(fits: Sequence[FractionalFit]) -> FractionalFit:
    """Errors of quadrature in the first step end up in a start, so the first sample is tried too."""
    plain = (fit for fit in fits if fit.model.system.measures_states)
    sampled = [replace(fit, starts=first_guess(fit.model, fit.residual.truth)) for fit in plain]
    return min([*fits, *sampled], key=lambda fit: fit.loss)
