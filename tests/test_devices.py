"""Fits on a GPU, and on an emulated device that finds misplaced tensors without one."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
FEW = ("--data.trajectories", 2, "--data.validation_trajectories", 1, "--data.test_trajectories", 1)
NETWORK = ("--model.field", "mlp", "--model.width", 6, "--model.steps", 25, "--model.epochs", 1)
FIELD = ("--config", "fnode/dr", *FEW, "--data.samples", 12, "--data.points", 16, *NETWORK)


@pytest.fixture(scope="module")
def cases(duffing, columns, tmp_path_factory):
    path = tmp_path_factory.mktemp("devices") / "runs.csv"
    frame = duffing(3, 0, samples=31, duration=2.0)
    frame.x += 1e-2 * np.random.default_rng(0).standard_normal(len(frame))
    frame.loc[7, "v"] = np.nan
    frame.to_csv(path, index=False)
    file = ("--data.path", path, *columns, "--model.interpolation", "cubic")
    return path, [
        ("--config", "fnode/file", *file, "--model.angles", "[0]", "--model.steps", 5),
        ("--config", "node/file", *file, *NETWORK, "--model.steps", 2, "--model.finish", "false"),
        (
            "--config",
            "fde/ro",
            "--data.samples",
            20,
            "--model.steps",
            2,
            "--model.interval",
            "false",
        ),
        (*FIELD, "--model.second_order", "false", "--model.augmentations", 0),
    ]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pretend_gpu", ()),
        pytest.param("several", ("--trainer.accelerator", "cuda"), marks=GPU),
        pytest.param(
            "several", ("--trainer.accelerator", "cuda", "--trainer.strategy", "ddp"), marks=GPU
        ),
    ],
    ids=["emulated", "cuda", "nccl"],
)
def test_results_equal_the_cpus(name, options, cases, program, fit, tmp_path):
    (path, fits), commands = cases, []
    for index, args in enumerate(fits):
        root = tmp_path / str(index)
        saved = ("--ckpt_path", root / "lightning_logs/version_0/checkpoints/best.ckpt")
        commands += [
            ("fit", *args, "--trainer.default_root_dir", root),
            ("test", *saved, "--output", root / "metrics.json"),
        ]
        if index == 0:
            given = ("--data.path", path, "--data.context", 8, "--interval", 0.9)
            commands.append(("predict", *saved, *given, "--output", root / "filled.csv"))
    done = program(name, *((*c, *options) for c in commands), FIELDFIT_CACHE=tmp_path / "cache")
    if name == "pretend_gpu":
        assert done.stdout.rsplit("Waits in a step of matching: ")[-1].startswith("0\n")
    for index, args in enumerate(fits):
        run = fit(*args, "--trainer.logger", "false")
        found = json.loads((tmp_path / str(index) / "metrics.json").read_text())
        assert found["test/rmse"] == pytest.approx(run.test()["test/rmse"], rel=1e-4, abs=1e-7)
        if index == 0:
            filled = pd.read_csv(tmp_path / "0" / "filled.csv")
            pd.testing.assert_frame_equal(filled, run.predict(path, *given[2:]), atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_derivatives_and_solvers_keep_their_precision(precision, fit):
    usual, other = (
        fit(*FIELD, *more, "--trainer.max_epochs", 1)
        for more in ((), ("--trainer.precision", precision))
    )
    assert usual.test("--trainer.precision", precision) == pytest.approx(usual.test(), rel=1e-9)
    np.testing.assert_allclose(usual.weights(), other.weights(), rtol=1e-7, atol=1e-7)
