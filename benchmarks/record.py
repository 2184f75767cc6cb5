"""The stages, equations, errors and times of varied fits, to hold a change against.

python benchmarks/record.py [CASE ...] --data FOLDER [--output record.json] [--against older.json]

It measures the checkout that PYTHONPATH names, or else the installed one.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import WORK, fit, header, row
from scipy.integrate import solve_ivp
from systems import COLUMNS, FORCED

# The options of `fit`, and those of `test`.
Case = tuple[tuple, tuple]


def _files(train: pd.DataFrame, new: pd.DataFrame, states: list[str], *test: object) -> Case:
    train.to_csv(WORK / "train.csv", index=False)
    new.to_csv(WORK / "new.csv", index=False)
    columns = ("--data.time", "t", "--data.trajectory", "run", "--data.states", str(states))
    columns += ("--data.controls", "u") if "u" in train else ()
    given = ("fnode/file", "--data.path", WORK / "train.csv", *columns)
    return given, ("--data.path", WORK / "new.csv", *test)


def _runs(rate: Callable, starts: np.ndarray, t: np.ndarray, noise: float) -> pd.DataFrame:
    paths = np.stack([solve_ivp(rate, t[[0, -1]], y0, "DOP853", t, rtol=1e-9).y.T for y0 in starts])
    paths += noise * paths.std() * np.random.default_rng(0).standard_normal(paths.shape)
    frame = pd.DataFrame(paths.reshape(-1, starts.shape[1])).add_prefix("x")
    return frame.assign(t=np.tile(t, len(starts)), run=np.repeat(range(len(starts)), len(t)))


def lorenz96() -> Case:
    def rate(t: float, x: np.ndarray) -> np.ndarray:
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8

    starts = 2 + 3.5 * np.random.default_rng(1).standard_normal((8, 20))
    train = _runs(rate, starts[:4], np.arange(500) * 0.01, 0.01)
    new = _runs(rate, starts[4:], np.arange(100) * 0.01, 0)
    return _files(train, new, [f"x{k}" for k in range(20)])


def many_states() -> Case:
    """A chain of 32 damped masses."""

    def rate(t: float, y: np.ndarray) -> np.ndarray:
        x, v = np.pad(y[:32], 1), y[32:]
        return np.concatenate([v, np.diff(x, 2) - y[:32] - 0.1 * v])

    starts, t = np.random.default_rng(2).standard_normal((12, 64)), np.arange(300) * 0.05
    train, new = _runs(rate, starts[:8], t, 0.02), _runs(rate, starts[8:], t, 0)
    return _files(train, new, [f"x{k}" for k in range(64)])


def uneven_hidden() -> Case:
    """A forced Duffing oscillator's position alone, at random times, with 2 % of noise."""

    def table(runs: range, noise: float) -> pd.DataFrame:
        frames = []
        for run in runs:
            random = np.random.default_rng(run)
            u, t = FORCED["pendulum"].control(random), np.sort(random.uniform(0, 60, 1000))

            def rate(t: float, y: np.ndarray, u: Callable = u) -> list[float]:
                return [y[1], u(t) - y[0] - 0.4 * y[1] - 0.5 * y[0] ** 3]

            x = solve_ivp(rate, (0, 60), random.uniform(-1, 1, 2), "DOP853", t, rtol=1e-9).y[0]
            x += noise * x.std() * random.standard_normal(len(t))
            frames.append(pd.DataFrame({"run": run, "t": t, "x": x, "u": u(t)}))
        return pd.concat(frames)

    return _files(table(range(6), 0.02), table(range(6, 9), 0), ["x"], "--data.context", 50)


