"""What is found out about a delivered model: its report, and what its bands and notes need."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.series import Series, deviation
from datamodules.splitting import FEWEST_HELD_OUT
from datamodules.trajectories import Trajectories
from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.noise import LIKELY_MISFIT, MOST_SAMPLES
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.study import Structure, Study
from lightning_modules.flows.driving import drive
from lightning_modules.reporting import bands, checks, equations, figures, remarks
from lightning_modules.reporting.checks import Runs
from lightning_modules.reporting.intervals import Uncertainty, earned_digits, uncertainty
from lightning_modules.reporting.ranges import fitted_ranges
from lightning_modules.reporting.verdict import BETTER, GOOD, LONE, NEAR_NOISE, Evidence, verdict
from lightning_modules.structure.linear import best_linear
from lightning_modules.structure.terms import linear_by_matching
from lightning_modules.thresholds import TINY

# Enough for the report's equations to give the same forecasts when they are read back.
ALL_DIGITS = 12
# Samples for each unknown from which an error on the training data says something.
AMPLE = 5
# The facts that some kinds of model add to the report as they are.
OPTIONAL = ("memory", "functions")


class Assessment(NamedTuple):
    """`facts` are plain, for a checkpoint. `figures` draw when they are called."""

    facts: dict[str, Any]
    figures: dict[str, Any]


def needed_history(study: Study, model: Model) -> int:
    """The samples that a forecast starts from, where the user has named none."""
    system = model.system
    unseen = (system.hides_states or not system.measures_states) and not system.starts
    if unseen and isinstance(study, OrdinaryStudy):
        return max(study.history, study.structure.history)
    return study.structure.history


def assess(study: Study, model: Model, unfitted: Model, given: Mapping[str, Any]) -> Assessment:
    """Args:
    study: Of the fit.
    model: The delivered one.
    unfitted: The one that stood before the refit, and has not seen the held-out data.
    given: The facts of this kind of model. Their notes, intervals and memory join the report.
    """
    whole = study.observed(whole=True)
    own, held, horizon, ahead = _free_runs(study, model, unfitted)
    spread = own.spread
    notes = [*given.get("notes", [])]
    if ahead:
        notes.append(
            "Small changes of the start grow, as in chaos, so the errors are those of forecasts "
            f"up to {ahead:.3g} ahead."
        )
    short = study.where(window=horizon) if horizon and horizon < study.structure.window else study
    fit = short.whole_fit(model)
    doubt = uncertainty(study, model, fit)
    parameters = _parameters(model, doubt, given)
    # A handful of held-out samples can be lucky, so no error is then put below that on all data.
    splits = study.source.splits
    few = not whole.grid and int(splits.validation.lengths.sum()) < FEWEST_HELD_OUT
    scarce = (few or splits.validation is splits.whole) and not horizon
    judged = [held, own] if scarce else [held]
    worst = max(judged, key=Runs.error)
    error = worst.error()
    baselines, linear = _baselines(study, model, judged)
    alike = remarks.alike_terms(study, model, parameters) if model.system.terms else []
    lone = len(whole) == 1 and not whole.grid
    guessed = bool(alike or model.networks or model.system.hides_states) and error > TINY
    evidence = Evidence(
        error=error,
        mean=baselines["mean"],
        own=error if horizon else own.error(),
        settled=_settled(fit, spread),
        noise=_noise(whole, spread) + float(own.smoothed.mean()),
        blown_up=own.blown_up(),
        lone=lone,
        arbitrary=lone and guessed and not (model.system.controls or model.system.statements),
    )
    word, reason = verdict(evidence)
    notes += _notes(study, model, parameters, evidence, baselines["linear"])
    ranges = fitted_ranges(whole, model, study.structure.wraps)
    notes += remarks.unused_controls(model, ranges["control_range"])
    notes += alike
    notes += remarks.undetermined(parameters) if doubt else []
    notes += remarks.local_misses(own) if checks.runs_whole(model) and not horizon else []
    sizes = np.sqrt(worst.by_state()) * spread
    report = {
        "verdict": word,
        "reason": reason,
        "error": error,
        "horizon": ahead,
        "baselines": baselines,
        "rmse": dict(zip(model.system.measured, sizes.tolist(), strict=True)),
        "equations": equations.lines(model, ALL_DIGITS),
        "parameters": parameters,
        "notes": notes,
    }
    unseen = _unseen(study, model, unfitted, held)
    rival = bands.rival(linear) if lone and linear.error() < LONE * error else {}
    facts = {
        "report": report | {key: given[key] for key in OPTIONAL if given.get(key, []) != []},
        "digits": _digits(model, parameters, doubt),
        "errors": bands.calibrate(own, unseen, study.growth, doubt, lone) | rival,
        "network_share": network_share(model, study, fit),
        **ranges,
    }
    shown = held if horizon else own
    marked = splits.held_out if shown is own and checks.runs_whole(model) else None
    draw = partial(
        figures.diagnosis,
        shown.data,
        shown.predicted,
        marked,
        bool(horizon),
        given.get("functions", []),
    )
    return Assessment(facts, {figures.DIAGNOSIS: draw})


def unassessed(model: Model) -> dict[str, Any]:
    """The report of a model from an unfinished fit, or from an earlier release."""
    return {
        "verdict": None,
        "error": None,
        "baselines": {"mean": None, "linear": None},
        "equations": equations.lines(model, ALL_DIGITS),
        "parameters": _parameters(model, None, {}),
        "notes": ["This model was saved without a report."],
    }


def _free_runs(
    study: Study, model: Model, unfitted: Model
) -> tuple[Runs, Runs, int | None, float | None]:
    """Over all of the data, and held out. In chaos, also the horizon in samples and in time."""
    values = checks.values_of(study.observed(whole=True))
    spread = np.nanstd(values, 0)
    constant = spread <= 1e-12 * abs(np.nanmean(values, 0))
    spread = np.where(constant, model.system.output_spread, spread)
    history = needed_history(study, model)
    own = Runs.of(study, model, checks.own_runs(study, model, history), spread)
    held = Runs.of(study, unfitted, checks.held_out_runs(study, unfitted, history), spread)
    data = study.validation if model.system.domain else own.data
    lost = max(held.error(), own.error()) > GOOD / 3
    if not (lost and (horizon := checks.horizon(study, model, data))):
        return own, held, None, None
    held = Runs.of(study, unfitted, checks.within(study, model, horizon), spread)
    steps = (data.times[:, -1] - data.times[:, 0]) / (data.lengths - 1)
    return own, held, horizon, horizon * float(steps.median())


def _unseen(study: Study, model: Model, unfitted: Model, held: Runs) -> np.ndarray:
    """For each state, the variance that a model has more on data that it was not fitted to."""
    if model is unfitted or held.data.grid:  # a field has samples enough not to be overfitted
        return np.zeros(len(held.spread))
    seen = Runs.of(study, model, held.data, held.spread)
    return (held.by_state() - seen.by_state()).clip(min=0)


def _settled(fit: Fit | None, spread: np.ndarray) -> float:
    """The error from fitted starts, if the unknowns are too few to have absorbed much noise."""
    if fit is None or (len(fit.model.parameters.vector) + fit.starts.size) * AMPLE > fit.count:
        return math.inf
    with np.errstate(all="ignore"):
        errors = (fit.errors / fit.residual.weights / spread)[fit.residual.seen]
        return float(np.nan_to_num(np.square(errors).mean(), nan=math.inf))


def _noise(data: Trajectories, spread: np.ndarray) -> float:
    """The noise's share of the variance, or more where the samples are far apart."""
    if data.grid:
        return 0.0
    if data.times.numel() > MOST_SAMPLES:
        data = data.windows(MOST_SAMPLES // 8, 1, 8 * -(-MOST_SAMPLES // 8 // data.times.shape[1]))
    shares = []
    for state, size in enumerate(spread):
        roughness = Series.of(data, state).roughness()
        roughness = roughness[np.isfinite(roughness)]
        # The median ignores transients, and the mean does justice to noise that grows.
        rms = math.sqrt(np.square(roughness).sum() / max(1, len(roughness)))
        shares.append((min(rms, 2 * deviation(roughness)) / size) ** 2)
    return float(np.mean(shares))


def _baselines(study: Study, model: Model, judged: list[Runs]) -> tuple[dict[str, Any], Runs]:
    """The errors of the training mean and of the best linear model, and the latter's runs."""
    centre = torch.from_numpy(np.nanmean(checks.values_of(study.observed()), 0))
    means = [runs._replace(predicted=centre.expand_as(runs.predicted)) for runs in judged]
    if isinstance(study, OrdinaryStudy) and model.system.domain:
        linear = linear_by_matching(study)
    else:
        latent = model.system.hides_states and judged[0].error() > TINY
        linear = best_linear(_without_memory(study), latent).model
    lines = [Runs.of(study, linear, runs.data, runs.spread) for runs in judged]
    return {"mean": max(map(Runs.error, means)), "linear": max(map(Runs.error, lines))}, lines[0]


def _without_memory(study: Study) -> Study:
    """An ODE's study of the same data, where this one is of a fractional system."""
    if isinstance(study, OrdinaryStudy):
        return study
    options = {**study.options, "field": "linear", "threshold": TINY}
    return OrdinaryStudy(study.source, options, Structure(degree=study.structure.degree))


def _notes(
    study: Study,
    model: Model,
    parameters: Mapping[str, Any],
    evidence: Evidence,
    linear: float,
) -> list[str]:
    domain = model.system.domain
    notes = domain.lines(model.system.states)[:-1] if domain else []
    splits = study.source.splits
    if splits.validation is splits.train:
        notes.append("No data were held out, so the error is that on the training data.")
    if study.growth and study.options["loss"] == "squared":
        grown = zip(model.system.measured, study.growth.share, strict=True)
        if names := ", ".join(repr(name) for name, share in grown if share > LIKELY_MISFIT / 2):
            notes.append(f"The noise of {names} grows with the signal, and was weighed for.")
    if linear < BETTER**3 * evidence.error and evidence.error > max(
        TINY, NEAR_NOISE * evidence.noise
    ):
        notes.append(f"A linear model predicts better, with an error of {linear:.2g}.")
    if model.networks and parameters:
        notes.append("The intervals take the network as given, which could stand in for any term.")
    return notes


def _parameters(
    model: Model, doubt: Uncertainty | None, given: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """In the user's units. An end that the data do not give is None."""
    table = np.tile(model.parameters.vector, (3, 1))
    table[1:] = math.nan
    if doubt:
        table[1:, doubt.places] = doubt.low, doubt.high
    columns = zip(equations.labels(model), (table * equations.factors(model)).T, strict=True)
    found = {label: column for label, column in columns if label} | given.get("intervals", {})
    return {
        label: {
            key: float(number) if number is not None and math.isfinite(number) else None
            for key, number in zip(("value", "low", "high"), numbers, strict=True)
        }
        | given.get("parameters", {}).get(label, {})
        for label, numbers in found.items()
    }


def _digits(model: Model, parameters: Mapping[str, Any], doubt: Uncertainty | None) -> list[int]:
    """For each entry of the model's vector.

    Numbers that nearly cancel are each known far less well than they must be written, so the digits
    go as far as the interval that is left when all others are given.
    """
    digits = [digits_of(parameters.get(label or "")) for label in equations.labels(model)]
    if doubt is None:
        return digits
    norms = np.sqrt(doubt.covariance.diagonal().clip(min=1e-300))
    correlation = doubt.covariance / norms / norms[:, None]
    reaches = 2 * norms / np.sqrt(np.linalg.pinv(correlation).diagonal().clip(min=1))
    values = model.parameters.vector[doubt.places]
    for place, value, reach in zip(doubt.places, values, reaches, strict=True):
        needed = earned_digits(value, value - 2 * reach, value + 2 * reach, equations.DIGITS)
        digits[place] = max(digits[place], needed)
    return digits


def digits_of(parameter: Mapping[str, Any] | None) -> int:
    if parameter is None or parameter["low"] is None or parameter["high"] is None:
        return equations.DIGITS
    return earned_digits(parameter["value"], parameter["low"], parameter["high"], equations.DIGITS)


def network_share(model: Model, study: Study, fit: Fit | None) -> float:
    """The network's RMS over the sum of the two parts', for the rate where it is largest."""
    if not model.networks:
        return 0.0
    silent = tuple(n._replace(gain=(0.0,) * len(n.gain)) for n in model.system.networks)
    inputs = study.library.probe
    plain = model.where(outputs=model.system.inputs[: len(model.system.outputs)])
    if model.system.inputs != study.library.blank.system.inputs:
        if fit is None:
            return 0.0
        inputs = _visited(fit)
        plain = model
    both, rest = (Evaluator(each).rates(inputs) for each in (plain, plain.where(networks=silent)))
    network = torch.linalg.norm(both - rest, dim=0)
    return float((network / (network + rest.norm(dim=0)).clamp(min=1e-300)).max())


def _visited(fit: Fit) -> Tensor:
    """A table of the inputs along a fit's runs, for a model with states that are not measured."""
    flow = fit.residual.flow
    columns = [flow.solve(fit.model, fit.starts), drive(fit.model, flow)]
    table = torch.from_numpy(np.concatenate(columns, -1)).flatten(0, -2)
    return table[table.isfinite().all(1)]
