"""Delays, jumps, written starts and the prior on starts, against exact solutions."""

import numpy as np
import pytest
import torch

from lightning_modules.fields.expressions import ZERO, call, control, parameter, state
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import Model, System, Term
from lightning_modules.fitting.simulation import Simulation, fitted_starts
from lightning_modules.flows.ordinary import TIGHTEST, OrdinaryFlow
from solvers.controls import SampledControl

T = np.arange(41) / 2
X, U = state(0), control(0)
RATE, SIZE, LAG = (parameter("own", k) for k in range(3))


def model_of(**parts):
    system = System(("x",), ("u",), ("x",), (ZERO,), (X,), (0.0,), (1.0,), (1.0,), degree=0)
    return Model(system).where(**parts).with_block("own", Block.of([0.4, 2.0, 1.3]))


def residual_of(u, truth=0 * T):
    times = torch.from_numpy(T[None])
    drive = SampledControl(times, torch.from_numpy(u[None, :, None]), torch.tensor([len(T)]), 0)
    flow = OrdinaryFlow.of(times, drive, TIGHTEST, 1000)
    return Simulation(flow, truth[None, :, None], np.ones((1, len(T), 1)))


def lagged():
    model, late = model_of().with_delay(0, LAG)
    since = (T - 5 - 1.3).clip(min=0)
    exact = 0.7 * np.exp(-0.4 * T) + 5 * (1 - np.exp(-0.4 * since))
    return model.where(rates=(SIZE * late - RATE * X,)), 1.0 * (T >= 5), exact


def dosed():
    model = model_of(rates=(-RATE * X,), jumps=(Term(0, U / SIZE),), starts=(Term(0, LAG),))
    doses = {0: 1.0, 3: 4.0, 20: 6.0}
    exact = 1.3 * np.exp(-0.4 * T)
    exact += sum(size / 2 * np.exp(-0.4 * (T - at)) * (at <= T) for at, size in doses.items())
    return model, np.array([doses.get(t, 0.0) for t in T]), exact


@pytest.mark.parametrize("case", [lagged, dosed])
def test_the_solution_and_its_sensitivities_are_exact(case):
    model, u, exact = case()
    residual, starts = residual_of(u), np.array([[0.7]])
    errors, slopes = residual.linearised(model, starts)
    np.testing.assert_allclose(errors[0], exact, atol=1e-8)
    point = np.append(model.parameters.vector, starts)

    def solved(at):
        return residual.errors(model.with_vector(at[:3]), at[None, 3:]).ravel()

    expected = [(solved(point + h) - solved(point - h)) / 2e-5 for h in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(slopes[0].T, expected, atol=1e-5)


def test_a_prior_shrinks_the_start_as_bayes_rule_says():
    model = model_of(start_prior=((3.0,),))
    found = fitted_starts(residual_of(0 * T, 1 + 0 * T), model, np.zeros((1, 1)))
    assert found.item() == pytest.approx(len(T) / (len(T) + 9))


@pytest.mark.parametrize("switch", [lambda x: call("sign", x), lambda x: call("tanh", x * 1e9)])
def test_a_state_that_sticks_at_a_switch_stays_there_and_breaks_free(switch):
    model = model_of(rates=(U - switch(X),))
    states = residual_of(np.where(T < 10, 0.5, 1.25)).flow.solve(model, np.ones((1, 1)))
    exact = (1 - T / 2).clip(min=0) + (T - 10).clip(min=0) / 4
    np.testing.assert_allclose(states.ravel(), exact, atol=1e-3)
