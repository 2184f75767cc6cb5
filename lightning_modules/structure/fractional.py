"""Proposes a fractional system's terms, its direct term, its range of orders and a network."""

import math
from dataclasses import replace

import numpy as np
import torch

from lightning_modules.fields.evaluator import Evaluator
from lightning_modules.fields.system import DIRECT, ORDER, Model
from lightning_modules.fitting import judge
from lightning_modules.fitting.fractional import (
    FractionalStudy,
    has_slopes,
    with_direct,
    with_orders,
)
from lightning_modules.fitting.matching import Matching, Samples
from lightning_modules.fitting.record import calibrated
from lightning_modules.fitting.settling import (
    ITERATIONS,
    FractionalFit,
    better,
    corrected,
    floor,
    is_exact,
    is_white,
    plain,
    refined,
    roughly,
    settled,
)
from lightning_modules.fitting.simulation import tuned
from lightning_modules.structure.elements import pruned, sums
from lightning_modules.structure.scan import ABOVE_ONE, Scan, closest
from lightning_modules.structure.terms import reselected
from lightning_modules.thresholds import NETWORK_FLOOR, WHITE

# A model whose error on the rest of a long record is this many times that on its beginning has
# missed something there.
MISSED = 2.0


def started(study: FractionalStudy) -> FractionalFit:
    """The scan's fit of the degree that simulates best. A pure network is taught to imitate it."""
    library = study.library
    direct = bool(study.options["direct"])
    scan = Scan(study.simulation(library.blank), library)
    fits = [scan.best(degree, direct) for degree in range(1, library.degrees.max() + 1)]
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
    bare = with_direct(teacher, None)  # so that the inputs are what is measured
    inputs = inputs[torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:1500]]
    rates = Evaluator(bare).rates(inputs)
    size = np.maximum(rates.square().mean(0).sqrt().numpy(), study.library.rate_scale / 1000)
    # Small rates last long, so they matter as much as large ones.
    samples = Samples(inputs, rates, 1 / torch.hypot(rates, 3e-3 * torch.from_numpy(size)))
    student = study.with_network(bare.with_terms({}), size)
    (name,) = student.networks
    fit = Matching.fit(student.held(name), samples, np.ones_like(size))
    # Undamped, the first step solves for the last layer, which starts at zero.
    taught = fit.regularised(1e-10).minimised(20, damping=1e-14).model
    model = study.with_network(teacher.with_terms({}), size)
    return model.with_block(name, taught.parameters[name])


def _sparse(study: FractionalStudy, start: FractionalFit) -> FractionalFit:
    """Fitted, with the terms that the judge prefers, and weighed by its own residuals."""
    fit = refined(study, roughly(study, start))
    for _ in range(0 if study.options["field"] == "linear" else 2):
        other = reselected(fit, study.library, ITERATIONS, floor(fit))
        if other is fit:
            break
        fit = refined(study, other)
    return fit


def _against(study: FractionalStudy, start: FractionalFit, fit: FractionalFit) -> FractionalFit:
    return better(study, _sparse(study, start), fit)


