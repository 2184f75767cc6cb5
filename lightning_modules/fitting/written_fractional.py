"""The study of equations that a user has written, in which ' is D^α."""

from dataclasses import replace
from functools import partial

import numpy as np

from datamodules.errors import require
from datamodules.trajectories import evenly
from lightning_modules.fields.language import Written
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.fractional import HIGHEST_ORDER, FractionalStudy, with_orders
from lightning_modules.fitting.ladder import GROWTH, Rung
from lightning_modules.fitting.written import WrittenStudy

# Where the search for α begins, and the fewest samples that a search looks at.
FIRST_ORDER, SHORTEST = 0.75, 24


class WrittenFractional(WrittenStudy, FractionalStudy):  # type: ignore[misc]
    rounds = 5

    @property
    def written(self) -> Written:
        """An order may lie on either side of 1. Above it, the states start at rest."""

        def read() -> Written:
            model, unknowns = WrittenStudy.written.fget(self)  # type: ignore[attr-defined]
            each = self.options["order_per_state"]
            require(
                not model.system.jumps,
                "--model.equations: a state with memory cannot jump; use a control in its rate",
            )
            require(
                not (each and self.options["per_trajectory"]),
                "--model.per_trajectory cannot go with --model.order_per_state",
            )
            model = with_orders(model, [FIRST_ORDER] * (len(model.system.states) if each else 1))
            return Written(model.changed(ORDER, high=HIGHEST_ORDER), unknowns)

        return self.remembered("written with orders", read)

    def rungs(self, whole: bool = False, most: int | None = None) -> list[Rung]:
        """Memory allows no windows, so each rung is a longer beginning of the trajectories."""
        assert self.written.model.system.orders  # reading it refuses a mistake
        data = self.thinned(whole)
        longest = min(data.times.shape[1], most or data.times.shape[1])
        data = data.take(evenly(len(data), max(2, most // longest) if most else len(data)))

        def rung(length: int, model: Model, below: Fit | None) -> Fit:
            part = data.until(data.lengths.clamp(max=length))
            fit = self.fit_to(model, part, (whole, most, length))
            return fit if below is None else replace(fit, starts=below.starts)

        lengths = longest // GROWTH ** np.arange(2, -1, -1)
        return [partial(rung, n) for n in lengths.tolist() if n >= min(SHORTEST, longest)]
