import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from scipy.integrate import solve_ivp

from datamodules import InputError
from lightning_modules import export, load
from lightning_modules.fields import expressions as e
from lightning_modules.fields.evaluator import Evaluator
from solvers import fdeint

TESTS = Path(__file__).parents[1]


def opened(model, tmp_path):
    metadata = export(model, tmp_path / "field.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "field.onnx")
    saved = session.get_modelmeta().custom_metadata_map
    assert {name: json.loads(saved[name]) for name in metadata} == metadata
    return lambda inputs: session.run(None, {"inputs": np.asarray(inputs)})[0], metadata


@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".py"])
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
def test_networks_angles_and_offsets_are_the_same_in_onnx(kind, example, holding, tmp_path):
    model = example(kind)
    inputs = torch.randn(7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    found = opened(holding(model), tmp_path)[0](inputs)
    np.testing.assert_allclose(found, Evaluator(model).rates(inputs), atol=1e-12)


def test_a_fractional_field_has_its_orders_and_the_users_unit_of_time(example, holding, tmp_path):
    model = holding(example("tanh", orders=[0.6, 0.9]), time_input=True)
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
    model = load(fit("--config", "fnode/dr", *few).checkpoint)
    field, metadata = opened(model, tmp_path)
    assert metadata["inputs"] == ["s", "u", "s_xx"]
    assert field([[2.0, 0.3, -10.0]]) == pytest.approx(0.04 + 0.3 - 0.1, rel=1e-3)
    own = imported(model, tmp_path)
    assert own["DERIVATIVES"] == ("s_xx",)
    assert own["rates"](0, 2.0, 0.3, derivatives=-10.0) == pytest.approx(0.24, rel=1e-3)
    assert "Derivative(s(t, x), (x, 2))" in str(model.sympy()[0].rhs)


def imported(model, tmp_path):
    export(model, tmp_path / "model.py")
    return runpy.run_path(tmp_path / "model.py")


def test_the_numpy_file_simulates_a_model_with_every_kind_of_part(plant, holding, tmp_path):
    model, t = holding(plant(degree=1)), np.array([0, 1.0, 3.0])
    own = imported(model, tmp_path)

    def controls(t):
        return [1 - t / 2, 0.7 * (t == 1)]

    y, states = model.simulate([0.4], t, [*map(controls, t)], return_state=True)
    x = own["starts"](0, [9, states[0, 1]], controls)
    for start, end, expected in zip(t, t[1:], y[1:], strict=False):
        x = solve_ivp(own["rates"], (start, end), x, args=(controls,), rtol=1e-9, atol=1e-9).y[
            :, -1
        ]
        x += own["jumps"](end, x, controls)
        np.testing.assert_allclose(own["outputs"](end, x, controls), expected, atol=1e-5)
    assert own["PARAMETERS"] == {"k": 0.8, "c": 0.3, "V": 2.0}
    with pytest.raises(ValueError, match="does not hold"):
        own["rates"](0, x, [1, 0])


def test_all_formats_carry_outputs_delays_jumps_and_starts(plant, holding, tmp_path):
    model, table = holding(plant()), np.random.default_rng(0).normal(size=(5, 6))
    metadata, own = export(model, tmp_path / "f.onnx"), imported(model, tmp_path)
    assert metadata["inputs"] == ["a", "b", "u", "dose", "u(t - 0.37)", "t"]
    assert metadata["results"] == ["rates", "outputs", "jumps", "starts"]
    assert (metadata["outputs"], metadata["delays"]) == (["y"], [["u", 0.37]])
    export(model, tmp_path / "f.pt2")
    session = onnxruntime.InferenceSession(tmp_path / "f.onnx")
    by_torch = torch.export.load(tmp_path / "f.pt2").module()(torch.tensor(table))
    for name, found in zip(metadata["results"], by_torch, strict=True):
        expected = own[name](table[:, 5], table[:, :2], table[:, 2:4], table[:, 4])
        np.testing.assert_allclose(found, expected, atol=1e-12)
        np.testing.assert_allclose(session.run([name], {"inputs": table})[0], expected, atol=1e-12)


def test_every_function_and_bracket_is_the_same_in_each_format(example, holding, tmp_path):
    x, v, u = e.state(0), e.state(1), e.control(0)
    names = ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "abs", "sign")
    first = sum((e.call(name, x) * (k - 3) for k, name in enumerate(names)), x - (v - u))
    second = e.call("min", x, v) / (x * v) / e.call("max", u, e.number(0.5)) - (x + u) ** -v
    model = example().with_terms({}).where(rates=(first, second), outputs=(e.number(-2) ** 2, v))
    table = np.random.default_rng(0).uniform(0.1, 1.4, (6, 3))
    expected, own = Evaluator(model).rates(torch.tensor(table)), imported(holding(model), tmp_path)
    np.testing.assert_allclose(opened(holding(model), tmp_path)[0](table), expected, 1e-11)
    np.testing.assert_allclose(own["rates"](0, table[:, :2], table[:, 2]), expected, 1e-12)
    np.testing.assert_array_equal(own["outputs"](0, table[:, :2], 0)[:, 0], 4)


def test_names_stay_text_in_the_numpy_file(plant, holding, tmp_path):
    names = ("np", 'a"""\nraise SystemExit', "u'\\", "lambda", "T (°C)\r1/0")
    own = imported(holding(plant(names=names)), tmp_path)
    assert (*own["STATES"], *own["CONTROLS"], *own["OUTPUTS"]) == names
    assert own["rates"](0, [1, 2], [0, 0], 0)[1] == -7


def test_a_users_module_is_refused_for_numpy(example, holding, tmp_path):
    model = example("tanh")
    own = model.system.networks[0]._replace(kind="torch.nn.Linear")
    with pytest.raises(InputError, match="torch code"):
        export(holding(model.where(networks=(own,))), tmp_path / "model.py")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused(oscillator, refused, tmp_path):
    given = ("export", "--ckpt_path", oscillator.checkpoint)
    assert "--output" in refused(*given)
    assert ".onnx, .pt2" in refused(*given, "--output", tmp_path / "field.csv")
    assert "also an input" in refused(*given, "--output", oscillator.checkpoint)
    assert not list(tmp_path.iterdir())
