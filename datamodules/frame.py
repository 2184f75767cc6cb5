"""A pandas DataFrame, put through the same checks and split as a table in a file."""

from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.errors import require
from datamodules.file import FileData
from datamodules.readers.long import LongRecording
from datamodules.readers.recording import Recording
from datamodules.readers.request import Request
from datamodules.readers.tabular import TableRecording
from datamodules.readers.typed import table_of

# The options of `FileData` that apply to a table in memory.
OPTIONS = (
    *("time", "dt", "states", "controls", "trajectory"),
    *("rows", "origin", "date_format", "split", "long"),
)
LABEL = "the DataFrame"


class FrameData(FileData):
    """An index of times stands in for `time`, where neither that nor `dt` is given."""

    def __init__(self, frame: pd.DataFrame, **options: Any) -> None:
        for name, value in options.items():
            if pd.api.types.is_list_like(value):
                options[name] = value.tolist() if hasattr(value, "tolist") else [*value]
                require(
                    name == "split" or all(isinstance(each, str | int) for each in options[name]),
                    f"with a DataFrame, {name} takes the names of columns",
                )
        timed = isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex)
        unset = options.get("time") is None and options.get("dt") is None
        if unset and (timed or (frame.index.nlevels == 1 and frame.index.dtype.kind == "f")):
            options["time"] = frame.index.name or "index"
        self._frame = frame
        super().__init__(LABEL, **options)

    def read(self, paths: str | list[str], request: Request) -> list[Recording]:
        table = table_of(Path(LABEL), self._frame.copy(), request)
        return [(LongRecording if request.long else TableRecording)(table, request)]
