"""Finds the table among the first lines of a file: its separator, its header and its first row."""

import csv
import re
from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from datamodules.readers.request import Column, matches

HEAD_LINES = 400  # within which the table has to start
SPACES = " "
SEPARATORS = ("\t", ";", "|", ",", SPACES)
# A line's start that makes it a comment. A spreadsheet's #N/A or #DIV/0! does not.
COMMENT = r"(#(?!N/A|[A-Z/0]+[!?])|%|//)"
# A number, a date or a clock time, loosely: only to tell data from titles, names and units.
VALUE = re.compile(
    r"[-+−]?(\d[\d.,' \u00a0\u202f]*|[.,]\d+)([ed][-+]?\d+)?|[-+]?(inf|infinity|nan)"
    r"|\d{1,4}[-/.:]\d{1,2}\b[-+/.:,\d tzamputc]*"
    r"|(\w{3,9},? )?(\d\d?[- ])?[a-z]{3,9}[-,. \d]+\d\d\b.*",
    re.IGNORECASE,
)
GROUPED = r"[-+]?[1-9]\d{{0,2}}({0}\d{{3}})+"  # a whole number, with a mark between its thousands
DECIMAL = re.compile(r"[-+]?\d+([.,])\d+([eE][-+]?\d+)?")


class Layout(NamedTuple):
    names: list[str]  # empty where there is no header
    first_row: int  # the line on which the data start, from 0
    width: int
    heading: str = ""  # the first word of a line that stands alone between header and data


def cells(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        line = line.replace("\t", " ").strip()
    try:
        return [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        ]
    except csv.Error:  # a cell beyond the csv module's size limit: not a table's line
        return []


def is_comment(row: list[str]) -> bool:
    return bool(row and re.match(COMMENT, row[0]))


def _values(row: list[str]) -> int:
    return 0 if is_comment(row) else sum(bool(VALUE.fullmatch(cell)) for cell in row)


def _names(row: list[str], separator: str | None) -> list[str]:
    """A header's names, without the comment mark that it may stand behind."""
    if not is_comment(row):
        return row
    first = row[0].lstrip("#%/ ")
    return row[1:] if separator == SPACES and not first else [first, *row[1:]]


def _has_value(row: list[str], columns: list[int]) -> bool:
    return not is_comment(row) and any(k < len(row) and VALUE.fullmatch(row[k]) for k in columns)


def by_names(
    rows: list[list[str]], wanted: tuple[Column, ...], separator: str | None
) -> Layout | None:
    """The layout in which one line has every wanted name, and data follow soon after."""
    best = None
    named = [name for name in wanted if isinstance(name, str)]
    for line, row in enumerate(rows):
        if best is not None and line >= best.first_row:
            break
        names = _names(row, separator)
        columns = [*takewhile(bool, (matches(name, names) for name in named))]
        if not named or len(columns) < len(named):
            continue
        places = [found[0] for found in columns]
        first = next((k for k in range(line + 1, len(rows)) if _has_value(rows[k], places)), None)
        if first is not None and (best is None or first == best.first_row):
            above = rows[first - 1] if first - 1 > line else []
            word = re.match(r"[^\W\d]+", above[0]) if above and not any(above[1:]) else None
            best = Layout(names, first, _width(rows[first:], names), word[0] if word else "")
    return best


def by_shape(rows: list[list[str]], separator: str | None) -> Layout | None:
    """The layout in which the data are the last lines' kind of line, whatever their names."""
    data = [(len(row), _values(row)) for row in rows if _values(row)]
    if not data:
        return None
    length = Counter(length for length, _ in data[-50:]).most_common(1)[0][0]
    first = next(
        line
        for line, row in enumerate(rows)
        if len(row) == length and _values(row) and _like(row, rows[line + 1 :])
    )
    above = [_names(row, separator) for row in rows[:first] if any(row)]
    fitting = [row for row in above[-2:] if len(row) == length and not _values(row)]
    names = fitting[0] if fitting else above[-1] if above else []
    return Layout(names, first, _width(rows[first:], names if fitting else []))


def _like(row: list[str], later: list[list[str]]) -> bool:
    """Whether `row` has no words where the later rows have values, unlike a line of metadata."""
    last = next(
        (other for other in reversed(later) if len(other) == len(row) and _values(other)), row
    )
    pairs = zip(row, last, strict=True)
    return not any(
        cell and VALUE.fullmatch(other) and not VALUE.fullmatch(cell) for cell, other in pairs
    )


def _width(rows: list[list[str]], names: list[str]) -> int:
    lengths = Counter(len(row) for row in rows if _values(row))
    return max(len(names), lengths.most_common(1)[0][0] if lengths else 0)


def decimal_mark(rows: list[list[str]]) -> str | None:
    """The one mark that these rows use where it cannot be one between thousands."""
    marks = {
        found[1]
        for row in rows
        for cell in row
        if (found := DECIMAL.fullmatch(cell)) and not re.fullmatch(GROUPED.format("[.,]"), cell)
    }
    return marks.pop() if len(marks) == 1 else None


def _padded(lines: list[str], rows: list[list[str]]) -> list[list[str]]:
    """Where wide gaps part a line into one name for each column, single spaces are in the names."""
    width = _width(rows[-50:], [])
    wide = [re.split(r"\s{2,}|\t", line.strip()) for line in lines]
    return [
        names
        if len(_names(names, SPACES)) == width < len(_names(row, SPACES)) and not _values(names)
        else row
        for names, row in zip(wide, rows, strict=True)
    ]


def find(lines: list[str], wanted: tuple[Column, ...]) -> tuple[str, Layout] | None:
    """The separator and layout of a text file's first lines."""
    tables = {separator: [cells(line, separator) for line in lines] for separator in SEPARATORS}
    tables[SPACES] = _padded(lines, tables[SPACES])
    named = [(s, layout) for s, rows in tables.items() if (layout := by_names(rows, wanted, s))]

    def parted(separator: str) -> bool:
        """Whether this separator yields several values a line, and leaves none stuck together."""
        rows = [row for row in tables[separator] if any(row) and not is_comment(row)][-20:]
        stuck = any(re.fullmatch(r"[-+.,\de]+\s+[-+.,\de\s]+", c) for row in rows for c in row)
        return not stuck and 2 * sum(_values(row) >= 2 for row in rows) > len(rows)

    for separator, layout in named:
        if len(layout.names) > 1 and len(tables[separator][layout.first_row]) > 1:
            return separator, layout
    if named:  # a single column, whose commas can only be decimal ones
        return named[0]
    present = (s for s in ("\t", ";", ",") if lines and s in lines[-1])
    separator = next(filter(parted, SEPARATORS), "") or next(present, SPACES)
    shaped = by_shape(tables[separator], separator)
    return (separator, shaped) if shaped else None
