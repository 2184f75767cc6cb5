"""Every entry point on a small and a large input, and `simulate` beside PySINDy's.

python benchmarks/speed.py [commands] [python] [simulate]
"""

import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from harness import WORK, command, fit, header, row
from systems import FORCED

import lightning_modules as fieldfit
from datamodules import OrdinaryData
from solvers import fdeint, space_derivative, time_derivative

SIZES = {"small": (3, 200), "large": (1000, 1000)}  # trajectories, samples


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        begin = time.perf_counter()
        call()
        times.append(time.perf_counter() - begin)
    return min(times)


def brusselator(count: int, samples: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Times, states (samples, count, 2) and a control, of a system that set no default."""
    from scipy.integrate import odeint

    random, t = np.random.default_rng(0), np.linspace(0, 10, samples)
    omega, phase = random.uniform(0.5, 2, count), random.uniform(0, 6, count)

    def rate(y: np.ndarray, t: float) -> np.ndarray:
        (a, b), u = y.reshape(2, -1), 1 + 0.4 * np.sin(omega * t + phase)
        return np.concatenate([u - 3.2 * a + a * a * b, 2.2 * a - a * a * b])

    y = odeint(rate, random.uniform(0.5, 2.5, 2 * count), t, rtol=1e-10, atol=1e-12, ml=0, mu=0)
    return t, y.reshape(samples, 2, -1).swapaxes(1, 2), 1 + 0.4 * np.sin(np.outer(t, omega) + phase)


def commands() -> None:
    header("Command", "Seconds")
    for name in ("--help", "list"):
        row(name, min(command(name)[1] for _ in range(3)))
    results: dict[str, list[float]] = {}
    for count, samples in SIZES.values():
        t, y, u = brusselator(count, samples)
        columns = {"run": np.arange(count), "t": t[:, None], "a": y[..., 0], "b": y[..., 1], "u": u}
        path = WORK / "runs.csv"
        table = {name: np.broadcast_to(x, u.shape).T.ravel() for name, x in columns.items()}
        pd.DataFrame(table).to_csv(path, index=False, float_format="%.9g")
        data = ("--data.path", path)
        options = (
            *data,
            "--data.time",
            "t",
            "--data.states",
            "[a,b]",
            "--data.controls",
            "u",
            "--data.trajectory",
            "run",
        )
        fitted = fit("fnode/file", *options)
        saved = ("--ckpt_path", fitted.checkpoint)
        runs = {
            "validate": ("validate", *saved),
            "test": ("test", *saved, *data),
            "predict": (
                "predict",
                *saved,
                *data,
                "--data.context",
                1,
                "--output",
                WORK / "out.csv",
            ),
            "export, ONNX": ("export", *saved, "--output", WORK / "field.onnx"),
            "export, NumPy": ("export", *saved, "--output", WORK / "model.py"),
            "export, torch": ("export", *saved, "--output", WORK / "field.pt2"),
        }
        times = {"fit, FNODE": fitted.seconds, "fit, NeuralFDE": fit("fde/file", *options).seconds}
        for name, value in (
            times | {name: command(*args)[1] for name, args in runs.items()}
        ).items():
            results.setdefault(name, []).append(value)
    header("Command, seconds", *SIZES)
    for name, values in results.items():
        row(name, *values)


def python() -> None:
    results: dict[str, list[float]] = {}
    for count, samples in SIZES.values():
        for name, call in _calls(*brusselator(count, samples)).items():
            results.setdefault(name, []).append(seconds(call, 1 if count > 100 else 2))
    header("Call, seconds", *SIZES)
    for name, values in results.items():
        row(name, *values)


def _calls(t: np.ndarray, y: np.ndarray, u: np.ndarray) -> dict[str, Callable[[], object]]:
    model, path, states = fieldfit.fit(t, y, u), WORK / "model.ckpt", torch.tensor(y)
    return {
        "fit": lambda: fieldfit.fit(t, y, u),
        "save": lambda: model.save(path),
        "load": lambda: fieldfit.load(path),
        "simulate": lambda: model.simulate(y[0], t, controls=u),
        "simulate, a function as control": lambda: model.simulate(
            y[0], t, lambda t: 1 + np.sin(t) / 3
        ),
        "simulate and backward, in the controls": lambda: (
            model.simulate(y[0], t, torch.tensor(u, requires_grad=True)).sum().backward()
        ),
        "fit, from a fitted model": lambda: fieldfit.fit(t, y, u, model=model),
        "linearise": lambda: model.linearise(y[0, 0], 1.0),
        "sympy": model.sympy,
        "export, ONNX": lambda: fieldfit.export(model, WORK / "field.onnx"),
        "export, NumPy": lambda: fieldfit.export(model, WORK / "model.py"),
        "time_derivative": lambda: time_derivative(states, t),
        "space_derivative": lambda: space_derivative(states.movedim(0, -1), [1.0], [2]),
        "fdeint": lambda: fdeint(lambda t, y: -y * y, states[0], t, 0.7, batch_dims=1),
    }


def simulate() -> None:
    """One trajectory under sampled controls, each with its default accuracy."""
    import pysindy as ps

    warnings.filterwarnings("ignore", module="pysindy")
    data = OrdinaryData("cubic2d", 20).observed()
    cubic = (data.times[0], data.states.transpose(0, 1), data.control(data.times).transpose(0, 1))
    FORCED["friction"].save(WORK / "runs.csv", 20, 0)
    table = pd.read_csv(WORK / "runs.csv").to_numpy().reshape(20, -1, 5).swapaxes(0, 1)
    friction = (table[:, 0, 1] * 1e4, table[..., 2:4] / 1e5, table[..., 4:])
    t, y, u = brusselator(20, 1000)
    cases = {
        "2-D cubic": cubic,
        "Brusselator": (t, y, u[..., None]),
        "friction, a network": friction,
    }
    header("simulate", "ms", "PySINDy, ms", "×", "× PySINDy at rtol 1e-6", "RMSE", "PySINDy's")
    for name, arrays in cases.items():
        t, y, u = map(np.asarray, arrays)
        ours = fieldfit.fit(t, y[:, 1:], u[:, 1:])
        peer = ps.SINDy(ps.STLSQ(0.02), ps.PolynomialLibrary(3), ps.FiniteDifference(6))
        peer.fit([*y.swapaxes(0, 1)[1:]], [t] * 19, u=[*u.swapaxes(0, 1)[1:]])
        row(name, *_race(ours, peer, t, y[:, 0], u[:, 0]))


def _race(ours: object, peer: object, t: np.ndarray, y: np.ndarray, u: np.ndarray) -> list[float]:
    loose = {"method": "LSODA", "rtol": 1e-6, "atol": 1e-8}
    own, other = (lambda: ours.simulate(y[0], t, u)), (lambda: peer.simulate(y[0], t, u))
    mine, theirs = seconds(own, 3), seconds(other)
    quick = seconds(lambda: peer.simulate(y[0], t, u, integrator_kws=loose))
    errors = [float(np.sqrt(np.mean((x - y[: len(x)]) ** 2))) for x in (own(), other())]
    return [1e3 * mine, 1e3 * theirs, theirs / mine, quick / mine, *errors]


if __name__ == "__main__":
    tables = {table.__name__: table for table in (commands, python, simulate)}
    for name in sys.argv[1:] or tables:
        tables[name]()
