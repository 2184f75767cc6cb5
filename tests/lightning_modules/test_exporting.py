import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from lightning_modules import FNODE, NeuralFDE, export, load
from solvers import fdeint

TESTS = Path(__file__).parents[1]


def opened(model, tmp_path):
    metadata = export(model, tmp_path / "field.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "field.onnx")
    saved = session.get_modelmeta().custom_metadata_map
    assert {name: json.loads(saved[name]) for name in metadata} == metadata
    return lambda inputs: session.run(None, {"inputs": np.asarray(inputs)})[0], metadata


def randomised(model, **spec):
    """With every part of the field in use, and none of its scalings at 1."""
    torch.manual_seed(0)
    model.build({"names": [["x", "v"], ["u"], []], "degree": 3, "hidden": 0} | spec)
    field = model.field
    inputs = torch.randn(50, len(model.input_names), dtype=torch.float64)
    field.standardise(
        inputs * 3 + torch.tensor([0, 1000, 0, 0])[: inputs.shape[1]], torch.tensor([2.0, 0.5])
    )
    field.set_polynomial(torch.randn_like(field.coefficients) / 10)
    field.switch_network_on(torch.tensor([0.3, 0.7]))
    torch.nn.init.normal_(field.network[-1].weight, std=0.1)
    return model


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


@pytest.mark.parametrize("kind", ["default", "mlp"])
def test_networks_angles_and_offsets_are_the_same_in_onnx_and_numpy(kind, tmp_path):
    model = randomised(
        FNODE(field=kind), terms=[[], [1], [1, 2], [3], [4, 4]], angles=[0], seen=[1, 2, 3, 4]
    )
    inputs = model.field.centre[:3] + torch.randn(7, 3, dtype=torch.float64)
    rates = model.field(inputs).detach()
    np.testing.assert_allclose(opened(model, tmp_path)[0](inputs), rates, atol=1e-12)
    on_arrays = model.flow.rate.on_arrays()(inputs[:, :2].T.numpy(), inputs[:, 2:].T.numpy())
    np.testing.assert_allclose(on_arrays.T, rates, atol=1e-12)


def test_a_fractional_field_has_its_orders_and_the_users_unit_of_time(tmp_path):
    model = randomised(NeuralFDE(order_per_state=True, time_input=True), terms=[[0], [2], [3]])
    model.flow.time_scale.fill_(7.0)
    model.flow.order.set(torch.tensor([0.6, 0.9], dtype=torch.float64))
    model.flow.has_direct.fill_(True)
    model.flow.gain.data.fill_(0.2)
    field, metadata = opened(model, tmp_path)
    assert metadata["inputs"] == ["x", "v", "u", "t"]
    assert metadata["alpha"] == pytest.approx([0.6, 0.9])
    y0, t, direct = (
        np.array([0.5, 1000.0]),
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
    inputs = torch.tensor([[0.5, 1000, 1, 2]], dtype=torch.float64)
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
