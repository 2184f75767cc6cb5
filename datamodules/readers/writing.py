"""Writes a table or named arrays, in the format that the extension names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute

from datamodules.atomic import replacing
from datamodules.errors import InputError, require
from datamodules.readers import archive, hdf5, matlab
from datamodules.readers.recording import Contents
from datamodules.readers.request import distinct
from datamodules.readers.table import as_text
from datamodules.readers.typed import PARQUET

TEXT = {".csv": ",", ".tsv": "\t", ".txt": "\t", ".dat": "\t"}
ARRAYS = tuple(suffix for suffix in archive.SUFFIXES if suffix not in hdf5.NETCDF)
FORMATS = (*TEXT, ".xlsx", *PARQUET, *ARRAYS)
SPREADSHEET_ROWS = 2**20 - 1
LONGEST_CELL = 32767
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# Text that a spreadsheet would run as a formula when it opens a CSV file. A signed number is not.
FORMULA = r"\s*([=@]|[-+](?![\d.,]*([eE][-+]?\d+)?$)(?!inf$))"


def check_output(path: Path, inputs: Iterable[str | Path], formats: Iterable[str]) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    real = Path(os.path.realpath(path))  # also through folders that do not exist yet
    require(not real.is_dir(), f"the output {path} is a folder")
    for other in map(Path, inputs):
        clash = real.exists() and other.exists() and real.samefile(other)
        require(not clash, f"the output {path} is also an input; choose another name")
    require(
        path.suffix.lower() in formats, f"the output {path} must end in one of {', '.join(formats)}"
    )
    folder = next(parent for parent in real.parents if parent.exists())
    require(
        folder.is_dir() and os.access(folder, os.W_OK),
        f"the output {path} cannot be written: {folder} is not a folder that you may write in",
    )


def write(contents: Contents, path: Path) -> None:
    suffix = path.suffix.lower()
    with replacing(path) as temporary:
        try:
            if suffix in ARRAYS:
                arrays = contents if isinstance(contents, dict) else _as_arrays(contents, suffix)
                _write_arrays(arrays, temporary)
                return
            frame = _as_table(contents, path) if isinstance(contents, dict) else contents
            if suffix in TEXT:
                _write_text(frame, temporary, TEXT[suffix])
            elif suffix in PARQUET:
                names = distinct([str(name) for name in frame.columns])
                _typed(frame).set_axis(names, axis=1).to_parquet(temporary, index=False)
            else:
                require(len(frame) <= SPREADSHEET_ROWS, f"{path}: too many rows for a spreadsheet")
                _write_spreadsheet(_typed(frame), temporary)
        except InputError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{path}: its format cannot hold these data: {error}") from error


def _has_header(frame: pd.DataFrame) -> bool:
    return any(isinstance(name, str) for name in frame.columns)


def _misleads(text: pd.Series, numbers: np.ndarray | None) -> bool:
    """Whether cells that were read as `numbers` mean something else beside decimal points."""
    if numbers is None:
        return False
    return not np.allclose(pd.to_numeric(text, errors="coerce"), numbers, atol=0, equal_nan=True)


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    """With text columns as numbers where that loses nothing, for formats that have types."""
    known = frame.attrs.get("numbers", {})
    frame = frame.copy()
    frame.attrs = {}
    for position in range(frame.shape[1]):
        column = frame.iloc[:, position]
        if column.dtype.kind not in "OU" or isinstance(column.dtype, pd.CategoricalDtype):
            continue
        text = as_text(column)
        numeric = text.str.fullmatch(r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?)?").all()
        numbers = pd.to_numeric(text) if numeric else None
        if (
            numbers is not None
            and numbers.nunique(False) == text.nunique()
            and not _misleads(text, known.get(position))
        ):
            frame.isetitem(position, numbers)  # unless labels such as 1.1 and 1.10 would merge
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
        if column.dtype.kind in "OU":
            text = as_text(column)
            if _misleads(text, known.get(position)):
                frame.isetitem(position, known[position])  # one decimal mark in the whole file
            elif position not in known and text.str.match(r"\s*[-+=@]").any():
                risky = text.map(lambda cell: bool(re.match(FORMULA, cell)))
                frame.isetitem(position, text.where(~risky, "'" + text))
        elif column.dtype == np.float64:  # the same shortest digits as pandas's, five times as fast
            digits = pyarrow.array(column).cast(pyarrow.string())
            whole = pyarrow.compute.match_substring_regex(digits, r"^-?\d+$")
            points = pyarrow.compute.binary_join_element_wise(digits, ".0", "")
            frame.isetitem(position, pyarrow.compute.if_else(whole, points, digits).to_numpy(False))
    frame.to_csv(path, sep=separator, index=False, header=_has_header(frame))


def _escaped(cell: object) -> object:
    """With the characters that XML forbids in the escape that spreadsheets read."""
    if not isinstance(cell, str):
        return cell
    cell = NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", cell)
    if len(cell) > LONGEST_CELL:
        raise ValueError(f"a cell has over {LONGEST_CELL} characters")
    return cell


def _write_spreadsheet(frame: pd.DataFrame, path: Path) -> None:
    for position, dtype in enumerate(frame.dtypes):
        column = frame.iloc[:, position]
        if isinstance(dtype, pd.DatetimeTZDtype):  # xlsx has no time zones
            frame.isetitem(position, as_text(column))
        elif dtype.kind in "OU":
            frame.isetitem(position, column.map(_escaped))
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.rename(columns=_escaped).to_excel(writer, index=False, header=_has_header(frame))
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type in ("f", "e"):  # text that looks like a formula or an error
                    cell.data_type = "s"


def _as_arrays(frame: pd.DataFrame, suffix: str) -> dict[str, np.ndarray]:
    spell, text = (matlab.identifier, object) if suffix == ".mat" else (str, str)
    names = distinct([str(name) for name in frame.columns], spell)
    return {
        name: column.to_numpy()
        if pd.api.types.is_numeric_dtype(column)
        else as_text(column).to_numpy(text)
        for name, (_, column) in zip(names, _typed(frame).items(), strict=True)
    }


def _as_table(arrays: dict[str, np.ndarray], path: Path) -> pd.DataFrame:
    """A matrix gives one column for each of its own."""
    names = []
    columns = []
    for name, values in arrays.items():
        if values.size > 1:
            matrix = (values := values.squeeze()).ndim == 2
            names += [f"{name}{k}" for k in range(values.shape[1])] if matrix else [name]
            columns += [*values.T] if matrix else [values]
    if len({values.shape for values in columns}) > 1 or any(v.ndim > 1 for v in columns):
        raise InputError(
            f"{path}: these arrays do not form a table; end the output in .npz, .mat or .h5"
        )
    return pd.DataFrame(dict(enumerate(columns))).set_axis(names, axis=1)


def _write_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    if path.suffix.lower() == ".npz":
        import zipfile

        with zipfile.ZipFile(path, "w") as file:  # np.savez takes some names for its own arguments
            for name, values in arrays.items():
                with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values, allow_pickle=False)
    elif path.suffix.lower() == ".mat":
        matlab.save(arrays, path)
    else:
        import h5py

        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                file[name] = np.char.encode(values, "utf-8") if values.dtype.kind == "U" else values
