"""What FNODE and NeuralODE ask of an ODE or a PDE."""

from abc import ABC, abstractmethod

from torch import Tensor

from datamodules.targets import Targets
from datamodules.trajectories import Trajectories
from lightning_modules.fields.field import Field
from lightning_modules.fitting.matching import Samples
from solvers.controls import Control


class Flow(ABC):
    """`strict` asks for the solver's full accuracy and patience, which a fit's own checks spare."""

    field: Field
    strict = True
    # The model's own relative RMS error, as far as it is known. A solver need not be far better.
    error = 0.0

    @abstractmethod
    def samples(self, targets: Targets) -> Samples:
        """The field's inputs and the rates to match."""

    @abstractmethod
    def regression(self, targets: Targets, samples: Samples) -> tuple[Tensor, int]:
        """As `matching.regression`, and the number of independent rows behind it."""

    def on(self, data: Trajectories) -> "Flow":
        """This flow on the domain of `data`."""
        return self

    def beside_network(self, targets: Targets) -> Tensor | None:
        """Coefficients for a network to add to, where the best polynomial alone is no good base."""
        return None

    @abstractmethod
    def rollout(self, y0: Tensor, times: Tensor, control: Control) -> Tensor:
        """(trajectories, samples, *grid, states), NaN from where a trajectory diverges."""

    @abstractmethod
    def start(self, history: Trajectories) -> Tensor:
        """The whole state at the last sample of each history."""
