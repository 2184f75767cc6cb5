import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import yaml

import cli
from lightning_modules import load

ROOT = Path(cli.__file__).parent
TINY = (
    "--data.trajectories",
    3,
    "--data.validation_trajectories",
    2,
    "--data.test_trajectories",
    2,
)


def test_list_and_help_do_not_import_torch():
    code = "import sys, cli; cli.main(['list']); cli.main([]); assert 'torch' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, check=True
    )
    assert all(
        name in done.stdout for name in ("fnode/cubic2d", "fde/ro", "paper/fde", "--ckpt_path")
    )


@pytest.mark.parametrize("name", [name for name in cli.shipped() if not name.endswith("/file")])
def test_every_shipped_config_runs(name, fit):
    family, short = name.split("/")
    if family == "fde" or short == "fde":
        args = [
            "--config",
            "fde/ro",
            "--data.samples",
            30,
            "--model.interval",
            "false",
            "--model.steps",
            2,
        ]
    elif short == "polar-motion":
        args = ["--model.augmentations", 0]
    else:
        args = [
            "--config",
            "fnode/cubic2d" if family == "paper" else name,
            *TINY,
            "--data.samples",
            40,
            "--model.steps",
            2,
        ]
        args += (
            [
                "--data.trajectories",
                1,
                "--data.validation_trajectories",
                1,
                "--data.test_trajectories",
                1,
            ]
            if short == "ns"
            else []
        )
    run = fit(*args, "--config", name, "--trainer.max_epochs", 1, "--trainer.logger", "false")
    metrics = run.test(command="validate")
    assert 0 < metrics["val/mse"] < math.inf
    assert metrics["val/diverged"] == 0
    assert metrics["processes"] == 1


@pytest.fixture
def new(duffing, tmp_path):
    """Two new trajectories, and a file of them in which only the first rows have states."""
    truth = duffing(2, 7)
    frame = truth.assign(note="=1+1", code="007")
    frame.loc[frame.t > 0.12, ["x", "v"]] = np.nan
    frame.to_csv(tmp_path / "new.csv", index=False)
    truth.to_csv(tmp_path / "truth.csv", index=False)
    return truth, tmp_path / "new.csv", tmp_path / "truth.csv"


def test_predict_from_the_checkpoint_alone_in_another_folder(oscillator, new, tmp_path):
    truth, path, _ = new
    (tmp_path / "model.ckpt").write_bytes(oscillator.checkpoint.read_bytes())
    command = [
        sys.executable,
        ROOT / "cli.py",
        "predict",
        "--ckpt_path",
        "model.ckpt",
        "--data.path",
        path.name,
    ]
    subprocess.run([*command, "--output", "out.csv"], cwd=tmp_path, check=True, capture_output=True)
    filled = pd.read_csv(tmp_path / "out.csv", dtype=str)
    np.testing.assert_allclose(filled[["x", "v"]].astype(float), truth[["x", "v"]], atol=1e-4)
    assert filled[["run", "t", "u", "code"]].equals(
        pd.read_csv(path, dtype=str)[["run", "t", "u", "code"]]
    )
    assert set(filled.note) == {"'=1+1"}
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "model.ckpt",
        "new.csv",
        "out.csv",
        "truth.csv",
    ]


def test_the_output_format_follows_its_extension_and_text_stays_text(oscillator, new):
    truth, path, _ = new
    sheet = openpyxl.load_workbook(oscillator.predict(path, suffix=".xlsx")).active
    assert [(cell.value, cell.data_type) for cell in sheet[2][5:]] == [("=1+1", "s"), ("007", "s")]
    assert sheet["B3"].value == pytest.approx(0.05)
    np.testing.assert_allclose(
        pd.read_parquet(oscillator.predict(path, suffix=".parquet")).x, truth.x, atol=1e-4
    )
    np.testing.assert_allclose(
        np.load(oscillator.predict(path, suffix=".npz"))["x"], truth.x, atol=1e-4
    )


def test_no_state_after_the_history_is_looked_at(oscillator, new):
    truth, _, path = new
    honest = oscillator.predict(path, "--data.context", 10)
    truth.loc[truth.t > truth.t[9], ["x", "v"]] = 99.0
    truth.to_csv(path, index=False)
    assert oscillator.predict(path, "--data.context", 10).equals(honest)


