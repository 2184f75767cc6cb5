"""Fields with walls, sparse sensors, and snapshots that are far apart.

python benchmarks/fields.py [ROW ...] [--data FOLDER]

The rows are rod, reaction, plate, channel and sensors; burgers and kdv; and with the folder,
soil and apebench. The simulated ones are solved here, by finite volumes or by SciPy.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import header, row
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

from lightning_modules import FNODE, fit

# (a, b, c) in  a u + b u_n = c,  at the low and the high wall. None is periodic.
Walls = tuple[tuple[float, float, float], tuple[float, float, float]] | None
NO_FLUX = (0.0, 1.0, 0.0)


class Problem(NamedTuple):
    """u_t = diffusion · Δu − velocity · u_x + reaction(u),  on the unit interval or square."""

    diffusion: float
    velocity: float
    reaction: Callable[[np.ndarray], np.ndarray]
    walls: list[Walls]
    points: list[np.ndarray]


def centres(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


PROBLEMS = {
    "rod": Problem(
        0.05, 0.3, np.zeros_like, [((1, 0, 1), (2, 1, 0.5))], [np.linspace(0, 1, 48) ** 1.4]
    ),
    "reaction": Problem(0.02, 0, lambda u: np.sin(3 * u), [(NO_FLUX, (1, 0, 0))], [centres(64)]),
    "plate": Problem(0.01, 0, lambda u: u - u**3, [(NO_FLUX, NO_FLUX)] * 2, [centres(32)] * 2),
    "channel": Problem(
        0.02,
        0.5,
        np.zeros_like,
        [None, ((1, 0, 0), (3, 1, 0))],
        [np.arange(24) / 24, np.linspace(0, 1, 25)],
    ),
    "sensors": Problem(0.05, 0, lambda u: -0.5 * u, [((1, 0, 1), NO_FLUX)], [np.linspace(0, 1, 7)]),
}


def with_ghosts(u: np.ndarray, axis: int, walls: Walls) -> np.ndarray:
    """With a cell beyond each end, and with this axis first."""
    u = np.moveaxis(u, axis, 0)
    if walls is None:
        return np.concatenate([u[-1:], u, u[:1]])
    low, high = (
        (c - edge * (a / 2 - b * len(u))) / (a / 2 + b * len(u))
        for (a, b, c), edge in zip(walls, (u[:1], u[-1:]), strict=True)
    )
    return np.concatenate([low, u, high])


def solved(problem: Problem, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The times, and (times, runs, *points). A run begins once its walls have taken hold."""
    random = np.random.default_rng(seed)
    axes = len(problem.points)
    cells = 320 if axes == 1 else 96
    x = centres(cells)
    u = random.standard_normal((count, *[5] * axes)) / axes
    for walls in problem.walls:
        k = np.arange(5)[:, None]
        waves = np.cos(np.pi * k * (x if walls else 2 * x * (k < 3)) + k) / (1 + k / 2)
        u = np.tensordot(u, waves, (1, 0))

    def rate(_: float, flat: np.ndarray) -> np.ndarray:
        field = flat.reshape(u.shape)
        total = problem.reaction(field)
        for axis, walls in enumerate(problem.walls, 1):
            v = with_ghosts(field, axis, walls)
            change = problem.diffusion * cells**2 * (v[2:] - 2 * v[1:-1] + v[:-2])
            change -= (axis == 1) * problem.velocity * cells / 2 * (v[2:] - v[:-2])
            total += np.moveaxis(change, 0, axis)
        return total.ravel()

    t = np.linspace(0, 2, 61)
    options = {"method": "LSODA", "lband": 1, "uband": 1} if axes == 1 else {"method": "RK23"}
    found = solve_ivp(rate, (-0.2, 2), u.ravel(), t_eval=t, rtol=1e-8, atol=1e-8, **options)
    fields = found.y.T.reshape(len(t), *u.shape)
    for axis, points in enumerate(problem.points, 2):
        fields = CubicSpline(x, fields, axis)(points)
    return t, fields


def timed(*args: object, **options: object) -> tuple[FNODE, float, str]:
    """The model, the CPU seconds of its fit, and its equation and walls."""
    begin = time.process_time()
    model = fit(*args, **options)
    seconds = time.process_time() - begin
    system = model.fitted.system
    walls = [line.split(" (--")[0] for line in system.domain.lines(system.states)[:-1]]
    return model, seconds, "; ".join([model.equation, *walls])


