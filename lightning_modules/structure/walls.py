"""Proposes what holds at each wall, and lets simulations decide.

A measured wall is always right, so all begin so. Each then gives way to the simplest condition
that simulates the data as well.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from datamodules.errors import require
from lightning_modules.fields.domain import WALLS, Domain, Wall
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.structure.boundary import Wish, Wishes
from solvers.spectral.axis import fitted

# Points lie on the wall, at the centres of cells, or a whole step inside.
GAPS = (0.0, 0.5, 1.0)
# As so many fitted numbers count a measured wall, which each forecast needs to be given, and a
# gap that does not put the wall at the roundest coordinate.
MEASURED_COST = 3.0
GAP_COST = 0.5
# A value that varies by more than this share of the state's spread is not tried as a fixed one.
STEADY = 0.5
# And one that varies by less than this is tried as such first.
STILL = 1e-3
# The first guess of a transfer, times the axis's length, is at least this.
WEAKEST_TRANSFER = 0.01
ITERATIONS = 6
F = TypeVar("F", bound=Fit)


def domain_in(model: Model) -> Domain:
    assert model.system.domain is not None
    return model.system.domain


def freed(model: Model, only: Wall | None = None) -> Model:
    """With the numbers of the walls, or of `only` one, among its parameters."""
    domain = domain_in(model)
    if not domain.numbers:
        return model
    walls, names = zip(*((domain.walls[k], name) for k, name in domain.numbers), strict=True)
    values = [*map(getattr, walls, names)]
    lowest = [0.0 if name == "transfer" else -math.inf for name in names]
    return model.with_block(WALLS, Block.of(values, [only in (None, w) for w in walls], lowest))


def settled(model: Model) -> Model:
    """The reverse of `freed`."""
    domain = domain_in(model).with_numbers(model.parameters[WALLS].values)
    return model.where(domain=domain).with_block(WALLS, None)


def with_walls(fit: F, snapshots: np.ndarray, wishes: Wishes, floor: float) -> F:
    """From a fit whose walls are all measured. `snapshots` are (rows, *grid, states).

    A loss below `floor` is as good as none.
    """
    search = _Search(snapshots, wishes, judge.price(fit), floor)
    for axis, side in dict.fromkeys(wall[:2] for wall in domain_in(fit.model).walls):
        fit = search.face(fit, axis, side)
    return fit


class _Search:
    def __init__(self, snapshots: np.ndarray, wishes: Wishes, price: float, floor: float) -> None:
        self._snapshots = snapshots
        self._wishes = wishes
        self._price = price
        self._floor = floor

    def _criterion(self, fit: Fit) -> float:
        domain = domain_in(fit.model)
        cost = len(domain.numbers) + MEASURED_COST * len(domain.measured)
        gaps = {wall[:2]: wall.gap for wall in domain.walls}
        cost += GAP_COST * sum(gap != _gaps(domain, *face)[0] for face, gap in gaps.items())
        return judge.criterion(fit.loss, cost, self._price, self._floor)

    def face(self, fit: F, axis: int, side: int) -> F:
        """With the best gap and conditions for all states at one wall."""
        domain = domain_in(fit.model)
        walls = [wall for wall in domain.walls if wall[:2] == (axis, side)]
        wishes = [self._wishes.get(wall[:3], Wish()) for wall in walls]
        places = [wish.place for wish in wishes if wish.place is not None]
        gaps = [_gap_to(domain, axis, side, places[0])] if places else _gaps(domain, axis, side)
        if any(wish.kind == "measured" for wish in wishes):
            gaps = [0.0]
        found: list[F] = []
        for gap in gaps:
            moved = _with(fit, *(wall._replace(gap=gap) for wall in walls))
            for wall, wish in zip(walls, wishes, strict=True):
                # At another gap, a Robin condition would only trade one number for another.
                options = self._options(moved, wall._replace(gap=gap), wish, robin=not found)
                moved = min(options, key=self._criterion)
            found.append(moved)
            if moved.loss <= self._floor and not self._measured(moved, axis, side):
                break
        if all(wish.kind == "wall" for wish in wishes) and not places:
            found = [fit, *(f for f in found if len(self._measured(f, axis, side)) < len(walls))]
        return min(found, key=self._criterion)

    @staticmethod
    def _measured(fit: Fit, axis: int, side: int) -> list[Wall]:
        return [wall for wall in domain_in(fit.model).measured if wall[:2] == (axis, side)]

    def _options(self, fit: F, wall: Wall, wish: Wish, robin: bool) -> Iterator[F]:
        """From the simplest condition on, until one leaves no error."""
        if wish.kind == "measured" or (wish.kind == "wall" and wish.place is None):
            yield fit
        if wish.value is not None:
            inward = wish.kind == "flux" and not wall.side
            value = 0.0 - wish.value if inward else wish.value
            yield _with(fit, wall._replace(kind=wish.kind, value=value, given=True))  # type: ignore[arg-type]
            return
        values, slopes = self._at(domain_in(fit.model), wall)
        spread = fit.model.system.spread[wall.state]
        steady = values.std() < STEADY * spread
        simple = [wall._replace(kind="flux")] * (wish.kind in ("wall", "flux"))
        if wish.kind == "fixed" or (wish.kind == "wall" and steady):
            fixed = wall._replace(kind="fixed")
            held = [fixed, fixed._replace(value=float(np.median(values)))]
            # Another state's wall may make both simulate alike, so the data's own word is first.
            simple = held + simple if values.std() < STILL * spread else simple + held
        for each in simple:
            yield (option := self._fitted(fit, each))
            if option.loss <= self._floor:
                return
        if wish.kind == "flux":
            yield self._fitted(fit, wall._replace(kind="flux", value=float(slopes.mean())))
        if wish.kind == "robin" or (wish.kind == "wall" and robin):
            yield from self._robin(fit, wall, values, slopes, wish.kind == "wall")

    def _robin(
        self, fit: F, wall: Wall, values: np.ndarray, slopes: np.ndarray, simplify: bool
    ) -> Iterator[F]:
        """With both numbers, and then with each alone."""
        table = np.stack([np.ones_like(values), -values], 1)
        length = domain_in(fit.model).axis(wall.axis).length
        transfer = max(float(np.linalg.lstsq(table, slopes)[0][1]), WEAKEST_TRANSFER / length)
        value = float(np.mean(slopes + transfer * values))
        yield (
            both := self._fitted(fit, wall._replace(kind="flux", value=value, transfer=transfer))
        )
        if both.loss > fit.loss * math.exp(MEASURED_COST * self._price) + 10 * self._floor:
            return
        (own,) = (other for other in domain_in(both.model).walls if other[:3] == wall[:3])
        yield self._fitted(fit, own._replace(value=0.0))
        if simplify:
            level = own.value - own.transfer * float(values.mean())
            yield self._fitted(fit, own._replace(value=level, transfer=0.0))

    def _fitted(self, fit: F, wall: Wall) -> F:
        """With this wall's numbers fitted, and all else as it is."""
        model = _with(fit, wall).model
        if not wall.unknowns:
            return fit.of(model)
        start = fit.of(freed(model.held(), wall))
        found = start.minimised(ITERATIONS, tolerance=self._price / 4, floor=self._floor / 100)
        return fit.of(model.where(domain=settled(found.model).system.domain))

    def _at(self, domain: Domain, wall: Wall) -> tuple[np.ndarray, np.ndarray]:
        """The state at the wall, and its outward derivative, by the data's splines."""
        axis = domain.axis(wall.axis)
        place = np.array([axis.high if wall.side else axis.low])
        lines = np.moveaxis(self._snapshots[..., wall.state], 1 + wall.axis, -1)
        rows = (fitted(axis, domain.band[wall.axis], place, order)[0] for order in (0, 1))
        values, slopes = (np.ravel(lines @ row) for row in rows)
        return values, slopes if wall.side else -slopes


