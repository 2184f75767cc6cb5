import numpy as np
import pandas as pd
import pytest
import torch
from pymittagleffler import mittag_leffler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_modules import load
from solvers import fdeint

FILE = ("--trainer.logger", "false", "--config", "fde/file", "--data.time", "t")


def relaxation(t, alpha, rate=1.0):
    return mittag_leffler(-rate * np.asarray(t, float) ** alpha, alpha, 1.0).real


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def relaxing(fit):
    return fit("--config", "fde/ro", "--data.alpha", 0.6)


def test_the_order_and_the_three_tests(relaxing):
    metrics = relaxing.test()
    assert metrics["alpha_low"] < 0.6 < metrics["alpha_high"] < metrics["alpha_low"] + 0.005
    assert metrics["alpha"] == pytest.approx(0.6, abs=1e-4)
    assert (
        max(
            metrics[f"test/{name}_mse"]
            for name in ("reconstruction", "extrapolation", "completion")
        )
        < 1e-9
    )
    assert "joint" in [name for name, *_ in relaxing.stages()]
    tags = EventAccumulator(str(relaxing.folder)).Reload().Tags()
    assert "alpha" in tags["scalars"]
    assert "alpha/profile" in tags["images"]


@pytest.mark.parametrize(
    ("system", "alpha", "field"),
    [("pg", 0.3, "default"), ("rc", 0.99, "default"), ("sd", 0.8, "mlp")],
)
def test_the_order_is_found(system, alpha, field, fit):
    run = fit(
        "--config",
        f"fde/{system}",
        "--data.alpha",
        alpha,
        "--model.field",
        field,
        "--model.interval",
        "false",
    )
    assert float(load(run.checkpoint).alpha) == pytest.approx(alpha, abs=0.002)


def test_an_ordinary_system_shows_no_memory(fit, capsys):
    run = fit("--config", "fde/pg", "--data.alpha", 1, "--data.noise", 0.01)
    assert "show no memory" in capsys.readouterr().out
    assert load(run.checkpoint).alpha == 1


def test_one_noisy_curve_does_not_determine_the_order(fit, capsys):
    facts = load(
        fit(
            "--config",
            "fde/pg",
            "--data.alpha",
            0.5,
            "--data.noise",
            0.01,
            "--data.trajectories",
            1,
        ).checkpoint
    ).facts
    output = capsys.readouterr().out
    assert "do not determine α" in output
    assert "assumes the simplest field" in output
    assert facts["alpha_low"] < 0.5 < facts["alpha_high"]


def test_the_published_recipe_moves_the_order_from_099_towards_the_truth(fit):
    options = ("--config", "paper/fde", "--data.alpha", 0.5)
    run = fit("--config", "fde/rc", *options)
    assert [name for name, *_ in run.stages()] == ["joint"]
    assert 0.5 < float(load(run.checkpoint).alpha) < 0.989


def test_the_joint_stage_alone_finds_the_order(fit):
    alone = ("--model.start", "false", "--model.finish", "false", "--model.interval", "false")
    options = ("--model.field", "mlp", "--model.width", 16, "--model.epochs", 3)
    run = fit("--config", "fde/pg", "--data.alpha", 0.6, "--data.samples", 40, *alone, *options)
    assert float(load(run.checkpoint).alpha) == pytest.approx(0.6, abs=0.05)


def test_the_joint_stage_holds_a_close_start(relaxing):
    scores = {name: score for name, score, _ in relaxing.stages()}
    assert scores["joint"] < 1.1 * scores["start"]


def test_an_origin_that_was_not_sampled_and_times_over_decades(fit, tmp_path):
    t = np.logspace(-2, 4, 50)
    path = saved(
        pd.DataFrame({"t": 5 + t, "y": 1e8 * (1 + 3 * relaxation(t, 0.45, 0.2))}),
        tmp_path / "a.csv",
    )
    run = fit(
        *FILE,
        "--data.path",
        path,
        "--data.states",
        "y",
        "--data.origin",
        5,
        "--model.loss",
        "relative",
    )
    metrics = run.test("--data.path", path)
    assert metrics["alpha"] == pytest.approx(0.45, abs=1e-3)
    assert metrics["test/mean_relative_error"] < 1e-4


