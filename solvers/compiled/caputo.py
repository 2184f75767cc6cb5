"""The implicit steps of a Caputo equation whose rate is a tape."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solvers.compiled.compiling import entry
from solvers.compiled.interpreter import adjoints, effort, newton_room, pointing, solve_implicit
from solvers.compiled.tape import Program
from solvers.compiled.vectors import at, copy
from solvers.fractional.memory import Memory
from solvers.fractional.sweep import Sweep
from solvers.threads import strided

# Newton's last step, as a share of the state's size. What it leaves is about the square of that.
CONVERGED = 1e-7


@entry
def _chunk(
    program: Program, given: Any, states: Any, rates: Any, room: Any, first: int, stride: int
) -> None:
    p, n = pointing(program), program.states
    (base, weights, drive, running, scale), (r, adjoint, vectors, factors, newton) = given, room
    known, weight, allowed = at(vectors, 0), at(vectors, n), at(vectors, 2 * n)
    for sample in range(first, base.shape[1], stride):
        for row in range(len(base)):
            place = row * base.shape[1] + sample
            for i in range(n):
                own, total = (
                    at(weights, (i % len(weights) * weights.shape[1] + row) * weights.shape[2]),
                    0.0,
                )
                for earlier in range(row):
                    total += own[earlier] * rates[earlier, sample, i]
                known[i], weight[i], r[i] = (
                    base[row, sample, i] + total,
                    own[row],
                    states[row, sample, i],
                )
                allowed[i] = CONVERGED * (scale[1, i] + abs(r[i] - scale[0, i]))
            copy(at(r, n), at(drive, place * drive.shape[2]), drive.shape[2])
            if not running[row, sample]:
                copy(at(r, 0), known, n)
            elif not solve_implicit(
                p,
                at(r, 0),
                at(adjoint, 0),
                known,
                weight,
                allowed,
                at(rates, place * n),
                at(factors, 0),
                at(newton, 0),
            ):
                break
            copy(at(states, (place + base.shape[1]) * n), at(r, 0), n)


def march(
    p: Program,
    memory: Memory,
    start: Tensor,
    rate: Tensor,
    drive: Tensor,
    running: Tensor,
    scale: np.ndarray,
) -> tuple[Tensor, Tensor]:
    """The states and rates at the nodes, from those at the origin. NaN from where a sample fails.

    `drive` is (nodes, samples, inputs after the states). Where a sample is not `running`, its rate
    is zero. All samples have the same orders. `scale` is each state's centre and spread.
    """
    n, sweep = p.states, Sweep(memory, rate[..., None])
    states, rates = start.new_full((memory.rows + 1, *start.shape), math.nan), sweep.rates[..., 0]
    states[0] = start
    for first, chunk in zip(range(0, memory.rows, memory.chunk_rows), memory.chunks, strict=True):
        rows = slice(first, min(memory.rows, first + memory.chunk_rows))
        found = torch.zeros_like(rates[rows])
        base = start + sweep.solve(rows, found[..., None])[..., 0]  # what the past alone gives
        weights = chunk.local[None] if chunk.local.ndim == 2 else chunk.local[0]
        parts = (base, weights, drive[1:][rows], running[1:][rows])
        given = (*(part.contiguous().numpy() for part in parts), scale)

        def work(
            sample: int, stride: int, given: Any = given, found: Tensor = found, first: int = first
        ) -> None:
            room = (
                p.registers.copy(),
                adjoints(p),
                np.zeros(3 * n),
                np.zeros(n * (n + 1)),
                newton_room(n),
            )
            _chunk(p, given, states[first:].numpy(), found.numpy(), room, sample, stride)

        strided(work, len(start), 8 * base.numel() * effort(p))
        sweep.solve(rows, found[..., None])
    return states, torch.cat([rate[None], rates])
