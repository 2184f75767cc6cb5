"""Least-squares ARX for each output, with its order and dead times tuned on free runs."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import signal

ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 15, 20)
LAGS = range(24)
HELD_OUT = 0.2


class Arx(NamedTuple):
    """y[k] = Σ a_i y[k − i] + Σ b_ij u_j[k − lag_j − i] + c, with i up to the order."""

    order: int
    lags: tuple[int, ...]
    coefficients: np.ndarray


def _past(values: np.ndarray, lags: range) -> np.ndarray:
    return values[(np.arange(len(values))[:, None] - np.array(lags)).clip(min=0)]


def _inputs(u: np.ndarray, order: int, lags: tuple[int, ...]) -> np.ndarray:
    columns = (_past(u[:, j], range(lag, lag + order + 1)) for j, lag in enumerate(lags))
    return np.column_stack([*columns, np.ones(len(u))])


def _fitted(y: np.ndarray, u: np.ndarray, order: int, lags: tuple[int, ...]) -> Arx:
    table = np.column_stack([_past(y, range(1, order + 1)), _inputs(u, order, lags)])
    first = order + max(lags)
    return Arx(order, lags, np.linalg.lstsq(table[first:], y[first:])[0])


def free_run(model: Arx, history: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The outputs after the history."""
    denominator = np.append(1, -model.coefficients[: model.order])
    drive = _inputs(u, model.order, model.lags) @ model.coefficients[model.order :]
    past = np.pad(history[::-1], (0, model.order), "edge")
    start = signal.lfiltic([1], denominator, past[: model.order])
    return signal.lfilter([1], denominator, drive[len(history) :], zi=start)[0]


@np.errstate(all="ignore")
def tuned(y: np.ndarray, u: np.ndarray) -> Arx:
    """Chosen on the record's last fifth, one control's lag at a time, and fitted again on all."""
    cut = int(len(y) * (1 - HELD_OUT))
    first = max(0, cut - 8000)

    def error(choice: tuple[int, tuple[int, ...]]) -> float:
        model = _fitted(y[first:cut], u[first:cut], *choice)
        return np.nan_to_num(np.square(free_run(model, y[:cut], u) - y[cut:]).mean(), nan=np.inf)

    order = 1
    lags = (0,) * u.shape[1]
    for j in range(u.shape[1]):
        varied = [(*lags[:j], lag, *lags[j + 1 :]) for lag in LAGS]
        order, lags = min(itertools.product(ORDERS, varied), key=error)
    return _fitted(y, u, order, lags)
