"""Whether NeuralFDE finds memory where it is, and only there.

python benchmarks/memory.py [ordinary] [fractional] [above] [network] [long] [fields]
    [--cases 0 1 2] [--seed 0]
"""

import argparse
import time
from collections.abc import Callable, Iterable

import numpy as np
import torch
from harness import header, row
from pymittagleffler import mittag_leffler
from scipy.integrate import solve_ivp

from lightning_modules import NeuralFDE, fit
from solvers import fdeint

Record = tuple[np.ndarray, np.ndarray, np.ndarray | None]


def relaxation(t: np.ndarray, alpha: float, rate: float = 1.0, beta: float = 1.0) -> np.ndarray:
    return mittag_leffler(-rate * t**alpha, alpha, beta).real


def noisy(values: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    return values + share * values.std() * random.standard_normal(values.shape)


def waves(random: np.random.Generator, runs: int) -> Callable[[object], torch.Tensor]:
    """A smooth control for each run, as (times, runs)."""
    omega = torch.from_numpy(np.exp(random.uniform(np.log(0.1), np.log(3), (runs, 6))))
    phase = torch.from_numpy(random.uniform(0, 2 * np.pi, (runs, 6)))
    return lambda t: (
        (torch.as_tensor(t).double()[..., None, None] * omega + phase).sin().sum(-1) / 2
    )


def ordinary_system(case: int, random: np.random.Generator) -> tuple[str, Record]:
    """Compartments in a chain, or an oscillator with lags behind it. Only the first is measured."""
    hidden = 1 + case % 3
    noise = (0.0, 0.005, 0.01, 0.02)[case % 4]
    kind = ("free", "driven", "oscillator", "nonlinear", "one curve")[case % 5]
    runs = {"one curve": 1, "driven": 2}.get(kind, 5)
    matrix = np.diag([-random.uniform(0.1, 0.6), *[0.0] * hidden])
    for k in range(hidden):
        forth, back = np.exp(random.uniform(np.log(0.15), np.log(2), 2))
        matrix[k : k + 2, k : k + 2] += [[-forth, back], [forth, -back]]
    if kind == "oscillator":
        matrix[:2, :2] = [[0, 1], [-random.uniform(0.5, 3), -random.uniform(0.3, 1)]]
    starts = random.uniform(0.3, 2, (hidden + 1, runs))
    starts[1:] *= case % 2  # the hidden states of every other case start at rest
    control = waves(random, runs)

    def rate(t: float, flat: np.ndarray) -> np.ndarray:
        x = flat.reshape(starts.shape)
        rates = matrix @ x
        rates[0] += control(np.float64(t)).numpy() if kind == "driven" else 0
        rates[0] -= (kind == "nonlinear") * 0.5 * x[0] ** 2
        return rates.ravel()

    t = np.linspace(0, 20, 201)
    y = solve_ivp(rate, (0, 20), starts.ravel(), "DOP853", t, rtol=1e-10, atol=1e-12).y[:runs].T
    u = control(t).numpy()[..., None] if kind == "driven" else None
    return f"{kind}, {hidden} hidden, {noise:.1%}", (t, noisy(y, noise, random)[..., None], u)


def fractional_system(case: int, random: np.random.Generator) -> tuple[str, Record]:
    alpha = 0.3 + 0.55 * (case * 7 % 20) / 19
    kind = ("free", "driven", "logarithmic times", "nonlinear", "one curve")[case % 5]
    runs = {"one curve": 1, "driven": 2}.get(kind, 4)
    t = np.linspace(0, 20, 201)
    t = np.append(0, np.geomspace(0.02, 200, 120)) if kind == "logarithmic times" else t
    decay = random.uniform(0.4, 2)
    control = waves(random, runs)

    def rate(t: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return (kind == "driven") * control(t) - decay * x - (kind == "nonlinear") * 0.5 * x**2

    y = fdeint(rate, torch.from_numpy(random.uniform(0.3, 2, runs)), t, alpha, tol=1e-5).numpy()
    u = control(t).numpy()[..., None] if kind == "driven" else None
    return f"{kind}, α = {alpha:.3f}", (t, noisy(y, 0.01, random)[..., None], u)


def timed(record: Record, **options: object) -> tuple[NeuralFDE, float]:
    begin = time.process_time()
    model = fit(*record, model=NeuralFDE(**options))
    return model, time.process_time() - begin


def verdicts(make: Callable, cases: Iterable[int], seed: int) -> None:
    header("Case", "System", "Memory", "α", "States", "Error", "CPU seconds")
    found = []
    for case in cases:
        name, record = make(case, np.random.default_rng([seed, case]))
        model, seconds = timed(record)
        found.append(model.facts["memory"])
        states = len(model.fitted.system.states)
        error = model.schedule.now.best_score.error
        row(case, name, found[-1], model.facts["alpha"], states, error, seconds)
    print(", ".join(f"{each}: {found.count(each)}" for each in (True, None, False)))


def above(cases: Iterable[int], seed: int) -> None:
    """D^α x = −k x from four starts, with slopes in every other case."""
    header("Case", "α", "Noise", "Slopes", "Error in α", "Held", "States", "Memory", "CPU seconds")
    t = np.linspace(0, 15, 151)
    for case in cases:
        random = np.random.default_rng([seed, case])
        alpha = 1.1 + 0.2 * (case // 4)
        noise = 0.01 * (case % 2)
        sloped = case % 4 > 1
        rate = random.uniform(0.5, 2)
        starts, slopes = random.uniform(-2, 2, (2, 4))
        y = np.outer(relaxation(t, alpha, rate), starts)
        y += sloped * np.outer(t * relaxation(t, alpha, rate, 2.0), slopes)
        model, seconds = timed((t, noisy(y, noise, random)[..., None], None))
        facts = model.facts
        held = facts["alpha_low"] <= alpha <= facts["alpha_high"]
        states = len(model.fitted.system.states)
        error = facts["alpha"] - alpha
        row(case, alpha, noise, sloped, error, held, states, facts["memory"], seconds)


def network(seed: int) -> None:
    """Twelve coupled states at α = 0.7, and 19,724 weights, by the joint stage alone."""
    random = np.random.default_rng(seed)
    coupling = torch.from_numpy(random.standard_normal((12, 12)) / 12**0.5)
    starts = torch.from_numpy(random.uniform(-2, 2, (72, 12)))
    t = np.linspace(0, 5, 51)
    y = fdeint(lambda t, x: x.tanh() @ coupling - x, starts, t, 0.7, tol=1e-4, batch_dims=1).numpy()
    alone = {"start": False, "finish": False, "interval": False}
    model, seconds = timed((t, y[:, :64], None), field="mlp", width=128, **alone)
    errors = [
        np.square(model.simulate(part[0], t) - part).mean() / part.var()
        for part in (y[:, :64], y[:, 64:])
    ]
    header("α", "MSE / variance", "The same from new starts", "CPU seconds")
    row(f"{float(model.alpha):.4f}", *errors, seconds)


def long_records(cases: Iterable[int], seed: int) -> None:
    """D^0.6 x = u − x."""
    header("Case", "Rows", "Noise", "Control", "α", "Equation", "CPU seconds")
    settings = [
        (10**6, 0.0, None),
        (10**6, 0.01, None),
        (400_000, 0.01, "late"),
        (10**5, 0.01, "busy"),
    ]
    for case in cases:
        rows, noise, kind = settings[case]
        random = np.random.default_rng([seed, case])
        t = np.linspace(0, 100 if kind is None else rows / 50, rows)
        knots = np.geomspace(t[1], t[-1], 4000)
        decayed = np.append(1, np.interp(np.log(t[1:]), np.log(knots), relaxation(knots, 0.6)))
        u = np.zeros(rows)
        if kind == "late":
            u[int(0.9 * rows) :][:60] = 1
        if kind == "busy":
            u = random.standard_normal(rows // 25).repeat(25)
        spectra = (np.fft.rfft(part, 2 * rows) for part in (np.diff(u, prepend=0), 1 - decayed))
        y = 2 * decayed + np.fft.irfft(next(spectra) * next(spectra))[:rows]
        controls = None if kind is None else u[:, None]
        model, seconds = timed((t, noisy(y, noise, random)[:, None], controls))
        row(case, rows, noise, kind, f"{float(model.alpha):.4f}", model.equation, seconds)


def subdiffusion(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """D^0.6 u = 0.1 u_xx on a ring, exactly."""
    t, x = np.linspace(0, 5, 101), np.arange(32) * np.pi / 16
    u = 0
    for k in range(1, 5):
        size, phase = random.standard_normal((2, 5, 1))
        u = u + relaxation(t, 0.6, 0.1 * k**2)[:, None, None] * size * np.sin(k * x + 3 * phase) / k
    return t, x, u


def fronts(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """D^0.7 u = 0.05 u_xx + u − u² with no flux through the walls, in cosines."""
    t, x, k = np.linspace(0, 4, 81), np.linspace(0, 2, 41), np.arange(24)
    cosines = torch.from_numpy(np.cos(np.outer(k, np.arange(48) + 0.5) * np.pi / 48))
    back, linear = torch.linalg.pinv(cosines), torch.from_numpy(1 - 0.05 * (k * np.pi / 2) ** 2)
    starts = np.zeros((4, 24))
    starts[:, :5] = random.uniform([0.3, *[-0.12] * 4], [0.9, *[0.12] * 4], (4, 5))

    def rate(t: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        return linear * s - (s @ cosines) ** 2 @ back

    found = fdeint(rate, torch.from_numpy(starts), t, 0.7, tol=1e-4, batch_dims=1).numpy()
    return t, x, found @ np.cos(np.outer(k, x) * np.pi / 2)


def fields(cases: Iterable[int], seed: int) -> None:
    header("Case", "System", "Noise", "α", "Equation", "Memory", "CPU seconds")
    for case in cases:
        random = np.random.default_rng([seed, case])
        make, noise = (subdiffusion, fronts)[case % 2], 0.01 * (case // 2)
        t, x, u = make(random)
        begin = time.process_time()
        values = noisy(u, noise, random)[..., None]
        model = fit(t, values, space={"x": x}, names=["u"], model=NeuralFDE())
        found = (f"{float(model.alpha):.4f}", model.equation, model.facts["memory"])
        row(case, make.__doc__.rstrip("."), noise, *found, time.process_time() - begin)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["ordinary", "fractional", "above"])
    parser.add_argument("--cases", type=int, nargs="*", help="only these rows")
    parser.add_argument("--seed", type=int, default=0, help="of the systems and their noise")
    args = parser.parse_args()
    tables = {
        "ordinary": lambda: verdicts(ordinary_system, args.cases or range(20), args.seed),
        "fractional": lambda: verdicts(fractional_system, args.cases or range(20), args.seed),
        "above": lambda: above(args.cases or range(20), args.seed),
        "network": lambda: network(args.seed),
        "fields": lambda: fields(args.cases or range(4), args.seed),
        "long": lambda: long_records(args.cases or range(4), args.seed),
    }
    for name in args.tables:
        tables[name]()


if __name__ == "__main__":
    main()
