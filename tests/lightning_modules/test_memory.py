"""What kind of model a NeuralFDE delivers, and what it says about memory."""

import numpy as np
import pytest
import torch
from pymittagleffler import mittag_leffler
from scipy.linalg import expm

from datamodules.errors import InputError
from datamodules.trajectories import Names, Trajectories
from lightning_modules import NeuralFDE, fit, load
from lightning_modules.fields.expressions import ZERO, output, state
from lightning_modules.fields.system import Model, System, Term
from lightning_modules.fitting.forecast import forecast
from lightning_modules.fitting.fractional import with_orders
from solvers.controls import NoControl

T = np.linspace(0, 15, 151)
STARTS = np.array([1.0, -0.6, 1.7, 0.4])


def relaxation(t, alpha, rate=1.0, beta=1.0):
    return mittag_leffler(-rate * np.maximum(t, 0) ** alpha, alpha, beta).real


def noisy(values, share):
    return values + share * values.std() * np.random.default_rng(0).standard_normal(values.shape)


def fitted(t, y, controls=None, **options):
    return fit(t, y[..., None], controls, model=NeuralFDE(**options))


def compartments():
    """Two of them, of which the unmeasured one starts empty."""
    matrix = np.array([[-1.5, 0.4], [1.0, -0.4]])
    return np.outer([expm(matrix * t)[0, 0] for t in T], STARTS)


def test_hidden_compartments_are_not_taken_for_memory(tmp_path):
    model = fitted(T, noisy(compartments(), 0.01))
    assert model.report["memory"] is False
    model.save(tmp_path / "a.ckpt")
    model = load(tmp_path / "a.ckpt")
    assert (model.alpha, len(model.fitted.system.states)) == (1, 2)
    truth = compartments()[:, 0]
    np.testing.assert_allclose(model.simulate(None, T, history=truth[:20]), truth, atol=5e-3)


def test_the_fractional_model_can_be_kept_though_it_loses():
    model = fitted(T, noisy(compartments(), 0.01), ordinary=False, field="linear", interval=False)
    assert model.alpha < 0.95
    assert model.report["memory"] is False


def test_a_power_law_in_noise_is_memory():
    model = fitted(T, noisy(np.outer(relaxation(T, 0.8), STARTS), 0.01))
    assert model.report["memory"] is True
    assert float(model.alpha) == pytest.approx(0.8, abs=0.005)


def test_an_order_above_one_from_rest():
    model = fitted(T, np.outer(relaxation(T, 1.5), STARTS))
    assert float(model.alpha) == pytest.approx(1.5, abs=1e-4)
    np.testing.assert_allclose(model.simulate([2.0], T)[:, 0], 2 * relaxation(T, 1.5), atol=1e-4)


def test_an_order_above_one_with_a_slope_for_each_run():
    def runs(starts, slopes):
        pushed = np.outer(T * relaxation(T, 1.3, 0.7, 2.0), slopes)
        return np.outer(relaxation(T, 1.3, 0.7), starts) + pushed

    model = fitted(T, runs(STARTS, [0.8, 0.5, -1.0, -0.2]))
    assert model.facts["alpha_low"] < 1.3 < model.facts["alpha_high"] < 1.301
    new = runs([-1.0], [1.5])[:, 0]
    np.testing.assert_allclose(model.simulate(None, T, history=new[:5]), new, atol=1e-3)


def test_an_order_at_its_bound_says_so():
    model = fitted(T, np.outer(np.cos(T), STARTS), ordinary=False, field="linear", interval=False)
    assert any("at its bound of 1.99" in note for note in model.report["notes"])
    assert model.report["memory"] is not True


def test_a_sum_of_two_elements():
    t = np.arange(300) / 10
    changes = [(0.5, 1.0), (12.0, -1.5), (21.0, 0.8)]
    u = sum(size * (t >= at) for at, size in changes)
    elements = [(0.4, 0.3, 1.0), (0.9, 4.0, 0.5)]
    y = sum(
        size * (t >= at) * gain * relaxation(t - at, alpha, rate)
        for at, size in changes
        for alpha, rate, gain in elements
    )
    model = fitted(t, y, u[:, None], interval=False)
    assert sorted(model.alpha.tolist()) == pytest.approx([0.4, 0.9], abs=0.005)
    assert len(model.fitted.parameters.vector) == 7
    np.testing.assert_allclose(model.simulate([0.0], t, u)[:, 0], y, atol=2e-3)


def test_a_control_that_acts_only_late_in_a_long_record():
    t = np.arange(20_000) / 20
    u = ((t >= 700) & (t < 703)).astype(float)
    y = 2 * relaxation(t, 0.6) + 3 * (relaxation(t - 703, 0.6) - relaxation(t - 700, 0.6))
    model = fitted(t, y, u[:, None], field="linear", interval=False)
    assert float(model.alpha) == pytest.approx(0.6, abs=1e-3)
    assert model.report["parameters"]["y': u"]["value"] == pytest.approx(3, rel=3e-3)


def test_written_equations():
    y = 0.5 + np.outer(relaxation(T, 0.55, 2.0), STARTS)
    model = fitted(T, y, equations="y' = k*(level - y)")
    found = {name: each["value"] for name, each in model.report["parameters"].items()}
    assert found == pytest.approx({"k": 2.0, "level": 0.5, "alpha": 0.55}, rel=1e-3)
    with pytest.raises(InputError, match="cannot jump"):
        fitted(T, y, np.ones_like(y)[..., None], equations="y' = -k*y; y += u")


@pytest.mark.parametrize("walls", [False, True])
def test_subdiffusion(walls):
    t = np.linspace(0, 3, 41)
    x = np.linspace(0, np.pi, 25) if walls else np.arange(24) * np.pi / 12
    sizes = np.random.default_rng(0).standard_normal((3, 4, 1))
    u = sum(
        relaxation(t, 0.6, 0.2 * k**2)[:, None, None] * size * np.sin(k * x)
        for k, size in enumerate(sizes, 1)
    )
    model = fit(t, u[:, :3, :, None], space={"x": x}, names=["u"], model=NeuralFDE())
    assert float(model.alpha) == pytest.approx(0.6, abs=1e-3)
    assert model.report["parameters"].keys() == {"u': u_xx", "alpha"}
    assert model.report["parameters"]["u': u_xx"]["value"] == pytest.approx(0.2, rel=2e-3)
    np.testing.assert_allclose(model.simulate(u[0, 3], t), u[:, 3], atol=2e-3)


def test_two_of_three_pulled_histories_may_diverge():
    """D^0.6 x = x² − x has finite solutions below 1. Two histories end far above that."""
    system = System(("x",), (), ("x",), (ZERO,), (state(0),), (0.0,), (1.0,), (1.0,))
    terms = {Term(0, output(0) * output(0)): 1.0, Term(0, output(0)): -1.0}
    model = with_orders(Model(system), [0.6]).with_terms(terms)
    t = torch.linspace(0, 10, 101, dtype=torch.float64).repeat(3, 1)
    states = 0.2 + t * t.new_tensor([[4.0], [0.1], [6.0]])
    data = Trajectories(t, states[..., None], NoControl(), Names(("x",)), torch.full((3,), 11))
    ends = forecast(model, data)[:, -1, 0]
    assert ends.isnan().tolist() == [True, False, True]
    assert 0 < ends[1] < 0.3
