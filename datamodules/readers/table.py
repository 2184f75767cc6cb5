"""Reads a table's cells from text, xlsx or Parquet."""

import io
import itertools
import mmap
import re
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from datamodules.errors import InputError, require
from datamodules.readers import layout
from datamodules.readers.request import Column, Request, check_size, locate, matches

# The table has to start within so many lines, or characters.
HEAD_LINES = 400
HEAD_CHARACTERS = 2**20
MOST_SPREADSHEET_BYTES = 2**29  # unpacked
SPREADSHEETS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")


@dataclass
class Table:
    """`frame` has columns 0, 1, … and is indexed by line, or row, as the user would count it."""

    path: Path
    frame: pd.DataFrame
    names: list[str]  # empty where there is no header
    separator: str | None = None

    def position(self, column: Column) -> int:
        if isinstance(column, str):
            extra = self.frame.iloc[:, len(self.names) :].replace("", np.nan).notna()
            position = locate(column, self.names, self.path)
            if extra.to_numpy().any():
                raise InputError(
                    f"{self.place(extra.any(axis=1).idxmax())}: there are more cells than the "
                    f"header's {len(self.names)} names; mend the row, or give positions, from 0"
                )
            return position
        if not 0 <= column < self.frame.shape[1] and matches(column, self.names):
            return matches(column, self.names)[0]
        require(
            0 <= column < self.frame.shape[1],
            f"{self.path}: there is no column {column}; positions run from 0 to "
            f"{self.frame.shape[1] - 1}",
        )
        return column

    def name(self, position: int) -> str:
        complete = len(self.names) >= self.frame.shape[1]
        return (complete and self.names[position].strip()) or f"column{position}"

    def place(self, line: object, position: int | None = None) -> str:
        column = "" if position is None else f", column {self.name(position)!r}"
        return f"{self.path}, {'line' if self.separator else 'row'} {line}{column}"


def read_table(path: Path, request: Request) -> Table:
    suffix = path.suffix.lower()
    if suffix not in (*SPREADSHEETS, *PARQUET):
        table = _read_text(path, request)
    else:
        try:
            table = _read_parquet(path) if suffix in PARQUET else _read_spreadsheet(path, request)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # these libraries have many ways to say that a file is broken
            raise InputError(
                f"{path}: not a readable {suffix} file; it may be truncated"
            ) from error
    frame = table.frame
    if len(frame) and not pd.api.types.is_numeric_dtype(frame[0]):
        first = frame[0].astype(str).fillna("").str.strip()
        comments = [
            cell
            for cell in first[first.str.startswith(("#", "%", "//"))]
            if layout.is_comment([cell])
        ]
        header = table.names[:1] if any(table.names[:1]) else []  # again, where files were joined
        table.frame = frame[~first.isin([*comments, *header])]
    return table


def _read_text(path: Path, request: Request) -> Table:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(HEAD_CHARACTERS)
    require(head.strip(), f"{path}: the file is empty")
    require(
        "\0" not in head and head.count("\ufffd") <= 20 + len(head) // 10,
        f"{path}: this is not UTF-8 text; save it as CSV UTF-8, or give it its format's extension",
    )
    lines = head.split("\n")
    lines = lines[: min(HEAD_LINES, len(lines) - (len(head) == HEAD_CHARACTERS))]
    found = layout.find(lines, request.numeric)
    if found is None:
        raise InputError(f"{path}: there is no row of numbers in its first {len(lines)} lines")
    separator, (names, first_row, width) = found
    check_size(path, int(path.stat().st_size / len(head) * head.count("\n")) * width)
    rows, skipped = _source(path, first_row)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # cells are checked one by one
            frame = pd.read_csv(
                rows,
                sep=r"\s+" if separator == layout.SPACES else separator,
                header=None,
                names=range(width + 1),  # one more, for a separator at the end of a line
                skiprows=skipped,
                skip_blank_lines=False,
                skipinitialspace=True,
                encoding="utf-8-sig",
                encoding_errors="replace",
                **({"dtype": str, "keep_default_na": False} if request.keep else {}),
            )
    except pd.errors.ParserError as error:
        found_at = re.search(r"(line|row) (\d+)", str(error))
        line = first_row - skipped + (int(found_at[2]) + (found_at[1] == "row") if found_at else 1)
        cause = (
            "a quote is never closed"
            if "EOF" in str(error)
            else "there are more cells than in the other rows"
        )
        raise InputError(f"{path}, line {line}: {cause}") from error
    require(isinstance(frame.index, pd.RangeIndex), f"{path}, line {first_row + 1}: too many cells")
    frame.index += first_row + 1
    while (
        frame.shape[1] > 1
        and not "".join(names[frame.shape[1] - 1 :])
        and _blank(frame.iloc[:, -1]).all()
    ):
        frame = frame.iloc[:, :-1]
    table = Table(path, frame, names[: frame.shape[1]], separator)
    _check_short_rows(table, request)
    return table


