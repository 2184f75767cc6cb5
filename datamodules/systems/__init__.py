"""Generated systems, by the name that `--data.system` takes."""

from datamodules.systems.base import ControlledSystem, FractionalSystem
from datamodules.systems.cubic2d import Cubic2D
from datamodules.systems.fractional import (
    Capacitor,
    PopulationGrowth,
    RelaxationOscillation,
    SubstanceDecay,
)
from datamodules.systems.lorenz import Lorenz

ORDINARY: dict[str, ControlledSystem] = {"cubic2d": Cubic2D(), "lorenz": Lorenz()}
FRACTIONAL: dict[str, FractionalSystem] = {
    "ro": RelaxationOscillation(),
    "pg": PopulationGrowth(),
    "rc": Capacitor(),
    "sd": SubstanceDecay(),
}
