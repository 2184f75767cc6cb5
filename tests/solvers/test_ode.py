import math

import pytest
import torch

from solvers import ode
from solvers.controls import NoControl, SampledControl

ONE = torch.ones(1, dtype=torch.float64)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def rollout(rate, y0, times, control, scale):
    _, states, places = ode.rollout(rate, y0, times, control, scale, 1e-9, 100_000)
    return states[:, places]


def sampled(times, values, degree=3):
    return SampledControl(times, values[..., None], 1 + (times.diff() > 0).sum(1), degree)


def test_trajectories_have_their_own_times_and_lengths():
    times = tensor([[0, 0.1, 1, 30], [0, 2, 2.5, 2.5]])
    y = rollout(lambda y, u: -0.3 * y, tensor([[1], [2]]), times, NoControl(), ONE)
    torch.testing.assert_close(
        y[..., 0], tensor([[1], [2]]) * (-0.3 * times).exp(), atol=1e-7, rtol=0
    )


def test_one_trajectory_that_blows_up_leaves_the_others_alone():
    times = tensor([[0, 0.5, 0.9, 1.5, 2]]).repeat(2, 1)
    y = rollout(lambda y, u: y**2, tensor([[1], [0.1]]), times, NoControl(), ONE)[..., 0]
    assert y[0].isnan().tolist() == [False, False, False, True, True]
    torch.testing.assert_close(y[1], 1 / (10 - times[1]))


def test_a_stiff_system_is_solved():
    y = rollout(
        lambda y, u: 500 * (1 - y), tensor([[3]]), tensor([[0, 0.002, 1]]), NoControl(), ONE
    )
    torch.testing.assert_close(y[0, :, 0], tensor([3, 1 + 2 / math.e, 1]), atol=1e-6, rtol=0)


def test_a_short_pulse_in_a_held_control_is_integrated_exactly():
    times = torch.arange(500, dtype=torch.float64)[None] / 10
    control = sampled(times, ((times >= 30) & (times < 30.25)).double())
    assert control.jumps(times).nonzero()[:, 1].tolist() == [300, 303]
    y = rollout(lambda y, u: u, tensor([[0]]), times, control, ONE)
    assert float(y[0, -1]) == pytest.approx(0.3, abs=1e-12)


@pytest.mark.parametrize(("degree", "order"), [(1, 2), (3, 4), (5, 6)])
def test_interpolation_converges_at_its_order(degree, order):
    def error(count):
        times, between = (torch.linspace(0, 1, n, dtype=torch.float64)[None] for n in (count, 999))
        return (sampled(times, times.exp(), degree)(between)[..., 0] - between.exp()).abs().max()

    assert math.log2(error(21) / error(41)) == pytest.approx(order, abs=0.25)
