"""Polar motion, beside harmonic least squares plus AR(30) on the same starts.

python benchmarks/polar.py [--data FOLDER]
"""

import argparse
from pathlib import Path

import numpy as np
from harness import fit, header, row

from datamodules import PolarMotionData

DAYS = (10, 30, 90)
PERIODS = (433.0, 365.25, 182.625)
ORDER = 30


def baseline(pole: np.ndarray, starts: np.ndarray, window: int) -> np.ndarray:
    """MAE as (days, axes), with both parts fitted to the `window` days up to each start."""
    t = np.arange(1 - window, DAYS[-1] + 1)
    basis = np.stack(
        [t * 0 + 1, t / window, *(f(2 * np.pi * t / p) for p in PERIODS for f in (np.sin, np.cos))],
        1,
    )
    inverse, errors = np.linalg.pinv(basis[:window]), []
    for start in starts:
        trend = basis @ (inverse @ pole[start + 1 - window : start + 1])
        forecasts = []
        for residual in (pole[start + 1 - window : start + 1] - trend[:window]).T:
            lags = np.lib.stride_tricks.sliding_window_view(residual, ORDER + 1)
            weights, values = (
                np.linalg.solve(lags[:, :-1].T @ lags[:, :-1], lags[:, :-1].T @ lags[:, -1]),
                list(residual[-ORDER:]),
            )
            for _ in range(DAYS[-1]):
                values.append(weights @ values[-ORDER:])
            forecasts.append(values[ORDER:])
        errors.append(
            trend[window:] + np.transpose(forecasts) - pole[start + 1 : start + 1 + DAYS[-1]]
        )
    return np.abs(errors).mean(0)[np.array(DAYS) - 1]


def table(title: str, source: PolarMotionData, cases: dict[str, tuple]) -> None:
    whole = PolarMotionData().series
    pole, shift = whole[["x", "y"]].to_numpy(), whole.index.get_loc(source.series.index[0])
    validation, test = (source.starts(part).numpy() + shift for part in (1, 2))
    years = min(
        (3, 4, 6, 8, 10, 12), key=lambda y: np.log(baseline(pole, validation, 365 * y)).sum()
    )
    header(title, *(f"{day} days" for day in DAYS), "Seconds")
    row(
        f"Least squares + AR, over {years} years",
        *(f"{x:.2f} / {y:.2f}" for x, y in baseline(pole, test, 365 * years)),
        "",
    )
    for case, args in cases.items():
        fitted = fit("fnode/polar-motion", *args)
        found = fitted.test()
        row(
            case,
            *(f"{found[f'test/mae_x_{d}d']:.2f} / {found[f'test/mae_y_{d}d']:.2f}" for d in DAYS),
            fitted.seconds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds angular-momentum/")
    folder = parser.parse_args().data
    cases = {
        "default": (),
        "no augmentation": ("--model.augmentations", 0),
        "with UT1 and LOD": ("--data.rotation", "true"),
    }
    table("MAE of x / y, mas", PolarMotionData(), cases)
    if folder:
        path = folder / "angular-momentum"
        table(
            "Years with angular momentum",
            PolarMotionData(angular_momentum=str(path)),
            {"with AAM, OAM, HAM, SLAM": ("--data.angular_momentum", path)},
        )


if __name__ == "__main__":
    main()
