"""Proposes a time-fractional PDE: a scan of α in the weak form, settled by simulation."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from datamodules.trajectories import evenly
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.diffusing import FractionalFieldStudy, corrected
from lightning_modules.fitting.fractional import LOWEST_ORDER, with_orders
from lightning_modules.fitting.matching import by_rate, features
from lightning_modules.fitting.settling import FractionalFit, solver_error
from lightning_modules.flows.partial import input_table, sampling_of
from lightning_modules.structure.boundary import wishes_of
from lightning_modules.structure.terms import Choices, reselected, with_subsets
from lightning_modules.structure.walls import with_walls
from lightning_modules.thresholds import TINY
from solvers.subsets import Subset

ORDERS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)
# Shares by which a term must cut the scan's loss. Each gives a model, from sparse to rich.
PRICES = (1.0, 0.3, 0.1)
MOST_TERMS = 12
# The rows of the scan begin at this snapshot: before it, no line follows the path.
FIRST_ROW = 2
# A change of the loss by less than this share of it is not worth another roll-out.
SETTLED = 0.02


class _Scan:
    """Least squares on  u = u0 + I^α Σ terms,  in the long waves of each trajectory.

    The first steps of that integral are wrong, since the path has a singularity there. Seen from
    later times that is a push at the origin, so each wave may have its own multiple of t^(α−1).
    """

    def __init__(self, study: FractionalFieldStudy) -> None:
        self._library = study.library
        blank = self._library.blank
        terms = self._library.candidates
        linear = study.options["field"] == "linear"
        self.terms = [term for term in terms if not linear or term.op != "mul"]
        data = study.thinned(whole=False)
        space = sampling_of(study.domain, data.states.device)
        values = features(blank, self.terms, data.states.device)
        self._unit = float(data.times[data.times > 0].median())
        self._paths = []
        for row, length in enumerate(data.lengths.tolist()):
            states = data.states[row, :length]
            controls = data.control.take(torch.tensor([row]))(data.times[row, None, :length])[0]
            controls = controls if controls.numel() else states[..., :0]
            table = input_table(blank.system, study.domain, states, controls)
            times = data.times[row, :length].numpy() / self._unit
            waves = (space.tested(part) for part in (values(table), states.movedim(-1, 0)))
            self._paths.append((times, *(part.movedim(0, -1).numpy() for part in waves)))
        self.totals = lru_cache(maxsize=None)(self._totals)

    def _totals(self, alpha: float, columns: tuple[int, ...] | None = None) -> np.ndarray:
        """For each rate, the Gram matrix of the terms with its target last."""
        from solvers.compiled.caputo import Rule, integrate

        total = 0.0
        for times, values, states in self._paths:
            values = values if columns is None else values[..., [*columns]]
            rule = Rule.of(times, np.array([alpha]))
            integrals = integrate(rule, values.reshape(len(times), 1, 1, -1)).reshape(values.shape)
            first = min(FIRST_ROW, len(times) // 4 + 1)
            table = np.concatenate([integrals, states], -1)[first:]
            own = times[first:, None] ** np.array([0, alpha - 1])
            table = table - np.tensordot(own @ np.linalg.pinv(own, 1e-9), table, 1)
            table = table.reshape(-1, table.shape[-1])
            total = total + table.T @ table
        return by_rate(torch.as_tensor(total), states.shape[-1])

    def subsets(self, alpha: float, price: float) -> list[Subset]:
        choices = (Choices(total, self.terms, MOST_TERMS) for total in self.totals(alpha))
        return [each.simplest(price) for each in choices]

    def solved(self, alpha: float, sets: list[Subset]) -> list[Subset]:
        """The same terms at another order."""
        used = sorted({column for each in sets for column in each.columns})
        found = []
        for total, each in zip(self.totals(alpha, tuple(used)), sets, strict=True):
            own = [*map(used.index, each.columns)]
            norms = np.sqrt(total.diagonal()[own] + 1e-300)
            gram = total[np.ix_(own, own)] / norms / norms[:, None]
            values = np.linalg.lstsq(gram, total[own, -1] / norms)[0] / norms
            loss = max(total[-1, -1] - values @ total[own, -1], 1e-13 * total[-1, -1])
            found.append(Subset(each.columns, values, loss))
        return found

    def best_order(self, sets: list[Subset]) -> tuple[float, float]:
        """For these terms, with the criterion there."""
        from scipy.optimize import minimize_scalar

        def criterion(alpha: float) -> float:
            return sum(math.log(each.loss + 1e-300) for each in self.solved(alpha, sets))

        if not any(each.columns for each in sets):
            return 1.0, math.inf
        found = minimize_scalar(criterion, bounds=(LOWEST_ORDER, 1), options={"xatol": 1e-4})
        return float(found.x), found.fun + PRICES[0] * sum(len(each.columns) for each in sets)

    def models(self) -> list[Model]:
        """From sparse to rich. The order and the terms are found by turns."""
        first = (self.subsets(alpha, PRICES[0]) for alpha in ORDERS)
        distinct = {tuple(each.columns for each in sets): sets for sets in first}
        alpha = min(map(self.best_order, distinct.values()), key=lambda found: found[1])[0]
        models = {}
        for price in PRICES:
            for _ in range(2):
                sets = self.subsets(alpha, price)
                alpha = self.best_order(sets)[0]
            model = with_subsets(self._library, self.terms, self.solved(alpha, sets))
            models[model.system.terms] = with_orders(model, [alpha]).where(time_unit=self._unit)
        return sorted(models.values(), key=judge.cost)


def floor_of(fit: FractionalFit) -> float:
    """The loss that the grid in space or the mesh in time may be to blame for."""
    return TINY / 100 * fit.count + solver_error(fit) ** 2


def _polished(fit: FractionalFit, iterations: int = 6) -> FractionalFit:
    return fit.minimised(iterations, tolerance=SETTLED, floor=floor_of(fit), damping=1e-7)


def _better(new: FractionalFit, old: FractionalFit) -> FractionalFit:
    """All errors of a trajectory share those of its start, so only a large gain counts."""
    price = max(PRICES[-1], judge.price(new))
    return new if judge.prefers(new, old, price, floor_of(old)) else old


def searched(study: FractionalFieldStudy) -> FractionalFit:
    first, *richer = _Scan(study).models()
    fit = _polished(corrected(study.simulation(first)))
    for model in richer:
        if fit.loss > floor_of(fit):
            fit = _better(_polished(fit.of(model)), fit)
    if study.domain.walls:
        data = study.thinned(whole=False)
        samples = evenly(int(data.lengths.min()), 32)
        snapshots = data.states[:, samples].flatten(0, 1).numpy()
        wishes = wishes_of(study.options["boundary"], data.names)
        fit = with_walls(fit, snapshots, wishes, floor_of(fit))
        fit = _polished(corrected(study.simulation(fit.model)))
    if len(fit.model.terms) > 1:  # the scan's own errors may have called for some
        fit = reselected(fit, replace(study.library, candidates=()), 3, floor_of(fit))
    if fit.model.parameters[ORDER].values[0] < ORDERS[-2]:
        return fit
    whole = _polished(fit.of(with_orders(fit.model, [1.0]).changed(ORDER, free=False)))
    return _better(whole.of(whole.model.changed(ORDER, free=True)), fit)


def refitted(study: FractionalFieldStudy, model: Model) -> FractionalFit:
    held = bool(model.parameters[ORDER].values[0] == 1)
    fit = study.simulation(model.changed(ORDER, free=not held), whole=True)
    fit = _polished(corrected(fit), 2)
    return fit.of(fit.model.changed(ORDER, free=True))
