import math

import numpy as np
import pytest
import torch
from pycaputo.controller import make_graded_controller
from pycaputo.derivatives import CaputoDerivative
from pycaputo.events import StepCompleted
from pycaputo.fode.caputo import Trapezoidal
from pycaputo.stepping import evolve
from pymittagleffler import mittag_leffler

from solvers import SolverError, WarmStart, fdeint

METHODS = ["trapezoid", "pece"]


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def grid(end, steps, power=1):
    return end * torch.linspace(0, 1, steps + 1, dtype=torch.float64) ** power


def relaxation(t, alpha, rate=1.0, beta=1.0):
    return torch.tensor(mittag_leffler(-rate * t.double().numpy() ** alpha, alpha, beta).real)


def decay(t, y):
    return -y


def textbook(func, y0, t, alpha, method):
    """Diethelm's scheme as a plain loop, with the corrector repeated for the trapezoid."""
    states, rates = [y0], [func(t[0], y0)]
    for n in range(1, len(t)):
        predictor, known = y0, y0
        for j in range(n):
            far, step = t[n] - t[j], t[j + 1] - t[j]
            near, near_power = t[n] - t[j + 1], 0 if j == n - 1 else (t[n] - t[j + 1]) ** alpha
            mass = (far**alpha - near_power) / alpha
            earlier = ((far ** (alpha + 1) - near * near_power) / (alpha + 1) - near * mass) / step
            mass, earlier = (w / torch.lgamma(alpha).exp() for w in (mass, earlier))
            predictor = predictor + mass * rates[j]
            known = known + earlier * rates[j]
            if j < n - 1:
                known = known + (mass - earlier) * rates[j + 1]
        y = predictor
        for _ in range(1 if method == "pece" else 30):
            y = known + (mass - earlier) * func(t[n], y)
        states.append(y)
        rates.append(func(t[n], y))
    return torch.stack(states)


@pytest.mark.parametrize(
    ("alpha", "steps", "error"),
    [
        (0.1, 10, 5.42e-3),
        (0.5, 10, 1.30e-3),
        (0.9, 10, 7.51e-4),
        (0.1, 320, 2.68e-5),
        (0.5, 320, 4.86e-6),
        (0.9, 320, 9.48e-7),
    ],
)
def test_pece_has_the_reference_errors(alpha, steps, error):
    t = grid(1, steps)
    y = fdeint(decay, tensor(1), t, alpha, method="pece", mesh="given")
    assert float(f"{abs(y[-1, 0] - relaxation(t, alpha)[-1]):.2e}") == error


@pytest.mark.parametrize(("steps", "error"), [(20, 5.55e-4), (1280, 6.98e-7)])
def test_trapezoid_has_the_reference_errors_on_the_stiff_problem(steps, error):
    t = grid(5, steps)
    y = fdeint(lambda t, y: -10 * y, tensor(1.2), t, 0.6, mesh="given")
    assert float(f"{abs(y[-1, 0] - 1.2 * relaxation(t, 0.6, 10)[-1]):.2e}") == error


