import numpy as np
import pytest
import torch

from datamodules.cleaning import cleaned, wrapped
from datamodules.memory import ArrayData

T = np.linspace(0, 20, 400)


def noise(size, seed=0):
    return size * np.random.default_rng(seed).standard_normal(len(T))


def clean(y, u=None, **rules):
    """The values that are left, and the findings."""
    data, findings = cleaned(ArrayData(T, y, u).observed(whole=True), saturates=True, **rules)
    return data.states[0, :, 0].numpy(), findings


def lost(y, u=None):
    return np.flatnonzero(np.isnan(clean(y, u)[0])).tolist()


@pytest.mark.parametrize("size", [0, 0.03])
def test_spikes_go_also_in_clusters_and_at_the_end(size):
    y = np.sin(T) + noise(size)
    spikes = {2: 3, 50: 1, 51: 4, 100: -2, 102: 2, 200: 5, 203: -1, 398: 2 * np.pi}
    y[[*spikes]] += [*spikes.values()]
    assert lost(y) == [*spikes]
    assert clean(y)[1].wraps == ()


@pytest.mark.parametrize("code", [9999, -999, 0])
def test_a_run_of_sentinels_goes_and_is_named(code):
    y = 20 + np.sin(T) + noise(0.02)
    y[[*range(70, 75), 300]] = code
    assert lost(y) == [70, 71, 72, 73, 74, 300]
    assert "rows 71 to 75, 301" in clean(y)[1].notes[0]


TRUE_SIGNALS = {
    "step": 1.0 * (T > 7) + noise(0.01),
    "corners": abs(T % 4 - 2) + noise(0.002),
    "narrow peak": np.exp(-(((T - T[150]) / 0.04) ** 2)),
    "kick": np.exp(-20 * (T - T[150]).clip(0)) * (T[150] <= T) + noise(0.001),
    "cusp at the start": 1 / (1 + T**0.2),
    "growth": np.exp(T),
    "rounded approach": (5 - 4 * np.exp(-T)).round(2),
    "emptying tank": 1 + (2 - T / 5).clip(0) ** 2,
    "noise": noise(1),
    "counts": np.random.default_rng(0).poisson(20 * np.exp(-T / 3)).astype(float),
}


@pytest.mark.parametrize("name", TRUE_SIGNALS)
def test_what_a_system_can_do_is_kept(name):
    assert clean(TRUE_SIGNALS[name])[1].notes == ()


def test_a_spike_that_follows_each_pulse_of_a_control_is_its_response():
    pulses = 1.0 * (np.arange(len(T)) % 50 == 20)
    y = np.sin(T) + 2 * pulses + noise(0.01)
    assert lost(y) == [*range(20, 400, 50)]
    y[333] += 2
    assert lost(y, pulses) == [333]


def test_samples_at_a_sensors_limits_go():
    y = (np.sin(T) + noise(0.01)).clip(-0.5, 0.8)
    assert lost(y, np.cos(T)) == np.flatnonzero((y == -0.5) | (y == 0.8)).tolist()
    assert clean(y)[1].limits == ((0, -0.5), (0, 0.8))


@pytest.mark.parametrize(("low", "period"), [(-np.pi, 2 * np.pi), (0, 2 * np.pi), (0, 360)])
def test_an_angle_is_unwrapped_and_wrapped_again(low, period):
    angle = period * (0.1 + T / 5 + np.sin(T) / 10 + noise(0.002))
    given = low + (angle - low) % period
    found, findings = clean(given)
    assert findings.wraps == ((0, low, period),)
    np.testing.assert_allclose(found, angle)
    np.testing.assert_allclose(wrapped(torch.tensor(found)[:, None], findings.wraps)[:, 0], given)


def test_a_record_is_held_out_all_along_but_keeps_a_controls_only_move():
    usual = ArrayData(T, np.sin(T)).splits.held_out[0]
    assert usual.view(4, 100)[:, 80:].all()
    assert usual.sum() == 80
    pulse = 1.0 * ((T[185] < T) & (T[195] > T))
    moved = ArrayData(T, np.sin(T), pulse).splits.held_out[0]
    assert moved.sum() == 80
    assert not moved[180:200].any()
