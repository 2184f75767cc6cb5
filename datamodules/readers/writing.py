"""Writes a table or named arrays, in the format that the extension names."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.atomic import replacing
from datamodules.errors import InputError, require
from datamodules.readers import archive
from datamodules.readers.recording import Contents
from datamodules.readers.table import PARQUET

TEXT = {".csv": ",", ".tsv": "\t", ".txt": "\t", ".dat": "\t"}
FORMATS = (*TEXT, ".xlsx", *PARQUET, *archive.SUFFIXES)
SPREADSHEET_ROWS = 2**20 - 1
# Text that a spreadsheet would run as a formula when it opens a CSV file. A signed number is not.
FORMULA = r"\s*([=@]|[-+](?![\d.,]*([eE][-+]?\d+)?$)(?!inf$))"


def check_output(path: Path, inputs: Iterable[str | Path], formats: Iterable[str]) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    require(not path.is_dir(), f"the output {path} is a folder")
    for other in map(Path, inputs):
        clash = path.exists() and other.exists() and path.samefile(other)
        require(not clash, f"the output {path} is also an input; choose another name")
    require(
        path.suffix.lower() in formats, f"the output {path} must end in one of {', '.join(formats)}"
    )


def write(contents: Contents, path: Path) -> None:
    suffix = path.suffix.lower()
    with replacing(path) as temporary:
        if suffix in archive.SUFFIXES:
            _write_arrays(
                contents if isinstance(contents, dict) else _as_arrays(contents), temporary
            )
            return
        frame = _as_table(contents, path) if isinstance(contents, dict) else contents
        if suffix in TEXT:
            _write_text(frame, temporary, TEXT[suffix])
        elif suffix in PARQUET:
            _typed(frame).rename(columns=str).to_parquet(temporary, index=False)
        else:
            require(len(frame) <= SPREADSHEET_ROWS, f"{path}: too many rows for a spreadsheet")
            _write_spreadsheet(_typed(frame), temporary)


def _has_header(frame: pd.DataFrame) -> bool:
    return any(isinstance(name, str) for name in frame.columns)


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    """With text columns as numbers where that loses nothing, for formats that have types."""
    known, frame = frame.attrs.get("numbers", {}), frame.copy()
    frame.attrs = {}
    for position in range(frame.shape[1]):
        column = frame.iloc[:, position]
        if not (pd.api.types.is_string_dtype(column) or column.dtype == object):
            continue
        text = column.astype(str).fillna("")
        if text.str.fullmatch(r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?)?").all():
            frame.isetitem(position, pd.to_numeric(text))
        elif position in known and np.isfinite(known[position]).any():
            frame.isetitem(position, known[position])
        elif pd.api.types.infer_dtype(column).startswith("mixed"):
            frame.isetitem(position, text)
    return frame


def _write_text(frame: pd.DataFrame, path: Path, separator: str) -> None:
    known = frame.attrs.get("numbers", {})
    frame = frame.rename(columns=lambda n: f"'{n}" if re.match(FORMULA, str(n)) else n)
    for position in range(frame.shape[1]):
        column = frame.iloc[:, position]
        if pd.api.types.is_string_dtype(column) or column.dtype == object:
            text = column.astype(str).fillna("")
            if (
                position in known
                and np.isfinite(known[position]).any()
                and text.str.contains(",").any()
            ):
                frame.isetitem(position, known[position])  # one decimal mark in the whole file
            else:
                risky = (
                    text.map(lambda cell: bool(re.match(FORMULA, cell)))
                    if text.str.match(r"\s*[-+=@]").any()
                    else False
                )
                frame.isetitem(position, text.where(~np.broadcast_to(risky, len(text)), "'" + text))
    frame.to_csv(path, sep=separator, index=False, header=_has_header(frame))


def _write_spreadsheet(frame: pd.DataFrame, path: Path) -> None:
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.DatetimeTZDtype):  # xlsx has no time zones
            frame.isetitem(position, frame.iloc[:, position].astype(str))
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.to_excel(writer, index=False, header=_has_header(frame))
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type == "f":
                    cell.data_type = "s"


def _as_arrays(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    return {
        str(name): column.to_numpy()
        if pd.api.types.is_numeric_dtype(column)
        else column.astype(str).fillna("").to_numpy(str)
        for name, column in _typed(frame).items()
    }


def _as_table(arrays: dict[str, np.ndarray], path: Path) -> pd.DataFrame:
    columns = {name: values.squeeze() for name, values in arrays.items() if values.size > 1}
    if len({values.shape for values in columns.values()}) > 1 or any(
        v.ndim > 1 for v in columns.values()
    ):
        raise InputError(
            f"{path}: these arrays do not form a table; end the output in .npz, .mat or .h5"
        )
    return pd.DataFrame(columns)


def _write_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    if path.suffix.lower() == ".npz":
        import zipfile

        with zipfile.ZipFile(path, "w") as file:  # np.savez takes some names for its own arguments
            for name, values in arrays.items():
                with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values, allow_pickle=False)
    elif path.suffix.lower() == ".mat":
        from scipy.io import savemat

        savemat(path, {re.sub(r"\W", "_", name): values for name, values in arrays.items()})
    else:
        import h5py

        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                file[name] = np.char.encode(values) if values.dtype.kind == "U" else values
