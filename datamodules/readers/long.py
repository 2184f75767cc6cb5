"""A long table, in which each row holds one name and one value."""

from dataclasses import replace

import numpy as np
import pandas as pd

from datamodules.readers import cells
from datamodules.readers.request import locate
from datamodules.readers.table import as_text
from datamodules.readers.tabular import TableRecording


class LongRecording(TableRecording):
    """Each value goes to a channel of its own. Rows of the same time then merge, as any do."""

    def _find_channels(self) -> tuple[list[int], list[str]]:
        table = self._table
        request = self._request
        self._name, self._value = (table.position(column, request) for column in request.long)
        present = as_text(table.frame[self._name]).str.strip().unique().tolist()
        asked = (*request.states, *request.controls)
        labels = [present[locate(name, present, self.path, "variable")] for name in asked]
        self._labels = labels
        self._channels = [self._value] * len(labels)
        return [self._name, self._value], labels

    def _channel(self) -> np.ndarray:
        """Each row's channel, or −1 for a name that was not asked for."""
        return pd.Index(self._labels).get_indexer(self._row_names())

    def _row_names(self) -> pd.Series:
        return as_text(self._table.frame[self._name]).str.strip()

    def _series(self) -> np.ndarray:
        return (super()._series() + 1) * (len(self._labels) + 1) + self._channel()

    def _runs(self) -> np.ndarray:
        runs = super()._series()
        unused = (self._channel() < 0) & (self._table.frame.index <= self._last_line)
        return np.where(unused, -1, runs)

    def _values(self) -> np.ndarray:
        channel = self._channel()
        rows = np.flatnonzero(channel >= 0)
        values = np.full((len(channel), len(self._labels)), np.nan)
        wanted = replace(self._table, frame=self._table.frame.iloc[rows])
        values[rows, channel[rows]] = cells.numbers(wanted, self._value)
        return values

    def filled(
        self, states: np.ndarray, replace: np.ndarray, extra: dict[str, np.ndarray]
    ) -> pd.DataFrame:
        """Values go to their own rows. Those that have none get new rows, at the end."""
        count = states.shape[1]
        sample = self._by_row(np.arange(len(states)), -1)
        channel = self._channel()
        own = (sample >= 0) & (channel >= 0) & (channel < count)
        lacking = replace.copy()
        lacking[sample[own], channel[own]] = False
        new_sample, new_channel = np.nonzero(lacking)
        frame = self._table.frame
        keys = [k for k in (self._time, self._run) if k is not None]
        added = frame.iloc[self._rows[new_sample]][keys]
        added[self._name] = np.array(self._labels, object)[new_channel]
        given = frame.index <= self._last_line
        frame = pd.concat([frame[given], added], ignore_index=True)
        own = np.append(own[given], np.ones(len(added), bool))
        at = tuple(
            np.append(old[given], new)[own]
            for old, new in ((sample, new_sample), (channel, new_channel))
        )

        def by_row(values: np.ndarray, default: float) -> np.ndarray:
            column = np.full(len(frame), default, values.dtype)
            column[own] = values[at]
            return column

        # Other variables' values may be text, so cells are replaced one by one.
        column = frame[self._value]
        column = column if pd.api.types.is_float_dtype(column) else column.astype(object)
        frame[self._value] = column.mask(by_row(replace, False), by_row(states, np.nan))
        name = self._table.name(self._value)
        bands = {name + suffix: by_row(values, np.nan) for suffix, values in extra.items()}
        return self._finished(frame, bands, [self._value])
