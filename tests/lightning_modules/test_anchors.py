import numpy as np
import pytest

from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.simulation import Simulation, anchored


class Known(Simulation):
    def errors(self, model, starts):
        return self.truth * self.weights


def first_weights(errors):
    fit = Fit(Known(None, errors, np.ones_like(errors)), None, np.zeros((len(errors), 0)))
    weights = anchored(fit, 1e4).residual.weights
    assert (weights[:, 1:] == 1).all()
    return weights[0, 0]


NOISE = np.random.default_rng(0).standard_normal((50, 200, 1))
MISFIT = np.sin(np.arange(200) / 20 + np.arange(50)[:, None])[..., None]


def test_a_start_is_free_in_noise_and_pinned_in_misfit():
    assert first_weights(NOISE) == pytest.approx([1], abs=0.05)
    assert first_weights(MISFIT) == pytest.approx([1e4])


def test_a_noisy_state_is_held_by_the_share_of_noise_in_all_errors():
    errors = np.dstack([0.2 * NOISE, MISFIT])
    assert first_weights(errors) == pytest.approx([(0.04 + 0.5) / 0.04, 1e4], rel=0.1)
