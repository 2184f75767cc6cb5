"""Rates from neighbouring samples, for the quiet part of a record that spans many decades.

A Fourier series spreads its error evenly, so that of the large values swamps the small ones. The
polynomial through a few neighbours has an error in proportion to what happens there.
"""

import math

import torch
from torch import Tensor

from solvers.spectral.series import BATCH_VALUES

# Samples that each polynomial passes through.
POINTS = 9
# Where an even record's changes vary less than this, its series is accurate beside all of them.
RANGE = 1e3
# Noise that is estimated from so few samples can come out this many times too low.
MARGIN = 50
# The relative error of samples that have been through float32.
STRAIGHT = torch.finfo(torch.float32).eps


def mend_quiet_parts(
    y: Tensor, t: Tensor, values: Tensor, rates: Tensor, regular: bool
) -> tuple[Tensor, Tensor]:
    """A series' `values` and `rates`, replaced wherever the neighbours prove them wrong.

    All are (samples, records, points, channels), except for t (samples, records). `regular`
    records are those that the FFT has fitted.
    """
    if len(y) < 2 * POINTS:  # too few to tell the noise
        return values, rates
    changes = _nearby_maximum(y.diff(dim=0).abs().amax(2))
    doubtful = torch.nonzero((changes.amax(0) > RANGE * changes.amin(0)) | (not regular))
    if len(doubtful) == 0:
        return values, rates
    values = values.clone()
    rates = rates.clone()
    for batch in doubtful.split(max(1, BATCH_VALUES // (4 * len(y) * y.shape[2]))):
        records, channels = batch.T
        where = (slice(None), records, slice(None), channels)
        own, slopes = (part[where].transpose(0, 1).contiguous() for part in (y, rates))
        local, bound = _local_rates(own, t[:, records, None])
        wrong = ((slopes - local).abs() > bound).transpose(0, 1)
        values[where] = own.transpose(0, 1).where(wrong, values[where])
        rates[where] = local.transpose(0, 1).where(wrong, slopes.transpose(0, 1))
    return values, rates


def _nearby_maximum(values: Tensor) -> Tensor:
    """Over nine entries along the first axis, and NaN if one of them is."""
    values = values.detach()
    for reach in (1, 3):
        before = torch.cat([values[:1].expand_as(values)[:reach], values[:-reach]])
        after = torch.cat([values[reach:], values[-1:].expand_as(values)[:reach]])
        values = values.maximum(before).maximum(after)
    return values


def _local_rates(y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes of Newton's polynomials, and a bound on their errors.

    The next divided difference is read as noise, which covers truncation too. Errors of
    alternating sign do the most harm, so their differences tell how much noise is amplified.
    """
    index = torch.arange(len(y), device=y.device)
    first = (index - POINTS // 2).clamp(0, len(y) - POINTS)
    divided = y
    slope = torch.zeros_like(y)
    worst = torch.ones_like(t)
    gain = torch.zeros_like(t)
    product = torch.ones_like(t)
    derivative = torch.zeros_like(t)
    for k in range(1, POINTS + 1):
        span = t[k:] - t[:-k]
        divided = divided.diff(dim=0).div_(span)
        worst = (worst[1:] + worst[:-1]).div_(span)
        if k == 2:
            bends = divided.abs() > STRAIGHT * worst * y[1:-1].abs()
        if k < POINTS:
            lag = t - t.index_select(0, first + k - 1)
            product, derivative = product * lag, product.addcmul(derivative, lag)
            slope.addcmul_(divided.index_select(0, first), derivative)
            gain.addcmul_(worst.index_select(0, first), derivative.abs())
    # Near an end the window moves inwards, so that it holds as many differences as elsewhere.
    inset = POINTS // 2
    noise = _nearby_maximum(divided.abs() / worst)[first.clamp(inset, len(divided) - 1 - inset)]
    # Samples on a straight line may be rounded ones, whose noise no difference shows.
    curved = _nearby_maximum(bends)[first + POINTS // 2 - 1]
    return slope, (noise * (MARGIN * gain)).where(curved, math.inf)
