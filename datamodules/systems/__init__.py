"""Generated systems. Each is found by its `name`, or else by that of its file in this folder."""

import importlib
import inspect
import pkgutil
from typing import Any

from datamodules.errors import require


def find_system(name: str, kind: type) -> Any:
    """The system that `--data.system` names, among the subclasses of `kind`."""
    found = {}
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        for _, system in inspect.getmembers(module, inspect.isclass):
            own = system.__module__ == module.__name__ and file.name != "base"
            if own and issubclass(system, kind):
                found[getattr(system, "name", file.name)] = system
    require(name in found, f"--data.system {name!r} is not one of {', '.join(found)}")
    return found[name]()
