import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import cli
from lightning_modules import load


def on_two_processes(*args):
    command = [sys.executable, cli.__file__, *map(str, args), "--trainer.devices", "2"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    subprocess.run(command, env=environment, check=True, capture_output=True, timeout=200)


@pytest.mark.parametrize("runs", [1, 3])
def test_metrics_equal_those_of_one_process(runs, oscillator, duffing, tmp_path):
    frame = duffing(runs, 3)
    frame.assign(x=frame.x + 0.1 * (frame.run + 1) * frame.t).to_csv(
        tmp_path / "a.csv", index=False
    )
    options = (
        "--ckpt_path",
        oscillator.checkpoint,
        "--data.path",
        tmp_path / "a.csv",
        "--trainer.logger",
        "false",
    )
    on_two_processes("test", *options, "--output", tmp_path / "two.json")
    one = oscillator.test("--data.path", tmp_path / "a.csv")
    assert json.loads((tmp_path / "two.json").read_text()) == pytest.approx(
        one | {"processes": 2}, rel=1e-5
    )


def test_predictions_equal_those_of_one_process(oscillator, duffing, tmp_path):
    duffing(3, 3).to_csv(tmp_path / "a.csv", index=False)
    options = (
        "--ckpt_path",
        oscillator.checkpoint,
        "--data.path",
        tmp_path / "a.csv",
        "--data.context",
        1,
    )
    on_two_processes("predict", *options, "--output", tmp_path / "two.csv")
    one = oscillator.predict(tmp_path / "a.csv", "--data.context", 1)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "two.csv"), one, atol=1e-6)


def test_a_fit_reaches_the_accuracy_of_one_process(tmp_path):
    on_two_processes("fit", "--config", "fde/sd", "--trainer.default_root_dir", tmp_path)
    (checkpoint,) = tmp_path.rglob("best.ckpt")
    assert float(load(checkpoint).alpha) == pytest.approx(0.8, abs=1e-4)
