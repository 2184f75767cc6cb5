"""Fits written equations: their optimum, their unknown functions, and what differs between runs."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from datamodules.errors import require
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.expressions import TIME, ZERO, Expr, call, delayed, parameter
from lightning_modules.fields.library import Scaling
from lightning_modules.fields.networks import Network, initialised
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.ladder import climbed
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.fitting.written import WrittenStudy
from lightning_modules.options import INTERPOLATIONS
from lightning_modules.structure import population
from lightning_modules.structure.decades import Decades, Sizes
from lightning_modules.structure.multistart import Optimum, Search, downhill
from lightning_modules.structure.population import Population
from lightning_modules.structure.snapshots import by_shooting

# The samples in the search for an optimum, and in what follows it before the refit.
SEARCHED, TRAINED = 2**11, 2**14
# The block that says what a delayed control was before the record, as a share of its first value.
BEFORE = "before"
# An unknown function's units, the steepness with which each try begins, and its weights' precision.
WIDTH, STEEPNESS, PRIOR = 8, (2.0, 6.0), 0.1


def _sizes(study: WrittenStudy) -> Sizes:
    data, blank, system = study.observed(), study.library.blank.system, study.written.model.system
    rms = study.library.probe.square().mean(0).sqrt().tolist()
    known = {
        leaf: size for leaf, size in zip(blank.inputs, rms, strict=False) if leaf.op != "state"
    }
    outputs = np.hypot(*blank.scale)[: len(system.outputs)]
    known |= {x: size for x, size in zip(system.outputs, outputs, strict=True) if x.op == "state"}
    steps = data.times.diff()
    times = float(steps[steps > 0].min()), float((data.times[:, -1] - data.times[:, 0]).max())
    return Sizes(known, outputs, (max(times[0], 1e-12 * times[1]), times[1]))


def _decades(study: WrittenStudy) -> Decades:
    return study.remembered("decades", lambda: Decades(*study.written, _sizes(study)))


def _with_past(study: WrittenStudy, model: Model) -> Model:
    """A delayed control may have been held before the record, or switched on with it."""
    data = study.observed()
    changes: dict[Expr, Expr] = {}
    first = data.control(data.times[:, :1])
    for index, (control, lag) in enumerate(model.system.delays):
        if first[..., control].any():
            early = call("sign", call("max", lag - TIME, ZERO))
            share = parameter(BEFORE, len(changes))
            changes[delayed(index)] = delayed(index) * (early * (share - 1) + 1)
    block = Block.of([0.5] * len(changes), low=0, high=1)
    return model.rewritten(changes).with_block(BEFORE, block) if changes else model


def optima(study: WrittenStudy) -> list[Optimum]:
    def search() -> list[Optimum]:
        model, unknowns = study.written
        decades, system = _decades(study), model.system
        # A hidden state's errors are measured against its own size, of which this is a guess.
        guessed = np.split(decades.middle, decades.parts)[1] / 10
        spread = np.where(
            [name in system.measured for name in system.states], system.spread, guessed
        )
        model = _with_past(study, model.where(spread=tuple(spread.tolist())))
        rungs, matching = study.rungs(most=SEARCHED), study.matching()
        seed = study.structure.seed
        return Search(model, unknowns, decades, rungs, matching, study.rounds, seed).optima()

    found = study.remembered("optima", search)
    require(
        found,
        "--model.equations: no parameters were found for which these equations have a finite "
        "solution; look for a division by zero or a log of zero, or guess with --model.parameters",
    )
    return found


def _interpolated(study: WrittenStudy, optimum: Optimum) -> Fit:
    """With the controls between their samples as the data prefer."""
    control, fit = study.observed().control, optimum.fit
    if control.with_degree(0) is control or study.options["interpolation"] != "auto":
        return fit
    best, rung = fit, study.rungs(most=SEARCHED)[optimum.level]
    for name in ("hold", "linear") if fit.starts.size else ():
        model = fit.model.where(degree=INTERPOLATIONS[name])
        trial = replace(rung(model, None), starts=fit.starts)
        trial = downhill(trial, sizes=_decades(study).expected)
        if trial.loss < min(best.loss, fit.loss * math.exp(-judge.price(fit))):
            best = trial
    return best


def _with_networks(study: WrittenStudy, fit: Fit, attempt: int) -> Model:
    """In place of the silent ones, each scaled to its arguments along the fit."""
    model, evaluator, networks = fit.model, Evaluator(fit.model), []
    leaves = evaluator.leaves(study.inputs_along(fit))
    sizes = _decades(study)
    expected = np.split(sizes.middle, sizes.parts)[2]
    hidden = [study.options["width"] or WIDTH] * int(np.max(study.options["depth"] or 1))
    for index, (name, _, _, args, value) in enumerate(study.written.unknowns):
        table = evaluator.function([*args, value])(leaves).T
        centre, _, reach, _ = Scaling.of(table[:, :-1])
        gain = max(float(table[:, -1].square().mean().sqrt()), float(expected[index]) / 100)
        scaling = (tuple(centre.tolist()), tuple(reach.tolist()), (gain,))
        network = Network(name, "tanh", (len(args), *hidden, 1), *scaling)
        values = initialised(network, study.structure.seed + 100 * attempt + index)[1].values.copy()
        values[: (len(args) + 1) * hidden[0]] *= STEEPNESS[attempt]
        networks.append(network)
        model = model.with_block(name, Block.of(values))
    return model.where(networks=tuple(networks))


def _learnt(study: WrittenStudy, fit: Fit) -> Fit:
    """The unknown functions, which the search has taken for lines."""

    def improve(fit: Fit) -> Fit:
        for _ in range(3):  # the prior follows the noise, which shows as the misfit falls
            fit = fit.regularised(PRIOR * fit.mean, about_zero=True)
            fit = fit.minimised(10, tolerance=fit.precision)
        return fit

    rungs, tries = study.rungs(most=TRAINED), []
    for attempt in range(len(STEEPNESS)):
        model = _with_networks(study, fit, attempt)
        tries.append(Optimum(*climbed(rungs, improve(rungs[0](model, None)), improve)))
    best = min(tries, key=lambda optimum: optimum.rank)
    line = downhill(rungs[best.level](fit.model, None))
    # A line stays unless the network gains as much as a bend's place and size would have to.
    return best.fit if best.fit.loss < line.loss * math.exp(-2 * judge.price(line)) else line


def _varied(study: WrittenStudy, fit: Fit) -> Fit:
    """Each parameter varies by a factor, unless the evidence is for a sum."""
    names, rungs = [*dict.fromkeys(study.options["per_trajectory"])], study.rungs(most=TRAINED)
    require(len(study.observed(True)) > 1, "--model.per_trajectory needs several trajectories")

    def tried(additive: list[str]) -> tuple[Fit, float]:
        model = population.varied(fit.model, names, additive, fit.mean / 10)
        found = downhill(rungs[0](model, None), 8)
        for rung in rungs[1:]:
            found = downhill(rung(found.model, found), 8)
        return population.spread_fitted(found)

    best, additive = tried([]), list[str]()
    for name in names:
        if (trial := tried([*additive, name]))[1] < best[1] - 2:
            best, additive = trial, [*additive, name]
    return best[0]


def _for_forecasts(study: WrittenStudy, fit: Fit) -> Model:
    """With the hidden states' scales as the fit has them, and those as a prior on their starts."""
    system, varying = fit.model.system, len(Population.of(fit.model).places)
    count = sum(name not in system.measured for name in system.states)
    if count == 0 or not math.isfinite(fit.loss):
        return fit.model
    own, scale = slice(len(system.states) - count, len(system.states) - varying), system.scale
    found = Scaling.of(torch.nan_to_num(study.inputs_along(fit)[:, own]))
    scale[:, own] = found.centre, found.reach
    model = fit.model.where(centre=tuple(scale[0].tolist()), spread=tuple(scale[1].tolist()))
    return population.with_prior(model, count, fit.mean)


def for_training(model: Model) -> Model:
    """With a prior on the parameters that vary, and on no other start."""
    prior = model.system.start_prior
    return model.where(start_prior=prior[len(prior) - len(Population.of(model).places) :])


def fitted(study: WrittenStudy) -> tuple[Model, float]:
    fit = _interpolated(study, optima(study)[0])
    if study.options["per_trajectory"]:
        fit = _varied(study, fit)
    if study.written.unknowns:
        fit = _learnt(study, fit)
    return _for_forecasts(study, fit), fit.mean


def polished(study: WrittenStudy, model: Model, whole: bool) -> tuple[Model, float]:
    """On every sample."""
    if isinstance(study, PartialStudy):
        field = by_shooting(study, model, whole=True)
        return field.model, field.mean
    fit, level = study.settled(for_training(model), whole)
    if Population.of(model).places:
        fit = population.spread_fitted(fit)[0]
    else:
        improve = partial(downhill, sizes=_decades(study).expected)
        fit = climbed(study.rungs(whole), improve(fit), improve, level)[0]
        fit = improve(fit, 10, tolerance=1e-9)  # so that the printed digits are the optimum's
    return _for_forecasts(study, fit), fit.mean
