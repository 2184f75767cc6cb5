"""The Fourier NODE paper's Tables 2 and 3. 100 trajectories stand for its 1000.

python benchmarks/paper_pde.py [--seconds]
"""

from functools import partial

import cells
import torch
from baselines import deeponet, grids
from baselines.common import error
from harness import fit, header, row

from datamodules import PartialData

# A network's midpoints for 1000 samples of a PDE take two cores many minutes, so they are left out.
OURS = {"default": (), "paper/fnode": ("--config", "paper/fnode", "--model.augmentations", 0)}
PEERS = {
    "NODE": partial(grids.fit, kind=grids.Ode),
    "FNO": partial(grids.fit, kind=grids.Operator),
    "DeepONet": deeponet.fit,
}
CONDITIONS = {"10": {"trajectories": 10}, "100": {}, "100, 5 % noise": {"noise": 0.05}}
SYSTEMS = ("kdv", "dr", "ks", "ns")
CASES = {
    f"{system}, {name}": (system, options)
    for system in SYSTEMS
    for name, options in CONDITIONS.items()
}
# Test trajectories, in one and in two dimensions: a network on the finer grid is slow.
TESTED = (10, 2)


def cell(method: str, case: str, seed: int) -> float:
    system, options = CASES[case]
    source = PartialData(system, **options)
    (test,) = source.test_sets()
    test = grids.strided(test.take(torch.arange(TESTED[len(test.grid) - 1])))
    if method in OURS:
        from lightning_modules import load

        words = [word for name, value in options.items() for word in (f"--data.{name}", value)]
        try:
            fitted = fit(
                f"fnode/{system}", *OURS[method], *words, "--seed_everything", seed, fresh=False
            )
        except SystemExit:  # no model stayed finite
            return float("inf")
        forecast = load(fitted.checkpoint).forecast
    else:
        torch.manual_seed(seed)
        forecast = PEERS[method](source.observed(), source.splits.validation)
    return error(forecast(test), test, torch.ones(1)) ** 2


def main() -> None:
    parser = cells.parser(__doc__)
    parser.add_argument("--seconds", action="store_true", help="time our methods, for Table 3")
    args = parser.parse_args()
    if not args.seconds:
        cells.table(
            "Table 2",
            cell,
            [*OURS, *PEERS],
            CASES,
            args,
            lambda method, case: method != "paper/fnode" or not case.startswith("ns"),
        )
        return
    header("Seconds, 100 trajectories", *OURS)
    for system in SYSTEMS:
        PartialData(system).splits  # noqa: B018
        row(system, *(fit(f"fnode/{system}", *options).seconds for options in OURS.values()))


if __name__ == "__main__":
    main()
