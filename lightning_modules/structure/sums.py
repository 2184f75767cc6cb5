"""Proposes right-hand sides for one rate, from terms that may have constants inside.

A beam search goes up and down through the sizes of sets of terms. A term is picked with its
constants on a grid, and variable projection then settles them (Golub and Pereyra 1973).
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_modules.fields.library import degree
from lightning_modules.fields.system import Model
from lightning_modules.fields.vocabulary import Form, Sum
from lightning_modules.fitting import judge
from lightning_modules.fitting.regression import Regression

# For sets with no shape, one, and more: how many of a size are settled at once, and then varied.
SETTLED = (4, 8, 4)
VARIED = (3, 3, 2)
# So many terms with constants are settled if each leaves less than this share of a set's loss.
MOST_NEAR = 24
NEARLY_ALL = 0.03
# Sets that are this many terms larger than the best one are only passed through, on the way down.
BEYOND = 2
# The most terms in a polynomial that the search begins from, and the most that it climbs to.
LARGEST_SEED = 21
MOST_TERMS = 7
# Steps of variable projection, the longest one, and that of a difference, as shares of a span.
STEPS = 10
LONGEST_STEP = 0.15
NUDGE = 1e-7
# A column of which others leave less than this share of the square is a copy of them.
COPY = 1e-13

# For each of some forms, by its number, the places of its constants in their spans.
Places = dict[int, np.ndarray]


class _Set(NamedTuple):
    """`columns` has the terms' effects, and then their derivatives in the constants."""

    places: Places
    columns: np.ndarray
    coefficients: np.ndarray
    loss: float
    cost: float


def proposed_sums(
    forms: Sequence[Form],
    regression: Regression,
    price: float,
    floor: float,
    seeds: Iterable[Places] = (),
) -> list[Sum]:
    """Good sums of these forms, the best first by `judge.criterion` with this price and floor."""
    with np.errstate(all="ignore"):
        search = _Search(forms, regression, price, floor)
        for places in (*search.polynomials(), *seeds):
            search.offer(places, -np.inf)
        return search.run()


def seed_of(forms: Sequence[Form], model: Model, rate: int) -> Places:
    """Those of a rate's terms that are among the forms."""
    own = {term.expr for term in model.system.terms if term.rate == rate}
    return {k: form.places(model) for k, form in enumerate(forms) if form.expr in own}


