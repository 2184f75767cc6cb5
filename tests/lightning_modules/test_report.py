import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import lightning_modules
from datamodules.memory import ArrayData
from lightning_modules import FNODE, load
from lightning_modules.fields.expressions import control, state
from lightning_modules.fields.system import Term
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.study import Structure
from lightning_modules.reporting.intervals import earned_digits, uncertainty
from lightning_modules.reporting.verdict import Evidence, verdict


def solved(rate, start, t):
    return solve_ivp(rate, t[[0, -1]], start, "DOP853", t, rtol=1e-9, atol=1e-11).y.T


def lag(u, step=0.1):
    """The exact samples of  y' = -0.5 y + u  under held controls."""
    decay = np.exp(-0.5 * step)
    return lfilter([0, 2 * (1 - decay)], [1, -decay], u, axis=0)


def columns(path, *more):
    return ("--config", "fnode/file", "--data.path", path, "--data.time", "t", *more)


def test_a_record_that_settles_early_is_fitted_and_weighed_for_its_noise():
    t = np.linspace(0, 12, 200)
    truth = solved(lambda t, x: 1.5 * x - 0.15 * x**2, [0.5], t)[:, 0]
    noisy = truth * (1 + 0.04 * np.random.default_rng(0).standard_normal(200))
    noisy[[90, 91, 92, 150]] = 9999
    report = lightning_modules.fit(t, noisy, names=["x"]).report
    for name, value in {"x': x": 1.5, "x': x^2": -0.15}.items():
        found = report["parameters"][name]
        assert found["value"] == pytest.approx(value, rel=0.03)
        assert found["low"] < value < found["high"]
    notes = " ".join(report["notes"])
    assert "Set aside 4 cells" in notes
    assert "grows with the signal" in notes
    assert report["error"] == pytest.approx((0.04 * 10 / truth.std()) ** 2, rel=0.6)
    assert report["error"] < report["baselines"]["linear"]


@pytest.mark.parametrize("memory", [0.0, 0.8])
def test_intervals_hold_the_truth_as_often_as_they_say_also_in_correlated_noise(memory):
    random = np.random.default_rng(0)
    t = np.arange(400) * 0.1
    u = random.standard_normal(20).repeat(20)
    truth = {Term(0, state(0)): -0.5, Term(0, control(0)): 1.0}
    held = []
    for _ in range(40):
        y = lag(u) + lfilter([0.03], [1, -memory], random.standard_normal(400))
        study = OrdinaryStudy(ArrayData(t, y, u), FNODE().hparams, Structure(degree=0))
        model = study.whole_fit(study.library.blank.with_terms(truth)).minimised(5).model
        found = uncertainty(study, model, study.whole_fit(model))
        held += [*((found.low < [-0.5, 1]) & (found.high > [-0.5, 1]))]
    assert 0.86 <= np.mean(held) <= 0.99


def test_a_number_has_the_digits_that_its_interval_earns():
    assert earned_digits(9.8123, 9.78, 9.84, 6) == 3
    assert earned_digits(0.5, -1, 2, 6) == 2
    assert earned_digits(2.0, 2 - 1e-12, 2 + 1e-12, 6) == 6


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({}, "good"),
        ({"error": 0.2}, "weak"),
        ({"own": 0.2}, "weak"),
        ({"error": 0.02}, "good"),
        ({"error": 0.02, "lone": True}, "weak"),
        ({"error": 0.95, "own": 0.9}, "failed"),
        ({"blown_up": 0.5}, "failed"),
        ({"error": 2.0, "own": 2.0, "settled": 0.0012}, "weak"),
        ({"error": 0.3, "mean": 0.3, "own": 0.3, "noise": 0.28}, "weak"),
    ],
)
def test_the_verdict(changes, word):
    usual = Evidence(error=0.002, mean=1.0, own=0.002, settled=0.5, noise=0.001, blown_up=0.0)
    assert verdict(usual._replace(**changes))[0] == word


