"""What learns: FNODE, NeuralFDE and NeuralODE. `fit` makes one from arrays, `load` opens one."""

from lightning_modules.checkpoint import load
from lightning_modules.exporting import export
from lightning_modules.fnode import FNODE
from lightning_modules.neural_fde import NeuralFDE
from lightning_modules.neural_ode import NeuralODE
from lightning_modules.training import fit

__all__ = ["FNODE", "NeuralFDE", "NeuralODE", "export", "fit", "load"]
