"""Turns a column's cells into numbers."""

from contextlib import suppress

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.readers.layout import GROUPED
from datamodules.readers.table import Table, as_text

EMPTY = ("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "-", "--", "?")


def text(column: pd.Series) -> pd.Series:
    """The cells as stripped text, with "" for every way of writing an empty one."""
    cells = as_text(column).str.strip()
    return cells.mask(cells.str.lower().isin(EMPTY), "")


def parse(table: Table, position: int) -> np.ndarray:
    """The column as float64, with NaN where a cell is empty or not a number."""
    column = table.frame[position]
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_complex_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    cells = text(column)
    if table.decimal == "," and cells.str.fullmatch(GROUPED.format(r"\.") + "|[^.]*").all():
        cells = cells.str.replace(".", "", regex=False)
    with suppress(ValueError):  # plain numbers need none of the patterns below
        return cells.mask(cells == "", "nan").astype(np.float64).to_numpy()
    cells = cells.str.replace("−", "-").str.replace(r"(\d)[dD]([-+]?\d)", r"\1e\2", regex=True)
    spaced = cells.str.fullmatch(GROUPED.format("[ '\u00a0\u202f]") + r"([.,]\d*)?")
    cells = cells.mask(spaced, cells.str.replace("[ '\u00a0\u202f]", "", regex=True))
    if cells.str.contains(",", regex=False).any():
        cells = _without_commas(table, position, cells)
    cells = cells.mask(cells == "", "nan")
    try:
        return cells.astype(np.float64).to_numpy()
    except ValueError:
        return pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)


def _without_commas(table: Table, position: int, cells: pd.Series) -> pd.Series:
    """Read commas as decimal marks or as marks between thousands, whichever the column allows."""
    commas = cells[cells.str.contains(",", regex=False)]
    pointed = cells.str.contains(".", regex=False)
    if commas.str.fullmatch(GROUPED.format(",") + r"(\.\d*)?").all():
        if pointed.any() or table.decimal == ".":
            return cells.str.replace(",", "")
        if table.separator != ";" and table.decimal is None:
            raise InputError(
                f"{table.place(commas.index[0], position)}: the comma in {commas.iloc[0]!r} could "
                "mark decimals or thousands; save the numbers with a decimal point"
            )
    if not cells[pointed].str.fullmatch(GROUPED.format(r"\.") + r"(,\d*)?").all():
        return cells  # both marks are in use, so the cells with commas are not numbers
    return cells.str.replace(".", "", regex=False).str.replace(",", ".")


def numbers(table: Table, position: int) -> np.ndarray:
    """As `parse`, but a cell that is infinite or not a number is an error."""
    values = parse(table, position)
    column = table.frame[position]
    bad = np.isinf(values)
    if not pd.api.types.is_numeric_dtype(column):
        bad |= np.isnan(values) & (text(column) != "").to_numpy()
    if bad.any():
        row = int(bad.argmax())
        raise InputError(
            f"{table.place(column.index[row], position)}: {str(column.iloc[row])[:40]!r} is not a "
            "finite number; correct the cell or empty it"
        )
    return values
