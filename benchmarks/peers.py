"""fieldfit beside PySINDy and a multiple-shooting Neural ODE, as test RMSE over the spread.

python benchmarks/peers.py [--data FOLDER]
"""

from functools import partial
from pathlib import Path

import cases
import cells
import numpy as np
import torch
from baselines.common import error, spread_of
from harness import fit

from datamodules import Trajectories

METHODS = ("fieldfit", "PySINDy", "PySINDy, weak", "multiple shooting")
WINDOW = 200


def validation_windows(case: cases.Case) -> Trajectories:
    """The validation split, in stretches like those that fieldfit judges by."""
    data = case.source.splits.validation
    history = 16 if case.hidden else 1
    return data.windows(WINDOW + history, history, 64, (data.context - history).clamp(min=0))


def cell(folder: Path, method: str, name: str, seed: int) -> float:
    case = cases.generated(name, seed) if name in cases.GENERATED else cases.measured(name, folder)
    train, validation = case.source.observed(), validation_windows(case)
    torch.manual_seed(seed)
    np.random.seed(seed)  # PySINDy places its test functions with it
    if method == "fieldfit":
        from lightning_modules import load

        fitted = fit(*case.arguments, "--seed_everything", seed, fresh=False)
        forecast = load(fitted.checkpoint).forecast
    elif method == "multiple shooting":
        from baselines import shooting

        forecast = shooting.fit(train, validation, case.hidden)
    else:
        from baselines import sindy

        forecast = sindy.fit(train, validation, "weak" in method, case.hidden)
    return error(forecast(case.test), case.test, spread_of(train))


def main() -> None:
    parser = cells.parser(__doc__)
    parser.add_argument("--data", type=Path, help="the folder of the measured files")
    args = parser.parse_args()
    names = [*cases.GENERATED, *(cases.MEASURED if args.data else [])]
    cells.table(
        "RMSE / spread",
        partial(cell, args.data),
        METHODS,
        names,
        args,
        lambda method, name: "PySINDy" not in method or name in cases.GENERATED,
    )


if __name__ == "__main__":
    main()
