"""The compiled kernel, against exact solutions, SciPy, torchdiffeq and autograd."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from torchdiffeq import odeint

from lightning_modules.fields import expressions as e
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import Model, System
from lightning_modules.flows.ordinary import OrdinaryFlow
from solvers.compiled.methods import EXPLICIT, IMPLICIT
from solvers.controls import FourierControl, NoControl, SampledControl

X, Y, Z = map(e.state, range(3))
A, B = e.parameter("own", 0), e.parameter("own", 1)
WAVE = FourierControl(
    torch.tensor([1.3], dtype=torch.float64), torch.tensor([[[0.5], [0.8]]], dtype=torch.float64)
)


def model_of(*rates, values=(), controls=(), spread=None):
    names, spread = tuple("xyz"[: len(rates)]), spread or (1.0,) * len(rates)
    centre = (0.0,) * len(rates)
    system = System(names, controls, names, rates, (X, Y, Z)[: len(rates)], centre, spread, spread)
    return Model(system).with_block("own", Block.of(values))


def flow_of(t, control=None, tolerance=1e-11, steps=10_000, count=1):
    times = torch.tensor(np.tile(t, (count, 1)), dtype=torch.float64)
    return OrdinaryFlow.of(times, control or NoControl(), tolerance, steps)


def by_torchdiffeq(model, vector, start, t, **options):
    rates = Evaluator.of_vector(model, vector).rates
    return odeint(
        lambda t, y: rates(y, WAVE(t.view(1, 1))[0, 0]), start, torch.tensor(t), **options
    )


@pytest.mark.parametrize("tolerance", [1e-5, 1e-8, 1e-11])
def test_the_error_follows_the_tolerance(tolerance):
    t = np.array([0, 0.3, 4, 9])
    found = flow_of(t, tolerance=tolerance).solve(model_of(X - X * X), np.array([[0.01]]))
    assert abs(found[0, :, 0] - 1 / (1 + 99 * np.exp(-t))).max() < 100 * tolerance


def test_steps_that_end_on_the_samples_are_of_fifth_order():
    def error(samples):
        flow = flow_of(np.linspace(0, 4, samples + 1), tolerance=1.0)
        found = flow.solve(model_of(Y, X * -1), np.array([[0.0, 1.0]]))[0, -1]
        return np.linalg.norm(found - [np.sin(4), np.cos(4)])

    assert np.log2(error(20) / error(40)) == pytest.approx(5, abs=0.25)


@pytest.mark.parametrize(("table", "order"), [(EXPLICIT, 5), (IMPLICIT, 4)])
def test_each_table_and_its_estimate_of_error_have_their_order(table, order):
    """One step of y′ = y², whose solution from 1 is 1 / (1 − t)."""
    matrix, last = table[1:-1].copy(), int(table[0, 0])
    matrix[0] = 0  # the row of the nodes

    def errors(h):
        stages = np.ones(len(matrix))
        for _ in range(50):
            stages = 1 + h * matrix @ stages**2
        return abs(np.array([stages[last] - 1 / (1 - h), h * table[-1] @ stages**2]))

    local = np.log2(errors(0.02) / errors(0.01))
    assert local[0] > order + 0.5
    assert local[1] == pytest.approx(order, abs=0.25)


@pytest.mark.parametrize("kind", [None, "tanh", "silu"])
def test_a_roll_out_equals_that_of_torchdiffeq(kind, example):
    model, t, start = example(kind), np.linspace(0, 1.5, 4), np.array([1.0, 0.5])
    given = map(torch.tensor, (model.parameters.vector, start))
    expected = by_torchdiffeq(model, *given, t, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(flow_of(t, WAVE).solve(model, start[None])[0], expected, atol=1e-7)


def every_operation():
    positive = X * X + B
    first = e.call("div", e.call("log", positive), e.call("sqrt", positive + A))
    first += e.call("tanh", A * Y) - e.call("pow", positive, A) + e.call("tan", B * 0.2 * X)
    second = e.call("exp", X * A * -1) * e.control(0) - e.call("abs", Y + 3) * e.call("sign", A)
    second += e.call("min", X * B, e.number(9)) + e.call("max", Y * A, e.number(-9))
    return model_of(first, second, values=[0.7, 1.2], controls=("u",))


@pytest.mark.parametrize("kind", [None, "tanh", "silu", "every operation"])
def test_sensitivities_equal_those_of_autograd(kind, example):
    model = every_operation() if kind == "every operation" else example(kind)
    t, start = np.array([0, 0.2, 0.5]), np.array([1.0, 0.5])
    unknowns = torch.tensor(np.concatenate([model.parameters.vector, start]))
    expected = torch.autograd.functional.jacobian(
        lambda v: by_torchdiffeq(
            model, v[:-2], v[-2:], t, method="rk4", options={"step_size": 0.02}
        ),
        unknowns,
        vectorize=True,
    )
    _, slopes = flow_of(t, WAVE).sensitivities(model, start[None])
    np.testing.assert_allclose(slopes[0], expected, atol=1e-6)


def test_held_parameters_have_no_column(example):
    model, flow, start = example("tanh"), flow_of([0, 0.5], WAVE), np.array([[1.0, 0.5]])
    kept = np.append(model.parameters.among_free("network"), [True, True])
    np.testing.assert_allclose(
        flow.sensitivities(model.held("network"), start)[1],
        flow.sensitivities(model, start)[1][..., kept],
        atol=1e-14,
    )


def test_robertsons_reactions_take_few_steps():
    """An explicit method would need some ten million, and 5000 are allowed."""
    slow, fast, back = X * 0.04, Y * Y * 3e7, Y * Z * 1e4
    model = model_of(back - slow, slow - back - fast, fast, spread=(1.0, 1e-5, 1.0))
    t = np.array([0, 1e-2, 1, 1e2, 1e4])

    def rate(t, y):
        slow, fast, back = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return [back - slow, slow - back - fast, fast]

    expected = solve_ivp(rate, t[[0, -1]], [1, 0, 0], "LSODA", t, rtol=1e-10, atol=1e-16).y.T
    found = flow_of(t, tolerance=1e-8, steps=48).solve(model, np.array([[1.0, 0, 0]]))[0]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_sensitivities_hold_through_implicit_steps():
    def exact(a, b):
        return expm(2 * np.array([[-a, a], [0, -b]]))

    model, start = model_of(A * (Y - X), B * Y * -1, values=[1e6, 0.5]), np.array([0.0, 1.0])
    states, slopes = flow_of([0, 2], tolerance=1e-9, steps=50).sensitivities(model, start[None])
    in_b = (exact(1e6, 0.5001) - exact(1e6, 0.4999)) @ start / 2e-4
    np.testing.assert_allclose(states[0, 1], exact(1e6, 0.5) @ start, atol=1e-7)
    np.testing.assert_allclose(slopes[0, 1, :, 1], in_b, atol=1e-5)
    np.testing.assert_allclose(slopes[0, 1, :, 2:], exact(1e6, 0.5), atol=1e-6)


def test_steps_stop_at_a_controls_jumps_between_the_samples():
    knots = torch.tensor([[0, 0.4, 0.401, 2]], dtype=torch.float64)
    pulse = SampledControl(knots, knots.new_tensor([[[0], [1000], [0], [0]]]), torch.tensor([4]), 0)
    flow = flow_of([0, 1], pulse, tolerance=1e-9)
    found = flow.solve(model_of(e.control(0) - X, controls=("u",)), np.zeros((1, 1)))
    assert found[0, 1, 0] == pytest.approx(1000 * (np.exp(-0.599) - np.exp(-0.6)), rel=1e-7)


def test_a_trajectory_that_diverges_leaves_the_others_as_they_are_alone():
    model, t = model_of(X * X), np.linspace(0, 2, 6)
    found = flow_of(t, count=3).solve(model, np.array([[1.0], [0.2], [np.nan]]))[..., 0]
    np.testing.assert_allclose(found[0], np.where(t < 1, 1 / (1 - t), np.nan), rtol=1e-8)
    np.testing.assert_array_equal(found[1], flow_of(t).solve(model, np.array([[0.2]]))[0, :, 0])
    assert np.isnan(found[2]).all()
