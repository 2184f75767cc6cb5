"""PySINDy, plain and in weak form, with its library, threshold and smoothing tuned."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pysindy as ps
import torch

from baselines.common import SLOPES, Forecast, best_of, simulator, spread_of, with_slopes
from datamodules import Trajectories
from datamodules.memory import ArrayData

LIBRARIES = ((1, False), (2, False), (3, False), (5, False), (1, True), (3, True))  # degree, sines
THRESHOLDS = (1e-4, 1e-3, 1e-2, 1e-1)  # shares of a rate's size
SMOOTHING = (None, 11, 31)  # samples in the Savitzky-Golay filter
SUPPORTS = (10, 40)  # samples under a test function of the weak form
MOST_TERMS = 130
# Long records are cut, since the weak form's memory grows with length times test functions.
PIECE = 1000


def library(degree: int, sines: bool) -> ps.feature_library.base.BaseFeatureLibrary:
    polynomial = ps.PolynomialLibrary(degree)
    return ps.ConcatLibrary([polynomial, ps.FourierLibrary(1)]) if sines else polynomial


def features(x: np.ndarray, powers: np.ndarray, sines: bool) -> np.ndarray:
    """As the library's `transform`, which is too slow for a hundred trial roll-outs."""
    values = (x[:, None] ** powers).prod(-1)
    waves = [np.stack([np.sin(x), np.cos(x)], -1).reshape(len(x), -1)] if sines else []
    return np.concatenate([values, *waves], 1)


def _regression(records: list, terms: tuple, weak: bool, width: int | None) -> tuple:
    """The library's values and the rates, both from PySINDy."""
    tables = []
    for t, y, u in records:
        x = np.concatenate([y, u], 1)
        if weak:
            support = min(width, len(t) // 3) * (t[-1] - t[0]) / len(t) / 2
            form = ps.WeakPDELibrary(
                library(*terms), spatiotemporal_grid=t, K=max(30, len(t) // 8), H_xt=support
            )
            axes = {"ax_time": 0, "ax_coord": 1}
            theta = form.fit_transform([ps.AxesArray(x, axes)])[0]
            tables.append((theta, form.convert_u_dot_integral(ps.AxesArray(y, axes))))
        else:
            method = ps.FiniteDifference(order=6 if width is None and len(t) > 30 else 2)
            if width:
                window = {"window_length": min(width, len(t)), "polyorder": 4}
                method = ps.SmoothedFiniteDifference(smoother_kws=window)
            rates = method(y, t)
            x[:, : y.shape[1]] = method.smoothed_x_
            tables.append((library(*terms).fit_transform(x), rates))
    return tuple(
        np.concatenate([np.asarray(x) for x in part]) for part in zip(*tables, strict=True)
    )


def _pieces(t: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each stretch between gaps, on which the weak form would fail."""
    gaps = np.flatnonzero(np.diff(t) > 6 * np.median(np.diff(t))) + 1
    for rows in np.split(np.arange(len(t)), gaps):
        if len(rows) >= 12:
            yield from np.array_split(rows, -(-len(rows) // PIECE))


def _candidates(train: Trajectories, weak: bool, slope: tuple | None) -> Iterator[tuple]:
    train = with_slopes(train, slope)
    controls = train.control(train.times).numpy()
    table = np.concatenate([train.states.numpy(), controls], -1)
    # Powers of ten make the units harmless, and leave radians as they are.
    unit = 10 ** np.trunc(np.log10(np.nanstd(table, (0, 1))))
    count = train.states.shape[-1]
    records = [
        (train.times[row, rows].numpy(), *np.split(table[row, rows] / unit, [count], 1))
        for row, length in enumerate(train.lengths.tolist())
        for rows in _pieces(train.times[row, :length].numpy())
    ]
    for terms, width in itertools.product(LIBRARIES, SUPPORTS if weak else SMOOTHING):
        powers = ps.PolynomialLibrary(terms[0]).fit(table[0, :2]).powers_
        if len(powers) > MOST_TERMS:
            continue
        theta, rates = _regression(records, terms, weak, width)
        size = np.linalg.norm(rates, axis=0)
        for threshold in THRESHOLDS:
            optimizer = ps.STLSQ(threshold, alpha=1e-9, normalize_columns=True)
            weights = optimizer.fit(theta, rates / size).coef_.T * size * unit[:count]
            used = weights[: len(powers)].any(1)
            kept = weights[np.concatenate([used, np.ones(len(weights) - len(powers), bool)])]

            def rate(y, u, powers=powers[used], sines=terms[1], weights=kept):
                return features(np.concatenate([y, u], 1) / unit, powers, sines) @ weights

            yield simulator(rate, slope), (*terms, width, threshold, slope)


def fit_record(t: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From a start to its run over `t`, by the plain or weak fit that best follows this record."""
    record = ArrayData(t, y, None, None, None).observed(whole=True)
    windows = record.windows(len(t) // 3, 1, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        candidates = (pair for weak in (False, True) for pair in _candidates(record, weak, None))
        forecast = best_of(candidates, windows, spread_of(record))[0]

    def run(start: np.ndarray) -> np.ndarray:
        states = torch.from_numpy(np.tile(start, (1, len(t), 1)))
        return np.asarray(forecast(replace(record, states=states)))[0]

    return run


def weak_coefficients(t: np.ndarray, runs: np.ndarray, degree: int) -> Iterator[np.ndarray]:
    """(monomials, states) by the weak form, for each support and threshold."""
    records = [(t, y, y[:, :0]) for y in runs]
    for width in (*SUPPORTS, 2 * SUPPORTS[-1]):
        theta, rates = _regression(records, (degree, False), True, width)
        size = np.linalg.norm(rates, axis=0)
        for threshold in np.geomspace(THRESHOLDS[1], 3 * THRESHOLDS[-1], 12):
            optimizer = ps.STLSQ(threshold, alpha=1e-9, normalize_columns=True)
            yield optimizer.fit(theta, rates / size).coef_.T * size


def fit(train: Trajectories, validation: Trajectories, weak: bool, hidden: bool) -> Forecast:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        candidates = (
            pair
            for slope in (SLOPES if hidden else [None])
            for pair in _candidates(train, weak, slope)
        )
        return best_of(candidates, validation, spread_of(train))[0]
