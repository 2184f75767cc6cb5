"""Whole states, `linearise`, `sympy` and the notebook's display."""

import control
import numpy as np
import pytest
import sympy

from datamodules import InputError
from lightning_modules import notebook
from lightning_modules.fields import expressions as e
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.system import Term

T = np.linspace(0, 6, 61)
CONTROLS = np.stack([np.sin(T), 0.5 * (T == 1)], 1)


def test_a_run_goes_on_from_a_state_that_was_returned(plant, holding):
    model, controls = holding(plant(networks=False)), np.where(T[:, None] > 2, [0.5, 0], CONTROLS)
    y, states = model.simulate([0.4], T, controls, hold=True, return_state=True)
    assert (y.shape, states.shape) == ((61, 1), (61, 2))
    assert model.state_names == ("a", "b")
    np.testing.assert_allclose(y[:, 0], np.tanh(states[:, 1]) + 0.3 * controls[:, 0], atol=1e-7)
    later = model.simulate(None, T[30:], controls[30:], state=states[30], hold=True)
    np.testing.assert_allclose(later, y[30:], atol=1e-7)
    np.testing.assert_array_equal(
        model.simulate(states[30], T[30:], controls[30:], hold=True), later
    )


def test_a_history_tells_the_state_at_its_end(plant, holding):
    model = holding(plant().where(starts=()))
    y, states = model.simulate([[0.4, 0.2], [-1, 0]], T, CONTROLS, return_state=True)
    _, found = model.simulate(None, T, CONTROLS, history=y[:20], return_state=True)
    assert np.isnan(found[:19]).all()
    np.testing.assert_allclose(found[19:], states[19:], atol=1e-5)
    with pytest.raises(InputError, match="history=, or state= with a, b"):
        model.simulate([0.4], T, CONTROLS)


def test_written_starts_serve_unless_the_caller_gives_one(example, holding):
    model = holding(example().where(starts=(Term(0, e.number(2)), Term(1, e.control(0)))))
    plain = holding(example())
    np.testing.assert_allclose(model.simulate(None, T, 0.5), plain.simulate([2, 0.5], T, 0.5))
    np.testing.assert_allclose(model.simulate([1, 0], T, 0.5), plain.simulate([1, 0], T, 0.5))


def test_coefficients_are_in_the_users_units_and_may_be_replaced(example, holding):
    model = holding(example(orders=[0.5]))
    own = model.coefficients()
    assert own["x_state': v"] == pytest.approx(7**-0.5)
    same = model.simulate([1, 0], T[:5], 0.0, parameters=own)
    np.testing.assert_allclose(same, model.simulate([1, 0], T[:5], 0.0))
    still = model.simulate([1, 0], T[:5], 0.0, parameters={"x_state': v": 0, "x_state': t": 0})
    np.testing.assert_allclose(still[:, 0], 1)
    with pytest.raises(InputError, match="no parameter 'k'"):
        model.simulate([1, 0], T, 0.0, parameters={"k": 1})


def of_python_control(linear):
    return control.ss(linear.A, linear.B, linear.C, linear.D)


def test_the_poles_are_those_of_python_controls_own_linearisation(example, holding):
    def rates(t, y, u, _):
        (x, v), (u,) = y, u
        return [v, -1.2 * np.sin(x) - 0.4 * (v - 0.3) - 0.2 * x**3 + 0.7 * np.cos(x - v) * u]

    expected = control.nlsys(rates, states=2, inputs=1).linearize([0.5, 0.2], [0.3])
    found = of_python_control(holding(example()).linearise([0.5, 0.2], controls=0.3))
    np.testing.assert_allclose(np.sort(found.poles()), np.sort(expected.poles()), atol=1e-5)
    np.testing.assert_allclose(found.B, expected.B, atol=1e-5)


def test_a_small_step_and_a_small_dose_move_the_model_as_its_linearisation(plant, holding):
    model, t = holding(plant(networks=False, degree=0)), np.linspace(0, 6, 601)
    rest = [0.5 / 0.8, (0.5 / 0.8) ** (1 / 3)]
    linear = of_python_control(model.linearise(controls=[0.5, 0]))
    level = np.tanh(rest[1]) + 0.15
    for given in (rest, [level]):
        np.testing.assert_allclose(model.linearise(given, [0.5, 0]).A, linear.A, atol=1e-5)
    assert model.linearise(rest, [0.5, 0], pade=0).A.shape == (2, 2)
    kicks = (control.step_response, t >= 1), (control.impulse_response, t == 1)
    for place, (response, shape) in enumerate(kicks):
        controls = [0.5, 0] + 1e-4 * np.outer(shape, np.eye(2)[place])
        moved = (model.simulate(rest, t, controls)[100:, 0] - level) / 1e-4
        np.testing.assert_allclose(response(linear[0, place], t[:501]).outputs, moved, atol=1e-3)


def test_what_has_no_linearisation_is_refused(example, holding):
    with pytest.raises(InputError, match="memory"):
        holding(example(orders=[0.5])).linearise([0, 0], 0)
    with pytest.raises(InputError, match=r"each of \[x, v\]"):
        holding(example()).linearise([0, 0, 0], 0)
    with pytest.raises(InputError, match="no state at rest"):
        holding(example().with_terms({Term(0, e.ONE): 1.0})).linearise()


def test_a_model_without_controls_is_linearised(example, holding):
    model = example().with_terms({Term(0, e.state(1)): 1.0, Term(1, e.state(0)): -4.0})
    linear = holding(model.where(controls=())).linearise([0, 0])
    np.testing.assert_allclose(linear.A, [[0, 1], [-4, 0]])


def test_sympy_has_every_kind_of_statement(plant, holding):
    t, k, lag, c, volume = sympy.symbols("t k lag c V")
    a, b, u, dose, y, jump = (
        sympy.Function(n, real=True) for n in ("a", "b", "u", "dose", "y", "Δa")
    )
    first, second = sympy.Function("first_0"), sympy.Function("second_0")
    expected = {
        a(t).diff(t): u(t - lag) - k * a(t) + first(b(t), t),
        b(t).diff(t): a(t) - b(t) ** 3,
        y(t): sympy.tanh(b(t)) + c * u(t) + second(a(t)),
        a(0): c + b(0) / 2,
        jump(t): dose(t) * (a(t) ** 2 + 1) / volume,
    }
    assert dict(each.args for each in holding(plant()).sympy(symbols=True)) == expected


def test_sympy_evaluates_to_the_models_rates(example, holding):
    import torch

    signals = [sympy.Function(name, real=True)(sympy.Symbol("t")) for name in "xvu"]
    rates = sympy.lambdify(signals, [each.rhs for each in holding(example()).sympy()])
    expected = Evaluator(example()).rates(torch.tensor([0.3, -0.7, 1.1], dtype=torch.float64))
    np.testing.assert_allclose(rates(0.3, -0.7, 1.1), expected, atol=1e-13)
    assert str(holding(example(orders=[0.5])).sympy()[1].lhs) == "Caputo(v_state(t), 0.5)"


def test_a_notebook_shows_names_as_text():
    name = "<script>x</script>"
    parameters = {name: {"value": 0.0, "low": None, "high": 2.0}}
    report = {"verdict": "weak", "error": 0.25, "equations": [f"`{name}`' = 0"], "notes": [name]}
    page = notebook.html("FNODE", report | {"parameters": parameters})
    assert "FNODE: weak</b>, with an error of 0.25" in page
    assert "<td>0</td><td></td><td>2</td>" in page
    assert page.count("&lt;script&gt;") == 3
    assert "<script>" not in page
