"""The optima of written equations, from many first guesses that each climb a ladder of windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datamodules import ranks
from lightning_modules.fields.expressions import call, parameter
from lightning_modules.fields.language import Unknown, line_of
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import NAMED, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.ladder import GROWTH, Rung, climbed
from lightning_modules.fitting.simulation import Simulation, tuned
from lightning_modules.structure.decades import Decades
from lightning_modules.thresholds import HOPELESS, TINY, WHITE

# In a round: the guesses that are drawn for each parameter, and those that are followed in all.
DRAWN, FOLLOWED = 8, 6
# The search ends once so many guesses have led to the best optimum, if that leaves only noise.
AGREEING = 3
# A guess is taken to be right within so many powers of e, so that no parameter runs off.
TRUSTED = 5.0
SIGNS = "signs"


class Optimum(NamedTuple):
    fit: Fit
    level: int

    @property
    def rank(self) -> tuple[bool, int, float]:
        """A fit on longer windows has passed a harder test, unless it has failed it."""
        return not self.fit.mean <= HOPELESS, -self.level, self.fit.mean

    def ties(self, other: "Optimum") -> bool:
        return self.level == other.level and _same_loss(self.fit, other.fit)


def _same_loss(first: Fit, second: Fit) -> bool:
    return abs(first.mean - second.mean) <= first.precision * first.mean + TINY**2


def accurate(fit: Fit) -> Fit:
    """With a solver that is as accurate as its error calls for."""
    if not (isinstance(fit.residual, Simulation) and math.isfinite(fit.loss)):
        return fit
    closer = tuned(fit)
    return closer if math.isfinite(closer.loss) else fit


def downhill(
    fit: Fit, iterations: int = 25, sizes: np.ndarray | None = None, tolerance: float | None = None
) -> Fit:
    """With their expected `sizes`, the named parameters may grow only so much beyond those.

    A rate that the data would like to be infinite, as an overflow's, would make the system stiff.
    """
    named = fit.model.parameters[NAMED]
    if sizes is not None:
        reach = GROWTH * np.maximum(abs(named.values), sizes)
        bounds = {"low": np.maximum(named.low, -reach), "high": np.minimum(named.high, reach)}
        fit = fit.of(fit.model.changed(NAMED, **bounds))
    for _ in range(3):
        fit = fit.minimised(iterations, tolerance=tolerance or fit.precision / 4, damping=1e-4)
        if (closer := accurate(fit)) is fit:
            break
        fit = closer
    return (
        fit if sizes is None else fit.of(fit.model.changed(NAMED, low=named.low, high=named.high))
    )


@dataclass(frozen=True, eq=False)
class Search:
    """Attributes:
    model: The centre of its block `NAMED` holds the user's guesses, with zero for none.
    matching: A rung that needs no simulation, if all states are measured.
    rounds: The most.
    """

    model: Model
    unknowns: tuple[Unknown, ...]
    decades: Decades
    rungs: Sequence[Rung]
    matching: Rung | None
    rounds: int
    seed: int

    @cached_property
    def _logarithmic(self) -> Model:
        """In which no step can change a sign, and one damping suits every parameter."""
        count = len(self.model.system.names)
        named = (parameter(NAMED, k) for k in range(count))
        changes = {p: parameter(SIGNS, k) * call("exp", p) for k, p in enumerate(named)}
        return self.model.rewritten(changes)

    def _by_decades(self, fit: Fit) -> Fit:
        values, free, low, high, *_ = fit.model.parameters[NAMED]
        if not (len(values) and values.all() and math.isfinite(fit.loss)):
            return fit
        signs, logs = np.sign(values), np.log(abs(values))
        ends = np.log(np.sort([signs * low, signs * high], 0).clip(min=1e-300))
        block = Block.of(logs, free, np.fmax(ends[0], logs - 25), np.fmin(ends[1], logs + 25), logs)
        model = Model(self._logarithmic.system, fit.model.parameters).with_block(NAMED, block)
        found = fit.of(model.with_block(SIGNS, Block.of(signs, free=False)))
        for _ in range(2):  # the pull of the guess is against a loss that the first pass lowers
            precision = found.loss / found.noise.effective / TRUSTED**2
            found = found.of(found.model.changed(NAMED, precision=precision))
            found = found.minimised(12, NAMED, tolerance=3e-3, damping=0.1)
        values = (signs * np.exp(found.model.parameters[NAMED].values)).clip(low, high)
        natural = fit.model.with_vector(found.model.parameters.vector).changed(NAMED, values=values)
        return replace(found, model=natural)

    def _improved(self, fit: Fit) -> Fit:
        """Signs may change, but not while hidden starts of short windows leave parameters free."""
        fit = self._by_decades(fit)
        if self.model.system.hides_states and len(fit.starts) > self._longest_windows:
            return fit
        return self._downhill(fit)

    def _downhill(self, fit: Fit) -> Fit:
        return downhill(fit, sizes=self.decades.expected)

    @cached_property
    def _longest_windows(self) -> int:
        return len(self.rungs[-1](self.model, None).starts)

    def _guesses(self, rung: Rung, turn: int) -> list[Fit]:
        """The best that were drawn, and any two, since the best may be too timid."""
        random, named = np.random.default_rng([self.seed, turn]), self.model.parameters[NAMED]
        draws = self.decades.draw(random, DRAWN * (2 + len(named.low)), 0.3 + 0.1 * turn)
        draws[0] = draws[0] if turn else self.decades.middle
        blank, fits = rung(self.model, None), []
        untold = blank.starts == self.model.system.centre[: blank.starts.shape[1]]
        for index, draw in enumerate(draws):
            sizes, states, functions = np.split(draw, self.decades.parts)
            flipped = random.random(len(sizes)) < 0.3 * (turn > 1 and index % 2)
            values = np.where(flipped ^ (named.centre < 0), -sizes, sizes)
            values = np.where((named.centre != 0) & (index % 4 == 0), named.centre, values)
            model = self.model.changed(NAMED, values=_inside(values, named, random))
            for unknown, size in zip(self.unknowns, functions, strict=True):
                line = np.eye(len(unknown.args) + 1)[0] * size / 10
                model = model.changed(line_of(unknown.name), values=line)
            # A hidden level has its size, and a hidden velocity may be zero.
            states = states * (random.random(len(states)) < 0.7)
            starts = np.where(untold, states[: untold.shape[1]], blank.starts)
            fits.append(replace(blank, model=model, starts=starts))
        finite = [fit for fit in fits if math.isfinite(fit.loss)]
        drawn, rest = finite[:2], finite[2:]
        return drawn + sorted(rest, key=lambda fit: fit.loss)[: FOLLOWED - 2]

    def _near_to(self, best: Fit, turn: int) -> list[Fit]:
        """With a few parameters changed, such as a threshold that no sample has reached."""
        random, named = np.random.default_rng([self.seed, turn]), best.model.parameters[NAMED]
        fits = []
        for _ in range(DRAWN * FOLLOWED):
            changed = random.random(len(named.values)) < 0.4
            factors = np.exp(changed * random.standard_normal(len(changed)))
            values = np.where(changed & (named.centre >= 0), abs(named.values), named.values)
            fits.append(
                best.of(best.model.changed(NAMED, values=_inside(values * factors, named, random)))
            )
        return [fit for fit in fits if math.isfinite(fit.loss)][:FOLLOWED]

    @staticmethod
    def _varies(turn: int, best: Optimum | None) -> bool:
        """Whether this round begins near the best, whose finding again is then no evidence."""
        return turn > 2 and turn % 2 == 1 and best is not None and best.fit.mean <= HOPELESS

    def _round(self, turn: int, best: Optimum | None) -> list[Optimum]:
        """Short windows can mislead, so some rounds begin higher. Later ones also vary the best."""
        level = (0, len(self.rungs) - 1, min(1, len(self.rungs) - 1))[turn % 3]
        if turn == 0 and self.matching:
            level, guesses = -1, self._guesses(self.matching, turn)
        elif best and self._varies(turn, best):
            level, guesses = best.level, self._near_to(best.fit, turn)
        else:
            guesses = self._guesses(self.rungs[level], turn)

        def followed(guess: Fit) -> tuple[np.ndarray, np.ndarray]:
            fit = self._improved(guess)
            return fit.model.parameters.vector, fit.starts

        found = zip(guesses, ranks.candidates(followed, guesses), strict=True)
        fits = (replace(fit, model=fit.model.with_vector(v), starts=s) for fit, (v, s) in found)
        return [Optimum(accurate(fit), level) for fit in fits]

    def optima(self) -> list[Optimum]:
        """The best first. Of those that tie for that, the one nearest to the expected sizes."""
        found: list[Optimum] = []
        begun: list[tuple[Optimum, Optimum]] = []  # where each climb began, and where it ended
        if not len(self.model.parameters.vector):
            fit = downhill(self.rungs[0](self.model, None))
            return [Optimum(*climbed(self.rungs, fit, downhill))] * math.isfinite(fit.loss)
        for turn in range(self.rounds):
            leader = min(found, key=lambda optimum: optimum.rank, default=None)
            for first in sorted(self._round(turn, leader), key=lambda k: k.fit.mean):
                alike = [pair for pair in begun if pair[0].level == first.level]
                if any(first.fit.mean > GROWTH * start.fit.mean + TINY for start, _ in alike):
                    continue
                ends = (end for start, end in alike if start.ties(first) and _near(start, first))
                last = next(ends, None) or self._climb(first)
                begun.append((first, last))
                again = self._varies(turn, leader) and leader is not None and leader.ties(last)
                found += [last] * (math.isfinite(last.fit.loss) and not again)
            if found and self._settled(found, turn):
                break
        found.sort(key=lambda optimum: optimum.rank)
        best = sorted((k for k in found if found[0].ties(k)), key=self._surprise)
        return best + found[len(best) :]

    def _climb(self, first: Optimum) -> Optimum:
        fit = first.fit if first.level >= 0 else downhill(self.rungs[0](first.fit.model, None))
        improve = self._improved if self.model.system.hides_states else self._downhill
        return Optimum(*climbed(self.rungs, fit, improve, max(0, first.level)))

    def _settled(self, found: list[Optimum], turn: int) -> bool:
        best = min(found, key=lambda optimum: optimum.rank)
        agreeing = sum(best.ties(other) for other in found)
        if best.level < len(self.rungs) - 1 and turn < 2:
            return False
        if best.fit.mean < TINY or best.fit.noise.whiteness > WHITE - 2 / best.fit.count**0.5:
            return best.fit.mean <= HOPELESS and agreeing >= AGREEING - turn // 2
        return turn >= 2 and agreeing >= AGREEING * (1 if best.fit.mean <= HOPELESS else 4)

    def _surprise(self, optimum: Optimum) -> float:
        """How far its parameters are from the user's guesses and the expected sizes and signs."""
        named = optimum.fit.model.parameters[NAMED]
        expected = np.where(named.centre != 0, named.centre, self.decades.expected)
        distances = np.log(abs(named.values / expected) + 1e-300) ** 2
        return float(distances.sum() + 100 * (named.values * expected < 0).sum())


def _near(first: Optimum, second: Optimum) -> bool:
    one, other = (each.fit.model.parameters[NAMED].values for each in (first, second))
    return np.allclose(one, other, rtol=0.1, atol=0)


def _inside(values: np.ndarray, block: Block, random: np.random.Generator) -> np.ndarray:
    """Those beyond a bound are drawn again between the two, or mirrored in the only one."""
    low, high = block.low, block.high
    with np.errstate(invalid="ignore"):
        between = low + (high - low) * random.uniform(0.02, 0.98, len(values))
        mirrored = np.where(np.isfinite(low), low + abs(values), high - abs(values))
    outside = (values < low) | (values > high)
    return np.where(outside, np.where(np.isfinite(between), between, mirrored), values)
