"""FNODE on PDEs.

python benchmarks/pde.py [kdv] [dr] [ks] [ns] [resolution] [own] [files] [--data FOLDER]

`paper-ns` and `paper-ns-mlp` fit Navier-Stokes at the paper's forcing, on a few trajectories.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import torch
from harness import WORK, fit, header, row
from scipy.integrate import solve_ivp

from datamodules import PartialData
from datamodules.partial import solve
from solvers.spectral.space import Grid

CASES = {"default": (), "MLP": ("--model.field", "mlp")}


def true_equation(name: str) -> float:
    """The true equation's MSE when it is solved on the data's own grid, with 2/3 dealiasing."""
    source = PartialData(name)
    (test,) = source.test_sets()
    grid = Grid(source.shape, source.system.periods)
    states = solve(
        source.system,
        grid,
        *source.setting(2, grid.shape, torch.arange(len(test))),
        test.times,
        source.system.step,
        source.shape,
    )
    return float((states - test.states).square().mean())


def system(name: str) -> None:
    header(name, "Test MSE", "Diverged", "Seconds", "Peak MB", "Equation")
    PartialData(name).splits  # noqa: B018
    for case, args in CASES.items():
        fitted = fit(f"fnode/{name}", *args)
        slow = name == "ns" and "mlp" in args  # a network on 64 × 64 points
        found = fitted.test("--data.test_trajectories", 6) if slow else fitted.test()
        row(
            case,
            found["test/mse"],
            found["test/diverged"],
            fitted.seconds,
            fitted.megabytes,
            fitted.equation,
        )
    row("the true equation on this grid", true_equation(name), 0, "", "", "")


def paper_forcing(*args: str) -> None:
    header("ns-paper", "Test MSE", "Diverged", "Seconds", "Equation")
    PartialData("ns-paper", 3, 1, 2).splits  # noqa: B018
    counts = ("--data.trajectories", 3, "--data.validation_trajectories", 1)
    fitted = fit("fnode/ns", "--data.system", "ns-paper", *counts, *args)
    found = fitted.test("--data.test_trajectories", 2)
    name = "MLP" if args else "default"
    row(name, found["test/mse"], found["test/diverged"], fitted.seconds, fitted.equation)


def resolution() -> None:
    header("System", "Points in the fit", "Points in the test", "Test MSE", "Diverged")
    found = fit("fnode/ks").test("--data.points", 512)
    row("ks", 64, 512, found["test/mse"], found["test/diverged"])


def own() -> None:
    """Two PDEs that are solved here by SciPy, on a finer grid than the one that is saved."""
    k, x, t = np.fft.rfftfreq(96, 1 / 96), np.arange(96) * 2 * np.pi / 96, np.linspace(0, 3, 151)

    def d(s: np.ndarray, order: int) -> np.ndarray:
        return np.fft.irfft((1j * k) ** order * np.fft.rfft(s))

    equations = {
        "s_t = 0.1 s_xx + sin 2s": (["s"], lambda s: [0.1 * d(s, 2) + np.sin(2 * s)]),
        "FitzHugh-Nagumo": (
            ["v", "w"],
            lambda v, w: [0.05 * d(v, 2) + v - v**3 - w, 0.2 * d(w, 2) + 0.7 * (v - w)],
        ),
    }
    header("PDE", "MSE / variance, new starts", "Seconds", "Equation")
    for name, (states, rate) in equations.items():
        random = np.random.default_rng(0)
        for part, count in (("train", 20), ("new", 5)):
            waves = np.exp(1j * np.arange(4)[:, None] * x)
            starts = (random.standard_normal((count, len(states), 4, 2)) @ [0.5, 0.5j] @ waves).real

            def func(_: float, y: np.ndarray, rate=rate) -> np.ndarray:
                return np.concatenate(rate(*y.reshape(-1, 96)))

            runs = np.stack(
                [
                    solve_ivp(func, (0, 3), y0.ravel(), t_eval=t, rtol=1e-9, atol=1e-10).y
                    for y0 in starts
                ]
            )
            fields = runs.reshape(count, len(states), 96, -1)[:, :, ::2]
            np.savez(
                WORK / f"{part}.npz",
                t=t,
                x=x[::2],
                **dict(zip(states, fields.swapaxes(0, 1), strict=True)),
            )
        fitted = fit(
            "fnode/file",
            "--data.path",
            WORK / "train.npz",
            "--data.time",
            "t",
            "--data.space",
            "[x]",
            "--data.states",
            f"[{','.join(states)}]",
        )
        row(
            name,
            fitted.test("--data.path", WORK / "new.npz")["test/relative_mse"],
            fitted.seconds,
            fitted.equation,
        )


def files(folder: Path) -> None:
    header(
        "File", "Relative L2 on the last 20 %", "Worst coefficient, % off", "Seconds", "Equation"
    )
    for name, truth in (("burgers.mat", (0.1, 1)), ("kdv.mat", (1, 6))):
        options = (
            "--data.time",
            "t",
            "--data.space",
            "[x]",
            "--data.states",
            "[usol]",
            "--data.split",
            "[0.64,0.16,0.2]",
        )
        fitted = fit("fnode/file", "--data.path", folder / name, *options)
        printed = sorted(map(float, re.findall(r"([\d.e]+)\*usol", fitted.equation)))
        printed = sorted([*printed, *[1.0] * len(re.findall(r"[-+=] -?usol", fitted.equation))])
        off = (
            100 * float(np.abs(np.divide(printed, truth) - 1).max())
            if len(printed) == 2
            else "other terms"
        )
        row(name, fitted.test()["test/relative_l2"], off, fitted.seconds, fitted.equation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["kdv", "dr", "ks", "ns", "resolution", "own"])
    parser.add_argument("--data", type=Path, help="the folder of burgers.mat and kdv.mat")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    tables = {"resolution": resolution, "own": own, "files": lambda: files(args.data)}
    tables |= {"paper-ns": paper_forcing, "paper-ns-mlp": lambda: paper_forcing(*CASES["MLP"])}
    for name in args.tables:
        tables[name]() if name in tables else system(name)


if __name__ == "__main__":
    main()
