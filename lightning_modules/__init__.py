"""What learns: FNODE, NeuralFDE and NeuralODE. `load` opens a fitted one."""

from lightning_modules.checkpoint import load
from lightning_modules.fnode import FNODE

__all__ = ["FNODE", "load"]
