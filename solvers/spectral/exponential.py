"""Cox and Matthews's ETDRK4, for  ds/dt = linear · s + rest(s, drive(t))  with a diagonal `linear`.

The linear part is solved exactly, so its stiffness does not limit the step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from solvers.spectral.space import Grid, Operator

# Steps between two checks of the step's length.
CHECK_EVERY = 12
# A trajectory with a local error above this share of its size, at the shortest step, has diverged.
GARBAGE = 0.05
Drive = TypeVar("Drive")


class Derivatives:
    """A periodic field's spatial derivatives, each transformed back only when it is asked for."""

    def __init__(self, grid: Grid, spectrum: Tensor) -> None:
        self._grid = grid
        self._spectrum = spectrum

    def __call__(self, *orders: int, inverse: bool = False) -> Tensor:
        return self._grid.derivative(self._spectrum, Operator(orders, inverse))


def _phis(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """φ₁, φ₂ and φ₃, by their series where the closed forms would cancel."""
    series = torch.zeros_like(z)
    for k in range(17, 2, -1):
        series = series * z + 1 / math.factorial(k)
    small = z.abs() < 0.7
    first = (z.exp() - 1) / z
    second = (first - 1) / z
    near = 0.5 + z * series
    return (
        torch.where(small, 1 + z * near, first),
        torch.where(small, near, second),
        torch.where(small, series, (second - 0.5) / z),
    )


class Integrator(Generic[Drive]):
    """Coefficients are (members, trajectories, states, *modes), and `linear` is (states, *modes).

    All members take the steps that the first needs, so their differences are smooth. Only the
    modes that are `kept` move. `drive` maps times (trajectories, n) to n values for `rest`.
    """

    def __init__(
        self,
        linear: Tensor,
        kept: Tensor,
        rest: Callable[[Tensor, Drive], Tensor],
        drive: Callable[[Tensor], Sequence[Drive]],
    ) -> None:
        self._linear = linear * kept
        self._kept = kept
        self._rest = rest
        self._drive = drive
        self._known: list[tuple[Tensor, tuple[Tensor, ...]]] = []

    def _weights(self, step: Tensor) -> tuple[Tensor, ...]:
        if bool(((step - step[0]).abs() <= 1e-9 * step[0]).all()):
            step = step[:1]
        for known, weights in self._known:
            if known.shape == step.shape and bool(((known - step).abs() <= 1e-9 * step).all()):
                return weights
        h = step.view(-1, *[1] * self._linear.ndim)
        z = h * self._linear
        kept = h * self._kept
        first, second, third = _phis(z)
        ends = (first - 3 * second + 4 * third, 2 * second - 4 * third, 4 * third - second)
        weights = (
            (z / 2).exp(),
            z.exp(),
            kept / 2 * _phis(z / 2)[0],
            *(kept * end for end in ends),
        )
        self._known = [(step, weights), *self._known[:2]]
        return weights

    def advance(self, s: Tensor, start: Tensor, end: Tensor, pieces: int) -> Tensor:
        """The coefficients at `end`, after `pieces` equal steps."""
        half, whole, lead, first, middle, last = self._weights((end - start) / pieces)
        latest = torch.nextafter(end, start)[:, None]  # before a control's jump at `end`
        for piece in range(pieces):
            shares = start.new_tensor([piece, piece + 0.5, piece + 1]) / pieces
            times = torch.lerp(start[:, None], end[:, None], shares).minimum(latest)
            before, between, after = self._drive(times)
            at_start = self._rest(s, before)
            carried = half * s
            a = torch.addcmul(carried, lead, at_start)
            at_a = self._rest(a, between)
            at_b = self._rest(carried.addcmul_(lead, at_a), between)
            at_c = self._rest((half * a).addcmul_(lead, 2 * at_b - at_start), after)
            s = (whole * s).addcmul_(first, at_start).addcmul_(middle, at_a + at_b)
            s.addcmul_(last, at_c)
        return s

    def _errors(self, s: Tensor, start: Tensor, step: Tensor, scale: Tensor) -> Tensor:
        """One step against two halves for each trajectory, in RMS over the state's size."""
        s = s[:1]
        gap = self.advance(s, start, start + step, 1) - self.advance(s, start, start + step, 2)
        gap, size = (x[0].abs().square().flatten(2).sum(-1).sqrt() for x in (gap, s))
        return (gap / (scale + size)).amax(1).nan_to_num(math.inf, math.inf)

    def solve(
        self,
        s: Tensor,
        times: Tensor,
        shortest: float,
        tol: float = 0.0,
        scale: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """The coefficients at each of `times` (trajectories, n), NaN once a trajectory diverges.

        Without a `scale`, steps are about `shortest`. With one they are as long as `tol` allows.
        """
        s = s * self._kept
        yield s
        step = shortest if scale is None else math.inf
        since = CHECK_EVERY
        for start, end in zip(times.T, times.T[1:], strict=False):
            span = float((end - start).max())
            most = max(1, math.ceil(span / shortest - 1e-9))
            # A long interval is taken in parts, so that the checks go on inside it.
            done = 0.0
            while done < 1 and span > 0:
                now = torch.lerp(start, end, done)
                if scale is not None and since >= CHECK_EVERY:
                    pace = (end - start) / span
                    s, step = self._check(s, now, pace, min(step, span), span / most, tol, scale)
                    since = 0
                pieces = min(most, max(1, math.ceil((1 - done) * span / step - 1e-9)))
                taken = pieces if scale is None else min(pieces, CHECK_EVERY)
                done = 1.0 if taken == pieces else done + (1 - done) * taken / pieces
                s = self.advance(s, now, torch.lerp(start, end, done), taken)
                since += taken
            yield s

    def _check(
        self,
        s: Tensor,
        now: Tensor,
        pace: Tensor,
        step: float,
        shortest: float,
        tol: float,
        scale: Tensor,
    ) -> tuple[Tensor, float]:
        """The state, with NaN where no step can follow it, and a step that meets `tol`."""
        while True:
            errors = self._errors(s, now, pace * step, scale)
            alive = s[0].flatten(1).isfinite().all(1)
            worst = float((errors.clamp(max=1e3) * alive).max())
            factor = min(2.0, max(0.2, 0.8 * (tol / max(worst, 1e-300)) ** 0.2))
            if worst <= 3 * tol or step <= shortest * (1 + 1e-9):
                lost = (errors > GARBAGE).view(-1, *[1] * self._linear.ndim)
                settled = 0.75 < factor < 1.3  # a new length would need new weights
                return s.masked_fill(lost, math.nan), step if settled else max(
                    shortest, step * factor
                )
            step = max(shortest, step * factor)
