"""How the kernel is compiled and cached."""

import logging
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core import event

# Nothing allocates, so references need no counting. Division by zero gives infinity.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract"}}

function: Any = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
inlined: Any = numba.njit(
    forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS
)


class _Notice(event.Listener):
    def on_start(self, _: event.Event) -> None:
        _announce()

    def on_end(self, _: event.Event) -> None:
        pass


@cache
def _announce() -> None:
    logging.getLogger("fieldfit").warning("Compiling the solver. This happens only once.")


def entry(body: Callable[..., None]) -> Callable[..., None]:
    """`body`, compiled on its first call and cached on disk.

    numba caches beside the source, or for a read-only install in the user's own folder.
    """
    sources = sorted(Path(__file__).parent.glob("*.py"))
    # numba would notice a change in the file of `body`, but not in those that it calls.
    body.__qualname__ += "_" + sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    try:
        compiled = numba.njit(body, cache=True, nogil=True, **OPTIONS)
    except RuntimeError:  # there is no folder to write to
        compiled = numba.njit(body, nogil=True, **OPTIONS)

    def call(*args: Any) -> None:
        if compiled.signatures:
            return compiled(*args)
        with event.install_listener("numba:compile", _Notice()):
            return compiled(*args)

    return call
