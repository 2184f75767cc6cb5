from pathlib import Path

import numpy as np
import torch
from astropy_iers_data import IERS_A_FILE

from datamodules import PolarMotionData
from datamodules.readers.earth import read_angular_momentum, read_finals
from lightning_modules import load


def test_leap_seconds_and_forecast_rows_are_left_out():
    finals = read_finals(Path(IERS_A_FILE))
    assert finals.UT1.diff().abs().max() < 10
    assert len(finals) == sum(
        line[16] == "I" for line in Path(IERS_A_FILE).read_text().splitlines()
    )


def test_angular_momentum_at_midnight_is_that_of_the_day_before(tmp_path):
    for name in ("AAM", "OAM", "HAM", "SLAM"):
        rows = [
            f"2005 01 01 12 {day + 0.5} {day}e-9 0 0" + " 1e-9 0 0" * (name != "SLAM")
            for day in range(1600)
        ]
        (tmp_path / f"ESMGFZ_{name}_2005.asc").write_text("\n".join(["A title", *rows]))
    np.testing.assert_allclose(
        read_angular_momentum(tmp_path).loc[10, ["AAM_x", "SLAM_x"]], np.array([10, 9]) * 0.206265
    )


def test_changing_the_future_changes_no_forecast(fit, tmp_path):
    lines = Path(IERS_A_FILE).read_text().splitlines()[9000:12200]
    (tmp_path / "true.all").write_text("\n".join(lines))
    source = PolarMotionData(True, finals=str(tmp_path / "true.all"))
    last_known = int(source.starts(2)[3]) + 1  # the series starts on the file's second day
    changed = [line[:18] + " 0.900000" + line[27:58] + " 0.1000000" + line[68:] for line in lines]
    (tmp_path / "false.all").write_text(
        "\n".join(lines[: last_known + 1] + changed[last_known + 1 :])
    )
    forecasts = []
    for name in ("true.all", "false.all"):
        run = fit(
            "--config",
            "fnode/polar-motion",
            "--data.finals",
            tmp_path / name,
            "--data.rotation",
            "true",
            "--trainer.max_epochs",
            2,
        )
        (test,) = PolarMotionData(True, finals=str(tmp_path / name)).test_sets()
        forecasts.append(
            [
                load(run.checkpoint).forecast(test.take(torch.tensor(rows)))
                for rows in ([0, 1, 2, 3], [4])
            ]
        )
    assert torch.equal(forecasts[0][0], forecasts[1][0])
    assert not torch.allclose(forecasts[0][1], forecasts[1][1])