def _source(path: Path, first_row: int) -> tuple[Path | BinaryIO, int]:
    """What pandas is to read, and the lines that it is to skip.

    A stray quote in a title, or a comment's separators, would derail it, so those lines go first.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        ends = re.finditer(rb"\r\n?|\n", raw[: 4 * HEAD_CHARACTERS])
        start = max((end.end() for end in itertools.islice(ends, first_row)), default=0)
        regular = all(line.count(b'"') % 2 == 0 for line in raw[:start].splitlines())
        regular = regular and raw[:start].count(b"\n") == first_row
        if regular and all(raw.find(mark, start) < 0 for mark in (b"#", b"%")):
            return path, first_row
        return io.BytesIO(
            re.sub(rf"(?m)^[ \t]*{layout.COMMENT}[^\r\n]*".encode(), b"", raw[start:])
        ), 0


def _blank(column: pd.Series) -> pd.Series:
    return (
        column.isna() if pd.api.types.is_numeric_dtype(column) else column.isna() | (column == "")
    )


def _check_short_rows(table: Table, request: Request) -> None:
    """Refuse a last line that was cut off, and rows in which spaces hide which cell is missing."""
    frame, separator = table.frame, table.separator or ""
    short = frame.index[_blank(frame.iloc[:, -1]) & ~_blank(frame[0])]
    if separator != layout.SPACES:
        short = short[short == frame.index[-1]]
    if len(short) == 0:
        return
    with table.path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = list(itertools.islice(file, short[0] - 2 if short[0] > 1 else 0, short[-1]))
    offset = short[-1] - len(lines) + 1
    states = {table.position(column) for column in request.states}
    for line in short:
        text = lines[line - offset]
        row = layout.cells(text.rstrip("\n"), separator)
        if len(row) >= frame.shape[1] or layout.is_comment(row):
            continue
        if request.keep and set(range(len(row), frame.shape[1])) <= states:
            continue  # rows to predict, typed without their empty cells
        if separator == layout.SPACES and text.endswith("\n"):
            raise InputError(f"{table.place(line)}: a cell is missing; write NaN in its place")
        if not text.endswith("\n") and len(layout.cells(lines[0], separator)) > len(row):
            raise InputError(f"{table.place(line)}: the last row is cut off; the file is truncated")


def _read_spreadsheet(path: Path, request: Request) -> Table:
    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    require(size <= MOST_SPREADSHEET_BYTES, f"{path}: it unpacks to over 512 MB; save it as CSV")
    fallback = None
    with pd.ExcelFile(path, engine="openpyxl") as book:
        for sheet in book.sheet_names:
            frame = pd.read_excel(
                book, sheet, header=None, dtype=object, keep_default_na=False, na_values=[""]
            )
            frame.index += 1
            head = frame.head(HEAD_LINES).to_numpy()
            rows = [["" if pd.isna(cell) else str(cell).strip() for cell in row] for row in head]
            if found := layout.by_names(rows, request.numeric, None):
                return Table(path, frame.iloc[found.first_row :].infer_objects(), found.names)
            if fallback is None and (found := layout.by_shape(rows, None)):
                fallback = Table(path, frame.iloc[found.first_row :].infer_objects(), found.names)
    if fallback is None:
        raise InputError(f"{path}: there is no row of numbers in it")
    return fallback


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        check_size(path, file.metadata.num_rows * file.metadata.num_columns)
        frame = file.read().to_pandas()
    frame = frame.reset_index(drop=not any(frame.index.names))
    frame.index += 1
    return Table(path, frame.set_axis(range(frame.shape[1]), axis=1), list(map(str, frame.columns)))