def _grown(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """With terms of higher degrees, and without a direct term, where the judge prefers that."""
    library = study.library
    for degree in range(2, library.degrees.max() + 1):
        if not is_exact(fit) and (degree == 2 or fit.noise.whiteness < WHITE):
            terms = dict.fromkeys(library.terms(degree), 0.0) | fit.model.terms
            fit = _against(study, fit.of(fit.model.with_terms(terms)), fit)
    optional = study.options["direct"] is None and DIRECT in fit.model.parameters.blocks
    if optional and not is_exact(fit):
        fit = _against(study, fit.of(with_direct(fit.model, None)), fit)
    return fit


def searched(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """The simplest polynomial: the present one, a linear one from the scan, or one grown."""
    direct = study.options["direct"]
    fit = _sparse(study, fit)
    scan = Scan(plain(study, fit), study.library)
    for with_term in [False, True] if direct is None and fit.model.system.controls else [direct]:
        if not is_exact(fit):
            fit = _against(study, scan.best(1, bool(with_term)), fit)
    grown = _grown(study, fit)
    fit = with_whole_orders(study, grown)
    if fit is not grown and not (is_exact(fit) or is_white(fit)):
        fit = _against(study, fit, fit)  # fast growth may be found only by way of α = 1
    if not is_exact(fit):
        above = _sparse(study, scan.best(1, bool(direct), ABOVE_ONE, slopes=study.has_terms))
        fit = _grown(study, above) if better(study, above, fit) is above else fit
    if has_slopes(fit.model):
        fit = _against(study, _at_rest(scan, fit), fit)
    above_one = fit.model.parameters[ORDER].values.max() > 1
    return with_whole_orders(study, fit) if above_one else fit


def _at_rest(scan: Scan, fit: FractionalFit) -> FractionalFit:
    """Without its starting slopes."""
    blank = scan.library.blank.system
    gains = fit.model.parameters[DIRECT].values.reshape(len(blank.outputs), -1)
    model = with_direct(Model(blank, fit.model.parameters), gains if gains.size else None)
    starts = fit.starts[:, : len(blank.states)].copy()
    return replace(
        fit, residual=scan.residual, model=model.with_terms(fit.model.terms), starts=starts
    )


def has_polynomial(model: Model) -> bool:
    """Whether it is one that a scan gives: terms in what is measured, under a single order."""
    system = model.system
    return len(system.orders) == 1 and not (system.networks or system.statements or system.domain)


def with_whole_orders(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """α = 1 is the simpler model: take it for each order that the data do not tell from 1.

    A network's smooth misfit says nothing about a small difference in α, so it has no say.
    """
    if has_slopes(fit.model) or (fit.model.networks and fit.noise.whiteness < WHITE):
        return fit
    system = fit.model.system
    for index in np.flatnonzero(fit.model.parameters[ORDER].values != 1):
        block = fit.model.parameters[ORDER]
        orders = np.where(np.arange(len(block.values)) == index, 1.0, block.values)
        whole = fit.of(with_orders(fit.model, orders))
        if has_polynomial(fit.model):  # fast growth needs new coefficients
            scan = Scan(fit, study.library)
            fresh = scan.solved(1.0, system.terms, not system.measures_states)[1]
            whole = min(whole, settled(closest([fresh])), key=lambda each: each.loss)
        whole = whole.of(whole.model.changed(ORDER, free=orders != 1))
        whole = tuned(whole.regularised(whole.mean / 1000).minimised(4)).minimised(ITERATIONS // 2)
        fit = better(study, whole.of(whole.model.changed(ORDER, free=True)), fit)
    return fit


def with_network(study: FractionalStudy, fit: FractionalFit) -> FractionalFit:
    """One that adds nothing yet, and can add as much as the rates."""
    if fit.model.networks:
        return fit
    rates = fit.residual.flow.solution(fit.model, fit.starts)[1]
    scale = study.library.rate_scale
    size = np.sqrt(np.square(rates).mean((0, 1))) if math.isfinite(fit.loss) else scale
    return fit.of(study.with_network(fit.model, np.maximum(size, scale / 1000)))


def takes_network(study: FractionalStudy, model: Model) -> bool:
    """A network sees what is measured, and adds to the rates of that alone."""
    return study.has_network and not (model.system.hides_states or model.system.statements)


def network_added(study: FractionalStudy, model: Model) -> FractionalFit:
    """Where the residuals are neither noise nor the solver's."""
    fit = corrected(study, settled(study.simulation(model)))
    if fit.loss <= NETWORK_FLOOR * fit.count + 10 * floor(fit) or fit.noise.whiteness >= WHITE:
        return fit
    return with_whole_orders(study, refined(study, with_network(study, fit)))


def _completed(study: FractionalStudy, fit: FractionalFit, whole: bool) -> FractionalFit:
    system = fit.model.system
    if fit.model.networks or system.statements:
        return with_whole_orders(study, refined(study, fit, ITERATIONS // (1 + whole)))
    if not system.orders:
        fit = refined(study, fit.of(fit.model.where(start_prior=())))
        return fit.of(calibrated(plain(study, fit)))
    if system.hides_states and not has_slopes(fit.model):
        return pruned(study, fit)
    fit = searched(study, fit)
    others = [] if whole else [with_whole_orders(study, each) for each in sums(study, fit)]
    # Rich models can rest on a few samples, such as those of one ramp, so held-out data must agree.
    best, *richer = sorted([fit, *others], key=lambda each: judge.cost(each.model))
    for other in richer:
        closer = better(study, other, best) is other
        if closer and judge.confirms(study.trial(other.model), study.trial(best.model)):
            best = other
    return best


def finished(study: FractionalStudy, model: Model, whole: bool = False) -> FractionalFit:
    """A long record is searched on its beginning, and on all of it if that has missed something."""
    fit = _completed(study, settled(study.simulation(model, whole)), whole)
    if not study.is_long(whole):
        return fit
    longer = replace(study.simulation(fit.model, whole, brief=False), starts=fit.starts)
    longer = tuned(longer)
    if longer.mean > MISSED * plain(study, fit).mean + floor(longer) / longer.count:
        return _completed(study, longer, whole)
    return longer.minimised(1) if whole and not fit.model.networks else fit
