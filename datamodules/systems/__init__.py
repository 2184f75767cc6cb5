"""Generated systems, by the name that `--data.system` takes."""

from datamodules.systems.base import ControlledSystem, FractionalSystem, PartialSystem
from datamodules.systems.cubic2d import Cubic2D
from datamodules.systems.dr import DiffusionReaction
from datamodules.systems.fractional import (
    Capacitor,
    PopulationGrowth,
    RelaxationOscillation,
    SubstanceDecay,
)
from datamodules.systems.kdv import KortewegDeVries
from datamodules.systems.ks import KuramotoSivashinsky
from datamodules.systems.lorenz import Lorenz
from datamodules.systems.ns import NavierStokes

ORDINARY: dict[str, ControlledSystem] = {"cubic2d": Cubic2D(), "lorenz": Lorenz()}
FRACTIONAL: dict[str, FractionalSystem] = {
    "ro": RelaxationOscillation(),
    "pg": PopulationGrowth(),
    "rc": Capacitor(),
    "sd": SubstanceDecay(),
}
PARTIAL: dict[str, PartialSystem] = {
    "kdv": KortewegDeVries(),
    "dr": DiffusionReaction(),
    "ks": KuramotoSivashinsky(),
    "ns": NavierStokes(),
}
