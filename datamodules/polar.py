"""Polar motion: 100-day forecasts of the Earth's pole, from the IERS's daily series."""

import math
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.base import Splits, TrajectoryData
from datamodules.errors import InputError
from datamodules.readers.earth import read_angular_momentum, read_finals
from datamodules.trajectories import Names, Trajectories
from solvers.controls import FourierControl

HORIZON = 100
REPORTED_DAYS = (1, 10, 30, 60, 90, 100)
SHARES = (0.7, 0.1, 0.2)
# Days between the starts of two forecasts.
STRIDE = 7
YEAR, CHANDLER_PERIOD, CHANDLER_QUALITY = 365.25, 433.0, 100.0
# Days over which the past excitation is averaged: weather, seasons, and slow drift.
MEMORIES = (2, 12, 80, 800)


def excitation(x: pd.Series, y: pd.Series) -> pd.DataFrame:
    """What must have driven the Chandler wobble over the day before, by Liouville's equation."""
    pole = x.to_numpy() - 1j * y.to_numpy()
    frequency = 2 * math.pi / CHANDLER_PERIOD * (1 + 0.5j / CHANDLER_QUALITY)
    drive = (pole[1:] + pole[:-1]) / 2 + 1j * np.diff(pole) / frequency
    return pd.DataFrame({"chi_x": drive.real, "chi_y": drive.imag}, x.index[1:])


class PolarMotionData(TrajectoryData):
    extra_metrics = tuple(f"mae_{axis}_{day}d" for axis in "xy" for day in REPORTED_DAYS)

    def __init__(
        self, rotation: bool = False, angular_momentum: str | None = None, finals: str | None = None
    ) -> None:
        """The pole in mas, and features that are forecast along with it. Each uses only the past.

        Args:
            rotation: Add UT1 − UTC, without its leap seconds, and the length of day.
            angular_momentum: A folder of GFZ's AAM, OAM, HAM and SLAM files, to add as features.
                The run then covers only their years.
            finals: A finals2000A.all file. By default, that of astropy-iers-data.
        """
        super().__init__()
        self.rotation, self.angular_momentum, self.finals = rotation, angular_momentum, finals

    def _path(self) -> Path:
        if self.finals is not None:
            return Path(self.finals)
        try:
            from astropy_iers_data import IERS_A_FILE
        except ImportError as error:
            raise InputError("install astropy-iers-data, or give --data.finals") from error
        return Path(IERS_A_FILE)

    @cached_property
    def series(self) -> pd.DataFrame:
        finals = read_finals(self._path())
        drive = excitation(finals.x, finals.y)
        parts = [
            finals[["x", "y"]],
            *(drive.ewm(com=days).mean().add_suffix(f"_{days}d") for days in MEMORIES),
        ]
        parts += [finals[["UT1", "LOD"]]] if self.rotation else []
        parts += (
            [read_angular_momentum(Path(self.angular_momentum))] if self.angular_momentum else []
        )
        return pd.concat(parts, axis=1).sort_index().dropna()

    def starts(self, part: int) -> Tensor:
        """The rows on which forecasts start. Each ends inside its own part."""
        first, end = (round(sum(SHARES[:k]) * len(self.series)) for k in (part, part + 1))
        return torch.arange(first, end - HORIZON, STRIDE)

    def _forecasts(self, starts: Tensor) -> Trajectories:
        series = self.series
        days = torch.arange(HORIZON + 1)
        states = torch.tensor(series.to_numpy())[starts[:, None] + days]
        # The seasons are known in advance, so they are controls.
        frequencies = torch.tensor([1.0, 2.0], dtype=torch.float64) * (2 * math.pi / YEAR)
        phases = torch.tensor(series.index.to_numpy())[starts, None] * frequencies
        cos, sin = phases.cos().diag_embed(), phases.sin().diag_embed()
        control = FourierControl(
            frequencies, torch.cat([torch.cat([cos, sin], 2), torch.cat([-sin, cos], 2)], 1)
        )
        names = Names(tuple(series.columns), ("cos_year", "cos_half", "sin_year", "sin_half"))
        return Trajectories(
            days.double().repeat(len(starts), 1), states, control, names, torch.ones_like(starts)
        )

    def make_splits(self) -> Splits:
        train, validation = self.starts(0), self.starts(1)
        whole = self._forecasts(torch.cat([train, validation]))
        return Splits(self._forecasts(train), self._forecasts(validation), whole)

    def test_sets(self) -> list[Trajectories]:
        return [self._forecasts(self.starts(2))]

    def extra_errors(self, predicted: Tensor, data: Trajectories) -> Tensor:
        return (predicted - data.states)[:, REPORTED_DAYS, :2].abs().mT.flatten(1)
