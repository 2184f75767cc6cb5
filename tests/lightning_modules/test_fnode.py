import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import cont2discrete, dlsim
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_modules import load
from lightning_modules.fields.expressions import operands
from lightning_modules.reporting.equations import name_of

SMALL = (
    "--data.trajectories",
    12,
    "--data.validation_trajectories",
    4,
    "--data.test_trajectories",
    6,
)
QUIET = ("--trainer.logger", "false", "--config", "fnode/file")


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


def terms(model):
    system, found = model.fitted.system, [{} for _ in model.fitted.system.states]
    for (rate, expr), value in model.fitted.terms.items():
        found[rate][" ".join(name_of(factor, system) for factor in operands(expr, "mul"))] = value
    return found


def test_a_polynomial_system_gives_its_own_equation_and_no_network(oscillator):
    model = load(oscillator.checkpoint)
    first, second = terms(model)
    assert first == pytest.approx({"v": 1}, rel=1e-5)
    assert second == pytest.approx({"u": 1, "x": -1, "v": -0.4, "x x x": -0.5}, rel=1e-5)
    assert model.facts["network_share"] == 0


def test_tensorboard_has_the_curves_the_options_and_a_figure(oscillator):
    events = EventAccumulator(str(oscillator.folder)).Reload()
    assert {"loss/least squares", "val/mse", "samples/N", "Fit/log10 of the loss"} <= set(
        events.Tags()["scalars"]
    )
    assert "val/prediction" in events.Tags()["images"]
    assert events.PluginTagToContent("hparams")
    assert (oscillator.folder / "config.yaml").is_file()


def test_augmentation_doubles_the_samples_and_the_error_falls(fit):
    run = fit(
        "--config",
        "fnode/cubic2d",
        *SMALL,
        "--data.samples",
        51,
        "--model.finish",
        "false",
        "--model.threshold",
        1e-6,
    )
    (_, before, _), (name, after, kept), *_ = run.stages()
    assert (name, kept) == ("least squares (N = 101)", True)
    assert after < before / 5
    events = EventAccumulator(str(run.folder)).Reload()
    assert events.Scalars("samples/cutoff K")[1].value > events.Scalars("samples/cutoff K")[0].value
    assert run.test()["test/mse"] < 1e-3


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        (("--data.noise", 0.05), 1e-3),
        (("--data.samples", 200, "--data.random_times", "true", "--data.missing", 0.1), 1e-5),
    ],
    ids=["noise", "random times and empty cells"],
)
def test_imperfect_samples(options, limit, fit):
    assert fit("--config", "fnode/cubic2d", *SMALL, *options).test()["test/mse"] < limit


def test_a_system_that_no_term_expresses_gets_a_network_in_any_units(fit, table, columns, tmp_path):
    def data(runs, seed):
        frame = table(lambda x, v, u: [v, u - x - np.tanh(2 * v + np.sin(2 * x))], runs, seed)
        return frame.assign(t=frame.t * 1e-5, x=frame.x * 1e12, v=frame.v * 1e-12, u=frame.u + 300)

    run = fit(
        *QUIET,
        "--data.path",
        saved(data(20, 0), tmp_path / "a.csv"),
        *columns,
        "--model.threshold",
        1e-7,
    )
    metrics = run.test("--data.path", saved(data(4, 1), tmp_path / "b.csv"))
    assert metrics["test/relative_mse"] < 1e-4
    assert metrics["network_share"] > 0.01


def test_constant_columns_and_a_parameter_for_each_trajectory(fit, tmp_path):
    def data(rates):
        t = np.linspace(0, 2, 40)
        runs = [
            pd.DataFrame({"run": k, "t": t, "x": (1 + k % 3) * np.exp(-r * t), "r": r})
            for k, r in enumerate(rates)
        ]
        return pd.concat(runs).assign(c=7.0, u=0.0)

    options = (
        "--data.time",
        "t",
        "--data.states",
        "[x,c]",
        "--data.controls",
        "[r,u]",
        "--data.trajectory",
        "run",
    )
    run = fit(
        *QUIET, "--data.path", saved(data(np.linspace(0.5, 2, 8)), tmp_path / "a.csv"), *options
    )
    assert run.test("--data.path", saved(data([0.77, 1.3]), tmp_path / "b.csv"))["test/mse"] < 1e-10


def test_a_control_that_is_held_between_samples_is_found_out(fit, tmp_path):
    def data(seed):
        u = np.random.default_rng(seed).standard_normal(400)
        system = cont2discrete(tuple(np.array([[value]]) for value in (-1.0, 2.0, 1.0, 0.0)), 0.2)
        return pd.DataFrame({"x": dlsim(system, u)[1][:, 0], "u": u})

    options = ("--data.dt", 0.2, "--data.states", "[x]", "--data.controls", "[u]")
    run = fit(*QUIET, "--data.path", saved(data(0), tmp_path / "a.csv"), *options)
    assert load(run.checkpoint).structure.degree == 0
    assert run.test("--data.path", saved(data(1), tmp_path / "b.csv"))["test/relative_mse"] < 1e-8


