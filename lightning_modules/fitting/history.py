"""Estimates a starting state from a history of noisy or partial samples."""

from collections.abc import Callable

import torch
from torch import Tensor

# Residuals at least this white are taken for noise, which the fit averages out. Anything smoother
# is the model's own misfit, and the latest samples then know better.
WHITE = 0.6
FEWEST_TO_JUDGE = 6


@torch.no_grad()
def fit_start(
    simulate: Callable[[Tensor], Tensor],
    guess: Tensor,
    truth: Tensor,
    spread: Tensor,
    iterations: int = 6,
) -> tuple[Tensor, Tensor]:
    """Gauss-Newton on each trajectory's start. Returns the starts and their simulated paths.

    `simulate` maps starts (copies, trajectories, states) to paths (copies, trajectories, samples,
    states). `truth` has NaN where nothing was observed, and may hold only the leading states.
    """
    count, observed = guess.shape[-1], truth.shape[-1]
    nudges = torch.eye(count + 1, count, dtype=guess.dtype, device=guess.device).roll(1, 0) * 1e-5
    seen = truth.isfinite()
    best = torch.full_like(guess[:, 0], torch.inf)
    start, step, chosen = guess, torch.zeros_like(guess), None
    for _ in range(iterations):
        trial = start + step * spread
        paths = simulate(trial + nudges[:, None] * spread)
        errors = torch.where(seen, (paths[..., :observed] - truth) / spread[:observed], 0).flatten(
            2
        )
        loss = errors[0].square().sum(1).nan_to_num(torch.inf)
        better = loss < best
        settled = (loss - best).abs() <= 1e-3 * loss
        start, best = torch.where(better[:, None], trial, start), torch.where(better, loss, best)
        chosen = (
            paths[0] if chosen is None else torch.where(better[:, None, None], paths[0], chosen)
        )
        slopes = ((errors[1:] - errors[0]) / 1e-5).nan_to_num(0, 0, 0).permute(1, 2, 0)
        gram = slopes.mT @ slopes + 1e-9 * torch.eye(count, dtype=guess.dtype, device=guess.device)
        newton = -torch.linalg.solve_ex(gram, slopes.mT @ errors[0, ..., None]).result[..., 0]
        step = torch.where(better[:, None], newton.nan_to_num(0, 0, 0).clamp(-2, 2), step / 4)
        if (settled | (step.abs().amax(1) < 1e-7)).all():
            break
    assert chosen is not None
    return start, chosen


def looks_like_noise(errors: Tensor) -> Tensor:
    """For each trajectory, from scaled errors (trajectories, samples, states) with NaN for none."""
    steps = errors.diff(dim=1)
    rough = steps.square().nanmean((1, 2)) / (2 * errors.square().nanmean((1, 2)))
    return (rough >= WHITE) & (steps.isfinite().any(-1).sum(1) >= FEWEST_TO_JUDGE)


def nearest_observed(states: Tensor, fallback: Tensor) -> Tensor:
    """Each state's first value along the second axis, or `fallback` where it has none."""
    first = states.gather(1, states.isfinite().int().argmax(1, keepdim=True))[:, 0]
    return torch.where(first.isfinite(), first, fallback)
