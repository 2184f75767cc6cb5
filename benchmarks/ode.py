"""FNODE on ODEs, generated and measured.

python benchmarks/ode.py [lorenz] [imperfect] [lynx] [stretches] [picture] [--data FOLDER]
"""

import argparse
from pathlib import Path

import cases
import pandas as pd
from baselines.common import error
from harness import WORK, command, fit, header, row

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


def picture(folder: Path) -> None:
    """The README's, written to the present folder."""
    columns = ("--data.time", "t", "--data.states", "y", "--data.controls", "u")
    fitted = fit("fnode/file", "--data.path", folder / "machines/dryer-train.csv", *columns)
    print(fitted.summary)
    given = ("--data.path", folder / "machines/dryer-test.csv", "--data.rows", ":250")
    given += ("--data.context", 50, "--interval", 0.9, "--output", WORK / "out.csv")
    command("predict", "--ckpt_path", fitted.checkpoint, *given, "--plot", "prediction.png")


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
    parser.add_argument("tables", nargs="*", default=["lorenz", "imperfect"])
    parser.add_argument("--data", type=Path, help="the folder of the measured files")
    args = parser.parse_args()
    generated = {table.__name__: table for table in (lorenz, imperfect)}
    measured = {table.__name__: table for table in (lynx, stretches, picture)}
    for name in args.tables:
        generated[name]() if name in generated else measured[name](args.data)


if __name__ == "__main__":
    main()
