"""Batched ODE roll-outs on torchdiffeq, for gradients and for rates that are torch code.

Each trajectory has its own times. The solver's clock counts steps, so no time is ever cast, no
step straddles a sample, and a held control never jumps inside one. A step of length zero is
padding. Trajectories do not affect each other: one that diverges turns to NaN alone.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from solvers.controls import Control

Rate = Callable[[Tensor, Tensor], Tensor]  # (state, control) to the state's time derivative

# Where torchdiffeq's fixed-step methods evaluate the rate within a step. Its rk4 is the 3/8 rule.
NODES = {"rk4": (0, 1 / 3, 2 / 3, 1), "euler": (0,)}
# A local error above this share of the state's size means that the step has failed.
GARBAGE = 1e-2


def stage_controls(control: Control, mesh: Tensor, method: str = "rk4") -> Tensor:
    """u wherever `method` needs it, as (trajectories, steps, stages, channels)."""
    start, end = mesh[:, :-1, None], mesh[:, 1:, None]
    times = torch.lerp(start, end, mesh.new_tensor(NODES[method]))
    times = times.minimum(torch.nextafter(end, start))  # the step's own side of a jump
    return control(times.flatten(1)).unflatten(1, times.shape[1:])


def march(rate: Rate, y0: Tensor, steps: Tensor, controls: Tensor, method: str = "rk4") -> Tensor:
    """The states after fixed `steps` (trajectories, steps), y0 included, along the second axis."""
    from torchdiffeq import odeint

    count = len(NODES[method])
    lengths = steps.T[..., None].unbind()
    values = iter(controls.flatten(1, 2).transpose(0, 1).contiguous().unbind())
    calls = iter(range(len(lengths) * count))

    def func(clock: Tensor, y: Tensor) -> Tensor:
        return rate(y, next(values)) * lengths[next(calls) // count]

    clock = torch.arange(len(lengths) + 1, dtype=y0.dtype, device=y0.device)
    states: Tensor = odeint(func, y0, clock, method=method)
    return states.transpose(0, 1)


def adaptive(rate: Rate, y0: Tensor, times: Tensor, control: Control, scale: Tensor) -> Tensor:
    """dopri5 at torchdiffeq's kind of tolerance, held for the worst trajectory of the batch."""
    from torchdiffeq import odeint

    steps = times.diff()

    def func(clock: Tensor, y: Tensor) -> Tensor:
        index = min(int(clock), steps.shape[1] - 1)
        t = times[:, index] + (clock - index) * steps[:, index]
        return rate(y * scale, control(t[:, None])[:, 0]) * steps[:, index, None] / scale

    clock = torch.arange(times.shape[1], dtype=y0.dtype, device=y0.device)
    even = bool(torch.allclose(steps, steps[:, :1], atol=0)) and not control.jumps(times).any()
    options = {"norm": lambda x: x.abs().max(), "max_num_steps": 1000, "first_step": 0.9}
    if not even:  # no whole number of samples, lest a step end on a jump and the solver miss it
        options |= {"jump_t": clock[1:], "max_step": 1.9}
    states: Tensor = odeint(func, y0 / scale, clock, rtol=1e-5, atol=1e-5, options=options)
    return states.transpose(0, 1) * scale


def refine(times: Tensor, pieces: Tensor) -> tuple[Tensor, Tensor]:
    """Cut every trajectory's k-th interval in `pieces[k]`. Also gives the old nodes' new places."""
    interval = torch.repeat_interleave(pieces)
    places = torch.cat([pieces.new_zeros(1), pieces.cumsum(0)])
    share = (torch.arange(len(interval), device=times.device) - places[interval]).double()
    nodes = torch.lerp(times[:, interval], times[:, interval + 1], share / pieces[interval])
    return torch.cat([nodes, times[:, -1:]], 1), places


