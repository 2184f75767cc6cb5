"""Systems that are not polynomial, in assorted units, simulated by SciPy and saved as tables."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp


@dataclass(frozen=True)
class Forced:
    """The rate is written in units of order one. The file is in `time_unit` and `state_unit`."""

    rate: Callable
    low: tuple[float, float]
    high: tuple[float, float]
    mean: float
    swing: float
    time_unit: float = 1.0
    state_unit: float = 1.0

    def control(self, random: np.random.Generator) -> Callable:
        omega, phase = random.uniform(0.3, 2.5, 5), random.uniform(0, 2 * np.pi, 5)
        return lambda t: (
            self.mean + self.swing * np.sin(np.multiply.outer(t, omega) + phase).sum(-1) / 5
        )

    def save(
        self, path: Path, count: int, seed: int, noise: float = 0.0, alpha: float = 1.0
    ) -> None:
        random, t, frames = np.random.default_rng(seed), np.linspace(0, 10, 301), []
        for run in range(count):
            u, y0 = self.control(random), random.uniform(self.low, self.high)
            y = self._solve(u, y0, t, alpha)
            y = (
                y + noise * y.std(1, keepdims=True) * random.standard_normal(y.shape)
            ) * self.state_unit
            frames.append(
                pd.DataFrame({"run": run, "t": t * self.time_unit, "x": y[0], "y": y[1], "u": u(t)})
            )
        pd.concat(frames).to_csv(path, index=False)

    def _solve(self, u: Callable, y0: np.ndarray, t: np.ndarray, alpha: float) -> np.ndarray:
        if alpha == 1:
            return solve_ivp(
                lambda t, y: self.rate(*y, u(t)),
                t[[0, -1]],
                y0,
                "DOP853",
                t,
                rtol=1e-10,
                atol=1e-12,
            ).y
        import torch

        from solvers.fractional.problem import Problem
        from solvers.fractional.rate import Rate
        from solvers.fractional.refinement import solve_to_tolerance

        def rates(times: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return torch.tensor(np.stack(self.rate(*y[:, 0].numpy().T, u(times.numpy())), -1))[
                :, None
            ]

        problem = Problem(
            Rate(rates), torch.tensor(y0)[None], torch.tensor(alpha, dtype=torch.float64)
        )
        solution = solve_to_tolerance(problem, torch.tensor(t), 1e-6, 10**6)
        return solution.states[torch.searchsorted(solution.mesh, torch.tensor(t)), 0].numpy().T


COLUMNS = (
    "--data.time",
    "t",
    "--data.states",
    "[x,y]",
    "--data.controls",
    "[u]",
    "--data.trajectory",
    "run",
)
FORCED = {
    "pendulum": Forced(lambda x, y, u: [y, -2 * np.sin(x) - 0.5 * y + u], (-2, -1), (2, 1), 0, 2),
    "tanks": Forced(
        lambda x, y, u: [u - np.sqrt(x), np.sqrt(x) - 0.8 * np.sqrt(y)],
        (0.3, 0.3),
        (3, 3),
        1.1,
        1,
        3600,
        1e-4,
    ),
    "friction": Forced(
        lambda x, y, u: [y, -x - 0.5 * np.tanh(4 * y) + np.tanh(u)],
        (-2, -2),
        (2, 2),
        0,
        3,
        1e-4,
        1e5,
    ),
    # No term expresses these two, so they measure the network.
    "cam": Forced(
        lambda x, y, u: [y, u - x - 0.4 * y - np.sin(1.5 * x + np.tanh(2 * y))],
        (-2, -2),
        (2, 2),
        0,
        3,
    ),
    "inhibited": Forced(
        lambda x, y, u: [u - x - 2 * x * y / (0.3 + x + y * y), np.hypot(x, 0.3 * y) - y],
        (0.2, 0.2),
        (2, 2),
        1.3,
        1.2,
    ),
    "reactor": Forced(
        lambda x, y, u: [u - 2 * x * y / (0.5 + x) - 0.3 * x, x * y / (0.5 + x) - 0.5 * y],
        (0.2, 0.3),
        (2, 2),
        1.2,
        1.1,
        60,
        1e3,
    ),
}
