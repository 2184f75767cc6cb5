"""The stages of a NeuralFDE fit."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from datamodules import ranks
from lightning_modules.fields.field import Field
from lightning_modules.fields.library import USUAL_DEGREE, monomials
from lightning_modules.fields.tunables import Tunables
from lightning_modules.fitting.least_squares import minimise, run, whiteness
from lightning_modules.fitting.matching import Matching, Samples
from lightning_modules.fitting.scan import Scan
from lightning_modules.fitting.selection import (
    criterion,
    field_cost,
    precision,
    reselect,
    term_price,
)
from lightning_modules.fitting.simulation import SimulationFit
from lightning_modules.metrics import NOISE

if TYPE_CHECKING:
    from lightning_modules.neural_fde import NeuralFDE

ITERATIONS = 12
# The effort after which the search starts no further candidate: a few seconds on a small file.
EFFORT = 4000
# A mean squared error below this share of the variance is not worth another term, or a network.
FLOOR = 1e-12
NETWORK_FLOOR = 1e-9
# The most of the data's own size that may be put down to the solver, in the squares.
SOLVER_FLOOR = 1e-8
# The share of the loss that a network may leave, to be kept without validation's word.
NETWORK_GAIN = 0.5


def _cost(problem: SimulationFit) -> float:
    flow = problem.flow
    return field_cost(problem) + int(flow.has_direct.sum() + (~flow.order.whole).sum())


def contest(problem: SimulationFit, change: Iterator[float]) -> Iterator[float]:
    """Carry out `change`, and undo it unless it leaves the model with a lower criterion."""
    before, cost, weights = problem.save(), _cost(problem), problem.weights
    yield from change
    # Whichever fits closer has the weights that tell the two apart.
    problem.weights = weights = max(
        weights, problem.weights, key=lambda w: float(w.max() / w.mean())
    )
    after, new_cost, loss = problem.save(), _cost(problem), problem.loss()
    price, floor = term_price(problem), _floor(problem)
    before()
    problem.weights = weights
    if criterion(loss, new_cost, price, floor) < criterion(problem.loss(), cost, price, floor):
        after()


def _floor(problem: SimulationFit) -> float:
    size = float((problem.truth * problem.weights).square().sum())
    return FLOOR * max(problem.count, min(size, 1e4 * problem.count)) + min(
        problem.solver_error**2, SOLVER_FLOOR * size
    )


def _degrees(field: Field) -> range:
    return range(1, 1 + min(USUAL_DEGREE, max(map(len, field.terms))))


@contextmanager
def _polynomial_field(problem: SimulationFit) -> Iterator[Field]:
    """The model's own field, or for a pure network a quadratic that stands in for it meanwhile."""
    flow, own = problem.flow, problem.field
    if own.terms:
        yield own
        return
    inputs = len(own.centre)
    stand_in = Field(inputs, flow.states, monomials(inputs, 2 if inputs < 12 else 1), None).to(
        own.centre.device
    )
    stand_in.load_state_dict(
        {
            name: value
            for name, value in own.state_dict().items()
            if value.ndim == 1 and "network" not in name
        },
        strict=False,
    )
    flow.field = problem.field = stand_in
    try:
        yield stand_in
    finally:
        flow.field = problem.field = own
        problem.tunables = Tunables(own, network=True)


@torch.no_grad()
def start(model: "NeuralFDE") -> Iterator[float]:
    """The scan's fit of the degree that simulates best. A pure network is taught to imitate it."""
    problem, own = model.problem(), model.field
    with _polynomial_field(problem) as field:
        scan, price = Scan(problem, field), math.log(4)  # a further degree must quarter the loss
        found = [
            scan.take_best(degree, bool(model.hparams["direct"])) for degree in _degrees(field)
        ]
        scan.take(
            min(
                enumerate(found), key=lambda item: math.log(item[1].loss + 1e-300) + price * item[0]
            )[1]
        )
        problem.persevere()
        if not math.isfinite(problem.loss()):
            field.set_polynomial(torch.zeros_like(field.coefficients))
        if field is not own:
            run(search(problem, model.hparams["direct"]))
    if field is not own:
        _imitate(own, field, scan.inputs(float(model.flow.order().mean())).flatten(0, 1))
    yield problem.loss() / problem.count


