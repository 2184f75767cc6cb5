"""What a command takes from checkpoints, configs and its surroundings, and what it leaves there."""

import json
import os
import re
import signal
import subprocess
import sys
from functools import wraps
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning import Callback, Trainer

import cli
import lightning_modules
from lightning_modules import load

T = np.linspace(0, 2, 60)
DECAY = ("--config", "fnode/file", "--data.time", "t", "--data.states", "x")


def decay(path, rate, name="x"):
    pd.DataFrame({"t": T, name: np.exp(-rate * T)}).to_csv(path, index=False)
    return path


def rate_of(model):
    return -np.log(model.simulate([1.0], [0.0, 0.5])[-1, 0]) / 0.5


def command(*args):
    cli.main(list(map(str, args)))


@pytest.fixture(scope="module")
def slow(fit, tmp_path_factory):
    """x′ = −x, fitted on some rows of its file, with a test file in which x′ = −3 x."""
    folder = tmp_path_factory.mktemp("slow")
    paths = ("--data.path", decay(folder / "a.csv", 1), "--data.rows", "10:")
    run = fit(*DECAY, *paths, "--data.test_path", decay(folder / "held.csv", 3))
    run.path, run.last = folder / "a.csv", run.checkpoint.with_name("last.ckpt")
    return run


@pytest.fixture
def started(monkeypatch):
    """Gives the checkpoint and the data that `fit` hands to Lightning, and stops there."""

    class Started(BaseException):
        pass

    @wraps(Trainer.fit)
    def stop(trainer, model, datamodule, ckpt_path, **_):
        raise Started(ckpt_path, datamodule, model)

    def run(*args):
        with monkeypatch.context() as patch, pytest.raises(Started) as call:
            patch.setattr(Trainer, "fit", stop)
            command("fit", "--ckpt_path", *args)
        return call.value.args

    return run