def test_an_unmeasured_state_is_added_and_estimated_from_the_history(
    fit, duffing, columns, tmp_path
):
    run = fit(
        *QUIET,
        "--data.path",
        saved(duffing(8, 0), tmp_path / "a.csv"),
        *columns,
        "--data.states",
        "[x]",
    )
    new = duffing(1, 1)
    assert (
        run.test("--data.path", saved(new, tmp_path / "b.csv"), "--data.context", 20)[
            "test/relative_mse"
        ]
        < 1e-6
    )
    model = load(run.checkpoint)
    np.testing.assert_allclose(
        model.simulate(None, new.t, new.u, history=new.x[:20]), new.x, atol=1e-3
    )
    with pytest.raises(ValueError, match="history"):
        model.simulate([1.0], new.t, new.u)


def test_bands_hold_their_share_of_noisy_samples(fit, duffing, columns, tmp_path):
    def noisy(runs, seed):
        frame = duffing(runs, seed)
        frame[["x", "v"]] += 0.05 * np.random.default_rng(seed).standard_normal((len(frame), 2))
        return frame

    run = fit(*QUIET, "--data.path", saved(noisy(15, 0), tmp_path / "a.csv"), *columns)
    new = noisy(20, 1)
    for context in (1, 30):
        filled = run.predict(
            saved(new, tmp_path / "b.csv"), "--data.context", context, "--interval", 0.9
        )
        inside = new.x.between(filled.x_low, filled.x_high)[filled.x_low.notna()]
        assert len(inside) == 20 * (121 - context)
        assert 0.85 <= inside.mean() <= 0.97


def test_an_angle_that_winds_up_acts_through_its_sine(fit, table, columns, tmp_path):
    frame = table(lambda x, v, u: [v, 3 + u - 2 * np.sin(x) - v], 6, 0)
    run = fit(*QUIET, "--data.path", saved(frame, tmp_path / "a.csv"), *columns)
    assert load(run.checkpoint).structure.angles == (0,)
    new = table(lambda x, v, u: [v, 3 + u - 2 * np.sin(x) - v], 3, 1)
    turned = saved(new.assign(x=new.x + 200 * np.pi), tmp_path / "b.csv")
    assert run.test("--data.path", turned)["test/mse"] < 1e-8


def test_neural_ode_learns_through_the_solver(fit, duffing, columns, tmp_path):
    path = saved(duffing(12, 0), tmp_path / "a.csv")
    options = (
        "--model.field",
        "mlp",
        "--model.epochs",
        3,
        "--model.finish",
        "false",
        "--model.window",
        6,
    )
    run = fit("--config", "node/file", "--data.path", path, *columns, *options)
    new = saved(duffing(6, 1), tmp_path / "b.csv")
    assert run.test("--data.path", new)["test/relative_mse"] < 0.03


def test_a_pde_is_found_and_rolled_out_on_a_finer_grid(fit):
    run = fit("--config", "fnode/dr", *SMALL, "--data.samples", 200, "--data.points", 32)
    assert terms(load(run.checkpoint)) == [
        pytest.approx({"u": 1, "s_xx": 0.01, "s s": 0.01}, rel=1e-3)
    ]
    assert run.test("--data.points", 128)["test/mse"] < 1e-9


def test_a_stiff_pde_stays_finite_on_a_much_finer_grid(fit):
    run = fit("--config", "fnode/ks", *SMALL, "--data.samples", 500, "--data.noise", 0.01)
    metrics = run.test("--data.points", 512, "--data.test_trajectories", 2)
    assert metrics["test/diverged"] == 0
    assert metrics["test/mse"] < 1e-3


def test_a_users_field_in_two_dimensions_is_filled_in_its_own_layout(fit, tmp_path):
    t, random = np.linspace(0, 1, 30), np.random.default_rng(0)

    def save(name, nx, ny, known, turns=1):
        x, y = np.linspace(0, turns * 2 * np.pi, nx + 1), np.arange(ny) * 2 * np.pi / ny
        field = sum(
            random.normal()
            * np.exp(-0.1 * (a * a + b * b) * t)
            * np.cos(a * (x[:, None, None] - t) + b * y[:, None] + random.normal())
            for a in range(4)
            for b in range(-3, 4)
        )
        np.savez(
            tmp_path / name,
            t=t,
            x=x,
            y=y,
            s=np.where(np.arange(30) < known, field, np.nan),
            note=np.arange(3),
        )
        return field

    save("a.npz", 16, 12, 30)
    run = fit(
        *QUIET,
        "--data.path",
        tmp_path / "a.npz",
        "--data.time",
        "t",
        "--data.states",
        "[s]",
        "--data.space",
        "[x,y]",
    )
    truth = save("b.npz", 32, 20, 2, turns=2)
    filled = np.load(run.predict(tmp_path / "b.npz", suffix=".npz"))
    np.testing.assert_allclose(filled["s"], truth, atol=1e-4)
    assert filled["note"].tolist() == [0, 1, 2]


