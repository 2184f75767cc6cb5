"""Proposes a fractional system's terms, its direct term, whole orders and a network."""

import math
from dataclasses import replace

import numpy as np
import torch

from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.system import DIRECT, ORDER, Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.fractional import (
    FractionalFit,
    FractionalStudy,
    settled,
    solver_error,
    with_direct,
    with_orders,
)
from lightning_modules.fitting.matching import Matching, Samples
from lightning_modules.fitting.simulation import tuned
from lightning_modules.structure.scan import Scan, closest
from lightning_modules.structure.terms import reselected
from lightning_modules.thresholds import NETWORK_FLOOR, TERM_FLOOR, WHITE

ITERATIONS = 12


def _floor(fit: FractionalFit) -> float:
    """The loss that may be put down to the solver, or is too small to matter."""
    size = float(np.nansum(np.square(fit.residual.truth * fit.residual.weights)))
    return TERM_FLOOR * np.clip(size, fit.count, 1e4 * fit.count) + min(
        solver_error(fit) ** 2, 1e-8 * size
    )


def _under(fit: FractionalFit, weights: np.ndarray) -> FractionalFit:
    return (
        fit
        if weights is fit.residual.weights
        else replace(fit, residual=replace(fit.residual, weights=weights))
    )


def _better(new: FractionalFit, old: FractionalFit) -> FractionalFit:
    """Whichever fits closer has the weights that tell the two apart."""
    weights = max(old.residual.weights, new.residual.weights, key=lambda w: w.max() / w.mean())
    new, old = _under(new, weights), _under(old, weights)
    return new if judge.prefers(new, old, judge.price(new), _floor(new)) else old


def started(study: FractionalStudy) -> FractionalFit:
    """The scan's fit of the degree that simulates best. A pure network is taught to imitate it."""
    library, direct = study.library, study.options["direct"]
    scan = Scan(study.simulation(library.blank), library)
    fits = [scan.best(degree, bool(direct)) for degree in range(1, library.degrees.max() + 1)]
    # A further degree must quarter the loss.
    fit = min(enumerate(fits), key=lambda item: (item[1].loss + 1e-300) * 4 ** item[0])[1]
    if not math.isfinite(fit.loss):
        fit = fit.of(fit.model.with_terms({}))
    if study.has_terms:
        return fit
    fit = searched(study, fit)
    inputs = scan.inputs(float(fit.model.parameters[ORDER].values.mean())).flatten(0, 1)
    return fit.of(_imitation(study, fit.model, inputs))


def _imitation(study: FractionalStudy, teacher: Model, inputs: torch.Tensor) -> Model:
    plain = with_direct(teacher, None)  # so that the inputs are what is measured
    inputs = inputs[torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:1500]]
    rates = Evaluator(plain).rates(inputs)
    size = np.maximum(rates.square().mean(0).sqrt().numpy(), study.library.rate_scale / 1000)
    # Small rates last long, so they matter as much as large ones.
    samples = Samples(inputs, rates, 1 / torch.hypot(rates, 3e-3 * torch.from_numpy(size)))
    student = study.with_network(plain.with_terms({}), size)
    fit = Matching.fit(student.held(*student.networks), samples, np.ones_like(size))
    # Undamped, the first step solves for the last layer, which starts at zero.
    taught, (name,) = fit.regularised(1e-10).minimised(20, damping=1e-14).model, student.networks
    return study.with_network(teacher.with_terms({}), size).with_block(
        name, taught.parameters[name]
    )


def refined(
    study: FractionalStudy, fit: FractionalFit, iterations: int = ITERATIONS
) -> FractionalFit:
    """Levenberg-Marquardt on all that is in use, with the mesh's error taken out."""
    for _ in range(3 if fit.model.networks else 2):
        fit = study.corrected(fit)
        if fit.model.networks:
            floor = NETWORK_FLOOR * fit.count / 100
            fit = fit.regularised(fit.mean).minimised(iterations, tolerance=3e-3, floor=floor)
        else:
            fit = fit.minimised(iterations, tolerance=fit.precision, floor=_floor(fit) / 100)
    return fit


