"""The language of written equations: what it means, what it refuses, and what it prints."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules.errors import InputError
from lightning_modules.fields import expressions as e
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.grammar import statements, text_of
from lightning_modules.fields.language import written
from lightning_modules.fields.system import Model, System
from lightning_modules.reporting.equations import labels, lines

POINT = torch.tensor([[0.7, -1.3, 2.0, 0.5]], dtype=torch.float64)  # x, v, u and t


def blank(*names):
    ones = (1.0,) * len(names)
    shown = tuple(map(e.state, range(len(names))))
    return System(names, ("u",), names, (e.ZERO,) * len(names), shown, ones, ones, ones)


def read(text, names=("x", "v")):
    return written(statements(text_of(text)), blank(*names)).model


def rate(model):
    return float(Evaluator(model).rates(POINT)[0, 0])


@pytest.mark.parametrize(
    ("side", "value"),
    [
        ("-x^2", -0.49),
        ("2^-1**2 * u", 1.0),
        ("1 - x - v", 1.6),
        ("u/x/2", 1 / 0.7),
        ("max(v, -2, -3) + min(x, t)", -0.8),
        ("sqrt(v) + v^0.5 + v^3", -(1.3**3)),
        ("sin(pi*t) + 1e-1 + .5 + 010", 11.6),
        ("lambda * x(t) − 2·u", -3.3),
    ],
)
def test_a_side_has_its_usual_meaning(side, value):
    assert rate(read(f"x' = {side}; v' = 0")) == pytest.approx(value)


def test_statements_come_from_a_file_with_comments_and_odd_names(tmp_path):
    path = tmp_path / "k=1.txt"
    path.write_text("# a tank; with a leak\r\nq = µ*`h; (m)`\n`h; (m)`' = u - q  # m/s\n", "utf-8")
    model = read(str(path), ["h; (m)"])
    assert model.system.names == ("µ",)
    assert float(Evaluator(model).rates(POINT[:, [0, 2]])) == pytest.approx(1.3)


def test_each_net_is_a_function_of_its_own_unless_an_abbreviation_shares_it():
    assert len(read("x' = net(x); v' = net(x)").networks) == 2
    assert len(read("r = net(x); x' = -r; v' = r").networks) == 1


DOUBLING = "; ".join(f"a{k} = a{k + 1}*a{k + 1}" for k in range(60))


@pytest.mark.parametrize(
    ("text", "reason", "marked"),
    [
        ("x' = 2 x; v' = 0", "write products with", None),
        ("x' = (x + ; v' = 0", "missing here", None),
        ("x' = ln(x); v' = 0", "did you mean log", "l"),
        ("x' = x.real; v' = 0", "'.' cannot stand here", "."),
        ("x' = __import__('os'); v' = 0", "cannot stand here", "'"),
        ("x' = [x][0]; v' = 0", r"'\[' cannot stand here", "["),
        ("x' = (x, v); v' = 0", "this is not a number", "("),
        ("x'' = -x; v' = 0", "two states", "'"),
        ("x' = v", "no statement for the measured 'v'", None),
        ("x' = 1; V' = 0", "V differs from it only by case", None),
        ("x' = a; v' = 0; a = b + 1; b = a", "a → b → a", "b"),
        ("x' = 0; v' = 0; x(0) = v; v(0) = x(0)", r"x\(0\) → v\(0\) → x\(0\)", "x"),
        ("x' = 0; x' = 1; v' = 0", "already", "x"),
        ("x' = 0; v' = 0; u' = 1", "u is a control", "u"),
        ("x' = 0; v' = 0; z(0) = 1", "z is no state", "z"),
        ("x' = 0; v' = 0; x += 1", "a jump needs a control", "x"),
        ("x' = 2*v(t - 1); v' = 0", "only a control can be delayed", "v"),
        ("x' = u(t - x); v' = 0", "constant lag", "u"),
        ("x' = sin(x, v); v' = 0", "takes 1 argument", "s"),
        ("x' = 1e999; v' = 0", "this is not a number", "1"),
        (f"x' = {'(' * 99}x{')' * 99}; v' = 0", "nested", "("),
        (f"x' = {'-' * 9999}x; v' = 0", "too many parts", None),
        (f"x' = {'x+' * 9999}x; v' = 0", "too many parts", None),
        (f"x' = a0; v' = 0; {DOUBLING}", "too many parts", None),
        ("x' = " + "1" * 10**6, "the limit is", None),
        ("model.txt", "neither a file nor a statement", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_gets_a_message_that_points_at_it(text, reason, marked):
    with pytest.raises(InputError, match=reason) as refusal:
        read(text)
    if marked:
        *_, shown, mark = str(refusal.value).splitlines()
        assert shown[mark.index("^")] == marked


LEAVES = st.sampled_from([e.state(0), e.state(1), e.control(0), e.TIME]) | st.sampled_from(
    [-2.5, -1, 1, 0.25, 3e-7]
).map(e.number)
TREES = st.recursive(
    LEAVES,
    lambda parts: (
        st.builds(e.call, st.sampled_from(["add", "sub", "mul", "div", "max"]), parts, parts)
        | st.builds(e.call, st.sampled_from(["sin", "abs"]), parts)
        | parts.map(lambda base: base**-2)
    ),
    max_leaves=8,
)


@given(TREES)
def test_what_is_printed_reads_back_as_the_same_rate(tree):
    model = Model(blank("x", "v")).where(rates=(tree, e.ZERO))
    if np.isfinite(rate(model)) and "inf" not in "".join(lines(model)):
        assert rate(read(lines(model))) == pytest.approx(rate(model), rel=1e-6, abs=1e-9)


def test_a_fitted_model_prints_its_parts_and_names_its_numbers(example):
    model = example("tanh")
    assert lines(model) == [
        "x' = v + net(x, v, u)",
        "v' = -1.2*sin(x) - 0.4*(v - 0.3) - 0.2*x^3 + 0.7*cos(x - v)*u + net(x, v, u)",
    ]
    assert labels(model)[:6] == [
        "x': v",
        "v': sin(x)",
        "v': v - 0.3",
        "v': x^3",
        "v': cos(x - v)*u",
        None,
    ]
