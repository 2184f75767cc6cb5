"""Networks: their shape and scaling as a value, apart from their weights."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from datamodules.errors import InputError
from lightning_modules.fields.parameters import Block

BUILT_IN = ("default", "linear", "mlp")
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"tanh": torch.tanh, "silu": nn.functional.silu}


class Network(NamedTuple):
    """gain × core((inputs − centre) / reach), with its weights in the block of this name.

    `kind` is the activation of a perceptron with these `sizes`, each of whose layers is a matrix
    of (inputs + 1, outputs). Or it is the path of a user's class, whose tensors have the `layout`.
    """

    name: str
    kind: str
    sizes: tuple[int, ...]
    centre: tuple[float, ...]
    reach: tuple[float, ...]
    gain: tuple[float, ...]
    layout: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @property
    def built_in(self) -> bool:
        return self.kind in ACTIVATIONS

    @property
    def parts(self) -> list[int]:
        """The sizes of its matrices and biases, in their order in the block."""
        if self.built_in:
            return [size for a, b in pairwise(self.sizes) for size in (a * b, b)]
        return [math.prod(shape) for _, shape in self.layout]

    def core(
        self, weights: Tensor, activations: dict[str, Callable] = ACTIVATIONS
    ) -> Callable[[Tensor], Tensor]:
        """From standardised inputs to outputs of about unit size."""
        parts = weights.split(self.parts)
        if not self.built_in:
            module = _instance(self.kind, self.sizes[0], self.sizes[-1], weights.device)
            own = module.state_dict()
            tensors = {
                name: part.view(shape)
                if own[name].is_floating_point()
                else part.view(shape).to(own[name].dtype)
                for (name, shape), part in zip(self.layout, parts, strict=True)
            }
            return lambda x: functional_call(module, tensors, x, tie_weights=False)
        *hidden, last = (
            (w.view(-1, len(b)).T, b) for w, b in zip(parts[::2], parts[1::2], strict=True)
        )

        def perceptron(x: Tensor) -> Tensor:
            for layer in hidden:
                x = activations[self.kind](nn.functional.linear(x, *layer))
            return nn.functional.linear(x, *last)

        return perceptron


def initialised(network: Network, seed: int) -> tuple[Network, Block]:
    """A perceptron's last layer starts at zero, so that adding it changes nothing at first."""
    if network.built_in:
        random, (*hidden, (a, b)) = np.random.default_rng(seed), pairwise(network.sizes)
        layers = [random.uniform(-1, 1, (m + 1) * n) / m**0.5 for m, n in hidden]
        return network, Block.of(np.concatenate([*layers, np.zeros((a + 1) * b)]))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = _user_network(network.kind, network.sizes[0], network.sizes[-1])
    named = module.state_dict(keep_vars=True)
    return from_tensors(network, named, [tensor.requires_grad for tensor in named.values()])


def from_tensors(
    network: Network, named: dict[str, Tensor], free: Sequence[bool]
) -> tuple[Network, Block]:
    """For a user's class with this `state_dict`."""
    network = network._replace(layout=tuple((k, tuple(v.shape)) for k, v in named.items()))
    values = [value for tensor in named.values() for value in tensor.flatten().tolist()]
    return network, Block.of(values, np.repeat(free, network.parts))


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


def _user_network(class_path: str, inputs: int, outputs: int) -> nn.Module:
    try:
        return user_class(class_path)(inputs, outputs).double().eval()
    except TypeError as error:
        raise InputError(
            f"--model.field {class_path!r} must take (inputs, outputs): {error}"
        ) from error


@cache
def _instance(class_path: str, inputs: int, outputs: int, device: torch.device) -> nn.Module:
    """Only its code is used, with weights that are passed in."""
    with torch.random.fork_rng(devices=[]):
        return _user_network(class_path, inputs, outputs).to(device)
