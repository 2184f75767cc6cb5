import numpy as np
import pytest
from scipy.optimize import least_squares

from solvers.least_squares import Minimum, Normal, Unknowns, minimise
from solvers.subsets import SubsetSearch

T = np.linspace(0, 3, 25)
SIZES = np.array([[1.0], [2.0], [-0.5]])
SAMPLES = SIZES * np.exp(-0.8 * T) + 0.3 + np.random.default_rng(0).normal(0, 0.02, (3, 25))


def residuals(shared, local):
    """Three decays, with one rate and one level, and a size each."""
    return local * np.exp(-shared[0] * T) + shared[1] - SAMPLES


def loss_at(shared, local):
    return float(np.square(residuals(shared, local)).sum())


def jacobian(shared, local):
    decay = np.exp(-shared[0] * T)
    return np.stack(np.broadcast_arrays(-local * T * decay, 1.0, decay), -1)


def normal_at(shared, local):
    return Normal.of(residuals(shared, local), jacobian(shared, local), 1)


def solved(high=np.inf, precision=0.0, loss=loss_at):
    shared, local = np.array([0.2, 0.0]), np.ones((3, 1))
    parts = (-np.inf, [high, np.inf], 0.1, precision, False)
    unknowns = Unknowns(shared, *(np.broadcast_to(part, 2) for part in parts))
    start = Minimum(shared, local, loss_at(shared, local), None)
    found = minimise(loss, normal_at, unknowns, start, 100, tolerance=1e-13)
    assert (shared == [0.2, 0.0]).all() and (local == 1).all()
    return found


@pytest.mark.parametrize(("high", "precision"), [(np.inf, 0), (0.5, 0), (np.inf, 2)])
def test_the_minimum_is_scipys_with_bounds_and_priors(high, precision):
    def joint(x):
        return np.append(residuals(x[:2], x[2:, None]), precision**0.5 * (x[:2] - 0.1))

    bounds = (-np.inf, [high, *[np.inf] * 4])
    expected = least_squares(joint, [0.2, 0, 1, 1, 1], bounds=bounds, ftol=1e-14, gtol=1e-14).x
    found = solved(high, precision)
    np.testing.assert_allclose(np.append(found.values, found.local), expected, atol=1e-5)
    assert found.loss == loss_at(found.values, found.local)


def test_the_gram_matrix_gives_the_covariance_with_the_local_unknowns_free():
    found = solved()
    parts = jacobian(found.values, found.local)
    own = np.einsum("gr,gh->grh", parts[..., 2], np.eye(3))
    whole = np.concatenate([parts[..., :2], own], -1).reshape(-1, 5)
    expected = np.linalg.inv(whole.T @ whole)[:2, :2]
    np.testing.assert_allclose(np.linalg.inv(found.normal.gram), expected, rtol=1e-4)


def test_a_step_to_where_the_loss_is_not_finite_is_never_taken():
    found = solved(loss=lambda shared, local: loss_at(shared, local) if shared[0] < 0.6 else np.nan)
    assert 0.2 < found.values[0] < 0.6
    assert found.loss < 0.5 * loss_at([0.2, 0.0], np.ones((3, 1)))


def search(columns, target):
    table = np.column_stack([columns, target])
    return SubsetSearch(table.T @ table)


def test_a_decoy_that_is_the_best_single_column_is_dropped_again():
    a, b, noise, other = np.random.default_rng(0).normal(size=(4, 200))
    columns = np.column_stack([a + b + 0.3 * noise, 1e6 * a, other, 1e-6 * b])
    records = {len(s.columns): s for s in search(columns, a + b).records(np.ones(4, bool), 4)}
    assert records[1].columns == (0,)
    assert records[2].columns == (1, 3)
    np.testing.assert_allclose(records[2].coefficients, [1e-6, 1e6])
    assert records[2].loss < 1e-10


def test_copies_zeros_and_forbidden_columns_are_not_chosen():
    a, b, c = np.random.default_rng(1).normal(size=(3, 50))
    columns, target = np.column_stack([a, 2 * a, 0 * a, b, c]), a + b + c
    records = search(columns, target).records(np.arange(5) != 4, 5)
    largest = max(records, key=lambda subset: len(subset.columns))
    assert largest.columns == (0, 3)
    assert largest.loss == pytest.approx(np.linalg.lstsq(columns[:, [0, 3]], target)[1][0])
