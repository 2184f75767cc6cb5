"""Named arrays in npz, mat and HDF5 files. Nothing in a file is unpickled, run or followed."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from datamodules import spill
from datamodules.errors import InputError, require
from datamodules.readers.request import check_size, locate

SUFFIXES = (".npz", ".mat", ".h5", ".hdf5", ".hdf", ".he5")
# An imaginary part below this share of the largest value is the rounding of an inverse FFT.
IMAGINARY = 1e-5
CHUNK = 2**16  # values

Entries = dict[str, tuple[tuple[int, ...], Callable[[], np.ndarray]]]


class Archive:
    """The arrays of one file. Their sizes are checked before any is loaded."""

    def __init__(
        self, path: Path, arrays: dict[str, np.ndarray] | None = None, streams: bool = False
    ) -> None:
        """`arrays` that are in memory already stand in for the file."""
        self.path = path
        self._values, self._streams = 0, streams
        with self._reading():
            self._entries = (
                _list(path)
                if arrays is None
                else {name: (values.shape, values.view) for name, values in arrays.items()}
            )
        self.names = list(self._entries)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # these libraries have many ways to say that a file is broken
            raise InputError(
                f"{self.path}: not a readable {self.path.suffix} file of numeric arrays; it may be "
                "empty or truncated"
            ) from error

    def resolve(self, name: str | int) -> str:
        """The array's full name. One inside an HDF5 group is also found by its last part."""
        name = str(name).strip("/")
        inside = [full for full in self.names if full.casefold().endswith("/" + name.casefold())]
        if name not in self.names and len(inside) == 1:
            return inside[0]
        return self.names[locate(name, self.names, self.path, "array")]

    def raw(self, name: str) -> np.ndarray:
        shape, load = self._entries[name]
        self._values += math.prod(shape)
        check_size(self.path, self._values, self._streams)
        with self._reading():
            return load()

    def real(self, name: str) -> np.ndarray:
        values = self.raw(name)
        if values.dtype.names == ("real", "imag"):
            values = values["real"] + 1j * values["imag"]
        require(values.dtype.kind in "biufc", f"{self.path}: array {name!r} is not numeric")
        if values.dtype.kind == "c":
            real = np.nanmax(np.abs(values.imag)) <= IMAGINARY * np.nanmax(np.abs(values.real))
            require(
                real, f"{self.path}: array {name!r} is complex; save its two parts as two arrays"
            )
            values = values.real
        ends = [end.reduce(values, None, initial=0) for end in (np.fmin, np.fmax)]
        if np.isinf(ends).any():
            index = tuple(np.argwhere(np.isinf(values))[0].tolist())
            raise InputError(f"{self.path}: array {name!r} is infinite at {index}; put NaN there")
        if values.dtype in (np.float32, np.float64):
            return values
        return spill.contiguous(values, np.float64)


def _list(path: Path) -> Entries:
    import h5py

    if path.suffix.lower() == ".npz":
        return _list_npz(path)
    if path.suffix.lower() != ".mat" or h5py.is_hdf5(path):
        return _list_hdf5(path)
    from scipy.io import loadmat, whosmat

    def loader(name: str, shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
        def load() -> np.ndarray:
            check_size(path, math.prod(shape))  # this format cannot stream
            return loadmat(path, variable_names=[name])[name]

        return load

    numeric = [
        entry for entry in whosmat(path) if entry[2] not in ("struct", "cell", "object", "sparse")
    ]
    return {name: (shape, loader(name, shape)) for name, shape, _ in numeric}


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)


def _load_npy(path: Path, member: str) -> np.ndarray:
    """`np.load` would want it all in memory."""
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, fortran, dtype = _npy_header(file)
        values = spill.empty((math.prod(shape),), dtype)
        for start in range(0, len(values), CHUNK):
            part = values[start : start + CHUNK]
            part[:] = np.frombuffer(file.read(part.nbytes), dtype, len(part))
    return values.reshape(shape, order="F" if fortran else "C")


def _list_npz(path: Path) -> Entries:
    entries: Entries = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                shape, _, dtype = _npy_header(file)
            if not dtype.hasobject:
                entries[member.removesuffix(".npy")] = (shape, partial(_load_npy, path, member))
    return entries


def _list_hdf5(path: Path) -> Entries:
    import h5py

    def loader(name: str) -> Callable[[], np.ndarray]:
        def load() -> np.ndarray:
            with h5py.File(path, "r") as file:
                stored = file[name]
                if spill.is_large(stored.shape or (), stored.dtype):
                    stored.read_direct(values := spill.empty(stored.shape, stored.dtype))
                else:
                    values = np.asarray(stored[()])
            return values.T if path.suffix.lower() == ".mat" else values  # MATLAB's own axis order

        return load

    entries: Entries = {}

    def visit(name: str, item: object) -> None:  # h5py visits hard links only
        if isinstance(item, h5py.Dataset) and not (
            item.external or item.is_virtual or item.dtype.hasobject
        ):
            entries[name] = (item.shape or (), loader(name))

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return entries