def _imitate(field: Field, teacher: Field, inputs: Tensor) -> None:
    inputs = inputs[torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:1500]]
    rates = teacher(inputs)
    size = rates.square().mean(0).sqrt().maximum(1e-3 * field.rate_scale)
    field.switch_network_on(size)
    # Small rates last long, so they matter as much as large ones.
    weights = field.rate_scale / torch.hypot(rates, 3e-3 * size)
    matching = Matching(field, Samples(inputs, rates, weights))
    matching.tunables = Tunables(field, network=True)
    # Undamped, the first step solves for the last layer, which starts at zero.
    run(minimise(matching, 20, ridge=1e-10, anchor=matching.vector(), damping=1e-14))


def settle_starts(problem: SimulationFit) -> None:
    """Fit the states at the origin, which no checkpoint holds, to the model as it is."""
    flow = problem.flow
    problem.local = (
        problem.local - problem.sampled_drive[:, 0] @ flow.direct.detach().T / flow.spread
    )
    problem.persevere()
    fit_starts(problem)


def fit_starts(problem: SimulationFit) -> None:
    flow = problem.flow
    tunables, problem.tunables = (
        problem.tunables,
        Tunables(flow.field, torch.zeros_like(flow.field.mask)),
    )
    for _ in range(2):
        local, loss = problem.local, problem.loss()
        if math.isfinite(loss):
            problem.local = local - problem.normal().local[..., -1]
            problem.local = problem.local if problem.loss() <= loss else local
    problem.tunables = tunables


def joint_losses(model: "NeuralFDE", generator: torch.Generator) -> Iterator[Tensor]:
    """Algorithm 1 of the Neural FDE paper: α from its network, a solve, and the loss."""
    problem = model.problem()
    if model.hparams["start"]:
        with torch.no_grad():
            settle_starts(problem)
    count = problem.count / len(ranks.blocks(len(problem.data)))  # DDP averages the processes
    problem = problem.part(ranks.own_share(len(problem.data)))
    while (solution := problem.solve(patient=True)) is not None:
        yield problem.errors(solution).square().sum() / count


def refine(problem: SimulationFit, iterations: int = ITERATIONS) -> Iterator[float]:
    """Levenberg-Marquardt on all that is in use, with the mesh's error taken out."""
    network = problem.field.uses_network
    problem.tunables = Tunables(problem.field, network=True)
    anchor = problem.vector()
    for _ in range(3 if network else 2):
        problem.correct()
        ridge = problem.loss() / problem.count if network else 0.0
        floor = NETWORK_FLOOR * problem.count / 100 if network else _floor(problem) / 100
        yield from minimise(
            problem,
            iterations,
            tolerance=3e-3 if network else precision(problem),
            floor=floor,
            ridge=ridge,
            anchor=anchor,
        )


def search(problem: SimulationFit, direct: bool | None, select: bool = True) -> Iterator[float]:
    """The simplest polynomial: the present one, a linear one from the scan, or one grown."""
    field, flow = problem.field, problem.flow

    def fit(begin: Callable[[], object] = lambda: None) -> Iterator[float]:
        begin()
        problem.tunables = Tunables(field)
        yield from minimise(problem, 2 * ITERATIONS, tolerance=1e-2, damping=1e-5)
        yield from refine(problem)
        if select:
            yield from reselect(problem, ITERATIONS, _floor(problem))
            problem.correct(reweigh=False)

    def rival(begin: Callable[[], object]) -> Iterator[float]:
        if problem.loss() > 3 * _floor(problem) and problem.effort.calls < EFFORT:
            yield from contest(problem, fit(begin))

    def grow(degree: int) -> None:
        low = field.mask.new_tensor([len(term) <= degree for term in field.terms])
        field.set_polynomial(field.coefficients, field.mask | low[:, None])

    yield from fit()
    scan = Scan(problem, field)
    for with_direct in [False, True] if direct is None and flow.gain.numel() else [bool(direct)]:
        yield from rival(partial(scan.take_best, 1, with_direct))
    for degree in _degrees(field)[1:]:
        if degree == 2 or whiteness(problem.residuals()) < NOISE:
            yield from rival(partial(grow, degree))
    if direct is None and flow.has_direct.any():
        yield from rival(lambda: flow.has_direct.zero_())
    yield from try_whole_orders(problem)


