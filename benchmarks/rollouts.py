"""A roll-out with its sensitivities, beside jitted diffrax and a numba loop for this one system.

python benchmarks/rollouts.py

A Duffing oscillator, x″ = a x + b x′ + c x³ + d u, over 40,000 samples of a control that is linear
between them. The sensitivities are in a, b, c, d and the start. fieldfit and diffrax take one step
of Dopri5 a sample, and RK4 needs four for that accuracy.
"""

import timeit
from collections.abc import Callable

import numba
import numpy as np
import torch
from harness import header, row

from lightning_modules.fields.expressions import ZERO, control, state
from lightning_modules.fields.system import Model, System, Term
from lightning_modules.flows.ordinary import LOOSEST, PATIENT, OrdinaryFlow
from solvers.controls import SampledControl

STEP = 0.05
T = STEP * np.arange(40_000)
U = (np.sin(0.7 * T) + np.sin(1.3 * T + 1) + np.sin(2.3 * T + 2)) / 2
UNKNOWNS = np.array([-1.0, -0.4, -0.5, 1.0, 1.0, 0.0])
# Each stage's node, its weight, and the next stage's node.
RK4 = ((0.0, 1 / 6, 0.5), (0.5, 1 / 3, 0.5), (0.5, 1 / 3, 1.0), (1.0, 1 / 6, 0.0))
# Gives the sensitivities, as (samples, states, unknowns).
Call = Callable[[], np.ndarray]


def ours(tolerance: float = LOOSEST) -> Call:
    x = state(0)
    v = state(1)
    names = ("x", "v")
    ones = (1.0, 1.0)
    model = Model(System(names, ("u",), names, (v, ZERO), (x, v), (0.0, 0.0), ones, ones))
    terms = [Term(1, expr) for expr in (x, v, x * x * x, control(0))]
    model = model.with_terms(dict(zip(terms, UNKNOWNS, strict=False)))
    times = torch.tensor(T[None])
    drive = SampledControl(times, torch.tensor(U[None, :, None]), torch.tensor([len(T)]), 1)
    flow = OrdinaryFlow.of(times, drive, tolerance, PATIENT)
    return lambda: flow.sensitivities(model, UNKNOWNS[None, 4:])[1][0]


@numba.njit(inline="always")
def _rates(y: np.ndarray, u: float, p: np.ndarray, out: np.ndarray) -> None:
    """Each row of `y` is a state and then its six sensitivities."""
    x = y[0, 0]
    v = y[1, 0]
    stiffness = p[0] + 3 * p[2] * x * x
    for k in range(7):
        out[0, k] = y[1, k]
        out[1, k] = stiffness * y[0, k] + p[1] * y[1, k]
    out[1, 0] = p[0] * x + p[1] * v + p[2] * x * x * x + p[3] * u
    out[1, 1] += x
    out[1, 2] += v
    out[1, 3] += x * x * x
    out[1, 4] += u


@numba.njit(fastmath={"contract"})
def _rk4(u: np.ndarray, p: np.ndarray, pieces: int) -> np.ndarray:
    y = np.zeros((len(u), 2, 7))
    h = STEP / pieces
    y[0, :, 0] = p[4:]
    y[0, 0, 5] = y[0, 1, 6] = 1
    first = y[0].copy()
    now = y[0].copy()
    last = y[0].copy()
    rates = np.empty((2, 7))
    for n in range(len(u) - 1):
        for piece in range(pieces):
            for node, weight, reach in RK4:
                _rates(now, u[n] + (piece + node) / pieces * (u[n + 1] - u[n]), p, rates)
                for i in range(2):
                    for k in range(7):
                        last[i, k] += h * weight * rates[i, k]
                        now[i, k] = first[i, k] + h * reach * rates[i, k]
            for i in range(2):
                for k in range(7):
                    y[n + 1, i, k] = first[i, k] = now[i, k] = last[i, k]
    return y


def by_hand(pieces: int) -> Call:
    return lambda: _rk4(U, UNKNOWNS, pieces)[..., 1:]


def by_diffrax() -> Call:
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    samples = jnp.asarray(U)

    def rate(t, y, p):
        place = jnp.minimum((t / STEP).astype(int), len(T) - 2)  # quicker than a search
        u = samples[place] + (t / STEP - place) * (samples[place + 1] - samples[place])
        return jnp.stack([y[1], p[0] * y[0] + p[1] * y[1] + p[2] * y[0] ** 3 + p[3] * u])

    def solve(p):
        return diffrax.diffeqsolve(
            *(diffrax.ODETerm(rate), diffrax.Dopri5(), T[0], T[-1], None, p[4:], p),
            saveat=diffrax.SaveAt(t0=True, steps=True),
            stepsize_controller=diffrax.StepTo(jnp.asarray(T)),
            adjoint=diffrax.ForwardMode(),
            max_steps=len(T) - 1,
        ).ys

    jitted = jax.jit(jax.jacfwd(solve))
    return lambda: np.asarray(jitted(UNKNOWNS))


def main() -> None:
    exact = ours(1e-13)()
    calls = {"fieldfit": ours(), "diffrax, Dopri5": by_diffrax()}
    calls |= {f"numba by hand, {k} RK4 step(s) a sample": by_hand(k) for k in (1, 4)}
    errors = {name: abs(call() - exact).max() / abs(exact).max() for name, call in calls.items()}
    seconds = {name: min(timeit.repeat(call, number=1, repeat=7)) for name, call in calls.items()}
    header("With 6 sensitivities", "ms", "× fieldfit's time", "Goal", "Relative error")
    for name, goal in zip(calls, ("", "over 2", "over 0.33", "over 0.33"), strict=True):
        row(name, 1e3 * seconds[name], seconds[name] / seconds["fieldfit"], goal, errors[name])


if __name__ == "__main__":
    main()
