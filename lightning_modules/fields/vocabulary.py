"""The wider terms that a search may give one rate: monomials, times shapes of their variables."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_modules.fields.expressions import (
    ONE,
    TIME,
    Expr,
    call,
    nodes,
    operands,
    parameter,
    product,
    substituted,
)
from lightning_modules.fields.library import degree, monomials
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.shapes import INSIDE, Extent, Shape, Span, shapes_of
from lightning_modules.fields.system import Model, Term

# With more variables than this, a shape is multiplied by one of them at most.
FEW_VARIABLES = 2
WAVES = ("sin", "cos", "tan")
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"pow": np.power, "max": np.maximum},
    **{name: getattr(np, name) for name in (*WAVES, "exp", "log", "sqrt", "tanh", "abs", "sign")},
}


def values_of(expr: Expr, known: Mapping[Expr, Any]) -> Any:
    """In NumPy, whose arrays broadcast a grid of constants against the points of a table."""
    if expr.op == "number":
        return expr.value
    if not expr.args:
        return known[expr]
    return FUNCTIONS[expr.op](*[values_of(arg, known) for arg in expr.args])


class Form(NamedTuple):
    """A term, whose constants are the entries of a `block` of its own."""

    expr: Expr
    spans: tuple[Span, ...] = ()
    block: str = ""

    def grid(self) -> np.ndarray:
        """(points, constants), as places in their spans."""
        axes = [np.linspace(0, 1, span.points) for span in self.spans]
        return np.array([*itertools.product(*axes)])

    def values(self, leaves: Mapping[Expr, np.ndarray], places: np.ndarray) -> np.ndarray:
        """For each row of `places`, its values at the points that the `leaves` give."""
        known = dict(leaves)
        for index, span in enumerate(self.spans):
            known[parameter(self.block, index)] = span.value(places[:, index, None])
        found = np.empty((len(places), len(next(iter(leaves.values())))))
        found[:] = values_of(self.expr, known)
        return found

    def constants(self, places: np.ndarray) -> Block:
        ends = np.array([span[:2] for span in self.spans])
        values = [span.value(place) for span, place in zip(self.spans, places, strict=True)]
        return Block.of(values, low=ends.min(1), high=ends.max(1))

    def places(self, model: Model) -> np.ndarray:
        """Of the constants that it has in this model."""
        pairs = zip(self.spans, model.parameters[self.block].values, strict=True)
        return np.array([span.place(value) for span, value in pairs])


class Sum(NamedTuple):
    """A right-hand side: its terms with their coefficients, and the constants inside them."""

    terms: dict[Expr, float]
    blocks: dict[str, Block]
    loss: float
    cost: float


def with_sums(model: Model, sums: Mapping[int, Sum]) -> Model:
    """With these in place of the terms of their rates."""
    terms = {term: value for term, value in model.terms.items() if term.rate not in sums}
    for rate, found in sums.items():
        terms |= {Term(rate, expr): value for expr, value in found.terms.items()}
        for name, block in found.blocks.items():
            model = model.with_block(name, block)
    ordered = sorted(terms, key=lambda term: term.rate)
    return without_unused(model.with_terms({term: terms[term] for term in ordered}))


def without_unused(model: Model) -> Model:
    """Without the constants of terms that it has lost."""
    inside = [name for name in model.parameters.blocks if name.startswith(INSIDE)]
    used = (
        {part.value[0] for part in model.system.parts if part.op == "parameter"} if inside else ()
    )
    for name in inside:
        model = model if name in used else model.with_block(name, None)
    return model


def times(*parts: Expr) -> Expr:
    """Their product as one fraction, with the variables first, so that equal terms are equal."""
    above: list[Expr] = []
    below: list[Expr] = []
    for part in parts:
        top, bottom = part.args if part.op == "div" else (part, ONE)
        above += operands(top, "mul")
        below += operands(bottom, "mul")
    return product(sorted(above, key=_rank)) / product(below)


def _rank(factor: Expr) -> tuple[int, int]:
    kinds = ("state", "control")
    return (kinds.index(factor.op), factor.value) if factor.op in kinds else (len(kinds), 0)


def vocabulary(plain: Sequence[Expr], extents: Mapping[Expr, Extent], name: str = "") -> list[Form]:
    """The `plain` terms, and those made of the variables whose `extents` are given.

    Models that hold the forms of several vocabularies need a different `name` for each.
    """
    variables = [x for x, extent in extents.items() if x != TIME and extent.swing > 0]
    most = 2 if len(variables) <= FEW_VARIABLES else 1
    shapes = [shape for x, extent in extents.items() for shape in shapes_of(x, extent)]
    angles = [x for x in variables if x.op == "state" and extents[x].turns]
    for first, second in itertools.combinations(angles, 2):
        shapes += [Shape(call(function, first - second)) for function in WAVES[:2]]
    found: list[tuple[Expr, tuple[Span, ...]]] = [(expr, ()) for expr in plain]
    for shape in shapes:
        factors = monomials(variables, min(shape.room, most))
        factors += [shape.lead * factor for factor in factors if degree(factor) <= 1]
        usable = (factor for factor in factors if not _cancels(factor, shape.expr))
        found += [(times(factor, shape.expr), shape.spans) for factor in usable]
    fixed = [shape.expr for shape in shapes if not shape.spans]
    found += [(expr, ()) for expr in _products_of_waves(fixed, len(angles))]
    return [
        _with_block(expr, spans, f"{INSIDE} {name}.{index}")
        for index, (expr, spans) in enumerate(dict.fromkeys(found))
    ]


def _cancels(factor: Expr, shape: Expr) -> bool:
    return shape.op == "div" and operands(shape.args[1], "mul")[0] in operands(factor, "mul")


def _products_of_waves(fixed: Sequence[Expr], angles: int) -> list[Expr]:
    """Angles seldom come alone: rotations multiply their sines, and divide them by a radius."""
    waves = [expr for expr in fixed if expr.op in WAVES[:2] and not expr.args[0].args]
    ratios = [expr for expr in fixed if expr.op in ("div", "tan")]
    groups = [*itertools.combinations_with_replacement(waves, 2), *itertools.product(waves, ratios)]
    if angles <= FEW_VARIABLES:
        groups += itertools.combinations_with_replacement(waves, 3)  # type: ignore[arg-type]
    return [times(*group) for group in groups if not _cancels(group[0], group[-1])]


def _with_block(expr: Expr, spans: tuple[Span, ...], block: str) -> Form:
    if not spans:
        return Form(expr)
    leaves = (leaf for leaf in nodes([expr]) if leaf.op == "parameter")
    renamed = {leaf: parameter(block, leaf.value[1]) for leaf in leaves}
    return Form(substituted(expr, renamed), spans, block)
