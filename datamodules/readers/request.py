"""What the user asked to read from a file, and how a name is matched."""

import difflib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from datamodules.errors import InputError, require

Column = str | int

# The most values that one read may bring into memory, and that may stream from disk.
MOST_VALUES = 2**29
MOST_STREAMED = 2**34


@dataclass(frozen=True)
class Request:
    """The `--data.*` options that concern a single file."""

    states: tuple[Column, ...]
    controls: tuple[Column, ...] = ()
    time: Column | None = None
    dt: float | None = None
    trajectory: Column | None = None
    space: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()
    rows: slice | None = None
    origin: float | str | None = None
    date_format: str | None = None
    long: tuple[Column, ...] = ()
    positions: tuple[float, ...] = ()
    # A file for a fitted model may hold one trajectory, and so lack the column that parts them.
    trajectory_optional: bool = False
    # For `predict`: keep all of the file, and add rows that reach this far past its end.
    keep: bool = False
    horizon: float | str | None = None

    @property
    def streams(self) -> bool:
        """Fields on a grid are worked on a few trajectories at a time, except by `predict`."""
        return bool(self.space) and not (self.keep or self.positions)

    @property
    def numeric(self) -> tuple[Column, ...]:
        values = self.long[1:] or (*self.states, *self.controls)
        return (*([] if self.time is None else [self.time]), *values)

    @property
    def labels(self) -> tuple[Column, ...]:
        return (*([] if self.trajectory is None else [self.trajectory]), *self.long[:1])


def plain(name: object) -> str:
    """A name without the quotes, padding and letter case in which it was saved."""
    return " ".join(str(name).strip().strip("\"'").split()).casefold()


def matches(name: Column, names: Sequence[str]) -> list[int]:
    """Where `name` stands among `names`. An exact spelling wins over a loose one."""
    exact = [k for k, other in enumerate(names) if other.strip() == str(name)]
    return exact or [k for k, other in enumerate(names) if plain(other) == plain(name)]


def locate(name: Column, names: Sequence[str], path: Path, kind: str = "column") -> int:
    found = matches(name, names)
    require(len(found) < 2, f"{path}: more than one {kind} is named {name!r}; rename one")
    if found:
        return found[0]
    known = [other for other in names if other.strip()]
    close = difflib.get_close_matches(plain(name), [plain(other) for other in known], 1, 0.5)
    hint = f" Did you mean {known[matches(close[0], known)[0]].strip()!r}?" if close else ""
    shown = ", ".join(other.strip()[:40] for other in known[:20])
    listing = f"It has: {shown}" if known else "It has no header, so give positions, from 0"
    raise InputError(
        f"{path}: there is no {kind} {name!r}.{hint} {listing}. "
        "Name them with --data.time, --data.states and --data.controls"
    )


def distinct(names: Sequence[str], spell: Callable[[str], str] = str) -> list[str]:
    """The names as a format can `spell` them, numbered where they would then be the same."""
    taken = {name for name in names if spell(name) == name}
    result = []
    for index, name in enumerate(names):
        new = stem = spell(name)
        if new != name or name in names[:index]:
            numbered = (f"{stem}_{k}" for k in itertools.count(2))
            new = next(other for other in itertools.chain([stem], numbered) if other not in taken)
            logging.getLogger(__name__).warning("Note: %r is written as %r.", name, new)
        taken.add(new)
        result.append(new)
    return result


def check_size(path: Path, values: int, streams: bool = False) -> None:
    most = MOST_STREAMED if streams else MOST_VALUES
    require(
        values <= most,
        f"{path}: it holds about {values:,} values, and the limit is {most:,}; save a part of it",
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # the libraries have many ways to say that a file is broken
        raise InputError(
            f"{path}: not a readable {path.suffix} file; it may be empty or truncated"
        ) from error
