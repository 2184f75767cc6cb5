"""The fewest terms that explain a linear least-squares problem."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_modules.fields.library import USUAL_DEGREE, Term, costs
from lightning_modules.fields.tunables import Tunables
from lightning_modules.fitting.least_squares import Problem, minimise, whiteness

MOST_TERMS = 40
# A term of which the chosen ones leave less than this share unexplained is a copy of them.
COLLINEAR = 1e-11
# How many times better than any cubic a polynomial of higher degree must be to count as exact.
EXACT = 1e3
# Smooth residuals are worth this many independent samples, however many there are.
FEWEST_EFFECTIVE = 20
# With this many observed values, a term costs double: chance fits are then easy to find.
FEW = 100
# Coefficients whose sensitivities may all be taken at once. Beyond that, terms are only dropped.
MOST_CANDIDATES = 400
# The validation error that a richer, and a simpler, field may have, as a share of the present one.
RICHER, SIMPLER = 0.9, 1.1


class Subset(NamedTuple):
    columns: tuple[int, ...]
    coefficients: np.ndarray
    loss: float
    cost: float


class _Search:
    """Floating search: add the best column, then drop any whose loss beats the smaller records."""

    def __init__(self, gram: np.ndarray, moment: np.ndarray, total: float) -> None:
        self.norms = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
        self.usable = gram.diagonal() > 1e-20 * gram.diagonal().max(initial=0)
        self.gram, self.moment = gram / np.outer(self.norms, self.norms), moment / self.norms
        self.gram *= np.outer(self.usable, self.usable)
        # Rounding can leave the matrix indefinite. This much on the diagonal makes every set
        # solvable.
        self.jitter = 2e-15 - 2 * min(0.0, np.linalg.eigvalsh(self.gram).min(initial=0))
        self.total = total

    def solve(self, columns: list[int]) -> tuple[np.ndarray, np.ndarray, float]:
        matrix = self.gram[np.ix_(columns, columns)] + self.jitter * np.eye(len(columns))
        solved = np.linalg.solve(
            matrix, np.column_stack([np.eye(len(columns)), self.moment[columns]])
        )
        values = solved[:, -1]
        return solved[:, :-1], values, max(0.0, self.total - values @ self.moment[columns])

    def grown(self, columns: list[int], allowed: np.ndarray) -> list[int] | None:
        inverse, values, _ = self.solve(columns)
        across = self.gram[columns]
        left = 1 - (across * (inverse @ across)).sum(0)
        gains = (self.moment - values @ across) ** 2 / np.maximum(left, COLLINEAR)
        gains *= 1 - 1e-9 * np.arange(len(gains))  # among equals, the earlier and simpler term
        gains[~(allowed & self.usable & (left > COLLINEAR + 10 * self.jitter))] = -1
        gains[columns] = -1
        return sorted([*columns, int(gains.argmax())]) if len(gains) and gains.max() >= 0 else None

    def shrunk(self, columns: list[int]) -> list[int]:
        inverse, values, _ = self.solve(columns)
        least = int((values**2 / np.abs(inverse.diagonal())).argmin())
        return columns[:least] + columns[least + 1 :]

    def records(self, allowed: np.ndarray, most: int) -> list[list[int]]:
        """The best set found of each size."""
        best: dict[int, tuple[float, list[int]]] = {0: (self.total, [])}

        def is_record(columns: list[int]) -> bool:
            loss = self.solve(columns)[2]
            record = loss < best.get(len(columns), (math.inf,))[0] * (1 - 1e-6) - 1e-14 * self.total
            if record:
                best[len(columns)] = (loss, columns)
            return record

        columns: list[int] = []
        while len(columns) < most and (larger := self.grown(columns, allowed)):
            is_record(larger)
            columns = best[len(larger)][1]
            while len(columns) > 1 and is_record(smaller := self.shrunk(columns)):
                columns = smaller
        while len(columns) > 1:  # and back down, which finds sets that no small one leads to
            columns = self.shrunk(columns)
            is_record(columns)
        return [columns for _, columns in best.values()]


def subsets(
    gram: Tensor, moment: Tensor, total: float, terms: Sequence[Term], most: int
) -> list[Subset]:
    """Good sets of each size and degree, for the loss  total − 2 moment·c + c·gram·c."""
    search = _Search(gram.cpu().numpy(), moment.cpu().numpy(), total)
    degrees, prices = np.array([len(term) for term in terms], int), np.array(costs(terms))
    found: dict[tuple[int, ...], Subset] = {}
    for degree in sorted(
        {min(k, USUAL_DEGREE) if k <= USUAL_DEGREE else degrees.max() for k in (1, *degrees)} - {0}
    ):
        bar = (
            min((s.loss / EXACT for s in found.values()), default=0)
            if degree > USUAL_DEGREE
            else math.inf
        )
        for columns in search.records(degrees <= degree, min(most, MOST_TERMS)):
            _, values, loss = search.solve(columns)
            if loss < bar:
                subset = Subset(
                    tuple(columns), values / search.norms[columns], loss, prices[columns].sum()
                )
                found[subset.columns] = subset
    return list(found.values())


def criterion(loss: float, cost: float, price: float, floor: float) -> float:
    """Lower is better. Each unit of cost has to cut the loss by about the share `price`."""
    return math.log(loss + floor + 1e-300) + price * cost


def simplest(found: Sequence[Subset], price: float, floor: float) -> Subset:
    return min(found, key=lambda subset: criterion(subset.loss, subset.cost, price, floor))


def effective_count(problem: Problem) -> float:
    """The number of independent samples that the residuals are worth."""
    white = min(1.0, whiteness(problem.residuals().nan_to_num(0, 0, 0)))
    return max(problem.count * white / (2 - white), min(problem.count, FEWEST_EFFECTIVE))


def precision(problem: Problem) -> float:
    """The share of the loss below which a gain means nothing."""
    return 0.1 / effective_count(problem)


def term_price(problem: Problem) -> float:
    """Schwarz's criterion, raised for having picked among many terms, most on few data."""
    count = effective_count(problem)
    return (math.log(count) + 2) / count * (1 + FEW / problem.count)


