"""The flow of a time-fractional PDE,  D^α s = linear · s + rest(s),  in the field's own basis."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from datamodules.trajectories import Trajectories
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.flows.base import Rows
from lightning_modules.flows.caputo import EARLY
from lightning_modules.flows.discretised import Discretised, Drive
from lightning_modules.flows.fractional import FractionalFlow, training_mesh
from lightning_modules.flows.partial import PartialFlow

# A step's iteration ends at a change of this share of the field, and fails after so many turns.
CONVERGED, MOST_TURNS = 1e-7, 60
# The share of the mesh's error that is left after one extrapolation.
LEFT = 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class FractionalFieldFlow(FractionalFlow):
    """`space` gives the basis and the walls. Starts are given, so they have no sensitivities."""

    space: PartialFlow

    @classmethod
    def over(cls, data: Trajectories, times: Tensor, unit: float, strict: bool = False) -> Self:
        """At some of the `times` of the data, whose measured walls are read at all of them."""
        space = PartialFlow.of(data, times.device, strict)
        mesh = training_mesh(times, data.control, unit)
        return cls(times, data.control, unit, mesh, space=space)

    def take(self, rows: Rows) -> Self:
        taken = super().take(rows)
        return taken if taken is self else replace(taken, space=self.space.take(rows))

    def solve(self, model: Model, starts: np.ndarray) -> np.ndarray:
        return self._members(model, self.space.discretised(model, starts))[..., 0] + self.correction

    @np.errstate(all="ignore")
    def sensitivities(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By differences between the members of one roll-out, which take the same turns."""
        pde = self.space.discretised(model, starts, nudged=True)
        members = self._members(model, pde)
        first = members[..., :1]
        return first[..., 0] + self.correction, (members[..., 1:] - first) / pde.nudges

    @np.errstate(all="ignore")
    def extrapolated(self, model: Model, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The plain solution, and Richardson's from one finer mesh, since each roll-out is dear."""
        coarse, fine = (flow.solve(model, starts) for flow in (self.uncorrected(), self.finer[0]))
        return coarse, np.where(np.isfinite(coarse), (4 * fine - coarse) / 3, fine)

    def tuned(self, model: Model, starts: np.ndarray, error: float) -> Self:
        coarse, best = self.extrapolated(model, starts)
        correction = best - coarse
        if not np.isfinite(correction).all():
            return self
        return replace(self, correction=correction, error=LEFT * correction)

    @torch.no_grad()
    def _members(self, model: Model, pde: Discretised) -> np.ndarray:
        """(trajectories, samples, *grid, states, members), NaN from where the solver fails."""
        orders = np.full(len(pde.start), model.parameters[ORDER].values[0])
        if len(pde.nudges):
            orders[1:] += pde.nudges * model.parameters.among_free(ORDER)
        # A trajectory that has ended keeps its last controls and walls.
        times = self.mesh * self.unit * (1 - EARLY)
        drives = pde.drive(times.minimum(self.times[:, -1:]))
        path = zip(_marched(pde, self.mesh, orders, drives), drives, strict=False)
        found = [pde.sampled(s, drive.conditions).movedim(0, -1) for s, drive in path]
        found += [torch.full_like(found[0], math.nan)] * (len(drives) - len(found))
        return self.at_samples(torch.stack(found)).numpy()


def _marched(
    pde: Discretised, mesh: Tensor, orders: np.ndarray, drives: list[Drive]
) -> Iterator[Tensor]:
    """By the implicit trapezoid rule, with an order for each member. It ends where a step fails."""
    from solvers.compiled.caputo import Past, Rule

    s = pde.start.contiguous()
    rest = earlier = pde.rest(s, drives[0])
    rate = pde.linear * s + rest
    yield s

    def flat(values: Tensor) -> np.ndarray:
        return values.contiguous().numpy().reshape(len(s), -1).view(np.float64)

    past = Past(Rule.of(mesh.numpy(), orders), flat(s).shape[1])
    steps = mesh.diff()
    growths = torch.cat([steps[:1], steps[1:] / steps[:-1]]).clamp(max=2).tolist()
    for drive, growth in zip(drives[1:], growths, strict=True):
        integral, weights = past.advance(flat(rate))
        known = pde.start + torch.from_numpy(integral).view(s.dtype).view(s.shape)
        weight = torch.from_numpy(weights).view(-1, *[1] * (s.ndim - 1))
        guess = rest + growth * (rest - earlier)
        earlier = rest
        if (solved := _implicit(pde, drive, known, weight, guess)) is None:
            return
        s, rest = solved
        rate = pde.linear * s + rest
        yield s


def _implicit(
    pde: Discretised, drive: Drive, known: Tensor, weight: Tensor, rest: Tensor
) -> tuple[Tensor, Tensor] | None:
    """s and its rest, in  s = known + weight (linear · s + rest(s)),  from a guess at the rest.

    The linear part is solved mode by mode. The rest is iterated, with Anderson's secant step.
    """
    resolvent = pde.basis.kept / (1 - weight * pde.linear)
    fixed = resolvent * known
    gain = resolvent * weight
    allowed = CONVERGED * float(fixed[0].abs().max())
    last: tuple[Tensor, Tensor] | None = None
    for _ in range(MOST_TURNS):
        found = pde.rest(torch.addcmul(fixed, gain, rest), drive) * pde.basis.kept
        change = (gain[0] * (found[0] - rest[0])).flatten()
        size = float(change.abs().max())
        if size <= allowed:
            return torch.addcmul(fixed, gain, found), found
        if not math.isfinite(size):
            break
        rest = found
        if last is not None:
            turn = change - last[1]
            share = float(torch.vdot(turn, change).real / torch.vdot(turn, turn).real)
            rest = found + share * (last[0] - found)
        last = found, change
    return None
