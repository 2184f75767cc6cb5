"""The candidate terms of a polynomial. A term lists its factors by their place among the inputs."""

import itertools
import math
from collections.abc import Sequence

Term = list[int]

# The highest degree that may approximate. Higher ones extrapolate badly, so must be exact.
USUAL_DEGREE = 3
HIGHEST_DEGREE = 5
MOST_TERMS = 300
MOST_TERMS_OF_HIGH_DEGREE = 130


def monomials(inputs: int, degree: int) -> list[Term]:
    places = range(inputs)
    return [
        list(term)
        for k in range(degree + 1)
        for term in itertools.combinations_with_replacement(places, k)
    ]


def ordinary_terms(inputs: int) -> list[Term]:
    """All monomials up to the highest degree that keeps the library small."""
    for degree in range(HIGHEST_DEGREE, 1, -1):
        most = MOST_TERMS if degree <= USUAL_DEGREE else MOST_TERMS_OF_HIGH_DEGREE
        if math.comb(inputs + degree, degree) <= most:
            return monomials(inputs, degree)
    return monomials(inputs, 1)


def partial_terms(pointwise: int, orders: Sequence[int]) -> list[Term]:
    """Terms of a PDE, whose inputs are `pointwise` values and then derivatives of these orders.

    A term is a monomial of the values, times at most one derivative or two of the first order.
    """
    places = range(pointwise, pointwise + len(orders))
    slopes = [place for place, order in zip(places, orders, strict=True) if order <= 1]
    pairs = [list(pair) for pair in itertools.combinations_with_replacement(slopes, 2)]
    for room in (2, 1, 0):
        terms = monomials(pointwise, room + 1)
        terms += [[*term, place] for place in places for term in monomials(pointwise, room)]
        terms += [[*term, *pair] for pair in pairs for term in monomials(pointwise, room - 1)]
        if len(terms) <= MOST_TERMS:
            break
    return sorted(terms, key=len)


def costs(terms: Sequence[Term]) -> list[float]:
    """What each term counts as when the simplest polynomial is sought."""
    return [1 + 0.25 * max(0, len(term) - 1) for term in terms]