@pytest.mark.parametrize(
    ("method", "alpha", "power", "order"),
    [
        ("pece", 0.5, 1, 1.5),
        ("pece", 0.8, 1, 1.8),
        ("trapezoid", 0.5, 1, 1.5),
        ("trapezoid", 0.3, 3, 2),
        ("trapezoid", 1.0, 1, 2),
        ("trapezoid", 1.5, 1, 2),
    ],
)
def test_convergence_order(method, alpha, power, order):
    def error(steps):
        t = grid(1, steps, power)
        y = fdeint(decay, tensor(1), t, alpha, method=method, mesh="given", slope=tensor(0))
        return abs(y[-1, 0] - relaxation(t, alpha)[-1])

    assert math.log2(error(400) / error(800)) == pytest.approx(order, abs=0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("alpha", [0.1, 0.2, 0.3, 0.5, 0.8, 0.99, 1.0])
@pytest.mark.parametrize(
    "t",
    [
        grid(200, 199),
        grid(200, 1),
        torch.cat([tensor(0), 200 * torch.logspace(-7, 0, 71).double()]),
    ],
    ids=["even", "end", "decades"],
)
def test_defaults_meet_the_tolerance(alpha, t, dtype):
    y = fdeint(decay, torch.ones(1, dtype=dtype), t, alpha)
    assert y.dtype == dtype
    assert (y[:, 0] - relaxation(t, alpha)).abs().max() <= 1e-5


@pytest.mark.parametrize("method", METHODS)
def test_defaults_meet_the_tolerance_on_the_stiff_problem(method):
    t = grid(5, 20)
    y = fdeint(lambda t, y: -10 * y, tensor(1.2), t, 0.6, method=method)
    assert (y[:, 0] - 1.2 * relaxation(t, 0.6, 10)).abs().max() <= 1e-5


@pytest.mark.parametrize(("rate", "alpha"), [(1e6, 0.5), (1e4, 1.0), (-3.0, 0.7)])
def test_very_stiff_and_fast_growing_solutions_meet_the_tolerance(rate, alpha):
    t = grid(3, 10)
    exact = relaxation(t, alpha, rate)
    y = fdeint(lambda t, y: -rate * y, tensor(1), t, alpha)
    assert (y[:, 0] - exact).abs().max() <= 1e-5 * exact.max()


@pytest.mark.parametrize("alpha", [1.2, 1.9])
def test_orders_above_one_use_the_slope(alpha):
    t = grid(10, 50)
    y = fdeint(decay, tensor(1), t, alpha, slope=tensor(0.5))
    exact = relaxation(t, alpha) + 0.5 * t * relaxation(t, alpha, beta=2.0)
    assert (y[:, 0] - exact).abs().max() <= 1e-5 * exact.abs().max()


def test_each_state_has_its_own_order_and_its_own_scale():
    t, alpha, y0 = grid(20, 300), tensor(0.3, 0.7, 1.0), tensor(1e-3, 1, 1e3)
    y = fdeint(decay, y0.expand(2, 3), t, alpha, batch_dims=1)
    exact = torch.stack([relaxation(t, a) for a in alpha.tolist()], -1)
    assert (y / y0 - exact[:, None]).abs().max() <= 1e-5


def test_agrees_with_pycaputo_on_the_brusselator():
    def rate(t, y, stack):
        return stack([1 - 4 * y[0] + y[0] ** 2 * y[1], 3 * y[0] - y[0] ** 2 * y[1]])

    stepper = Trapezoidal(
        ds=(CaputoDerivative(0.8),) * 2,
        control=make_graded_controller(0.0, 5.0, nsteps=300, r=1.5),
        source=lambda t, y: rate(t, y, np.array),
        source_jac=lambda t, y: np.array(
            [[-4 + 2 * y[0] * y[1], y[0] ** 2], [3 - 2 * y[0] * y[1], -(y[0] ** 2)]]
        ),
        y0=(np.array([1.2, 2.8]),),
    )
    events = [event for event in evolve(stepper) if isinstance(event, StepCompleted)]
    t = tensor(*[event.t for event in events])
    y = fdeint(lambda t, y: rate(t, y, torch.stack), tensor(1.2, 2.8), t, 0.8, mesh="given")
    np.testing.assert_allclose(y, np.stack([event.y for event in events]), atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("power", [1, 2], ids=["even", "graded"])
@pytest.mark.parametrize(
    ("shape", "batch_dims", "orders"),
    [((1,), 0, 0.6), ((3, 2), 1, (0.4, 1.0)), ((20, 3), 1, 0.7), ((6, 4), 0, 0.5)],
    ids=["scalar", "per-state", "wide", "coupled"],
)
def test_values_and_gradients_equal_those_of_a_plain_loop(
    method, power, shape, batch_dims, orders, monkeypatch
):
    # Tiny chunks and windows, so that a short solve crosses every kind of boundary.
    monkeypatch.setattr("solvers.fractional.memory.CHUNK_ROWS", 6)
    monkeypatch.setattr("solvers.fractional.memory.SHARED_CHUNK_ROWS", 6)
    monkeypatch.setattr("solvers.fractional.march.MOST_POINTS", 5 * math.prod(shape))
    generator = torch.Generator().manual_seed(0)
    y0 = torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()
    mixing = torch.randn(shape[-1], shape[-1], dtype=torch.float64, generator=generator) / 2
    alpha = torch.tensor(orders, dtype=torch.float64, requires_grad=True)
    control = tensor(0.3, -0.2).requires_grad_()
    mixing.requires_grad_()
    t = 1 + grid(1, 19, power)

    def func(t, y):
        coupled = y if batch_dims else y + y.roll(1, 0) / 2
        return torch.tanh(coupled @ mixing) + control[0] * torch.sin(t) + control[1]

    ours = fdeint(func, y0, t, alpha, method=method, mesh="given", batch_dims=batch_dims)
    plain = textbook(func, y0, t, alpha, method)
    torch.testing.assert_close(ours, plain, atol=1e-9, rtol=0)
    weights = torch.randn(ours.shape, dtype=torch.float64, generator=generator)
    gradients = [
        torch.autograd.grad(y, (y0, mixing, alpha, control), weights) for y in (ours, plain)
    ]
    torch.testing.assert_close(*gradients, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("alpha", [0.4, 1.4])
def test_gradcheck(method, alpha):
    def solve(y0, slope, alpha, rate):
        def func(t, y):
            return torch.stack([y[1], -rate * torch.sin(y[0])])

        t = grid(1, 150, 2)
        return fdeint(func, y0, t, alpha, method=method, mesh="given", slope=slope)[::50]

    inputs = (tensor(1, 0.5), tensor(0.1, 0.2), tensor(alpha), tensor(0.8)[0])
    assert torch.autograd.gradcheck(solve, [x.requires_grad_() for x in inputs])


def test_gradient_in_the_order_on_the_default_mesh_matches_the_exact_solution():
    t, alpha = grid(20, 10), tensor(0.6).requires_grad_()
    fdeint(decay, tensor(1), t, alpha).sum().backward()
    exact = (relaxation(t, 0.6001) - relaxation(t, 0.5999)).sum() / 2e-4
    assert float(alpha.grad) == pytest.approx(float(exact), rel=1e-3)


def test_a_stiff_wide_system_has_the_right_gradient_even_at_rest():
    rates = torch.logspace(0, 4, 30, dtype=torch.float64)
    y0, t = torch.zeros(30, dtype=torch.float64, requires_grad=True), grid(1, 100, 3)
    fdeint(lambda t, y: -rates * y, y0, t, 0.5, mesh="given")[-1].sum().backward()
    expected = fdeint(lambda t, y: -rates * y, torch.ones_like(y0), t, 0.5, mesh="given")[-1]
    torch.testing.assert_close(y0.grad, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("power", [1, 2])
def test_float32_error_does_not_grow_with_the_steps(power):
    t = grid(10, 20_000, power)
    single, double = (
        fdeint(decay, torch.ones(1, dtype=dtype), t, 0.7, mesh="given")
        for dtype in (torch.float32, torch.float64)
    )
    assert (single - double).abs().max() < 5e-7


def test_a_func_that_branches_on_time_is_stepped_in_sequence():
    gain, t = tensor(2).requires_grad_(), grid(1, 20)
    branching, masked = (
        fdeint(func, tensor(1), t, 0.7, mesh="given")
        for func in (
            lambda t, y: -gain * y if t > 0.5 else -y,
            lambda t, y: torch.where(t > 0.5, -gain * y, -y),
        )
    )
    torch.testing.assert_close(branching, masked)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), gain) for y in (branching, masked)))


