"""`model.simulate`: arrays in the caller's layout, to `Trajectories` and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError, require
from datamodules.trajectories import Trajectories
from solvers import SolverError
from solvers.controls import Control, NoControl, from_samples

if TYPE_CHECKING:
    from lightning_modules.base import FieldModel


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, dtype=np.float64))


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
    values = _broadcast(values if sampled else values[None], (len(t), *shape))
    times = (t - t[0]).expand(shape[0], -1)
    return from_samples(times, values.transpose(0, 1), torch.full(shape[:1], len(t)))


def simulate(model: "FieldModel", y0: Any, t: Any, controls: Any, history: Any) -> Any:
    names, given = model.names, y0 if history is None else history
    require((y0 is None) != (history is None), "pass either y0 or history")
    known, times = _tensor(given), _tensor(t)
    known = known[None] if history is None else known
    require(
        times.ndim == 1 and times.isfinite().all() and (times.diff() > 0).all(),
        "t must be increasing times",
    )
    require(1 <= len(known) <= len(times), "the history must be from 1 to len(t) samples long")
    require(history is not None or known.isfinite().all(), "y0 must be finite")
    require(
        not model.spec.get("hidden") or len(known) > model.spec["hidden"],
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
    states = known.new_full((len(known), len(times), *known.shape[2:]), torch.nan)
    states[:, : known.shape[1]] = known
    data = Trajectories(
        (times - times[0]).repeat(len(known), 1),
        states,
        _control(
            controls,
            times,
            (len(known), *known.shape[2:-1], len(names.controls)),
            isinstance(given, Tensor),
        ),
        names,
        torch.full((len(known),), known.shape[1]),
        tuple(model.spec.get("periods", ())),
    )
    states = torch.where(states.isfinite(), states, model.forecast(data).cpu())
    lost = torch.nonzero(states[:, known.shape[1] :].isnan().flatten(2).any(-1))
    if len(lost):
        sample, step = lost[0].tolist()
        raise SolverError("the simulation diverges", float(times[known.shape[1] + step]), sample)
    states = states.transpose(0, 1).reshape(len(times), *shape)
    if isinstance(given, Tensor):
        return states.to(given.device, given.dtype if given.is_floating_point() else None)
    return states.numpy()
