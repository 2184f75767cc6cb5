"""The study of a system with memory, which is simulated whole, from its origin."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from datamodules.splitting import without
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.expressions import (
    TIME,
    ZERO,
    Expr,
    control,
    operands,
    output,
    parameter,
    state,
)
from lightning_modules.fields.library import Library, Scaling, centred, ordinary_terms, probe_of
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import DIRECT, ORDER, Model, System
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.judge import Score
from lightning_modules.fitting.remembering import origins
from lightning_modules.fitting.settling import FractionalFit, settled
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.fitting.study import Study, with_start
from lightning_modules.fitting.thinning import MOST_NODES, thinned
from lightning_modules.flows.fractional import FractionalFlow
from lightning_modules.thresholds import USUAL_DEGREE

LOWEST_ORDER, HIGHEST_ORDER = 0.02, 1.99
# The trajectories that a fit looks at, and the samples from which hidden states are estimated.
MOST_TRAJECTORIES, MOST_HISTORY = 64, 32
# The search for terms takes about this many samples, in no fewer trajectories than this.
SEARCHED, FEWEST_SEARCHED = 2**14, 16


def with_orders(model: Model, alpha: Sequence[float] | np.ndarray) -> Model:
    """One for all states, or one for each. An order stays on its own side of 1."""
    above = np.asarray(alpha) > 1
    low = np.where(above, 1.0, LOWEST_ORDER)
    high = np.where(above, HIGHEST_ORDER, 1.0)
    plain = model.where(orders=tuple(parameter(ORDER, k) for k in range(len(alpha))))
    return plain.with_block(ORDER, Block.of(alpha, low=low, high=high))


def with_direct(model: Model, gains: np.ndarray | None) -> Model:
    """With these (outputs, controls) times the controls in the outputs, in place of any others."""

    def is_direct(part: Expr) -> bool:
        return part.op == "mul" and part.args[1].op == "control"

    parts = (operands(expr, "add") for expr in model.system.outputs)
    outputs = [sum((part for part in own if not is_direct(part)), ZERO) for own in parts]
    for place, (row, column) in enumerate(np.ndindex(gains.shape) if gains is not None else ()):
        outputs[row] += parameter(DIRECT, place) * control(column)
    block = None if gains is None else Block.of(gains.ravel())
    return model.where(outputs=tuple(outputs)).with_block(DIRECT, block)


def with_state(model: Model, stem: str, spread: float, rate: Expr = ZERO) -> tuple[Model, Expr]:
    """With a further hidden state, which is given too. Its order is left to the caller."""
    system = model.system
    taken = {*system.states, *system.controls, *system.measured}
    name = next(name for k in range(len(taken) + 1) if (name := stem + "_" * k) not in taken)
    more = model.where(
        states=(*system.states, name),
        rates=(*system.rates, rate),
        centre=(*system.centre, 0.0),
        spread=(*system.spread, float(spread)),
    )
    return more, state(len(system.states))


def with_slopes(model: Model) -> Model:
    """For orders above 1:  y = z + s t,  where s is a constant state, so that each run has its own.

    The Caputo derivative of such an order takes no notice of s t, so D^α y is still D^α z.
    """
    system = model.system
    outputs = []
    for name, expr, spread in zip(system.measured, system.outputs, system.spread, strict=True):
        model, slope = with_state(model, f"{name}_slope", 10 * spread / system.time_unit)
        outputs.append(expr + slope * TIME)
    orders = system.orders * (2 if len(system.orders) > 1 else 1)
    return model.where(outputs=tuple(outputs), orders=orders)


def has_slopes(model: Model) -> bool:
    return any(TIME in part.args for part in operands(model.system.outputs[0], "add"))


class FractionalStudy(Study):
    def make_library(self) -> Library:
        data = self.thinned(whole=True)
        options = self.options
        filled = torch.where(data.mask, data.states, data.states.nanmean((0, 1)))
        inputs = torch.cat([filled, data.control(data.times), data.times[..., None]], -1)
        inputs = inputs[data.mask.any(-1)]
        measured, controls, _ = data.names
        count = len(measured)
        centre, spread, *_ = (tuple(part.tolist()) for part in Scaling.of(inputs[:, :count]))
        # The published recipe, and a user's own parameters, keep the data's unit of time.
        own_unit = options["method"] == "pece" or options["equations"] is not None
        unit = 1.0 if own_unit else float(data.times[data.times > 0].median())
        parts = (measured, controls, measured, (ZERO,) * count, (*map(state, range(count)),))
        system = System(*parts, centre, spread, spread, self.structure.degree, time_unit=unit)
        blank = with_orders(Model(system), [0.99] * (count if options["order_per_state"] else 1))
        seen = [
            *map(output, range(count)),
            *system.inputs[count : None if options["time_input"] else -1],
        ]
        # Beside a network alone, a quadratic stands in while the order is sought.
        highest = {"default": USUAL_DEGREE, "linear": 1}.get(
            options["field"], 2 if len(seen) < 12 else 1
        )
        terms = ordinary_terms(centred(blank, inputs, seen), highest)
        return Library(blank, tuple(terms), tuple(seen), probe_of(inputs), np.array(spread))

    def layers(self, inputs: int) -> tuple[str, Sequence[int]]:
        width, depth = (64, 2) if self.options["field"] == "mlp" else (32, 1)
        return "tanh", [self.options["width"] or width] * (self.options["depth"] or depth)

    def make_validation(self) -> Trajectories:
        """From the origin, as a test runs. A pull along a long history would hide a frail start."""
        splits = self.source.splits
        data = splits.validation
        if splits.held_out is not None and data is not splits.whole:
            first = with_start(replace(data, context=0 * data.context), self.structure.history)
            context = first.context.clamp(min=1).minimum(data.context)
            unscored = (data.index >= context[:, None]) & (data.index < data.context[:, None])
            data = replace(without(data, unscored), context=context)
        return thinned(data.take(evenly(len(data), MOST_TRAJECTORIES // 2)))

    def suited(self, model: Model) -> Self:
        """With as much history as it takes to tell the model's start."""
        system = model.system
        unknown = len(system.states) - len(system.starts)
        if unknown <= len(system.outputs):
            return self
        samples = int(self.source.splits.validation.lengths.median())
        return self.where(history=max(2 * unknown, min(MOST_HISTORY, samples // 8)))

    def validated(self, model: Model) -> tuple[Score, Tensor]:
        return Study.validated(self.suited(model), model)

    def thinned(self, whole: bool) -> Trajectories:
        def make() -> Trajectories:
            data = self.observed(whole)
            most = MOST_TRAJECTORIES
            if self.has_terms and self.options["equations"] is None and not whole:
                most = min(most, max(FEWEST_SEARCHED, SEARCHED // data.times.shape[1]))
            return thinned(data.take(evenly(len(data), most)))

        return self.remembered(("thinned", whole, self.structure.degree), make)

    def is_long(self, whole: bool) -> bool:
        """Whether so many samples are left after thinning that a search takes only the first."""
        return self.thinned(whole).times.shape[1] > MOST_NODES

    def simulation(self, model: Model, whole: bool = False, brief: bool = True) -> FractionalFit:
        """From the first samples. Of a long record, a `brief` one covers only the beginning."""
        whole = whole or not self.options["finish"]  # there is then no refit
        cut = brief and self.is_long(whole)
        data = self.thinned(whole)
        data = data.until(data.lengths.clamp(max=MOST_NODES)) if cut else data
        return self.fit_to(model, data, (whole, cut))

    def fit_to(self, model: Model, data: Trajectories, key: Hashable) -> FractionalFit:
        """`key` tells these data from all others of this study."""
        unit, degree = model.system.time_unit, model.system.degree
        flow = self.remembered(
            ("flow", key, unit, degree),
            lambda: FractionalFlow.of(data.times, data.control.with_degree(degree), unit),
        )
        truth = data.states.double().numpy()
        return Fit(Simulation(flow, truth, self.weights(model, truth)), model, origins(model, data))

    def whole_fit(self, model: Model) -> FractionalFit:
        return settled(self.simulation(model, whole=True))
