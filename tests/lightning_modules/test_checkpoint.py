import json
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cli import main
from lightning_modules import load
from lightning_modules.stages.base import Objective

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
TINY = (
    "--config",
    "fnode/cubic2d",
    "--data.trajectories",
    6,
    "--data.validation_trajectories",
    3,
    "--data.test_trajectories",
    3,
)


@pytest.mark.parametrize("name", EXPECTED)
def test_checkpoints_of_each_released_format_predict_as_they_did(name):
    case = EXPECTED[name]
    result = load(FIXTURES / name).simulate(case["y0"], case["t"], case["controls"])
    np.testing.assert_allclose(result, case["y"], rtol=1e-4, atol=1e-5)


@pytest.fixture
def decay(tmp_path):
    """The file that the two `last.ckpt` of format 1 were fitted to."""
    t = np.linspace(0, 4, 60)
    x = 2 * np.exp(-0.7 * t) + 0.002 * np.random.default_rng(0).standard_normal(60)
    pd.DataFrame({"t": t, "x": x}).to_csv(tmp_path / "decay.csv", index=False)
    return tmp_path / "decay.csv"


@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_a_format_1_fit_goes_on_from_its_best_weights(name, fit, decay):
    """The stopped one's latest weights have an error of 0.15, and its best ones of 1.6e-5."""
    last = FIXTURES / f"format-1-last-{name}.ckpt"
    run = fit("--ckpt_path", last, "--data.path", decay, "--trainer.max_epochs", 1)
    ((stage, error, _),) = run.stages()
    assert stage == "given model"
    assert error < 5e-5
    found = load(run.checkpoint).simulate([2.0], [0, 3])[-1, 0]
    assert found == pytest.approx(2 * np.exp(-2.1), rel=3e-3)


def test_a_fit_from_anothers_checkpoint_keeps_what_its_own_data_cannot_tell(
    oscillator, fit, duffing, tmp_path
):
    duffing(1, 9, samples=12, duration=0.5).to_csv(tmp_path / "short.csv", index=False)
    run = fit("--ckpt_path", oscillator.checkpoint, "--data.path", tmp_path / "short.csv")
    assert run.stages()[0][0] == "given model"
    duffing(2, 10).to_csv(tmp_path / "new.csv", index=False)
    assert run.test("--data.path", tmp_path / "new.csv")["test/relative_mse"] < 1e-3


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_that_is_not_ours_is_refused_and_none_of_it_runs(oscillator, refused, tmp_path):
    path, marker = tmp_path / "other.ckpt", tmp_path / "ran"
    good = torch.load(oscillator.checkpoint, weights_only=True)
    foreign = good | {
        "fieldfit": good["fieldfit"] | {"data": {"class_path": "this.Data", "init_args": {}}}
    }
    for content in ({"state_dict": {}}, [1], good | {"extra": Planted(marker)}, foreign):
        torch.save(content, path)
        assert "not a fieldfit checkpoint" in refused("test", "--ckpt_path", path)
    path.write_bytes(oscillator.checkpoint.read_bytes()[:2000])
    assert "damaged" in refused("test", "--ckpt_path", path)
    torch.save(good | {"fieldfit": good["fieldfit"] | {"format": 99}}, path)
    assert "later fieldfit" in refused("test", "--ckpt_path", path)
    assert not marker.exists()
    assert "this" not in sys.modules


def test_a_users_field_class_needs_to_be_named_again(fit, refused, tmp_path, monkeypatch):
    (tmp_path / "own_field.py").write_text("import torch\nclass Affine(torch.nn.Linear): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    run = fit(
        "--config", "fde/sd", "--model.field", "own_field.Affine", "--model.interval", "false"
    )
    del sys.modules["own_field"]
    assert "--model.field own_field.Affine" in refused("test", "--ckpt_path", run.checkpoint)
    assert "own_field" not in sys.modules
    assert run.test("--model.field", "own_field.Affine")["test/relative_mse"] < 1e-8
    assert float(load(run.checkpoint, field="own_field.Affine").alpha) == pytest.approx(
        0.8, abs=1e-3
    )


