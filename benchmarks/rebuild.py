"""This checkout beside an older one, and the kernel beside diffrax and a loop written by hand.

git archive 9ff8588 --prefix old/ | tar -x -C /tmp
python benchmarks/rebuild.py [ROW ...] --old /tmp/old --data FOLDER

Every time is on the wall clock, in a process of its own. The rows of `simulate` and `predict` give
both checkouts the older one's checkpoint. Errors are shares of the variance.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import record
import rollouts
from harness import WORK, Fitted, command, fit, header, row
from scipy.integrate import solve_ivp

from lightning_modules import load

NEW = Path(__file__).resolve().parents[1]
COLUMNS = ("--data.time", "t", "--data.states", "[x,v]", "--data.controls", "u")
# Prints the least seconds of some calls of `simulate`, after a short one, and the error.
SIMULATE = """
import json, sys, timeit
import numpy as np
from lightning_modules import load

model, given, repeats = load(sys.argv[1]), np.load(sys.argv[2]), int(sys.argv[3])
t, y, u, known, found = given["t"], given["y"], given["u"], int(given["known"]), []
model.simulate(None, t[: known + 2], u[: known + 2], history=y[:known])
call = lambda: found.append(model.simulate(None, t, u, history=y[:known]))
seconds = min(timeit.repeat(call, number=1, repeat=repeats))
print(json.dumps([seconds, np.mean((found[0] - y)[known:] ** 2 / y.var(0))]))
"""
# The seconds and the error, in a checkout.
Measure = Callable[[Path], tuple[float, float]]


def oscillator(runs: int, samples: int, seed: int) -> pd.DataFrame:
    """A forced Duffing oscillator."""
    random = np.random.default_rng(seed)
    t = np.arange(samples) / 20
    omega = random.uniform(0.5, 2.5, (runs, 3))
    phase = random.uniform(0, 6, (runs, 3))

    def force(t: float) -> np.ndarray:
        return np.sin(omega * t + phase).sum(1) / 2

    def rate(t: float, y: np.ndarray) -> np.ndarray:
        x, v = y.reshape(2, -1)
        return np.concatenate([v, force(t) - x - 0.4 * v - 0.5 * x**3])

    start = random.uniform(-1.5, 1.5, 2 * runs)
    paths = solve_ivp(rate, t[[0, -1]], start, "DOP853", t, rtol=1e-11, atol=1e-12).y
    x, v = paths.reshape(2, -1)
    u = np.stack([*map(force, t)], 1).ravel()
    run = np.repeat(range(runs), samples)
    return pd.DataFrame({"run": run, "t": np.tile(t, runs), "x": x, "v": v, "u": u})


def small_case() -> record.Case:
    oscillator(3, 200, 0).to_csv(WORK / "small.csv", index=False)
    oscillator(3, 200, 1).to_csv(WORK / "other.csv", index=False)
    given = ("fnode/file", "--data.path", WORK / "small.csv", *COLUMNS, "--data.trajectory", "run")
    return given, ("--data.path", WORK / "other.csv")


def wrong_terms(lorenz96: Fitted) -> int:
    found = load(lorenz96.checkpoint).sympy()
    x = [equation.lhs.expr for equation in found]
    wrong = 0
    for k, equation in enumerate(found):
        true = {1, x[k], x[k - 1] * x[k - 2], x[k - 1] * x[(k + 1) % len(x)]}
        wrong += len({*equation.rhs.expand().as_coefficients_dict()} ^ true)
    return wrong


class Rows:
    def __init__(self, old: Path, data: Path) -> None:
        self.old = old
        self.data = data
        self.cases = record.cases(data) | {"small": small_case}
        self.fitted = cache(self._fitted)

    def _fitted(self, name: str, checkout: Path) -> tuple[Fitted, float]:
        given, test = self.cases[name]()
        fits = [fit(*given, PYTHONPATH=checkout) for _ in range(3 if name == "small" else 1)]
        fitted = min(fits, key=lambda each: each.seconds)
        output = WORK / "metrics.json"
        saved = ("--ckpt_path", fitted.checkpoint, "--output", output)
        command("test", *saved, *test, PYTHONPATH=checkout)
        return fitted, json.loads(output.read_text())["test/relative_mse"]

    def fit(self, name: str) -> Measure:
        def measure(checkout: Path) -> tuple[float, float]:
            fitted, error = self.fitted(name, checkout)
            return fitted.seconds, error

        return measure

    def _simulate(self, name: str, repeats: int, **arrays: object) -> Measure:
        np.savez(WORK / "given.npz", **arrays)
        words = (self.fitted(name, self.old)[0].checkpoint, WORK / "given.npz", str(repeats))
        return lambda checkout: json.loads(
            subprocess.check_output(
                [sys.executable, "-P", "-c", SIMULATE, *words],
                env=os.environ | {"PYTHONPATH": str(checkout)},
            )
        )

    def oscillator(self, samples: int, repeats: int) -> Measure:
        frame = oscillator(1, samples, 2)
        return self._simulate("small", repeats, t=frame.t, y=frame[["x", "v"]], u=frame.u, known=1)

    def arrow(self) -> Measure:
        frame = pd.read_csv(self.data / "silverbox.csv")[100:40575]
        t = np.arange(len(frame)) * 0.0016384
        return self._simulate("silverbox", 1, t=t, y=frame[["V2"]], u=frame.V1, known=50)

    def predict(self) -> Measure:
        truth = oscillator(1000, 1000, 3)
        output = WORK / "filled.csv"
        truth.to_csv(WORK / "many.csv", index=False, float_format="%.9g")
        given = ("--ckpt_path", self.fitted("small", self.old)[0].checkpoint, "--output", output)
        given += ("--data.path", WORK / "many.csv", "--data.context", 1)

        def measure(checkout: Path) -> tuple[float, float]:
            seconds = command("predict", *given, PYTHONPATH=checkout)[1]
            misses = (pd.read_csv(output) - truth)[["x", "v"]]
            return seconds, float((misses**2 / truth[["x", "v"]].var()).mean(axis=None))

        return measure

    def table(self) -> dict[str, tuple[str, Callable[[], Measure]]]:
        """Each row's goal, and what prepares it."""
        return {
            "simulate-40000": ("100", partial(self.oscillator, 40_000, 1)),
            "simulate-arrow": ("15", self.arrow),
            "simulate-60": ("20", partial(self.oscillator, 60, 20)),
            "fit-silverbox": ("4", partial(self.fit, "silverbox")),
            "fit-uneven-hidden": ("5", partial(self.fit, "uneven-hidden")),
            "fit-64-states": ("5", partial(self.fit, "64-states")),
            "fit-lorenz96": ("the 80 true terms in 20 s", partial(self.fit, "lorenz96")),
            "predict": ("2", self.predict),
            "fit-small": ("0.8", partial(self.fit, "small")),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="of the table, or peers; by default all")
    parser.add_argument("--old", type=Path, required=True, help="the older checkout")
    parser.add_argument("--data", type=Path, required=True, help="the folder of the measured files")
    args = parser.parse_args()
    rows = Rows(args.old.resolve(), args.data)
    table = rows.table()
    if unknown := {*args.rows} - {*table, "peers"}:
        parser.error(f"{', '.join(unknown)}: the rows are {', '.join(table)} and peers")
    rollouts.ours()()  # so that no row pays for compiling
    header("Work", "Then, s", "Now, s", "Faster by", "Goal", "Error then", "Error now")
    for name, (goal, prepare) in table.items():
        if name in (args.rows or table):
            (then, old_error), (now, error) = map(prepare(), (rows.old, NEW))
            if name == "fit-lorenz96":
                goal += f"; {wrong_terms(rows.fitted('lorenz96', NEW)[0])} are missing or false"
            row(name, then, now, then / now, goal, old_error, error)
    if "peers" in (args.rows or ["peers"]):
        rollouts.main()


if __name__ == "__main__":
    main()
