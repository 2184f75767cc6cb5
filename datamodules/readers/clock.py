"""A table's times, as numbers or dates, and the way back to their spelling."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.readers import cells
from datamodules.readers.table import Table

CLOCKS = (
    "%H:%M:%S",
    "%H:%M:%S.%f",
    "%H:%M:%S,%f",
    "%H:%M",
    "%I:%M:%S %p",
    "%I:%M %p",
    "%I:%M:%S.%f %p",
)
NUMBERED = [mark.join(("{0}", "{1}", year)) for mark in "/.-" for year in ("%Y", "%y")]
# Ways to write a date. Only the last two can be mistaken for each other.
ORDERS = (
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y"),
        *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %y", "%a, %d %b %Y"),
        *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%A, %B %d, %Y"),
    ],
    [form.format("%d", "%m") for form in NUMBERED],
    [form.format("%m", "%d") for form in NUMBERED],
)
ZONES = ("", "%z", " %z", " UTC", " GMT")
SECOND = pd.Timedelta(seconds=1)
DAY = 86400
# Times without a date, with the seconds that 0:01 stands for. The first field may be any size.
STOPWATCHES = {"%H:%M:%S": 60, "%H:%M": 60, "%M:%S": 1}
STOPWATCH = r"^(?:(\d+) days?,? )?(\d+):(\d\d)(?::(\d\d))?([.,]\d+)?$"


@dataclass(frozen=True)
class Clock:
    """`values` are the times as numbers. For dates they are seconds since `epoch`."""

    values: np.ndarray
    epoch: pd.Timestamp | None = None
    spelling: str | None = None
    period: float = np.inf  # after which a clock without dates has been seen to start again

    def instant(self, value: float | str, option: str) -> float:
        """An option's time, on this clock."""
        with suppress(ValueError, TypeError):
            if self.epoch is None or not isinstance(value, str):
                return float(value)
            return float((pd.to_datetime(value, format="ISO8601", utc=True) - self.epoch) / SECOND)
        raise InputError(f"{option} {value!r} is not a time like those in the file")

    def span(self, value: float | str, option: str) -> float:
        """An option's duration. For dates it may have a unit, as in '30 days'."""
        with suppress(ValueError):
            timed = (self.epoch or self.spelling) is not None and isinstance(value, str)
            return float(pd.Timedelta(value) / SECOND if timed else value)
        raise InputError(
            f"{option} {value!r} is not a duration; give a number, or for dates '30 days'"
        )

    def spell(self, values: np.ndarray, like: object) -> list[object]:
        """Times written as the cell `like` is."""
        if self.epoch is None and self.spelling:
            return [_spelt(value % self.period, self.spelling) for value in values.round(6)]
        if self.epoch is None:
            rounded = [float(f"{value:.15g}") for value in values]
            return [f"{value:.15g}" for value in rounded] if isinstance(like, str) else [*rounded]
        stamps = self.epoch + pd.to_timedelta(values, unit="s").round("us")
        if self.spelling is None:
            return list(stamps.tz_convert(getattr(like, "tzinfo", None)))
        if "%z" in self.spelling:
            stamps = stamps.tz_convert(pd.Timestamp(str(like)).tzinfo)
        return list(stamps.strftime(self.spelling))


