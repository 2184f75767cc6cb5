"""The space that a field lives on, and what holds at its walls."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_modules.fields.expressions import Expr, slope
from solvers.spectral.axis import Axis
from solvers.spectral.space import operators

# The block that holds the walls' `numbers` while they are being fitted.
WALLS = "walls"
Coordinates = tuple[tuple[float, ...], ...]


class Wall(NamedTuple):
    """For a state u with the outward derivative u_n, at the low (0) or the high (1) `side`.

    fixed is  u = value,  flux is  u_n = value − transfer · u,  and measured takes u from the data.

    Attributes:
        gap: From the outermost point to the wall, as a share of the spacing there.
        given: The user has set `value`.
    """

    axis: int
    side: int
    state: int
    kind: Literal["fixed", "flux", "measured"] = "measured"
    value: float = 0.0
    transfer: float = 0.0
    gap: float = 0.0
    given: bool = False

    @property
    def unknowns(self) -> list[str]:
        """The attributes that a fit may move. One that is zero has been left out."""
        return ["value"] * bool(self.value and not self.given) + ["transfer"] * bool(self.transfer)

    def text(self, name: str, axis: str) -> str:
        if self.kind == "measured":
            return f"{name} is measured"
        if self.kind == "fixed":
            return f"{name} = {self.value:.6g}"
        sign = 1 if self.side else -1
        parts = [f"{sign * self.value:.6g}"] * bool(self.value)
        parts += [f"{-sign * self.transfer:.6g}*{name}"] * bool(self.transfer)
        return f"{name}_{axis} = {' + '.join(parts).replace('+ -', '- ') or '0 (no flux)'}"


class Domain(NamedTuple):
    """An axis without walls is periodic.

    Attributes:
        band, modes: The resolution of a derivative of the data, and that of a roll-out. Each is
            the highest Fourier mode, or with walls anywhere a number of basis functions.
        order: Of the highest derivative.
        points: The data's coordinates. Without them, they are even and begin at zero.
        varying: The controls that vary in space, and so have derivatives.
        fixed_mean: Each rate has its mean over the period taken off.
    """

    axes: tuple[str, ...]
    periods: tuple[float, ...]
    band: tuple[int, ...]
    modes: tuple[int, ...]
    order: int
    points: Coordinates = ()
    walls: tuple[Wall, ...] = ()
    varying: tuple[int, ...] = ()
    fixed_mean: bool = False

    @classmethod
    def restored(cls, plain: Sequence[Any]) -> "Domain":
        """From the nested tuples that a checkpoint holds."""
        domain = cls(*plain)
        return domain._replace(walls=tuple(Wall(*wall) for wall in domain.walls))

    def plain(self) -> tuple[Any, ...]:
        return tuple(self._replace(walls=tuple(map(tuple, self.walls))))  # type: ignore[arg-type]

    def slopes(self, states: int, controls: int) -> list[Expr]:
        """The spatial derivatives among a system's inputs."""
        every = [o for o in operators(len(self.axes), self.order) if not (o.inverse and self.walls)]
        pure = [o for o in every if not o.inverse and sum(o.orders) == max(o.orders) <= 2]
        return [
            *(slope(k, operator) for operator in every for k in range(states)),
            *(slope(states + k, operator) for operator in pure for k in self.varying),
        ]

    @property
    def measured(self) -> tuple[Wall, ...]:
        return tuple(wall for wall in self.walls if wall.kind == "measured")

    def inside(self, shape: Sequence[int]) -> np.ndarray:
        """Which values of a snapshot, (*grid, states), are predicted and not given at a wall."""
        mask = np.ones(shape, bool)
        for wall in self.measured:
            np.moveaxis(mask[..., wall.state], wall.axis, 0)[-wall.side] = False
        return mask

    @property
    def numbers(self) -> list[tuple[int, str]]:
        """The wall and the attribute behind each number that a fit may move."""
        return [(k, name) for k, wall in enumerate(self.walls) for name in wall.unknowns]

    def with_numbers(self, values: np.ndarray) -> "Domain":
        walls = [*self.walls]
        for (index, name), value in zip(self.numbers, values.tolist(), strict=False):
            walls[index] = walls[index]._replace(**{name: value})
        return self._replace(walls=tuple(walls))

    def _gaps(self, axis: int) -> dict[int, float]:
        return {wall.side: wall.gap for wall in self.walls if wall.axis == axis}

    def axis(self, index: int) -> Axis:
        x = self.points[index]
        if not (gaps := self._gaps(index)):
            return Axis(x, x[0], x[0] + self.periods[index], periodic=True)
        return Axis(x, x[0] - gaps[0] * (x[1] - x[0]), x[-1] + gaps[1] * (x[-1] - x[-2]))

    @property
    def grid(self) -> list[Axis]:
        return [*map(self.axis, range(len(self.axes)))]

    def on(self, shape: Sequence[int], periods: Sequence[float], points: Coordinates) -> "Domain":
        """For another grid. A longer one needs more modes to hold the same wavelengths."""
        stretch = [new / old for new, old in zip(periods, self.periods, strict=True)]

        def scaled(counts: Sequence[int]) -> tuple[int, ...]:
            return tuple(math.ceil(k * s - 1e-6) for k, s in zip(counts, stretch, strict=True))

        even = map(self._even, range(len(shape)), shape, periods)
        return self._replace(
            periods=tuple(periods),
            band=scaled(self.band),
            modes=scaled(self.modes),
            points=points or tuple(even),
        )

    def _even(self, index: int, count: int, period: float) -> tuple[float, ...]:
        """For a grid that has no coordinates: those of training, or else even ones like them."""
        if self.points and (len(self.points[index]), self.periods[index]) == (count, period):
            return self.points[index]
        if not (gaps := self._gaps(index)):
            return tuple((np.arange(count) * period / count).tolist())
        axis = self.axis(index)
        step = (axis.high - axis.low) / (count - 1 + gaps[0] + gaps[1])
        return tuple((axis.low + step * (gaps[0] + np.arange(count))).tolist())

    def lines(self, states: Sequence[str]) -> list[str]:
        """What holds at the ends of each axis, and the resolution."""
        found = []
        for index, name in enumerate(self.axes):
            if not self._gaps(index):
                found.append(f"Periodic along {name}, with the period {self.periods[index]:.6g}")
                continue
            axis = self.axis(index)
            for side, place in enumerate((axis.low, axis.high)):
                own = [wall for wall in self.walls if (wall.axis, wall.side) == (index, side)]
                texts = ", ".join(wall.text(states[wall.state], name) for wall in own)
                shown = 0.0 if abs(place) < 1e-6 * (axis.high - axis.low) else place
                found.append(f"Wall at {name} = {shown:.6g}: {texts}")
        resolution = f"Modes in space that the data excite: {[*self.band]}"
        return [
            *(f"{line} (--model.boundary)." for line in found),
            *["Each rate has its mean over space taken off, as in the data."] * self.fixed_mean,
            f"{resolution}; in roll-outs: {[*self.modes]}.",
        ]
