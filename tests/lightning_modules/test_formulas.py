import math

import numpy as np
import pytest
import sympy
from scipy.integrate import solve_ivp

from lightning_modules import FNODE, fit, load
from lightning_modules.fields.expressions import ONE, ZERO, call, parameter, state
from lightning_modules.fields.library import monomials
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.reactions import Reaction, reactions_of, with_reactions
from lightning_modules.fields.shapes import Extent
from lightning_modules.fields.system import Model, System, Term
from lightning_modules.fields.vocabulary import vocabulary, with_sums
from lightning_modules.fitting import judge
from lightning_modules.fitting.plausibility import constant_sums, strays
from lightning_modules.fitting.regression import Regression, Response
from lightning_modules.structure.formulas import best_formula
from lightning_modules.structure.sums import proposed_sums

T = np.linspace(0, 10, 150)
X = state(0)
Y = state(1)
BLANK = Model(System(("x", "y"), (), ("x", "y"), (ZERO, ZERO), (X, Y), (0, 0), (1, 1), (1, 1)))


def solved(rate, starts, t=T, noise=0.0):
    """As (samples, runs, states)."""
    runs = [
        solve_ivp(lambda t, y: rate(*y), t[[0, -1]], y0, "LSODA", t, rtol=1e-11, atol=1e-14).y.T
        for y0 in starts
    ]
    y = np.stack(runs, 1)
    return y + noise * y.std(0) * np.random.default_rng(0).standard_normal(y.shape)


def fitted(y, t=T, **options):
    return fit(t, y, names=[*"xyz"[: y.shape[-1]]], model=FNODE(**options))


def study_of(y, t=T):
    return fitted(y, t, finish=False, field="linear", augmentations=0).study()


def assert_rates(model, expected, tolerance):
    """The same terms and no others, with each number within this share."""
    for line, text in zip(model.report["equations"], expected, strict=True):
        found, wanted = (sympy.sympify(each) for each in (line.split(" = ")[1], text))
        assert len(sympy.Add.make_args(found)) == len(sympy.Add.make_args(wanted)), line
        for point in ({"x": 0.3, "y": 5.0, "z": 1.1}, {"x": 9.0, "y": 0.4, "z": 0.2}):
            parts = [
                sorted(float(part.subs(point | {"t": 0.7})) for part in sympy.Add.make_args(side))
                for side in (found, wanted)
            ]
            assert parts[0] == pytest.approx(parts[1], rel=tolerance), line


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("-1.3*x/(0.7 + x)", 5.0),
        ("0.4 - 0.9*sqrt(x)", 6.0),
        ("0.8*x - 0.35*x*log(x)", 0.5),
        ("0.9 - 0.3*x - 1.4*exp(-0.8*x)", 7.0),
        ("-0.6*x**1.7", 4.0),
        ("1.5 - cos(1.8*x)", 0.2),
        ("-0.7*x + 1.2*sin(3.1*t)", 2.0),
    ],
)
def test_a_function_is_found_with_its_constants(text, start):
    rate = sympy.lambdify(sympy.symbols("t x"), [sympy.sympify(text)])
    y = solve_ivp(lambda t, y: rate(t, *y), (0, 10), [start], "DOP853", T, rtol=1e-12, atol=1e-14).y
    assert_rates(fitted(y.T, hidden=0), [text], 1e-4)


def test_a_noisy_reaction_is_one_term_that_keeps_its_mass(tmp_path):
    def rate(x, y):
        return np.array([-1, 1]) * 0.8 * x / (0.6 + x)

    model = fitted(solved(rate, [[1, 0], [2, 0.5], [4, 0], [6, 1]], noise=0.01))
    assert_rates(model, ["-0.8*x/(0.6 + x)", "0.8*x/(0.6 + x)"], 0.05)
    assert len(model.fitted.parameters.vector) == 2
    model.save(tmp_path / "model.ckpt")
    far = load(tmp_path / "model.ckpt").simulate([30.0, 7.0], 8 * T)
    np.testing.assert_allclose(far.sum(1), 37, rtol=1e-9)
    assert far.min() > -1e-6


def test_a_constant_sum_does_not_leak_into_the_equation_of_one_short_run():
    t = np.arange(25.0)
    y = solved(lambda x, y, z: [-0.4 * x, 0.4 * x - 0.15 * y, 0.15 * y], [[1, 0, 0]], t, 0.004)
    model = fitted(y, t)
    assert_rates(model, ["-0.4*x", "0.4*x - 0.15*y", "0.15*y"], 0.02)
    np.testing.assert_allclose(model.simulate([0.5, 0, 0], t).sum(1), 0.5, rtol=1e-9)


