"""Default fits of measured and simulated plants, beside a tuned ARX model.

python benchmarks/machines.py [PLANT ...] --data FOLDER [--seeds 3] [--show]

A plant is a measured one, `friction`, or `random-K`; `random` stands for the 30 from 100 on.
The error is the RMSE of a free run over each test record, after its history. The seconds are of
CPU time in this process, without the imports.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import plants
from baselines import arx
from harness import header, row
from plants import Plant, Run

from lightning_modules import FNODE, fit

RANDOM = [f"random-{seed}" for seed in range(100, 130)]


def plant_of(name: str, folder: Path) -> Plant:
    if name.startswith("random-"):
        return plants.random_plant(int(name.removeprefix("random-")))
    return plants.friction() if name == "friction" else plants.measured(name, folder)


def rmse(predicted: np.ndarray, test: Run, history: int) -> float:
    truth = test.y if test.clean is None else test.clean
    return float(np.sqrt(np.square(predicted[history:] - truth[history:]).mean()))


def by_arx(plant: Plant) -> list[float]:
    """A test record with another step is interpolated to the one of training."""
    train = plant.train
    errors = []
    models = [arx.tuned(column, train.u) for column in train.y.T]
    for test in plant.tests:
        step = np.median(np.diff(train.t))
        even = np.allclose(np.diff(test.t), step, rtol=0.05)
        t = test.t if even else np.arange(test.t[0], test.t[-1] + step, step)
        u = test.u[test.t.searchsorted(t, "right") - 1]
        columns = []
        for model, y in zip(models, test.y.T, strict=True):
            known = np.interp(t[t <= test.t[plant.history - 1]], test.t, y)
            columns.append(np.interp(test.t, t, np.append(known, arx.free_run(model, known, u))))
        errors.append(rmse(np.column_stack(columns), test, plant.history))
    return errors


def by_fieldfit(plant: Plant, seed: int, show: bool, equations: str | None = None) -> list[float]:
    fitted = fit(*plant.train[:3], seed=seed, model=FNODE(equations=equations))
    if show:
        print(fitted.summary()[:2500])
    paths = (
        fitted.simulate(None, test.t, test.u, history=test.y[: plant.history])
        for test in plant.tests
    )
    return [rmse(path, test, plant.history) for path, test in zip(paths, plant.tests, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", default=[*plants.MEASURED, "friction", "random"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of the measured files")
    parser.add_argument("--seeds", type=int, default=1, help="the median over this many is given")
    parser.add_argument("--show", action="store_true", help="print each fit's summary")
    args = parser.parse_args()
    header("Plant", "fieldfit", "Seconds", "Tuned ARX", "Ratio")
    ratios = []
    for name in (each for word in args.plants for each in (RANDOM if word == "random" else [word])):
        plant = plant_of(name, args.data)
        begin = time.process_time()
        errors = np.median([by_fieldfit(plant, seed, args.show) for seed in range(args.seeds)], 0)
        seconds = (time.process_time() - begin) / args.seeds
        for error, rival in zip(errors.tolist(), by_arx(plant), strict=True):
            row(name, error, seconds, rival, error / rival)
            ratios += [error / rival] * name.startswith("random-")
        if name == "friction":
            row("friction, true form", by_fieldfit(plant, 0, args.show, plants.TRUE_FORM)[0])
    if ratios:
        mean = np.exp(np.log(ratios).mean())
        print(
            f"\nRandom plants over ARX: {mean:.2f} in the geometric mean, at most {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
