"""Plants to identify: measured ones, random stable ones, and a mass with dry friction."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal

HISTORY = 50
# A simulated plant takes this many exact steps for each sample.
FINER = 5


class Run(NamedTuple):
    """Outputs and controls are (samples, columns). Scores are against `clean`, if it is known."""

    t: np.ndarray
    y: np.ndarray
    u: np.ndarray
    clean: np.ndarray | None = None


class Plant(NamedTuple):
    train: Run
    tests: list[Run]
    history: int = HISTORY


MEASURED = ["dryer", "flexible-arm", "coupled-drives", "two-heaters", "cascaded-tanks"]
MEASURED += ["silverbox", "wiener-hammerstein"]


def measured(name: str, folder: Path) -> Plant:
    def run(table: pd.DataFrame, outputs: list[str], controls: list[str], step: float = 0) -> Run:
        t = step * np.arange(len(table)) if step else table["t"].to_numpy()
        return Run(t, table[outputs].to_numpy(float), table[controls].to_numpy(float))

    if name == "cascaded-tanks":
        table = pd.read_csv(folder / "cascaded-tanks.csv")
        return Plant(run(table, ["yEst"], ["uEst"], 4), [run(table, ["yVal"], ["uVal"], 4)])
    if name == "silverbox":
        table = pd.read_csv(folder / "silverbox.csv")
        parts = (table[40650:105712], table[105712:127400], table[100:40575])
        train, *tests = (run(part, ["V2"], ["V1"], 1 / 610.35) for part in parts)
        return Plant(train, tests)
    if name == "wiener-hammerstein":
        table = pd.read_csv(folder / "machines" / f"{name}.csv")
        parts = (table[5200:105200], table[105200:184000])
        train, *tests = (run(part, ["y"], ["u"], 1 / 51200) for part in parts)
        return Plant(train, tests)
    columns = (["T1", "T2"], ["Q1", "Q2"]) if name == "two-heaters" else (["y"], ["u"])
    paths = (folder / "machines" / f"{name}-{part}.csv" for part in ("train", "test"))
    train, test = (run(pd.read_csv(path), *columns) for path in paths)
    return Plant(train, [test], 5 if name == "two-heaters" else HISTORY)


def _excitation(kind: str, count: int, pace: float, random: np.random.Generator) -> np.ndarray:
    """At the finer steps: levels that are held for about `pace` samples, or smooth noise."""
    if kind == "smooth":
        filters = signal.butter(4, min(0.5, 2 / pace) / FINER, output="sos")
        wave = signal.sosfilt(filters, random.standard_normal((count + 200) * FINER))
        return wave[200 * FINER :] / wave.std()
    holds = np.ones(count, int) if kind == "white" else random.integers(2, 3 + 2 * pace, count)
    return np.repeat(random.uniform(-1.7, 1.7, count), holds * FINER)[: count * FINER]


def random_plant(seed: int, count: int = 1000) -> Plant:
    """Of order 1 to 6, with 1 or 2 controls, dead times of up to 20 samples and 1 to 10 % of noise.

    Its controls saturate, its sensor is curved, or its output is fed back through a square.
    """
    random = np.random.default_rng(seed)
    order = random.integers(1, 7)
    inputs = random.choice([1, 1, 2])
    pace = np.exp(random.uniform(np.log(2), np.log(15)))
    poles: list[complex] = []
    while len(poles) < order:
        size = min(1.5, np.exp(random.uniform(-1, 1.5)) / pace)
        pole = -size * np.exp(1j * np.arccos(random.uniform(0.08, 0.8)))
        poles += (
            [pole, pole.conj()] if len(poles) + 1 < order and random.random() < 0.6 else [-size]
        )
    filters = []
    for _ in range(inputs):
        zeros = random.choice([-1, -1, 1], order) * np.exp(random.uniform(-1, 2, order)) / pace
        system = signal.zpk2ss(zeros[: random.integers(0, min(order, 3))], poles, 1)
        filters.append(signal.cont2discrete(system, 1 / FINER))
    lags = random.integers(0, 20 * FINER, inputs) * (random.random(inputs) < 0.7)
    kind = random.choice(["steps", "smooth", "white"])
    bend = random.choice(["input", "output", "feedback"])
    strength = random.uniform(0.05, 0.2)
    noise = np.exp(random.uniform(np.log(0.01), np.log(0.1)))
    memory = random.choice([0, 0, 0.7])
    total = 2 * count + 300
    u = np.column_stack([_excitation(kind, total, pace, random) for _ in range(inputs)])
    late = np.column_stack([np.roll(column, lag) for column, lag in zip(u.T, lags, strict=True)])

    def response(drive: np.ndarray) -> np.ndarray:
        pairs = zip(filters, drive.T, strict=True)
        return np.column_stack([signal.dlsim(system, column)[1][:, 0] for system, column in pairs])

    parts = response(np.tanh(late * 3 * strength) / (3 * strength) if bend == "input" else late)
    gains = 1 / parts.std(0) / inputs**0.5
    y = parts @ gains
    if bend == "feedback":  # to first order, which cannot make it unstable
        push = response(np.tile(y**2 - 1, (inputs, 1)).T)[:, 0]
        y += strength * push / push.std()
    y += strength * y**2 / 2 * (bend == "output")
    clean = (random.uniform(-5, 5) + y)[::FINER, None]
    errors = signal.lfilter([1], [1, -memory], random.standard_normal(total))
    seen = clean + noise * (errors / errors.std())[:, None]
    controls = u[::FINER] + random.uniform(-3, 3, inputs)
    t = np.arange(count) * np.exp(random.uniform(-4, 2))
    rows = (slice(300, 300 + count), slice(300 + count, None))
    train, test = (Run(t, seen[part], controls[part], clean[part]) for part in rows)
    return Plant(train, [test])


# x'' = force/mass − viscous x' − dry tanh(x'/slip) + bias
MASS = {"mass": 95.0, "viscous": 2.1, "dry": 0.21, "slip": 1e-3, "bias": 0.03}
TRUE_FORM = "y' = v; v' = gain*u - viscous*v - dry*tanh(v/slip) + bias"


def friction(count: int = 25_000) -> Plant:
    """Sampled at 1 kHz with 0.01 mm of noise. The test's forces are slower and stronger."""

    def run(seed: int, corner: float, size: float) -> Run:
        random = np.random.default_rng(seed)
        filters = signal.butter(2, [corner / 5, corner], "bandpass", fs=1000 * FINER, output="sos")
        force = signal.sosfilt(filters, random.standard_normal(count * FINER))
        force *= size / force.std()
        x = v = 0.0
        step = 1e-3 / FINER
        positions = []
        between = (force + np.roll(force, -1)) / 2
        for push in (between / MASS["mass"] + MASS["bias"]).tolist():
            positions.append(x)
            half = v + step / 2 * (
                push - MASS["viscous"] * v - MASS["dry"] * np.tanh(v / MASS["slip"])
            )
            x += step * half
            v += step * (push - MASS["viscous"] * half - MASS["dry"] * np.tanh(half / MASS["slip"]))
        clean = np.array(positions)[::FINER, None]
        seen = clean + 1e-5 * random.standard_normal(clean.shape)
        return Run(np.arange(count) / 1000, seen, force[::FINER, None], clean)

    return Plant(run(0, 2.0, 50.0), [run(1, 1.0, 70.0)])
