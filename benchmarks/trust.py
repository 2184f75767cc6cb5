"""Whether a report tells the truth: its error, verdict, bands and intervals against fresh data.

python benchmarks/trust.py [SYSTEM ...] [--set design|test] [--dirty] [--seed N] [--output R.json]

The rules were designed on the `design` systems. Each system gives two cases: several short runs,
and one long record. Half of the systems have a form that no proposed model has.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from harness import header, row
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

from datamodules.memory import ArrayData
from lightning_modules import fit
from lightning_modules.base import FieldModel
from lightning_modules.fitting.study import with_start
from lightning_modules.reporting import bands

FRESH_RUNS = 8
NOISES = ("even", "growing", "even", "correlated", "even")
SIZES = (0.02, 0.05, 0.1)


class System(NamedTuple):
    """`rates` are those of x, y and z, in which u is the control and d an unseen disturbance."""

    rates: str
    starts: tuple[float, float]
    duration: float
    right: bool
    measured: int = 3


SETS = {
    "design": {
        "decay": System("1 - 0.7*x", (3, 6), 6, True),
        "lag": System("-0.5*x + 1.5*u", (-1, 1), 20, True),
        "spiral": System("y; -2*x - 0.3*y", (-2, 2), 12, True),
        "prey": System("1.1*x - 0.4*x*y; 0.1*x*y - 0.4*y", (2, 5), 20, True),
        "duffing": System("y; u - x - 0.4*y - 0.5*x**3", (-1, 1), 15, True),
        "harvest": System("0.8*x - 0.1*x**2", (1, 2), 10, True),
        "drifting": System("-0.5*x + u + 0.15*d", (-1, 1), 20, False),
        "backlash": System("-x + 2*Max(u - 0.3, 0) + 2*Min(u + 0.3, 0)", (-1, 1), 20, False),
        "sticky": System("y; u - x - 0.2*y - 0.2*tanh(20*y)", (-1, 1), 15, False),
        "half seen": System("y; u - x - 0.3*y - 0.4*x**3", (-1, 1), 20, False, 1),
        "seasonal": System("0.8*x*(1 - x/(8 + sin(t)))", (1, 2), 10, False),
        "gusty": System("y; -2*x - 0.3*y + 0.4*d", (-2, 2), 12, False),
    },
    "test": {
        "cooling": System("6 - 0.3*x", (60, 90), 12, True),
        "two tanks": System("-0.8*x + u; 0.6*x - 0.3*y", (-1, 1), 25, True),
        "spring": System("y; -3*x - 0.5*y + 2*u", (-1, 1), 15, True),
        "dimer": System("-0.4*x**2; 0.2*x**2 - 0.1*y", (2, 4), 10, True),
        "epidemic": System("-0.3*x*y; 0.3*x*y - 0.4*y", (2, 4), 6, True),
        "van der Pol": System("y; -x + y - x**2*y", (-2, 2), 15, True),
        "pendulum": System("y; -4*sin(x) - 0.3*y", (1.5, 2.5), 10, True),
        "bilinear": System("-x + 0.5*x*u + u", (-1, 1), 20, True),
        "rivals": System("x - 0.2*x**2 - 0.1*x*y; 0.6*y - 0.1*x*y - 0.1*y**2", (0.3, 1), 14, True),
        "Lorenz": System("10*y - 10*x; 28*x - y - x*z; x*y - 8*z/3", (5, 15), 6, True),
        "fouling": System("-(0.6 - 0.01*t)*x + u", (-1, 1), 20, False),
        "draught": System("-0.4*x + 0.3*y + u; 0.3*x - 0.5*y + 0.3*d", (-1, 1), 25, False),
        "valve": System("-0.7*x + Min(Max(2*u, -0.6), 1)", (-1, 1), 20, False),
        "end stop": System("y; u - x - 0.4*y - 4*Max(x - 0.6, 0)", (-1, 0.5), 15, False),
        "drag": System("y; 2*u - 2*x - 0.6*y*Abs(y)", (-1, 1), 15, False),
        "hidden prey": System("0.15*x*y - 0.5*x; y - 0.3*x*y", (2, 5), 20, False, 1),
        "third body": System("y; -2*x - 0.3*y + z; -0.5*z + tanh(2*u)", (-1, 1), 20, False, 2),
        "thermostat": System("-0.3*x + 1/(1 + exp(8*(x - 1))) + 0.3*u", (0, 2), 20, False),
        "weather": System("0.7*x*(1 - x/10) + 0.15*x*d", (1, 3), 12, False),
        "neuron": System(
            "x - x**3/3 - y + 0.5 + 0.1*d; 0.08*(x + 0.7 - 0.8*y)", (-1, 1), 60, False
        ),
    },
}


def _wave(random: np.random.Generator, duration: float) -> Any:
    speeds = random.uniform(3, 30, 5) / duration
    phases = random.uniform(0, 2 * np.pi, 5)
    return lambda t: np.sin(np.multiply.outer(t, speeds) + phases).sum(-1) / 2


class Case(NamedTuple):
    system: System
    runs: int
    noise: str
    size: float

    @property
    def names(self) -> list[str]:
        states = [*"xyz"[: min(self.system.measured, self.system.rates.count(";") + 1)]]
        return states + ["u"] * ("u" in self.system.rates)

    def solved(self, random: np.random.Generator, runs: int) -> tuple[np.ndarray, ...]:
        """The times, and the clean states and the control as (samples, runs, channels)."""
        system = self.system
        rates = [*map(sympy.sympify, system.rates.split(";"))]
        rate = sympy.lambdify([*"xyz"[: len(rates)], "u", "d", "t"], rates, "math")
        longer = 2 if self.runs == 1 and "u" in self.names else 1
        t = np.linspace(0, longer * system.duration, 300 if self.runs == 1 else 100)
        states, controls = [], []
        for _ in range(runs):
            u, d = _wave(random, system.duration), _wave(random, system.duration)
            start = random.uniform(*system.starts, len(rates))
            path = solve_ivp(
                lambda t, y, u=u, d=d: rate(*y, u(t), d(t), t),
                (0, t[-1]),
                start,
                t_eval=t,
                rtol=1e-7,
                atol=1e-9,
            )
            states.append(path.y[: system.measured].T)
            controls.append(u(t)[:, None])
        return t, np.stack(states, 1), np.stack(controls, 1)[..., : "u" in self.names]

    def noisy(self, random: np.random.Generator, clean: np.ndarray, spread: Any) -> np.ndarray:
        noise = random.standard_normal(clean.shape)
        if self.noise == "correlated":
            noise = lfilter([0.51**0.5], [1, -0.7], noise, axis=0)
        if self.noise == "growing":
            noise *= clean / np.sqrt(np.square(clean).mean((0, 1)))
        return clean + self.size * spread * noise


def dirtied(random: np.random.Generator, states: np.ndarray, sentinels: bool) -> np.ndarray:
    """With a run of five sentinels, or with 1 % of spikes of 1 to 10 deviations."""
    states = states.copy()
    if sentinels:
        first = random.integers(len(states) - 5)
        states[first : first + 5, 0, 0] = random.choice([9999, -999])
        return states
    sizes = random.choice([-1, 1], states.shape) * 10 ** random.random(states.shape)
    hit = random.permutation(states.size).reshape(states.shape) < 0.01 * states.size
    return states + hit * sizes * states.std((0, 1))


def on_fresh(model: FieldModel, fresh: ArrayData, spread: np.ndarray, banded: bool) -> dict:
    """From the history that `test` takes by default. Chaos is scored up to the report's horizon."""
    data = with_start(fresh.test_sets()[0], model.structure.history)
    predicted = model.forecast(data)
    first = data.context.clamp(min=1)[:, None]
    lead = data.times - data.times.gather(1, first - 1)
    scored = (lead > 0) & (lead <= (model.report["horizon"] or np.inf))
    errors = (predicted - data.states)[scored].abs().nan_to_num(np.inf).numpy()
    found = {"fresh": float(np.square(errors / spread).clip(max=1e6).mean())}
    if banded:
        ratios = (
            errors
            / bands.half_width(model.fitted, model.facts, data, predicted, 0.9)[scored].numpy()
        )
        ratios = np.nan_to_num(ratios, nan=1e9, posinf=1e9)
        found |= {"held": float((ratios <= 1).mean()), "width": float(1 / np.quantile(ratios, 0.9))}
    return found


