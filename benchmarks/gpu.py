"""Speed on one CUDA GPU. `tests/test_devices.py` compares its results with the CPU's.

python benchmarks/gpu.py [step] [fits] [solver] [--device cuda]
"""

import argparse

import torch
from harness import fit, header, row
from solver import side_by_side, training_step
from stopwatch import ADAM, bare_step

# The seconds and the test MSE to stay under, on an H100.
FITS = {"kdv": (10, 5e-6), "dr": (10, 1e-7), "ks": (10, 1e-5), "ns": (25, 1e-3)}


def step(device: str) -> None:
    ours = fit("fnode/cubic2d", *ADAM, "--trainer.accelerator", device).watched()
    eager = bare_step(torch.device(device), fused=False)
    header("A step of Adam, µs", "A plain eager loop", "×", "Goal")
    row(1e6 * ours, 1e6 * eager, eager / ours, 5)


def fits(device: str) -> None:
    header("System", "Seconds", "Goal", "Test MSE", "Goal")
    there = ("--trainer.accelerator", device)
    for name, (seconds, error) in FITS.items():
        fit(f"fnode/{name}", *there)  # fills the cache
        fitted = fit(f"fnode/{name}", *there)
        row(name, fitted.seconds, seconds, fitted.test(*there)["test/mse"], error)


def solver(device: str) -> None:
    header("Steps", "FDEint, ms", "fdeint, ms", "×", "Goal")
    for steps, goal in ((200, 30), (2000, 200)):
        runs = (training_step(name, 1, 1, steps, True, device) for name in ("FDEint", "trapezoid"))
        peer, ours = side_by_side(*runs)
        row(steps, 1e3 * peer, 1e3 * ours, peer / ours, goal)


def main() -> None:
    tables = {table.__name__: table for table in (step, fits, solver)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=[*tables])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU here")
    for name in args.tables:
        tables[name](args.device)


if __name__ == "__main__":
    main()