@pytest.fixture
def slurm(slow, tmp_path, monkeypatch):
    """A job of one task, in a folder where another run has left its checkpoint."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_bytes(slow.last.read_bytes())
    for name, value in {"NTASKS": 1, "JOB_NAME": "fit", "PROCID": 0, "LOCALID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


def test_another_runs_slurm_checkpoint_is_never_loaded(slurm, tmp_path):
    command("fit", *DECAY, "--data.path", decay("b.csv", 2))
    best = next(tmp_path.rglob("best.ckpt"))
    assert rate_of(load(best)) == pytest.approx(2, abs=1e-4)
    command("test", "--ckpt_path", best, "--output", "metrics.json")
    assert json.loads(Path("metrics.json").read_text())["test/mse"] < 1e-10


def test_a_fit_in_python_neither_loads_a_slurm_checkpoint_nor_requeues(slurm):
    handlers = []

    class Watch(Callback):
        def on_train_start(self, *_):
            handlers.append(signal.getsignal(signal.SIGUSR1))

    model = lightning_modules.fit(T, np.exp(-2 * T), callbacks=[Watch()])
    assert rate_of(model) == pytest.approx(2, abs=1e-4)
    assert handlers == [signal.SIG_DFL]


def test_a_moved_file_resumes_with_its_saved_rows(slow, started, tmp_path):
    assert started(slow.last)[0] == slow.last
    resumed, data, _ = started(slow.last, "--data.path", decay(tmp_path / "moved.csv", 1))
    assert (resumed, data.request.rows) == (slow.last, slice(10, None))


@pytest.mark.parametrize("option", [("--data.rows", "null"), ("--data.split", "[0.5,0.5,0]")])
def test_other_samples_of_the_same_file_start_a_new_fit(option, slow, started):
    assert started(slow.last, *option)[0] is None
    assert started(slow.last, "--data.path", slow.path, *option)[0] is None


def test_another_file_starts_a_new_fit_from_the_model_on_all_its_rows(slow, started, tmp_path):
    resumed, data, model = started(slow.last, "--data.path", decay(tmp_path / "b.csv", 2))
    assert (resumed, data.request.rows, data.test_path) == (None, None, None)
    assert rate_of(model) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("column", ["t", "x", "u"])
def test_a_file_changed_in_place_starts_a_new_fit(column, fit, started, duffing, columns, tmp_path):
    path, frame = tmp_path / "runs.csv", duffing(3, 0, samples=30, duration=2)
    frame.to_csv(path, index=False)
    run = fit("--config", "fnode/file", "--data.path", path, *columns, "--trainer.max_epochs", 1)
    last = run.checkpoint.with_name("last.ckpt")
    assert started(last)[0] == last
    frame.loc[40, column] += 0.02
    frame.to_csv(path, index=False)
    assert started(last)[0] is None


def test_a_checkpoint_with_no_fingerprint_is_judged_by_its_options(slow, started, tmp_path):
    saved, old = torch.load(slow.last, weights_only=True), tmp_path / "last.ckpt"
    del saved["callbacks"]["Checkpoints"]
    torch.save(saved, old)
    assert started(old)[0] == old
    assert started(old, "--data.path", slow.path, "--data.context", 3)[0] == old
    assert started(old, "--data.path", decay(tmp_path / "b.csv", 2))[0] is None
    assert started(old, "--data.rows", "20:")[0] is None


def test_generated_data_are_judged_by_their_options(fit, started):
    short = ("--data.samples", 30, "--model.interval", "false", "--trainer.max_epochs", 1)
    last = fit("--config", "fde/sd", *short).checkpoint.with_name("last.ckpt")
    assert started(last)[0] == last
    assert started(last, "--data.alpha", 0.5)[0] is None


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
def test_a_fit_from_a_checkpoint_prints_the_new_files_equation(name, slow, fit, tmp_path, capsys):
    fit("--ckpt_path", slow.last.with_name(name), "--data.path", decay(tmp_path / "b.csv", 2))
    assert re.search(r"^x' = -2\*x$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    "config",
    [
        "data:\n  init_args:\n    path: b.csv",
        "data:\n  path: b.csv",
        "data.path: b.csv",
        "data: data.yaml",
    ],
)
def test_a_path_in_a_config_voids_the_saved_rows_and_test_path(config, slow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.yaml").write_text("init_args:\n  path: b.csv")
    Path("own.yaml").write_text(config)
    decay("b.csv", 2)
    expected = np.mean((np.exp(-T) - np.exp(-2 * T)) ** 2)
    assert slow.test("--config", "own.yaml")["test/mse"] == pytest.approx(expected, rel=1e-3)


def test_a_runs_config_repeats_it_and_may_name_the_checkpoint(slow, fit, tmp_path):
    again = fit("--config", slow.folder / "config.yaml")
    np.testing.assert_array_equal(again.weights(), slow.weights())
    config, output = tmp_path / "test.yaml", tmp_path / "metrics.json"
    config.write_text(f"ckpt_path: {slow.checkpoint}\noutput: {output}")
    command("test", "--config", config)
    assert json.loads(output.read_text()) == slow.test()


@pytest.mark.parametrize(
    ("content", "cause"), [(b"data: [", "not YAML"), (b"a: \xb0C", "UTF-8"), (b"- 1", "must map")]
)
def test_a_bad_config_is_named(content, cause, refused, tmp_path):
    (tmp_path / "bad.yaml").write_bytes(content)
    assert re.search(f"bad.yaml.*{cause}", refused("fit", "--config", tmp_path / "bad.yaml"))


@pytest.mark.parametrize(
    ("header", "states"),
    [("x v", "[v,x]"), ("x v", "[V,X]"), ("x v", "[3,2]"), ("p v", "[v,p]"), ("p q", "[p,q]")],
)
def test_the_models_own_names_match_by_name(header, states, oscillator, duffing, tmp_path):
    truth = duffing(1, 7).set_axis(["run", "t", *header.split(), "u"], axis=1)
    truth.to_csv(tmp_path / "a.csv", index=False)
    filled = oscillator.predict(tmp_path / "a.csv", "--data.states", states, "--data.context", 1)
    pd.testing.assert_frame_equal(filled, truth, atol=1e-4)


def test_arrays_in_a_group_match_by_their_short_names(oscillator, duffing, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, values in duffing(1, 7)[["t", "x", "v", "u"]].items():
            file[f"log/{name}"] = values.to_numpy()
    given = ("--data.path", tmp_path / "a.h5", "--data.states", "[log/v,log/x]")
    assert oscillator.test(*given)["test/mse"] < 1e-8


def test_controls_match_by_name_and_unnamed_columns_by_order(fit, tmp_path):
    a, b = np.cos(3 * T), T**2
    x, y = np.sin(3 * T) / 3, 2 * T**3 / 3
    frame = pd.DataFrame({"t": T, "x": x, "y": y, "a": a, "b": b})
    frame.to_csv(tmp_path / "named.csv", index=False)
    frame.to_csv(tmp_path / "bare.csv", index=False, header=False)
    frame[["t", "y", "x", "b", "a"]].to_csv(tmp_path / "swapped.csv", index=False, header=False)
    start = ("--config", "fnode/file", "--data.time", 0, "--trainer.max_epochs", 1)
    start += ("--data.states", "[1,2]", "--data.controls", "[3,4]", "--model.field", "linear")
    named, bare = (fit(*start, "--data.path", tmp_path / f"{n}.csv") for n in ("named", "bare"))
    assert named.test("--data.controls", "[b,a]")["test/mse"] < 1e-8
    swapped = ("--data.states", "[2,1]", "--data.controls", "[4,3]")
    assert bare.test("--data.path", tmp_path / "swapped.csv", *swapped)["test/mse"] < 1e-8


def test_a_fit_without_a_logger_gets_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text("# mine\ntrainer:\n  logger: false\n")
    for rate in (1, 2):
        command("fit", *DECAY, "--config", "config.yaml", "--data.path", decay("a.csv", rate))
    assert Path("config.yaml").read_text().startswith("# mine")
    for rate in (1, 2):
        run = Path(f"lightning_logs/version_{rate - 1}")
        assert rate_of(load(run / "checkpoints/best.ckpt")) == pytest.approx(rate, abs=1e-4)
        assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["logger"] is False


def test_progress_is_a_line_for_each_stage_unless_there_is_a_terminal(
    slow, tmp_path, capsys, monkeypatch
):
    args = ("--config", slow.folder / "config.yaml", "--trainer.enable_progress_bar", "true")
    command("fit", *args, "--trainer.default_root_dir", tmp_path)
    out, err = capsys.readouterr()
    lines = re.findall(r"^\[\d+ s\] (.*): validation error (\S+)", out, re.MULTILINE)
    assert lines == [(name, f"{error:.2e}") for name, error, _ in slow.stages()]
    assert "\r" not in out + err
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    command("fit", *args, "--trainer.default_root_dir", tmp_path)
    assert "\rEpoch 0" in capsys.readouterr().out


def test_output_is_utf_8_where_the_system_asks_for_cp1252():
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    listed = subprocess.check_output([sys.executable, cli.__file__, "list"], env=variables)
    assert "ρ" in listed.decode("utf-8")


def test_a_greek_name_is_fitted_saved_and_read_again_in_an_ascii_locale(program, tmp_path):
    path = decay(tmp_path / "a.csv", 2, "θ")
    root, config = ("--trainer.default_root_dir", tmp_path), "lightning_logs/version_0/config.yaml"
    typed = "[θ]".encode().decode("ascii", "surrogateescape")  # as such a locale hands it over
    done = program(
        "several",
        ("fit", *DECAY, "--data.path", path, "--data.states", typed, *root),
        ("fit", "--config", tmp_path / config),
        LC_ALL="C",
        PYTHONUTF8=0,
        PYTHONCOERCECLOCALE=0,
    )
    assert len(re.findall(r"θ' = -2\*θ", done.stdout)) == 2
    assert "- θ" in (tmp_path / config).read_text(encoding="utf-8")