def test_sums_are_constant_only_where_the_data_keep_them():
    dimer = solved(lambda x, y: [-2 * x * x, x * x], [[1, 0], [2, 1], [3, 0]], noise=0.02)
    assert constant_sums(study_of(dimer)).tolist() == [[1, 2]]
    leaky = solved(lambda x, y: [-x, x - 0.02 * y], [[1, 0], [2, 1], [3, 0]], noise=0.02)
    assert len(constant_sums(study_of(leaky))) == 0


def test_a_noisy_swing_gets_one_sine_and_a_noisy_decay_none():
    swing = fitted(solved(lambda x, y: [y, -4 * math.sin(x) - 0.2 * y], [[1.5, 0]], noise=0.02))
    assert_rates(swing, ["y", "-4*sin(x) - 0.2*y"], 0.05)
    decay = fitted(solved(lambda x: [1 - 0.5 * x], [[6.0]], noise=0.03))
    assert_rates(decay, ["1 - 0.5*x"], 0.05)
    assert decay.structure.angles == ()


def test_samples_too_far_apart_for_derivatives():
    def rate(x, y, z):
        return [10 * (y - x), x * (45 - z) - y, x * y - 3 * z]

    t = np.arange(200) * 0.11
    model = fitted(solved(rate, [[1, 2, 30]], t), t, augmentations=0)
    assert_rates(model, ["10*y - 10*x", "45*x - x*z - y", "x*y - 3*z"], 1e-5)


def test_an_exact_polynomial_is_not_searched():
    model = fitted(solved(lambda x, y: [y, -x - 0.3 * y - x**3], [[1, 0], [0, 2], [-2, 1]]))
    assert "formulas" not in [name for name, *_ in model.schedule.record]


def test_a_network_gives_way_to_the_formula_that_it_has_learnt():
    y = solved(lambda x: [1 - 2 * x * x / (1.5 + x * x)], [[0.1], [2.5], [5.0]])
    model = fitted(y, field="mlp", epochs=1, steps=200, width=12, depth=1, finish=False)
    formula = best_formula(model.study(), model.fitted)
    assert not formula.model.networks
    assert len(formula.model.terms) == 2
    assert formula.mean < 1e-16


def test_straying_tells_a_model_that_runs_away_or_below_zero():
    study = study_of(solved(lambda x: [-0.3 * x], [[4.0]], noise=0.01))

    def share(terms):
        return strays(study, study.library.blank.with_terms({Term(0, e): c for e, c in terms}))

    assert share([(X, -0.3)]) == 0
    assert share([(X, -0.5), (X * X, 0.1)]) > 0.2
    assert share([(ONE, -0.4)]) > 0.5


def test_the_response_predicts_the_loss_of_a_changed_rate():
    study = study_of(solved(lambda x, y: [y, -x - 0.3 * y], [[1, 0], [0, 2], [2, 1]]))
    blank = study.library.blank
    model = blank.with_terms({Term(0, Y): 1, Term(1, X): -1, Term(1, Y): -0.31})
    found = study.shooting(model.held(), 48, 800)
    regression = Response(found.of(model)).regression(1)
    columns = regression.effect(np.stack([regression.leaves[X], regression.leaves[Y]]))
    solution = np.linalg.lstsq(columns.T, regression.target)[0]
    assert solution == pytest.approx([-1, -0.3], abs=3e-4)


def test_the_proposer_needs_only_values_and_a_target():
    x = np.linspace(-1, 2, 200)
    regression = Regression({X: x}, lambda values: values, 0.5 * x - 2 * np.tanh(3.3 * x))
    forms = vocabulary(monomials([X], 3), {X: Extent(-1, 2)})
    model = with_sums(BLANK, {1: proposed_sums(forms, regression, 0.3, 1e-16)[0]})
    assert sorted(model.parameters.vector) == pytest.approx([-2, 0.5, 3.3])


def test_the_judge_counts_a_sine_between_two_polynomials_and_a_shared_term_once():
    def cost(*terms):
        return judge.cost(BLANK.with_terms({Term(0, term): 1.0 for term in terms}))

    assert cost(X, X * X) < cost(call("sin", X)) < cost(X, X * X * X)
    term = X / (parameter("half") + X)
    model = BLANK.with_block("half", Block.of([1.0]))
    alone = with_reactions(model, [Reaction(term, {0: -1.0}, 2.0)])
    shared = with_reactions(model, [Reaction(term, {0: -1.0, 1: 1.0}, 2.0)])
    assert reactions_of(shared) == [Reaction(term, {0: -1.0, 1: 1.0}, 2.0)]
    assert judge.cost(shared) - judge.cost(alone) == pytest.approx(0.25)
    assert judge.cost(model) - judge.cost(BLANK) == 1
