"""Fits of written equations, with no first guesses, against what made the data."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import brentq, curve_fit, minimize_scalar
from scipy.stats import t as student

from lightning_modules import FNODE, NeuralODE, fit, load

ORAL = "gut' = -ka*gut; conc' = ka*gut/V - ke*conc; gut(0) = dose; conc(0) = 0"
HOURS = np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
COLUMNS = ("--data.time", "t", "--data.trajectory", "id", "--data.states", "conc")


def oral(t, ka, volume, ke, dose=4.0):
    return dose * ka / volume / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))


def values(model):
    return {name: found["value"] for name, found in model.report["parameters"].items()}


def subjects(volumes, noise, seed=0):
    random = np.random.default_rng(seed)
    return pd.concat(
        pd.DataFrame({"id": k, "t": HOURS, "dose": 4.0, "conc": oral(HOURS, 1.5, volume, 0.08)})
        for k, volume in enumerate(volumes)
    ).assign(conc=lambda table: table.conc + noise * random.standard_normal(len(table)))


@pytest.fixture(scope="module")
def kinetics(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oral")
    table = subjects([0.5] * 6, 0.4)
    table.to_csv(folder / "oral.csv", index=False)
    (folder / "model.txt").write_text(ORAL.replace("; ", "\n"))
    data = ("--data.path", folder / "oral.csv", *COLUMNS, "--data.controls", "dose")
    model = ("--model.equations", folder / "model.txt", "--model.loss", "plain")
    bounds = ("--model.parameters", "{V: [1e-3, 1e3]}", "--output", folder / "report.json")
    run = fit("--config", "fnode/file", *data, *model, *bounds)
    (folder / "model.txt").unlink()
    return run, table, json.loads((folder / "report.json").read_text())


def test_a_plain_fit_is_the_textbooks_and_names_the_second_solution(kinetics):
    _, table, report = kinetics
    best, covariance = curve_fit(oral, table.t, table.conc, [1.5, 0.5, 0.08])
    for name, value, variance in zip(["ka", "V", "ke"], best, covariance.diagonal(), strict=True):
        found = report["parameters"][name]
        assert found["value"] == pytest.approx(value, rel=1e-3)
        assert found["high"] - found["low"] == pytest.approx(4 * variance**0.5, rel=0.1)
    assert report["equations"] == ORAL.split("; ")
    (note,) = (note for note in report["notes"] if "second solution" in note)
    assert f"ka = {best[2]:.2g}"[:9] in note


def test_its_checkpoint_alone_predicts_a_new_dose_with_bands(kinetics, tmp_path):
    new = pd.DataFrame({"t": HOURS, "dose": 8.0, "conc": np.where(HOURS > 0, np.nan, 0)})
    new.to_csv(tmp_path / "new.csv", index=False)
    found = kinetics[0].predict(tmp_path / "new.csv", "--interval", 0.9)
    truth = oral(HOURS, 1.5, 0.5, 0.08, dose=8.0)
    np.testing.assert_allclose(found.conc, truth, atol=0.6)
    assert ((found.conc_low < truth) & (truth < found.conc_high))[1:].all()
    assert kinetics[0].test()["test/rmse"] == pytest.approx(0.4, rel=0.25)


def test_a_guess_chooses_between_two_solutions():
    y, dose = oral(HOURS, 1.5, 0.5, 0.08), np.full(len(HOURS), 4.0)
    model = FNODE(equations=ORAL, parameters={"ka": 0.1, "ke": [0.5, 9]})
    found = values(fit(HOURS, y, dose, names=["conc", "dose"], model=model))
    assert found == pytest.approx({"ka": 0.08, "ke": 1.5, "V": 0.5 * 0.08 / 1.5}, rel=1e-4)


def test_each_subject_has_its_own_volume_and_a_new_one_shows_it_in_its_history(fit, tmp_path):
    volumes = 0.5 * np.exp(0.3 * np.random.default_rng(1).standard_normal(10))
    subjects(volumes, 0.05).to_csv(tmp_path / "many.csv", index=False)
    data = ("--data.path", tmp_path / "many.csv", *COLUMNS, "--data.controls", "dose")
    model = ("--model.equations", ORAL, "--model.per_trajectory", "[V]")
    run = fit("--config", "fnode/file", *data, *model)
    found = load(run.checkpoint).report["parameters"]["V"]
    np.testing.assert_allclose(found["each"], volumes, rtol=0.02)
    assert found["spread"] == pytest.approx(volumes.std(ddof=1), rel=0.05)
    new = subjects([0.9], 0)
    new.to_csv(tmp_path / "new.csv", index=False)
    later = run.predict(tmp_path / "new.csv", "--data.context", 5)
    np.testing.assert_allclose(later.conc, new.conc, atol=0.05)


@pytest.mark.parametrize("kind", [FNODE, NeuralODE])
def test_a_delay_a_jump_and_an_output_are_fitted_together(kind):
    t = np.arange(200) / 2
    u = np.random.default_rng(0).uniform(0, 1, 20).repeat(10)
    doses = np.where(t % 30 == 12, 5.0, 0)
    steps = zip(t[::10] + 3.3, np.diff(u[::10], prepend=0), strict=True)
    x = sum(2 * size * -np.expm1(-(t - at).clip(0) / 4) for at, size in steps)
    x += sum(0.5 * np.exp(-(t - at) / 4) * (t >= at) for at in t[doses > 0])
    model = kind(equations="x' = (K*u(t - lag) - x)/tau; x += dose/V; y = x + c*u")
    fit(t, x - 0.3 * u, np.stack([u, doses], 1), names=["y", "u", "dose"], model=model)
    assert values(model) == pytest.approx({"K": 2, "lag": 3.3, "tau": 4, "V": 10, "c": -0.3}, 1e-3)


def test_eight_rows_give_the_profiles_lopsided_interval():
    t = np.arange(8.0)
    y = 5 * np.exp(-0.9 * t) + 0.2 * np.random.default_rng(3).standard_normal(8)
    found = fit(t, y, model=FNODE(equations="y' = -k*y", loss="plain")).report["parameters"]["k"]

    def loss(k):
        return np.linalg.lstsq(np.exp(-k * t)[:, None], y)[1][0]

    best = minimize_scalar(loss, (0.5, 1))
    level = best.fun * (1 + student.ppf(0.975, 6) ** 2 / 6)
    ends = [brentq(lambda k: loss(k) - level, best.x, far) for far in (0.01, 20)]
    assert [found["low"], found["high"]] == pytest.approx(ends, rel=0.06)


def test_what_the_data_cannot_tell_and_a_miscased_column_are_named():
    t = np.linspace(0, 5, 40)
    y = np.exp(-t) + 1e-3 * np.random.default_rng(0).standard_normal(40)
    report = fit(t, y, np.sin(t), names=["y", "u"], model=FNODE(equations="y' = -a*U*y")).report
    assert np.prod([k["value"] for k in report["parameters"].values()]) == pytest.approx(1, 0.01)
    assert report["parameters"]["a"]["high"] is None
    assert any("U is fitted as a parameter" in note for note in report["notes"])
    assert any("determine" in note and "a" in note for note in report["notes"])


def test_a_network_learns_the_friction_beside_a_known_spring():
    def friction(v):
        return 0.4 * np.tanh(4 * v)

    t = np.linspace(0, 30, 400)
    rates = lambda t, y: (y[1], np.sin(1.1 * t) - 2 * y[0] - friction(y[1]))  # noqa: E731
    y = solve_ivp(rates, (0, 30), [1, 0], t_eval=t, rtol=1e-9, atol=1e-9).y.T
    y += 0.02 * y.std(0) * np.random.default_rng(0).standard_normal(y.shape)
    model = FNODE(equations="x' = v; v' = u - k*x - net(v)")
    report = fit(t, y, np.sin(1.1 * t), names=["x", "v", "u"], model=model).report
    (curve,) = report["functions"]
    truth = friction(np.array(curve["x"]))
    assert np.linalg.norm(curve["y"] - truth) < 0.05 * np.linalg.norm(truth)
    assert values(model)["k"] == pytest.approx(2, rel=0.01)


def test_printed_equations_can_be_edited_and_fitted_again(oscillator, duffing):
    first, second = load(oscillator.checkpoint).report["equations"]
    table = duffing(1, 5)
    model = FNODE(equations=[first, second + " + offset"])
    fit(table.t, table[["x", "v"]].values, table.u.values - 0.25, names=[*"xvu"], model=model)
    assert values(model) == pytest.approx({"offset": 0.25}, rel=1e-3)


def test_a_field_takes_derivatives_in_space():
    t, x = np.linspace(0, 1, 30), np.arange(32) / 32 * 2 * np.pi
    waves = (np.exp(-0.2 * k**2 * t[:, None]) * np.sin(k * (x - 0.7 * t[:, None])) for k in (1, 2))
    model = FNODE(equations="s' = D*s_xx - c*s_x")
    fit(t, sum(waves), space={"x": x}, names=["s"], model=model)
    assert values(model) == pytest.approx({"D": 0.2, "c": 0.7}, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model.equations", "x' = v; v' = -k*sinn(x)"), "did you mean sin"),
        (("--model.equations", "x' = v; v' = -k*x", "--model.parameters", "{K: 1}"), "'K' is not"),
        (("--model.equations", "x' = v; v' = -k*x", "--model.parameters", "{k: [2, 1]}"), "low"),
        (("--model.equations", "x' = v; v' = k/(x - x)"), "finite solution"),
        (("--model.per_trajectory", "[k]"), "needs --model.equations"),
    ],
)
def test_a_mistake_is_refused_by_the_command(options, message, refused, duffing, columns, tmp_path):
    duffing(1, 0, samples=20).to_csv(tmp_path / "runs.csv", index=False)
    data = ("--data.path", tmp_path / "runs.csv", *columns, "--trainer.default_root_dir", tmp_path)
    assert message in refused("fit", "--config", "fnode/file", *data, *options)
