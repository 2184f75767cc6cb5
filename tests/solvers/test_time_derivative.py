import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from solvers import time_derivative
from solvers.spectral.series import fit_even
from solvers.spectral.time import smooth


def grid(count):
    return torch.linspace(0, 1, count, dtype=torch.float64)


def signal(t):
    return torch.sin(20 * t + 1) * t.exp(), (
        20 * torch.cos(20 * t + 1) + torch.sin(20 * t + 1)
    ) * t.exp()


def error(estimate, truth):
    return float((estimate - truth).norm() / truth.norm())


def noise(count, seed=0):
    return torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("count", "limit"), [(51, 1e-5), (1000, 1e-7), (10_001, 1e-7)])
def test_is_right_on_a_signal_that_is_not_periodic(count, limit):
    y, slope = signal(grid(count))
    assert error(time_derivative(y, grid(count)), slope) < limit


def test_the_plain_fft_is_right_only_on_a_periodic_signal():
    t = grid(201)[:-1]
    wave = time_derivative(torch.sin(6 * math.pi * t), t, continuation=False)
    assert error(wave, 6 * math.pi * torch.cos(6 * math.pi * t)) < 1e-12
    assert error(time_derivative(signal(t)[0], t, continuation=False), signal(t)[1]) > 0.5


def test_the_cutoff_drops_the_modes_above_it():
    t = grid(201)[:-1]
    y = torch.sin(2 * math.pi * t) + torch.sin(20 * math.pi * t)
    slope = time_derivative(y, t, cutoff=9, continuation=False)
    assert error(slope, 2 * math.pi * torch.cos(2 * math.pi * t)) < 1e-12


def test_each_channel_is_smoothed_as_its_own_noise_asks():
    y, slope = signal(grid(1000))
    both = time_derivative(torch.stack([y, y + 0.02 * noise(1000)], 1), grid(1000))
    assert error(both[:, 0], slope) < 1e-7
    assert error(both[:, 1], slope) < 0.02


@pytest.mark.parametrize(
    ("t", "limit"),
    [
        ((noise(400).erf() / 2 + 0.5).sort().values, 1e-3),
        (torch.logspace(-2, 0, 600).double(), 1e-3),
    ],
    ids=["random", "logarithmic"],
)
def test_uneven_times(t, limit):
    y, slope = signal(t)
    assert error(time_derivative(y, t), slope) < limit


@pytest.mark.parametrize("rate", [2.0, -2.0, -5.0])
@pytest.mark.parametrize(
    "t",
    [10 * grid(201), 10 * grid(1000), 10 * grid(301) + 0.008 * noise(301).tanh()],
    ids=["even", "fine", "uneven"],
)
def test_small_values_are_as_right_as_large_ones_across_many_decades(t, rate):
    y = torch.stack([(rate * t).exp(), torch.sin(t)], 1)
    slopes = time_derivative(y, t)
    torch.testing.assert_close(slopes[:, 0], rate * y[:, 0], rtol=1e-3, atol=0)
    assert error(slopes[:, 1], torch.cos(t)) < 1e-4


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y + 1e-5 * noise(1000),
        lambda y: y.round(decimals=2),
        lambda y: y.round(decimals=3).float().double(),
    ],
    ids=["noise", "rounding", "rounding and float32"],
)
def test_the_quiet_tail_of_a_noisy_decay_is_still_smoothed(spoil):
    t = 20 * grid(1000)
    y = spoil((-t).exp())
    series = fit_even(y[:, None, None]).rates.flatten() / t[1]
    torch.testing.assert_close(time_derivative(y, t), series)


@pytest.mark.parametrize("size", [1e-2, 1e-7])
def test_noise_at_random_times_is_never_taken_for_detail(size, monkeypatch):
    t = (12 * (noise(8000).erf() / 2 + 0.5)).view(40, -1).sort().values
    y = ((-t).exp() + size * noise(8000, 1).view(40, -1))[..., None, None]
    mended = smooth(y, t).rates[..., 0, 0]
    monkeypatch.setattr("solvers.spectral.time.mend_quiet_parts", lambda *parts: parts[2:4])
    assert error(mended, -(-t).exp()) <= error(smooth(y, t).rates[..., 0, 0], -(-t).exp())


def test_the_derivative_is_differentiable_in_the_samples():
    t = 10 * grid(201)
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    first = time_derivative(scale * (2 * t).exp(), t)[0]
    assert float(torch.autograd.grad(first, scale)[0]) == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("power", [1, 1.5], ids=["even", "uneven"])
def test_no_operation_is_one_that_cuda_refuses_in_deterministic_mode(power):
    refused, aten = [], torch.ops.aten

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            summing = func.overloadpacket in (aten.cumsum, aten.cumsum_)
            if func in (aten.median.dim, aten.nanmedian.dim) or (
                summing and args[0].is_floating_point()
            ):
                refused.append(func)
            return func(*args, **kwargs or {})

    t = grid(60) ** power
    with Watch():
        slope = time_derivative(torch.sin(t), t)
    assert refused == []
    assert error(slope, torch.cos(t)) < 1e-3


def test_float32_keeps_its_dtype_and_shape():
    t = torch.linspace(0, 1, 200)
    y, slope = (part[:, None, None].expand(-1, 3, 2) for part in signal(t))
    estimate = time_derivative(y, t)
    assert (estimate.dtype, estimate.shape) == (y.dtype, y.shape)
    assert error(estimate, slope) < 1e-3


def test_missing_samples_are_filled_in():
    y, slope = signal(grid(300))
    fit = smooth(y.masked_fill(noise(300) > 1.2, math.nan)[None, :, None, None], grid(300)[None])
    assert error(fit.values.flatten(), y) < 1e-4
    assert error(fit.rates.flatten(), slope) < 1e-3


def test_a_kink_does_not_ring():
    t = grid(101)
    kinks = (torch.arange(101) == 40)[None]
    rates = smooth((t - t[40]).abs()[None, :, None, None], t[None], kinks).rates.flatten()
    torch.testing.assert_close(rates, torch.where(t >= t[40], 1.0, -1.0).double())


def test_times_that_do_not_increase_are_refused():
    with pytest.raises(ValueError, match="increasing"):
        time_derivative(torch.ones(3), torch.tensor([0.0, 1, 1]))
