"""Works out which axis of an array is time, space, trajectory or state."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.errors import InputError, require
from datamodules.readers.request import plain

TIME = "time"
RUN = "trajectory"
STATE = "state"
# An unexplained axis of a lone array could list this many states as well as trajectories.
MOST_COMPONENTS = 12
NAMED = {"t": TIME, "time": TIME} | dict.fromkeys(("state", "states", "component"), STATE)
NAMED |= dict.fromkeys(("run", "trajectory", "member", "realization"), RUN)


class Arrangement(NamedTuple):
    """An array's own shape, and the role of each of its axes that is longer than one."""

    shape: tuple[int, ...]
    roles: tuple[str, ...]

    def to_standard(self, values: np.ndarray, order: list[str]) -> np.ndarray:
        """With one axis for each role in `order`, of length one where the array has none."""
        values = values.squeeze().transpose([self.roles.index(r) for r in order if r in self.roles])
        return values[tuple(slice(None) if role in self.roles else None for role in order)]

    def restore(self, values: np.ndarray, order: list[str]) -> np.ndarray:
        present = [role for role in order if role in self.roles]
        values = values[tuple(slice(None) if role in self.roles else 0 for role in order)]
        values = values.transpose([present.index(role) for role in self.roles])
        return np.expand_dims(values, [axis for axis, size in enumerate(self.shape) if size == 1])


def named_roles(axes: tuple[str, ...], time: object, space: tuple[str, ...]) -> tuple[str, ...]:
    """`--data.axes` as roles. A name that is nothing else stands for the trajectories."""
    known = NAMED | {plain(time): TIME} | {plain(name): name for name in space}
    roles = tuple(known.get(plain(axis), RUN) for axis in axes)
    require(
        not roles or (len(set(roles)) == len(roles) and {TIME, *space} <= set(roles)),
        "--data.axes must name time and each space axis once, "
        f"as in [trajectory,{','.join(['time', *space])}]",
    )
    return roles


def arrange(
    path: Path,
    name: str,
    shape: tuple[int, ...],
    lengths: dict[str, int],
    given: tuple[str, ...],
    twins: set[frozenset[str]],
    *,
    complete: bool,
    alone: bool = False,
    components: bool = False,
) -> Arrangement:
    """Match axes to roles by `lengths`. Roles that are not in it may have any length.

    `given` settles a tie, and `twins` are pairs of space axes whose order makes no difference.
    A `complete` array has every axis of time and space. An axis that is left over lists
    trajectories, or `components` if it is short. For a state that is `alone`, it could be either.
    """
    sizes = tuple(size for size in shape if size > 1)
    if len(given) == len(shape):
        given = tuple(role for role, size in zip(given, shape, strict=True) if size > 1)
    roles = list(dict.fromkeys([*lengths, TIME, RUN, *given, *[STATE] * components]))
    needed = (
        {role for role in roles if role not in (RUN, STATE) and lengths.get(role) != 1}
        if complete
        else set()
    )
    options = [
        option
        for option in itertools.permutations(roles, len(sizes))
        if needed <= set(option)
        and all(lengths.get(r, s) == s for r, s in zip(option, sizes, strict=True))
    ]
    if components and not given:
        short = [o for o in options if STATE in o and sizes[o.index(STATE)] <= MOST_COMPONENTS]
        options = short or [o for o in options if STATE not in o]
    if given:
        options = [o for o in options if o == tuple(role for role in given if role in o)]
    for a, b in (sorted(pair, key=roles.index) for pair in twins if not given):
        options = [o for o in options if a not in o or b not in o or o.index(a) < o.index(b)]
    described = ", ".join(f"{role} {length}" for role, length in lengths.items())
    require(
        options,
        f"{path}: the shape {shape} of array {name!r} does not fit the lengths ({described}). "
        "If one of its axes lists components, call that `state` in --data.axes",
    )
    choices = [f"[{','.join(option)}]" for option in options[:2]]
    if alone and RUN in options[0] and sizes[options[0].index(RUN)] <= MOST_COMPONENTS:
        choices = [choices[0], choices[0].replace(RUN, STATE)]
    if len(choices) > 1:
        raise InputError(
            f"{path}: the axes of array {name!r}, of shape {shape}, cannot be told apart; "
            f"name them in order, as in --data.axes {' or '.join(choices)}"
        )
    return Arrangement(shape, options[0])
