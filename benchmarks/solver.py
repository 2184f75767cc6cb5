"""`solvers.fdeint` beside FDEint.

python benchmarks/solver.py [speed] [chaos] [long]
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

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
    parser.add_argument("tables", nargs="*", default=["long", "speed", "chaos"])
    parser.add_argument("--one", nargs=2, type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.one:
        long_solve(*args.one)
        return
    tables = {"speed": speed, "chaos": chaos, "long": long}
    for name in args.tables:
        tables[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