def walls(name: str) -> None:
    problem = PROBLEMS[name]
    t, fields = solved(problem, 9, 0)
    train, new = fields[:, :6], fields[:, 6:]
    for noise in (0.0, 0.02):
        noisy = train + noise * train.std() * np.random.default_rng(1).standard_normal(train.shape)
        space = dict(zip("xy", problem.points, strict=False))
        model, seconds, text = timed(t, noisy, space=space, names=["u"])
        error = np.linalg.norm(model.simulate(new[0], t) - new) / np.linalg.norm(new)
        row(f"{name}, noise {noise:.0%}", "relative L2", float(error), seconds, text)


def periodic_runs(name: str, step: float, snapshots: int) -> tuple[np.ndarray, ...]:
    """Burgers's or the KdV equation, with an integrating factor, on twice the saved points."""
    length = 2 * np.pi if name == "burgers" else 20.0
    x = np.arange(256) * length / 256
    k = 2 * np.pi / length * np.arange(129)
    linear, speed = (-0.05 * k**2, 1) if name == "burgers" else (1j * k**3, 6)
    spectrum = np.zeros((6, 129), complex)
    spectrum[:, :4] = np.random.default_rng(0).standard_normal((6, 4, 2)) @ [30, 30j]
    pieces = int(np.ceil(step / 1e-3))
    h = step / pieces
    half = np.exp(h / 2 * linear)

    def rest(s: np.ndarray) -> np.ndarray:
        return -0.5j * h * speed * k * (k <= k[85]) * np.fft.rfft(np.fft.irfft(s) ** 2)

    fields = []
    for _ in range(snapshots):
        fields.append(np.fft.irfft(spectrum)[:, ::2])
        for _ in range(pieces):
            a = rest(spectrum)
            b = rest(half * (spectrum + a / 2))
            c = rest(half * spectrum + b / 2)
            d = rest(half * (half * spectrum + c))
            spectrum = half * (half * (spectrum + a / 6) + (b + c) / 3) + d / 6
    return step * np.arange(snapshots), np.stack(fields), x[::2]


def far_apart(name: str, steps: tuple[float, ...] = (0.05, 0.2, 1.0, 2.0)) -> None:
    truth = [-1, 0.05] if name == "burgers" else [-6, -1]
    for step in steps:
        t, fields, x = periodic_runs(name, step, max(8, round(4 / step)))
        model, seconds, text = timed(t, fields, space={"x": x}, names=["u"])
        values = sorted(model.fitted.terms.values())
        right = len(values) == 2 and not model.fitted.networks
        off = 100 * float(abs(np.divide(values, truth) - 1).max()) if right else "other terms"
        row(f"{name}, step {step:g}", "worst coefficient, % off", off, seconds, text)


def soil(folder: Path) -> None:
    table = pd.read_csv(folder / "soil-temperature.csv", index_col=0)
    train, test = (
        table.loc[a:b].to_numpy() for a, b in ((20150408, 20160413), (20140425, 20150406))
    )
    space = {"z": np.array([5.0, 10, 20, 50, 100])}
    model, seconds, text = timed(np.arange(len(train)), train, space=space, names=["T"])
    given = test.copy()
    given[1:, 1:-1] = np.nan
    errors = (model.simulate(None, np.arange(len(test)), history=given) - test)[1:, 1:-1]
    row("soil", "RMSE of the inner depths, °C", float(np.sqrt(np.mean(errors**2))), seconds, text)


def apebench(folder: Path) -> None:
    train, test = (np.load(folder / f"apebench-ks-{part}.npz") for part in ("train", "test"))
    space = {"x": train["x"]}
    model, seconds, text = timed(train["t"], train["u"].swapaxes(0, 1), space=space, names=["u"])
    truth = test["u"].swapaxes(0, 1)
    errors = np.linalg.norm(model.simulate(truth[0], test["t"]) - truth, axis=-1)
    shares = (errors / np.linalg.norm(truth, axis=-1)).mean(1)[1:]
    row("apebench", "its score", float(np.exp(np.log(shares).mean())), seconds, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*PROBLEMS, "burgers", "kdv"])
    parser.add_argument("--data", type=Path, help="the folder of the soil and APEBench files")
    args = parser.parse_args()
    header("Case", "Measure", "Result", "CPU seconds", "Model")
    for name in args.rows:
        if name in ("soil", "apebench"):
            {"soil": soil, "apebench": apebench}[name](args.data)
        else:
            walls(name) if name in PROBLEMS else far_apart(name)


if __name__ == "__main__":
    main()
