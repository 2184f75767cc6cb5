"""The times, controls and parameters that a caller gives in Python, with their gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError, require
from lightning_modules.fields.system import Model
from lightning_modules.reporting.equations import factors, labels
from solvers.controls import DEGREE, Control, NoControl, Pieces, approximated, from_samples

# A control function is first looked at on this many pieces, however few the times asked for.
SCANNED = 2048
# A solver that is not given its pieces stops at this many levels of its movement.
LEVELS = 128


def as_tensor(values: Any) -> Tensor:
    """In float64 on the CPU, and still part of its graph."""
    if isinstance(values, Tensor):
        return values.cpu().double()
    try:
        return torch.from_numpy(np.array(values, dtype=np.float64))
    except RuntimeError:  # a list with tensors that need gradients
        return torch.stack(torch.broadcast_tensors(*map(as_tensor, values)))
    except (TypeError, ValueError) as error:
        raise InputError(f"an argument is not an array of numbers: {error}") from error


def as_times(t: Any) -> Tensor:
    """Dates and durations count in seconds, as those of a file do."""
    if not isinstance(t, Tensor) and (given := np.asarray(t)).dtype.kind in "mMO" and given.size:
        if isinstance(given.flat[0], date | np.datetime64):
            given = given - given[:1]
        if isinstance(given.flat[0], timedelta | np.timedelta64):
            t = np.asarray(given, "m8[ns]") / np.timedelta64(1, "s")
    times = as_tensor(t).detach()
    values = times.numpy()
    increasing = values.ndim == 1 and np.isfinite(values).all() and (np.diff(values) > 0).all()
    require(increasing and len(values), "t must be increasing times")
    return times


@dataclass(frozen=True)
class Function(Control):
    """The caller's own function of one time, for a batch whose members share their times."""

    function: Callable[[Any], Any]
    origin: float
    shape: tuple[int, ...]
    rows: Tensor
    tensors: bool  # whether it takes its time as a tensor, or as a float

    def values(self, t: Tensor) -> Tensor:
        """As (len(t), batch, *grid, controls)."""
        times = self.origin + t.cpu()
        if self.tensors:
            values = torch.stack([as_tensor(self.function(time)) for time in times])
        else:
            values = as_tensor([self.function(time) for time in times.tolist()])
        return _broadcast(values, (len(times), *self.shape))

    def __call__(self, t: Tensor) -> Tensor:
        shared = bool((t == t[:1]).all())
        times, places = (t[:1] if shared else t).cpu().unique(return_inverse=True)
        return self.values(times)[places, self.rows[:, None]].to(t.device)

    def take(self, rows: Tensor) -> Control:
        return replace(self, rows=self.rows[rows.cpu()])

    @torch.no_grad()
    def pieces(self, times: Tensor) -> Pieces:
        """From the origin on, since a delay may reach back to before these times."""
        distinct, rows = self.rows.unique(return_inverse=True)
        whole = torch.stack([0 * times[0, 0], times.max()]).expand(len(distinct), -1)
        found = approximated(replace(self, rows=distinct), whole, max(SCANNED, times.shape[1] // 4))
        return found._replace(rows=rows.numpy())

    @torch.no_grad()
    def events(self, times: Tensor) -> Tensor:
        """Times that share out its movement evenly, for a solver that looks only at its own."""

        def summary(t: Any) -> list[float]:
            values = as_tensor(self.function(t))
            return [float(values.mean()), float(values.square().mean().sqrt())]

        lone = replace(self, function=summary, shape=(1, 2), rows=self.rows.new_zeros(1))
        pieces = lone.pieces(times[None])
        knots = np.append(pieces.knots[0], times[-1])
        values = np.append(pieces.coefficients[DEGREE, 0], lone(times[None, -1:])[0].numpy(), 0)
        moves = abs(np.diff(values, axis=0)).sum(1)
        levels = np.floor(np.append(0, moves.cumsum()) / (moves.sum() + 1e-300) * LEVELS)
        crossed = np.flatnonzero(np.diff(levels))
        return torch.from_numpy(knots[np.union1d(crossed, crossed + 1)])


class _Solved(torch.autograd.Function):
    """A sparse matrix's inverse, from its factors, times a table."""

    @staticmethod
    def forward(context: Any, table: Tensor, factors: Any) -> Tensor:
        context.factors = factors
        return torch.from_numpy(factors.solve(table.detach().numpy()))

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(context.factors.solve(pull.numpy(), "T")), None


def _spline(times: np.ndarray, table: Tensor, degree: int) -> Callable[[np.ndarray], Tensor]:
    """Through the rows of `table`, as a `SampledControl` has it, and differentiable in them."""
    from scipy.interpolate import BSpline, make_interp_spline
    from scipy.sparse.linalg import splu

    degree = min(degree, len(times) - 1 - len(times) % 2)
    if degree < 1:
        return lambda t: table[np.searchsorted(times, t, "right") - 1]
    knots = make_interp_spline(times, times, degree).t
    coefficients = _Solved.apply(table, splu(BSpline.design_matrix(times, knots, degree).tocsc()))

    def at(t: np.ndarray) -> Tensor:
        basis = BSpline.design_matrix(t, knots, degree)
        terms = coefficients[basis.indices] * torch.from_numpy(basis.data)[:, None]
        return terms.unflatten(0, (len(t), -1)).sum(1)

    return at


@dataclass(frozen=True)
class Samples(Control):
    """`own`, with gradients in its `values` (times, batch, *grid, controls) where those are on."""

    own: Control
    times: Tensor
    values: Tensor
    degree: int

    def __call__(self, t: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.own(t)
        held, smooth, stepped = self._splines
        asked = t[0].clamp(0, float(self.times[-1])).numpy()
        found = torch.where(stepped, held(asked), smooth(asked))
        return found.unflatten(1, self.values.shape[1:]).transpose(0, 1)

    @cached_property
    def _splines(self) -> tuple[Callable, Callable, Tensor]:
        """Both kinds, and which columns `own` holds though they move."""
        times = self.times.numpy()
        table = self.values.flatten(1)
        later = torch.lerp(self.times[:-1], self.times[1:], 0.3).expand(self.values.shape[1], -1)
        fixed = self.values.detach()
        stays = (self.own(later).transpose(0, 1) == fixed[:-1]).flatten(0, -2).all(0)
        stepped = stays & (fixed != fixed[:1]).flatten(0, -2).any(0)
        columns = stepped.expand(self.values.shape[1:]).flatten()
        return _spline(times, table, 0), _spline(times, table, self.degree), columns

    def take(self, rows: Tensor) -> Control:
        return replace(self, own=self.own.take(rows), values=self.values[:, rows])

    def jumps(self, t: Tensor) -> Tensor:
        return self.own.jumps(t)

    def pieces(self, times: Tensor) -> Pieces:
        return self.own.pieces(times)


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
    pairs = zip(given[::-1], shape[::-1], strict=False)
    return len(given) <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)


def as_controls(
    controls: Any, t: Tensor, shape: tuple[int, ...], degree: int, tensors: bool
) -> tuple[Control, Control | None]:
    """For the solvers, and with gradients if they need any. `shape` is (batch, *grid, controls)."""
    if shape[-1] == 0:
        require(controls is None, "this model has no controls")
        return NoControl(), None
    require(controls is not None, f"this model needs {shape[-1]} control(s): pass controls=")
    times = (t - t[0]).expand(shape[0], -1)
    if callable(controls):
        function = Function(controls, float(t[0]), shape, torch.arange(shape[0]), tensors)
        values = function.values(times[0])
        if values.stride(1) == 0:  # one value for the whole batch
            function = replace(function, rows=0 * function.rows)
        return function, function if values.requires_grad else None
    values = as_tensor(controls)
    require(np.isfinite(values.detach().numpy()).all(), "the controls must be finite")
    sampled = values.ndim >= 1 and len(values) == len(t) and (values.ndim > 1 or shape[-1] == 1)
    if sampled and len(t) > 1 and _fits(values.shape, shape):
        raise InputError(
            f"controls of shape {tuple(values.shape)} may be samples at the {len(t)} times or "
            f"constants; give them the full shape {(len(t), *shape)}"
        )
    values = _broadcast(values if sampled else values[None], (len(t), *shape))
    lengths = torch.full(shape[:1], len(t))
    own = from_samples(times, values.detach().transpose(0, 1), lengths).with_degree(degree)
    return own, Samples(own, times[0], values, degree) if values.requires_grad else None


def _named(model: Model) -> tuple[dict[str, int | slice], np.ndarray]:
    """Each name's place in the vector of all parameters, and the factors to the user's units."""
    for name in model.parameters.blocks:
        model = model.changed(name, free=True)
    places: dict[str, int | slice] = {label: k for k, label in enumerate(labels(model)) if label}
    for name, start, end in model.parameters.layout:
        if name in model.networks:
            places.setdefault(name, slice(start, end))
    return places, factors(model)


def coefficients(model: Model) -> dict[str, Any]:
    places, units = _named(model)
    values = model.parameters.flat.values * units
    return {
        name: values[k].item() if isinstance(k, int) else values[k] for name, k in places.items()
    }


def with_parameters(model: Model, given: Mapping[str, Any]) -> tuple[Model, Tensor]:
    """Also gives the vector of all parameters, with the gradients of those that are given."""
    values = torch.from_numpy(model.parameters.flat.values.copy())
    if not given:
        return model, values
    places, units = _named(model)
    for name, value in given.items():
        require(name in places, f"there is no parameter {name!r}; the model has {[*places]}")
        place = places[name]
        new = as_tensor(value)
        require(
            new.numel() == values[place].numel() and new.isfinite().all(),
            f"the parameter {name!r} takes {values[place].numel()} finite number(s)",
        )
        values[place] = new.view_as(values[place]) / torch.as_tensor(units[place])
    for name, start, end in model.parameters.layout:
        model = model.changed(name, values=values[start:end].detach().numpy())
    return model, values
