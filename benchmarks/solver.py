"""`solvers.fdeint` beside FDEint and pycaputo.

python benchmarks/solver.py [speed] [precision] [chaos] [long] [--plot work-precision.png]
"""

import argparse
import math
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from solvers import WarmStart, fdeint

ORDER = 0.7
SPAN = 5.0


def side_by_side(*runs: Callable[[], object], seconds: float = 3.0) -> list[float]:
    """Median times of runs that take turns, so that each meets the same machine."""
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < deadline:
        for run, record in zip(runs, times, strict=True):
            run()
            begin = time.perf_counter()
            run()
            record.append(time.perf_counter() - begin)
    return [statistics.median(record) for record in times]


def training_step(
    solver: str, batch: int, states: int, steps: int, train: bool, device: str = "cpu"
) -> Callable:
    """Forward and backward through a d-64-64-d network, with an Adam update if `train`."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(states, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, states)
    ).to(device)
    y0, alpha = (
        torch.randn(batch, states).to(device),
        nn.Parameter(torch.tensor(ORDER, device=device)),
    )
    t = torch.linspace(0, SPAN, steps + 1, device=device)
    target = y0 * torch.exp(-t)[:, None, None]
    optimizer = torch.optim.Adam([*network.parameters(), alpha], lr=1e-3, fused=True)
    warm = WarmStart() if train else None

    def func(t: Tensor, y: Tensor) -> Tensor:
        return network(y)

    def step() -> None:
        if solver == "FDEint":
            from FDEint import FDEint

            y = FDEint(func, t, y0, alpha).transpose(0, 1)
        else:
            y = fdeint(
                func, y0, t, alpha, method=solver, mesh="given", batch_dims=1, warm_start=warm
            )
        optimizer.zero_grad()
        (y - target).square().mean().backward()
        if train:
            optimizer.step()
        if y.is_cuda:
            torch.cuda.synchronize()

    return step


def speed() -> None:
    print("| Batch, states, steps | Use | FDEint, ms | trapezoid, ms | × | PECE, ms | × |")
    print("|---|---|---|---|---|---|---|")
    for size in [(1, 1, 200), (1, 1, 2000), (32, 3, 200), (256, 8, 200)]:
        for train in (False, True):
            runs = [training_step(name, *size, train) for name in ("FDEint", "trapezoid", "pece")]
            peer, *ours = side_by_side(*runs, seconds=5)
            cells = " | ".join(f"{1e3 * own:.1f} | {peer / own:.1f}" for own in ours)
            use = "training" if train else "one solve"
            print(f"| {', '.join(map(str, size))} | {use} | {1e3 * peer:.0f} | {cells} |")


def _pycaputo(name: str, alpha: float, end: float, steps: int, power: float) -> tuple:
    from pycaputo.controller import GivenStepController
    from pycaputo.derivatives import CaputoDerivative
    from pycaputo.events import StepCompleted
    from pycaputo.fode import caputo
    from pycaputo.stepping import evolve

    timesteps = np.diff(end * np.linspace(0, 1, steps + 1) ** power)
    control = GivenStepController(tstart=0.0, tfinal=end, nsteps=steps, timesteps=timesteps)
    extra = {
        "Trapezoidal": {"source_jac": lambda t, y: -np.ones(1)},
        "PECE": {"corrector_iterations": 1},
        "ModifiedPECE": {"corrector_iterations": 1},
    }
    stepper = getattr(caputo, name)(
        ds=(CaputoDerivative(alpha),),
        control=control,
        source=lambda t, y: -y,
        y0=(np.ones(1),),
        **extra.get(name, {}),
    )
    events = [e for e in evolve(stepper, dtinit=timesteps[0]) if isinstance(e, StepCompleted)]
    return np.array([event.t for event in events]), np.array([event.y[0] for event in events])


def _ours(t: Tensor, alpha: float, **options: object) -> tuple:
    y = fdeint(lambda t, y: -y, torch.ones(1, dtype=torch.float64), t, alpha, **options)
    return t.numpy(), y[:, 0].numpy()


def _ladders(alpha: float, end: float) -> Iterator[tuple[str, list[Callable]]]:
    """Each method's runs, from rough to fine."""
    counts = [round(16 * 2 ** (k / 2)) for k in range(18)]
    for power in (2, 3, 4):
        for name in ("Trapezoidal", "PECE", "ModifiedPECE", "ExplicitTrapezoidal"):
            yield (
                f"pycaputo {name}",
                [partial(_pycaputo, name, alpha, end, n, power) for n in counts],
            )
        meshes = [end * torch.linspace(0, 1, n + 1, dtype=torch.float64) ** power for n in counts]
        yield "fdeint, given mesh", [partial(_ours, t, alpha, mesh="given") for t in meshes]
    t = end * torch.linspace(0, 1, 33, dtype=torch.float64) ** 3
    yield "fdeint, tol", [partial(_ours, t, alpha, tol=10 ** (-k / 4)) for k in range(12, 31)]