def test_other_names_are_mapped_in_order_and_rows_keep_their_order(oscillator, new):
    truth, _, path = new
    shuffled = (
        truth[truth.run == 0]
        .drop(columns="run")
        .set_axis(["time", "p", "q", "f"], axis=1)
        .sample(frac=1, random_state=0)
    )
    shuffled.to_csv(path, index=False)
    names = ("--data.time", "time", "--data.states", "[p,q]", "--data.controls", "[f]")
    np.testing.assert_allclose(
        oscillator.predict(path, *names, "--data.context", 1), shuffled, atol=1e-4
    )


def test_a_horizon_goes_on_in_the_files_own_spelling_and_says_when_it_leaves_the_range(
    fit, tmp_path, capsys
):
    days = pd.date_range("2024-01-01", periods=30).strftime("%d/%m/%Y")
    pd.DataFrame({"day": days, "n": np.exp(np.arange(30) / 20)}).to_csv(
        tmp_path / "a.csv", index=False
    )
    run = fit(
        "--config",
        "fnode/file",
        "--data.path",
        tmp_path / "a.csv",
        "--data.time",
        "day",
        "--data.states",
        "n",
    )
    filled = run.predict(tmp_path / "a.csv", "--horizon", "10 days")
    assert filled.day.iloc[[0, 30, -1]].tolist() == ["01/01/2024", "31/01/2024", "09/02/2024"]
    np.testing.assert_allclose(filled.n, np.exp(np.arange(40) / 20), rtol=1e-5)
    assert "'n' leaves the range" in capsys.readouterr().out


def test_validate_finds_no_error_on_the_true_system(oscillator, new):
    assert oscillator.test("--data.path", new[2], command="validate")["val/mse"] < 1e-8


def test_metrics_are_those_of_the_roll_out_and_skip_the_history(oscillator, new):
    truth, _, path = new
    truth.loc[truth.t > truth.t[4], "x"] += 0.2
    truth.to_csv(path, index=False)
    metrics = oscillator.test("--data.path", path, "--data.context", 5)
    assert [metrics[f"test/{name}"] for name in ("mse", "mae", "diverged")] == pytest.approx(
        [0.02, 0.1, 0], abs=1e-4
    )