def _with(fit: F, *walls: Wall) -> F:
    """With these in place of the walls of the same axis, side and state."""
    domain = domain_in(fit.model)
    new = {wall[:3]: wall for wall in walls}
    changed = tuple(new.get(wall[:3], wall) for wall in domain.walls)
    if changed == domain.walls:
        return fit
    return fit.of(fit.model.where(domain=domain._replace(walls=changed)))


def _outermost(domain: Domain, axis: int, side: int) -> tuple[float, float]:
    """The point next to a wall, and the step that leads from its neighbour to it."""
    points: Sequence[float] = domain.points[axis][:: -1 if side else 1]
    return points[0], points[0] - points[1]


def _gaps(domain: Domain, axis: int, side: int) -> list[float]:
    """First that which puts the wall at the roundest number, or multiple of π."""
    point, step = _outermost(domain, axis, side)
    span = domain.points[axis][-1] - domain.points[axis][0]
    units = 10.0 ** (math.ceil(math.log10(span)) - np.arange(6))[:, None] * [1, math.pi]

    def digits(gap: float) -> int:
        place = point + gap * step
        misses = abs(place - (place / units).round() * units).min(1)
        return int(np.append(misses < 1e-3 * abs(step), True).argmax())

    return sorted(GAPS, key=digits)


def _gap_to(domain: Domain, axis: int, side: int, place: float) -> float:
    point, step = _outermost(domain, axis, side)
    gap = (place - point) / step
    require(
        -1e-3 < gap <= 2,
        f"--model.boundary: the wall at {domain.axes[axis]} = {place:g} must lie between the "
        f"outermost point, {point:g}, and two steps beyond it",
    )
    return max(gap, 0.0)