def read_clock(table: Table, position: int, date_format: str | None, series: np.ndarray) -> Clock:
    """Rows with the same number in `series` follow each other in time."""
    column = table.frame[position]
    if pd.api.types.is_datetime64_any_dtype(column):
        return _dated(pd.to_datetime(column, utc=True), None)
    if pd.api.types.is_timedelta64_dtype(column):
        return Clock((column / SECOND).to_numpy(np.float64))
    if date_format is None:
        sample = Table(table.path, table.frame.iloc[:: 1 + len(column) // 200], table.names, ";")
        written = int((cells.text(sample.frame[position]) != "").sum())
        if 2 * np.isfinite(cells.parse(sample, position)).sum() >= written:
            return _numbered(cells.numbers(table, position), column.index)
    written_cells = cells.text(column).str.replace(r"\s+", " ", regex=True)
    if date_format in (None, *STOPWATCHES) and written_cells.str.match(f"{STOPWATCH}|$").all():
        return _stopwatch(table, position, written_cells, date_format, series)
    return _dates(table, position, written_cells, date_format)


def _numbered(values: np.ndarray, index: pd.Index) -> Clock:
    """Plain numbers, unless they are dates like 20240131, which do not count evenly."""
    known = (
        values[np.isfinite(values)]
        if 18000101 <= np.nanmax(values[:100], initial=0) < 22000000
        else []
    )
    if len(known) > 1 and np.array_equal(known, np.round(known)) and np.ptp(known) > 31:
        written = pd.Series(values, index).map("{:.0f}".format)
        stamps = pd.to_datetime(written, format="%Y%m%d", errors="coerce", utc=True)
        if stamps.notna().sum() == len(known):
            return _dated(stamps, "%Y%m%d")
    return Clock(values)


def _stopwatch(
    table: Table, position: int, written: pd.Series, form: str | None, series: np.ndarray
) -> Clock:
    """Times of day, or durations, in seconds."""
    fields = written.str.replace(",", ".").str.extract(STOPWATCH).astype(np.float64)
    days, first, second, third, fraction = fields.to_numpy().T
    short = np.isnan(third) & ~np.isnan(first)

    def read(form: str) -> Clock:
        pair = 60 * first + second
        values = np.where(short, pair * STOPWATCHES[form], 60 * pair + third)
        values += DAY * np.nan_to_num(days) + np.nan_to_num(fraction)
        clock = Clock(values, None, form if short[~np.isnan(first)].all() else "%H:%M:%S")
        return _unwrapped(clock, 3600 if clock.spelling == "%M:%S" else DAY, series)

    if form or not short.any() or not np.isnan(fraction[short]).all():
        return read(form or "%M:%S")
    hours = read("%H:%M")
    # Two fields are a time of day, unless they could as well be a stopwatch's.
    if np.nanmax(first) < 24 and (np.nanmin(first) > 0 or hours.period == DAY):
        return hours
    line = written.index[short][-1]
    raise InputError(
        f"{table.place(line, position)}: {written[line]!r} could be hours and minutes or minutes "
        "and seconds; give --data.date_format '%H:%M' or '%M:%S'"
    )


def _unwrapped(clock: Clock, period: float, series: np.ndarray) -> Clock:
    """Past midnight, or the full hour, where that puts a series' rows in order."""
    values = clock.values.copy()
    if np.nanmax(values) >= period:
        return clock
    known = np.flatnonzero(~np.isnan(values))
    for places in pd.Series(known).groupby(series[known]).indices.values():
        steps = np.diff(values[known[places]])
        falling = (steps < 0) & (steps > -period / 2)
        way = -1 if 2 * falling.sum() > len(steps) else 1  # some logs have the newest row first
        back = way * steps < 0
        if (np.abs(steps[back]) >= period / 2).all():
            values[known[places[1:]]] += way * period * back.cumsum()
    wrapped = not np.array_equal(values, clock.values, equal_nan=True)
    return replace(clock, values=values, period=period) if wrapped else clock


def _spelt(seconds: float, form: str) -> str:
    minutes, rest = divmod(seconds, 60)
    last = f"{rest:09.6f}".rstrip("0").rstrip(".")
    if form == "%M:%S":
        return f"{minutes:02.0f}:{last}"
    clock = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}"
    return clock if form == "%H:%M" and rest == 0 else f"{clock}:{last}"


def _dated(stamps: pd.Series, spelling: str | None) -> Clock:
    epoch = stamps.min()
    return Clock(((stamps - epoch) / SECOND).to_numpy(np.float64, na_value=np.nan), epoch, spelling)


def _formats(days: list[str]) -> Iterator[str]:
    yield from days
    for day, gap, clock, zone in itertools.product(days, (" ", "T", ", "), CLOCKS, ZONES):
        yield day + gap + clock + zone


def _fits(cell: str, form: str) -> bool:
    try:
        datetime.strptime(cell, form)
    except ValueError:
        return False
    return True


def _in_order(written: pd.Series, forms: list[str]) -> tuple[pd.Series, str | None]:
    """The dates that these forms can read, and the form of the last cell. Forms may be mixed."""
    stamps = pd.Series(pd.NaT, written.index, "datetime64[us, UTC]")
    spelling = None
    for _ in range(4):
        left = written[stamps.isna() & (written != "")]
        form = next((f for f in forms if _fits(left.iloc[-1], f)), None) if len(left) else None
        if form is None:
            break
        spelling = spelling or form
        stamps[left.index] = pd.to_datetime(
            left, format=form, errors="coerce", utc=True
        ).dt.as_unit("us")
    return stamps, spelling


def _dates(table: Table, position: int, written: pd.Series, date_format: str | None) -> Clock:
    wanted = written != ""
    iso = pd.to_datetime(written, format="ISO8601", errors="coerce", utc=True)
    if date_format is None and (iso.notna() == wanted).all():
        last = written[wanted].iloc[-1]
        forms = (form for form in _formats(ORDERS[0][:5]) if _fits(last, form))
        return _dated(iso, next(forms, "%Y-%m-%dT%H:%M:%S.%fZ"))
    options = [[date_format]] if date_format else [list(_formats(order)) for order in ORDERS]
    readings = [(iso, None), *(_in_order(written, forms) for forms in options)]
    complete = [
        _dated(*reading) for reading in readings[1:] if (reading[0].notna() == wanted).all()
    ]
    if not complete:
        best = max((stamps for stamps, _ in readings), key=lambda stamps: stamps.notna().sum())
        line = (best.isna() & wanted).idxmax()
        raise InputError(
            f"{table.place(line, position)}: {written[line][:40]!r} is neither a number nor a date "
            "in a known form; correct it, or give --data.date_format"
        )
    differs = np.abs(complete[0].values - complete[-1].values) > 0
    if differs.any():
        line = written.index[differs.argmax()]
        raise InputError(
            f"{table.place(line, position)}: day and month cannot be told apart in "
            f"{written[line]!r}; "
            f"give --data.date_format '{complete[0].spelling}' or '{complete[-1].spelling}'"
        )
    return complete[0]
