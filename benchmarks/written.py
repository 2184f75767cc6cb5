"""Written equations, with no first guesses: published fits, ODEBench, a friction, and lmfit.

python benchmarks/written.py DATA [kinetics] [tanks] [odebench] [friction] [lmfit]
"""

import argparse
import itertools
import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import WORK, fit, header, row
from scipy.integrate import solve_ivp

import lightning_modules as fieldfit

# The file's options, the equations, and each published value with its relative standard error.
KINETICS = {
    "theophylline": (
        "--data.trajectory subject --data.states conc --data.controls dose",
        "gut' = -ka*gut; conc' = ka*gut/V - ke*conc; gut(0) = dose; conc(0) = 0",
        {"ka": (1.491, 0.12), "ke": (0.0801, 0.11), "V": (0.4848, 0.049)},
    ),
    "pinene": (
        "--data.states [A,B,C,D,E]",
        "A' = -(k1 + k2)*A; B' = k1*A; C' = k2*A - (k3 + k4)*C + k5*E; D' = k3*C; "
        "E' = k4*C - k5*E; A(0) = 100; B(0) = 0; C(0) = 0; D(0) = 0; E(0) = 0",
        {f"k{k + 1}": (v * 1e-5, None) for k, v in enumerate([5.926, 2.963, 2.047, 27.45, 3.998])},
    ),
    "influenza": (
        "--data.states I",
        "S' = -beta*S*I; I' = beta*S*I - gamma*I; S(0) = 760; I(0) = 3",
        {"beta": (0.002228, 0.018), "gamma": (0.4469, 0.034)},
    ),
}
TANKS = """
spill = max(upper - 10, 0)
upper' = k2*u - k1*sqrt(upper) - k5*spill
y' = k4*sqrt(upper) - k3*sqrt(y) - k7*y + k6*spill - k8*max(y - 10, 0)
"""
# Rates of x_0, x_1 and so on; true constants; the start; the duration; the number measured.
PROBLEMS = {
    "logistic": ("c_0*x_0*(1 - x_0/c_1)", [0.03, 8000], [40], 400, 1),
    "enzyme": ("-c_0*x_0/(c_1 + x_0)", [2e-3, 0.04], [0.3], 250, 1),
    "oscillator": ("x_1;-c_0*x_0 - c_1*x_1", [160, 0.9], [0.2, 0], 4, 1),
    "predators": (
        "x_0*(c_0 - c_1*x_1);x_1*(c_2*x_0 - c_3)",
        [0.55, 0.028, 0.024, 0.8],
        [33, 6],
        30,
        2,
    ),
    "epidemic": ("c_0*x_0*x_1 - c_1*x_0;-c_0*x_0*x_1", [4e-5, 0.12], [20, 1e4], 90, 1),
    "absorption": ("c_0*x_1 - c_1*x_0;-c_0*x_1", [1.2, 0.1], [0.5, 10], 24, 2),
    "neuron": (
        "c_2*(x_0 - x_0^3/3 + x_1);-(x_0 - c_0 + c_1*x_1)/c_2",
        [0.2, 0.2, 3],
        [-1, 1],
        20,
        2,
    ),
    "van der Pol": ("x_1;c_0*(1 - x_0^2)*x_1 - c_1*x_0", [2.5, 4], [1, 0], 15, 1),
    "pendulum": ("x_1;-c_0*sin(x_0) - c_1*x_1", [19.6, 0.3], [2.5, 0], 8, 2),
    "repressors": (
        ";".join(f"c_0/(1 + x_{(k + 2) % 3}^c_1) - c_2*x_{k}" for k in range(3)),
        [12, 3, 0.7],
        [1, 2, 5],
        25,
        3,
    ),
}


