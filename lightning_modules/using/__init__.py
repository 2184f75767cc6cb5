"""A fitted model at work: simulations and their gradients, and its equations in other forms."""

from lightning_modules.using.methods import Usable

__all__ = ["Usable"]
