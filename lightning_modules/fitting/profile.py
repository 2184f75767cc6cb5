"""A 95 % interval for an order, from the loss with everything else refitted."""

import math
from typing import NamedTuple

import torch

from lightning_modules.fitting.least_squares import minimise, run
from lightning_modules.fitting.scan import Scan
from lightning_modules.fitting.selection import effective_count, precision
from lightning_modules.fitting.simulation import LOWEST_ORDER, SimulationFit

# The longest move of α between two refits, and the most refits on each side.
LONGEST_STEP = 0.15
MOST_REFITS = 10
# The effort on each side, after which the interval ends at the nearest order known to be outside.
EFFORT = 3000
ITERATIONS = 6
# A move of α over which a refit's start, and the mesh's correction, cannot be relied on.
FAR = 0.015
# A polynomial alone that is this many times worse than the best fit is not worth a network.
HOPELESS = 100
# Orders closer than this are not told apart.
RESOLUTION = 3e-4
# The prior's precision on each of the network's weights: together they may add as much as the rate.
PRIOR = 30


class Interval(NamedTuple):
    low: float
    high: float
    curve: list[tuple[float, float]]  # α, and its excess loss as a share of the limit


class Profile:
    """A prior on the network's weights lets the field bend as a smooth law would, and no further.

    `scan` offers fresh starts far from the estimate, for a field that is a polynomial there.
    """

    def __init__(self, problem: SimulationFit, scan: Scan | None) -> None:
        from scipy.special import stdtrit

        self.problem, self._scan = problem, scan
        self._anchor, self._bounds = problem.vector(), problem.bounds()
        self._ridge = PRIOR * max(problem.loss(), problem.solver_error**2) / problem.count
        self.estimate = problem.flow.order().tolist()
        self._least = self._refit(ITERATIONS)
        self._centre = (problem.vector(), problem.local)
        self._recentre = problem.save()
        normal = problem.normal()
        gram = normal.gram + torch.diag(self._ridge * problem.network_part().double())
        scale = gram.diagonal().sqrt().clamp(min=1e-150)
        self._covariance = (
            torch.linalg.pinv(gram / scale / scale[:, None], rtol=1e-16, hermitian=True)
            / scale
            / scale[:, None]
        )
        self._local_gain = normal.local[..., :-1]
        fitted = float((self._covariance * normal.gram).sum()) + problem.local.numel()
        freedom = max(3.0, effective_count(problem) * (1 - fitted / problem.count))
        limit = self._least * (1 + float(stdtrit(freedom, 0.975)) ** 2 / freedom)
        # The solver's error may lie along the very direction in which α moves the residuals.
        self._allowed = (math.sqrt(limit - self._least) + 2 * problem.solver_error) ** 2 + 1e-300

    def _refit(self, iterations: int) -> float:
        problem = self.problem
        run(
            minimise(
                problem,
                iterations,
                tolerance=precision(problem),
                ridge=self._ridge,
                anchor=self._anchor,
                damping=1e-9,
            )
        )
        moved = (problem.vector() - self._anchor)[problem.network_part()]
        return problem.loss() + self._ridge * float(moved.square().sum())

    def _excess(self, far: bool) -> float:
        loss = self._refit(ITERATIONS if far else ITERATIONS // 2)
        if far:
            self.problem.correct(reweigh=False)
            loss = self._refit(ITERATIONS // 2)
        return (loss - self._least) / self._allowed

    def _second_opinion(self, excess: float, alpha: float) -> float:
        problem = self.problem
        first = problem.save()
        if self._scan is not None:
            tunables = problem.tunables
            problem.assign(self._anchor)
            self._scan.take_order(alpha)
            run(minimise(problem, 2 * ITERATIONS, tolerance=1e-3))
            problem.tunables = tunables
            if problem.loss() > HOPELESS * self._least:
                first()
                return excess
        second = self._excess(far=True)
        if not second <= excess:
            first()
        return min(excess, second)

    def interval(self, index: int) -> Interval:
        place = self.problem.tunables.count + index
        curve = [(float(self._centre[0][place]), 0.0)]
        low, high = (self._edge(index, bound, curve) for bound in (LOWEST_ORDER, 1.0))
        if self._scan is not None:  # a valley too curved to walk along may still go on
            low, high = (
                self._beyond(edge, bound, curve)
                for edge, bound in ((low, LOWEST_ORDER), (high, 1.0))
            )
        estimate = self.estimate[index]
        return Interval(
            min(low, estimate - RESOLUTION), min(1.0, max(high, estimate + RESOLUTION)), curve
        )

    def _beyond(self, edge: float, bound: float, curve: list[tuple[float, float]]) -> float:
        """`edge`, unless fresh starts fit at orders well outside it."""
        while edge != bound:
            probe = edge + math.copysign(min(LONGEST_STEP, abs(bound - edge)), bound - edge)
            self._recentre()
            self.problem.held_orders = torch.ones_like(self.problem.held_orders)
            excess = self._second_opinion(math.inf, probe)
            if not excess <= 1:
                break
            curve.append((probe, excess))
            edge = bound if abs(bound - probe) < RESOLUTION else probe
        return edge

    def _edge(self, index: int, bound: float, curve: list[tuple[float, float]]) -> float:
        """Walk from the best order towards `bound`, until the excess loss reaches the limit."""
        problem, (vector, local) = self.problem, self._centre
        place = problem.tunables.count + index
        centre = float(vector[place])
        self._recentre()
        problem.held_orders = torch.arange(len(self.estimate), device=vector.device) == index
        variance = float(self._covariance[place, place].clamp(min=1e-300))
        direction = self._covariance[:, place] / variance
        local_direction = -self._local_gain @ direction
        side = math.copysign(1, bound - centre)
        inside, height, outside = 0.0, 0.0, (math.inf, math.inf)  # distances, and root excesses
        reach = max(RESOLUTION / 10, 1.1 * math.sqrt(self._allowed * variance))
        spent = problem.effort.calls
        for _ in range(MOST_REFITS):
            if inside >= abs(bound - centre):
                return bound
            if problem.effort.calls > spent + EFFORT:
                break
            reach = min(reach, inside + LONGEST_STEP, abs(bound - centre))
            move = side * (reach - inside)
            trials = []
            for share in (
                1.0,
                0.0,
            ):  # along the valley as it has run so far, or else straight across
                trial = vector + share * move * direction
                trial[place] = centre + side * reach
                problem.assign(trial.clamp(*self._bounds))
                problem.local = local + share * move * local_direction
                trials.append((problem.loss(), problem.vector(), problem.local))
            _, start, problem.local = min(trials, key=lambda trial: trial[0])
            problem.assign(start)
            excess = self._excess(far=reach > FAR)
            if excess > 1 and reach - inside > FAR:  # the refit may just have lost its way
                excess = self._second_opinion(excess, centre + side * reach)
            curve.append((centre + side * reach, excess))
            root = math.sqrt(max(excess, 0.0))
            if root <= 1:
                direction, local_direction = (
                    (problem.vector() - vector) / move,
                    (problem.local - local) / move,
                )
                vector, local, inside, height = problem.vector(), problem.local, reach, root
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
