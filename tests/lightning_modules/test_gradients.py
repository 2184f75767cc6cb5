"""The gradients of `simulate`, against central differences and exact solutions."""

import numpy as np
import pytest
import torch

from datamodules import InputError
from lightning_modules.fields import expressions as e
from lightning_modules.fields.networks import Network, initialised
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import NAMED, Model, System

T = np.array([0, 0.3, 0.5, 1, 1.2, 1.8, 2.5, 3])
SMOOTH, STEPS = np.sin(2 * T), 1.0 * (T > 0.9)
DOSES = np.array([0.5, 0, 0, 1.0, 0, 0, 0.4, 0])


def check(simulate, *arrays, tolerance=1e-5, step=1e-4):
    """Along a random direction in each argument, for a random sum of the results."""
    random, arrays = np.random.default_rng(0), [np.array(each, float) for each in arrays]
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    found, plain = simulate(*leaves), simulate(*arrays)
    np.testing.assert_allclose(found.detach(), plain, atol=1e-12)
    weights = random.normal(size=plain.shape)
    (found * torch.tensor(weights)).sum().backward()
    for place, leaf in enumerate(leaves):
        way = random.normal(size=leaf.shape)
        after, before = (
            simulate(*arrays[:place], arrays[place] + h * way, *arrays[place + 1 :])
            for h in (step, -step)
        )
        expected = ((after - before) * weights).sum() / (2 * step)
        assert abs(expected) > 1e-3
        assert (leaf.grad.numpy() * way).sum() == pytest.approx(expected, tolerance, tolerance)


def named(*rates, **values):
    states, ones = tuple("xy"[: len(rates)]), (1.0,) * len(rates)
    outputs = tuple(map(e.state, range(len(rates))))
    system = System(states, ("u",), states, rates, outputs, ones, ones, ones, names=(*values,))
    return Model(system).with_block(NAMED, Block.of([*values.values()]))


@pytest.mark.parametrize("degree", [0, 1, 3, 5])
def test_a_batch_in_its_starts_controls_and_coefficients(degree, example, holding):
    model = holding(example().where(degree=degree))
    controls = np.stack([SMOOTH, np.cos(T), 0 * T], 1)
    check(
        lambda y0, u, cubic: model.simulate(y0, T, u, parameters={"v': x^3": cubic}),
        *([[1, 0.5], [0, 0], [0, 0]], controls, -0.3),
    )


@pytest.mark.parametrize("start", ["y0", "state"])
@pytest.mark.parametrize("hold", [False, True])
def test_a_model_with_every_kind_of_part(start, hold, plant, holding):
    model = holding(plant())
    own, stack = model.coefficients(), lambda *parts: [*zip(*parts, strict=True)]

    def simulate(first, u, size, *values):
        given = {"y0": None, start: first, "parameters": dict(zip(own, values, strict=True))}
        controls = stack(u, [size * dose for dose in DOSES.tolist()])
        return model.simulate(t=T, controls=controls, hold=hold, **given)

    assert [*own] == ["k", "lag", "c", "V", "first", "second"]
    first = [0.4, -0.3] if start == "state" else [0.4]
    check(simulate, first, SMOOTH, 1.0, *own.values(), tolerance=1e-3)


def test_a_dose_of_zero_has_the_gradient_of_a_small_one(plant, holding):
    model = holding(plant(networks=False))
    check(lambda u: model.simulate([0.4, 0.1], T, u), np.stack([SMOOTH, 0 * T], 1))


def test_steps_that_are_held_stay_so_in_the_gradient(example, holding):
    model = holding(example())
    check(lambda size: model.simulate([1, 0], T, [size * u for u in STEPS.tolist()]), 0.7)


def test_constants_and_what_a_control_function_closes_over(example, holding):
    model = holding(example())
    check(lambda level: model.simulate([1, 0], T, level), 0.7)
    check(lambda size: model.simulate([1, 0], T[:3], lambda t: size * (0.1 < t < 0.35)), 0.7)


def test_the_future_after_a_history(plant, holding):
    model, controls = holding(plant(degree=0)), np.stack([SMOOTH, DOSES], 1)
    history = model.simulate([0.4], T, controls)[:4]

    def simulate(later):
        u = [*controls[:4].tolist(), *([each, 0.0] for each in later)]
        return model.simulate(None, T, u, history=history)

    check(simulate, SMOOTH[4:])
    with pytest.raises(InputError, match="state="):
        model.simulate(None, T, controls, history=torch.tensor(history, requires_grad=True))


def test_at_rest_over_one_long_interval(holding):
    """The solution is zero, so no error control on it would notice the oscillation."""
    model = holding(named(e.state(1), e.control(0) - e.state(0)))
    y0, u = (torch.zeros(size, dtype=torch.float64, requires_grad=True) for size in (2, ()))
    model.simulate(y0, [0, 40], u)[-1, 0].backward()
    np.testing.assert_allclose([*y0.grad, u.grad], [np.cos(40), np.sin(40), 1 - np.cos(40)], 1e-5)


def test_a_stiff_system(holding):
    x, y, fast, slow = e.state(0), e.state(1), e.parameter(NAMED, 0), e.parameter(NAMED, 1)
    model = holding(named(fast * (y * y - x), e.control(0) - slow * x, fast=1e6, slow=0.5))
    check(lambda y0, u, k: model.simulate(y0, T, u, parameters={"slow": k}), [0, 1], SMOOTH, 0.5)


def test_a_users_own_module(example, holding):
    model = example()
    own = Network("own", "torch.nn.Linear", (2, 2), (0.0, 0.1), (1.0, 2.0), (0.3, 0.2))
    model = holding(model.with_network(*initialised(own, 0), model.system.outputs))
    check(
        lambda y0, weights: model.simulate(y0, T[:3], 0.5, parameters={"own": weights}),
        *([1, 0.5], model.coefficients()["own"]),
        tolerance=1e-3,
    )


def test_a_fractional_system(example, holding):
    model = holding(example(orders=[0.6, 0.9]))
    check(
        lambda y0, u, cubic: model.simulate(y0, T, u, parameters={"v_state': x^3": cubic}),
        *([1, 0.5], SMOOTH, -0.3),
        tolerance=2e-3,
        step=1e-2,
    )


def test_the_result_keeps_the_starts_type_and_has_no_second_derivative(example, holding):
    model, y0 = holding(example()), torch.ones(2, requires_grad=True)
    found = model.simulate(y0, T, 0.0)
    assert found.dtype == torch.float32
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(found.sum(), y0, create_graph=True)
    with torch.no_grad():
        assert not model.simulate(y0, T, 0.0).requires_grad
