"""What learns: FNODE, NeuralFDE and NeuralODE. `load` opens a fitted one."""

from lightning_modules.checkpoint import load
from lightning_modules.fnode import FNODE
from lightning_modules.neural_fde import NeuralFDE
from lightning_modules.neural_ode import NeuralODE

__all__ = ["FNODE", "NeuralFDE", "NeuralODE", "load"]
