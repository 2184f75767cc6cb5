"""Small sets of columns that explain a linear least-squares problem."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A column of which the chosen ones leave less than this share unexplained is a copy of them.
COLLINEAR = 1e-11


class Subset(NamedTuple):
    columns: tuple[int, ...]
    coefficients: np.ndarray
    loss: float


class _Solved(NamedTuple):
    columns: list[int]
    inverse: np.ndarray
    values: np.ndarray
    loss: float


class SubsetSearch:
    """A floating search: add the best column, then drop any whose loss beats the smaller records.

    `total` is the Gram matrix of the columns, with the target as a last one.
    """

    def __init__(self, total: np.ndarray) -> None:
        diagonal = total.diagonal()[:-1]
        self._usable = diagonal > 0
        self._norms = np.sqrt(np.where(self._usable, diagonal, 1))
        self._gram = total[:-1, :-1] / self._norms / self._norms[:, None]
        self._moment = total[:-1, -1] / self._norms
        self._total = float(total[-1, -1])
        # Rounding can leave the matrix indefinite. This on the diagonal makes every set solvable.
        self._jitter = 2e-15 - 2 * min(0.0, np.linalg.eigvalsh(self._gram).min(initial=0))

    def _solve(self, columns: list[int]) -> _Solved:
        right = np.eye(len(columns), len(columns) + 1)
        matrix = self._gram.take(columns, 0).take(columns, 1) + self._jitter * right[:, :-1]
        right[:, -1] = moment = self._moment.take(columns)
        solved = np.linalg.solve(matrix, right)
        values = solved[:, -1]
        return _Solved(columns, solved[:, :-1], values, max(0.0, self._total - values @ moment))

    def _grown(self, now: _Solved, allowed: np.ndarray) -> _Solved | None:
        across = self._gram.take(now.columns, 0)
        left = 1 - (across * (now.inverse @ across)).sum(0)
        gains = (self._moment - now.values @ across) ** 2 / np.maximum(left, COLLINEAR)
        gains *= 1 - 1e-9 * np.arange(len(gains))  # among equals, the earlier and simpler column
        gains[~(allowed & self._usable & (left > COLLINEAR + 10 * self._jitter))] = -1
        gains[now.columns] = -1
        if gains.max(initial=-1) < 0:
            return None
        return self._solve(sorted([*now.columns, int(gains.argmax())]))

    def _shrunk(self, now: _Solved) -> _Solved:
        least = int((now.values**2 / np.abs(now.inverse.diagonal())).argmin())
        return self._solve(now.columns[:least] + now.columns[least + 1 :])

    def subset(self, columns: Sequence[int]) -> Subset:
        _, _, values, loss = self._solve([*columns])
        return Subset(tuple(columns), values / self._norms.take(columns), loss)

    def records(self, allowed: np.ndarray, most: int, start: Sequence[int] = ()) -> list[Subset]:
        """The best set found of each size, on the way from `start` up to `most` and down again."""
        now = self._solve([*start])
        best = {0: self._solve([]), len(start): now}

        def is_record(found: _Solved) -> bool:
            size = len(found.columns)
            bar = best[size].loss if size in best else math.inf
            if record := found.loss < bar * (1 - 1e-6) - 1e-14 * self._total:
                best[size] = found
            return record

        while len(now.columns) < most and (larger := self._grown(now, allowed)):
            is_record(larger)
            now = best[len(larger.columns)]
            while len(now.columns) > max(1, len(start)) and is_record(smaller := self._shrunk(now)):
                now = smaller
        while len(now.columns) > 1:  # this finds sets that no small one leads to
            is_record(now := self._shrunk(now))
        return [
            Subset(tuple(found.columns), found.values / self._norms.take(found.columns), found.loss)
            for found in best.values()
        ]
