import math

import pytest
import torch

from solvers import space_derivative
from solvers.spectral.exponential import Derivatives, Integrator
from solvers.spectral.space import Grid, resample


def wave(shape, periods, modes):
    waves = [2 * math.pi * m / p for m, p in zip(modes, periods, strict=True)]
    return sum(k * x for k, x in zip(waves, Grid(shape, periods).coordinates(), strict=True)), waves


@pytest.mark.parametrize("orders", [(1,), (7,), (1, 1), (0, 3), (2, 1, 1)])
def test_derivatives_of_any_order(orders):
    periods = (2.0, 5.0, 7.0)[: len(orders)]
    phase, waves = wave((16, 9, 12)[: len(orders)], periods, (3, 2, 1)[: len(orders)])
    size = math.prod(k**n for k, n in zip(waves, orders, strict=True))
    expected = torch.sin(phase + sum(orders) * math.pi / 2)
    torch.testing.assert_close(space_derivative(phase.sin(), periods, orders) / size, expected)


def test_the_inverse_laplacian_ignores_the_mean():
    phase, (a, b) = wave((16, 16), (2.0, 3.0), (1, 2))
    slope = space_derivative(phase.sin() + 5, (2.0, 3.0), (1, 0), inverse_laplacian=True)
    torch.testing.assert_close(slope, a * phase.cos() / (a**2 + b**2))


@pytest.mark.parametrize("size", [5, 8, 12, 16, 37, 64])
def test_resampling_gives_the_values_at_the_new_points(size):
    old, new = (wave((n,), (1.0,), (6,))[0] for n in (16, size))
    torch.testing.assert_close(resample(old.sin(), (size,)), new.sin())


def test_the_band_ends_where_the_noise_begins():
    field = sum(wave((64,), (1.0,), (m,))[0].sin() for m in (1, 9)).expand(200, 1, -1)
    noise = torch.randn(field.shape, generator=torch.Generator().manual_seed(0))
    assert Grid((64,), (1.0,)).band(field) == Grid((64,), (1.0,)).band(field + 0.1 * noise) == [9]


def soliton_error(step, **options):
    grid = Grid((256,), (40.0,))
    (x,) = grid.coordinates()

    def rest(spectrum, _):
        s = Derivatives(grid, spectrum)
        return grid.transform(-6 * s(0) * s(1))

    integrator = Integrator(-grid.symbol(3)[None], grid.within([100]), rest, lambda t: t.T)
    times = torch.tensor([[0.0, 2.0]], dtype=torch.float64)
    start = grid.transform(0.5 / torch.cosh((x - 19) / 2) ** 2)[None, None, None]
    *_, end = integrator.solve(start, times, step, **options)
    return float((grid.invert(end) - 0.5 / torch.cosh((x - 21) / 2) ** 2).abs().max())


def test_the_integrator_follows_a_soliton_at_fourth_order():
    assert math.log2(soliton_error(0.1) / soliton_error(0.05)) == pytest.approx(4, abs=0.25)


def test_the_integrator_finds_its_own_step():
    assert soliton_error(1e-4, tol=1e-8, scale=torch.tensor([0.1])) < 1e-6


def test_steps_that_turn_unstable_between_two_checks_are_taken_again():
    """A smooth wave is carried ever faster, and only rounding is in the modes that would grow."""
    grid = Grid((256,), (2 * math.pi,))
    (x,) = grid.coordinates()
    integrator = Integrator(
        0 * grid.symbol(1)[None],
        grid.within([120]),
        lambda s, speed: grid.transform(-speed * Derivatives(grid, s)(1)),
        lambda t: t.T,
    )
    times = torch.linspace(0, 4, 41, dtype=torch.float64)[None]
    start = grid.transform(x.sin())[None, None, None]
    found = integrator.solve(start, times, 1e-3, 1e-7, torch.ones(1))
    for time, spectrum in zip(times[0], found, strict=True):
        assert (grid.invert(spectrum) - (x - time**2 / 2).sin()).abs().max() < 2e-3
