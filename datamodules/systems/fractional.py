"""The Neural FDE paper's four systems."""

from torch import Tensor

from datamodules.systems.base import FractionalSystem, LinearFractionalSystem
from datamodules.trajectories import Names


class RelaxationOscillation(LinearFractionalSystem):
    """D^α x = 1 − x."""

    name, names = "ro", Names(("x",))
    growth, equilibrium = -1.0, 1.0
    start, starts = 0.3, (0.0, 2.0)


class PopulationGrowth(FractionalSystem):
    """D^α P = r P (1 − P / K), with r = 0.1 and K = 1000."""

    name, names = "pg", Names(("P",))
    start, starts = 100.0, (20.0, 2000.0)

    def rate(self, y: Tensor) -> Tensor:
        return 0.1 * y * (1 - y / 1000)


class Capacitor(LinearFractionalSystem):
    """D^α V = V / RC, with R = 100 and C = 0.2. The sign is as the paper prints it."""

    name, names = "rc", Names(("V",))
    growth = 1 / (100 * 0.2)
    start, starts = 10.0, (1.0, 20.0)


class SubstanceDecay(LinearFractionalSystem):
    """D^α N = −λ N, with λ = 0.5."""

    name, names = "sd", Names(("N",))
    growth = -0.5
    start, starts = 100.0, (10.0, 200.0)
