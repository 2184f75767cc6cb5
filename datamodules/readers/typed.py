"""Reads the tables whose cells have types: xlsx and Parquet."""

import zipfile
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from datamodules.errors import InputError, require
from datamodules.readers import layout
from datamodules.readers.request import Request, check_size, plain, reading
from datamodules.readers.table import Table

MOST_SPREADSHEET_BYTES = 2**29  # unpacked
SPREADSHEETS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")


def read_spreadsheet(path: Path, request: Request) -> Table:
    import openpyxl

    with reading(path), zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    require(size <= MOST_SPREADSHEET_BYTES, f"{path}: it unpacks to over 512 MB; save it as CSV")
    fallback = None
    with reading(path), closing(openpyxl.load_workbook(path, True, data_only=True)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # which some programs state wrongly
            stored = list(sheet.rows)
            columns = zip_longest(*([cell.value for cell in row] for row in stored))
            frame = pd.DataFrame(dict(enumerate(columns)), dtype=object)
            vacant = {
                (cell.row - 1, cell.column - 1)
                for row in stored
                for cell in row
                if cell.value is None and cell.data_type == "n" and hasattr(cell, "row")
            }
            formulas = _formulas(path, sheet.title, vacant) if vacant else {}
            for place in formulas:
                frame.iat[place] = 0  # so that the table is found where it will be once calculated
            head = frame.head(layout.HEAD_LINES).to_numpy()
            rows = [["" if pd.isna(cell) else str(cell).strip() for cell in row] for row in head]
            named = layout.by_names(rows, request.numeric, None)
            if found := named or (fallback is None and layout.by_shape(rows, None)):
                for place, formula in formulas.items():
                    frame.iat[place] = formula
                fallback = frame, found, formulas
            if named:
                break
    if fallback is None:
        raise InputError(f"{path}: there is no row of numbers in it")
    frame, found, formulas = fallback
    frame.index += 1
    while frame.shape[1] > 1 and frame.iloc[:, -1].isna().all():
        frame = frame.iloc[:, :-1]
    table = Table(path, frame.iloc[found.first_row :].copy(), found.names[: frame.shape[1]])
    optional = request.trajectory_optional and not request.long
    asked = (*request.numeric, *([] if optional else request.labels))
    used = {table.position(column, request) for column in asked} if formulas else set()
    for row, column in formulas:
        require(
            row < found.first_row or column not in used,
            f"{table.place(row + 1, column)}: the formula has no stored value; open the file in a "
            "spreadsheet program and save it again",
        )
    table.drop_remarks(found.heading)
    table.frame = table.frame.infer_objects()
    return table


def _formulas(path: Path, title: str, places: set[tuple[int, int]]) -> dict[tuple[int, int], str]:
    """Those among the cells at `places`. openpyxl gives values or formulas, never both."""
    import openpyxl

    with closing(openpyxl.load_workbook(path, True)) as book:
        (sheet := book[title]).reset_dimensions()
        return {
            (row, column): str(getattr(value, "text", value))
            for row, values in enumerate(sheet.values)
            for column, value in enumerate(values)
            if value is not None and (row, column) in places
        }


def read_parquet(path: Path, request: Request) -> Table:
    from pyarrow import parquet

    with reading(path), parquet.ParquetFile(path) as file:
        check_size(path, file.metadata.num_rows * file.metadata.num_columns)
        frame = file.read().to_pandas()
    return table_of(path, frame, request)


def table_of(path: Path, frame: pd.DataFrame, request: Request) -> Table:
    """A named index comes first. One without a name is the last column, `index`."""
    index = frame.index
    asked = "index" in map(plain, request.numeric)
    if any(index.names):
        levels = [k for k, name in enumerate(index.names) if name not in frame.columns]
        frame = frame.reset_index(levels)
    elif "index" not in frame.columns and (asked or not index.equals(pd.RangeIndex(len(index)))):
        frame = frame.assign(index=index.get_level_values(-1))
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return Table(path, frame.set_axis(range(frame.shape[1]), axis=1), list(map(str, frame.columns)))
