"""Terms that several rates share with one coefficient, as the species of a reaction do."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_modules.fields.expressions import ZERO, Expr, number, operands, parameter
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import Model, Term
from lightning_modules.fields.vocabulary import without_unused

# The block of their coefficients.
SHARED = "shared"


class Reaction(NamedTuple):
    """Adds  share × coefficient × expr  to each rate that has a share."""

    expr: Expr
    shares: dict[int, float]
    coefficient: float


def _is_shared(summand: Expr) -> bool:
    """Whether it has the form  (share × coefficient) × expr  that `with_reactions` writes."""
    factor = summand.args[0] if summand.op == "mul" else ZERO
    leaf = factor.args[1] if factor.op == "mul" else ZERO
    return leaf.op == "parameter" and leaf.value[0] == SHARED


def reactions_of(model: Model) -> list[Reaction]:
    """Those that several rates share."""
    values = model.parameters[SHARED].values.tolist()
    found: dict[int, Reaction] = {}
    for rate, expr in enumerate(model.system.rates if values else ()):
        for summand in filter(_is_shared, operands(expr, "add")):
            share, leaf = summand.args[0].args
            index = leaf.value[1]
            found.setdefault(index, Reaction(summand.args[1], {}, values[index]))
            found[index].shares[rate] = share.value
    return [*found.values()]


def all_reactions(model: Model) -> list[Reaction]:
    """Also each plain term, as a reaction of one rate."""
    own = [Reaction(term.expr, {term.rate: 1.0}, value) for term, value in model.terms.items()]
    return [*reactions_of(model), *own]


def with_reactions(model: Model, reactions: Sequence[Reaction]) -> Model:
    """In place of its terms and reactions."""
    rates = [
        sum((part for part in operands(rate, "add") if not _is_shared(part)), ZERO)
        for rate in model.system.rates
    ]
    terms: dict[Term, float] = {}
    values: list[float] = []
    for expr, shares, coefficient in reactions:
        for rate, share in shares.items():
            if len(shares) == 1:
                terms[Term(rate, expr)] = terms.get(Term(rate, expr), 0) + share * coefficient
            else:
                factor = Expr("mul", (number(share), parameter(SHARED, len(values))))
                rates[rate] += Expr("mul", (factor, expr))
        values += [coefficient] * (len(shares) > 1)
    model = model.where(rates=tuple(rates)).with_terms(terms)
    return without_unused(model.with_block(SHARED, Block.of(values) if values else None))
