"""Writing a file so that no reader ever sees half of it, whenever the writer is killed."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from datamodules.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path with the same suffix, which takes the place of `path` on success."""
    folder = Path(os.path.realpath(path.parent))
    temporary = folder / f".{path.stem[:40]}.{uuid.uuid4().hex[:12]}.partial{path.suffix}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        temporary.touch()  # so that no writer gets to complain of this name in its own way
        try:
            yield temporary
            temporary.replace(folder / path.name)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"{path} cannot be written: {cause}") from error