def covered(system: System, parameters: dict[str, Any]) -> list[bool]:
    """For each coefficient, if the model has just the true terms."""
    truth = {
        (name, term): float(value)
        for name, rate in zip("xyz", system.rates.split(";"), strict=False)
        for term, value in sympy.sympify(rate).as_coefficients_dict().items()
    }
    if not system.right or any("?" in label or "': " not in label for label in parameters):
        return []
    found = {(label[0], sympy.sympify(label.split(": ")[1])): p for label, p in parameters.items()}
    if set(found) != set(truth):
        return []
    return [
        (p["low"] or -np.inf) <= truth[key] <= (p["high"] or np.inf) for key, p in found.items()
    ]


def measured(case: Case, seed: list[int], dirty: bool) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    t, clean, controls = case.solved(random, case.runs + FRESH_RUNS)
    states = case.noisy(random, clean, clean.std((0, 1)))
    own, new = slice(case.runs), slice(case.runs, None)
    spread = states[:, own].std((0, 1))
    fresh = ArrayData(t, states[:, new], controls[:, new], names=case.names)
    begin = time.process_time()
    model = fit(t, states[:, own], controls[:, own], names=case.names)
    report = model.report
    found = {"seconds": time.process_time() - begin, "verdict": report["verdict"]}
    found |= {"error": report["error"], "covered": covered(case.system, report["parameters"])}
    found |= {"noise": float(np.square((states - clean)[:, new] / spread).mean())}
    found |= on_fresh(model, fresh, spread, banded=True)
    if dirty:
        spoilt = dirtied(random, states[:, own], sentinels=seed[1] % 7 < 2)
        model = fit(t, spoilt, controls[:, own], names=case.names)
        found["dirty"] = on_fresh(model, fresh, spread, banded=False)["fresh"] / found["fresh"]
    return found


