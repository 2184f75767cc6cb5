"""How well NeuralFDE finds the order, and the Neural FDE paper's tables.

python benchmarks/order.py [clean] [mlp] [single] [noisy] [coverage] [forced] [measured] [paper]
    [--data FOLDER] [--seeds 3] [--cases 0 1 2]
"""

import argparse
import itertools
import re
import statistics
import time
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from harness import WORK, Fitted, command, fit, header, row
from systems import COLUMNS, FORCED

from datamodules import FractionalData

TESTS = ("reconstruction", "extrapolation", "completion")
# The paper's Tables 2, 5, 8 and 11, in the order of TESTS.
PAPER = {
    ("ro", 0.8): (3.72e-4, 1.43e-2, 3.85e-4),
    ("ro", 0.99): (3.95e-4, 6.36e-4, 1.12e-3),
    ("ro", 1.0): (8.80e-5, 2.36e-4, 1.06e-4),
    ("pg", 0.3): (1.58e-3, 2.97e-3, 1.96e-3),
    ("pg", 0.4): (4.03e-3, 7.36e-3, 5.01e-3),
    ("pg", 0.5): (1.99e-2, 2.45e-2, 2.06e-2),
    ("pg", 0.8): (1.69e-2, 1.62e-2, 1.77e-2),
    ("pg", 0.99): (1.32e-2, 8.97e-3, 1.45e-2),
    ("pg", 1.0): (1.15e-2, 7.84e-3, 1.30e-2),
    ("rc", 0.3): (1.04e-3, 1.70e-3, 1.21e-3),
    ("rc", 0.4): (2.83e-3, 6.39e-3, 3.32e-3),
    ("rc", 0.5): (8.08e-3, 2.11e-2, 9.22e-3),
    ("rc", 0.8): (4.31e-2, 4.54e-2, 4.47e-2),
    ("rc", 0.99): (3.77e-2, 2.97e-2, 3.79e-2),
    ("rc", 1.0): (3.35e-2, 2.73e-2, 3.42e-2),
    ("sd", 0.3): (8.78e-4, 4.73e-2, 4.55e-3),
    ("sd", 0.4): (2.17e-3, 3.44e-2, 7.90e-3),
    ("sd", 0.5): (1.47e-3, 3.77e-3, 1.42e-3),
    ("sd", 0.8): (3.35e-3, 4.21e-3, 2.66e-3),
    ("sd", 0.99): (8.07e-3, 9.00e-3, 7.06e-3),
    ("sd", 1.0): (1.35e-3, 1.86e-3, 9.62e-4),
}
CASES = list(itertools.product(("ro", "pg", "rc", "sd"), (0.3, 0.4, 0.5, 0.8, 0.99, 1.0)))


def picked(rows: Iterable, chosen: list[int] | None) -> list:
    return [each for place, each in enumerate(rows) if not chosen or place in chosen]


def run(system: str, alpha: float, *args: object, trajectories: int = 4, seed: int = 0) -> dict:
    """The metrics, with the three tests on the paper's scale: each test set's own maximum."""
    data = ("--data.alpha", alpha, "--data.trajectories", trajectories, "--data.seed", seed)
    begin = time.process_time()
    fitted = fit(
        f"fde/{system}",
        *args,
        *data,
        "--seed_everything",
        seed,
        "--trainer.logger",
        "false",
        fresh=False,
    )
    metrics = {"seconds": time.process_time() - begin} | fitted.test()
    scores = dict(re.findall(r"^  (start|joint) +(\S+)", fitted.summary, re.MULTILINE))
    if len(scores) == 2:
        metrics["joint"] = float(scores["joint"]) / float(scores["start"])
    source = FractionalData(system, alpha, trajectories, seed=seed)
    for test in source.test_sets()[1:]:
        rescale = (source.test_unit() / float(test.states.abs().max())) ** 2
        metrics[test.label] = metrics[f"test/{test.label}_mse"] * rescale
    return metrics


def sweep(title: str, chosen: list[int] | None, *args: object, trajectories: int = 4) -> None:
    header(
        title,
        "α",
        "Error in α",
        "Interval",
        "Smallest gain on the paper",
        "Joint stage over its start",
        "CPU seconds",
    )
    widths = []
    for system, alpha in picked(CASES, chosen):
        found = run(system, alpha, *args, trajectories=trajectories)
        cells = zip(PAPER.get((system, alpha), ()), TESTS, strict=False)
        gain = min((cell / found[test] for cell, test in cells), default="")
        interval = f"{found['alpha_low']:.4f} to {found['alpha_high']:.4f}"
        row(system, alpha, found["alpha"] - alpha, interval, gain, found["joint"], found["seconds"])
        widths.append(found["alpha_high"] - found["alpha_low"])
    print(f"Median width: {statistics.median(widths):.3g}")


