"""A model as the plain values that a checkpoint may hold, and back."""

from dataclasses import fields
from typing import Any

import torch

from lightning_modules.fields.domain import Domain
from lightning_modules.fields.expressions import Expr
from lightning_modules.fields.networks import Network
from lightning_modules.fields.parameters import Block, Parameters
from lightning_modules.fields.system import Delay, Model, System, Term


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, tuple | list) else value


def to_plain(model: Model | None) -> dict[str, Any] | None:
    if model is None:
        return None
    return {
        "system": {
            f.name: _tuples(getattr(model.system, f.name)) for f in fields(System) if f.init
        },
        "parameters": {
            name: {key: torch.tensor(part) for key, part in block._asdict().items()}
            for name, block in model.parameters.blocks.items()
        },
    }


def _expr(plain: Any) -> Expr:
    op, args, value = plain
    return Expr(op, tuple(map(_expr, args)), value)


def from_plain(plain: dict[str, Any]) -> Model:
    system = {name: _tuples(value) for name, value in plain["system"].items()}
    system |= {name: tuple(map(_expr, system[name])) for name in ("rates", "outputs", "orders")}
    for name, kind in {"terms": Term, "starts": Term, "jumps": Term, "delays": Delay}.items():
        system[name] = tuple(kind(place, _expr(expr)) for place, expr in system[name])
    system["networks"] = tuple(Network(*network) for network in system["networks"])
    system["domain"] = system["domain"] and Domain.restored(system["domain"])
    blocks = {
        name: Block.of(**{key: part.cpu().numpy() for key, part in block.items()})
        for name, block in plain["parameters"].items()
    }
    return Model(System(**system), Parameters(blocks))
