"""The coefficients of polynomial chaotic systems from `dysts`, by fieldfit and by weak SINDy.

python benchmarks/attractors.py [NAME ...]

Each has 5 runs of 1000 samples, 100 to a period, with noise of 1 % of each state's deviation. The
error is |found − true| / |true| over all coefficients. PySINDy is given the true degree, and the
best of its settings by that error, which no user could choose.
"""

import argparse
import itertools
import time
import warnings

import numpy as np
from baselines import sindy
from dysts import flows, systems
from harness import header, row
from scipy.integrate import solve_ivp

from lightning_modules import fit
from lightning_modules.fields.kernel import jacobians

SYSTEMS = 30
RUNS = 5
SAMPLES = 1000
NOISE = 0.01


def monomials(points: np.ndarray, degree: int) -> np.ndarray:
    """In PySINDy's order."""
    columns = range(points.shape[1])
    choices = (itertools.combinations_with_replacement(columns, k) for k in range(degree + 1))
    return np.stack([points[:, [*each]].prod(1) for each in itertools.chain(*choices)], 1)


def true_coefficients(system: flows.DynSys) -> tuple[int, np.ndarray] | None:
    """The degree and the coefficients, if it is an autonomous polynomial of 3 or 4 states."""
    if len(system.ic) not in (3, 4):
        return None
    # Wide enough to cross any kink that the attractor does.
    reach = 3 * (1 + abs(np.array(system.ic)))
    points = reach * np.random.default_rng(0).normal(size=(200, len(reach)))
    rates = np.array([system.rhs(point, float(k)) for k, point in enumerate(points)], float)
    for degree in (2, 3):
        found = np.linalg.lstsq(table := monomials(points, degree), rates)[0]
        if np.allclose(table @ found, rates, rtol=0, atol=1e-9 * abs(rates).max()):
            return degree, found
    return None


def sampled(system: flows.DynSys) -> tuple[np.ndarray, np.ndarray]:
    """Successive stretches of one long run on the attractor, as (runs, samples, states)."""
    t = np.arange(RUNS * SAMPLES) * system.period / 100
    path = solve_ivp(
        lambda time, y: system.rhs(y, time),
        (0, t[-1]),
        system.ic,
        "LSODA",
        t,
        rtol=1e-9,
        atol=1e-11,
    ).y.T
    noisy = path + NOISE * path.std(0) * np.random.default_rng(0).standard_normal(path.shape)
    return t[:SAMPLES], noisy.reshape(RUNS, SAMPLES, -1)


def by_fieldfit(t: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Its rates as a quartic over the samples, which they are exactly if they are polynomial."""
    model = fit(t, runs.swapaxes(0, 1)).fitted
    points = runs.reshape(-1, runs.shape[-1])
    if len(model.system.states) != points.shape[1]:
        return np.full((1, points.shape[1]), np.inf)
    table = monomials(points, 4)
    norms = np.linalg.norm(table, axis=0)
    return np.linalg.lstsq(table / norms, jacobians(model, points)[0])[0] / norms[:, None]


def error(found: np.ndarray, true: np.ndarray) -> float:
    rows = max(len(found), len(true))
    found, true = (np.pad(part, [(0, rows - len(part)), (0, 0)]) for part in (found, true))
    return float(np.linalg.norm(found - true) / np.linalg.norm(true))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default the first 30, by the alphabet")
    names = parser.parse_args().names or systems.get_attractor_list("continuous_no_delay")
    warnings.simplefilter("ignore")
    every = (getattr(flows, name)() for name in sorted(names))
    known = ((system, found) for system in every if (found := true_coefficients(system)))
    header("System", "fieldfit", "PySINDy, weak", "fieldfit's CPU seconds")
    results = []
    for system, (degree, true) in itertools.islice(known, SYSTEMS):
        t, runs = sampled(system)
        begin = time.process_time()
        ours = error(by_fieldfit(t, runs), true)
        seconds = time.process_time() - begin
        np.random.seed(0)  # PySINDy places its test functions with it
        peer = min(error(found, true) for found in sindy.weak_coefficients(t, runs, degree))
        results.append((ours, peer, seconds))
        row(system.name, *results[-1])
    row("median", *np.median(results, 0).tolist())


if __name__ == "__main__":
    main()