def precision(plot: str | None, alpha: float = 0.6, end: float = 10.0) -> None:
    """D^α y = −y: the time to reach a largest error, with each method's best grading."""
    from pymittagleffler import mittag_leffler

    curves: dict[str, list[tuple[float, float]]] = {}
    for name, runs in _ladders(alpha, end):
        for run in runs:
            t, y = run()
            error = float(np.abs(y - mittag_leffler(-(t**alpha), alpha, 1.0).real).max())
            seconds = math.inf
            for _ in range(5):
                begin = time.perf_counter()
                run()
                seconds = min(seconds, time.perf_counter() - begin)
                if seconds > 0.1:
                    break
            curves.setdefault(name, []).append((error, seconds))
            if error < 5e-8 or seconds > 1.5:
                break

    def best(prefix: str, error: float) -> tuple[float, str]:
        named = [(name, curve) for name, curve in curves.items() if name.startswith(prefix)]
        return min((s, name) for name, curve in named for e, s in curve if e <= error)

    print("| Error | Best of pycaputo, ms | given mesh, ms | × | `tol`, ms | × |")
    print("|---|---|---|---|---|---|")
    for error in (1e-4, 1e-6, 1e-7):
        peer, name = best("pycaputo", error)
        ours = [best(f"fdeint, {kind}", error)[0] for kind in ("given", "tol")]
        cells = " | ".join(f"{1e3 * own:.1f} | {peer / own:.1f}" for own in ours)
        print(f"| {error:g} | {1e3 * peer:.1f} ({name.split()[1]}) | {cells} |")
    if plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        for name, curve in curves.items():
            front = [p for p in sorted(curve) if p[0] < 1e-2 and p[1] <= best(name, p[0])[0]]
            axes.loglog(*zip(*front, strict=True), "o-", markersize=3, label=name)
        axes.set(
            xlabel="largest error",
            ylabel="seconds",
            title=f"$D^{{{alpha}}} y = -y$ on [0, {end:g}]",
        )
        axes.legend(fontsize="small")
        figure.savefig(plot, dpi=100)


def chaos() -> None:
    from FDEint import FDEint

    def lorenz(t: Tensor, s: Tensor) -> Tensor:
        x, y, z = s.unbind(-1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)

    print("| Batch, steps | FDEint, ms | trapezoid, ms | × | PECE, ms | × |")
    print("|---|---|---|---|---|---|")
    for batch, steps in [(1, 2000), (1, 10_000), (32, 2000)]:
        torch.manual_seed(0)
        y0 = 1 + torch.rand(batch, 3, dtype=torch.float64)
        t = torch.linspace(0, 20, steps + 1, dtype=torch.float64)
        solve = partial(fdeint, lorenz, y0, t, 0.995, mesh="given", batch_dims=1)
        peer, *ours = side_by_side(
            partial(FDEint, lorenz, t, y0, 0.995, dtype=torch.float64),
            solve,
            partial(solve, method="pece"),
        )
        cells = " | ".join(f"{1e3 * own:.0f} | {peer / own:.1f}" for own in ours)
        print(f"| {batch}, {steps} | {1e3 * peer:.0f} | {cells} |")


def long_solve(steps: int, power: float) -> None:
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )
    alpha = torch.tensor(ORDER, requires_grad=True)
    t = SPAN * torch.linspace(0, 1, steps + 1, dtype=torch.float64) ** power

    def run() -> None:
        fdeint(lambda t, y: network(y), torch.ones(1), t, alpha, mesh="given").sum().backward()

    (seconds,) = side_by_side(run, seconds=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"| {'even' if power == 1 else 'graded'} | {steps} | {1e3 * seconds:.0f} | {peak:.0f} |")


def long() -> None:
    """Each solve in a process of its own, so that the peak memory is its own."""
    print("| Mesh | Steps | Forward and backward, ms | Peak memory of the process, MB |")
    print("|---|---|---|---|", flush=True)
    for power in (1, 2):
        for steps in (10_000, 100_000):
            subprocess.run([sys.executable, __file__, "--one", str(steps), str(power)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["long", "speed", "precision", "chaos"])
    parser.add_argument("--plot")
    parser.add_argument("--one", nargs=2, type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.one:
        long_solve(*args.one)
        return
    tables = {
        "speed": speed,
        "precision": partial(precision, args.plot),
        "chaos": chaos,
        "long": long,
    }
    for name in args.tables:
        tables[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
