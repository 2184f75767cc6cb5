"""The structure of an ODE: its controls' interpolation, its angles and its hidden states."""

import math

import numpy as np

from datamodules.errors import require
from lightning_modules.fields.system import Model
from lightning_modules.fitting.judge import Trial
from lightning_modules.fitting.metrics import CAP, scored_errors
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.structure.angles import find_angles, find_sines, unexplained, with_angles
from lightning_modules.structure.shooting import WINDOWS, shoot, window_lengths
from lightning_modules.structure.terms import by_matching, linear_by_matching
from lightning_modules.thresholds import (
    DENSE,
    HIDING,
    HOPELESS,
    MISFIT,
    NOISY,
    STRUCTURE_EARNS,
    WHITE,
)

# Derivatives of each state that may be hidden, and the most states that they may make up.
MOST_HIDDEN = 2
MOST_STATES = 8
TRIAL_SAMPLES = 2**13


def choose_ordinary(study: OrdinaryStudy) -> tuple[OrdinaryStudy, Model | None]:
    """Also gives a polynomial that matching alone would not find again."""
    options = study.options
    data = study.observed()
    angles = options["angles"] or [wrap[0] for wrap in study.structure.wraps]
    count = len(data.names.states)
    require(
        all(0 <= k < count for k in angles),
        f"--model.angles takes places among the states, from 0 to {count - 1}",
    )
    study = with_angles(study.where(hidden=options["hidden"] or 0), angles)
    sampled = data.control.with_degree(0) is not data.control and options["interpolation"] == "auto"
    study, left = _explained(study, sampled)
    if not data.names.controls and int(data.lengths.max()) > study.structure.window:
        study = study.where(window=_predictable(study))
    hides = options["hidden"] is None and left > HIDING + 4 * _noise_in_rates(study)
    hides &= int(data.lengths.max()) > WINDOWS[1] and int(data.lengths.sum()) > 2 * WINDOWS[1]
    if options["field"] == "default" and not (hides or study.structure.hidden):
        study = study.where(noisy=_noisy(study))
    if not (hides or sampled):
        return _with_history(study), None
    best = _best_polynomial(study)
    for hidden in range(1, MOST_HIDDEN + 1) if hides else ():
        # Latent states do the rest where a derivative has gained nothing, or has left little.
        gained = study.structure.hidden == hidden - 1
        settled = hidden > 1 and best.score.error < (MISFIT if gained else HOPELESS)
        if settled or best.score.whiteness > WHITE or count * (1 + hidden) > MOST_STATES:
            break
        deeper = with_angles(study.where(hidden=hidden), [*study.structure.angles], _alone(study))
        if (trial := _best_polynomial(deeper)).score.error < STRUCTURE_EARNS * best.score.error:
            study = deeper
            best = trial
    if sampled and best.score.error > 100 * options["threshold"]:
        best = _best_interpolation(study, best)
    study = _with_history(study.where(degree=best.model.system.degree))
    return study, best.model if study.structure.hidden else None


def may_hide(study: OrdinaryStudy) -> bool:
    """Whether the rates depend on more than the inputs. With several states, noise is no sign."""
    left = study.remembered("unexplained", lambda: unexplained(study.samples()))
    alone = len(study.observed().names.states) == 1
    return left > (10 * MISFIT if alone else HIDING + 4 * _noise_in_rates(study))


def _alone(study: OrdinaryStudy) -> bool:
    return not set(study.structure.angles) & set(study.structure.seen or ())


def _with_history(study: OrdinaryStudy) -> OrdinaryStudy:
    """A test starts from as much history as the validation did, where one sample is not enough."""
    return study.where(history=study.history) if study.structure.hidden else study


def _explained(study: OrdinaryStudy, sampled: bool) -> tuple[OrdinaryStudy, float]:
    """With a held control and angles if they account for the rates, and what is then left."""
    left = unexplained(study.samples())
    options = study.options
    if sampled and left > 10 * MISFIT:
        held = study.where(degree=0)
        if (share := unexplained(held.samples())) < STRUCTURE_EARNS**2 * left:
            study = held
            left = share
    if options["angles"] is not None or options["field"] == "linear":
        return study, left
    angles, left = find_angles(study, left) if left > 10 * MISFIT else ([], left)
    if angles or study.structure.hidden or not study.has_terms:
        return with_angles(study, angles), left
    return with_angles(study, *find_sines(study, _noisy(study))), left


def _noisy(study: OrdinaryStudy) -> bool:
    return study.roughness > NOISY and float(study.targets().band.max()) < DENSE


def _noise_in_rates(study: OrdinaryStudy) -> float:
    """The variance of white noise, cut off at the band and differentiated, over the rates'."""
    data = study.observed()
    targets = study.targets()
    step = float(((data.times[:, -1] - data.times[:, 0]) / (data.lengths - 1)).median())
    variance = (targets.error * math.pi * targets.band / step).square() * targets.band / 3
    return float((variance.cpu().numpy() / study.library.rate_scale[: len(variance)] ** 2).max())


def _predictable(study: OrdinaryStudy) -> int:
    """Samples until a first model is lost. In chaos, longer runs fail alike and tell nothing."""
    model = by_matching(study)
    data = study.validation
    errors, scored = scored_errors(study.validated(model)[1].numpy(), data)
    squares = np.square(errors / model.system.output_spread).clip(max=CAP**2)
    so_far = squares.sum((0, 2)).cumsum() / scored.sum((0, 2)).cumsum().clip(min=1)
    lost = np.flatnonzero(so_far > HOPELESS) - study.history
    return max(WINDOWS[1], int(lost[0])) if len(lost) else study.structure.window


def _after_shooting(study: OrdinaryStudy, model: Model, lengths: list[int], select: bool) -> Trial:
    best = study.trial(model)
    for index, length in (
        enumerate(lengths) if best.score.error > study.options["threshold"] else ()
    ):
        fit = shoot(
            study, best.model, length, 5, samples=TRIAL_SAMPLES, select=select and not index
        )
        best = min(best, study.trial(fit.model), key=lambda trial: trial.score.error)
    return best


def _best_polynomial(study: OrdinaryStudy) -> Trial:
    """From the sparse polynomial, and from the full linear one, which is harder to mislead."""
    lengths = window_lengths(study)
    trials = [_after_shooting(study, by_matching(study), lengths[:2], select=True)]
    if trials[0].score.error > HOPELESS / 10:
        trials.append(_after_shooting(study, linear_by_matching(study), lengths[:3], select=False))
    return min(trials, key=lambda trial: trial.score.error)


def _best_interpolation(study: OrdinaryStudy, first: Trial) -> Trial:
    """Among those that move the roll-outs by a fair part of their error."""
    best = first
    bar = math.sqrt(STRUCTURE_EARNS) * first.score.error
    system = first.model.system
    before = study.validated(first.model)[1].numpy()
    for degree in sorted(set(INTERPOLATIONS.values()) - {system.degree}, reverse=True):
        model = first.model.where(degree=degree)
        moved = np.nan_to_num((study.validated(model)[1].numpy() - before) / system.output_spread)
        if np.square(moved).mean() > first.score.error / 10:
            trial = _after_shooting(study, model, window_lengths(study)[:1], select=False)
            best, bar = (trial, trial.score.error) if trial.score.error < bar else (best, bar)
    return best