def test_a_func_through_numpy_works_and_needs_no_gradient():
    t = grid(1, 10)
    y = fdeint(lambda t, y: torch.from_numpy(-y.numpy()), tensor(1), t, 0.7, tol=1e-3)
    assert (y[:, 0] - relaxation(t, 0.7)).abs().max() < 1e-3
    assert not y.requires_grad


def test_works_in_inference_mode_and_on_a_scalar():
    with torch.inference_mode():
        y = fdeint(lambda t, y: -10 * y, torch.tensor(1.0), [0, 1, 2], 0.6)
    torch.testing.assert_close(y, relaxation(tensor(0, 1, 2), 0.6, 10).float(), atol=1e-5, rtol=0)


def test_step_size_interpolates_linearly():
    on_nodes = fdeint(decay, tensor(1), grid(1, 10), 0.5, method="pece", mesh="given")
    y = fdeint(decay, tensor(1), tensor(0, 0.25, 1), 0.5, method="pece", step_size=0.1)
    torch.testing.assert_close(y[1:], torch.stack([on_nodes[2:4].mean(0), on_nodes[-1]]))


@pytest.mark.parametrize("mesh", ["given", "graded"])
def test_a_warm_start_saves_calls_and_changes_no_result(mesh):
    calls, warm, t = [], WarmStart(), grid(5, 50)

    def solve(rate, **options):
        calls.append(0)

        def func(t, y):
            calls[-1] += 1
            return -rate * y**3

        return fdeint(func, tensor(1), t, 0.6, mesh=mesh, **options)

    solve(1.0, warm_start=warm)
    torch.testing.assert_close(solve(1.001, warm_start=warm), solve(1.001), atol=1e-5, rtol=0)
    assert calls[1] < calls[2]


