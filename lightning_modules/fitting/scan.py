"""A start without simulation: for each α, least squares on  y = y0 + direct · u + I^α f(y, u)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_modules.fields.field import Field
from lightning_modules.fields.tunables import Tunables
from lightning_modules.fitting.simulation import SimulationFit
from solvers.fractional.memory import Memory
from solvers.fractional.sweep import integrate

ORDERS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
# The scan's best orders that are checked by simulation.
CHECKED = 2
ALWAYS_CHECKED = (0.5, 0.9)


class Start(NamedTuple):
    loss: float
    alpha: float
    coefficients: Tensor
    gain: Tensor
    local: Tensor


class Scan:
    """The fractional integrals of `basis`'s terms along the observed paths, for each order."""

    def __init__(self, problem: SimulationFit, basis: Field) -> None:
        self.problem, self.basis = problem, basis
        self._known: dict[float, Tensor] = {}

    def _integrals(self, alpha: float) -> Tensor:
        if alpha not in self._known:
            values = self.basis.monomials(self.inputs(alpha))[:, :, None]
            integral = integrate(Memory(self.problem.mesh, values.new_tensor(alpha)), values)[
                :, :, 0
            ]
            self._known[alpha] = self.problem.at_samples(pad(integral, (0, 0, 0, 0, 1, 0)))
        return self._known[alpha]

    def inputs(self, alpha: float) -> Tensor:
        """The field's inputs on the mesh. Between samples, a solution is nearly linear in t^α."""
        problem = self.problem
        mesh = problem.mesh.cpu().numpy() ** alpha
        paths = np.empty((len(mesh), len(problem.data), problem.flow.states))
        centre = self.basis.centre.tolist()
        for row, (times, states) in enumerate(
            zip(problem.times.cpu().numpy(), problem.data.states.cpu().numpy(), strict=True)
        ):
            for state, values in enumerate(states.T):
                seen = np.isfinite(values)
                paths[:, row, state] = (
                    np.interp(mesh, times[seen] ** alpha, values[seen])
                    if seen.any()
                    else centre[state]
                )
        return torch.cat([torch.from_numpy(paths).to(problem.drive), problem.drive], -1)

    def fit(self, alpha: float, terms: Tensor, direct: Tensor) -> Start:
        """With these of the (terms, states) and of the direct term's (states, controls)."""
        problem, flow, integrals = self.problem, self.problem.flow, self._integrals(alpha)
        coefficients, gain = torch.zeros_like(self.basis.coefficients), torch.zeros_like(flow.gain)
        local, loss = problem.local.clone(), 0.0
        for state, spread in enumerate(flow.spread):
            columns = [
                integrals[..., terms[:, state]] * self.basis.rate_scale[state],
                (problem.sampled_drive * flow.direct_scale[state])[..., direct[state]],
                problem.truth[..., state, None],
            ]
            table, weights = torch.cat(columns, -1), problem.weights[..., state, None]
            # Each trajectory's own constant is its state at the origin.
            means = (table * weights**2).sum(1) / (weights**2).sum(1).clamp(min=1e-300)
            centred = ((table - means[:, None]) * weights).flatten(0, 1)
            norms = centred[:, :-1].norm(dim=0).clamp(min=1e-300)
            solution = (
                torch.linalg.pinv(centred[:, :-1] / norms, rtol=1e-7) @ centred[:, -1] / norms
            )
            loss += float((centred[:, :-1] @ solution - centred[:, -1]).square().sum())
            parts = solution.split([columns[0].shape[-1], columns[1].shape[-1]])
            coefficients[terms[:, state], state], gain[state, direct[state]] = parts
            local[:, state] = (means[:, -1] - means[:, :-1] @ solution) / spread
        return Start(loss, alpha, coefficients, gain, local)

    def take(self, start: Start) -> None:
        problem, flow = self.problem, self.problem.flow
        self.basis.set_polynomial(start.coefficients)
        flow.order.set(torch.full_like(flow.order(), start.alpha))
        flow.gain.copy_(start.gain)
        flow.has_direct.copy_(start.gain != 0)
        problem.local, problem.tunables = start.local, Tunables(flow.field)
        problem.correction = torch.zeros_like(problem.correction)
        problem.forget()

    def take_best(self, degree: int, direct: bool) -> Start:
        """Leave the model at the start, with every term up to `degree`, that simulates best."""
        low = self.basis.mask.new_tensor([len(term) <= degree for term in self.basis.terms])
        terms, gains = (
            low[:, None].expand_as(self.basis.mask),
            torch.full_like(self.problem.flow.has_direct, direct),
        )
        starts = sorted(
            (self.fit(alpha, terms, gains) for alpha in ORDERS), key=lambda start: start.loss
        )
        # At a low order the integral is nearly its integrand, which flatters the least squares.
        return self._take_closest(
            starts[:CHECKED] + [s for s in starts[CHECKED:] if s.alpha in ALWAYS_CHECKED]
        )

    def take_order(self, alpha: float) -> Start:
        """Leave the model at the start for this order, with the terms that it has now."""
        return self._take_closest([self.fit(alpha, self.basis.mask, self.problem.flow.has_direct)])

    def _take_closest(self, starts: list[Start]) -> Start:
        problem, tried = self.problem, []
        first = problem.truth[:, 0] / problem.flow.spread
        for start in starts:
            # Errors of quadrature in the first step end up in the fitted start, so try the sample
            # too.
            sampled = start._replace(
                local=torch.where(problem.weights[:, 0] > 0, first, start.local)
            )
            for option in [start] if start.gain.any() else [start, sampled]:
                self.take(option)
                if option is starts[0]:  # the best by least squares may just be hard to solve
                    problem.persevere()
                tried.append(option._replace(loss=problem.loss()))
        best = min(tried, key=lambda start: start.loss)
        self.take(best)
        if math.isfinite(best.loss):
            problem.persevere()
        return best
