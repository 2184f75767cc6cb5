"""The Fourier NODE paper's Table 1, on the 2-D cubic system, as test MSE.

python benchmarks/paper_ode.py [--seconds]
"""

import cells
from harness import fit, header, row

METHODS = {
    "default": (),
    "MLP": ("--model.field", "mlp"),
    "paper/fnode": ("--config", "paper/fnode"),
    "with continuation": ("--config", "paper/fnode", "--model.derivative", "fourier"),
    "paper/mid": ("--config", "paper/mid"),
    "paper/node-euler": ("--config", "paper/node-euler"),
    "paper/node-dopri5": ("--config", "paper/node-dopri5"),
}
CASES = {f"{count}": ("--data.trajectories", count) for count in (10, 20, 100, 1000)}
CASES |= {f"100, {100 * x:g} % noise": ("--data.noise", x) for x in (0.001, 0.01, 0.05, 0.1)}
FOR_ALL = ("10", "100", "100, 5 % noise")


def cell(method: str, case: str, seed: int) -> float:
    seeds = ("--data.seed", seed, "--seed_everything", seed)
    try:
        fitted = fit("fnode/cubic2d", *METHODS[method], *CASES[case], *seeds, fresh=False)
    except SystemExit:  # no model stayed finite
        return float("inf")
    return fitted.test()["test/mse"]


def main() -> None:
    parser = cells.parser(__doc__)
    parser.add_argument("--seconds", action="store_true", help="time each method instead")
    args = parser.parse_args()
    if args.seconds:
        header("100 trajectories", "Seconds", "Test MSE")
        for method in args.only or METHODS:
            fitted = fit("fnode/cubic2d", *METHODS[method])
            row(method, fitted.seconds, fitted.test()["test/mse"])
        return
    cells.table("Table 1", cell, [m for m in METHODS if "node-" not in m], FOR_ALL, args)
    cells.table("Table 1", cell, [m for m in METHODS if "node-" in m], ["100"], args)
    cells.table("Table 1", cell, ["default"], [c for c in CASES if c not in FOR_ALL], args)


if __name__ == "__main__":
    main()
