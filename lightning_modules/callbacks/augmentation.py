"""Algorithm 1 of the Fourier NODE paper: feed the model's own midpoints back to the derivative."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, LightningModule, Trainer

from datamodules.trajectories import Trajectories
from lightning_modules.callbacks.schedule import Weights
from lightning_modules.flows.base import Flow
from solvers.ode import refine

if TYPE_CHECKING:
    from lightning_modules.fnode import FNODE

# A doubling that does not cut the validation error to this share is the last.
WORTH_ANOTHER = 0.8
# State values that are rolled out at once.
BLOCK = 2**15


def with_midpoints(flow: Flow, doublings: int, data: Trajectories) -> Trajectories:
    """`data` with N samples turned into 2N − 1, `doublings` times over.

    Each interval is solved from its first sample, and the miss at its second is spread along it,
    so every new sample rests on both neighbours. The observed samples stay as they are.
    """
    pieces = 2**doublings
    count, samples = data.times.shape
    times, _ = refine(data.times, torch.full_like(data.index[0, 1:], pieces))
    intervals = times.unfold(1, pieces + 1, pieces).flatten(0, 1)
    owner = torch.arange(count).repeat_interleave(samples - 1)
    first, second = (part.flatten(0, 1) for part in (data.states[:, :-1], data.states[:, 1:]))
    paths = torch.cat(
        [
            flow.rollout(first[rows].double(), intervals[rows], data.control.take(owner[rows])).to(
                first.dtype
            )
            for rows in torch.arange(len(first)).split(max(1, BLOCK // first[0].numel()))
        ]
    )
    share = torch.linspace(0, 1, pieces + 1, dtype=paths.dtype, device=paths.device)
    paths += share.view(-1, *[1] * (first.ndim - 1)) * (second - paths[:, -1])[:, None]
    paths[:, 0] = first
    states = torch.cat([paths[:, :-1].reshape(count, -1, *first.shape[1:]), data.states[:, -1:]], 1)
    return replace(data, times=times, states=states)


class Augmentation(Callback):
    """Acts when the schedule has ended a round of matching.

    Attributes:
        doublings: How often N has been doubled in the targets now in use.
        weights: Of the field that solved for their midpoints, from which a resumed fit redoes it.
    """

    def __init__(self, model: "FNODE", most: int) -> None:
        self.model, self.most = model, most
        self.doublings = 0
        self.weights: Weights = {}
        self._before: tuple[int, Weights, float] | None = None
        self._rounds = 0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedule = self.model.schedule
        if not schedule.waiting:
            return
        _, error, kept = schedule.record[-1]
        promising = kept
        if self._before is not None:  # this round came after a doubling
            doublings, weights, earlier = self._before
            promising = kept and error < WORTH_ANOTHER * earlier
            if not kept:
                self._use(doublings, weights)
        # Step 4: stop if validation is under the threshold.
        done = error <= max(self.model.threshold, schedule.stage.goal) or self._rounds == self.most
        if done or not promising or not self.model.gains_from_midpoints(error):
            self._before, self._rounds = None, 0
            schedule.advance()
            return
        # Steps 5 and 6: solve for the midpoints, and set N to 2N − 1. K rises with it.
        self._before, self._rounds = (self.doublings, self.weights, error), self._rounds + 1
        self._use(min(self.most, self.doublings + 1), deepcopy(self.model.field.state_dict()))
        # Step 2 again.
        schedule.repeat(f" (N = {self.model.targets().samples})")

    def _use(self, doublings: int, weights: Weights) -> None:
        self.doublings, self.weights = doublings, weights
        fill = None
        if doublings:
            flow = deepcopy(self.model.flow)
            flow.field.load_state_dict(weights)
            fill = partial(with_midpoints, flow, doublings)
        self.model.data.augment(fill)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.doublings:
            self._use(self.doublings, self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("doublings", "weights", "_before", "_rounds")
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)
