"""The network inside a field. It maps standardised inputs to rates of about unit size."""

import importlib

from torch import nn

from datamodules.errors import InputError

BUILT_IN = ("default", "linear", "mlp")
ACTIVATIONS = {"tanh": nn.Tanh, "silu": nn.SiLU}


def mlp(inputs: int, outputs: int, width: int, depth: int, activation: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in [inputs, *[width] * (depth - 1)]:
        layers += [nn.Linear(size, width), ACTIVATIONS[activation]()]
    last = nn.Linear(width, outputs)
    nn.init.zeros_(last.weight)  # so that switching the network on changes nothing at first
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last)


def user_class(class_path: str) -> type[nn.Module]:
    module, _, name = class_path.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"--model.field {class_path!r} is not one of {', '.join(BUILT_IN)}, nor a class that "
            f"can be imported ({error})"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"--model.field {class_path!r} is not a torch.nn.Module class")
    return kind


def user_network(class_path: str, inputs: int, outputs: int) -> nn.Module:
    """An instance of the user's own class, which takes the numbers of inputs and outputs."""
    try:
        return user_class(class_path)(inputs, outputs)
    except TypeError as error:
        raise InputError(
            f"--model.field {class_path!r} must take (inputs, outputs): {error}"
        ) from error
