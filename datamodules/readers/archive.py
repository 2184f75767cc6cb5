"""Named arrays in npz, mat and HDF5 files. Nothing in a file is unpickled, run or followed."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from datamodules.errors import InputError, require
from datamodules.readers.request import check_size, locate

SUFFIXES = (".npz", ".mat", ".h5", ".hdf5", ".hdf", ".he5")
# An imaginary part below this share of the largest value is the rounding of an inverse FFT.
IMAGINARY = 1e-5

Entries = dict[str, tuple[tuple[int, ...], Callable[[], np.ndarray]]]


class Archive:
    """The arrays of one file. Their sizes are checked before any is loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = 0
        with self._reading():
            self._entries = _list(path)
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
        check_size(self.path, self._values)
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
        if np.isinf(values).any():
            index = tuple(np.argwhere(np.isinf(values))[0].tolist())
            raise InputError(f"{self.path}: array {name!r} is infinite at {index}; put NaN there")
        return values.astype(np.float32 if values.dtype == np.float32 else np.float64, copy=False)


def _list(path: Path) -> Entries:
    import h5py

    if path.suffix.lower() == ".npz":
        return _list_npz(path)
    if path.suffix.lower() != ".mat" or h5py.is_hdf5(path):
        return _list_hdf5(path)
    from scipy.io import loadmat, whosmat

    def loader(name: str) -> Callable[[], np.ndarray]:
        return lambda: loadmat(path, variable_names=[name])[name]

    numeric = [
        entry for entry in whosmat(path) if entry[2] not in ("struct", "cell", "object", "sparse")
    ]
    return {name: (shape, loader(name)) for name, shape, _ in numeric}


def _list_npz(path: Path) -> Entries:
    def loader(name: str) -> Callable[[], np.ndarray]:
        def load() -> np.ndarray:
            with np.load(path, allow_pickle=False) as archive:
                return archive[name]

        return load

    entries: Entries = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                read = (
                    np.lib.format.read_array_header_1_0
                    if first
                    else np.lib.format.read_array_header_2_0
                )
                shape, _, dtype = read(file)
            if not dtype.hasobject:
                entries[member.removesuffix(".npy")] = (shape, loader(member))
    return entries


def _list_hdf5(path: Path) -> Entries:
    import h5py

    def loader(name: str) -> Callable[[], np.ndarray]:
        def load() -> np.ndarray:
            with h5py.File(path, "r") as file:
                values = np.asarray(file[name][()])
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
