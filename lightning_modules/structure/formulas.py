"""Finds a short equation among the wider terms: regressions propose, and simulation settles."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from datamodules import ranks
from lightning_modules.fields.expressions import TIME, nodes, state
from lightning_modules.fields.library import centred, degree, monomials
from lightning_modules.fields.shapes import Extent
from lightning_modules.fields.system import Model
from lightning_modules.fields.vocabulary import Form, Sum, vocabulary, with_sums
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.plausibility import extents, strays
from lightning_modules.fitting.regression import Regression, Response
from lightning_modules.structure.contest import (
    EXACTLY,
    FIRST_STEPS,
    MORE_STEPS,
    SERIES_PRICE,
    Contest,
    exact,
    fitted,
    is_noise,
    price_of,
)
from lightning_modules.structure.sharing import with_sharing
from lightning_modules.structure.shooting import WINDOWS, window_lengths
from lightning_modules.structure.sums import proposed_sums, seed_of
from lightning_modules.structure.terms import reselected
from lightning_modules.thresholds import DENSE, HOPELESS, MOST_CANDIDATES, TINY, USUAL_DEGREE

# Samples that the search looks at, and that its finalists are fitted to.
SEARCH_SAMPLES = 800
FINAL_SAMPLES = 2**13
MATCHED_ROWS = 400
# Samples in the shortest window, which forgives any model that matching has proposed.
SHORTEST = 4
PAIR = 2
# A rate's shapes are of this many variables at most, so that the search grows as the states do.
MOST_VARIABLES = 4
# The most rates that are searched, and the most regressions after the opening one of each.
MOST_RATES = 6
MOST_REGRESSIONS = 14
# The most times that each rate is asked in one length of window.
ROUNDS = 3
# Of a regression's best sums, so many are simulated, if they are within so many units of cost.
TRIED = 4
WITHIN = 2.0
FINALISTS = 6
# More terms than this make a rate long. One that holds a function counts as one and a half.
MANY_TERMS = 7
# Noise gives about the same mean square in any window, and no more than this many times as much.
GROWS = 1.5
# The cost of a model that strays all of the time: enough to decide between those that fit alike.
STRAYING = 3.0


def best_formula(study: OrdinaryStudy, start: Model) -> Fit:
    """The shortest description that reaches the noise. `start` may hold a network to replace."""
    search = _Search(study, start)
    rungs = _climb(study, search)
    length = max(rungs)
    if not (is_noise(rungs[length].best) or rungs[length].best.mean < TINY**2):
        # A misfit gives the judge no measure of noise, so the held-out data choose.
        trials = {each: study.trial(rungs[each].best.model) for each in rungs}
        for shorter in sorted(rungs, reverse=True)[1:]:
            length = shorter if judge.confirms(trials[shorter], trials[length]) else length
    contest = rungs[length]
    if is_long(contest.best.model):
        return contest.best
    if is_noise(contest.best) and not exact(contest.best):
        contest = contest.moved(contest.best)
        search.improve(contest, ROUNDS)
    if int(study.observed().lengths.sum()) > 1.5 * SEARCH_SAMPLES:
        more = study.shooting(contest.best.model, length, FINAL_SAMPLES)
        contest = contest.moved(more, FINALISTS)
        if not start.networks:
            contest.invite(start)
    if is_noise(contest.best) and contest.best.mean > TINY and search.few_rates:
        # Monomials may have been too faint, or too quick, for a regression.
        contest.enter(reselected(contest.best, study.library, FIRST_STEPS, 0.0))
    return _most_plausible(study, contest)


def is_long(model: Model) -> bool:
    """Whether some rate has so many terms or functions that it approximates, and states no law."""
    terms = Counter(term.rate for term in model.system.terms)
    shaped = Counter(term.rate for term in model.system.terms if judge.functions_in(term.expr))
    return any(terms[rate] + shaped[rate] / 2 > MANY_TERMS for rate in terms)


def _climb(study: OrdinaryStudy, search: "_Search") -> dict[int, Contest]:
    """For ever longer windows, by their lengths, as far as the best model follows the data."""
    lengths = [length for length in window_lengths(study) if length <= WINDOWS[2]]
    if not (study.structure.noisy or study.structure.hidden):
        lengths = [SHORTEST, *lengths]
    contest = search.opening(lengths[0])
    if lengths[0] == SHORTEST and contest.best.mean > HOPELESS / 10 and search.few_rates:
        coarse = search.from_sample_to_sample()
        contest.invite(coarse.best.model)
        if contest.best.mean > HOPELESS:
            contest = coarse
            lengths = [PAIR, *lengths]
    rungs = {lengths[0]: contest}
    for length, following in itertools.zip_longest(lengths, lengths[1:]):
        longer = None
        if following and is_noise(contest.best):
            longer = search.lengthened(contest, following)
        # A misfit may look like noise, but then it grows with the window.
        if not (longer and is_noise(longer.best) and longer.best.mean < GROWS * contest.best.mean):
            before = contest.best
            if following or not is_noise(before):
                search.improve(contest, ROUNDS if length in (lengths[0], lengths[-1]) else 1)
            longer = longer if contest.best is before else None
        hopeless = length > SHORTEST and is_long(contest.best.model) and not is_noise(contest.best)
        if exact(contest.best) or hopeless or not following:
            break
        longer = longer or search.lengthened(contest, following)
        if not longer.follows(contest):
            break
        rungs[following] = contest = longer
    return rungs


def _most_plausible(study: OrdinaryStudy, contest: Contest) -> Fit:
    finalists = contest.leaders(FINALISTS, STRAYING)
    price = price_of(contest.best)
    if len(finalists) > 1:
        finalists.sort(key=lambda f: contest.worth(f) + price * STRAYING * strays(study, f.model))
    return with_sharing(study, finalists[0])


class _Search:
    def __init__(self, study: OrdinaryStudy, start: Model) -> None:
        self._study = study
        self._start = start
        self._rates: list[int] = np.flatnonzero(study.library.open).tolist()
        self.few_rates = len(self._rates) <= MOST_RATES
        if not self.few_rates:  # those that the start matches worst
            misfit = study.samples().draw(MATCHED_ROWS).misfit(start).square().mean(0).cpu().numpy()
            self._rates.sort(key=lambda k: -misfit[k] / study.library.rate_scale[k] ** 2)
            self._rates = self._rates[: MOST_RATES // 2]
        self._forms = {rate: self._vocabulary(rate) for rate in self._rates}
        self._allowance = MOST_REGRESSIONS

    def _vocabulary(self, rate: int) -> list[Form]:
        """Of the rate's own state, and the variables that matter most to it so far."""
        study = self._study
        known = extents(study)
        own = [term.expr for term in self._start.system.terms if term.rate == rate]
        own = [expr for expr in own if expr in study.library.candidates]
        uses = [leaf for expr in own for leaf in nodes([expr]) if leaf in known]
        # An angle that is known to be one acts through the library's sines and cosines alone.
        angles = [*(study.options["angles"] or ()), *(wrap[0] for wrap in study.structure.wraps)]
        ranked = [leaf for leaf in known if leaf not in map(state, angles)]
        ranked.sort(key=lambda leaf: (leaf != state(rate), -uses.count(leaf)))
        chosen = {leaf: known[leaf] for leaf in known if leaf in ranked[:MOST_VARIABLES]}
        factors = centred(study.library.blank, study.library.probe, [*chosen])
        others = (term for term in study.library.candidates if degree(term) < USUAL_DEGREE)
        plain = [*monomials(factors, USUAL_DEGREE), *others, *own]
        if not study.observed().names.controls:  # controls are what drives a system that has them
            chosen[TIME] = Extent(0.0, float(study.observed().times.max()))
        return vocabulary(plain, chosen, str(rate))

    def opening(self, length: int) -> Contest:
        """Among the start and what Fourier matching proposes, or what mimics a network."""
        study = self._study
        fit = study.shooting(self._start, length, SEARCH_SAMPLES)
        if self._start.networks and math.isfinite(fit.loss):
            response = Response(fit)
            regressions = {rate: response.regression(rate) for rate in self._rates}
            price = price_of(fit)
        else:
            samples = study.samples().draw(MATCHED_ROWS)
            blank = study.library.blank
            regressions = {k: Regression.of_matching(blank, samples, k) for k in self._rates}
            band = min(1.0, float(study.targets().band.max()) / DENSE)
            rows = max(16, min(samples.groups, band * study.samples().groups / 2))
            price = max(0.2, 2 * math.log(rows) / rows)
        usable = {rate: each for rate, each in regressions.items() if each is not None}
        proposals = ranks.candidates(
            lambda rate: self._sums(rate, usable[rate], price, self._start), [*usable]
        )
        found = dict(zip(usable, proposals, strict=True))
        contest = Contest(fit.of(study.library.blank))
        if not self._start.networks:
            contest.enter(fit)
        for factor in (4, 1, 0.25):
            sums = {rate: _cheapest(each, factor * price) for rate, each in found.items()}
            others = study.library.blank if self.few_rates else self._start
            contest.enter(fit.of(with_sums(others, sums)))
        for rate, each in found.items():
            self._try(contest, rate, each, price)
        return contest

    def from_sample_to_sample(self) -> Contest:
        """For samples too far apart for derivatives: a whole polynomial, which is then thinned."""
        library = self._study.library
        fit = self._study.shooting(library.blank, PAIR, SEARCH_SAMPLES)
        for highest in (1, 2):
            terms = library.terms(highest)
            if len(terms) < min(fit.count / 8, MOST_CANDIDATES / 4):
                fit = fitted(
                    fit.of(fit.model.with_terms(dict.fromkeys(terms, 0.0) | fit.model.terms))
                )
        contest = Contest(fit)
        contest.enter(reselected(fit, library, MORE_STEPS, TINY * fit.count))
        return contest

    def lengthened(self, contest: Contest, length: int) -> Contest:
        """With the start as a rival again, since short windows may have hidden its worth."""
        longer = contest.moved(self._study.shooting(contest.best.model, length, SEARCH_SAMPLES))
        if not self._start.networks:
            longer.invite(self._start)
        return longer

    def improve(self, contest: Contest, rounds: int) -> None:
        """Ask of each rate in turn what the simulation lacks, until none has anything to change."""
        asked: dict[int, tuple] = {}
        for rate in self._rates * rounds:
            fit = contest.best
            if not self._allowance or not math.isfinite(fit.loss):
                return
            if asked.get(rate) == fit.model.system.terms or not self._in_doubt(fit, rate):
                continue
            self._allowance -= 1
            if (regression := Response(fit).regression(rate)) is not None:
                price = price_of(fit)
                self._try(contest, rate, self._sums(rate, regression, price, fit.model), price)
            asked[rate] = fit.model.system.terms
            if is_long(fit.model) and contest.best.loss > fit.loss / 2:  # a series, and no law
                self._allowance = max(0, self._allowance - ROUNDS)

    def _in_doubt(self, fit: Fit, rate: int) -> bool:
        """Among many states, only the rates of those that are missed by more than noise are."""
        if len(self._rates) <= MOST_VARIABLES or self._study.structure.hidden:
            return True
        return not is_noise(fit, rate) or any(
            term.rate == rate and degree(term.expr) >= USUAL_DEGREE for term in fit.model.terms
        )

    def _sums(self, rate: int, regression: Regression, price: float, model: Model) -> list[Sum]:
        forms = self._forms[rate]
        floor = EXACTLY * float(regression.target @ regression.target) * 100
        found = proposed_sums(forms, regression, price, floor, [seed_of(forms, model, rate)])
        return [each._replace(loss=each.loss + floor) for each in found]

    def _try(self, contest: Contest, rate: int, found: Sequence[Sum], price: float) -> None:
        worths = [judge.criterion(each.loss, each.cost, price, 0) for each in found[:TRIED]]
        close = [s for s, w in zip(found, worths, strict=False) if w < worths[0] + WITHIN * price]
        others = (_cheapest(found, each) for each in (price / 3, 3 * price, SERIES_PRICE))
        for each in (*close, *others):
            contest.enter(contest.best.of(with_sums(contest.best.model, {rate: each})))


def _cheapest(found: Iterable[Sum], price: float) -> Sum:
    return min(found, key=lambda each: judge.criterion(each.loss, each.cost, price, 0))