def forced(name: str, noise: float = 0.0, alpha: float = 1.0) -> Case:
    FORCED[name].save(WORK / "train.csv", 30 if alpha == 1 else 8, 14, noise, alpha)
    FORCED[name].save(WORK / "new.csv", 20 if alpha == 1 else 4, 15, 0.0, alpha)
    config = "fnode/file" if alpha == 1 else "fde/file"
    return (config, "--data.path", WORK / "train.csv", *COLUMNS), ("--data.path", WORK / "new.csv")


def cases(folder: Path) -> dict[str, Callable[[], Case]]:
    def plain(words: str, test: str = "") -> Callable[[], Case]:
        return lambda: tuple(tuple(each.format(folder).split()) for each in (words, test))

    silverbox = "--data.path {0}/silverbox.csv --data.dt 0.0016384 --data.states V2"
    silverbox += " --data.controls V1 --data.rows"
    held_out = " --data.split [0.64,0.16,0.2]"
    return {
        "cubic": plain("fnode/cubic2d"),
        "sparse": plain("fnode/cubic2d --data.samples 51"),
        "noisy": plain("fnode/cubic2d --data.noise 0.05"),
        "gaps": plain(
            "fnode/cubic2d --data.samples 200 --data.random_times true --data.missing 0.1"
        ),
        "mlp": plain("fnode/cubic2d --model.field mlp"),
        "lorenz": plain("fnode/lorenz"),
        **{name: partial(forced, name) for name in FORCED},
        **{f"noisy-{name}": partial(forced, name, 0.05) for name in FORCED},
        "lynx": plain(
            "fnode/file --data.path {0}/lynx-hare.csv --data.time Year --data.states [Lynx,Hare]"
        ),
        "cascaded-tanks": plain(
            "fnode/file --data.path {0}/cascaded-tanks.csv --data.dt 4 --data.states yEst "
            "--data.controls uEst",
            "--data.path {0}/cascaded-tanks.csv --data.states yVal --data.controls uVal "
            "--data.context 50",
        ),
        "drone": plain(
            "fnode/file --data.path {0}/drone.csv --data.time tempo_ms --data.states angulo_deg "
            "--data.controls u_pct" + held_out
        ),
        "kdv": plain("fnode/kdv", "--data.test_trajectories 6"),
        "noisy-ks": plain(
            "fnode/ks --data.trajectories 10 --data.noise 0.05", "--data.test_trajectories 6"
        ),
        "relaxation": plain("fde/ro"),
        "noisy-growth": plain("fde/pg --data.alpha 0.5 --data.noise 0.01"),
        "fractional-mlp": plain("fde/sd --model.field mlp"),
        "fractional-friction": partial(forced, "friction", 0.0, 0.4),
        "silverbox": plain(
            f"fnode/file {silverbox} 40650:105712", f"{silverbox} 105712:127400 --data.context 50"
        ),
        "uneven-hidden": uneven_hidden,
        "64-states": many_states,
        "lorenz96": lorenz96,
    }


def measure(case: Case, fresh: bool) -> dict:
    fitted = fit(*case[0], fresh=fresh)
    error = fitted.test(*case[1])["test/relative_mse"]
    return {"seconds": fitted.seconds, "error": error, "summary": fitted.summary}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--data", type=Path, required=True, help="the folder of the measured files")
    parser.add_argument("--output", type=Path, help="a file for the record")
    parser.add_argument("--against", type=Path, help="an older record, to print beside this one")
    parser.add_argument("--show", action="store_true", help="print each fit's summary")
    parser.add_argument("--inside", action="store_true", help="fit in this process")
    args = parser.parse_args()
    known, record = cases(args.data), {}
    older = json.loads(args.against.read_text()) if args.against else {}
    header("Case", "Test MSE / variance", "Before", "Seconds", "Before")
    for name in args.cases or known:
        record[name], then = measure(known[name](), not args.inside), older.get(name, {})
        row(name, *(x.get(key, "") for key in ("error", "seconds") for x in (record[name], then)))
        if args.show:
            print(record[name]["summary"][:1500], flush=True)
        if args.output:
            args.output.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