SPARSE_MLP = (
    *TINY,
    "--data.samples",
    51,
    "--model.field",
    "mlp",
    "--model.width",
    8,
    "--model.epochs",
    3,
    "--model.steps",
    40,
)
CASES = {
    "after an augmentation": ((*TINY, "--data.samples", 71, "--model.threshold", 1e-5), 1),
    "inside Adam": ((*SPARSE_MLP, "--model.augmentations", 0, "--model.finish", "false"), 2),
    "before the finish": (
        ("--config", "fde/ro", "--data.noise", 0.01, "--model.interval", "false"),
        2,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_fit_ends_with_the_weights_of_an_uninterrupted_one(case, fit):
    args, epochs = CASES[case]
    whole = fit(*args, "--trainer.logger", "false")
    cut = fit(*args, "--trainer.logger", "false", "--trainer.max_epochs", epochs)
    resumed = fit("--ckpt_path", cut.checkpoint.with_name("last.ckpt"))
    assert [name for name, *_ in resumed.stages()] == [name for name, *_ in whole.stages()]
    np.testing.assert_array_equal(resumed.weights(), whole.weights())


def poisoned(now, generator, graphed):
    weights = now.model.parameters["network"].values
    return Objective(
        weights,
        lambda vector: (vector.sum() * torch.nan for _ in count()),
        lambda vector: now.model.changed("network", values=vector),
    )


def test_a_loss_that_turns_nan_falls_back_to_the_last_good_state(fit, monkeypatch, capsys):
    monkeypatch.setattr("lightning_modules.callbacks.fourier_node.adam_objective", poisoned)
    run = fit(
        *TINY,
        "--data.samples",
        30,
        "--model.augmentations",
        0,
        "--model.finish",
        "false",
        "--model.steps",
        2,
    )
    assert "turned NaN" in capsys.readouterr().out
    assert not load(run.checkpoint).fitted.networks
    assert np.isfinite(run.weights()).all()


def test_a_solver_that_fails_in_training_falls_back_and_says_so(fit, monkeypatch, capsys):
    def failing(now, generator):
        return Objective(np.zeros(1), lambda vector: iter(()), lambda vector: now.model)

    monkeypatch.setattr("lightning_modules.stages.joint.objective", failing)
    run = fit("--config", "fde/ro", "--model.interval", "false")
    assert "joint stage diverged; going back to the last good state" in capsys.readouterr().out
    assert float(load(run.checkpoint).alpha) == pytest.approx(0.8, abs=1e-4)


@pytest.mark.parametrize("fault", ["weights", "roll-outs"])
def test_a_fit_with_no_good_state_delivers_nothing(fault, refused, monkeypatch, tmp_path):
    if fault == "weights":
        monkeypatch.setattr("lightning_modules.callbacks.fourier_node.adam_objective", poisoned)
    else:
        monkeypatch.setattr(
            "lightning_modules.fitting.study.forecast", lambda _, data, *__: data.states * torch.nan
        )
    plain = ("--config", "paper/mid", "--data.samples", 30, "--model.steps", 2, "--model.epochs", 2)
    message = refused("fit", *TINY, *plain, "--trainer.default_root_dir", tmp_path)
    assert ("diverged" if fault == "weights" else "no model is delivered") in message
    assert not list(tmp_path.rglob("best.ckpt"))
    if fault == "weights":
        assert "NaN" in refused("test", "--ckpt_path", next(tmp_path.rglob("last.ckpt")))


def test_a_save_that_is_cut_short_leaves_the_checkpoints_whole(fit, monkeypatch, tmp_path):
    import shutil

    move, moves = shutil.move, []

    def across_file_systems(source, target):
        moves.append(target)
        if len(moves) < 4:
            return move(source, target)
        Path(target).write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "move", across_file_systems)
    with pytest.raises(SystemExit):
        main(["fit", "--config", "fde/ro", "--trainer.default_root_dir", str(tmp_path)])
    assert sorted(path.name for path in tmp_path.rglob("*.ckpt") if load(path)) == [
        "best.ckpt",
        "last.ckpt",
    ]


def test_a_checkpoint_from_the_middle_of_an_epoch_resumes(fit):
    saver = (
        "--trainer.callbacks",
        "ModelCheckpoint",
        "--trainer.callbacks.every_n_train_steps",
        5,
    )
    args = ("--config", "fde/ro", "--model.interval", "false", *saver, "--trainer.max_steps", 7)
    resumed = fit("--ckpt_path", next(fit(*args).folder.rglob("*step=5.ckpt")))
    assert float(load(resumed.checkpoint).alpha) == pytest.approx(0.8, abs=1e-4)
