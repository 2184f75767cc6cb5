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
GRADINGS = (1, 1.5, 2, 2.5, 3, 4)
# Limits of the search for one error: the cost of pycaputo grows with the square of its steps.
SEARCH_SECONDS = 8.0
MOST_STEPS = 30_000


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

    def growth(self, error: float) -> float:
        """The factor on the steps that second order asks for."""
        return max(1.0, 1.01 * math.sqrt(self.error / error))


def _run(case: Case, method: str, grading: float, steps: int) -> Trial:
    begin = time.process_time()
    solution = pycaputo(case, method, grading, steps)
    return Trial(time.process_time() - begin, method, grading, steps, case.error(*solution))


def _trimmed(case: Case, trial: Trial, error: float) -> Trial:
    """With no more steps than `error` needs, to within 3 %."""
    while trial.seconds < 0.2:
        fewer = _run(case, *trial[1:3], int(0.97 * trial.steps))
        if fewer.error > error:
            break
        trial = fewer
    return trial


def best_of_pycaputo(case: Case, error: float, trials: list[Trial]) -> Trial:
    """The fastest run that meets `error`, or else the nearest one. It extends `trials` in place.

    The most promising choice of method and grading always goes next. A grading is dropped when
    more steps stop helping, which on strong ones comes from rounding in pycaputo's weights.
    """
    deadline, dropped = time.process_time() + SEARCH_SECONDS, math.inf
    while True:
        met = [trial for trial in trials if trial.error <= error]
        patience = 1.3 * min(met).seconds if met else math.inf
        latest = {trial[1:3]: trial for trial in trials}.values()
        hopes = [
            (trial.seconds * trial.growth(error), trial)
            for trial in latest
            if trial.error > error
            and trial.grading < dropped
            and (trial.error > 1e-3 or trial.steps * trial.growth(error) <= MOST_STEPS)
        ]
        if not hopes or min(hopes)[0] > patience or time.process_time() > deadline:
            return _trimmed(case, min(met), error) if met else min(trials, key=lambda t: t.error)
        last = min(hopes)[1]
        growth = last.growth(error) if last.error < 1e-3 else 2
        trials.append(_run(case, *last[1:3], math.ceil(last.steps * growth)))
        if 1e-5 > last.error < trials[-1].error and growth > 1.5:
            dropped = last.grading


def peer(plot: str | None) -> None:
    print("| Problem | `tol` | pycaputo's best, ms | Its error | `fdeint`, ms | Its error | × |")
    print("|---|---|---|---|---|---|---|")
    curves: dict[str, list[list[float]]] = {}
    for name, case in CASES.items():
        pycaputo(case, METHODS[0], 1, 8)  # its first call imports SciPy
        choices = list(product(METHODS, GRADINGS))
        trials = [_run(case, *choice, steps) for steps in (32, 48) for choice in choices]
        for error in ERRORS:
            best, run = best_of_pycaputo(case, error, trials), ours(case, error)
            if best.seconds < 0.2:
                theirs, own = fastest(partial(pycaputo, case, *best[1:4]), run)
            else:
                theirs, own = best.seconds, fastest(run)[0]
            reached = case.error(case.outputs.numpy(), run()[:, 0].numpy())
            curves.setdefault(name, []).append([best.error, theirs, reached, own])
            print(
                f"| {name} | {error:.0e} | {1e3 * theirs:.1f} ({best.method}, {best.steps} steps) "
                f"| {best.error:.1e} | {1e3 * own:.1f} | {reached:.0e} | "
                f"{'over ' * (best.error > error)}{theirs / own:.1f} |",
                flush=True,
            )
    if plot:
        _draw(curves, plot)


def _draw(curves: dict[str, list[list[float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for index, (name, curve) in enumerate(curves.items()):
        their_errors, theirs, errors, own = zip(*curve, strict=True)
        axes.loglog(their_errors, theirs, f"C{index}s--", label=f"pycaputo's best: {name}")
        axes.loglog(errors, own, f"C{index}o-", label=f"fdeint: {name}")
    axes.set(xlabel="largest error", ylabel="seconds", title=f"α = {ORDER}")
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
