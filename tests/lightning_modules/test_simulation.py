import numpy as np
import pandas as pd
import pytest

from datamodules import InputError
from lightning_modules import load


@pytest.fixture(scope="module")
def model(oscillator):
    return load(oscillator.checkpoint)


def test_a_short_pulse_in_a_control_function_is_not_stepped_over(model):
    found = model.simulate([0, 0], [0, 5], lambda t: 50.0 * (3 <= t < 3.01))
    kicked = model.simulate([0, 0], [0, 0.01], 50.0)[-1]
    expected = model.simulate(kicked, [3.01, 5], 0.0)[-1]
    assert abs(expected).max() > 0.1
    np.testing.assert_allclose(found[-1], expected, atol=1e-7)


@pytest.mark.parametrize("gains", [1.0, np.array([1.0, -2.0, 3.0])])
def test_a_control_function_gives_one_value_for_the_batch_or_one_for_each(gains, model):
    starts, t = np.eye(3, 2), [0, 1, 4]
    found = model.simulate(starts, t, lambda t: gains * np.sin(t))
    for k, gain in enumerate(np.broadcast_to(gains, 3)):
        alone = model.simulate(starts[k], t, lambda t, gain=gain: gain * np.sin(t))
        np.testing.assert_allclose(found[:, k], alone, atol=1e-8)


@pytest.mark.parametrize(
    "times",
    [
        np.array([0, 500, 2000], "m8[ms]"),
        np.datetime64("2024-02-28T23:59:59") + np.array([0, 500, 2000], "m8[ms]"),
        pd.to_timedelta([0, 0.5, 2], unit="s"),
        pd.to_datetime([0, 500, 2000], unit="ms", utc=True),
    ],
)
def test_dates_and_durations_count_in_seconds(times, model):
    expected = model.simulate([1, 0], [0, 0.5, 2], np.sin)
    np.testing.assert_allclose(model.simulate([1, 0], times, np.sin), expected)


def test_controls_that_may_be_samples_or_constants_are_refused(model):
    starts, t, controls = np.eye(3, 2), [0, 1, 2], np.array([1.0, 2.0, 3.0])
    with pytest.raises(InputError, match=r"full shape \(3, 3, 1\)"):
        model.simulate(starts, t, controls)
    found = model.simulate(starts, t, np.broadcast_to(controls[:, None], (3, 3, 1)))
    np.testing.assert_allclose(found[:, 2], model.simulate(starts[2], t, 3.0))


def test_empty_cells_inside_a_history_are_filled(oscillator, model, duffing, tmp_path):
    truth = duffing(1, 4)
    holes = truth.copy()
    holes.loc[20:40, ["x", "v"]] = np.nan
    holes.loc[60:70, "v"] = np.nan
    holes.loc[100:, ["x", "v"]] = np.nan
    holes.to_csv(tmp_path / "holes.csv", index=False)
    pd.testing.assert_frame_equal(oscillator.predict(tmp_path / "holes.csv"), truth, atol=1e-4)
    found = model.simulate(None, truth.t, truth.u, history=holes[["x", "v"]][:100])
    np.testing.assert_allclose(found, truth[["x", "v"]], atol=1e-4)
