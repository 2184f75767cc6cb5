import math

import pytest
import torch
from pymittagleffler import mittag_leffler

from solvers import SolverError, WarmStart, fdeint


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def grid(end, steps, power=1):
    return end * torch.linspace(0, 1, steps + 1, dtype=torch.float64) ** power


def relaxation(t, alpha, rate=1.0, beta=1.0):
    return torch.tensor(mittag_leffler(-rate * t.numpy() ** alpha, alpha, beta).real)


@pytest.mark.parametrize(("tol", "stages"), [(1e-2, 3), (3e-3, 4)])
@pytest.mark.parametrize("alpha", [0.3, 0.7])
def test_the_order_is_the_stages_plus_alpha(alpha, tol, stages):
    def error(steps):
        t, options = grid(1, steps), {"method": "collocation", "mesh": "given", "tol": tol}
        y = fdeint(lambda t, y: t**6, tensor(0)[0], t, alpha, **options)
        return abs(y[-1] - math.gamma(7) / math.gamma(7 + alpha))

    assert math.log2(error(20) / error(40)) == pytest.approx(stages + alpha, abs=0.25)


@pytest.mark.parametrize("tol", [1e-4, 1e-8, 1e-11])
@pytest.mark.parametrize("rate", [1.0, 1e4, -2.0])
@pytest.mark.parametrize("alpha", [0.4, 0.8, 1.0, 1.3, 1.7])
def test_linear_equations_meet_the_tolerance(alpha, rate, tol):
    t = grid(3, 32, 3)
    y = fdeint(lambda t, y: -rate * y, tensor(1), t, alpha, slope=tensor(0.5), tol=tol)
    exact = relaxation(t, alpha, rate)
    if alpha > 1:
        exact += 0.5 * t * relaxation(t, alpha, rate, 2.0)
    assert (y[:, 0] - exact).abs().max() <= tol * exact.abs().max()


@pytest.mark.parametrize("tol", [1e-4, 1e-8, 1e-11])
@pytest.mark.parametrize("alpha", [0.3, 0.6, 1.5])
def test_a_state_that_is_less_smooth_than_its_rate_meets_the_tolerance(alpha, tol):
    def exact(t):
        return t**alpha + t**3

    def func(t, y):
        rate = math.gamma(alpha + 1) + 6 * t ** (3 - alpha) / math.gamma(4 - alpha)
        return rate + exact(t) ** 3 - y**3

    t = grid(1, 32, 3)
    y = fdeint(func, tensor(0), t, alpha, slope=tensor(0), tol=tol)
    assert (y[:, 0] - exact(t)).abs().max() <= 2 * tol


@pytest.mark.parametrize("samples", [1, 40], ids=["narrow", "wide"])
def test_gradients_with_an_order_for_each_state_match_the_exact_solution(samples):
    t, orders = grid(2, 8), (0.5, 1.0, 1.4)
    alpha, rate, y0 = (x.requires_grad_() for x in (tensor(*orders), tensor(0.7), tensor(1, 1, 1)))
    options = {"slope": tensor(0), "tol": 1e-11, "batch_dims": 1}
    y = fdeint(lambda t, y: -rate * y, y0.expand(samples, 3), t, alpha, **options)
    y.mean((0, 1)).sum().backward()

    def exact(order=0.0, speed=0.0):
        return torch.stack([relaxation(t, a + order, 0.7 + speed).mean() for a in orders])

    def derivative(name, h=1e-3):
        values = torch.stack([exact(**{name: k * h}) for k in (-2, -1, 1, 2)])
        return tensor(1, -8, 8, -1) @ values / (12 * h)

    expected = (exact(), derivative("order"), derivative("speed").sum()[None])
    torch.testing.assert_close((y0.grad, alpha.grad, rate.grad), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("power", [1, 2], ids=["even", "graded"])
@pytest.mark.parametrize("alpha", [0.4, 1.4])
def test_gradcheck(alpha, power):
    def solve(y0, slope, alpha, rate):
        def func(t, y):
            return torch.stack([y[1], -rate * torch.sin(y[0])])

        t = grid(1, 40, power)
        return fdeint(func, y0, t, alpha, method="collocation", mesh="given", slope=slope)[::20]

    inputs = (tensor(1, 0.5), tensor(0.1, 0.2), tensor(alpha), tensor(0.8)[0])
    assert torch.autograd.gradcheck(solve, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize("alpha", [0.6, 1.0])
def test_a_jump_in_the_forcing_is_resolved(alpha):
    t = grid(2, 20)
    y = fdeint(lambda t, y: (t > 0.777).double() - y, tensor(0), t, alpha, tol=1e-9)
    assert (y[:, 0] - 1 + relaxation((t - 0.777).clamp(min=0), alpha)).abs().max() <= 1e-9


def test_a_short_pulse_at_an_output_is_found():
    def pulse(t, y):
        return 1e4 * torch.exp(-(((t - 0.7) * 1e4) ** 2))

    y = fdeint(pulse, tensor(1)[0], [0, 0.7, 1], 1.0)
    assert float(y[-1]) == pytest.approx(1 + math.sqrt(math.pi), rel=1e-5)


@pytest.mark.parametrize(("kinks", "tol", "collocated"), [(0, 1e-4, True), (200, 1e-4, False)])
def test_many_kinks_go_to_the_trapezoid_rule(kinks, tol, collocated):
    warm, t = WarmStart(), grid(1, 200)

    def func(t, y):
        return 10 * ((kinks * t) % 2 - 1).abs() - y

    fdeint(func, tensor(1), t, 0.6, tol=tol, warm_start=warm)
    assert warm.guess.collocated == collocated


def test_a_blow_up_is_an_error_at_a_tight_tolerance():
    with pytest.raises(SolverError) as error:
        fdeint(lambda t, y: y**2, tensor(1), [0, 2], 1.0, tol=1e-10, max_steps=20_000)
    assert error.value.time == pytest.approx(1, abs=0.05)
