"""How often fieldfit and PySINDy find the equation behind one short record.

python benchmarks/equations.py [ID ...] [--systems odebench.json] [--noise 0.05] [--method PySINDy]

Without `--systems` it runs the textbook systems below. A record has 150 samples on [0, 10], with
x (1 + noise ε) in place of x. R² is against the clean solution, from its own start and a new one.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import sympy
from harness import header, row
from scipy.integrate import solve_ivp

TIMES = np.linspace(0, 10, 150)
# Rates, and two starts. The search was designed on these.
TEXTBOOK = {
    "cooling": (["6 - 0.3*x_0"], [[80], [5]]),
    "logistic": (["0.9*x_0 - 0.03*x_0^2"], [[2], [45]]),
    "dimer": (["-0.4*x_0^2"], [[3], [6]]),
    "gompertz": (["0.6*x_0*log(12/x_0)"], [[0.8], [20]]),
    "elimination": (["-1.2*x_0/(1.5 + x_0)"], [[6], [12]]),
    "drain": (["0.3 - 0.7*sqrt(x_0)"], [[6], [0.5]]),
    "switch": (["0.05 + 1.8*x_0^2/(1 + x_0^2) - 0.6*x_0"], [[0.5], [4]]),
    "ignition": (["0.2*exp(0.8*x_0) - 0.9*x_0"], [[2.4], [-1]]),
    "rotor": (["1.4 - sin(x_0)"], [[0.3], [-2]]),
    "pendulum": (["x_1", "-3*sin(x_0) - 0.2*x_1"], [[2.2, 0], [0.4, 1]]),
    "duffing": (["x_1", "x_0 - x_0^3 - 0.25*x_1"], [[1.8, 0.3], [-0.5, 1.2]]),
    "drag": (["x_1", "-2*x_0 - 0.4*x_1*abs(x_1)"], [[2, 0], [-1, 3]]),
    "forced": (["x_1", "-2*x_0 - 0.5*x_1 + 1.5*cos(2.3*t)"], [[1, 0], [-2, 1]]),
    "neuron": (["2*(x_0 - x_0^3/3 - x_1)", "0.5*(x_0 + 0.4 - 0.6*x_1)"], [[1, -0.5], [-2, 1]]),
    "rivals": (["x_0*(1.5 - x_0 - 0.6*x_1)", "x_1*(1 - 0.4*x_0 - x_1)"], [[0.1, 2], [2, 0.3]]),
    "grazing": (
        ["2*x_0 - 0.5*x_0^2 - 3*x_0*x_1/(1 + x_0)", "2*x_0*x_1/(1 + x_0) - x_1"],
        [[3, 0.4], [1, 1.5]],
    ),
    "toggle": (["3/(1 + x_1^2) - x_0", "2.5/(1 + x_0^3) - x_1"], [[3, 4], [0.2, 1]]),
    "cortex": (["-x_0 + 2*tanh(1.5*x_0) - 2*x_1", "0.8*x_0 - 0.4*x_1"], [[0.3, 0], [-2, 1]]),
    "phases": (["1.2 + 0.5*sin(x_1 - x_0)", "2.5 + 0.4*sin(x_0 - x_1)"], [[0, 1], [2, -1]]),
    "outbreak": (
        ["-1.6*x_0*x_1", "1.6*x_0*x_1 - 0.45*x_1", "0.45*x_1"],
        [[0.95, 0.05, 0], [0.6, 0.2, 0.1]],
    ),
    "goodwin": (
        ["4/(1 + x_2^4) - 0.8*x_0", "1.5*x_0 - x_1", "1.2*x_1 - 0.9*x_2"],
        [[0.1, 0.2, 0.3], [2, 1, 2]],
    ),
    "convection": (
        ["10*(x_1 - x_0)", "x_0*(60 - x_2) - x_1", "x_0*x_1 - 3*x_2"],
        [[1, 3, 40], [-8, 2, 70]],
    ),
    "top": (["1.2*x_1*x_2", "-2*x_0*x_2", "0.8*x_0*x_1"], [[1, 0.4, 0.9], [0.3, 1, -0.6]]),
}
Forecast = Callable[[np.ndarray], np.ndarray]


def read_systems(path: Path) -> dict[str, tuple[list[str], list]]:
    """From a list of {id, rates, constants, starts}, whose rates hold x_k and c_k."""
    found = {}
    for system in json.loads(path.read_text()):
        constants = {f"c_{k}": value for k, value in enumerate(system["constants"])}
        rates = [str(sympy.sympify(rate).subs(constants)) for rate in system["rates"]]
        found[str(system["id"])] = rates, system["starts"]
    return found


def solutions(rates: list[str], starts: list) -> list[np.ndarray]:
    states = sympy.symbols(f"x_:{len(rates)}")
    rate = sympy.lambdify([sympy.Symbol("t"), states], [*map(sympy.sympify, rates)], "math")
    options = {"t_eval": TIMES, "rtol": 1e-11, "atol": 1e-13}
    return [solve_ivp(rate, (0, 10), start, "DOP853", **options).y.T for start in starts]


def by_fieldfit(record: np.ndarray) -> tuple[Forecast, str]:
    from lightning_modules import fit

    model = fit(TIMES, record, names=[*"xyzw"[: record.shape[1]]])
    return lambda start: model.simulate(start, TIMES), model.equation.replace("\n", "; ")


def by_pysindy(record: np.ndarray) -> tuple[Forecast, str]:
    from baselines import sindy

    return sindy.fit_record(TIMES, record), ""


def r_squared(forecast: Forecast, truth: np.ndarray) -> float:
    """Weighted by the states' variances. A run that fails scores −∞."""
    try:
        with np.errstate(all="ignore"):
            missed = np.square(forecast(truth[0]) - truth).sum()
    except (ValueError, RuntimeError):
        return -np.inf
    return float(np.nan_to_num(1 - missed / np.square(truth - truth.mean(0)).sum(), nan=-np.inf))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--systems", type=Path, help="a JSON file of ODEBench's systems")
    parser.add_argument("--noise", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", choices=("fieldfit", "PySINDy"), default="fieldfit")
    args = parser.parse_args()
    systems = read_systems(args.systems) if args.systems else TEXTBOOK
    method = by_fieldfit if args.method == "fieldfit" else by_pysindy
    method(np.exp(-TIMES)[:, None])  # imports and loads the kernel
    header("System", "1 − R², same start", "1 − R², new start", "CPU seconds", "Equation")
    results = []
    for name in args.names or systems:
        paths = solutions(*systems[name])
        random = np.random.default_rng([args.seed, *name.encode()])
        record = paths[0] * (1 + args.noise * random.standard_normal(paths[0].shape))
        begin = time.process_time()
        forecast, equation = method(record)
        seconds = time.process_time() - begin
        results.append([*(1 - r_squared(forecast, path) for path in paths), seconds])
        row(name, *results[-1], equation[:240])
    same, new, seconds = np.array(results).T
    header("Systems", "Same, R² > 0.9", "New, R² > 0.9", "New, R² > 0.9999", "Median s", "Most s")
    counts = [int(np.sum(part)) for part in (same < 0.1, new < 0.1, new < 1e-4)]
    row(len(results), *counts, float(np.median(seconds)), float(seconds.max()))


if __name__ == "__main__":
    main()
