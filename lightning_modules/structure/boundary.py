"""Reads `--model.boundary`, as in  "x(fixed=0, no-flux); y(periodic)"."""

import math
import re
from typing import NamedTuple

from datamodules.errors import InputError, require
from datamodules.trajectories import Names

KINDS = ("periodic", "wall", "fixed", "no-flux", "flux", "robin", "measured")
SYNONYMS = {"dirichlet": "fixed", "neumann": "flux", "walls": "wall", "no flux": "no-flux"}
_ENTRY = re.compile(r"(.*)\((.*)\)")
_SIDE = re.compile(r"(?P<kind>[^=@]+)(=(?P<value>[^=@]+))?(@(?P<place>[^=@]+))?")


class Wish(NamedTuple):
    """What the user has said of one wall. A `value` is that of the state, or of its derivative."""

    kind: str = "wall"
    value: float | None = None
    place: float | None = None


# By axis, side and state.
Wishes = dict[tuple[int, int, int], Wish]


def wishes_of(text: str | None, names: Names) -> Wishes:
    """An entry may name an axis and a state before brackets. It gives both sides, or each."""
    wishes = {}
    for entry in filter(str.strip, (text or "").split(";")):
        found = _ENTRY.fullmatch(entry.strip())
        labels, body = found.groups() if found else ("", entry)
        for label in labels.split():
            require(
                label in (*names.space, *names.states),
                f"--model.boundary: {label!r} is none of the axes and states, "
                f"{', '.join((*names.space, *names.states))}",
            )
        sides = [*map(_wish, body.split(","))]
        require(
            len(sides) <= 2 and len({side.kind == "periodic" for side in sides}) == 1,
            f"--model.boundary: {body.strip()!r} must be periodic, or give one wall or two",
        )
        for axis in _named(names.space, labels.split()):
            for state in _named(names.states, labels.split()):
                wishes[axis, 0, state] = sides[0]
                wishes[axis, 1, state] = sides[-1]
    return wishes


def _named(names: tuple[str, ...], labels: list[str]) -> list[int]:
    return [k for k, name in enumerate(names) if name in labels] or [*range(len(names))]


def _wish(text: str) -> Wish:
    error = InputError(
        f"--model.boundary: {text.strip()!r} is not one of {', '.join(KINDS)}. Give one wall or "
        "two, for all axes or by name, as in 'x(fixed=20, no-flux); y(periodic)'"
    )
    if not (found := _SIDE.fullmatch(text)):
        raise error
    kind = found["kind"].strip().lower()
    kind = SYNONYMS.get(kind, kind)
    try:
        value, place = (float(found[name]) if found[name] else None for name in ("value", "place"))
    except ValueError:
        raise error from None
    finite = math.isfinite((value or 0) + (place or 0))
    if kind not in KINDS or not finite or (value is not None and kind not in ("fixed", "flux")):
        raise error
    return Wish("flux", 0.0, place) if kind == "no-flux" else Wish(kind, value, place)
