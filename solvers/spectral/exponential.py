"""Cox and Matthews's ETDRK4, for  ds/dt = linear · s + rest(s, drive(t))  with a diagonal `linear`.

The linear part is solved exactly, so its stiffness does not limit the step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from solvers.spectral.space import Grid, Operator

# Steps between two checks of the step's length.
CHECK_EVERY = 12
# A trajectory with a local error above this share of its size, at the shortest step, has diverged.
GARBAGE = 0.05
# An error of so many tolerances has grown since the last check, as it does under unstable steps.
# Those are taken again at half the length, a limit that then rises by this factor at each check.
UNSTABLE = 1e3
RECOVERY = 1.03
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

    def _errors(
        self, s: Tensor, start: Tensor, pace: Tensor, scale: Tensor, length: float
    ) -> Tensor:
        """One step against two halves for each trajectory, in RMS over the state's size."""
        s = s[:1]
        step = pace * length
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
        spans = times.diff().amax(0).tolist()
        step = shortest if scale is None else math.inf
        ceiling = math.inf
        index = 0
        done = 0.0  # the share of this interval. A long one is taken in parts, between checks.
        checked = (s, index, done)
        taken: list[float] = []  # the steps since then
        unchecked: list[Tensor] = []
        while index < len(spans):
            start, end = times[:, index : index + 2].T
            if (span := spans[index]) > 0:
                most = max(1, math.ceil(span / shortest - 1e-9))
                now = torch.lerp(start, end, done)
                if scale is not None and (step == math.inf or len(taken) >= CHECK_EVERY):
                    alive = checked[0][0].flatten(1).isfinite().all(1)
                    trial = partial(self._errors, s, now, (end - start) / span, scale)
                    errors = trial(step := min(step, span))
                    longest = max(taken, default=0.0)
                    taken = []
                    if longest > 1.01 * shortest and _worst(errors, alive) > UNSTABLE * tol:
                        s, index, done = checked
                        step = ceiling = longest / 2
                        unchecked = []
                        continue
                    alive = s[0].flatten(1).isfinite().all(1)
                    errors, step = _sized(trial, errors, alive, step, span / most, tol)
                    lost = (errors > GARBAGE).view(-1, *[1] * self._linear.ndim)
                    s = s.masked_fill(lost, math.nan)
                    ceiling *= RECOVERY
                    step = min(step, ceiling)
                    checked = (s, index, done)
                    yield from unchecked
                    unchecked = []
                left = (1 - done) * span
                pieces = min(most, max(1, math.ceil(left / step - 1e-9)))
                count = pieces if scale is None else min(pieces, CHECK_EVERY)
                taken += [left / pieces] * count * (scale is not None)
                done = 1.0 if count == pieces else done + (1 - done) * count / pieces
                s = self.advance(s, now, torch.lerp(start, end, done), count)
            if done == 1 or span <= 0:
                index += 1
                done = 0.0
                if scale is None:
                    yield s
                else:
                    unchecked.append(s)
        yield from unchecked


def _worst(errors: Tensor, alive: Tensor) -> float:
    return float((errors.clamp(max=1e3) * alive).max())


def _sized(
    trial: Callable[[float], Tensor],
    errors: Tensor,
    alive: Tensor,
    step: float,
    shortest: float,
    tol: float,
) -> tuple[Tensor, float]:
    """From a step and its `errors`, to those of one that meets `tol`, and the next step."""
    while True:
        worst = _worst(errors, alive)
        factor = min(2.0, max(0.2, 0.8 * (tol / max(worst, 1e-300)) ** 0.2))
        if worst <= 3 * tol or step <= shortest * (1 + 1e-9):
            settled = 0.75 < factor < 1.3  # a new length would need new weights
            return errors, step if settled else max(shortest, step * factor)
        errors = trial(step := max(shortest, step * factor))
