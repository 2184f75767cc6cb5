"""The Fourier NODE paper's Figure 5: the cutoff, augmentation and super-resolution.

python benchmarks/paper_figure.py
"""

import cells
import torch
from harness import fit, header, row
from paper_pde import OURS

from datamodules import OrdinaryData
from solvers import time_derivative

CUTOFFS = (16, 32, 64, 128, 256)
PAPER = ("--config", "paper/fnode")
AUGMENTED = {
    "paper/fnode": (*PAPER, "--model.cutoff", 100),
    "default, no finish": ("--model.finish", "false"),
}
DOUBLINGS = {"none": 0, "up to 2": 2}


def cutoffs() -> None:
    header("N: plain FFT / continuation", *(f"K = {k}" for k in CUTOFFS), "K chosen")
    for samples in (100, 200, 500, 1000):
        source = OrdinaryData("cubic2d", samples=samples)
        data = source.observed()
        y, t, u = data.states.transpose(0, 1), data.times[0], data.control(data.times)
        truth = source.system.rate(y.flatten(0, 1), u.transpose(0, 1).flatten(0, 1)).view_as(y)

        def error(y=y, t=t, truth=truth, **options: object) -> str:
            return (
                f"{float(torch.dist(time_derivative(y, t, **options), truth) / truth.norm()):.1g}"
            )

        pairs = [
            f"{error(cutoff=k, continuation=False)} / {error(cutoff=k)}" if 2 * k < samples else ""
            for k in CUTOFFS
        ]
        row(samples, *pairs, error())


def augmented(method: str, case: str, seed: int) -> float:
    options = ("--data.samples", 200, "--model.augmentations", DOUBLINGS[case])
    seeds = ("--data.seed", seed, "--seed_everything", seed)
    return fit("fnode/cubic2d", *AUGMENTED[method], *options, *seeds, fresh=False).test()[
        "test/mse"
    ]


def resolved(method: str, points: str, seed: int) -> float:
    options = ("--data.points", points, "--seed_everything", seed)
    try:
        fitted = fit("fnode/dr", *OURS[method], *options, fresh=False)
    except SystemExit:  # no model stayed finite
        return float("inf")
    return fitted.test("--data.points", 128, "--data.test_trajectories", 5)["test/mse"]


def main() -> None:
    args = cells.parser(__doc__).parse_args()
    cutoffs()
    cells.table("Doublings of N = 200", augmented, AUGMENTED, DOUBLINGS, args)
    cells.table("Points in the fit", resolved, OURS, ["32", "64", "128"], args)


if __name__ == "__main__":
    main()
