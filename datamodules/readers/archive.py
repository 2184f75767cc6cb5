"""The named arrays of a file. Nothing in it is unpickled, run or followed."""

import math
import zipfile
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from datamodules import spill
from datamodules.errors import InputError, require
from datamodules.readers import hdf5, matlab
from datamodules.readers.request import Column, check_size, locate, matches, plain, reading
from datamodules.readers.stored import Stored, in_memory, unreadable

SUFFIXES = (".npz", ".mat", ".h5", ".hdf5", ".hdf", ".he5", *hdf5.NETCDF)
# An imaginary part below this share of the largest value is the rounding of an inverse FFT.
IMAGINARY = 1e-5
CHUNK = 2**16  # values


class Archive:
    """The arrays of one file. Their sizes are checked before they are used."""

    def __init__(
        self, path: Path, arrays: dict[str, np.ndarray] | None = None, streams: bool = False
    ) -> None:
        """`arrays` that are in memory already stand in for the file."""
        self.path = path
        self._values = 0
        self._streams = streams
        with reading(path):
            self.stored = (
                _list(path)
                if arrays is None
                else {name: in_memory(values) for name, values in arrays.items()}
            )
        self.lists: dict[str, list[str]] = {}
        for name in self.stored:
            self.lists.setdefault(matlab.stem(name), []).append(name)

    def find(self, name: Column) -> str | None:
        """The full name of an array or a list. One in a group is also found by its last part."""
        name = str(name).strip("/")
        lists = list(self.lists)
        if name in self.stored or name in self.lists:
            return name
        if matches(name, lists):
            return lists[locate(name, lists, self.path, "array")]
        inside = [full for full in lists if plain(full).endswith("/" + plain(name))]
        return inside[0] if len(inside) == 1 else None

    def resolve(self, name: Column) -> str:
        lists = list(self.lists)
        if found := self.find(name):
            return found
        for other, stored in self.stored.items():
            if stored.unreadable and str(name).startswith(other + "."):
                return other
        return lists[locate(name, lists, self.path, "array")]

    def members(self, name: str) -> list[str]:
        return [name] if name in self.stored else self.lists[name]

    def rank(self, name: str) -> int:
        """The number of axes that are longer than one."""
        return sum(size > 1 for size in self.stored[self.members(name)[0]].shape)

    def short(self, names: list[str]) -> dict[str, str]:
        """Each without its groups, structs and subscripts, unless that makes two the same."""
        mark = "." if self.path.suffix.lower() == ".mat" else "/"
        short = {name: matlab.stem(name).rsplit(mark, 1)[-1] for name in names}
        return short if len(set(short.values())) == len(short) else {name: name for name in names}

    def raw(self, name: str) -> np.ndarray:
        stored = self.stored[self.members(name)[0]]
        require(
            name in self.stored and not stored.unreadable,
            f"{self.path}: {name!r} cannot be read, as it is {stored.unreadable or 'a list'}; "
            "save its numbers as a plain array",
        )
        self._values += math.prod(stored.shape)
        check_size(self.path, self._values, self._streams)
        with reading(self.path):
            return stored.load()

    def real(self, name: str) -> np.ndarray:
        values = self.raw(name)
        require(values.dtype.kind in "biufc", f"{self.path}: array {name!r} is not numeric")
        require(values.size, f"{self.path}: array {name!r} is empty")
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


def _list(path: Path) -> dict[str, Stored]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return _list_npz(path)
    import h5py

    if suffix == ".mat":
        return matlab.list_new(path) if h5py.is_hdf5(path) else matlab.list_old(path)
    classic = suffix in hdf5.NETCDF and not h5py.is_hdf5(path)
    return hdf5.list_classic(path) if classic else hdf5.list_hdf5(path)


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


def _list_npz(path: Path) -> dict[str, Stored]:
    entries = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                shape, _, dtype = _npy_header(file)
            stored = Stored(shape, partial(_load_npy, path, member))
            entries[member.removesuffix(".npy")] = (
                unreadable("pickled") if dtype.hasobject else stored
            )
    return entries