def test_an_order_for_each_state_with_ragged_uneven_trajectories(fit, tmp_path):
    random, frames = np.random.default_rng(0), []
    for run, count in enumerate((60, 45, 80, 70)):
        t = np.append(0, np.sort(random.uniform(0, count / 8, count)))
        a, b = random.uniform(-2, 2, 2)
        frames.append(
            pd.DataFrame(
                {"run": run, "t": t, "a": a * relaxation(t, 0.4), "b": b * relaxation(t, 0.9)}
            )
        )
    options = (
        "--data.states",
        "[a,b]",
        "--data.trajectory",
        "run",
        "--model.order_per_state",
        "true",
    )
    facts = load(
        fit(*FILE, "--data.path", saved(pd.concat(frames), tmp_path / "a.csv"), *options).checkpoint
    ).facts
    assert [facts["alpha/a"], facts["alpha/b"]] == pytest.approx([0.4, 0.9], abs=1e-3)
    assert facts["alpha_low/b"] < 0.9 < facts["alpha_high/b"]


def test_a_held_control_with_a_direct_term(fit, tmp_path):
    def data(changes):
        t = np.arange(160) / 8
        u = sum(size * (t >= at) for at, size in changes)
        z = sum(size * (1 - relaxation(np.maximum(t - at, 0), 0.7)) for at, size in changes)
        return pd.DataFrame({"t": t, "y": z + 2 * u, "u": u})

    path = saved(data([(1, 1), (6, -2), (11, 1.5), (17, -1)]), tmp_path / "a.csv")
    run = fit(
        *FILE,
        "--data.path",
        path,
        "--data.states",
        "y",
        "--data.controls",
        "u",
        "--model.interval",
        "false",
    )
    assert load(run.checkpoint).fitted.parameters["direct"].values[0] == pytest.approx(2, abs=1e-2)
    assert (
        run.test("--data.path", saved(data([(3, -0.5), (4, 1)]), tmp_path / "b.csv"))[
            "test/relative_mse"
        ]
        < 1e-5
    )


def test_time_as_an_input(fit, tmp_path):
    t = torch.linspace(0, 5, 80, dtype=torch.float64)
    y = fdeint(lambda t, y: 0.5 * t - y, torch.tensor([2.0, -1.0, 0.5]).double(), t, 0.6, tol=1e-7)
    frame = pd.DataFrame(
        {"run": np.tile(range(3), 80), "t": t.repeat_interleave(3), "y": y.flatten()}
    )
    options = (
        "--data.states",
        "y",
        "--data.trajectory",
        "run",
        "--model.time_input",
        "true",
        "--model.interval",
        "false",
    )
    model = load(fit(*FILE, "--data.path", saved(frame, tmp_path / "a.csv"), *options).checkpoint)
    assert float(model.alpha) == pytest.approx(0.6, abs=1e-3)
    np.testing.assert_allclose(model.simulate([2.0], t), y[:, :1], atol=1e-3)


def test_a_history_goes_into_the_memory(relaxing):
    """The history was driven by a force that the model knows nothing of, and that then stops."""
    model, t = load(relaxing.checkpoint), torch.linspace(0, 10, 201, dtype=torch.float64)
    truth = fdeint(
        lambda t, y: 1 - y + torch.sin(t.clamp(max=torch.pi)) ** 2, t.new_tensor([0.5]), t, 0.6
    )
    predicted = model.simulate(None, t, history=truth[:70])
    torch.testing.assert_close(predicted, truth, atol=3e-3, rtol=0)
    assert (model.simulate(truth[69], t[69:]) - truth[69:]).abs().max() > 0.01
