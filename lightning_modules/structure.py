"""Chooses a first-order model's hidden states and its controls' interpolation."""

from typing import TYPE_CHECKING

from lightning_modules.base import INTERPOLATIONS

if TYPE_CHECKING:
    from lightning_modules.first_order import FirstOrderModel


def choose_structure(model: "FirstOrderModel") -> None:
    hidden, interpolation = model.hparams["hidden"], model.hparams["interpolation"]
    model.adopt(hidden or 0, INTERPOLATIONS.get(interpolation, 3))