@pytest.mark.parametrize("options", [{}, {"mesh": "given"}, {"mesh": "given", "method": "pece"}])
def test_blow_up_names_the_time_and_the_sample(options):
    with pytest.raises(SolverError, match="sample 1") as error:
        fdeint(lambda t, y: y**2, tensor(0.1, 1, 0.2), grid(2, 200), 1.0, batch_dims=1, **options)
    assert error.value.time == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("steps", [10, 40, 80])
def test_an_unstable_explicit_step_is_an_error(steps):
    with pytest.raises(SolverError, match="unstable"):
        fdeint(lambda t, y: -10 * y, tensor(1.2), grid(5, steps), 0.6, method="pece", mesh="given")


def test_an_explicit_step_just_inside_the_limit_is_not():
    t = grid(5, 160)
    y = fdeint(lambda t, y: -10 * y, tensor(1.2), t, 0.6, method="pece", mesh="given")
    assert abs(y[-1, 0] - 1.2 * relaxation(t, 0.6, 10)[-1]) < 1e-2


def test_an_implicit_step_too_long_for_the_growth_is_an_error():
    with pytest.raises(SolverError, match="too long"):
        fdeint(lambda t, y: 5 * y, tensor(1), grid(5, 5), 0.8, mesh="given")


def test_a_corrector_without_a_solution_is_an_error():
    with pytest.raises(SolverError, match="does not converge"):
        fdeint(lambda t, y: -y.sign(), tensor(0.33), grid(2, 20), 0.8, mesh="given")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_tolerance_out_of_reach_is_an_error(dtype):
    with pytest.raises(SolverError, match="out of reach") as error:
        fdeint(decay, tensor(1).to(dtype), grid(1, 2), 0.5, tol=1e-18, max_steps=1000)
    assert ("float64" in str(error.value)) == (dtype == torch.float32)


@pytest.mark.parametrize(("periods", "phase"), [(1, 0.0), (2, 0.0), (2, math.pi / 2), (6, 1.0)])
def test_a_forcing_whose_period_divides_the_steps_is_resolved(periods, phase):
    t, omega = grid(2, 100), 100 * math.pi * periods
    y = fdeint(lambda t, y: torch.sin(omega * t + phase) - y, tensor(0), t, 1.0, tol=1e-3)
    steady = (torch.sin(omega * t + phase) - omega * torch.cos(omega * t + phase)) / (1 + omega**2)
    assert (y[:, 0] - (steady - steady[0] * torch.exp(-t))).abs().max() <= 1e-3 * 2 / omega


