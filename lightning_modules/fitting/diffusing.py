"""The study of a time-fractional PDE, which is simulated whole, from its first snapshot."""

import math
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from datamodules.errors import require
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.system import Model
from lightning_modules.fitting.fit import Fit
from lightning_modules.fitting.partial import PartialStudy
from lightning_modules.fitting.settling import FractionalFit
from lightning_modules.fitting.simulation import Simulation
from lightning_modules.flows.diffusing import FractionalFieldFlow
from lightning_modules.flows.fractional import FractionalFlow

# In a fit's own roll-outs: the grid points of all trajectories, and the snapshots of each.
POINTS, SNAPSHOTS = 2**12, 200


def _kept(data: Trajectories) -> torch.Tensor:
    """Ever fewer snapshots with time, unless a control moves between them."""
    count = data.times.shape[1]
    if count <= SNAPSHOTS or data.names.controls:
        return torch.arange(count)
    return ((count - 1) * torch.linspace(0, 1, SNAPSHOTS).double() ** 2).round().long().unique()


def _few(data: Trajectories) -> Trajectories:
    return data.take(evenly(len(data), max(2, POINTS // math.prod(data.grid))))


def corrected(fit: FractionalFit) -> FractionalFit:
    """With the mesh's error taken out."""
    residual = fit.residual
    assert residual.given is not None
    flow = residual.flow.tuned(fit.model, residual.given, 0.0)
    return replace(fit, residual=replace(residual, flow=flow))


class FractionalFieldStudy(PartialStudy):
    def suited(self, model: Model) -> Self:
        return self.where(domain=model.system.domain)

    def record(self, whole: bool) -> Trajectories:
        """Memory cannot skip a stretch, so of one or two trajectories the end is held out."""
        held_out = self.source.splits.held_out
        data = self.observed(whole or held_out is not None)
        require(
            not data.times[:, 0].any(),
            "a field with memory needs a snapshot at its origin; leave out --data.origin",
        )
        return data if whole or held_out is None else data.until(data.lengths - held_out.sum(1))

    def make_validation(self) -> Trajectories:
        if self.source.splits.held_out is None:
            return _few(self.source.splits.validation)
        return replace(self.record(whole=True), context=self.record(whole=False).lengths)

    def thinned(self, whole: bool) -> Trajectories:
        data = _few(self.record(whole))
        kept = _kept(data)
        return replace(data, times=data.times[:, kept], states=data.states[:, kept].double())

    def simulation(self, model: Model, whole: bool = False) -> FractionalFit:
        domain = model.system.domain
        assert domain is not None
        data = self.thinned(whole)
        record = _few(self.record(whole))
        flow: FractionalFlow = FractionalFieldFlow.over(record, data.times, model.system.time_unit)
        truth = np.where(domain.inside(data.states.shape[2:]), data.states, math.nan)
        truth[:, 0] = math.nan
        residual = Simulation(flow, truth, self.weights(model, truth), data.states[:, 0].numpy())
        return Fit(residual, model, np.zeros((len(data), 0)))

    def whole_fit(self, model: Model) -> FractionalFit:
        return self.remembered(
            ("whole fit", model), lambda: corrected(self.simulation(model, True))
        )
