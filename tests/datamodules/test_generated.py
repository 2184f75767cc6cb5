import math

import numpy as np
import pytest
import torch
from pymittagleffler import mittag_leffler
from scipy.integrate import solve_ivp

from datamodules import FractionalData, InputError, OrdinaryData, PartialData, partial
from datamodules.grf import grf_control
from solvers.spectral.space import Grid


def small(name, **options):
    return OrdinaryData(
        name, **{"trajectories": 2, "validation_trajectories": 1, "test_trajectories": 1} | options
    )


def test_the_random_field_has_the_stated_mean_and_kernel():
    random = [np.random.default_rng(seed) for seed in range(4000)]
    control = grf_control(random, 1, duration=1.0, length_scale=0.1, scale=3.0, mean=2.0)
    t = torch.tensor([0.0, 0.1, 0.2, 1.0], dtype=torch.float64)
    values = (control(t.expand(4000, -1))[..., 0] - 2) / 3
    torch.testing.assert_close(
        (values * values[:, :1]).mean(0), (-(t**2) / 0.02).exp(), atol=0.06, rtol=0
    )


@pytest.mark.parametrize(("name", "samples"), [("cubic2d", 1000), ("lorenz", 300)])
def test_odes_agree_with_scipy(name, samples):
    source = small(name)
    data = source.splits.train
    control, times = data.control.take(torch.tensor([0])), data.times[0, :samples].numpy()

    def rate(t, y):
        return source.system.rate(
            torch.tensor(y)[None], control(torch.tensor([[t]], dtype=torch.float64))[0]
        )[0]

    reference = solve_ivp(
        rate, times[[0, -1]], data.states[0, 0], "DOP853", times, rtol=1e-11, atol=1e-11
    )
    np.testing.assert_allclose(data.states[0, :samples].T, reference.y, atol=2e-5)


def test_generation_is_seeded_and_the_test_set_ignores_the_training_size():
    first, more, other = (
        small("cubic2d", samples=20, **options).test_sets()[0].states
        for options in ({}, {"trajectories": 3}, {"seed": 1})
    )
    torch.testing.assert_close(first, more)
    assert not torch.allclose(first, other)


def test_the_cache_is_used_and_a_damaged_one_is_made_again(monkeypatch, tmp_path):
    monkeypatch.setenv("FIELDFIT_CACHE", str(tmp_path))
    states = small("cubic2d", samples=20).splits.train.states.clone()
    (path,) = tmp_path.iterdir()
    with monkeypatch.context() as patch:
        patch.delattr("datamodules.ordinary.solve")
        assert torch.equal(small("cubic2d", samples=20).splits.train.states, states)
    path.write_bytes(b"cut")
    assert torch.equal(small("cubic2d", samples=20).splits.train.states, states)


def test_noise_is_a_share_of_the_mean_absolute_value_and_spares_the_test():
    clean, noisy = small("cubic2d"), small("cubic2d", noise=0.1)
    difference = noisy.splits.train.states - clean.splits.train.states
    assert float(difference.std() / clean.splits.train.states.abs().mean()) == pytest.approx(
        0.1, rel=0.05
    )
    assert torch.equal(noisy.test_sets()[0].states, clean.test_sets()[0].states)


def test_fractional_data_start_with_the_papers_state_and_hold_its_three_tests():
    new, reconstruction, extrapolation, completion = FractionalData("sd", 0.5).test_sets()
    assert [
        (float(d.times.max()), d.times.shape[1])
        for d in (reconstruction, extrapolation, completion)
    ] == [
        (200, 200),
        (300, 200),
        (200, 400),
    ]
    exact = 100 * mittag_leffler(-0.5 * extrapolation.times[0].numpy() ** 0.5, 0.5, 1.0).real
    np.testing.assert_allclose(extrapolation.states[0, :, 0], exact)
    assert not torch.isin(new.states[:, 0], reconstruction.states[:, 0]).any()


def test_population_growth_of_order_one_is_the_logistic_curve():
    data = FractionalData("pg", 1.0, trajectories=1).splits.whole
    torch.testing.assert_close(
        data.states[0, :, 0], 1000 / (1 + 9 * (-0.1 * data.times[0]).exp()), atol=1e-4, rtol=0
    )


def solve_pde(name, factor, duration):
    source = PartialData(name, 1, 1, 1)
    system = source.system
    grid = Grid([factor * system.resolution] * len(source.shape), system.periods)
    times = torch.linspace(
        0, duration, 1 + round(duration / system.duration * 999), dtype=torch.float64
    )[None]
    return (
        partial.solve(
            system,
            grid,
            *source.setting(0, grid.shape, torch.arange(1)),
            times,
            system.step / factor,
            source.shape,
        ),
        source,
        times,
    )


@pytest.mark.parametrize(
    ("name", "duration", "limit"),
    [("kdv", 10, 1e-10), ("dr", 1, 1e-16), ("ks", 10, 1e-10), ("ns", 2, 1e-8)],
)
def test_pdes_have_converged_under_half_the_step_and_twice_the_grid(name, duration, limit):
    assert (
        solve_pde(name, 1, duration)[0] - solve_pde(name, 2, duration)[0]
    ).square().mean() < limit


@pytest.mark.parametrize(
    ("name", "duration"), [("kdv", 0.5), ("dr", 0.2), ("ks", 0.5), ("ns", 0.3)]
)
def test_pdes_agree_with_the_method_of_lines_in_scipy(name, duration):
    states, source, times = solve_pde(name, 1, duration)
    y0, control = source.setting(0, source.shape, torch.arange(1))
    axes = zip(source.shape, source.system.periods, strict=True)
    k = np.meshgrid(*(2j * math.pi * np.fft.fftfreq(n, p / n) for n, p in axes), indexing="ij")

    def rate(t, y):
        s, u = (
            y.reshape(source.shape),
            control(torch.tensor([[t]], dtype=torch.float64))[0, 0, ..., 0].numpy(),
        )

        def d(symbol):
            return np.fft.ifftn(symbol * np.fft.fftn(s)).real

        if name == "ns":
            laplacian = k[0] ** 2 + k[1] ** 2
            stream = -1 / np.where(laplacian == 0, np.inf, laplacian)
            return (
                d(k[0] * stream) * d(k[1]) - d(k[1] * stream) * d(k[0]) + 0.001 * d(laplacian) + u
            ).ravel()
        return {
            "kdv": d(k[0] ** 3) + u * s * d(k[0]),
            "dr": 0.01 * d(k[0] ** 2) + 0.01 * s**2 + u,
            "ks": -s * d(k[0]) - d(k[0] ** 2) - u * d(k[0] ** 4),
        }[name]

    end = solve_ivp(rate, (0, float(times[0, -1])), y0.numpy().ravel(), rtol=1e-9, atol=1e-9).y[
        :, -1
    ]
    np.testing.assert_allclose(states[0, -1].ravel(), end, atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: PartialData("ns", 90_000),
        lambda: OrdinaryData("lorenz", samples=10**9),
        lambda: FractionalData("ro", trajectories=10**6),
    ],
)
def test_a_data_set_past_the_limit_is_refused_before_it_is_made(make):
    with pytest.raises(InputError, match="limit"):
        make()