def test_simulate_takes_arrays_tensors_batches_and_functions(oscillator, duffing):
    model, new = load(oscillator.checkpoint), duffing(2, 5)
    states, u = (
        new[names].to_numpy().reshape(2, 121, -1).swapaxes(0, 1) for names in (["x", "v"], ["u"])
    )
    t = new.t[:121].to_numpy()
    np.testing.assert_allclose(model.simulate(states[0], t, u), states, atol=1e-4)
    single = model.simulate(
        torch.tensor(states[0, 0]).float(), torch.tensor(t + 1.7e9), torch.tensor(u[:, 0])
    )
    assert single.dtype == torch.float32
    np.testing.assert_allclose(single, states[:, 0], atol=1e-4)
    constant, function = (
        model.simulate([0, 0], [0, 80], controls) for controls in ([1.5], lambda t: 1.5)
    )
    np.testing.assert_allclose([constant[-1], function[-1]], [[1, 0], [1, 0]], atol=1e-4)


@pytest.mark.parametrize(
    ("force", "noise", "expected"),
    [
        (lambda x: np.sin(x), 0, "sin(x)"),
        (lambda x: np.sin(x), 0.03, "sin(x)"),
        (lambda x: x + 0.8 * np.sin(x), 0, "sin(x)"),
        (lambda x: x + 0.2 * x**3, 0.03, "x^3"),
    ],
)
def test_a_sine_is_told_from_a_cubic_in_a_small_swing(force, noise, expected, table):
    from lightning_modules import fit

    frame = table(lambda x, v, u: [v, u - 2 * force(x) - 0.4 * v], 12, 0)
    t, *y, u = frame[["t", "x", "v", "u"]].to_numpy().reshape(12, -1, 4).T
    y = np.stack(y, -1) + noise * np.random.default_rng(0).standard_normal((*u.shape, 2))
    equation = fit(t[:, 0], y, u, names=["x", "v", "u"]).equation
    assert [term for term in ("sin(x)", "cos", "x^3", "net(") if term in equation] == [expected]


@pytest.mark.parametrize(
    ("friction", "network", "limit"),
    [
        (lambda x, v: 0.6 * np.tanh(4 * v), False, 0.004),
        (lambda x, v: np.tanh(2 * v + np.sin(3 * x)), True, 0.04),
    ],
    ids=["formula", "network"],
)
def test_noisy_samples_of_a_system_that_is_not_polynomial(friction, network, limit, table):
    from lightning_modules import fit

    def arrays(runs, seed):
        frame = table(lambda x, v, u: [v, u - x - friction(x, v)], runs, seed)
        t, *y, u = frame[["t", "x", "v", "u"]].to_numpy().reshape(runs, -1, 4).T
        return t[:, 0], np.stack(y, -1), u

    t, y, u = arrays(16, 0)
    model = fit(t, y + 0.03 * np.random.default_rng(0).standard_normal(y.shape), u)
    assert ("net(" in model.equation) == network
    t, y, u = arrays(4, 1)
    assert np.sqrt(np.mean((model.simulate(y[0], t, controls=u) - y) ** 2)) < limit


def test_a_pdes_midpoints_hold_no_graph_of_their_roll_outs(fit):
    from datamodules import PartialData
    from lightning_modules.callbacks.fourier_node import with_midpoints

    few = ("--data.trajectories", 2, "--data.validation_trajectories", 1, "--data.samples", 20)
    short = ("--config", "paper/fnode", "--model.steps", 2, "--model.epochs", 1)
    model = load(fit("--config", "fnode/dr", *few, *short, "--trainer.max_epochs", 1).checkpoint)
    doubled = with_midpoints(model.fitted, 1, PartialData("dr", 2, samples=20).observed())
    assert doubled.states.shape[1] == 39
    assert not doubled.states.requires_grad


def test_shooting_takes_the_bias_of_smoothing_out_of_a_noisy_pde():
    from lightning_modules import FNODE, fit

    random = np.random.default_rng(0)
    t, x, k = np.linspace(0, 3, 150), np.arange(32) * 2 * np.pi / 32, np.arange(1, 6)
    modes = (random.standard_normal((10, 5, 2)) @ [1, 1j]) * np.exp(
        t[:, None, None] * (-0.3 * k * k - 2j * k)
    )
    y = (modes @ np.exp(1j * k[:, None] * x)).real
    y += 0.1 * random.standard_normal(y.shape)
    errors = []
    for finish in (False, True):
        model = fit(t, y, space={"x": x}, model=FNODE(finish=finish, steps=2, second_order=False))
        found = terms(model)[0]
        errors.append(abs(found["y_xx"] - 0.3) / 0.3 + abs(found["y_x"] + 2) / 2)
    assert errors[1] < min(0.01, errors[0])


def test_shooting_keeps_a_faint_term_that_matching_has_found_in_noise(fit):
    run = fit("--config", "fnode/dr", "--data.noise", 0.05, "--trainer.logger", "false")
    found = load(run.checkpoint).report["parameters"]
    assert found["s': s^2"]["value"] == pytest.approx(0.01, rel=0.1)