def kinetics(data: Path) -> None:
    header("Fit", "Worst value off, %", "Worst standard error off, %", "Seconds")
    for name, (options, equations, published) in KINETICS.items():
        given = ("--data.path", data / "kinetics" / f"{name}.csv", "--data.time", "t")
        model = ("--model.equations", equations, "--model.loss", "plain")
        done = fit("fnode/file", *given, *options.split(), *model, "--output", WORK / "report.json")
        found = json.loads((WORK / "report.json").read_text())["parameters"]
        values = [abs(found[k]["value"] / value - 1) for k, (value, _) in published.items()]
        widths = {k: (p["high"] - p["low"]) / 3.92 / p["value"] for k, p in found.items()}
        errors = [abs(widths[k] / error - 1) for k, (_, error) in published.items() if error]
        row(name, 100 * max(values), 100 * max(errors) if errors else "", done.seconds)


def tanks(data: Path) -> None:
    table = pd.read_csv(data / "cascaded-tanks.csv")
    for part in ("Est", "Val"):
        columns = {"u": table[f"u{part}"], "y": table[f"y{part}"]}
        pd.DataFrame(columns).to_csv(WORK / f"{part}.csv", index=False)
    given = ("--data.path", WORK / "Est.csv", "--data.dt", 4, "--data.states", "y")
    header("Seed", "Cascaded Tanks, test RMSE in V", "Seconds")
    for seed in range(3):
        model = ("--model.equations", TANKS, "--seed_everything", seed)
        done = fit("fnode/file", *given, "--data.controls", "u", *model)
        test = done.test("--data.path", WORK / "Val.csv", "--data.context", 50)
        row(seed, test["test/rmse"], done.seconds)


def _text(rates: list[str]) -> str:
    text = "; ".join(f"x_{k}' = {rate}" for k, rate in enumerate(rates))
    return re.sub(r"cot\((\w+)\)", r"(1/tan(\1))", text)


def _solver(rates: list[str], t: np.ndarray, most: float = np.inf, **accuracy: object):
    """By SciPy, from the constants and the start. The rates are this file's or ODEBench's."""
    import sympy

    states, constants = sympy.symbols(f"x_:{len(rates)}"), sympy.symbols("c_:10")
    function = sympy.lambdify([states, constants], [*map(sympy.sympify, rates)])

    def solve(values, start):
        padded = np.pad(np.array(values, float), (0, 10 - len(values)))
        calls = itertools.count()

        def rate(_, x):
            if next(calls) > most:
                raise ArithmeticError("a wild guess would keep the solver for minutes")
            return function(x, padded)

        try:
            found = solve_ivp(rate, t[[0, -1]], start, t_eval=t, **accuracy)
        except ArithmeticError:
            return np.full((len(t), len(rates)), np.nan)
        return np.pad(found.y.T, [(0, len(t) - len(found.t)), (0, 0)], constant_values=np.nan)

    return solve


def _fitted(rates, t, y, **options):
    """The model, and the seconds that it took."""
    names, model = (
        [f"x_{k}" for k in range(y.shape[1])],
        fieldfit.FNODE(equations=_text(rates), **options),
    )
    begin = time.process_time()
    fieldfit.fit(t, y, names=names, model=model)
    seconds = time.process_time() - begin
    return model, seconds


def odebench(data: Path) -> None:
    from lightning_modules.fitting.ladder import climbed
    from lightning_modules.structure.multistart import downhill
    from lightning_modules.structure.written import for_training

    t, reached, times = np.linspace(0, 10, 150), [], []
    for system in json.loads((data / "odebench-odd.json").read_text()):
        rates, constants = system["rates"], system["constants"]
        y = _solver(rates, t, method="LSODA", rtol=1e-10, atol=1e-12)(
            constants, system["starts"][0]
        )
        y *= 1 + 0.05 * np.random.default_rng(int(system["id"])).standard_normal(y.shape)
        model, seconds = _fitted(rates, t, y)
        study, own = model.study(), for_training(model.fitted)
        found, level = study.settled(own, whole=True)
        true = own.changed("named", values=[constants[int(k[2:])] for k in own.system.names])
        rungs = study.rungs(whole=True)
        best, top = climbed(rungs, downhill(rungs[0](true, None)), downhill)
        reached.append(level > top or (level == top and found.loss <= best.loss * 1.01))
        times.append(seconds)
        if not reached[-1]:
            print(f"{system['id']}: {found.mean:.3g} on rung {level}, for {best.mean:.3g} on {top}")
    header("Systems", "At the true constants' optimum", "Median seconds", "Most")
    row(len(reached), sum(reached), float(np.median(times)), max(times))