def coverage(chosen: list[int] | None) -> None:
    """Forty noisy cases, each with its own seed. Every third has a single trajectory."""
    held = []
    for seed, (system, alpha) in picked(zip(range(1, 41), itertools.cycle(CASES)), chosen):
        found = run(
            system,
            alpha,
            "--data.noise",
            0.01,
            trajectories=1 if seed % 3 == seed // 24 else 4,
            seed=seed,
        )
        held.append(found["alpha_low"] <= alpha <= found["alpha_high"])
        if not held[-1]:
            print(
                f"missed: {system}, α = {alpha}, seed {seed}: "
                f"{found['alpha_low']:.4f} to {found['alpha_high']:.4f}"
            )
    print(f"The interval holds the true order in {sum(held)} of {len(held)} cases.")


def forced() -> None:
    header("System", "α", "Learnt", "MSE / variance, new starts", "Seconds")
    for (name, system), alpha in zip(FORCED.items(), (0.85, 0.6, 0.4, 1.0), strict=True):
        system.save(WORK / "train.csv", 8, seed=0, alpha=alpha)
        system.save(WORK / "new.csv", 6, seed=1, alpha=alpha)
        fitted = fit("fde/file", "--data.path", WORK / "train.csv", *COLUMNS)
        found = fitted.test("--data.path", WORK / "new.csv")
        row(name, alpha, f"{found['alpha']:.4f}", found["test/relative_mse"], fitted.seconds)


def measured(folder: Path) -> None:
    def hdpe(path: Path, *args: object) -> Fitted:
        return fit(
            "fde/file",
            "--data.path",
            path,
            "--data.time",
            "Time",
            "--data.states",
            "[1]",
            *args,
            fresh=False,
        )

    header("Case", "Result", "Seconds")
    path = folder / "hdpe-relaxation.csv"
    fitted = hdpe(path)
    row(
        "HDPE: mean relative error, %",
        100 * fitted.test()["test/mean_relative_error"],
        fitted.seconds,
    )
    fitted = hdpe(path, "--data.origin", 0, "--model.field", "linear", "--model.loss", "relative")
    row("HDPE, linear: α", f"{fitted.test()['alpha']:.4f}", fitted.seconds)
    table = pd.read_csv(path, sep="\t")
    table[::2].to_csv(WORK / "half.csv", index=False)
    fitted = hdpe(WORK / "half.csv", "--data.origin", 0)
    command(
        "predict",
        "--ckpt_path",
        fitted.checkpoint,
        "--data.path",
        path,
        "--data.context",
        1,
        "--output",
        WORK / "all.csv",
        fresh=False,
    )
    errors = pd.read_csv(WORK / "all.csv").iloc[1::2, 1] / table.iloc[1::2, 1] - 1
    row(
        "HDPE, every other row: mean relative error on the rest, %",
        100 * errors.abs().mean(),
        fitted.seconds,
    )
    columns = ("--data.time", 0, "--data.states", "[1]", "--data.controls", "[2]")
    epithelium = ("fde/file", "--data.path", folder / "epithelium-relaxation.csv", *columns)
    elements = ("--model.field", "linear", "--model.ordinary", "false")
    for name, *args in (
        ("whole",),
        ("before the unloading, linear elements", *elements, "--data.rows", ":938"),
    ):
        fitted = fit(*epithelium, *args, fresh=False)
        found = f"{1 - fitted.test()['test/relative_mse']:.4f}, by {fitted.equation}"
        row(f"Epithelium, {name}: R²", found, fitted.seconds)


def paper(seeds: int, chosen: list[int] | None) -> None:
    """One trajectory, as in the paper. Each cell is the mean MSE of the three tests, in order."""
    methods = {
        "NeuralODE": ("--model", "lightning_modules.NeuralODE", "--model.field", "mlp"),
        "paper/fde": ("--config", "paper/fde"),
        "default": (),
    }
    header("System", "α", "The paper", *methods, "α of paper/fde", "α of the default")
    for (system, alpha), published in picked(PAPER.items(), chosen):
        runs = [
            [run(system, alpha, *args, trajectories=1, seed=s) for s in range(seeds)]
            for args in methods.values()
        ]
        means = [
            published,
            *([statistics.mean(r[test] for r in each) for test in TESTS] for each in runs),
        ]
        orders = [f"{statistics.mean(r['alpha'] for r in each):.3f}" for each in runs[1:]]
        row(
            system,
            alpha,
            *(" / ".join(f"{value:.0e}" for value in mean) for mean in means),
            *orders,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="*", default=["clean", "mlp", "single", "noisy", "coverage", "forced"]
    )
    parser.add_argument("--data", type=Path, help="the folder of the measured files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cases", type=int, nargs="*", help="only these rows of the paper's cases")
    args = parser.parse_args()
    tables = {
        "clean": lambda: sweep("4 clean trajectories", args.cases),
        "mlp": lambda: sweep("4 clean trajectories, MLP", args.cases, "--model.field", "mlp"),
        "single": lambda: sweep("1 clean trajectory", args.cases, trajectories=1),
        "noisy": lambda: sweep("4 trajectories, 1 % noise", args.cases, "--data.noise", 0.01),
        "coverage": lambda: coverage(args.cases),
        "forced": forced,
        "measured": lambda: measured(args.data),
        "paper": lambda: paper(args.seeds, args.cases),
    }
    for name in args.tables:
        tables[name]()


if __name__ == "__main__":
    main()
