"""The compiled Caputo steps, against exact answers and against the torch solver."""

import math

import numpy as np
import pytest
import torch
from pymittagleffler import mittag_leffler

from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.flows import caputo
from lightning_modules.flows.fractional import FractionalFlow
from solvers import fdeint
from solvers.compiled.caputo import Rule, integrate
from solvers.controls import from_samples

MESH = np.append(0, np.concatenate([np.geomspace(1e-6, 1, 150), np.linspace(1.01, 5, 400)]))


@pytest.mark.parametrize("alpha", [0.05, 0.5, 1.0, 1.9])
def test_the_integral_of_a_line_is_exact(alpha):
    found = integrate(Rule.of(MESH, np.array([alpha])), (2 + MESH).reshape(-1, 1, 1, 1)).ravel()
    exact = MESH**alpha * (2 / math.gamma(alpha + 1) + MESH / math.gamma(alpha + 2))
    np.testing.assert_allclose(found, exact, rtol=1e-8, atol=1e-15)


@pytest.mark.parametrize("alpha", [0.4, 1.6])
def test_feedback_gives_the_mittag_leffler_function(alpha):
    ones = np.ones((len(MESH), 1, 1, 1))
    found = integrate(Rule.of(MESH, np.array([alpha])), 0 * ones, ones.copy(), -ones).ravel()
    np.testing.assert_allclose(found, mittag_leffler(-(MESH**alpha), alpha, 1.0).real, atol=3e-4)


def test_the_gradient_in_the_order_holds_at_orders_that_are_not_round():
    def total(alpha):
        t = torch.linspace(0, 1, 12, dtype=torch.float64) ** 2
        return fdeint(lambda t, y: -y, t.new_ones(1), t, alpha, mesh="given").sum()

    for value in np.random.default_rng(0).uniform(0.3, 0.99, 12):
        alpha = torch.tensor(value, requires_grad=True)
        total(alpha).backward()
        difference = (total(value + 1e-6) - total(value - 1e-6)) / 2e-6
        assert float(alpha.grad) == pytest.approx(float(difference), rel=1e-4)


@pytest.mark.parametrize("orders", [[0.637], [0.41, 1.37]])
def test_the_kernel_and_its_sensitivities_agree_with_autograd(orders, example):
    model = example("tanh", orders)
    times = torch.linspace(0, 12, 40, dtype=torch.float64).repeat(2, 1)
    steps = torch.stack([times[0] > 3, times[1] < 5]).double()[..., None]
    flow = FractionalFlow.of(times, from_samples(times, steps, torch.tensor([40, 40])), 7.0)
    starts = np.array([[0.5, -0.3], [-0.8, 0.4]])
    states, slopes = flow.sensitivities(model, starts)

    vector, start = (torch.tensor(x, requires_grad=True) for x in (model.parameters.vector, starts))
    problem = caputo.differentiable(Evaluator.of_vector(model, vector), start, flow.drive(model))
    expected = flow.at_samples(problem.solve(flow.mesh).states)
    weights = np.random.default_rng(0).standard_normal(states.shape)
    (expected * torch.from_numpy(weights)).sum().backward()
    found = np.einsum("rts,rtsp->rp", weights, slopes)
    np.testing.assert_allclose(states, expected.detach(), atol=1e-7)
    np.testing.assert_allclose(found[:, :-2].sum(0), vector.grad, atol=1e-5)
    np.testing.assert_allclose(found[:, -2:], start.grad, atol=1e-5)
