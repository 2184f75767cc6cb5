import numpy as np
import pandas as pd
import pytest
import torch
from pymittagleffler import mittag_leffler

from datamodules import InputError
from lightning_modules import FNODE, NeuralFDE, fit, load


@pytest.fixture(scope="module")
def arrays(duffing):
    table = duffing(6, 0)[["t", "x", "v", "u"]].to_numpy().reshape(6, -1, 4).swapaxes(0, 1)
    return table[:, 0, 0], table[..., 1:3], table[..., 3]


def test_arrays_give_the_model_that_a_file_does_and_leave_no_trace(
    arrays, oscillator, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    (t, y, u), copies, random = arrays, [x.copy() for x in arrays], torch.get_rng_state()
    model = fit(t, torch.tensor(y), u, names=["x", "v", "u"])
    assert torch.equal(random, torch.get_rng_state())
    assert model.equation == load(oscillator.checkpoint).equation
    np.testing.assert_allclose(model.simulate(y[0], t, controls=u), y, atol=1e-4)
    assert all(np.array_equal(*pair) for pair in zip(arrays, copies, strict=True))
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_saved_model_opens_in_python_and_in_the_commands(arrays, duffing, tmp_path):
    import cli

    model = fit(*arrays, names=["x", "v", "u"])
    model.save(tmp_path / "model.ckpt")
    assert load(tmp_path / "model.ckpt").equation == model.equation
    duffing(1, 5).to_csv(tmp_path / "new.csv")
    given = ["--ckpt_path", tmp_path / "model.ckpt", "--data.path", tmp_path / "new.csv"]
    cli.main(["test", *map(str, given), "--output", str(tmp_path / "metrics.json")])
    assert '"test/diverged": 0' in (tmp_path / "metrics.json").read_text()


def test_a_dataframe_gives_the_model_that_its_file_does(duffing, oscillator):
    frame = duffing(6, 0)
    model = fit(frame, time="t", states=frame.columns[2:4], controls="u", trajectory="run")
    assert model.equation == load(oscillator.checkpoint).equation
    assert model.equation.splitlines()[1] in repr(model)
    pd.testing.assert_frame_equal(frame, duffing(6, 0))


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2024-03-30", periods=40, freq="2s", tz="Europe/Rome"),
        pd.timedelta_range(0, periods=40, freq="2s", name="since"),
        np.arange(40) * 2.0,
    ],
)
def test_an_index_of_times_is_the_time(index):
    frame = pd.DataFrame({"T (°C)": np.exp(-0.1 * np.arange(40))}, index)
    assert pytest.approx(-0.05, rel=1e-4) == fit(frame, states="T (°C)").linearise([1]).A


def test_a_fitted_model_is_a_start_and_stays_as_it_is(oscillator, table):
    first = load(oscillator.checkpoint)
    before = first.equation
    frame = table(lambda x, v, u: [v, u - 2 * x - 0.4 * v - 0.5 * x**3], 4, 1)
    second = fit(frame, time="t", states=["v", "x"], trajectory="run", model=first)
    assert second.schedule.record[0][0] == "given model"
    assert second.coefficients()["v': x"] == pytest.approx(-2, abs=1e-3)
    assert first.equation == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"time": "t", "states": "z"}, "'z'"),
        ({"time": "t", "state": "x"}, "state is not an option"),
        ({"states": "x"}, "time"),
        ({"time": "t", "states": "x", "controls": np.zeros((121, 2))}, "names of columns"),
        ({"time": "t", "states": "x", "model": FNODE}, r"FNODE\(\)"),
    ],
)
def test_bad_options_for_a_dataframe_are_named(options, cause, duffing):
    with pytest.raises(InputError, match=cause):
        fit(duffing(1, 0), **options)


def test_a_fit_that_fails_warns_and_a_notebook_shows_its_verdict():
    with pytest.warns(UserWarning, match="The fit has failed"):
        model = fit(
            np.arange(200), np.random.default_rng(0).normal(size=200), model=FNODE("linear")
        )
    assert "FNODE: failed" in model._repr_html_()
    assert FNODE()._repr_html_() is None


def test_one_curve_with_memory_at_whole_numbered_times():
    t = np.arange(60)
    model = fit(t, mittag_leffler(-0.3 * t**0.7, 0.7, 1.0).real, model=NeuralFDE(interval=False))
    assert float(model.alpha) == pytest.approx(0.7, abs=1e-3)


@pytest.mark.filterwarnings("ignore:The fit has failed")
@pytest.mark.parametrize("allowed", [True, False])
def test_the_refit_takes_second_order_steps_only_if_they_are_allowed(allowed, arrays, monkeypatch):
    calls = []

    def second_order(now, iterations=12, whole=False):
        calls.append(whole)
        return now.model, 1.0

    monkeypatch.setattr("lightning_modules.callbacks.fourier_node.second_order", second_order)
    short = {"width": 4, "epochs": 1, "steps": 20, "augmentations": 0, "finish": False}
    fit(*arrays, model=FNODE("mlp", hidden=0, second_order=allowed, **short))
    assert {*calls} == ({False, True} if allowed else set())


def test_a_field_on_a_grid():
    t, x = np.linspace(0, 1, 80), np.arange(32) * 2 * np.pi / 32
    y = sum(np.exp(-0.2 * k * k * t)[:, None] * np.sin(k * x + k) for k in (1, 2, 3))
    assert fit(t, y, space={"x": x}).equation == "y' = 0.2*y_xx"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t, y, u: (t, y.swapaxes(0, 1), u), "len\\(t\\) = 121"),
        (lambda t, y, u: (t, y, u[:, :2]), "the controls have the shape"),
        (lambda t, y, u: (t, [y[:, 0], y[:5, 1]]), "pad short"),
        (lambda t, y, u: (t.astype(str), y), "real numbers"),
        (lambda t, y, u: (t * 0, y), "repeats a time"),
        (lambda t, y, u: (t, y, u * np.nan), "is missing"),
    ],
)
def test_bad_arrays_are_refused_by_their_cause(change, cause, arrays):
    with pytest.raises(InputError, match=cause):
        fit(*change(*arrays))