def test_a_failed_fit_reports_and_delivers_nothing_unless_it_was_capped(fit, refused, tmp_path):
    path = tmp_path / "noise.csv"
    pd.DataFrame({"t": range(90), "x": np.random.default_rng(0).normal(size=90)}).to_csv(path)
    given = columns(path, "--data.states", "x", "--model.field", "linear")
    into = ("--trainer.default_root_dir", tmp_path, "--trainer.logger", "false")
    assert "no better than the mean" in refused(
        "fit", *given, *into, "--output", tmp_path / "r.json"
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["verdict"] == "failed"
    (kept,) = tmp_path.rglob("*.ckpt")
    assert kept.name == "last.ckpt"
    assert load(kept).report == report
    assert "no model is delivered" in refused("fit", "--config", kept.parents[1] / "config.yaml")
    assert fit(*given, "--trainer.max_epochs", 9, "--trainer.logger", "false").checkpoint.exists()


def test_terms_that_the_data_cannot_tell_apart_are_named():
    x = np.arange(16) * np.pi / 8
    t = np.linspace(0, 2, 30)[:, None]
    single = np.exp(-0.4 * t) * np.sin(2 * x)
    for field, alike in ((single, True), (single + np.exp(-0.1 * t) * np.sin(x), False)):
        notes = lightning_modules.fit(t[:, 0], field, space={"x": x}).report["notes"]
        assert any("cannot tell" in note and "y_xx" in note for note in notes) == alike


def test_a_field_has_a_band_and_a_range(fit, tmp_path, capsys):
    x = np.arange(16) * np.pi / 8
    t = np.linspace(0, 2, 30)
    field = np.exp(-0.4 * t[:, None]) * np.sin(2 * x) + np.exp(-0.1 * t[:, None]) * np.sin(x)
    np.savez(tmp_path / "a.npz", t=t, x=x, s=field)
    np.savez(tmp_path / "b.npz", t=t, x=x, s=3 * field)
    names = ("--data.states", "s", "--data.space", "x", "--trainer.logger", "false")
    run = fit(*columns(tmp_path / "a.npz", *names, "--plot", tmp_path / "fit.png"))
    given = (tmp_path / "b.npz", "--data.context", 1, "--interval", 0.9)
    found = np.load(run.predict(*given, suffix=".npz"))
    assert (found["s_high"][1:] - 3 * field[1:] > 0.1).all()
    assert "'s' leaves the range" in capsys.readouterr().out


def test_a_control_that_is_on_for_a_moment_is_found_and_an_idle_one_is_named():
    random = np.random.default_rng(0)
    u = np.zeros((150_000, 3))
    u[:, :2] = random.standard_normal((3000, 2)).repeat(50, 0)
    u[100_123:100_183, 2] = 1
    y = lag(u[:, 0] + 2 * u[:, 2])
    report = lightning_modules.fit(np.arange(len(u)) * 0.1, y, u).report
    assert report["parameters"]["y': u2"]["value"] == pytest.approx(2, rel=1e-3)
    assert any("'u1' is unused" in note for note in report["notes"])


def test_short_series_with_empty_cells_fit_and_report_their_noise():
    random = np.random.default_rng(0)
    t = np.arange(7) * 0.7
    y = random.uniform(0, 3, (1, 120, 2)) * np.exp(-t[:, None, None] * [0.5, 0.2])
    share = np.mean((0.01 / y.std((0, 1))) ** 2)
    y += 0.01 * random.standard_normal(y.shape)
    y[random.random(y.shape) < 0.4] = np.nan
    report = lightning_modules.fit(t, y, model=FNODE(field="linear")).report
    assert report["parameters"]["y0': y0"]["value"] == pytest.approx(-0.5, rel=0.02)
    assert share < report["error"] < 3 * share


def test_chaos_is_judged_as_far_as_it_can_be_predicted():
    def rossler(t, s):
        return [-s[1] - s[2], s[0] + 0.3 * s[1], 0.2 + s[2] * (s[0] - 5.7)]

    t = np.linspace(0, 150, 1500)
    y = solved(rossler, [5, 0, 0.1], t) + 0.02 * np.random.default_rng(0).standard_normal((1500, 3))
    report = lightning_modules.fit(t, y, model=FNODE(hidden=0, angles=[]), max_epochs=3).report
    assert 3 < report["horizon"] < 60
    assert report["verdict"] == "good"


def test_predict_wraps_an_angle_as_the_file_does(fit, tmp_path):
    t = np.linspace(0, 20, 200)
    a, w = solved(lambda t, y: [y[1], -np.sin(y[0]) - 0.05 * y[1]], [0, 4], t).T
    table = pd.DataFrame({"t": t, "a": np.degrees(a) % 360, "w": w})
    table.to_csv(tmp_path / "a.csv", index=False)
    run = fit(*columns(tmp_path / "a.csv", "--data.states", "[a,w]", "--trainer.logger", "false"))
    filled = run.predict(tmp_path / "a.csv", "--data.context", 30)
    np.testing.assert_allclose(filled.a, table.a, atol=0.1)
    assert run.test()["test/rmse"] < 0.1


def test_bands_hold_their_share_and_widen_for_a_control_outside_the_range(fit, tmp_path, capsys):
    random = np.random.default_rng(0)

    def saved(name, u):
        table = pd.DataFrame({"t": np.arange(len(u)) * 0.1, "u": u, "y": lag(np.tanh(u))})
        table.y += 0.01 * random.standard_normal(len(u))
        table.to_csv(tmp_path / name, index=False)
        return table.y

    def band(name, u):
        truth = saved(name, u)[20:]
        found = run.predict(tmp_path / name, "--data.context", 20, "--interval", 0.9)[20:]
        return truth.between(found.y_low, found.y_high).mean()

    saved("train.csv", random.uniform(-0.15, 0.15, 30).repeat(20))
    names = ("--data.states", "y", "--data.controls", "u", "--trainer.logger", "false")
    run = fit(*columns(tmp_path / "train.csv", *names, "--plot", tmp_path / "fit.png"))
    assert (imread(tmp_path / "fit.png")[..., :3] @ [1, -1, 0] > 0.5).sum() > 500  # the red curves
    assert 0.83 < band("alike.csv", random.uniform(-0.1, 0.1, 50).repeat(20)) < 0.97
    assert "rival" in load(run.checkpoint).facts["errors"]
    assert "leaves the range" not in capsys.readouterr().out
    assert band("far.csv", np.repeat([0.0, 2.0], 100)) > 0.85
    assert "'u' leaves the range" in capsys.readouterr().out
    run.test("--data.path", tmp_path / "far.csv")
    assert "'u' leaves the range" in capsys.readouterr().out
