"""MATLAB files. Each array in a struct or a cell has MATLAB's own name, as in `a.b{2}`."""

import re
import unicodedata
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from datamodules.readers.hdf5 import load_dataset
from datamodules.readers.request import check_size, distinct
from datamodules.readers.stored import Stored, in_memory, unreadable

SUBSCRIPT = r"\{[1-9][\d,]*\}|\([1-9][\d,]*\)(?=\.)"
IDENTIFIER = r"[A-Za-z][A-Za-z0-9_]{0,62}"
PATH = rf"{IDENTIFIER}(?:{SUBSCRIPT}|\.{IDENTIFIER})*"
NUMERIC = r"double|single|logical|char|u?int\d+"

Found = Iterator[tuple[str, Stored]]


def stem(name: str) -> str:
    """The name that all the cells of a list share."""
    return re.sub(SUBSCRIPT, "", name)


def suffixed(name: str, suffix: str) -> str:
    return re.sub(r"(\{[\d,]+\})*$", lambda found: suffix + found[0], name, count=1)


def _elements(name: str, array: np.ndarray, marks: str) -> Iterator[tuple[str, Any]]:
    """A row's elements have one subscript, and a lone struct has none."""
    for index, element in np.ndenumerate(array):
        place = index[1:] if array.shape[:-1] == (1,) else index
        subscript = marks[0] + ",".join(str(k + 1) for k in place) + marks[1]
        yield name + ("" if marks == "()" and array.size == 1 else subscript), element


def list_old(path: Path) -> dict[str, Stored]:
    """Before version 7.3. Variables are loaded apart, so that none spoils the others."""
    from scipy.io import matlab

    check_size(path, path.stat().st_size // 8)  # this format cannot stream
    entries: dict[str, Stored] = {}
    with path.open("rb") as file:
        if matlab.matfile_version(file)[0] == 0:
            return dict(found for pair in _variables(file).items() for found in _walk_old(*pair))
        for name, piece in matlab.varmats_from_mat(file):
            try:
                variables = _variables(piece) if name else {}  # no name: the objects' own storage
            except (ValueError, TypeError, OSError, NotImplementedError, matlab.MatReadError):
                entries[name] = unreadable("damaged, or of an unknown kind")
                continue
            for key, value in variables.items():
                if isinstance(value, matlab.MatlabOpaque) and "s0" in (value.dtype.names or ()):
                    key = value["s0"].item().decode()
                entries.update(_walk_old(key, value))
    return entries


def _variables(file: BinaryIO) -> dict[str, Any]:
    from scipy.io import loadmat

    with warnings.catch_warnings():
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        try:  # whole doubles are stored as small integers, and this restores their class
            found = loadmat(file, mat_dtype=True)
        except np.exceptions.ComplexWarning:  # but it would drop imaginary parts
            found = loadmat(file)
    return {name: value for name, value in found.items() if not name.startswith("__")}


def _walk_old(name: str, value: Any) -> Found:
    if type(value) is not np.ndarray:
        yield name, unreadable("a MATLAB object, function or sparse matrix")
    elif not value.dtype.hasobject:
        yield name, in_memory(value)
    elif value.size == 0:
        yield name, in_memory(np.zeros(value.shape))
    else:
        for place, element in _elements(name, value, "()" if value.dtype.names else "{}"):
            for field in value.dtype.names or ():
                yield from _walk_old(f"{place}.{field}", element[field])
            if not value.dtype.names:
                yield from _walk_old(place, element)


def list_new(path: Path) -> dict[str, Stored]:
    """From version 7.3 on, which is HDF5 with the axes reversed."""
    import h5py

    def load(reference: object, kind: str) -> np.ndarray:
        values = load_dataset(path, reference).T
        if kind == "char":
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
        return values.astype(bool) if kind == "logical" else values

    def members(group: Any) -> Iterator[tuple[str, Any]]:
        for key in group:
            if key[0] != "#" and isinstance(group.get(key, getlink=True), h5py.HardLink):
                yield key, group[key]

    def walk(name: str, item: Any) -> Found:
        kind = np.asarray(item.attrs.get("MATLAB_class", ""), str).item()
        kind = "sparse matrix" if "MATLAB_sparse" in item.attrs else kind
        if not re.fullmatch(f"{NUMERIC}|cell|struct|canonical empty|", kind):
            yield name, unreadable(f"a MATLAB {kind}")
        elif isinstance(item, h5py.Group):
            for field, member in members(item):
                yield from walk(f"{name}.{field}", member)
        elif item.external or item.is_virtual:
            yield name, unreadable("a link to another file")
        elif "MATLAB_empty" in item.attrs:
            yield name, in_memory(np.array([""]) if kind == "char" else np.zeros((0, 0)))
        elif item.dtype.hasobject:  # a cell, or one field of all the structs in an array
            parent, _, field = (name, "", "") if kind else name.rpartition(".")
            for place, reference in _elements(parent, item[()].T, "{}" if kind else "()"):
                yield from walk(f"{place}.{field}" if field else place, file[reference])
        else:
            yield name, Stored(item.shape[::-1], partial(load, item.ref, kind))

    with h5py.File(path, "r") as file:
        return dict(found for name, item in members(file) for found in walk(name, item))


def identifier(name: str) -> str:
    """The nearest name that MATLAB accepts: θ is theta, é is e, and (a) is x_a_."""

    def spelt(found: re.Match[str]) -> str:
        letter = re.search(r"(SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(found[0], ""))
        if letter is None:
            return "_"
        return letter[2].lower() if letter[1] == "SMALL" else letter[2].title()

    if re.fullmatch(IDENTIFIER, name):
        return name
    name = re.sub(r"[^A-Za-z0-9_]", spelt, unicodedata.normalize("NFKC", name))
    return (name if name[:1].isalpha() else "x" + name)[:58]  # with room for a number


def save(arrays: dict[str, np.ndarray], path: Path) -> None:
    from scipy.io import savemat

    inner = {name[: found.start()] for name in arrays for found in re.finditer(r"[.({]", name)}
    clashing = tuple(name + mark for name in inner & set(arrays) for mark in ".({")

    def spell(name: str) -> str:
        nested = re.fullmatch(PATH, name) and not name.startswith(clashing)
        return name if nested else identifier(name)

    tree: dict[str, Any] = {}
    for name, values in zip(distinct(list(arrays), spell), arrays.values(), strict=True):
        *steps, last = re.findall(f"{SUBSCRIPT}|{IDENTIFIER}", name)
        branch = tree
        for step in steps:
            branch = branch.setdefault(step, {})
        branch[last] = values
    savemat(path, _nested(tree), long_field_names=True)


def _nested(branch: Any) -> Any:
    """As SciPy takes structs, cells and arrays of structs."""
    if not isinstance(branch, dict):
        return branch
    parts = {key: _nested(value) for key, value in branch.items()}
    mark = next(iter(parts), "x")[0]
    if mark not in "({":
        return parts
    places = [[int(k) - 1 for k in key[1:-1].split(",")] for key in parts]
    places = [place if len(place) > 1 else [0, *place] for place in places]
    fields = {field: object for part in parts.values() if mark == "(" for field in part}
    array = np.empty(np.max(places, 0) + 1, list(fields.items()) or object)
    for field in fields or [None]:
        cells = array if field is None else array[field]
        cells.fill(np.zeros((0, 0)))
        for place, part in zip(places, parts.values(), strict=True):
            cells[*place] = part if field is None else part.get(field, cells[*place])
    return array
