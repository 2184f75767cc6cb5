"""Proposes library terms: by matching the derivatives, and from a linearised simulation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lightning_modules.fields.expressions import Expr
from lightning_modules.fields.library import Library, degree
from lightning_modules.fields.system import TERMS, Model, Term
from lightning_modules.fields.vocabulary import without_unused
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit, R, unknowns
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.thresholds import EXACT, MOST_CANDIDATES, ROUNDING, TINY, USUAL_DEGREE
from solvers.subsets import Subset, SubsetSearch

# The most terms that a search takes on, beyond those that it starts with.
MOST_ADDED = 40
# Shares by which a term must cut the matching loss. Each gives a model, from sparse to rich.
PRICES = (1.0, 0.2, 0.04, 0.005)


class Choices:
    """Good sets of each size and degree, from the terms' Gram matrix with the target last."""

    def __init__(
        self, total: np.ndarray, terms: Sequence[Expr], most: int, start: Sequence[int] = ()
    ) -> None:
        search = SubsetSearch(total)
        self.degrees = np.array([degree(term) for term in terms], int)
        self._costs = np.array([*map(judge.term_cost, terms)])
        self._floor = ROUNDING * total[-1, -1]
        self.found: list[Subset] = []
        tiers = {*self.degrees.clip(1, USUAL_DEGREE), self.degrees.max(initial=1)}
        for highest in sorted(tiers) if len(start) <= MOST_ADDED else ():
            least = min((subset.loss for subset in self.found), default=math.inf)
            records = search.records(self.degrees <= highest, min(most, MOST_ADDED))
            self.found += [s for s in records if highest <= USUAL_DEGREE or s.loss < least / EXACT]
        if start:
            self.found += search.records(self.degrees >= 0, min(most, len(start) + 8), start)

    def cost(self, subset: Subset) -> float:
        return float(self._costs[[*subset.columns]].sum())

    def simplest(
        self, price: float, floor: float | None = None, highest: float = math.inf
    ) -> Subset:
        floor = self._floor if floor is None else floor
        allowed = (s for s in self.found if self.degrees[[*s.columns]].max(initial=0) <= highest)
        return min(allowed, key=lambda s: judge.criterion(s.loss, self.cost(s), price, floor))


def with_subsets(library: Library, terms: Sequence[Expr], subsets: Sequence[Subset]) -> Model:
    """One subset of the `terms` for each open rate."""
    rates = zip(np.flatnonzero(library.open).tolist(), subsets, strict=True)
    return library.blank.with_terms(
        {Term(rate, terms[k]): c for rate, s in rates for k, c in zip(*s[:2], strict=True)}
    )


def linear_by_matching(study: OrdinaryStudy, whole: bool = False) -> Model:
    """With every term up to the first degree that is more than rounding."""
    library = study.library
    subsets = []
    terms = [term for term in library.candidates if degree(term) <= 1]
    for total in study.regression(terms, whole)[0][library.open]:
        norms = np.sqrt(total.diagonal() + 1e-300)
        scaled = total / norms / norms[:, None]
        values = np.linalg.pinv(scaled[:-1, :-1], 1e-12, hermitian=True) @ scaled[:-1, -1]
        kept = np.flatnonzero(values**2 > ROUNDING)
        subsets.append(Subset((*kept.tolist(),), (values * norms[-1] / norms[:-1])[kept], 0.0))
    return with_subsets(library, terms, subsets)


