"""`model.simulate`: arrays in the caller's layout, to `Trajectories` and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError, require
from datamodules.trajectories import Trajectories
from lightning_modules.evaluation import Forecaster
from lightning_modules.fields.kernel import compiles
from solvers import SolverError
from solvers.controls import DEGREE, Control, NoControl, Pieces, approximated, from_samples

# A control function is first looked at on this many pieces, however few the times asked for.
SCANNED = 2048


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, dtype=np.float64))


def _times(t: Any) -> Tensor:
    """Dates and durations count in seconds, as those of a file do."""
    if not isinstance(t, Tensor) and (given := np.asarray(t)).dtype.kind in "mMO" and given.size:
        if isinstance(given.flat[0], date | timedelta | np.datetime64 | np.timedelta64):
            since = (
                given
                if isinstance(given.flat[0], timedelta | np.timedelta64)
                else given - given[:1]
            )
            t = np.asarray(since, "m8[ns]") / np.timedelta64(1, "s")
    return _tensor(t)


@dataclass(frozen=True)
class _Function(Control):
    """The caller's own function of one time, for a batch whose members share their times."""

    function: Callable[[Any], Any]
    origin: float
    shape: tuple[int, ...]
    rows: Tensor
    tensors: bool  # whether it takes its time as a tensor, or as a float

    def __call__(self, t: Tensor) -> Tensor:
        times, places = (self.origin + t.cpu()).unique(return_inverse=True)
        if self.tensors:
            values = torch.stack([_tensor(self.function(time)) for time in times])
        else:
            values = _tensor([self.function(time) for time in times.tolist()])
        values = _broadcast(values, (len(times), *self.shape))
        return values[places, self.rows[:, None]].to(t.device)

    def take(self, rows: Tensor) -> Control:
        return replace(self, rows=self.rows[rows.cpu()])

    def pieces(self, times: Tensor) -> Pieces:
        return approximated(self, times, max(SCANNED, times.shape[1] // 4))

    def events(self, times: Tensor) -> Tensor:
        """Times that share out its movement evenly, for a solver that looks only at its own."""

        def summary(t: Any) -> list[float]:
            values = _tensor(self.function(t))
            return [float(values.mean()), float(values.square().mean().sqrt())]

        lone = replace(self, function=summary, shape=(1, 2), rows=self.rows.new_zeros(1))
        knots, powers, *_ = lone.pieces(times[None])
        knots = np.append(knots[0], times[-1])
        moves = abs(
            np.diff(np.append(powers[DEGREE, 0], lone(times[None, -1:])[0], 0), axis=0)
        ).sum(1)
        levels = np.floor(np.append(0, moves.cumsum()) / (moves.sum() + 1e-300) * 128)
        crossed = np.flatnonzero(np.diff(levels))
        return torch.from_numpy(knots[np.union1d(crossed, crossed + 1)])


def _broadcast(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """From controls with a first axis of times, to (times, batch, *grid, controls)."""
    given = tuple(values.shape[1:])
    if shape[-1] == 1 and (values.ndim == 1 or values.shape[-1] != 1):
        values = values[..., None]
    values = values.view(len(values), *[1] * max(0, len(shape) - values.ndim), *values.shape[1:])
    try:
        return values.expand(shape)
    except RuntimeError:
        raise InputError(f"controls of shape {given} at each time do not fit {shape[1:]}") from None


def _fits(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether controls of this shape can be read as constants."""
    given = (*given, 1) if shape[-1] == 1 and given[-1] != 1 else given
    return len(given) <= len(shape) and all(
        a in (1, b) for a, b in zip(given[::-1], shape[::-1], strict=False)
    )


def _control(controls: Any, t: Tensor, shape: tuple[int, ...], tensors: bool) -> Control:
    """`shape` is (batch, *grid, controls)."""
    if shape[-1] == 0:
        require(controls is None, "this model has no controls")
        return NoControl()
    require(controls is not None, f"this model needs {shape[-1]} control(s): pass controls=")
    if callable(controls):
        return _Function(controls, float(t[0]), shape, torch.arange(shape[0]), tensors)
    values = _tensor(controls)
    require(values.isfinite().all(), "the controls must be finite")
    sampled = values.ndim >= 1 and len(values) == len(t) and (values.ndim > 1 or shape[-1] == 1)
    if sampled and len(t) > 1 and _fits(values.shape, shape):
        raise InputError(
            f"controls of shape {tuple(values.shape)} may be samples at the {len(t)} times or "
            f"constants; give them the full shape {(len(t), *shape)}"
        )
    values = _broadcast(values if sampled else values[None], (len(t), *shape))
    times = (t - t[0]).expand(shape[0], -1)
    return from_samples(times, values.transpose(0, 1), torch.full(shape[:1], len(t)))


def simulate(model: Forecaster, y0: Any, t: Any, controls: Any, history: Any) -> Any:
    names, given = model.names, y0 if history is None else history
    require((y0 is None) != (history is None), "pass either y0 or history")
    known, times = _tensor(given), _times(t)
    known = known[None] if history is None else known
    require(
        times.ndim == 1 and times.isfinite().all() and (times.diff() > 0).all(),
        "t must be increasing times",
    )
    require(1 <= len(known) <= len(times), "the history must be from 1 to len(t) samples long")
    require(history is not None or known.isfinite().all(), "y0 must be finite")
    require(
        len(known) > model.structure.hidden,
        "this model has hidden states, which one sample does not tell: pass history=",
    )
    shape, axes = known.shape[1:], len(names.space)
    if len(names.states) == 1 and (len(shape) == axes or shape[-1] != 1):
        known = known[..., None]
    require(
        known.ndim - axes in (2, 3) and known.shape[-1] == len(names.states),
        f"a state of shape {tuple(shape)} does not fit ([batch,] "
        f"{'*grid, ' * bool(axes)}{len(names.states)})",
    )
    known = known.reshape(len(known), -1, *known.shape[-1 - axes :]).transpose(0, 1)
    system, count, asked = model.fitted.system, known.shape[1], times - times[0]
    drive = (len(known), *known.shape[2:-1], len(names.controls))
    control, steps = _control(controls, times, drive, isinstance(given, Tensor)), asked
    if isinstance(control, _Function) and (
        system.domain or system.orders or not compiles(model.fitted)
    ):
        events = control.events(asked)
        steps = torch.cat([asked, events[events > asked[count - 1]]]).unique()
    states = known.new_full((len(known), len(steps), *known.shape[2:]), torch.nan)
    states[:, :count] = known
    periods, context = (
        system.domain.periods if system.domain else (),
        torch.full((len(known),), count),
    )
    data = Trajectories(steps.repeat(len(known), 1), states, control, names, context, periods)
    states = torch.where(states.isfinite(), states, model.forecast(data, fill=True))
    states = states if steps is asked else states[:, torch.searchsorted(steps, asked)]
    lost = torch.nonzero(states[:, count:].isnan().flatten(2).any(-1))
    if len(lost):
        sample, step = lost[0].tolist()
        raise SolverError("the simulation diverges", float(times[count + step]), sample)
    states = states.transpose(0, 1).reshape(len(times), *shape)
    if isinstance(given, Tensor):
        return states.to(given.device, given.dtype if given.is_floating_point() else None)
    return states.numpy()
