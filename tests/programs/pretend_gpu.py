"""The `fieldfit` command on a device that is emulated on the CPU, and is as strict as a GPU.

Mixing its tensors with the host's is an error, as is handing one to NumPy. It counts each time that
the host would wait for it. Usage: python pretend_gpu.py '[["fit", ...], ["test", ...]]'
"""

import json
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.__future__.set_overwrite_module_params_on_conversion(True)
DEVICE, CPU, aten = torch.device("pretend", 0), torch.device("cpu"), torch.ops.aten
COUNTS = Counter()
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.allclose, aten.masked_select)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        values = values.resolve_conj()
        tensor = cls._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return emulate(func, args, kwargs or {})

    def tolist(self):
        return self.detach().cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy) if isinstance(self, torch.nn.Parameter) else copy


def each(change, item):
    """torch's own tree_map would take most of the time."""
    if isinstance(item, (list, tuple)):
        return type(item)([each(change, x) for x in item])
    return change(item) if isinstance(item, torch.Tensor) else item


def emulate(func, args, kwargs):
    tensors = []
    each(tensors.append, (args, *kwargs.values()))
    own = {id(x.held): x for x in tensors if isinstance(x, OnDevice)}
    target = kwargs.get("device")
    there = bool(own) if target is None else target.type == DEVICE.type
    if not (own or there):
        return func(*args, **kwargs)
    host = [x for x in tensors if not isinstance(x, OnDevice) and x.ndim]
    if func.overloadpacket in INDEXING and isinstance(args[0], OnDevice):
        mixed = any(x is y for x in host for y in args[2:])
    else:
        written = func._schema.is_mutable and torch.is_tensor(args[0]) and args[0].is_cpu
        mixed = own and (host or written) and func.overloadpacket is not aten.copy_
    if mixed or (there and kwargs.get("generator")):
        raise RuntimeError(f"{func} mixes the device and the host")
    COUNTS["waits"] += func.overloadpacket in WAITS or bool(host) or not there
    args, *values = each(lambda x: getattr(x, "held", x), (args, *kwargs.values()))
    kwargs = dict(zip(kwargs, values, strict=True))
    if target is not None:
        kwargs["device"] = CPU
    result = func(*args, **kwargs)
    if not there or (func.overloadpacket is aten.copy_ and id(args[0]) not in own):
        return result

    def wrap(x):
        known = own.get(id(x))
        if known is not None and func._schema.is_mutable and known.shape != x.shape:
            with torch._C._DisableTorchDispatch():
                known.data = OnDevice(x)
        return known if known is not None and func._schema.is_mutable else OnDevice(x)

    return each(wrap, result)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return emulate(func, args, kwargs or {})


@torch.library.impl("aten::empty_strided", "privateuseone")
def empty_strided(size, stride, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::empty.memory_format", "privateuseone")
def empty(size, dtype=None, **_):
    return OnDevice(torch.empty(size, dtype=dtype))


@torch.library.impl("aten::_copy_from", "privateuseone")
def copy_from(source, target, non_blocking=False):
    COUNTS["waits"] += 1
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def main():
    from lightning import Callback
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    import cli
    from lightning_modules.commands import Commands

    class Steps(Callback):
        """Prints the most waits in a step of matching, apart from an epoch's first and last."""

        most = None

        def on_train_batch_start(self, *_):
            self.before = COUNTS["waits"]

        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            assert model.schedule.vector is None or model.schedule.vector.device == DEVICE
            if (
                model.schedule.stage.name == "matching"
                and 0 < index < model.schedule.stage.steps - 1
            ):
                self.most = max(self.most or 0, COUNTS["waits"] - self.before)

        def on_train_end(self, *_):
            print(f"Waits in a step of matching: {self.most}")

    class Strategy(SingleDeviceStrategy):
        def setup(self, trainer):
            trainer.callbacks.insert(0, Steps())
            super().setup(trainer)

    CPUAccelerator.setup_device = lambda self, device: None
    build = Commands.instantiate_trainer
    Commands.instantiate_trainer = lambda self: build(self, strategy=Strategy(DEVICE))
    with Factories(), torch.autograd.set_multithreading_enabled(False):
        with pytest.raises(RuntimeError, match="mixes"):
            torch.ones(2, device=DEVICE) + torch.ones(2)
        for command in json.loads(sys.argv[1]):
            cli.main(command)


if __name__ == "__main__":
    main()
