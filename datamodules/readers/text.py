"""Reads the cells of a table in a text file."""

import codecs
import io
import itertools
import logging
import re
import warnings
from functools import partial
from pathlib import Path

import pandas as pd

from datamodules.errors import InputError, require
from datamodules.readers import layout
from datamodules.readers.request import Request, check_size, matches
from datamodules.readers.table import Table

# The table has to start within so many bytes.
HEAD_BYTES = 2**20
LONGEST_NUMBER = 25  # characters
COMMENTS = rf"(?m)^[ \t]*{layout.COMMENT}[^\r\n]*".encode()


def read_text(path: Path, request: Request) -> Table:
    check_size(path, path.stat().st_size // LONGEST_NUMBER)
    raw, as_saved = _as_utf8(path)
    head = raw[:HEAD_BYTES]
    require(head.strip(), f"{path}: the file is empty")
    starts = head.splitlines(keepends=True)
    estimate = len(starts) * len(raw) // len(head)
    starts = starts[: min(layout.HEAD_LINES, len(starts) - (len(raw) > HEAD_BYTES))]
    lines = [line.decode().rstrip("\r\n") for line in starts]
    found = layout.find(lines, request.numeric)
    if found is None:
        raise InputError(f"{path}: there is no row of numbers in its first {len(starts)} lines")
    separator, (names, first_row, width, heading) = found
    check_size(path, estimate * width)
    decimal = layout.decimal_mark([layout.cells(line, separator) for line in lines[first_row:]])
    # Labels keep their spelling, so that 1.1 is not 1.10.
    labels = {k for label in request.labels for k in (*matches(label, names), label)} & {
        *range(width)
    }
    parse = partial(
        _parse,
        path,
        first_row,
        sep=r"\s+" if separator == layout.SPACES else separator,
        names=range(width + 1),  # one more, for a separator at the end of a line
        dtype=str if request.keep or decimal == "," else dict.fromkeys(labels, object),
        keep_default_na=not request.keep,
    )
    above = b"".join(starts[:first_row])
    # pandas reads a path with several threads, but a stray quote in a title would derail it.
    direct = as_saved and b'"' not in above and above.count(b"\n") == first_row
    commented = any(raw.find(mark, len(above)) >= 0 for mark in (b"#", b"%"))
    if direct and not commented:
        frame = parse(path, skipped=first_row)
    else:
        rows = re.sub(COMMENTS, b"", raw[len(above) :]) if commented else raw[len(above) :]
        frame = parse(io.BytesIO(rows), skipped=0)
    for position in () if request.keep else labels:
        frame[position] = pd.Categorical.from_codes(*pd.factorize(frame[position]))
    while (
        frame.shape[1] > 1
        and not "".join(names[frame.shape[1] - 1 :])
        and _blank(frame.iloc[:, -1]).all()
    ):
        frame = frame.iloc[:, :-1]
    table = Table(path, frame, names[: frame.shape[1]], separator, decimal)
    table.drop_remarks(heading)
    _check_short_rows(table, raw, request)
    return table


def _as_utf8(path: Path) -> tuple[bytes, bool]:
    """The text in UTF-8, and whether that is how it was saved."""
    from bs4 import UnicodeDammit

    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of what is refused below
    raw = path.read_bytes()
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup or ""
    known = (decoded.original_encoding or "").startswith(("utf", "cp1252"))
    exact = known and not decoded.contains_replacement_characters
    require(
        not text or (exact and "\0" not in text[:HEAD_BYTES]),
        f"{path}: this is not UTF-8 text, nor UTF-16 or Windows-1252; save it as CSV UTF-8, "
        "or give it its format's extension",
    )
    as_saved = decoded.original_encoding == "utf-8"
    return raw.removeprefix(codecs.BOM_UTF8) if as_saved else text.encode(), as_saved


def _parse(
    path: Path, first_row: int, rows: Path | io.BytesIO, skipped: int, **options: object
) -> pd.DataFrame:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # cells are checked one by one
            frame = pd.read_csv(
                rows,
                header=None,
                skiprows=skipped,
                compression=None,
                skip_blank_lines=False,
                skipinitialspace=True,
                **options,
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
    return frame


def _blank(column: pd.Series) -> pd.Series:
    return (
        column.isna() if pd.api.types.is_numeric_dtype(column) else column.isna() | (column == "")
    )


def _check_short_rows(table: Table, raw: bytes, request: Request) -> None:
    """Refuse a last line that was cut off, and rows in which spaces hide which cell is missing."""
    frame = table.frame
    separator = table.separator or ""
    short = frame.index[_blank(frame.iloc[:, -1]) & ~_blank(frame[0])]
    if separator != layout.SPACES and len(short):
        short = short[short == frame.index[-1]]
    if len(short) == 0:
        return
    file = io.TextIOWrapper(io.BytesIO(raw), "utf-8")
    lines = list(itertools.islice(file, short[0] - 2 if short[0] > 1 else 0, short[-1]))
    offset = short[-1] - len(lines) + 1
    states = {table.position(column, request) for column in request.long[1:] or request.states}
    for line in short:
        text = lines[line - offset]
        row = layout.cells(text.rstrip("\n"), separator)
        if len(row) >= frame.shape[1]:
            continue
        if request.keep and set(range(len(row), frame.shape[1])) <= states:
            continue  # rows to predict, typed without their empty cells
        if separator == layout.SPACES and text.endswith("\n"):
            raise InputError(f"{table.place(line)}: a cell is missing; write NaN in its place")
        if not text.endswith("\n") and len(layout.cells(lines[0], separator)) > len(row):
            raise InputError(f"{table.place(line)}: the last row is cut off; the file is truncated")
