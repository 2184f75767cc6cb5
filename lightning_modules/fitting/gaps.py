"""Fills the empty cells inside a history."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.ranks import CPU
from datamodules.trajectories import Trajectories
from lightning_modules.fields.system import Model
from lightning_modules.fitting.forecast import HISTORY, forecast, interpolated
from lightning_modules.fitting.noise import Noise
from lightning_modules.fitting.simulation import first_guess, fitted_starts, observed, residual_of
from lightning_modules.flows.ordinary import PATIENT, TIGHTEST, OrdinaryFlow


def within_history(model: Model, data: Trajectories, device: torch.device = CPU) -> Tensor:
    """Estimates for the empty cells inside each history, and NaN elsewhere.

    Short stretches are fitted from both sides. What they miss at the samples around a gap is
    spread over it, as far as it is misfit and not noise. A field goes on from its last snapshot.
    """
    data, filled = interpolated(model, data), torch.full_like(data.states, math.nan).double()
    inside = data.index < data.context[:, None]
    known = data.mask.flatten(2).all(-1) if data.grid else data.mask.any(-1)
    rows, samples = torch.nonzero(known & inside).T
    opens = pad(rows.diff(), (1, 0), value=1).bool()
    number = torch.arange(len(rows)) - torch.nonzero(opens)[:, 0][opens.cumsum(0) - 1]
    span = 1 if data.grid else len(rows) if model.system.orders else HISTORY // 2
    # The last stretch is long enough to tell a hidden state.
    left = torch.bincount(rows)[rows] - number
    cuts = opens | ((number % span == 0) & (left > span // 2))
    rows, first = rows[cuts], torch.where(opens & (not data.grid), 0, samples)[cuts]
    follows = pad(rows.diff() == 0, (0, 1))
    ends = torch.where(follows, first.roll(-1) + 1, data.context[rows])
    empty = (~data.mask).flatten(2).any(-1).cumsum(1)
    wanted = empty[rows, ends - 1] > pad(empty, (1, 0))[rows, first]
    if not wanted.any():
        return filled
    rows, first, ends = rows[wanted], first[wanted], ends[wanted]
    parts = data.cut(rows, first, ends)
    paths = forecast(model, parts, device=device) if data.grid else _bridged(model, parts)
    part, place = torch.nonzero(parts.index < (ends - first)[:, None]).T
    filled[rows[part], first[part] + place] = paths[part, place]
    return filled


def _bridged(model: Model, parts: Trajectories) -> Tensor:
    if model.system.orders:
        paths = forecast(model, replace(parts, context=parts.lengths)).numpy()
    else:
        flow = OrdinaryFlow.of(parts.times, parts.control, 1000 * TIGHTEST, PATIENT)
        residual = residual_of(model, flow, parts)
        starts = fitted_starts(residual, model, first_guess(model, residual.truth))
        paths = observed(model, flow, flow.solve(model, starts)).copy()
    misses, times = parts.states.numpy() - paths, parts.times.numpy()
    seen = np.isfinite(misses)
    shares = 1 - Noise.of(misses, seen, keep=-1).nugget
    for row, state in zip(*np.nonzero(seen.any(1) & ~seen.all(1)), strict=True):
        own = seen[row, :, state]
        paths[row, :, state] += shares[state] * np.interp(
            times[row], times[row, own], misses[row, own, state]
        )
    return torch.from_numpy(paths)