def test_a_diverged_trajectory_is_counted_and_never_dropped(fit, tmp_path, refused):
    t = np.linspace(0, 2, 50)
    pd.DataFrame({"t": t, "y": 1 / (3 - t)}).to_csv(tmp_path / "a.csv", index=False)
    run = fit(
        "--config",
        "fnode/file",
        "--data.path",
        tmp_path / "a.csv",
        "--data.time",
        "t",
        "--data.states",
        "y",
    )
    pd.DataFrame({"t": t, "y": 1.0}).to_csv(tmp_path / "b.csv", index=False)
    metrics = run.test("--data.path", tmp_path / "b.csv")
    assert (metrics["test/diverged"], metrics["test/mse"]) == (1, float("inf"))
    args = ("--data.path", tmp_path / "b.csv", "--data.context", 1, "--output", tmp_path / "c.csv")
    assert "diverges at its row 26" in refused("predict", "--ckpt_path", run.checkpoint, *args)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("frobnicate", "not one of"),
        ("fit", "needs --config"),
        ("fit --config fnode/cubic", "Did you mean fnode/cubic2d"),
        ("fit --config fnode/file", "--data.path"),
        (
            "fit --config fnode/file --data.path gone.csv --data.time t --data.states x",
            "gone.csv: there is no such file",
        ),
        (
            "fit --config fnode/file --data.path a.csv --data.dt 1 --data.states x --data.split "
            "[1,1,1]",
            "add up to 1",
        ),
        (
            "fit --config fnode/file --data.path a.csv --data.dt 1 --data.states x --data.rows 5",
            "must be A:B",
        ),
        ("fit --config fnode/cubic2d --data.noise -1", "--data.noise"),
        ("fit --config fnode/cubic2d --model.width 0", "--model.width"),
        ("fit --config fnode/cubic2d --model.loss cubic", "loss"),
        ("fit --config fnode/cubic2d --data.nois 1", "nois"),
        ("fit --config fnode/cubic2d --trainer.max_epochs 0", "max_epochs"),
        ("fit --config fnode/cubic2d --trainer.devices 0", "devices"),
        ("fit --config fde/ro --trainer.devices 2 --trainer.strategy ddp_spawn", "strategy ddp"),
        ("fit --config fde/ro --trainer.precision bf16-true", "float64"),
        ("fit --config fde/ro --data.alpha 1.5", "--data.alpha"),
        ("fit --config fde/ro --model.field nope", "not one of default"),
        ("test", "needs --ckpt_path"),
        ("test --ckpt_path gone.ckpt", "no such checkpoint"),
        ("test --ckpt_path http://localhost/a.ckpt", "URLs are not opened"),
    ],
)
def test_bad_options_get_one_message_and_leave_nothing(
    args, message, refused, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert message in refused(*args.split())
    assert not list(tmp_path.iterdir())


def test_predict_refuses_what_it_cannot_do_and_overwrites_no_input(
    oscillator, new, refused, tmp_path
):
    truth, path, full = new
    before = path.read_bytes()

    def predict(path, *args):
        return refused(
            "predict",
            "--ckpt_path",
            oscillator.checkpoint,
            "--data.path",
            path,
            "--output",
            tmp_path / "out.csv",
            *args,
        )

    assert "also an input" in predict(path, "--output", path)
    assert "must end in" in predict(path, "--output", tmp_path / "out.doc")
    assert "nothing to predict" in predict(full)
    assert "cannot supply the controls" in predict(full, "--horizon", 1)
    assert "the model's states are [x, v]" in predict(path, "--data.states", "[x]")
    truth.assign(u=truth.u.mask(truth.index == 50)).to_csv(full, index=False)
    assert "line 52, column 'u': the control is missing" in predict(full, "--data.context", 1)
    assert path.read_bytes() == before
    assert not (tmp_path / "out.csv").exists()


def test_max_epochs_delivers_the_best_so_far(fit):
    run = fit(
        "--config",
        "fnode/cubic2d",
        *TINY,
        "--data.samples",
        100,
        "--model.field",
        "mlp",
        "--model.steps",
        50,
        "--trainer.max_epochs",
        2,
    )
    assert load(run.checkpoint).fitted.networks
    assert (
        torch.load(run.checkpoint.with_name("last.ckpt"), weights_only=True)["global_step"] == 100
    )


@pytest.mark.parametrize("suffix", [".png", ".svg"])
def test_test_and_predict_draw_a_picture(suffix, oscillator, new, refused):
    from matplotlib.image import imread

    *_, path = new
    tested, predicted = (path.with_name(name + suffix) for name in ("tested", "predicted"))
    oscillator.test("--data.path", path, "--plot", tested)
    oscillator.predict(path, "--data.context", 9, "--interval", 0.9, "--plot", predicted)
    for picture in (tested, predicted):
        if suffix == ".png":
            assert (imread(picture)[..., :3] @ [1, -1, 0] > 0.5).sum() > 500  # the red curves
        else:
            assert "<svg" in picture.read_text()
    assert ".png" in refused("test", "--ckpt_path", oscillator.checkpoint, "--plot", "out.doc")


def test_sigterm_stops_a_fit_with_its_status_and_a_checkpoint_to_go_on_from(program, fit, tmp_path):
    kill = ("--trainer.callbacks", "several.Kill", "--trainer.callbacks.stage", "joint")
    args = (
        "--config",
        "fde/ro",
        "--model.interval",
        "false",
        *kill,
        "--trainer.callbacks.name",
        "SIGTERM",
    )
    done = program("several", ("fit", *args, "--trainer.default_root_dir", tmp_path), status=143)
    assert "last.ckpt" in done.stdout
    resumed = fit("--ckpt_path", next(tmp_path.rglob("last.ckpt")))
    assert float(load(resumed.checkpoint).alpha) == pytest.approx(0.8, abs=1e-4)


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("[NO,on]", ["NO", "on"]),
        ("[Power [kW], flow (l,min)]", ["Power [kW]", "flow (l,min)"]),
        ("[x',y']", ["x'", "y'"]),
        ("[%CO2, T: in, 1.10]", ["%CO2", "T: in", "1.10"]),
        ("""['a,b', "3", 3]""", ["a,b", "3", 3]),
        ("[]", []),
    ],
)
def test_names_in_a_typed_list_stay_as_they_are_typed(typed, names):
    assert yaml.safe_load(cli.names_quoted(typed)) == names


def test_columns_with_units_in_brackets_are_named_in_a_list(fit, duffing, tmp_path):
    duffing(3, 0).rename(columns={"x": "x [m]", "v": "NO"}).to_csv(tmp_path / "runs.csv")
    named = ("--data.time", "t", "--data.trajectory", "run", "--data.controls", "u")
    data = ("--data.path", tmp_path / "runs.csv", "--data.states", "[x [m],NO]", *named)
    run = fit("--config", "fnode/file", *data)
    assert load(run.checkpoint).names.states == ("x [m]", "NO")
    assert run.test()["test/relative_mse"] < 1e-6