def try_whole_orders(problem: SimulationFit) -> Iterator[float]:
    """α = 1 is the simpler model: take it for each order that the data do not put below 1."""
    flow = problem.flow
    plain = not problem.field.uses_network and len(flow.order.whole) == 1
    # A network's smooth misfit says nothing about a small difference in α.
    near = 0.9 if plain or whiteness(problem.residuals()) > NOISE else 0.997

    def make_whole(index: int) -> Iterator[float]:
        orders = flow.order().detach()
        close, orders[index] = bool(orders[index] > 0.9), 1
        flow.order.set(orders)
        if plain:  # where the solution grows fast, a small change of order needs new coefficients
            restore, loss = problem.save(), problem.loss()
            Scan(problem, problem.field).take_order(1.0)
            fit_starts(problem)
            if close and not problem.loss() < loss:
                restore()
        problem.held_orders = flow.order.whole.clone()
        problem.tunables = Tunables(problem.field, network=True)
        ridge = problem.loss() / problem.count * 1e-3
        yield from minimise(problem, 4, ridge=ridge, anchor=problem.vector())
        problem.correct(reweigh=False)
        yield from minimise(problem, ITERATIONS // 2, ridge=ridge, anchor=problem.vector())
        problem.held_orders = torch.zeros_like(problem.held_orders)

    for index in torch.nonzero(((flow.order() > near) | plain) & ~flow.order.whole)[:, 0].tolist():
        yield from contest(problem, make_whole(index))


@torch.no_grad()
def finish(model: "NeuralFDE", whole: bool = False) -> Iterator[float]:
    problem = model.problem(whole)
    settle_starts(problem)
    if model.field.uses_network:
        yield from refine(problem, ITERATIONS // 2 if whole else ITERATIONS)
        yield from try_whole_orders(problem)
        return
    yield from search(problem, model.hparams["direct"], select=model.hparams["field"] == "default")
    if (
        whole
        and model.field.network is not None
        and len(problem.data) == 1
        and unexplained(problem)
    ):
        # One record's last stretch cannot vouch for a network, so its fit to the whole must.
        restore, loss, weights = problem.save(), problem.loss(), problem.weights
        yield from add_network(problem)
        problem.weights = weights
        if not problem.loss() < NETWORK_GAIN * loss:
            restore()


def unexplained(problem: SimulationFit) -> bool:
    large = problem.loss() > NETWORK_FLOOR * problem.count + 10 * _floor(problem)
    return large and whiteness(problem.residuals()) < NOISE


def switch_network_on(problem: SimulationFit) -> None:
    field, flow = problem.field, problem.flow
    if not field.uses_network:
        solution = problem.solve()
        rates = (
            field.rate_scale if solution is None else solution.rates.square().mean((0, 1)).sqrt()
        )
        field.switch_network_on(rates.maximum(1e-3 * flow.spread))
    problem.tunables = Tunables(field, network=True)


def add_network(problem: SimulationFit) -> Iterator[float]:
    switch_network_on(problem)
    yield from refine(problem)
    yield from try_whole_orders(problem)


@torch.no_grad()
def network(model: "NeuralFDE") -> Iterator[float]:
    problem = model.problem()
    settle_starts(problem)
    problem.correct()
    if unexplained(problem):
        yield from add_network(problem)
