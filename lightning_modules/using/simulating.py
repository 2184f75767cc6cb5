"""`model.simulate`: arrays in the caller's layout, to `Trajectories` and back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.cleaning import cleaned
from datamodules.errors import require
from datamodules.trajectories import Names, Trajectories
from lightning_modules.fields import expressions
from lightning_modules.fields.kernel import compiles
from lightning_modules.fields.system import Model, System
from lightning_modules.fitting.forecast import forecast, latest_states
from lightning_modules.fitting.gaps import within_history
from lightning_modules.fitting.remembering import origins
from lightning_modules.flows.ordinary import TIGHTEST
from lightning_modules.using.arguments import (
    Function,
    as_controls,
    as_tensor,
    as_times,
    with_parameters,
)
from lightning_modules.using.gradients import Graph, joined
from lightning_modules.using.interface import in_states
from solvers import SolverError
from solvers.controls import Control


class Given(NamedTuple):
    """See `Usable.simulate`."""

    y0: Any
    state: Any
    history: Any
    controls: Any
    parameters: Mapping[str, Any] | None


class _Start(NamedTuple):
    """`values` are (batch, samples, *grid, channels), and `lead` is the caller's ([batch,] *grid).

    `bare` says that the caller has left out the last axis, for a lone channel.
    """

    kind: str  # y0, state or history
    values: Tensor
    lead: tuple[int, ...]
    bare: bool

    def shaped(self, paths: Tensor) -> Tensor:
        last = () if self.bare and paths.shape[-1] == 1 else paths.shape[-1:]
        return paths.transpose(0, 1).reshape(paths.shape[1], *self.lead, *last)


def _axes(system: System) -> tuple[str, ...]:
    return system.domain.axes if system.domain else ()


def _untold(system: System) -> int:
    """How many states have no written start, and are no constant of a trajectory."""
    moving = {term.rate for term in (*system.terms, *system.jumps)}
    moving |= {k for k, rate in enumerate(system.rates) if rate != expressions.ZERO}
    moving |= {expr.value for expr in system.outputs if expr.op == "state"}
    return len(moving - {place for place, _ in system.starts})


def _start(system: System, given: Given) -> _Start:
    kinds = [kind for kind in ("y0", "state", "history") if getattr(given, kind) is not None]
    measured = len(system.measured)
    axes = len(_axes(system))
    if not kinds and not axes and not _untold(system):
        sampled = given.controls is not None and not callable(given.controls)
        drive = as_tensor(given.controls).shape if sampled else ()
        batch = tuple(drive[1:2]) if len(drive) == 3 else ()
        nothing = torch.full((math.prod(batch), 1, measured), math.nan, dtype=torch.float64)
        return _Start("y0", nothing, batch, False)
    require(len(kinds) == 1, "pass one of y0, state and history")
    kind = kinds[0]
    values = as_tensor(getattr(given, kind))
    require(
        kind == "history" or np.isfinite(values.detach().numpy()).all(), f"{kind} must be finite"
    )
    values = values if kind == "history" else values[None]
    require(values.ndim and len(values), "the history must be from 1 to len(t) samples long")
    shape = tuple(values.shape[1:])
    if kind == "y0" and system.hides_states and shape[-1:] == (len(system.states),):
        kind = "state"
    names = system.states if kind == "state" else system.measured
    bare = len(names) == 1 and (len(shape) == axes or shape[-1:] != (1,))
    values = values[..., None] if bare else values
    require(
        values.ndim - axes in (2, 3) and values.shape[-1] == len(names),
        f"a state of shape {shape} does not fit ([batch,] {'*grid, ' * bool(axes)}{len(names)}), "
        f"for {', '.join(names)}",
    )
    require(
        kind == "state" or system.start_prior or len(values) * measured >= _untold(system),
        f"this model has hidden states, which {len(values)} sample(s) do not tell: "
        f"pass history=, or state= with {', '.join(system.states)}",
    )
    batched = values.reshape(len(values), -1, *values.shape[-1 - axes :]).transpose(0, 1)
    return _Start(kind, batched, tuple(values.shape[1:-1]), bare)


def _overruled(model: Model, start: _Start) -> Model:
    """Without the written starts of the states that the caller has given."""
    system = model.system
    if not system.starts or start.kind == "history" or start.values.isnan().all():
        return model
    kept = (term for term in system.starts if expressions.state(term.rate) not in system.outputs)
    return model.where(starts=() if start.kind == "state" else tuple(kept))


def _exposed(model: Model) -> Model:
    """With all of its states measured, and nothing else."""
    system = model.system
    if system.measures_states and not system.hides_states:
        return model
    if "exposed" not in system.compiled:
        plain = partial(in_states, system)
        system.compiled["exposed"] = replace(
            system,
            measured=system.states,
            outputs=system.inputs[: len(system.states)],
            output_spread=system.spread,
            rates=tuple(map(plain, system.rates)),
            terms=tuple(term._replace(expr=plain(term.expr)) for term in system.terms),
        )
    return Model(system.compiled["exposed"], model.parameters)


def _data(model: Model, known: Tensor, times: Tensor, control: Control) -> Trajectories:
    system = model.system
    count, samples = known.shape[:2]
    states = known.new_full((count, len(times), *known.shape[2:]), math.nan)
    states[:, :samples] = known
    names = Names(system.measured, system.controls, _axes(system))
    periods = system.domain.periods if system.domain else ()
    context = torch.full((count,), samples)
    return Trajectories(times.repeat(count, 1), states, control, names, context, periods)


@torch.no_grad()
def _solved(
    model: Model, known: Tensor, times: Tensor, control: Control, device: torch.device
) -> Tensor:
    """What is measured, from these first samples of it."""
    system = model.system
    samples = known.shape[1]
    steps = times
    if isinstance(control, Function) and (system.domain or system.orders or not compiles(model)):
        events = control.events(times)
        steps = torch.cat([times, events[events > times[samples - 1]]]).unique()
    data = _data(model, known, steps, control)
    paths = forecast(model, data, device=device)
    if samples > 1 and known.isnan().any():
        inside = within_history(model, data, device)
        paths = torch.where(inside.isnan(), paths, inside)
    return paths if steps is times else paths[:, torch.searchsorted(steps, times)]


@torch.no_grad()
def _whole(
    model: Model, start: _Start, times: Tensor, control: Control, device: torch.device
) -> Tensor:
    """All of the states, from the last sample of the start on."""
    known = start.values.detach()
    samples = start.values.shape[1]
    if start.kind != "state" and model.system.domain:
        known = known[:, -1:]
    elif start.kind != "state":
        history = _data(model, known, times[:samples], control)
        fractional = bool(model.system.orders)
        found = origins(model, history) if fractional else latest_states(model, history, TIGHTEST)
        known = torch.from_numpy(found)[:, None]
    return _solved(_exposed(model), known, times[samples - 1 :], control, device)


def _differentiable(graph: Graph, start: _Start, solved: Tensor) -> Tensor:
    """The outputs and then the states, side by side, with their gradients."""
    if start.kind == "history":  # whose fitted state is a constant
        start = start._replace(kind="state", values=solved[:, :1])
    first = start.values[:, 0]
    states = graph.states(solved, graph.start(solved[:, 0], first) if start.kind == "y0" else first)
    both = torch.cat([graph.outputs(states), states], -1)

    @torch.no_grad()
    def result(model: Model) -> Tensor:
        moved = _whole(model, start, graph.times, graph.control, solved.device)
        return torch.cat([replace(graph, model=model).outputs(moved), moved], -1)

    for weight, later, sooner in graph.nudged():
        both = both + (weight - weight.detach()) * (result(later) - result(sooner))
    return both


def _check_finite(paths: Tensor, times: Tensor) -> None:
    lost = np.isnan(paths.numpy()).any(tuple(range(2, paths.ndim)))
    for sample, step in np.argwhere(lost)[:1].tolist():
        raise SolverError("the simulation diverges", float(times[step]), sample)


def _check_wishes(system: System, start: _Start, gradients: bool, return_state: bool) -> None:
    require(not (gradients and system.domain), "a PDE's simulation has no gradients")
    require(
        not (gradients and start.kind == "history" and start.values.requires_grad),
        "a history has no gradients; get its state with return_state=True, and pass state=",
    )
    require(
        not (system.orders and start.values.shape[1] > 1 and (gradients or return_state)),
        "no state holds a fractional system's memory of a history, so states and gradients need "
        "y0 or state= at its origin",
    )


def simulate(
    model: Model, t: Any, given: Given, return_state: bool, wraps: Sequence, device: torch.device
) -> Any:
    """A history of angles that have these `wraps` is made continuous, as the result is."""
    start = _start(model.system, given)
    clock = as_times(t)
    count, samples, *grid, _ = start.values.shape
    require(samples <= len(clock), "the history must be from 1 to len(t) samples long")
    model, values = with_parameters(_overruled(model, start), given.parameters or {})
    system = model.system
    known = start.values
    last = samples - 1
    times = clock - clock[0]
    require(
        not (system.jumps and callable(given.controls)),
        "a dose is given at a sample, so this model takes its controls as samples at t",
    )
    like = getattr(given, start.kind)
    tensors = isinstance(like, Tensor)
    drive = (count, *grid, len(system.controls))
    control, traced = as_controls(given.controls, clock, drive, system.degree, tensors)
    gradients = torch.is_grad_enabled() and bool(
        traced or known.requires_grad or values.requires_grad
    )
    _check_wishes(system, start, gradients, return_state)
    if wraps and samples > 1:
        history = _data(model, known.detach(), times[:samples], control)
        known = cleaned(history, masks=False, wraps=wraps)[0].states
        start = start._replace(values=known)

    graph = Graph(model, values, traced or control, times[last:], count)
    if start.kind == "state" or gradients or return_state:
        states = _whole(model, start, times, control, device)
        _check_finite(states, clock[last:])
    with torch.no_grad():
        if start.kind == "state":
            outputs = graph.outputs(states)
        else:
            outputs = _solved(model, known.detach(), times, control, device)
    _check_finite(outputs[:, samples:], clock[samples:])
    if gradients:
        sizes = [len(system.measured), len(system.states)]
        shown, states = _differentiable(graph, start, states).split(sizes, -1)
        outputs = torch.cat([outputs[:, :last], joined(outputs[:, last:], shown)], 1)
    if start.kind != "state":
        outputs[:, :samples] = torch.where(known.isnan(), outputs[:, :samples], known)

    def returned(paths: Tensor) -> Any:
        paths = start.shaped(paths)
        if tensors:
            return paths.to(like.device, like.dtype if like.is_floating_point() else None)
        return paths if gradients else paths.numpy()

    if not return_state:
        return returned(outputs)
    unknown = states.new_full((count, last, *states.shape[2:]), math.nan)
    return returned(outputs), returned(torch.cat([unknown, states], 1))