def friction(data: Path) -> None:
    def curve(v):
        return 0.4 * np.tanh(4 * v) + 0.1 * v * abs(v)

    header("Seed", "Friction curve off, %", "k off, %", "Seconds")
    t = np.linspace(0, 40, 801)
    for seed in range(3):
        random = np.random.default_rng(seed)
        speeds, phases = random.uniform(0.4, 2.5, (2, 4))

        def force(t, speeds=speeds, phases=phases):
            return np.sin(np.multiply.outer(t, speeds) + phases).sum(-1) / 2

        def rates(t, y, force=force):
            return y[1], force(t) - 2 * y[0] - curve(y[1])

        y = solve_ivp(rates, t[[0, -1]], [1, 0], t_eval=t, rtol=1e-9, atol=1e-9).y.T
        noisy = y + 0.02 * y.std(0) * random.standard_normal(y.shape)
        model, begin = (
            fieldfit.FNODE(equations="x' = v; v' = u - k*x - net(v)"),
            time.process_time(),
        )
        fieldfit.fit(t, noisy, force(t), names=["x", "v", "u"], model=model)
        seconds, v = time.process_time() - begin, y[:, 1]
        steps = model.simulate(np.stack([0 * v, v], 1), [0, 1e-6], 0.0)
        off = np.linalg.norm((v - steps[1, :, 1]) / 1e-6 - curve(v)) / np.linalg.norm(curve(v))
        k = model.fitted.parameters["named"].values[0]
        row(seed, 100 * off, 100 * abs(k / 2 - 1), seconds)


def lmfit(data: Path) -> None:
    """lmfit begins within a decade of each true constant, and fits their logarithms."""
    import lmfit

    header("Problem", "fieldfit: optimum", "s", "lmfit: starts of 20", "s", "×", "× for one hit")
    for seed, (name, (text, constants, start, span, measured)) in enumerate(PROBLEMS.items()):
        rates = text.split(";")
        t, random = np.linspace(0, span, 120), np.random.default_rng(seed)
        y = _solver(rates, t, rtol=1e-10, atol=1e-12)(constants, start)[:, :measured]
        y += 0.03 * y.std(0) * random.standard_normal(y.shape)
        solve, count = _solver(rates, t, 5000, method="LSODA", rtol=1e-6, atol=1e-9), len(constants)

        def errors(parameters, solve=solve, count=count, y=y):
            values = np.array([*parameters.valuesdict().values()])
            paths = solve(np.exp(values[:count].clip(-30, 30)), values[count:])
            return np.nan_to_num(paths[:, : y.shape[1]] - y, nan=1e3 * y.std()).ravel()

        def minimised(guess, start, errors=errors):
            values = enumerate([*np.log(guess), *start])
            parameters = lmfit.create_params(**{f"p{k}": value + 1e-3 for k, value in values})
            with np.errstate(all="ignore"):
                return lmfit.minimize(errors, parameters, max_nfev=200).chisqr

        best, begin = minimised(constants, start), time.process_time()
        guesses = constants * 10 ** random.uniform(-1, 1, (20, count))
        hits = sum(minimised(guess, start) <= 1.01 * best for guess in guesses)
        peer = time.process_time() - begin
        _fitted(rates, t, y) if seed == 0 else None  # loads the kernel
        model, seconds = _fitted(rates, t, y, loss="plain")
        whole = model.study().whole_fit(model.fitted)
        loss = np.square(whole.errors / whole.residual.weights).sum()
        row(
            name,
            loss <= 1.01 * best and len(whole.starts) == 1,
            seconds,
            hits,
            peer,
            peer / seconds,
            peer / seconds / max(1, hits),
        )


def main() -> None:
    tables = {table.__name__: table for table in (kinetics, tanks, odebench, friction, lmfit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="*", default=[*tables])
    args = parser.parse_args()
    for name in args.tables:
        tables[name](args.data)


if __name__ == "__main__":
    main()
