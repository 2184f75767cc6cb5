"""FNODE on ODEs, generated and measured.

python benchmarks/ode.py [lorenz] [forced] [imperfect] [bands] [lynx] [silverbox] [tanks]
    [stretches] [picture] [--data FOLDER]
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

import cases
import pandas as pd
from baselines.common import error
from harness import WORK, command, fit, header, row
from systems import COLUMNS, FORCED

from datamodules import OrdinaryData
from lightning_modules import load


def cubic(title: str, variants: dict[str, tuple]) -> None:
    header(title, "Test MSE", "Seconds", "Stages kept")
    for case, args in variants.items():
        fitted = fit("fnode/cubic2d", *args)
        row(case, fitted.test()["test/mse"], fitted.seconds, fitted.stages)


def lorenz() -> None:
    header("Lorenz", "Median valid time, Lyapunov times", "Seconds")
    OrdinaryData("lorenz").test_sets()
    for field in ("default", "mlp"):
        fitted = fit("fnode/lorenz", "--model.field", field)
        row(field, fitted.test()["test/valid_time"], fitted.seconds)


def imperfect() -> None:
    sparse = ("--data.samples", 51, "--model.finish", "false")
    variants = {
        "200 random times, 10 % empty": (
            "--data.samples",
            200,
            "--data.random_times",
            "true",
            "--data.missing",
            0.1,
        ),
        "51 samples": sparse[:2],
        "51 samples, no finish": sparse,
        "the same, no augmentation": (*sparse, "--model.augmentations", 0, "--model.epochs", 4),
    }
    cubic("2-D cubic", variants)


def forced() -> None:
    header("System", "MSE / variance, new trajectories", "Network's share", "Seconds")
    for name, system in FORCED.items():
        system.save(WORK / "train.csv", 30, seed=0)
        system.save(WORK / "new.csv", 20, seed=1)
        fitted = fit("fnode/file", "--data.path", WORK / "train.csv", *COLUMNS)
        found = fitted.test("--data.path", WORK / "new.csv")
        row(name, found["test/relative_mse"], found["network_share"], fitted.seconds)


def bands() -> None:
    header("System, 5 % noise", "Held by the 90 % band, from 1 row", "from 50 rows")
    for name in ("pendulum", "tanks"):
        FORCED[name].save(WORK / "train.csv", 20, seed=0, noise=0.05)
        FORCED[name].save(WORK / "new.csv", 20, seed=1, noise=0.05)
        fitted, new, shares = (
            fit("fnode/file", "--data.path", WORK / "train.csv", *COLUMNS),
            pd.read_csv(WORK / "new.csv"),
            [],
        )
        for context in (1, 50):
            options = (
                "--data.path",
                WORK / "new.csv",
                "--data.context",
                context,
                "--interval",
                0.9,
                "--output",
                WORK / "band.csv",
            )
            command("predict", "--ckpt_path", fitted.checkpoint, *options, fresh=False)
            band = pd.read_csv(WORK / "band.csv").dropna()
            shares.append(
                statistics.mean(
                    new[s][band.index].between(band[f"{s}_low"], band[f"{s}_high"]).mean()
                    for s in "xy"
                )
            )
        row(name, *shares)


def picture() -> None:
    """The README's, written to the present folder."""
    system = replace(FORCED["friction"], time_unit=1.0, state_unit=1.0)
    system.save(WORK / "train.csv", 20, seed=0, noise=0.05)
    system.save(WORK / "new.csv", 3, seed=1, noise=0.05)
    saved = (
        "--ckpt_path",
        fit("fnode/file", "--data.path", WORK / "train.csv", *COLUMNS).checkpoint,
    )
    given = ("--data.path", WORK / "new.csv", "--data.context", 40, "--interval", 0.9)
    command("predict", *saved, *given, "--output", WORK / "out.csv", "--plot", "prediction.png")


def lynx(folder: Path) -> None:
    fitted = fit(
        "fnode/file",
        "--data.path",
        folder / "lynx-hare.csv",
        "--data.time",
        "Year",
        "--data.states",
        "[Lynx,Hare]",
    )
    variance = pd.read_csv(folder / "lynx-hare.csv", comment="#").iloc[:, 1:].var(ddof=0).mean()
    header("Lynx and hare", "Variance explained", "Seconds")
    row(fitted.equation, 1 - fitted.test()["test/mse"] / variance, fitted.seconds)


def silverbox(folder: Path) -> None:
    path = folder / "silverbox.csv"
    options = (
        "--data.path",
        path,
        "--data.dt",
        1 / 610.35,
        "--data.states",
        "V2",
        "--data.controls",
        "V1",
    )
    fitted = fit("fnode/file", *options, "--data.rows", "40650:105712")
    errors = [
        fitted.test("--data.path", path, "--data.rows", rows, "--data.context", 50)["test/rmse"]
        for rows in ("105712:127400", "100:40575")
    ]
    header("Silverbox", "Multisine, mV", "Arrow, mV", "Seconds")
    row(fitted.equation, *(1000 * error for error in errors), fitted.seconds)


def tanks(folder: Path) -> None:
    header("Cascaded Tanks, seed", "RMSE, V", "Seconds", "Stages kept")
    path = ("--data.path", folder / "cascaded-tanks.csv")
    for seed in range(3):
        fitted = fit(
            "fnode/file",
            *path,
            "--data.dt",
            4,
            "--data.states",
            "yEst",
            "--data.controls",
            "uEst",
            "--seed_everything",
            seed,
        )
        found = fitted.test(
            *path, "--data.states", "yVal", "--data.controls", "uVal", "--data.context", 50
        )
        row(seed, found["test/rmse"], fitted.seconds, fitted.stages)


def stretches(folder: Path) -> None:
    """Free runs of 0.5 s, after 50 rows of history, from every 10th row of the last fifth."""
    header("File", "RMSE / spread", "The same, linear field", "Ratio", "Seconds")
    for name in ("double pendulum", "drone"):
        case = cases.measured(name, folder)
        fits = [fit(*case.arguments, "--model.field", field) for field in ("default", "linear")]
        models = [load(fitted.checkpoint) for fitted in fits]
        spread = case.test.states.new_tensor(models[0].fitted.system.output_spread)
        ours, linear = (error(m.forecast(case.test), case.test, spread) for m in models)
        row(name, ours, linear, ours / linear, fits[0].seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["lorenz", "forced", "imperfect", "bands"])
    parser.add_argument("--data", type=Path, help="the folder of the measured files")
    args = parser.parse_args()
    generated = {table.__name__: table for table in (lorenz, forced, imperfect, bands, picture)}
    measured = {table.__name__: table for table in (lynx, silverbox, tanks, stretches)}
    for name in args.tables:
        generated[name]() if name in generated else measured[name](args.data)


if __name__ == "__main__":
    main()
