"""Default fits of measured and simulated plants, beside tuned ARX, jax-sysid and SysIdentPy.

python benchmarks/machines.py [PLANT ...] --data FOLDER [--peers PYTHON] [--seeds 3] [--show]

A plant is a measured one, `friction`, or `random-K`; `random` stands for the 30 from 100 on.
The error is the RMSE of a free run over each test record, after its history. The seconds are
those of fitting and tuning, without the imports.
"""

import argparse
import pickle
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import plants
from baselines import arx
from harness import WORK, header, row
from plants import Plant, Run

from lightning_modules import FNODE, fit
from solvers import SolverError

RANDOM = [f"random-{seed}" for seed in range(100, 130)]
PEERS = ("jax-sysid", "SysIdentPy")


class Result(NamedTuple):
    errors: list[float]
    seconds: float
    remark: str = ""


class Even(NamedTuple):
    """A test record at the step of training, which a model in discrete time needs."""

    t: np.ndarray
    history: np.ndarray
    u: np.ndarray


def plant_of(name: str, folder: Path) -> Plant:
    if name.startswith("random-"):
        return plants.random_plant(int(name.removeprefix("random-")))
    return plants.friction() if name == "friction" else plants.measured(name, folder)


def rmse(predicted: np.ndarray, test: Run, history: int) -> float:
    truth = test.y if test.clean is None else test.clean
    return float(np.sqrt(np.square(predicted[history:] - truth[history:]).mean()))


def _interpolated(new: np.ndarray, old: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.interp(new, old, column) for column in values.T])


def even_tests(plant: Plant) -> list[Even]:
    step = np.median(np.diff(plant.train.t))
    found = []
    for test in plant.tests:
        even = np.allclose(np.diff(test.t), step, rtol=0.05)
        t = test.t if even else np.arange(test.t[0], test.t[-1] + step, step)
        history = _interpolated(t[t <= test.t[plant.history - 1]], test.t, test.y)
        found.append(Even(t, history, test.u[test.t.searchsorted(t, "right") - 1]))
    return found


def scored(plant: Plant, paths: list[np.ndarray]) -> list[float]:
    """The errors of the runs that follow each of `even_tests`' histories."""
    return [
        rmse(_interpolated(test.t, even.t, np.vstack([even.history, path])), test, plant.history)
        for test, even, path in zip(plant.tests, even_tests(plant), paths, strict=True)
    ]


def by_arx(plant: Plant) -> Result:
    begin = time.perf_counter()
    models = [arx.tuned(column, plant.train.u) for column in plant.train.y.T]
    seconds = time.perf_counter() - begin
    paths = [
        np.column_stack([arx.free_run(m, y, u) for m, y in zip(models, history.T, strict=True)])
        for _, history, u in even_tests(plant)
    ]
    return Result(scored(plant, paths), seconds)


def by_peer(plant: Plant, peer: str, python: Path) -> Result:
    source, target = WORK / "plant.pickle", WORK / "result.pickle"
    tests = [(history.tolist(), u.tolist()) for _, history, u in even_tests(plant)]
    source.write_bytes(pickle.dumps((plant.train.y.tolist(), plant.train.u.tolist(), tests)))
    script = Path(arx.__file__).with_name("sysid.py")
    subprocess.run([python, script, peer, source, target], check=True, stdout=subprocess.DEVNULL)
    seconds, alone, setting, paths = pickle.loads(target.read_bytes())
    return Result(scored(plant, paths), seconds, f"{peer} took {setting}, alone in {alone:.2g} s.")


def by_fieldfit(plant: Plant, seed: int, show: bool, equations: str | None = None) -> Result:
    begin = time.perf_counter()
    fitted = fit(*plant.train[:3], seed=seed, model=FNODE(equations=equations))
    seconds = time.perf_counter() - begin
    if show:
        print(fitted.summary()[:2500])
    errors = []
    for test in plant.tests:
        try:
            path = fitted.simulate(None, test.t, test.u, history=test.y[: plant.history])
        except SolverError:
            path = np.full_like(test.y, np.inf)
        errors.append(rmse(path, test, plant.history))
    return Result(errors, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", default=[*plants.MEASURED, "friction", "random"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of the measured files")
    parser.add_argument("--peers", type=Path, help="a Python that has jax-sysid and sysidentpy")
    parser.add_argument("--seeds", type=int, default=1, help="the median over this many is given")
    parser.add_argument("--show", action="store_true", help="print each fit's summary")
    args = parser.parse_args()
    peers = PEERS if args.peers else ()
    header("Plant: error, seconds", "fieldfit", "Tuned ARX", *peers, "")
    ratios = []
    for name in (each for word in args.plants for each in (RANDOM if word == "random" else [word])):
        plant = plant_of(name, args.data)
        own = [by_fieldfit(plant, seed, args.show) for seed in range(args.seeds)]
        results = [
            Result(np.median([each.errors for each in own], 0), np.mean([x.seconds for x in own])),
            by_arx(plant),
            *(by_peer(plant, peer, args.peers) for peer in peers),
        ]
        cells = (
            " / ".join(f"{error:.3g}" for error in each.errors) + f", {each.seconds:.3g}"
            for each in results
        )
        row(name, *cells, " ".join(each.remark for each in results).strip())
        ratios += [results[0].errors[0] / results[1].errors[0]] * name.startswith("random-")
        if name == "friction":
            row("friction, true form", *by_fieldfit(plant, 0, args.show, plants.TRUE_FORM).errors)
    if ratios:
        mean = np.exp(np.log(ratios).mean())
        print(
            f"\nRandom plants over ARX: {mean:.2f} in the geometric mean, at most {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
