"""The CPU time that `solvers.fdeint` and pycaputo take to reach an error.

python benchmarks/precision.py [tight] [peer] [--plot work-precision.png]
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from pycaputo.controller import GivenStepController
from pycaputo.derivatives import CaputoDerivative
from pycaputo.events import StepCompleted
from pycaputo.fode import caputo
from pycaputo.stepping import evolve
from pymittagleffler import mittag_leffler
from torch import Tensor

from solvers import fdeint

ORDER = 0.6
ERRORS = (1e-4, 1e-6, 1e-8)
METHODS = ("Trapezoidal", "PECE", "ModifiedPECE", "ExplicitTrapezoidal")
# The usual winner is first, so that its time limits the search among the others.
GRADINGS = (3, 2, 4, 1.5, 1)


class Case(NamedTuple):
    """`rate` takes α and returns f(t, y), which works on arrays and on tensors."""

    rate: Callable[[Any], Callable]
    jacobian: Callable
    exact: Callable[[np.ndarray, float], np.ndarray]
    start: float
    end: float

    @property
    def outputs(self) -> Tensor:
        return self.end * torch.linspace(0, 1, 33, dtype=torch.float64) ** 3

    def error(self, t: np.ndarray, y: np.ndarray, alpha: float = ORDER) -> float:
        """The largest, relative to the solution's largest value."""
        exact = self.exact(t, alpha)
        return float(np.nan_to_num(np.abs(y - exact).max() / np.abs(exact).max(), nan=math.inf))


def relaxation(speed: float, start: float, end: float) -> Case:
    return Case(
        lambda alpha: lambda t, y: -speed * y,
        lambda t, y: np.full(1, -speed),
        lambda t, alpha: start * mittag_leffler(-speed * t**alpha, alpha, 1.0).real,
        start,
        end,
    )


def _nonlinear_rate(alpha: Any) -> Callable:
    gamma = (lambda x: x.lgamma().exp()) if isinstance(alpha, Tensor) else math.gamma
    half = alpha / 2
    a, b, c = 40320 / gamma(9 - alpha), 3 * gamma(5 + half) / gamma(5 - half), gamma(alpha + 1)

    def rate(t: Any, y: Any) -> Any:
        forcing = a * t ** (8 - alpha) - b * t ** (4 - half) + 2.25 * c
        return forcing + (1.5 * t**half - t**4) ** 3 - abs(y) ** 1.5

    return rate


CASES = {
    "−y": relaxation(1.0, 1.0, 10.0),
    "stiff, −10 y": relaxation(10.0, 1.2, 5.0),
    "nonlinear": Case(
        _nonlinear_rate,
        lambda t, y: -1.5 * np.sign(y) * abs(y) ** 0.5,
        lambda t, alpha: (1.5 * t ** (alpha / 2) - t**4) ** 2,
        0.0,
        1.0,
    ),
}
# No mesh of pycaputo's resolves the first instants of this one in a useful time.
STIFFER = {"stiff, −10⁴ y": relaxation(1e4, 1.0, 10.0)}


def fastest(*runs: Callable[[], object], seconds: float = 0.5) -> list[float]:
    """The least CPU time of each. They take turns, so that each meets the same machine."""
    best, deadline = [math.inf] * len(runs), time.process_time() + seconds
    while time.process_time() < deadline:
        for index, run in enumerate(runs):
            turn = time.process_time() + seconds / 20
            while (begin := time.process_time()) < turn:
                run()
                best[index] = min(best[index], time.process_time() - begin)
    return best


def ours(case: Case, tol: float, alpha: Any = ORDER) -> Callable[[], Tensor]:
    y0 = torch.tensor([case.start], dtype=torch.float64)
    slope = torch.zeros(1) if alpha > 1 else None
    return partial(fdeint, case.rate(alpha), y0, case.outputs, alpha, tol=tol, slope=slope)


