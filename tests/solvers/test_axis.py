import math

import numpy as np
import pytest
from scipy.optimize import brentq

from solvers.spectral import axis as matrices
from solvers.spectral.axis import Axis
from solvers.spectral.seam import DOUBTFUL, SEAM, lines_of, period_of, seam_of

X = np.linspace(0, 2, 41)
ROD = Axis(tuple(X), 0.0, 2.0)
T = np.linspace(0, 1, 60)[:, None]


def lines(field, noise=0.0):
    field = field + noise * np.random.default_rng(0).standard_normal(field.shape)
    return lines_of(field[..., None], 0)


@pytest.mark.parametrize(
    ("transfers", "wavenumber"),
    [
        ((math.inf, math.inf), math.pi / 2),
        ((math.inf, 0.0), math.pi / 4),
        ((0.0, 3.0), brentq(lambda k: k * math.tan(2 * k) - 3, 0.1, 0.78)),
    ],
)
def test_the_slowest_mode_between_walls_is_the_exact_one(transfers, wavenumber):
    values, vectors = matrices.eigenmodes(ROD, 20, transfers)
    assert values[vectors.any(0)].max() == pytest.approx(-(wavenumber**2), rel=1e-10)


def test_uneven_points_go_to_the_nodes_and_back():
    x = 2 * np.linspace(0, 1, 41) ** 1.5
    axis = Axis(tuple(x), 0.0, 2.0)
    at_nodes = matrices.to_nodes(axis, 41, 24) @ np.sin(3 * x)
    nodes = matrices.nodes(axis, 24)
    np.testing.assert_allclose(nodes.slope @ at_nodes, 3 * np.cos(3 * nodes.places), atol=1e-4)
    np.testing.assert_allclose(matrices.to_points(axis, 24) @ at_nodes, np.sin(3 * x), atol=1e-6)


def test_only_noisy_data_are_smoothed():
    field = np.sin(3 * X + 4 * T)
    assert matrices.resolution(ROD, lines(field))[0] == len(X)
    assert matrices.resolution(ROD, lines(field, 0.02))[0] < len(X) / 3


@pytest.mark.parametrize("noise", [0.0, 0.02])
def test_a_kink_shows_through_noise_and_a_period_has_none(noise):
    assert seam_of(lines(np.exp(-T) * np.sin(np.pi * X / 2), noise)[:, :-1]) > SEAM
    wave = np.sin(np.pi * X - 5 * T) + np.cos(3 * np.pi * X + T)
    assert seam_of(lines(wave, noise)[:, :-1]) < DOUBTFUL
    assert period_of(X, lines(wave, noise)) == pytest.approx(2)
    assert period_of(X[:-1], lines(wave[:, :-1], noise)) == pytest.approx(2)
