"""A table's cells, and how its columns and places are named."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import InputError, require
from datamodules.readers import layout
from datamodules.readers.request import Column, Request, locate, matches

TOTALS = r"((grand )?totals?|sum|mean|average):?"


def as_text(column: pd.Series) -> pd.Series:
    """With "" for a missing cell, which pandas 2 would spell out."""
    return column.astype(str).where(column.notna(), "")


@dataclass
class Table:
    """`frame` has columns 0, 1, … and is indexed by line, or row, as the user would count it."""

    path: Path
    frame: pd.DataFrame
    names: list[str]  # empty where there is no header
    separator: str | None = None
    decimal: str | None = None  # the mark, where the first rows show it

    def position(self, column: Column, request: Request) -> int:
        if isinstance(column, str):
            extra = self.frame.iloc[:, len(self.names) :].replace("", np.nan).notna()
            position = locate(column, self.names, self.path)
            if extra.to_numpy().any():
                raise InputError(
                    f"{self.place(extra.any(axis=1).idxmax())}: there are more cells than the "
                    f"header's {len(self.names)} names; mend the row, or give positions, from 0"
                )
            return position
        width = self.frame.shape[1]
        if len(self.names) < width or not matches(column, self.names):
            require(
                0 <= column < width,
                f"{self.path}: there is no column {column}; positions run from 0 to {width - 1}",
            )
            return column
        named = locate(column, self.names, self.path)
        asked = (*request.numeric, *request.labels)
        counted = any(isinstance(k, int) and not matches(k, self.names) for k in asked)
        require(
            not counted or named == column or not 0 <= column < width,
            f"{self.path}: {column} is both a position and the name of the column at position "
            f"{named}; give every column by its name",
        )
        return named

    def name(self, position: int) -> str:
        named = position < len(self.names) and len(self.names) >= self.frame.shape[1]
        return (named and self.names[position].strip()) or f"column{position}"

    def place(self, line: object, position: int | None = None) -> str:
        column = "" if position is None else f", column {self.name(position)!r}"
        return f"{self.path}, {'line' if self.separator else 'row'} {line}{column}"

    def drop_remarks(self, heading: str = "") -> None:
        """Drop comments, the header again, each later run's heading, and a last row of totals."""
        frame = self.frame
        if len(frame) == 0 or pd.api.types.is_numeric_dtype(frame[0]):
            return
        words = [(cell, str(cell).strip()) for cell in frame[0].dropna().unique().tolist()]
        header = "".join(self.names[:1]) if not layout.VALUE.fullmatch(self.name(0)) else ""
        comments = [
            cell
            for cell, text in words
            if (header and text == header) or (text[:1] in "#%/" and layout.is_comment([text]))
        ]
        remarks = frame[0].isin(comments)
        if words and re.fullmatch(TOTALS, words[-1][1], re.IGNORECASE):
            totals = frame[0].isin([words[-1][0]])
            remarks |= totals & (totals.sum() == 1)  # several rows would be a run with that label
        if heading:
            alone = frame.iloc[:, 1:].apply(as_text).eq("").all(axis=1)
            remarks |= alone & as_text(frame[0]).str.startswith(heading)
        self.frame = frame[~remarks] if remarks.any() else frame
