"""The studies of equations that a user has written."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import require
from datamodules.trajectories import Trajectories
from lightning_modules.fields.expressions import TIME
from lightning_modules.fields.grammar import statements
from lightning_modules.fields.language import Written, written
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import NAMED, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.ladder import Rung, climbed, ladder
from lightning_modules.fitting.matching import Matching
from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.fitting.simulation import tuned
from lightning_modules.fitting.study import Study
from lightning_modules.flows import driving

MATCHED_ROWS = 2000


def _with_guesses(model: Model, options: Mapping[str, Any], earlier: Model | None) -> Model:
    """The block's centre holds each guess, or a value between its bounds, or zero for neither."""
    names, given = model.system.names, options["parameters"] or {}
    for option in ("parameters", "per_trajectory"):
        for name in options[option] or ():
            known = ", ".join(names) or "none"
            require(
                name in names, f"--model.{option}: {name!r} is not among the parameters: {known}"
            )
    low, high, centre = (
        np.full(len(names), -np.inf),
        np.full(len(names), np.inf),
        [0.0] * len(names),
    )
    lags = [lag.value[1] for _, lag in model.system.delays if lag.op == "parameter"]
    low[lags] = 0
    if earlier is not None:
        before = zip(earlier.system.names, earlier.parameters[NAMED].values.tolist(), strict=True)
        given = {name: value for name, value in before if name in names} | given
    for name, value in given.items():
        place = names.index(name)
        if not isinstance(value, list | tuple):
            centre[place] = value
            continue
        low[place], high[place] = value
        if 0 < value[0] * value[1] < np.inf:
            centre[place] = np.sign(value[0]) * np.sqrt(value[0] * value[1])
    values = np.ones(len(names)).clip(low, high)
    return model.with_block(NAMED, Block.of(values, low < high, low, high, centre))


class WrittenStudy(Study):
    """Subclasses say how their kind is fitted. The memo's "given" model, if any, has guesses."""

    # Of the search for optima, at most.
    rounds = 8

    @property
    def written(self) -> Written:
        def read() -> Written:
            blank = self.library.blank
            model, unknowns = written(statements(self.options["equations"]), blank.system)
            for name, block in blank.parameters.blocks.items():
                model = model.with_block(name, block)
            return Written(_with_guesses(model, self.options, self.memo.get("given")), unknowns)

        return self.remembered("written", read)

    def rungs(self, whole: bool = False, most: int | None = None) -> list[Rung]:
        """On about `most` samples at most."""
        raise NotImplementedError

    def matching(self) -> Rung | None:
        """A residual that needs no simulation, where the data give one."""
        return None

    def inputs_along(self, fit: Fit | None) -> Tensor:
        """A table of the model's inputs at the samples. A field's need no simulation."""
        if fit is None or fit.model.system.domain:
            return self.library.probe
        flow = fit.residual.flow
        states = flow.solve(fit.model, fit.starts)
        table = np.concatenate([states, driving.drive(fit.model, flow)], -1)
        return torch.from_numpy(table[fit.residual.seen.any(-1)])

    def settled(self, model: Model, whole: bool, most: int | None = None) -> tuple[Fit, int]:
        """With the starts fitted to the model as it is, on the highest rung that it can follow."""

        def improve(fit: Fit) -> Fit:
            return fit.of(model.held()).minimised(6, tolerance=1e-3)

        rungs = self.rungs(whole, most)
        fit, level = climbed(rungs, improve(rungs[0](model.held(), None)), improve)
        return tuned(fit.of(model)), level

    def whole_fit(self, model: Model) -> Fit | None:
        return self.remembered(("whole fit", model), lambda: self.settled(model, True)[0])


def _matching(study: OrdinaryStudy, whole: bool) -> Rung:
    samples, scale = study.samples(whole).draw(MATCHED_ROWS), study.library.rate_scale
    return lambda model, below: Matching.fit(model, samples, scale)


class WrittenOrdinary(WrittenStudy, OrdinaryStudy):
    @property
    def unmeasured(self) -> int:
        system = self.written.model.system
        return sum(name not in system.measured for name in system.states)

    def rungs(self, whole: bool = False, most: int | None = None) -> list[Rung]:
        """A window must be long enough that its hidden starts cannot absorb its errors."""
        data, model, shortest = (
            self.observed(whole),
            self.written.model,
            4 * (1 + self.unmeasured) ** 2,
        )
        return self.remembered(
            ("rungs", whole, most), lambda: ladder(data, model, self.weights, shortest, most)
        )

    def matching(self) -> Rung | None:
        system = self.written.model.system
        plain = system.measures_states and not (
            system.delays or system.jumps or TIME in system.parts
        )
        return _matching(self, False) if plain and not self.unmeasured else None

    @property
    def untold(self) -> int:
        """The states and parameters that only a trajectory's history can tell."""
        system = self.written.model.system
        started = sum(system.states[place] not in system.measured for place, _ in system.starts)
        return self.unmeasured - started + len(self.options["per_trajectory"] or ())

    @property
    def history(self) -> int:
        return max(super().history, 1 + 2 * self.untold)

    def make_validation(self) -> Trajectories:
        """Written starts say what a history could not, so their runs begin at the origin."""
        system = self.written.model.system
        if system.starts and not (system.measures_states and not self.unmeasured):
            return self.source.splits.validation
        windows = super().make_validation()
        return replace(windows, context=windows.context.minimum(windows.lengths - 1))


class WrittenPartial(WrittenStudy, PartialStudy):
    """Roll-outs of a field are too dear for a search, which matches derivatives alone."""

    rounds = 3

    def rungs(self, whole: bool = False, most: int | None = None) -> list[Rung]:
        system = self.written.model.system
        plain = system.measures_states and not (system.hides_states or TIME in system.parts)
        require(
            plain and not (system.delays or system.jumps or system.starts),
            "--model.equations: a field's equations give the rate of each measured state, with no "
            "hidden state, output, start, jump, delay or t",
        )
        require(not self.options["per_trajectory"], "--model.per_trajectory is not for fields")
        return [_matching(self, whole)]

    def settled(self, model: Model, whole: bool, most: int | None = None) -> tuple[Fit, int]:
        return self.rungs(whole)[0](model, None), 0

    def whole_fit(self, model: Model) -> Fit | None:
        return PartialStudy.whole_fit(self, model)