def local_errors(
    rate: Rate, states: Tensor, mesh: Tensor, control: Control, scale: Tensor
) -> Tensor:
    """One step against two halves, from every state but the last: (trajectories, steps)."""
    halves, _ = refine(mesh, torch.full_like(mesh[0, 1:], 2, dtype=torch.long))
    starts = states[:, :-1].flatten(0, 1)
    ends = []
    for nodes, count in ((mesh, 1), (halves, 2)):
        controls = stage_controls(control, nodes).unflatten(1, (-1, count)).flatten(0, 1)
        parts = (part.split(2**13) for part in (starts, nodes.diff().view(-1, count), controls))
        ends.append(torch.cat([march(rate, *part)[:, -1] for part in zip(*parts, strict=True)]))
    errors = ((ends[0] - ends[1]).abs() / (scale + starts.abs())).amax(-1)
    return errors.view(len(mesh), -1).nan_to_num(math.inf, math.inf)


def pieces_for(errors: Tensor, tol: float, most: int) -> Tensor:
    """How many rk4 steps should replace one with these local errors."""
    return ((errors / tol) ** 0.2).clamp(1, most).ceil().long()


@torch.no_grad()
def rollout(
    rate: Rate, y0: Tensor, times: Tensor, control: Control, scale: Tensor, tol: float, most: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A mesh through `times` (trajectories, n), the states on it, and the places of `times` in it.

    Intervals are cut in up to `most` rk4 steps, until the local error is about `tol` times
    `scale` plus the state's size. A trajectory is NaN from where it blows up or needs more.
    """
    pieces = _first_pieces(rate, y0, times, control, scale, tol, most)
    reached = None
    while True:
        mesh, places = refine(times, pieces)
        states = march(rate, y0, mesh.diff(), stage_controls(control, mesh))
        errors = local_errors(rate, states, mesh, control, scale)
        failed = (errors > GARBAGE).cummax(1).values
        interval = torch.repeat_interleave(pieces)
        # A failure that shorter steps do not put off is the solution's own.
        now = ((~failed) * mesh.diff()).sum(1)
        lost = failed[:, -1] & y0.isfinite().all(-1)
        settled = lost & (now <= 1.02 * reached) if reached is not None else torch.zeros_like(lost)
        hopeful = lost & ~settled
        if reached is not None and not bool(now[lost].all()):
            hopeful |= lost & (now == 0)  # no step has worked yet
        worst = torch.zeros_like(times[0, 1:]).scatter_reduce(
            0, interval, (errors.nan_to_num(posinf=0) * ~lost[:, None]).amax(0), "amax"
        )
        factor = torch.where(worst > 10 * tol, pieces_for(worst, tol / 2, 16), 1)
        if hopeful.any():
            first = int(interval[failed[hopeful].any(0).int().argmax()])
            factor[max(0, first - 8) :].clamp_(min=4)
        wanted = (pieces * factor).clamp(max=most)
        too_many = int(wanted.sum()) > max(64 * len(pieces), most)
        if too_many or torch.equal(wanted, pieces):
            states[:, 1:][failed] = math.nan
            return mesh, states, places
        pieces, reached = wanted, now


def _first_pieces(
    rate: Rate, y0: Tensor, times: Tensor, control: Control, scale: Tensor, tol: float, most: int
) -> Tensor:
    """Steps of the length that suits the initial states."""
    intervals = times.diff().amax(0)
    step = float(intervals.median()) or float(intervals.max()) or 1.0
    for _ in range(4):
        probe = times[:, :1] + times.new_tensor([0, step])
        errors = local_errors(rate, y0[:, None].expand(-1, 2, -1), probe, control, scale)
        error = errors[y0.isfinite().all(-1)].flatten().nan_to_num(posinf=1e30)
        if len(error) == 0 or float(error.max()) < GARBAGE:
            break
        step /= 8
    worst = float(error.max()) if len(error) else 0.0
    step *= min(4.0, (tol / max(min(worst, 1.0), 1e-300)) ** 0.2)
    typical = max(64, most // len(intervals))
    return (intervals / step).ceil().clamp(1, min(most, typical)).long()