class _Search:
    def __init__(
        self, forms: Sequence[Form], regression: Regression, price: float, floor: float
    ) -> None:
        self._forms = forms
        self._regression = regression
        self._price = price
        self._floor = floor
        self._grids = [form.grid() for form in forms]
        self._firsts = np.cumsum([0, *map(len, self._grids)])
        pairs = zip(forms, self._grids, strict=True)
        values = np.concatenate([form.values(regression.leaves, grid) for form, grid in pairs])
        values[~np.isfinite(np.einsum("ij,ij->i", values, values))] = 0
        self._table = regression.effect(values)
        self._norms = np.sqrt(np.einsum("ij,ij->i", self._table, self._table))
        self._table /= np.where(self._norms > 0, self._norms, 1)[:, None]
        self._neighbours = np.einsum("ij,ij->i", self._table[:-1], self._table[1:])
        self._neighbours[self._firsts[1:-1] - 1] = np.nan
        self._costs = np.array([judge.description([form.expr]) + len(form.spans) for form in forms])
        self._shaped = np.array([bool(judge.functions_in(form.expr)) for form in forms])
        # By size, and then by the number of shapes.
        self._offers: dict[tuple[int, int], dict[tuple, tuple[float, Places]]] = defaultdict(dict)
        self._sets: dict[tuple[int, int], dict[tuple, _Set]] = defaultdict(dict)
        self._varied: set[tuple] = set()
        self._best = self._settled({})

    def polynomials(self) -> list[Places]:
        """Whole ones, from which terms are dropped that no small set would lead away from."""
        plain = {k: degree(self._forms[k].expr) for k in np.flatnonzero(~self._shaped).tolist()}
        sets = ([k for k in plain if plain[k] <= highest] for highest in (-1, 1, 2, 3))
        most = min(LARGEST_SEED, len(self._regression.target) // 3)
        return [dict.fromkeys(each, np.zeros(0)) for each in sets if len(each) <= most]

    def _filed(self, places: Places) -> tuple[tuple, tuple[int, int]]:
        key = tuple(sorted(places))
        return key, (len(key), min(len(SETTLED) - 1, sum(self._shaped[k] for k in key)))

    def offer(self, places: Places, estimate: float) -> None:
        key, level = self._filed(places)
        offers = self._offers[level]
        if key not in self._sets[level] and estimate < offers.get(key, (np.inf,))[0]:
            offers[key] = estimate, places

    def run(self) -> list[Sum]:
        largest = max(MOST_TERMS, *(size for size, _ in self._offers))
        for _ in range(2):
            for size in range(MOST_TERMS + 1):
                if size <= len(self._best.places) + BEYOND:
                    self._visit(size)
            for size in range(largest, 0, -1):
                self._visit(size)
        found = [each for level in self._sets.values() for each in level.values()]
        found = sorted((each for each in found if np.isfinite(each.loss)), key=self._worth)
        return [self._sum(each) for each in found]

    def _worth(self, found: _Set) -> float:
        return judge.criterion(found.loss, found.cost, self._price, self._floor)

    def _hopeless(self, cost: float) -> bool:
        """Whether a set would lag far behind even with no loss."""
        least = judge.criterion(0, cost - 1, self._price, self._floor)
        return least > self._worth(self._best)

    def _settle(self, places: Places) -> None:
        key, level = self._filed(places)
        self._offers[level].pop(key, None)
        if key not in self._sets[level]:
            self._sets[level][key] = found = self._settled({k: places[k] for k in key})
            self._best = min(self._best, found, key=self._worth)

    def _visit(self, size: int) -> None:
        passing = size >= len(self._best.places) + BEYOND
        for shapes, (settled, varied) in enumerate(zip(SETTLED, VARIED, strict=True)):
            offers = self._offers[size, shapes]
            sets = self._sets[size, shapes]
            for key in sorted(offers, key=lambda key: offers[key][0])[: 2 if passing else settled]:
                estimate, places = offers.pop(key)
                rivals = sorted(map(self._worth, sets.values()))
                if len(rivals) < settled or estimate < rivals[settled - 1] + 2 * self._price:
                    self._settle(places)
            leading = sorted(sets, key=lambda key: self._worth(sets[key]))
            for rank, key in enumerate(leading[: 1 if passing else varied]):
                if key not in self._varied and np.isfinite(sets[key].loss):
                    self._varied.add(key)
                    adding = not (passing and shapes) and not self._hopeless(sets[key].cost + 1)
                    self._vary(sets[key], adding, thorough=not passing and shapes * (1 + rank) <= 1)

    def _vary(self, found: _Set, adding: bool, thorough: bool) -> None:
        """Offer the sets with one term less or more, with their losses to first order."""
        norms = np.linalg.norm(found.columns, axis=1) + 1e-300
        basis, triangle = np.linalg.qr(found.columns.T / norms)
        inverse = np.linalg.pinv(triangle, 1e-14)
        size = len(found.places)
        rises = (found.coefficients * norms[:size]) ** 2 / np.square(inverse[:size]).sum(1)
        for k, rise in zip(found.places, rises, strict=True):
            fewer = {other: place for other, place in found.places.items() if other != k}
            cost = found.cost - self._costs[k]
            self.offer(fewer, judge.criterion(found.loss + rise, cost, self._price, self._floor))
        if not adding:
            return
        target = self._regression.target
        left = target - basis @ (target @ basis)
        gains = self._gains(basis, left)
        losses = (left @ left - np.maximum.reduceat(gains, self._firsts[:-1])).clip(min=0)
        worths = np.log(losses + self._floor + 1e-300) + self._price * (found.cost + self._costs)
        worths[[*found.places]] = np.inf
        ranked = worths.argsort(kind="stable")[: np.isfinite(worths).sum()]

        def grown(k: int) -> Places:
            point = gains[self._firsts[k] : self._firsts[k + 1]].argmax()
            return found.places | {k: self._grids[k][point]}

        for shaped in (False, True):
            for k in ranked[self._shaped[ranked] == shaped][: SETTLED[shaped]].tolist():
                self.offer(grown(k), worths[k])
        # Where a term leaves so little, that may be all its grid's doing, and only settling tells.
        near = (losses < NEARLY_ALL * (left @ left)) & (np.diff(self._firsts) > 1)
        for k in ranked[near[ranked]][: MOST_NEAR * thorough].tolist():
            if not self._hopeless(found.cost + self._costs[k]):
                self._settle(grown(k))

    def _gains(self, basis: np.ndarray, left: np.ndarray) -> np.ndarray:
        """What a term would take off the loss, at each point of its grid or on to the next."""
        both = (np.vstack([basis.T, left]) @ self._table.T).T
        along = both[:, :-1]
        pull = both[:, -1]
        novel = 1 - np.einsum("ij,ij->i", along, along)
        gains = np.where(novel > COPY, pull**2 / novel, 0)
        # Such a term is about a blend of the two, which is a regression on both with like signs.
        cross = self._neighbours - np.einsum("ij,ij->i", along[:-1], along[1:])
        determinant = novel[:-1] * novel[1:] - cross**2
        first = (novel[1:] * pull[:-1] - cross * pull[1:]) / determinant
        second = (novel[:-1] * pull[1:] - cross * pull[:-1]) / determinant
        between = (first * second > 0) & (determinant > COPY * np.fmax(novel[:-1], COPY))
        gains[:-1] = np.where(between, first * pull[:-1] + second * pull[1:], gains[:-1])
        return gains

    def _columns(self, places: Places) -> np.ndarray:
        firsts = self._firsts[[*places]]
        columns = self._table[firsts] * self._norms[firsts, None]
        rows = [row for row, place in enumerate(places.values()) if len(place)]
        if not rows:
            return columns
        values = []
        slopes = []
        for k, place in places.items():
            if len(place):
                near = place + NUDGE * np.eye(len(place) + 1, len(place), -1)
                found = self._forms[k].values(self._regression.leaves, near)
                values.append(found[:1])
                slopes.append((found[1:] - found[:1]) / NUDGE)
        effects = self._regression.effect(np.concatenate([*values, *slopes]))
        columns[rows] = effects[: len(rows)]
        return np.concatenate([columns, effects[len(rows) :]])

    def _settled(self, places: Places) -> _Set:
        """With the best coefficients, after Gauss-Newton steps in the constants."""
        size = len(places)
        counts = [len(place) for place in places.values()]
        owners = np.repeat(np.arange(size), counts)
        cost = judge.description([self._forms[k].expr for k in places]) + len(owners)
        best = _Set(places, np.zeros(0), np.zeros(0), np.inf, cost)
        step = np.zeros(len(owners))
        for _ in range(STEPS):
            moves = zip(best.places.items(), np.cumsum(counts), strict=True)
            places = {k: (at + step[end - len(at) : end]).clip(0, 1) for (k, at), end in moves}
            columns = self._columns(places)
            triangle, norms = _triangle(columns, self._regression.target)
            loss = float(np.square(triangle[size:, -1]).sum())
            if not loss < best.loss:
                step /= 4
                if best.loss == np.inf or abs(step).max() < 1e-3:
                    break
                continue
            coefficients = (
                np.linalg.solve(triangle[:size, :size], triangle[:size, -1]) / norms[:size]
            )
            gain = min(best.loss - loss, float(np.square(triangle[size:-1, -1]).sum()))
            best = _Set(places, columns, coefficients, loss, cost)
            if gain <= self._price / 20 * (loss + self._floor):
                break
            step = np.linalg.solve(triangle[size:-1, size:-1], triangle[size:-1, -1])
            step = np.nan_to_num(step / norms[size:] / coefficients[owners])
            step /= max(1, abs(step).max() / LONGEST_STEP)
        return best

    def _sum(self, found: _Set) -> Sum:
        forms = [self._forms[k] for k in found.places]
        terms = dict(zip((form.expr for form in forms), found.coefficients.tolist(), strict=True))
        pairs = zip(forms, found.places.values(), strict=True)
        blocks = {form.block: form.constants(places) for form, places in pairs if form.spans}
        return Sum(terms, blocks, found.loss, found.cost)


def _triangle(columns: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R of the scaled columns and the target, kept regular by a ridge; and the scales."""
    count, rows = columns.shape
    norms = np.sqrt(np.einsum("ij,ij->i", columns, columns)) + 1e-300
    table = np.zeros((count + 1, rows + count + 1))
    table[:-1, :rows] = columns / norms[:, None]
    table[:-1, rows:-1] = 1e-12 * np.eye(count)
    table[-1, :rows] = target
    return np.asarray(np.linalg.qr(table.T, "r")), norms
