"""The names that a system's leaves have in text."""

import re

from lightning_modules.fields.expressions import Expr, state
from lightning_modules.fields.system import System
from solvers.spectral.space import Operator

IDENTIFIER = r"[^\W\d]\w*"


def name_of(leaf: Expr, system: System) -> str:
    """A hidden derivative x' is x_t, and a state that only stands behind an output x is x_state."""
    if leaf.op == "slope":
        assert system.domain is not None
        field = (*system.states, *system.controls)[leaf.value[0]]
        return Operator(*leaf.value[1:]).label(field, system.domain.axes)
    if leaf.op != "state":
        names = {"control": system.controls, "output": system.measured}
        return "t" if leaf.op == "time" else names[leaf.op][leaf.value]
    name = system.states[leaf.value]
    if name in system.measured:
        shown = system.outputs[system.measured.index(name)] == state(leaf.value)
        return name if shown else f"{name}_state"
    stem = name.rstrip("'")
    return name if stem == name else f"{stem}_{'t' * (len(name) - len(stem))}"


def quoted(name: str) -> str:
    """In backquotes, inside which one is written twice, unless it is an identifier."""
    return name if re.fullmatch(IDENTIFIER, name) else "`" + name.replace("`", "``") + "`"
