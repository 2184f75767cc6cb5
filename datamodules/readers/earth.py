"""The IERS's Earth orientation and GFZ's angular momentum series, by Modified Julian Date."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import InputError, require

MAS_PER_RADIAN = 2.06265e8
SERIES = ("AAM", "OAM", "HAM", "SLAM")
# Columns of finals2000A.all, counted from 0.
FINALS = {
    "day": (7, 15),
    "flag": (16, 17),
    "x": (18, 27),
    "y": (37, 46),
    "UT1": (58, 68),
    "LOD": (79, 86),
}


def read_finals(path: Path) -> pd.DataFrame:
    """The observed days: x and y in mas, and in ms LOD and UT1 − UTC less its leap seconds."""
    try:
        frame = pd.read_fwf(path, colspecs=list(FINALS.values()), names=list(FINALS))
        frame = frame[frame.flag == "I"].drop(columns="flag").astype(float).set_index("day")
    except ValueError as error:
        raise InputError(f"{path}: this is not an IERS finals2000A file") from error
    require(
        len(frame) > 3000 and (np.diff(frame.index) == 1).all(),
        f"{path}: it needs some ten years of consecutive days",
    )
    frame["UT1"] = 1000 * (frame.UT1 - frame.UT1.diff().fillna(0).round().cumsum())
    frame[["x", "y"]] *= 1000
    return frame.ffill()


def read_angular_momentum(folder: Path) -> pd.DataFrame:
    """Each series' x and y in mas: at each midnight, its mean over the day before."""
    columns = {}
    for name in SERIES:
        files = sorted(folder.rglob(f"ESMGFZ_{name}_*.asc"))
        require(files, f"{folder}: there is no ESMGFZ_{name}_*.asc file in it")
        lines = [line for path in files for line in path.read_text("latin-1").splitlines()]
        table = np.loadtxt(
            [line for line in lines if re.match(r"\d{4} \d\d \d\d \d\d ", line)], ndmin=2
        )
        for axis, offset in (
            ("x", 5),
            ("y", 6),
        ):  # the mass term, plus the motion term if there is one
            values = pd.Series(MAS_PER_RADIAN * table[:, offset::3].sum(1))
            columns[f"{name}_{axis}"] = values.groupby(np.floor(table[:, 4]) + 1).mean()
    frame = pd.DataFrame(columns).dropna()
    require(
        len(frame) > 1500 and (np.diff(frame.index) == 1).all(),
        f"{folder}: it needs five or more consecutive years",
    )
    return frame