def searched(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """The simplest polynomial: the present one, a linear one from the scan, or one grown."""
    library, direct = study.library, study.options["direct"]

    def fitted(start: FractionalFit) -> FractionalFit:
        found = refined(study, start.minimised(2 * ITERATIONS, tolerance=1e-2, damping=1e-5))
        if study.options["field"] == "linear":
            return found
        return tuned(reselected(found, library, ITERATIONS, _floor(found)))

    def inexact() -> bool:
        return fit.loss > 3 * _floor(fit)

    fit = fitted(fit)
    scan = Scan(fit, library)
    for with_term in (
        [False, True] if direct is None and fit.model.system.controls else [bool(direct)]
    ):
        fit = _better(fitted(scan.best(1, with_term)), fit) if inexact() else fit
    for degree in range(2, library.degrees.max() + 1):
        if inexact() and (degree == 2 or fit.noise.whiteness < WHITE):
            grown = fit.model.with_terms(
                dict.fromkeys(library.terms(degree), 0.0) | fit.model.terms
            )
            fit = _better(fitted(fit.of(grown)), fit)
    if direct is None and DIRECT in fit.model.parameters.blocks and inexact():
        fit = _better(fitted(fit.of(with_direct(fit.model, None))), fit)
    return with_whole_orders(study, fit)


def with_whole_orders(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """α = 1 is the simpler model: take it for each order that the data do not put below 1.

    A network's smooth misfit says nothing about a small difference in α, so it has no say.
    """
    if fit.model.networks and fit.noise.whiteness < WHITE:
        return fit
    for index in np.flatnonzero(fit.model.parameters[ORDER].values < 1):
        orders = fit.model.parameters[ORDER].values.copy()
        orders[index] = 1
        whole = fit.of(with_orders(fit.model, orders))
        if not fit.model.networks and len(orders) == 1:  # fast growth needs new coefficients
            direct = not fit.model.system.measures_states
            fresh = Scan(fit, study.library).solved(1.0, fit.model.system.terms, direct)[1]
            whole = min(whole, settled(closest([fresh])), key=lambda each: each.loss)
        whole = whole.of(whole.model.changed(ORDER, free=orders < 1)).regularised(whole.mean / 1000)
        whole = tuned(whole.minimised(4)).minimised(ITERATIONS // 2)
        fit = _better(whole.of(whole.model.changed(ORDER, free=True)), fit)
    return fit


def with_network(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """One that adds nothing yet, and can add as much as the rates."""
    if fit.model.networks:
        return fit
    rates = fit.residual.flow.solution(fit.model, fit.starts)[1]
    scale = study.library.rate_scale
    size = np.sqrt(np.square(rates).mean((0, 1))) if math.isfinite(fit.loss) else scale
    return fit.of(study.with_network(fit.model, np.maximum(size, scale / 1000)))


def network_added(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """Where the residuals are neither noise nor the solver's."""
    if fit.loss <= NETWORK_FLOOR * fit.count + 10 * _floor(fit) or fit.noise.whiteness >= WHITE:
        return fit
    return with_whole_orders(study, refined(study, with_network(study, fit)))


def finished(study: FractionalStudy, model: Model, whole: bool = False) -> FractionalFit:
    fit = settled(study.simulation(model, whole))
    if model.networks:
        return with_whole_orders(study, refined(study, fit, ITERATIONS // (1 + whole)))
    fit = searched(study, fit)
    if whole and study.has_network and len(fit.starts) == 1:
        # One record's last stretch cannot vouch for a network, so it must halve the whole's loss.
        richer = _under(network_added(study, fit), fit.residual.weights)
        return richer if richer.loss < fit.loss / 2 else fit
    return fit
