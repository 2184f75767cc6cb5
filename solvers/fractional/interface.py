"""`fdeint`: checks its arguments, picks the mesh, and returns the solution at the asked times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from solvers.fractional.adaptation import stages_for
from solvers.fractional.choice import meet_tolerance
from solvers.fractional.memory import STAGES, Method
from solvers.fractional.mesh import evened
from solvers.fractional.problem import Guess, Problem
from solvers.fractional.rate import MappedRate, UserFunc

METHODS = ("auto", "collocation", *STAGES)


@dataclass
class WarmStart:
    """Pass one instance to successive `fdeint` calls, and each starts from the last solution."""

    guess: Guess | None = None


def fdeint(
    func: UserFunc,
    y0: Tensor,
    t: Tensor | Sequence[float],
    alpha: Tensor | float | Sequence[float],
    *,
    method: Literal["auto", "collocation"] | Method = "auto",
    mesh: Literal["graded", "given"] = "graded",
    step_size: float | None = None,
    tol: float = 1e-5,
    batch_dims: int = 0,
    slope: Tensor | None = None,
    max_steps: int = 1_000_000,
    warm_start: WarmStart | None = None,
) -> Tensor:
    """Solve the Caputo equation D^α y = func(t, y) with y(t[0]) = y0.

    Args:
        func: Maps a scalar time and a state shaped like `y0` to a rate of that shape, or to
            a number for all states. The time has the wider of `t`'s and `y0`'s dtypes.
        y0: The initial state, float32 or float64. It sets the result's dtype and device.
        t: Increasing output times. The memory starts at the first.
        alpha: The order, in (0, 2): one number, or any shape that broadcasts to `y0`.
        method: "collocation" is of a high order, which `tol` sets. "trapezoid" is of the second,
            and iterates its corrector to convergence. "pece" applies the corrector once. "auto"
            is collocation on the graded mesh where that is faster, and the trapezoid elsewhere.
        mesh: "graded" refines a mesh until `tol` is met. "given" steps on `t` itself.
        step_size: Take even steps of this length instead, and interpolate to `t`.
        tol: The error allowed on the graded mesh, relative to each state's largest value.
        batch_dims: The number of leading axes of `y0` that hold independent samples.
        slope: y′ at `t[0]`, needed where α > 1.
        max_steps: The most steps that refinement or `step_size` may ask for.
        warm_start: Saves iterations when similar problems are solved in turn, as in training.

    Returns:
        The solution, shaped (len(t), *y0.shape). It is differentiable once in `y0`, `alpha`,
        `slope` and any tensor that `func` uses.

    Raises:
        SolverError: The solution blows up, an explicit step is unstable, the corrector does not
            converge or `tol` cannot be met. It names the time and the sample.
    """
    _check_options(y0, method, mesh, step_size, tol, batch_dims)
    times, given_dtype = _times(t, y0.device)
    shape = (math.prod(y0.shape[:batch_dims]), math.prod(y0.shape[batch_dims:]))
    order = _order(alpha, y0, slope)
    if len(times) == 1 or y0.numel() == 0:
        return y0.expand(len(times), *y0.shape).clone()
    adaptive = step_size is None and mesh == "graded"
    collocate = method == "collocation" or (method == "auto" and adaptive)
    problem = Problem(
        MappedRate(func, y0, times[0].to(given_dtype)),
        y0.reshape(shape),
        order.reshape(()) if order.numel() == 1 else order.expand(y0.shape).reshape(shape),
        "pece" if method == "pece" else "trapezoid",
        float(times[0]),
        None if slope is None else _like(y0, slope, "slope").expand(y0.shape).reshape(shape),
        stages_for(tol, y0.dtype) if collocate else 0,
    )
    rounding = 2 * torch.finfo(given_dtype).eps * float(times.abs().max())
    times = times - times[0]
    guess = warm_start.guess if warm_start else None
    if adaptive:
        solution, states = meet_tolerance(problem, times, tol, max_steps, guess, method == "auto")
    else:
        nodes = times if step_size is None else _stepped(times, step_size, max_steps)
        even = evened(nodes, rounding)
        solution = problem.solve(nodes if even is None else even, guess, even is not None)
        states = solution.at(times) if step_size else solution.states[:: problem.collocation or 1]
    if warm_start is not None:
        warm_start.guess = Guess.of(solution)
    return states.to(y0.dtype).reshape(len(times), *y0.shape)


def _check_options(
    y0: Tensor, method: str, mesh: str, step_size: float | None, tol: float, batch_dims: int
) -> None:
    if not isinstance(y0, Tensor) or y0.dtype not in (torch.float32, torch.float64):
        raise TypeError("y0 must be a float32 or float64 tensor")
    if not bool(y0.isfinite().all()):
        raise ValueError("y0 must be finite")
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    if mesh not in ("graded", "given"):
        raise ValueError(f"mesh must be 'graded' or 'given', not {mesh!r}")
    if step_size is not None and (mesh == "given" or not step_size > 0):
        raise ValueError("step_size must be positive, and cannot go with mesh='given'")
    if not tol > 0:
        raise ValueError(f"tol must be positive, not {tol}")
    if not 0 <= batch_dims <= y0.ndim:
        raise ValueError(f"batch_dims must be from 0 to y0's {y0.ndim} axes, not {batch_dims}")


def _times(t: Tensor | Sequence[float], device: torch.device) -> tuple[Tensor, torch.dtype]:
    """The times in float64, and the dtype whose rounding they carry."""
    dtype = t.dtype if isinstance(t, Tensor) and t.is_floating_point() else torch.float64
    times = torch.as_tensor(t, dtype=torch.float64, device=device).detach()
    if times.ndim != 1 or len(times) == 0:
        raise ValueError(f"t must be one-dimensional and not empty, not {tuple(times.shape)}")
    if not bool(times.isfinite().all() & (times.diff() > 0).all()):
        raise ValueError("t must be finite and strictly increasing")
    return times, dtype


def _like(y0: Tensor, value: Tensor | float | Sequence[float], name: str) -> Tensor:
    tensor = torch.as_tensor(value, dtype=torch.float64, device=y0.device)
    if tensor.numel() == 1:
        return tensor.reshape(())
    pairs = zip(tensor.shape[::-1], y0.shape[::-1], strict=False)
    if tensor.ndim > y0.ndim or any(size not in (1, target) for size, target in pairs):
        raise ValueError(f"{name} {tuple(tensor.shape)} does not broadcast to y0 {tuple(y0.shape)}")
    return tensor


def _order(alpha: Tensor | float | Sequence[float], y0: Tensor, slope: Tensor | None) -> Tensor:
    order = _like(y0, alpha, "alpha")
    lowest, highest = map(float, order.detach().aminmax())
    if not (lowest > 0 and highest < 2):
        raise ValueError(f"alpha must be between 0 and 2, not {order.tolist()}")
    if highest > 1 and slope is None:
        raise ValueError("alpha above 1 needs the initial slope: pass slope=")
    return order


def _stepped(times: Tensor, step_size: float, max_steps: int) -> Tensor:
    """Multiples of `step_size`, with the last step cut short at the last time."""
    span = float(times[-1])
    steps = max(1, math.ceil(span / step_size * (1 - 1e-6)))
    if steps > max_steps:
        raise ValueError(f"step_size needs {steps} steps, more than max_steps = {max_steps}")
    nodes = torch.arange(steps + 1, dtype=times.dtype, device=times.device) * step_size
    nodes[-1] = span
    return nodes
