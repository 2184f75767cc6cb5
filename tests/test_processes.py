"""Two processes over gloo, on loopback."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import OrdinaryData
from lightning_modules import load

TWO = ("--trainer.devices", 2)
WITNESS = ("--trainer.callbacks", "several.Witness")
FEW = ("--data.validation_trajectories", 3, "--data.test_trajectories", 3)
SPARSE = ("--config", "fnode/cubic2d", "--data.trajectories", 17, *FEW, "--data.samples", 51)
SHORT = ("--model.steps", 20, "--model.epochs", 2)
FITS = {
    "sparse": SPARSE,
    "network": (
        *SPARSE,
        "--data.samples",
        201,
        "--model.field",
        "mlp",
        "--model.width",
        12,
        *SHORT,
    ),
    "pde": ("--config", "fnode/dr", "--data.trajectories", 9, *FEW, "--data.samples", 100),
    "noisy pde": (
        "--config",
        "fnode/dr",
        "--data.trajectories",
        8,
        *FEW,
        "--data.samples",
        60,
        "--data.noise",
        0.03,
        "--trainer.max_epochs",
        2,
    ),
    "fractional": ("--config", "fde/sd", "--data.trajectories", 5),
    "one curve": ("--config", "fde/ro", "--data.trajectories", 1, "--model.interval", "false"),
    "neural ode": (*SPARSE, "--data.samples", 201, "--model", "NeuralODE", *SHORT),
}


def best(root):
    return sorted(root.rglob("best.ckpt"))[-1]


@pytest.fixture(scope="module")
def folder(program, oscillator, duffing, tmp_path_factory):
    """Where two processes have made every fit, from an empty cache, and tested and predicted."""
    root, commands = tmp_path_factory.mktemp("two"), []
    for name, args in (FITS | {"decay": (*SPARSE, "--model.weight_decay", 1)}).items():
        commands.append(("fit", *args, *WITNESS, "--trainer.default_root_dir", root / name))
    for runs in (1, 3):
        frame = duffing(runs, 3)
        frame.x += 0.1 * (frame.run + 1) * frame.t
        frame.to_csv(root / f"{runs}.csv", index=False)
        given = ("--ckpt_path", oscillator.checkpoint, "--data.path", root / f"{runs}.csv")
        commands += [
            ("test", *given, "--output", root / f"{runs}.json", "--trainer.logger", "false"),
            ("predict", *given, "--data.context", 1, "--output", root / f"{runs}-filled.csv"),
        ]
    program("several", *((*command, *TWO) for command in commands), FIELDFIT_CACHE=root / "cache")
    return root


def witnesses(root):
    return [torch.load(root / f"rank{rank}.pt", weights_only=True) for rank in (0, 1)]


@pytest.mark.parametrize("runs", [1, 3])
def test_metrics_and_predictions_equal_those_of_one_process(runs, folder, oscillator):
    path = folder / f"{runs}.csv"
    one = oscillator.test("--data.path", path) | {"processes": 2}
    assert json.loads(path.with_suffix(".json").read_text()) == pytest.approx(one, rel=1e-6)
    pd.testing.assert_frame_equal(
        pd.read_csv(folder / f"{runs}-filled.csv"),
        oscillator.predict(path, "--data.context", 1),
        atol=1e-7,
    )


@pytest.mark.parametrize("name", FITS)
def test_a_fit_has_the_accuracy_of_one_process_and_the_same_weights_in_both(name, folder, fit):
    first, second = witnesses(folder / name)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    run = fit(*FITS[name], "--trainer.logger", "false")
    alone = run.test()["test/relative_mse"]
    run.checkpoint = best(folder / name)
    assert run.test()["test/relative_mse"] < 3 * alone + 1e-9


@pytest.mark.parametrize(("name", "generated"), [("sparse", 23), ("pde", 12)])
def test_generation_and_derivatives_are_divided(name, generated, folder):
    first, second = witnesses(folder / name)
    assert first["solve"] + second["solve"] == generated
    assert min(first["solve"], second["solve"]) >= generated // 2 - 1
    assert 0 < second["smoothed"] <= first["smoothed"] < 1.3 * second["smoothed"]


def test_two_processes_generate_what_one_does(folder, monkeypatch):
    alone = OrdinaryData("cubic2d", 17, 3, 3, samples=51).observed().states
    monkeypatch.setenv("FIELDFIT_CACHE", str(folder / "cache"))
    before = set((folder / "cache").iterdir())
    np.testing.assert_allclose(
        OrdinaryData("cubic2d", 17, 3, 3, samples=51).observed().states, alone
    )
    assert set((folder / "cache").iterdir()) == before


def test_a_run_killed_after_an_augmentation_and_again_later_ends_as_if_it_were_not(
    folder, program, tmp_path
):
    start = SPARSE
    options = (*TWO, "--trainer.default_root_dir", tmp_path)
    for stage in ("least squares (N = 201)", "shooting"):
        kill = ("--trainer.callbacks", "several.Kill", "--trainer.callbacks.stage", stage)
        program(
            "several",
            ("fit", *start, *options, *kill),
            status=-signal.SIGKILL,
            FIELDFIT_CACHE=folder / "cache",
        )
        assert load(best(tmp_path)).fitted.terms
        start = ("--ckpt_path", sorted(tmp_path.rglob("last.ckpt"))[-1])
    program("several", ("fit", *start, *options), FIELDFIT_CACHE=folder / "cache")
    resumed, whole = (
        load(best(root)).fitted.parameters.flat.values for root in (tmp_path, folder / "sparse")
    )
    np.testing.assert_array_equal(resumed, whole)


@pytest.mark.parametrize("rank", [0, 1])
def test_sigterm_to_either_process_stops_both(rank, program, tmp_path):
    stop = ("--trainer.callbacks", "several.Terminate", "--trainer.callbacks.rank", rank)
    stop += ("--trainer.callbacks.stage", "least squares")
    options = (*SPARSE, *TWO, *stop, "--trainer.default_root_dir", tmp_path)
    done = program("several", ("fit", *options), status=128 + signal.SIGTERM)
    assert done.stdout.count("Stopped by SIGTERM") == 1
    assert "Traceback" not in done.stderr
    assert load(next(tmp_path.rglob("last.ckpt"))).fitted.terms


def test_weight_decay_leaves_alone_what_adam_does_not_train(folder):
    decayed, plain = (witnesses(folder / name)[0]["weights"] for name in ("decay", "sparse"))
    torch.testing.assert_close(decayed, plain, rtol=0, atol=0)


def test_bad_input_gets_one_message(program, oscillator, tmp_path):
    (tmp_path / "a.csv").write_text("t,x,u\n0,1,2\n1,2,3\n")
    given = ("--ckpt_path", oscillator.checkpoint, "--data.path", tmp_path / "a.csv")
    message = program("several", ("test", *given, *TWO), status=2).stderr
    assert message.count("fieldfit: error") == 1
    assert "Traceback" not in message


def test_the_slurm_script_runs_on_two_nodes_that_share_no_cache(program, tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "hardware.md").read_text()
    words = re.search(r"^srun fieldfit (.*)", page.replace("\\\n", ""), re.MULTILINE)[1].split()
    words += ["--trainer.accelerator", "cpu", "--trainer.devices", 1, "--data.system", "dr"]
    words += ["--data.trajectories", 8, *FEW, "--data.samples", 100, *WITNESS]
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_PORT": free.getsockname()[1], "SLURM_NODELIST": "127.0.0.1"}
    job |= {"SLURM_JOB_NAME": "fit", "SLURM_NTASKS": 2, "SLURM_NNODES": 2, "SLURM_LOCALID": 0}
    job |= {"SLURM_NTASKS_PER_NODE": 1}

    def node(rank):
        place = {"SLURM_PROCID": rank, "SLURM_NODEID": rank, "FIELDFIT_CACHE": tmp_path / f"{rank}"}
        program("several", (*words, "--trainer.default_root_dir", tmp_path), **job, **place)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(node, (0, 1)))
    first, second = witnesses(tmp_path)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert first["solve"] + second["solve"] == 11
    assert "s_xx" in load(best(tmp_path)).equation
