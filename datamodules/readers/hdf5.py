"""The arrays in HDF5 and NetCDF files, decoded as their attributes say (the CF conventions)."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules import spill
from datamodules.errors import require
from datamodules.readers.stored import Stored, unreadable

NETCDF = (".nc", ".nc4", ".cdf")
PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
UNWRITTEN = 9.969209968386869e36  # NetCDF's fill value for floats that state none
CHUNK = 2**20  # values


def list_hdf5(path: Path) -> dict[str, Stored]:
    """NetCDF-4 is HDF5, whose dimension scales are its dimensions."""
    import h5py

    entries = {}

    def visit(name: str, item: Any) -> None:  # h5py visits hard links only
        if not isinstance(item, h5py.Dataset) or "not a netCDF var" in str(item.attrs.get("NAME")):
            return
        if item.external or item.is_virtual:
            entries[name] = unreadable("a link to another file")
        elif item.dtype.hasobject and not h5py.check_string_dtype(item.dtype):
            entries[name] = unreadable("a list of references or of arrays")
        else:
            scales = [item] if item.is_scale else [axis[0] for axis in item.dims if len(axis)]
            names = tuple(scale.name for scale in scales) if len(scales) == item.ndim else ()
            stored = Stored(item.shape or (), partial(load_dataset, path, item.ref), names)
            entries[name] = _conventional(stored, item.dtype, item.attrs, path)

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return entries


def load_dataset(path: Path, reference: object) -> np.ndarray:
    import h5py

    with h5py.File(path, "r") as file:
        stored = file[reference]
        if stored.shape is None:
            return np.empty(0)
        if stored.dtype.hasobject:
            return np.asarray(stored.asstr()[()], str)
        if spill.is_large(stored.shape, stored.dtype):
            stored.read_direct(values := spill.empty(stored.shape, stored.dtype))
        else:
            values = np.asarray(stored[()])
    if values.dtype.kind == "S":
        return values.view(values.dtype.str)  # without h5py's notes on the type
    parted = values.dtype.names == ("real", "imag")
    return values["real"] + 1j * values["imag"] if parted else values


def list_classic(path: Path) -> dict[str, Stored]:
    """NetCDF before version 4."""
    import xarray

    with path.open("rb") as start:
        require(start.read(4) != b"CDF\x05", f"{path}: CDF-5 cannot be read; save it as NetCDF-4")
    opened = partial(xarray.open_dataset, path, engine="scipy", decode_cf=False)

    def load(name: str) -> np.ndarray:
        with opened() as file:
            return np.array(file[name], file[name].dtype.newbyteorder("="))

    with opened() as file:
        return {
            str(name): _conventional(
                Stored(item.shape, partial(load, str(name)), tuple(map(str, item.dims))),
                item.dtype,
                item.attrs,
                path,
            )
            for name, item in file.variables.items()
        }


def _conventional(stored: Stored, dtype: np.dtype, saved: Mapping, path: Path) -> Stored:
    """Unpacked, with NaN for its fill values, and with dates in seconds."""
    if dtype.kind not in "iuf":
        return stored
    attributes = {
        name: np.asarray(saved[name]).squeeze()[()] for name in (*PACKING, "units") if name in saved
    }
    attributes = {
        k: v.decode("latin-1") if isinstance(v, bytes) else v for k, v in attributes.items()
    }
    if dtype.kind == "f" and path.suffix.lower() in NETCDF and "missing_value" not in attributes:
        attributes.setdefault("_FillValue", dtype.type(UNWRITTEN))
    unit, _, since = str(attributes.pop("units", "")).partition(" since ")
    try:
        seconds = pd.Timedelta(1, unit.strip().lower()) / pd.Timedelta(1, "s") if since else None
    except ValueError:
        return unreadable(f"a time in {unit}, which have no fixed length")
    if not attributes and not since:
        return stored

    def load() -> np.ndarray:
        import xarray

        values = stored.load()
        single = values.dtype == np.float32 and not since
        flat = values.reshape(-1)
        decoded = spill.empty(flat.shape, np.float32 if single else np.float64)
        for start in range(0, len(flat), CHUNK):
            packed = xarray.Dataset({"part": ("index", flat[start : start + CHUNK], attributes)})
            decoded[start : start + CHUNK] = xarray.decode_cf(packed)["part"].to_numpy()
        return (decoded * seconds if seconds else decoded).reshape(values.shape)

    return stored._replace(load=load, since=since)
