"""Latent states, dead times, direct terms, doses and static functions, on plants of known form."""

import numpy as np
import pytest
import torch
from scipy import signal

from datamodules.memory import ArrayData
from lightning_modules import FNODE, fit, load
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import state
from lightning_modules.fields.system import Model, System
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.record import Record, judged
from lightning_modules.fitting.simulation import observed
from lightning_modules.fitting.study import Structure
from lightning_modules.flows.driving import lags
from lightning_modules.reporting.linear import lines
from lightning_modules.structure import latent
from lightning_modules.structure.couplings import with_network
from lightning_modules.structure.linear import best_linear, latent_linear
from lightning_modules.structure.median import is_median, median, median_of
from lightning_modules.structure.sparsity import state_matrix

FINER = 10


def steps(count, hold, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, count // hold + 1).repeat(hold)[:count]


def response(numerator, denominator, u, lag=0.0):
    """At unit steps, from rest, to a control that is held and that arrives `lag` later."""
    fine = np.append(np.zeros(round(lag * FINER)), u.repeat(FINER))[: len(u) * FINER]
    top, bottom, _ = signal.cont2discrete((numerator, denominator), 1 / FINER)
    return signal.lfilter(top[0], bottom, fine)[::FINER]


def noisy(y, share=0.01):
    return y + share * y.std() * np.random.default_rng(1).standard_normal(y.shape)


def study_of(y, u=None, t=None):
    t = np.arange(len(y), dtype=float) if t is None else t
    return OrdinaryStudy(ArrayData(t, y, u), FNODE().hparams, Structure())


def poles(model):
    return np.sort_complex(np.linalg.eigvals(state_matrix(model)))


def test_a_dead_time_between_samples_is_found_and_survives_a_checkpoint(tmp_path):
    u = steps(600, 25) + 1
    t = np.arange(600.0)
    model = fit(t, noisy(response([2], [10, 1], u, lag=12.4)), u)
    assert [*model.fitted.terms.values()] == pytest.approx([-0.1, 0.2], rel=0.02)
    assert lags(model.fitted) == pytest.approx([12.4], rel=0.02)
    assert "Dead time: 12." in model.summary()
    model.save(tmp_path / "model.ckpt")
    new = np.append(np.zeros(20), steps(580, 30, seed=5))
    predicted = load(tmp_path / "model.ckpt").simulate([0.0], t, new[:, None])
    assert predicted[:, 0] == pytest.approx(response([2], [10, 1], new, lag=12.4), abs=0.03)


@pytest.mark.parametrize("options", [{"hidden": 0}, {"field": "linear", "hidden": 1}])
def test_a_model_that_the_options_fix_gets_no_latent_states(options):
    u = steps(90, 9)
    model = fit(np.arange(90.0), response([2], [5, 1], u, lag=4), u, model=FNODE(**options))
    assert not model.fitted.system.delays
    assert len(model.fitted.system.states) == 1 + options["hidden"]


def test_a_direct_term_is_found():
    u = steps(400, 20)
    model = best_linear(study_of(response([3, 1], [6, 1], u), u)).model
    assert model.parameters["direct"].values == pytest.approx([0.5], rel=1e-3)
    assert lines(model) == ["Time constants: 6.", "Steady gain: 1 from u to y."]


def test_an_exact_linear_model_wins_at_once_where_the_rates_show_nothing_hidden():
    u = np.resize([1.0, -1.0], 20).repeat(75)
    model = fit(np.arange(1500.0), signal.lfilter([1, -1], [1, -np.exp(-0.1)], u), u)
    assert not model.fitted.networks
    assert "Time constants: 10." in model.summary()
    assert "matching" not in [name for name, *_ in model.schedule.record]


def test_doses_make_the_state_jump():
    doses = np.zeros(200)
    doses[3::24] = np.linspace(50, 150, 9)
    y = signal.lfilter([0.05], [1, -np.exp(-0.15)], doses)
    model = best_linear(study_of(noisy(y), doses)).model
    assert model.parameters["doses"].values == pytest.approx([0.05], rel=0.02)
    assert [*model.terms.values()] == pytest.approx([-0.15], rel=0.02)


def test_the_order_and_poles_are_found_at_uneven_times_with_gaps():
    u = steps(900, 12)
    denominator = np.polymul([8, 1], [4, 0.6, 1])
    y = noisy(response([-3, 1], denominator, u)) + 300
    random = np.random.default_rng(2)
    y[random.random(900) < 0.1] = np.nan
    kept = (random.random(900) < 0.7) | (np.arange(900) % 12 < 2)
    model = best_linear(study_of(y[kept], u[kept], np.arange(900.0)[kept])).model
    assert poles(model) == pytest.approx(np.sort_complex(np.roots(denominator)), rel=0.03)


def test_two_modes_are_found_in_several_runs_without_controls():
    t = np.arange(150.0)[:, None]
    random = np.random.default_rng(3)
    true = np.array([-0.02 + 0.3j, -0.01 + 0.8j])
    y = sum((np.exp(pole * t + 6j * random.random(5))).real for pole in true)
    model = best_linear(study_of(noisy(y)[..., None])).model
    assert poles(model) == pytest.approx(np.sort_complex([*true, *true.conj()]), rel=0.01)


def test_coupled_states_share_the_dead_time_of_their_control():
    u = steps(500, 15)
    first = response([0.3, 0.06], [1, 0.5, 0.04], u, lag=5)
    second = response([0.06], [1, 0.5, 0.04], u, lag=5)
    model = best_linear(study_of(noisy(np.column_stack([first, second])), u)).model
    assert model.system.states == ("y0", "y1")
    assert lags(model) == pytest.approx([5], rel=0.02)


def test_a_pole_is_unstable_only_where_the_data_grow():
    u = steps(300, 10)
    growing = best_linear(study_of(noisy(response([1], [1, -0.012], u), 0.001), u)).model
    assert poles(growing).real.max() == pytest.approx(0.012, rel=0.02)
    drifting = response([1], [5, 1], u) + np.linspace(0, 0.015, 300)
    assert poles(best_linear(study_of(noisy(drifting), u)).model).real.max() < 0


@pytest.mark.parametrize(
    ("before", "after"),
    [(lambda u: np.tanh(2 * u), np.array), (np.array, np.exp), (np.array, np.abs)],
    ids=["actuator", "sensor", "no sign"],
)
def test_a_static_function_brings_the_error_down_to_the_noise(before, after):
    u = steps(400, 8)
    study = study_of(noisy(after(response([1], [6, 1.5, 1], before(u)))), u)
    assert best_linear(study).score.error > 5e-3
    assert latent.statics(study).error < 3e-4


def test_dry_friction_is_found_from_the_position_alone():
    t = np.arange(1500) * 0.02

    def force(t):
        return np.sin(1.3 * t) + 0.7 * np.sin(3.1 * t + 1) + 0.5 * np.sin(0.4 * t)

    x = 0.0
    v = 0.0
    step = 0.02 / FINER
    positions = []
    for push in force((np.arange(1500 * FINER) + 0.5) * step):
        positions.append(x)
        half = v + step / 2 * (push - v - 0.3 * np.tanh(v / 0.02))
        x += step * half
        v += step * (push - half - 0.3 * np.tanh(half / 0.02))
    study = study_of(noisy(np.array(positions[::FINER]), 1e-3), force(t), t)
    terms = latent.plain_terms(study).trial.model.terms
    assert [c for term, c in terms.items() if term.expr.op == "tanh"] == pytest.approx(
        [-0.3], rel=0.03
    )
    assert not any(term.expr == state(0) for term in terms)


@pytest.mark.parametrize("count", [1, 3, 5])
def test_comparisons_give_the_median(count):
    values = torch.randn(200, count, generator=torch.Generator().manual_seed(0)).double()
    evaluator = Evaluator(Model(System(("x",) * count, *[()] * 7)))
    found = evaluator.function([median([*map(state, range(count))])])(evaluator.leaves(values))
    assert torch.equal(found[0], values.median(1).values)


def test_models_side_by_side_give_the_median_of_their_outputs():
    u = steps(200, 8)
    study = study_of(noisy(response([1], [6, 1.5, 1], u + u**2, lag=3)), u)
    record, base, *_ = latent_linear(study)
    members = [with_network(base, record, seed) for seed in range(3)]
    joint = median_of(members)
    outputs = [
        observed(each.model, each.residual.flow, each.residual.flow.solve(each.model, each.starts))
        for each in (joint, *members)
    ]
    assert is_median(joint.model) and not is_median(base.fit.model)
    assert outputs[0] == pytest.approx(np.median(outputs[1:], 0), abs=2e-3)
    assert judged(joint, record).error < base.error / 10


def test_dense_samples_are_thinned_for_the_search_alone():
    t = np.arange(9000) / 1000
    record = Record(study_of(np.sin(3 * t), np.cos(3 * t), t))
    assert record.step == pytest.approx(0.008)
    assert record.widened().step == pytest.approx(0.001)