@pytest.mark.parametrize("options", [{}, {"mesh": "given"}, {"method": "pece", "step_size": 0.02}])
def test_a_float32_state_keeps_float64_unix_times(options):
    t, start = grid(5, 250), 1.7e9 + 3
    gain = torch.ones(1, requires_grad=True)
    y = fdeint(lambda t, y: gain * torch.cos(t - start), torch.zeros(1), start + t, 1.0, **options)
    torch.testing.assert_close(y[:, 0], torch.sin(t).float(), atol=1e-4, rtol=0)
    assert float(torch.autograd.grad(y[-1], gain)[0]) == pytest.approx(math.sin(5), abs=1e-4)


def test_a_float32_network_of_the_time_accepts_float64_times():
    weights, t = torch.tensor([[2.0, 0.0]]), grid(1, 4)
    y = fdeint(lambda t, y: weights @ torch.cat([t[None], y]), torch.zeros(1), t, 1.0)
    torch.testing.assert_close(y[:, 0], t.float() ** 2)


@pytest.mark.parametrize("y0", [tensor(0)[0], tensor(0, 1)], ids=["scalar", "vector"])
@pytest.mark.parametrize(
    ("func", "power"), [(lambda t, y: 1.0, 0), (lambda t, y: 1, 0), (lambda t, y: float(t), 1)]
)
def test_func_may_return_a_number(func, power, y0):
    alpha = tensor(0.5)[0].requires_grad_()
    y = fdeint(func, y0, [0, 2], alpha)[-1]
    exact = y0 + 2 ** (alpha + power) / torch.lgamma(alpha + power + 1).exp()
    torch.testing.assert_close(y, exact)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), alpha) for x in (y, exact)))


@pytest.mark.parametrize("func", [lambda t, y: -y.item(), lambda t, y: -np.array(y.tolist())])
def test_a_rate_outside_torch_gives_the_solution_and_never_a_wrong_gradient(func):
    y = fdeint(func, tensor(1), grid(1, 10), 0.7, tol=1e-3)
    assert (y[:, 0] - relaxation(grid(1, 10), 0.7)).abs().max() < 1e-3
    with pytest.raises(TypeError, match="must return a tensor"):
        fdeint(func, tensor(1).requires_grad_(), grid(1, 10), 0.7)


def test_a_list_of_rates_keeps_its_gradient():
    y0 = tensor(1, 0).requires_grad_()
    y = fdeint(lambda t, y: [y[1], -y[0]], y0, [0, 1], 1.0)
    expected = tensor(math.cos(1), math.sin(1))
    torch.testing.assert_close(torch.autograd.grad(y[-1, 0], y0)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": 0.0}, "between 0 and 2"),
        ({"alpha": math.nan}, "between 0 and 2"),
        ({"alpha": 1.5}, "slope"),
        ({"alpha": [0.5, 0.6, 0.7]}, "broadcast"),
        ({"t": [0, 1, 1]}, "increasing"),
        ({"y0": tensor(math.nan, 1)}, "finite"),
        ({"method": "euler"}, "method"),
        ({"batch_dims": 2}, "batch_dims"),
        ({"step_size": 1e-9}, "max_steps"),
        ({"func": lambda t, y: y.sum()}, "shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fdeint(**{"func": decay, "y0": tensor(1, 2), "t": [0, 1], "alpha": 0.5} | change)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", METHODS)
def test_cuda_equals_the_cpu(method):
    def run(device):
        y0, alpha = (x.to(device).requires_grad_() for x in (tensor(1, 2), tensor(0.6)))
        y = fdeint(lambda t, y: -torch.sin(y), y0, grid(5, 300), alpha, method=method)
        return [x.cpu() for x in (y, *torch.autograd.grad(y.sum(), (y0, alpha)))]

    torch.testing.assert_close(run("cuda"), run("cpu"), atol=1e-6, rtol=1e-6)