def totals(results: list[dict[str, Any]]) -> None:
    def column(name: str) -> np.ndarray:
        return np.array([each[name] for each in results if name in each])

    def count(marks: np.ndarray) -> str:
        return f"{marks.sum()} of {len(marks)}"

    fresh, verdicts = column("fresh"), column("verdict")
    header("Figure", "Measured")
    row("dirty file within 2× of the clean one", count(column("dirty") <= 2))
    row(
        "reported error within 3× of fresh data's",
        count(abs(np.log(column("error") / fresh)) <= np.log(3)),
    )
    row("good, and over 0.1 on fresh data", count(fresh[verdicts == "good"] > 0.1))
    row(
        "failed, though within 2× of the noise",
        count(verdicts[fresh < 2 * column("noise")] == "failed"),
    )
    row("share that 90 % bands hold", float(column("held").mean()))
    row("cases where they hold 70 % or more", count(column("held") >= 0.7))
    row("median width, over the width needed", float(np.median(column("width"))))
    row(
        "intervals that hold the truth",
        count(np.array([k for each in results for k in each["covered"]], bool)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*")
    parser.add_argument("--set", choices=SETS, default="test")
    parser.add_argument("--dirty", action="store_true", help="Also fit a spoilt copy of each file.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="Results by case. Those in it are kept.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = (
        json.loads(options.output.read_text()) if options.output and options.output.exists() else {}
    )
    keys = ("verdict", "error", "fresh", "noise", "held", "width", "dirty", "seconds")
    header("Case", *keys, "covered")
    cases = [(name, runs) for name in SETS[options.set] for runs in (5, 1)]
    for index, (name, runs) in enumerate(cases):
        if options.systems and name not in options.systems:
            continue
        case = Case(SETS[options.set][name], runs, NOISES[index % 5], SIZES[index % 3])
        label = f"{name}, {runs} × {case.noise} {case.size}"
        found = results[label] = measured(case, [options.seed, index], options.dirty)
        share = f"{sum(found['covered'])} of {len(found['covered'])}"
        row(label, *(found.get(key, "") for key in keys), share)
        if options.output:
            options.output.write_text(json.dumps(results))
    totals([*results.values()])


if __name__ == "__main__":
    main()
