"""The Trainer's overhead, a second process, and more data.

python benchmarks/scaling.py [step] [processes] [data]
"""

import statistics
import sys
import tempfile

import torch
from harness import WORK, fit, header, row
from stopwatch import ADAM, bare_step
from systems import COLUMNS, FORCED

from datamodules import PartialData

HIDDEN_TANK = "x' = a*u - b*sqrt(x); y' = b*sqrt(x) - c*sqrt(y)"


def step() -> None:
    ours, bare, fused = [], [], []
    for _ in range(3):  # in turn
        ours.append(fit("fnode/cubic2d", *ADAM).watched())
        bare.append(bare_step(torch.device("cpu"), fused=False))
        fused.append(bare_step(torch.device("cpu"), fused=True))
    header("A step of Adam", "µs", "The Trainer's multiple")
    for name, times in {"Trainer": ours, "bare loop": bare, "bare loop, fused Adam": fused}.items():
        spread = f"{1e6 * min(times):.0f} to {1e6 * max(times):.0f}"
        row(name, spread, statistics.median(ours) / statistics.median(times))


def processes() -> None:
    PartialData("ns").splits  # noqa: B018
    PartialData("ks").splits  # noqa: B018
    whole = ("--trainer.callbacks", "stopwatch.FitWatch")
    few = ("--data.trajectories", 14, "--data.validation_trajectories", 2)
    FORCED["tanks"].save(WORK / "runs.csv", 30, 0, 0.02)
    own = ("fnode/file", "--data.path", WORK / "runs.csv", *COLUMNS, *whole)
    cases = {
        "a search among formulas": own,
        "a search among first guesses": (
            *own,
            "--data.states",
            "y",
            "--model.equations",
            HIDDEN_TANK,
        ),
        "NS, generating 16 trajectories and fitting": ("fnode/ns", *whole, *few),
        "NS, the fit": ("fnode/ns", *whole),
        "KS, a step of Adam on 256 points each": ("fnode/ks", *ADAM, "--model.steps", 300),
        "KS, on 8192 points each": (
            "fnode/ks",
            *ADAM,
            "--model.steps",
            90,
            "--model.batch_size",
            8192,
            "--model.epochs",
            1,
        ),
    }
    header("One thread each", "1 process, s", "2 processes, s", "Throughput", "Whole command, s")
    for name, args in cases.items():
        fits = [
            fit(
                *args,
                "--trainer.devices",
                count,
                OMP_NUM_THREADS=1,
                **({"FIELDFIT_CACHE": tempfile.mkdtemp(dir=WORK)} if "generating" in name else {}),
            )
            for count in (1, 2)
        ]
        one, two = (fitted.watched() for fitted in fits)
        gain = one / two * (2 if "each" in name else 1)
        row(name, one, two, gain, " and ".join(f"{fitted.seconds:.1f}" for fitted in fits))


def data() -> None:
    header("NS trajectories", "GB of states", "Seconds", "Peak MB", "Test MSE")
    for count in (100, 1000):
        size = PartialData("ns", count).observed().states.nbytes / 1e9
        fitted = fit("fnode/ns", "--data.trajectories", count)
        error = fitted.test("--data.test_trajectories", 6)["test/mse"]
        row(count, size, fitted.seconds, fitted.megabytes, error)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (step, processes, data)}
    for name in sys.argv[1:] or tables:
        tables[name]()
