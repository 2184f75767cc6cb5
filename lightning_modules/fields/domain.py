"""The space that a field lives on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_modules.fields.expressions import Expr, slope
from solvers.spectral.space import operators


class Domain(NamedTuple):
    """A periodic one. `band` is the highest mode in a derivative, and `modes` in a roll-out."""

    axes: tuple[str, ...]
    periods: tuple[float, ...]
    band: tuple[int, ...]
    modes: tuple[int, ...]
    order: int  # of the highest derivative

    @classmethod
    def restored(cls, plain: Sequence[Any]) -> "Domain":
        """From the nested tuples that a checkpoint holds."""
        return cls(*plain)

    def slopes(self, states: int, controls: int) -> list[Expr]:
        """The spatial derivatives among a system's inputs."""
        every = operators(len(self.axes), self.order)
        return [slope(k, operator) for operator in every for k in range(states)]