def pycaputo(case: Case, method: str, grading: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    timesteps = np.diff(case.end * np.linspace(0, 1, steps + 1) ** grading)
    extra = {
        "Trapezoidal": {"source_jac": case.jacobian},
        "PECE": {"corrector_iterations": 1},
        "ModifiedPECE": {"corrector_iterations": 1},
    }
    stepper = getattr(caputo, method)(
        ds=(CaputoDerivative(ORDER),),
        control=GivenStepController(tstart=0.0, tfinal=case.end, nsteps=steps, timesteps=timesteps),
        source=case.rate(ORDER),
        y0=(np.array([case.start]),),
        **extra.get(method, {}),
    )
    events = [e for e in evolve(stepper, dtinit=timesteps[0]) if isinstance(e, StepCompleted)]
    return np.array([event.t for event in events]), np.array([event.y[0] for event in events])


class Trial(NamedTuple):
    seconds: float
    method: str
    grading: float
    steps: int
    error: float


def _reach(case: Case, trial: Trial, error: float, patience: float) -> Trial:
    """Adds the steps that second order asks for, until `error` is met or time is up."""
    while trial.error > error:
        factor = 2.0 if trial.error > 0.1 else 1.01 * math.sqrt(trial.error / error)
        if trial.seconds * factor > patience:
            return trial._replace(seconds=trial.seconds * factor)
        steps, begin = math.ceil(trial.steps * factor), time.process_time()
        solution = pycaputo(case, trial.method, trial.grading, steps)
        seconds = time.process_time() - begin
        trial = trial._replace(seconds=seconds, steps=steps, error=case.error(*solution))
    return trial


def best_of_pycaputo(case: Case) -> list[Trial]:
    """For each of `ERRORS`, the fastest method and grading. Only the leaders go on to the next."""
    pycaputo(case, METHODS[0], 1, 8)  # its first call imports SciPy
    trials = [Trial(0.0, *choice, 8, 1.0) for choice in product(METHODS, GRADINGS)]
    winners = []
    for error, entrants in zip(ERRORS, (len(trials), 8, 2), strict=True):
        met: list[Trial] = []
        trials = trials[:entrants]
        for index, trial in enumerate(trials):
            patience = 2 * min(met).seconds if met else 20.0
            trials[index] = trial = _reach(case, trial, error, patience)
            met += [trial] * (trial.error <= error)
        winners.append(min(met))
        trials.sort(key=lambda trial, error=error: (trial.error > error, trial.seconds))
    return winners


def peer(plot: str | None) -> None:
    print("| Problem | Error, and `tol` | pycaputo's best, ms | `fdeint`, ms | Its error | × |")
    print("|---|---|---|---|---|---|")
    curves: dict[str, list[list[float]]] = {}
    for name, case in CASES.items():
        for error, best in zip(ERRORS, best_of_pycaputo(case), strict=True):
            run = ours(case, error)
            if best.seconds < 0.2:
                theirs, own = fastest(partial(pycaputo, case, *best[1:4]), run)
            else:
                theirs, own = best.seconds, fastest(run)[0]
            theirs = min(theirs, best.seconds)
            reached = case.error(case.outputs.numpy(), run()[:, 0].numpy())
            curves.setdefault(name, []).append([theirs, own])
            print(
                f"| {name} | {error:.0e} | {1e3 * theirs:.1f} ({best.method}, {best.steps} steps) "
                f"| {1e3 * own:.1f} | {reached:.0e} | {theirs / own:.1f} |",
                flush=True,
            )
    if plot:
        _draw(curves, plot)


def _draw(curves: dict[str, list[list[float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for index, (name, curve) in enumerate(curves.items()):
        theirs, own = zip(*curve, strict=True)
        axes.loglog(ERRORS, theirs, f"C{index}s--", label=f"pycaputo's best: {name}")
        axes.loglog(ERRORS, own, f"C{index}o-", label=f"fdeint: {name}")
    axes.set(xlabel="error allowed", ylabel="seconds", title=f"α = {ORDER}")
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=100)


def _with_gradient(case: Case, alpha: float, tol: float) -> tuple[np.ndarray, float]:
    """The solution, and the derivative of its mean in α."""
    order = torch.tensor(alpha, dtype=torch.float64, requires_grad=True)
    y = ours(case, tol, order)()
    return y.detach()[:, 0].numpy(), float(torch.autograd.grad(y.mean(), order)[0])


def tight(tol: float = 1e-11) -> None:
    print("| Problem | α | Error | Error of the gradient in α | Forward and backward, ms |")
    print("|---|---|---|---|---|")
    for (name, case), alpha in product((CASES | STIFFER).items(), (0.3, ORDER, 1.5)):
        run, t, h = partial(_with_gradient, case, alpha, tol), case.outputs.numpy(), 2e-4
        y, gradient = run()
        means = [case.exact(t, alpha + k * h).mean() for k in (-2, -1, 1, 2)]
        exact = np.dot([1, -8, 8, -1], means) / (12 * h)
        errors = f"{case.error(t, y, alpha):.0e} | {abs(gradient - exact):.0e}"
        print(f"| {name} | {alpha} | {errors} | {1e3 * fastest(run, seconds=0.2)[0]:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["tight", "peer"])
    parser.add_argument("--plot")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in args.tables:
        {"tight": tight, "peer": partial(peer, args.plot)}[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
