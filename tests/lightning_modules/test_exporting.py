import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from lightning_modules import FNODE, NeuralFDE, export, load
from lightning_modules.fields.evaluator import Evaluator
from solvers import fdeint

TESTS = Path(__file__).parents[1]


def opened(model, tmp_path):
    metadata = export(model, tmp_path / "field.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "field.onnx")
    saved = session.get_modelmeta().custom_metadata_map
    assert {name: json.loads(saved[name]) for name in metadata} == metadata
    return lambda inputs: session.run(None, {"inputs": np.asarray(inputs)})[0], metadata


def holding(module, model):
    module.restored = model
    return module


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_scipy_solves_the_exported_ode_without_fieldfit(suffix, oscillator, tmp_path):
    import cli

    path = tmp_path / f"field{suffix}"
    cli.main(["export", "--ckpt_path", str(oscillator.checkpoint), "--output", str(path)])
    command = [sys.executable, TESTS / "programs" / "use_export.py", path, "[1, 0.5]"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    own = load(oscillator.checkpoint).simulate([1, 0.5], np.linspace(0, 5, 51), controls=np.sin)
    np.testing.assert_allclose(found["end"], own[-1], atol=1e-6)
    assert found["metadata"]["inputs"] == ["x", "v", "u"]
    assert found["metadata"]["alpha"] == 1
    assert str(TESTS.parent).encode() not in path.read_bytes()


@pytest.mark.parametrize("kind", ["tanh", "silu"])
def test_networks_angles_and_offsets_are_the_same_in_onnx(kind, example, tmp_path):
    model = example(kind)
    inputs = torch.randn(7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    found = opened(holding(FNODE(), model), tmp_path)[0](inputs)
    np.testing.assert_allclose(found, Evaluator(model).rates(inputs), atol=1e-12)


def test_a_fractional_field_has_its_orders_and_the_users_unit_of_time(example, tmp_path):
    model = holding(NeuralFDE(time_input=True), example("tanh", orders=[0.6, 0.9]))
    field, metadata = opened(model, tmp_path)
    assert metadata["inputs"] == ["x", "v", "u", "t"]
    assert metadata["alpha"] == pytest.approx([0.6, 0.9])
    y0, t, direct = (
        np.array([0.5, 1.0]),
        np.linspace(0, 3, 4),
        np.array(metadata["direct"])[:, 0],
    )
    program = torch.export.load(export(model, tmp_path / "f.pt2") and tmp_path / "f.pt2").module()

    def rate(t, z):
        u = t.cos()[None]
        return program(torch.cat([z + torch.tensor(direct) * u, u, t[None]])[None])[0]

    z = fdeint(rate, torch.tensor(y0 - direct), t, metadata["alpha"], tol=1e-8).numpy()
    own = model.simulate(y0, t, controls=np.cos)
    np.testing.assert_allclose(z + direct * np.cos(t)[:, None], own, rtol=1e-5, atol=1e-4)
    inputs = torch.tensor([[0.5, 3, 1, 2]], dtype=torch.float64)
    np.testing.assert_allclose(field(inputs), program(inputs), atol=1e-12)


def test_a_pde_lists_the_inputs_that_it_uses(fit, tmp_path):
    few = ("--data.trajectories", 4, "--data.validation_trajectories", 2, "--data.samples", 200)
    field, metadata = opened(load(fit("--config", "fnode/dr", *few).checkpoint), tmp_path)
    assert metadata["inputs"] == ["s", "u", "s_xx"]
    assert field([[2.0, 0.3, -10.0]]) == pytest.approx(0.04 + 0.3 - 0.1, rel=1e-3)


def test_what_cannot_be_exported_is_refused(oscillator, refused, tmp_path):
    given = ("export", "--ckpt_path", oscillator.checkpoint)
    assert "--output" in refused(*given)
    assert ".onnx, .pt2" in refused(*given, "--output", tmp_path / "field.csv")
    assert "also an input" in refused(*given, "--output", oscillator.checkpoint)
    assert not list(tmp_path.iterdir())
