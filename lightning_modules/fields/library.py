"""The terms that a search may add to a system, and what a network would see of it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import ZERO, Expr, call, operands, product
from lightning_modules.fields.networks import Network, initialised
from lightning_modules.fields.system import TERMS, Model, Term
from lightning_modules.thresholds import FAR_FROM_ZERO, MOST_CANDIDATES, USUAL_DEGREE


class Scaling(NamedTuple):
    """Of each column of a table, so that no unit matters. A monomial sees it less its `offset`."""

    centre: np.ndarray
    spread: np.ndarray
    reach: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(cls, table: Tensor) -> "Scaling":
        mean = table.mean(0)
        parts = (mean, table.std(0, correction=0), (table - mean).abs().amax(0))
        centre, spread, extent = (part.cpu().numpy() for part in parts)
        constant = spread <= 1e-12 * abs(centre)
        spread = np.where(constant, np.where(centre == 0, 1, abs(centre)), spread)
        # A short transient hardly shows in the deviation, but the network has to cover it.
        reach = np.maximum(spread, extent / 3)
        digit = 10 ** np.floor(np.log10(spread))  # a round offset keeps the equation readable
        offset = (abs(centre) > FAR_FROM_ZERO * reach) * (centre / digit).round() * digit
        return cls(centre, spread, reach, np.where(constant, centre, offset))


def waves(angles: Sequence[Expr]) -> list[Expr]:
    """The sines and cosines of these angles and of their differences."""
    phases = [*angles, *(a - b for a, b in itertools.combinations(angles, 2))]
    return [call(function, phase) for function in ("sin", "cos") for phase in phases]


def monomials(factors: Sequence[Expr], highest: int) -> list[Expr]:
    choices = (itertools.combinations_with_replacement(factors, k) for k in range(highest + 1))
    return [product(choice) for choice in itertools.chain(*choices)]


def ordinary_terms(factors: Sequence[Expr], highest: int = USUAL_DEGREE + 2) -> list[Expr]:
    """All monomials up to the highest degree that keeps the library small."""
    for degree in range(highest, 1, -1):
        most = MOST_CANDIDATES if degree <= USUAL_DEGREE else MOST_CANDIDATES / 3
        if math.comb(len(factors) + degree, degree) <= most:
            return monomials(factors, degree)
    return monomials(factors, 1)


def partial_terms(
    values: Sequence[Expr], slopes: Sequence[Expr], first: Sequence[Expr]
) -> list[Expr]:
    """Monomials of a PDE's pointwise `values`, times one slope or two of the `first` order."""
    pairs = [*itertools.combinations_with_replacement(first, 2)]
    for room in (2, 1, 0):
        terms = monomials(values, room + 1)
        terms += [term * slope for slope in slopes for term in monomials(values, room)]
        terms += [term * a * b for a, b in pairs for term in monomials(values, room - 1)]
        if len(terms) <= MOST_CANDIDATES:
            break
    return sorted(terms, key=degree)


def degree(term: Expr) -> int:
    return len(operands(term, "mul"))


@dataclass(frozen=True, eq=False)
class Library:
    """Attributes:
    blank: The model to add to. A rate that it fixes, as a hidden derivative does, is closed.
    candidates: The terms for each open rate.
    arguments: Of a network.
    probe: A table of typical inputs.
    rate_scale: The typical size of each rate.
    """

    blank: Model
    candidates: tuple[Expr, ...]
    arguments: tuple[Expr, ...]
    probe: Tensor
    rate_scale: np.ndarray

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.array([degree(term) for term in self.candidates], int)

    @cached_property
    def open(self) -> np.ndarray:
        return np.array([rate == ZERO for rate in self.blank.system.rates])

    def suits(self, model: Model) -> bool:
        """Whether it has the states, inputs and outputs that the terms are written in."""
        own, blank = model.system, self.blank.system
        return (own.states, own.inputs, own.outputs) == (blank.states, blank.inputs, blank.outputs)

    def terms(self, highest: int = USUAL_DEGREE) -> list[Term]:
        """All up to this degree. A closed rate takes only a control's direct push."""
        low = [self.candidates[k] for k in np.flatnonzero(self.degrees <= highest)]
        pushes = [e for e in low if (e.args[0] if e.op == "sub" else e).op == "control"]
        return [
            Term(k, e) for k, is_open in enumerate(self.open) for e in (low if is_open else pushes)
        ]

    def values(self, exprs: Sequence[Expr]) -> Tensor:
        """On the probe, as (rows, expressions)."""
        evaluator = Evaluator(self.blank)
        return evaluator.function(exprs)(evaluator.leaves(self.probe)).T

    def units(self, model: Model) -> np.ndarray:
        """For each free parameter, a change that moves its rate by about the rate's own size."""
        terms = model.system.terms
        units = np.ones(len(model.parameters.vector))
        sizes = self.values([term.expr for term in terms]).square().mean(0).sqrt().numpy()
        own = self.rate_scale[[term.rate for term in terms]] / np.where(sizes > 0, sizes, 1)
        units[model.parameters.among_free(TERMS)] = own[model.parameters[TERMS].free]
        return units

    def with_network(
        self, model: Model, kind: str, hidden: Sequence[int], gain: np.ndarray, seed: int
    ) -> Model:
        """`gain` is the size of what the network has to add to each rate."""
        centre, _, reach, _ = Scaling.of(self.values(self.arguments))
        scaling = (tuple(part.tolist()) for part in (centre, reach, gain * self.open))
        network = Network("network", kind, (len(self.arguments), *hidden, len(gain)), *scaling)
        return model.with_network(*initialised(network, seed), self.arguments)


def centred(blank: Model, inputs: Tensor, factors: Sequence[Expr]) -> list[Expr]:
    """Each of the `factors` less its offset on this table."""
    evaluator = Evaluator(blank, inputs.device)
    offsets = Scaling.of(evaluator.function(factors)(evaluator.leaves(inputs)).T).offset
    return [factor - offset for factor, offset in zip(factors, offsets.tolist(), strict=True)]


def probe_of(inputs: Tensor, rows: int = 2**14) -> Tensor:
    """Some of a table's rows, with those at which a column is furthest out."""
    extremes = torch.cat([inputs.argmin(0), inputs.argmax(0)])[: len(inputs) // rows * 1000]
    return torch.cat([inputs[:: 1 + len(inputs) // rows], inputs[extremes]]).cpu()