def by_matching(study: OrdinaryStudy, whole: bool = False) -> Model:
    """The sparsest polynomial that matches the derivatives and rolls out about as well as any."""
    if study.options["field"] == "linear":
        return linear_by_matching(study, whole)
    library = study.library
    enough = study.options["threshold"]

    def proposals() -> list[Model]:
        totals, rows = study.regression(library.candidates, whole)
        choices = [
            Choices(total, library.candidates, max(2, rows // 4)) for total in totals[library.open]
        ]
        rules = [*((price, math.inf) for price in PRICES), (PRICES[-1], 1)]
        least = math.log(rows) / rows
        sets = ([each.simplest(max(p, least), None, top) for each in choices] for p, top in rules)
        models = (with_subsets(library, library.candidates, subsets) for subsets in sets)
        return sorted({model.system.terms: model for model in models}.values(), key=judge.cost)

    key = ("proposals", library.candidates, study.derivative, study.fill, whole)
    first, *others = proposals() if study.fill else study.remembered(key, proposals)
    best = study.trial(first)
    for model in others:
        if best.score.error <= enough:
            break
        trial = study.trial(model)
        clear = best.score.error > min(TINY, 30 * trial.score.error)
        best = trial if clear and judge.confirms(trial, best) else best
    return best.model


def reselected(
    fit: Fit[R],
    library: Library,
    iterations: int,
    floor: float,
    confirmed: Callable[[Model, Model], bool] = lambda new, old: True,
) -> Fit[R]:
    """Add and drop terms while the linearised problem proposes a change that the judge prefers."""
    for _ in range(5):
        if not math.isfinite(fit.loss):
            break
        price = judge.price(fit)
        propose = _proposer(fit, library, floor)
        for caution in (1, 4):  # where a change fails, a smaller one may still be sound
            if (proposal := propose(caution * price)) is None:
                return fit
            other = proposal.minimised(iterations, tolerance=fit.precision, floor=floor / 100)
            if judge.prefers(other, fit, price, floor) and confirmed(other.model, fit.model):
                break
            if caution > 1 or judge.cost(other.model) <= judge.cost(fit.model):
                return fit
        fit = other
    return fit


def _proposer(fit: Fit[R], library: Library, floor: float) -> Callable[[float], Fit[R] | None]:
    """From a price to the best set of terms under the linearised problem, if that is a change."""
    own = fit.model.terms
    offered = library.terms()
    terms = dict.fromkeys(offered if len(offered) <= MOST_CANDIDATES else (), 0.0) | own
    wide = fit.model.with_terms(terms)
    normal = fit.of(wide).normal()
    (vector, low, high, *_) = unknowns(wide)
    if not (terms and np.isfinite(normal.total).all()):
        return lambda price: None
    # With every coefficient at zero, the residuals are the target of a linear regression.
    mine = wide.parameters.among_free(TERMS)
    shift = np.eye(len(vector) + 1)
    shift[:, -1] = np.append(vector * mine, -1)
    total = shift.T @ normal.total @ shift
    # The other parameters stay in whatever the terms, so they are eliminated.
    others = np.flatnonzero(~mine & (vector > low) & (vector < high))
    kept = np.append(np.flatnonzero(mine), -1)
    norms = np.sqrt(total.diagonal()[others] + 1e-300)[:, None]
    inverse = np.linalg.pinv(total[np.ix_(others, others)] / norms / norms.T, hermitian=True)
    follow = inverse @ (total[np.ix_(others, kept)] / norms) / norms
    reduced = total[np.ix_(kept, kept)] - total[np.ix_(kept, others)] @ follow
    listed = [*terms]
    start = [k for k, term in enumerate(listed) if term in own]
    choices = Choices(reduced, [term.expr for term in listed], fit.count // 4, start)

    def propose(price: float) -> Fit[R] | None:
        best = choices.simplest(price, floor + 1e-14 * reduced[-1, -1])
        if [*best.columns] == start:
            return None
        values = np.zeros(len(listed))
        step = np.zeros_like(vector)
        values[[*best.columns]] = best.coefficients
        step[mine] = values - vector[mine]
        step[others] = follow @ np.append(-values, 1)
        moved = wide.with_vector((vector + step).clip(low, high))
        model = without_unused(moved.with_terms({listed[k]: values[k] for k in best.columns}))
        return replace(fit, model=model, starts=fit.starts - normal.local @ np.append(step, 1))

    return propose