def field_cost(problem: Problem) -> float:
    prices = torch.tensor(costs(problem.field.terms))
    return float((problem.field.mask.cpu() * prices[:, None]).sum())


@torch.no_grad()
def reselect(
    problem: Problem, iterations: int, floor: float, validate: Callable[[], float] | None = None
) -> Iterator[float]:
    """Fit a polynomial field, adding and dropping terms while the linearised problem favours it.

    A change must also satisfy `validate`, which gives an error: a richer field has to lower it.
    """
    field = problem.field
    problem.tunables = Tunables(field)
    yield from minimise(problem, iterations, tolerance=precision(problem), floor=floor / 100)
    caution = 1
    for _ in range(5):
        loss, cost, price = problem.loss(), field_cost(problem), term_price(problem)
        if not math.isfinite(loss):
            return
        before = problem.save()
        if not _take_proposal(problem, caution * price, floor):
            return
        yield from minimise(problem, iterations, tolerance=precision(problem), floor=floor / 100)
        new_cost = field_cost(problem)
        better = criterion(problem.loss(), new_cost, price, floor) < criterion(
            loss, cost, price, floor
        )
        if better and validate is not None:
            after = problem.save()
            error = validate()
            before()
            better = error < validate() * (RICHER if new_cost > cost else SIMPLER)
            after()
        if not better:
            before()
            if caution > 1 or new_cost <= cost:
                return
            caution = 4  # a smaller change may still be sound


def _take_proposal(problem: Problem, price: float, floor: float) -> bool:
    """Move to the best set of terms under the linearised problem, if it is not the present one."""
    field = problem.field
    low = torch.tensor(
        [len(term) <= USUAL_DEGREE for term in field.terms], device=field.mask.device
    )
    offered = field.mask | low[:, None]
    offered = offered if int(offered.sum()) <= MOST_CANDIDATES else field.mask
    offered = offered & field.adjustable
    problem.tunables = wide = Tunables(field, offered)
    normal, vector, count = problem.normal(), problem.vector(), wide.count
    lowest, highest = problem.bounds()
    problem.tunables = Tunables(field)
    if not (count and normal.gram.isfinite().all()):
        return False
    # Parameters beyond the coefficients stay in whatever the terms, so they are eliminated.
    extra = count + torch.nonzero(((vector > lowest) & (vector < highest))[count:])[:, 0]
    system = torch.cat([normal.gram, normal.gradient[:, None]], 1)
    follow = torch.linalg.pinv(normal.gram[extra][:, extra], hermitian=True) @ system[extra]
    reduced = (system - normal.gram[:, extra] @ follow)[:count]
    gram, gradient, now = reduced[:, :count], reduced[:, -1], vector[:count]
    total = normal.loss - float(
        normal.gradient[extra] @ follow[:, -1] + now @ (2 * gradient - gram @ now)
    )
    terms = [field.terms[k] for k in torch.nonzero(offered)[:, 0].tolist()]
    found = subsets(gram, gram @ now - gradient, total, terms, problem.count // 4)
    best = simplest(found, price, floor + 1e-14 * total)
    values = torch.zeros_like(now)
    values[list(best.columns)] = torch.from_numpy(best.coefficients).to(values)
    if torch.equal(values != 0, field.mask[offered]):
        return False
    step = torch.cat([values - now, torch.zeros_like(vector[count:]), now.new_ones(1)])
    step[extra] = -follow @ step
    coefficients = field.coefficients * field.mask
    coefficients[offered] = values
    field.set_polynomial(coefficients)
    problem.tunables = Tunables(field)
    others = (vector + step[:-1]).clamp(lowest, highest)[count:]
    problem.assign(torch.cat([problem.tunables.vector(), others]))
    problem.local = problem.local - normal.local @ step
    return True
