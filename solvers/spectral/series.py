"""Fourier series fitted to short records that are not periodic.

Records are (samples, columns, channels) in float64. All columns of a channel share one cutoff,
which is the one that best predicts a sample left out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The highest degree of the polynomial that takes up the mismatch between a record's two ends.
DEGREE = 10
# Columns that are enough to choose a cutoff from.
JURY = 64
# Residuals that are tried at once. More would leave the processor's cache.
BATCH_VALUES = 2**17


class Fit(NamedTuple):
    """The smoothed values and their rates, and how far each rate can be trusted, in (0, 1]."""

    values: Tensor
    rates: Tensor
    trust: Tensor  # broadcasts against the rates
    band: Tensor  # for each channel, the cutoff as a share of the Nyquist frequency
    error: Tensor  # for each channel, the typical error of a sample predicted from the others


def _trust(variance: Tensor) -> Tensor:
    """1 for a rate as certain as the typical one, and less in proportion for the others."""
    return (2 * variance.nanmedian() / variance.clamp(min=1e-300)).clamp(max=1)


def _jury(columns: int, size: int = JURY) -> Tensor:
    """Drawn at random, since a fixed stride could meet the same few grid points again and again."""
    return torch.randperm(columns, generator=torch.Generator().manual_seed(0))[:size]


def _filter(spectrum: Tensor, keep: Tensor, length: int) -> Tensor:
    return torch.fft.irfft(spectrum * keep[:, None], length, dim=0)


class _Continuation:
    """For even samples: modes up to a cutoff, plus a polynomial fitted to the modes above it."""

    def __init__(self, length: int, like: Tensor) -> None:
        self.length = length
        x = torch.linspace(-1, 1, length, dtype=like.dtype, device=like.device)
        values = [torch.ones_like(x), x]
        slopes = [torch.zeros_like(x), torch.ones_like(x)]
        for k in range(1, min(DEGREE, length - 1)):  # Legendre's recurrences
            slopes.append(slopes[-2] + (2 * k + 1) * values[-1])
            values.append(((2 * k + 1) * x * values[-1] - k * values[-2]) / (k + 1))
        self._spectrum = torch.fft.rfft(torch.stack(values[1:], 1), dim=0)
        self._slopes = torch.stack(slopes[1:], 1) * (2 / (length - 1))
        self._degrees = torch.arange(1, len(values), device=like.device)
        self.modes = torch.arange(len(self._spectrum), device=like.device)
        self.omega = self.modes.to(like.dtype) * (2 * math.pi / length)

    def _bases(self, cutoffs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q and R of the polynomials less their low modes, and the columns of Q that are sound."""
        high = self.modes > cutoffs[:, None]
        tails = torch.fft.irfft(self._spectrum.T * high[:, None], self.length)
        basis, factor = torch.linalg.qr(tails.mT)
        spare = (self.length - 2 * cutoffs[:, None] - 1).clamp(min=1)
        large = factor.diagonal(dim1=1, dim2=2).abs() > 1e-10 * self.length**0.5
        return basis, factor, (large & (self._degrees <= spare)).int().cumprod(1).bool()

    def tails(self, cutoff: int) -> tuple[Tensor, Tensor]:
        """An orthonormal basis of the polynomials less their low modes, and its slopes."""
        basis, factor, sound = (part[0] for part in self._bases(self.modes.new_tensor([cutoff])))
        rank = int(sound.sum())
        derivative = 1j * self.omega * (self.modes <= cutoff)
        low = _filter(self._spectrum[:, :rank], derivative, self.length)
        slopes = torch.linalg.solve_triangular(
            factor[:rank, :rank], self._slopes[:, :rank] - low, upper=True, left=False
        )
        return basis[:, :rank], slopes

    @torch.no_grad()
    def left_out_errors(self, spectrum: Tensor, cutoffs: Tensor) -> Tensor:
        """Mean squares (cutoffs, degrees, channels), from a spectrum (channels, columns, modes)."""
        basis, _, sound = self._bases(cutoffs)
        basis = basis.mT.contiguous()
        high = self.modes > cutoffs[:, None]
        residual = torch.fft.irfft(spectrum * high[:, None, None], self.length)
        weights = residual.flatten(1, 2) @ basis.mT
        squares = []
        for k in range(len(self._degrees)):
            residual.flatten(1, 2).addcmul_(weights[..., k, None], basis[:, k, None], value=-1)
            squares.append(residual.square().mean(2))
        # One minus each sample's leverage. A product sums the degrees, since on CUDA torch has no
        # deterministic cumsum of floats.
        up_to = (self._degrees[:, None] >= self._degrees).to(basis.dtype)
        low = (2 * cutoffs[:, None, None] + 1).to(basis.dtype) / self.length
        free = 1 - low - up_to @ basis.square()
        half = free[..., : (self.length + 1) // 2]  # the other half is its mirror image
        median = half[..., :: 1 + self.length // 256].quantile(0.5, -1, True, interpolation="lower")
        # The cap keeps the two ends, which are extrapolated, from deciding for all samples.
        inflation = free.maximum(1e-3 * median).pow(-2)
        errors = (torch.stack(squares, 1) @ inflation[..., None])[..., 0] / self.length
        return errors.where(sound[..., None] & (free.sum(-1, keepdim=True) > 0.5), math.inf)

    def choose(self, spectrum: Tensor, cutoffs: list[int]) -> list[tuple[int, int, float]]:
        """Each channel's cutoff, degree and error, from the spectrum (modes, columns, channels)."""
        jury = spectrum[:, _jury(spectrum.shape[1])].permute(2, 1, 0).contiguous()
        values = self.length * max(len(self._degrees), jury[..., 0].numel())
        batches = self.modes.new_tensor(cutoffs).split(max(1, BATCH_VALUES // values))
        errors = torch.cat([self.left_out_errors(jury, batch) for batch in batches])
        least, places = errors.flatten(0, 1).nan_to_num(math.inf, math.inf).min(0)
        return [
            (cutoffs[place // len(self._degrees)], place % len(self._degrees) + 1, error)
            for place, error in zip(places.tolist(), least.sqrt().tolist(), strict=True)
        ]


def fit_even(y: Tensor, cutoff: int | None = None, continuation: bool = True) -> Fit:
    """A fit to samples one unit of time apart. Without `continuation` it is the plain real FFT."""
    length, _, channels = y.shape
    model = _Continuation(length, y)
    spectrum = torch.fft.rfft(y, dim=0)
    highest = (length - 1) // 2
    if not continuation:
        choices = [(highest if cutoff is None else min(cutoff, highest), 0, 0.0)] * channels
    elif length <= 3:
        choices = [(0, length - 1, 0.0)] * channels
    else:
        top = min(highest - 1, int(0.95 * highest))
        cutoffs = {0, top, *(round(top * 0.85**k) for k in range(int(math.log(top + 1) / 0.16)))}
        choices = model.choose(spectrum, sorted(cutoffs) if cutoff is None else [min(cutoff, top)])
    parts = []
    for channel, (kept, degree, _) in enumerate(choices):
        basis, slopes = (part[:, :degree] for part in model.tails(kept if degree else 0))
        low = model.modes <= kept
        values = _filter(spectrum[..., channel], low, length)
        weights = basis.T @ (y[..., channel] - values)
        rates = _filter(spectrum[..., channel], 1j * model.omega * low, length) + slopes @ weights
        variance = 2 * model.omega[low].square().sum() / length + slopes.square().sum(1)
        parts.append((values + basis @ weights, rates, _trust(variance)[:, None]))
    band, _, error = y.new_tensor(choices).T
    values, rates, trust = (torch.stack(part, -1) for part in zip(*parts, strict=True))
    return Fit(values, rates, trust, band / (length / 2), error)


class _Regression:
    """Least squares for a Fourier series at any times, with high modes held back by a ridge.

    The period is twice the record's length, so its ends need not meet. The equations are solved
    in their dual form, one for each sample.
    """

    def __init__(self, x: Tensor, y: Tensor) -> None:
        """x in [0, 1] and y, NaN where missing, are (columns, samples)."""
        self.modes = torch.arange(2 * x.shape[1] + 8, dtype=x.dtype, device=x.device)
        angle = math.pi * x[..., None] * self.modes
        self.basis = torch.cat([angle.cos(), angle.sin()], -1)
        self.seen = y.isfinite()
        self.mean = y.nanmean(1, keepdim=True)
        self.y = (y - self.mean).nan_to_num()

    def power(self, cutoff: float) -> Tensor:
        power = (1 + (self.modes / cutoff) ** 2) ** -5
        return (power / power.sum()).repeat(2)

    def kernel(self, cutoff: float) -> Tensor:
        basis = self.basis * self.seen[..., None]
        return (basis * self.power(cutoff)) @ basis.mT

    def left_out_errors(self, cutoff: float, ridges: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(self.kernel(cutoff))
        inverse = 1 / (values.clamp(min=0)[..., None] + ridges)
        errors = vectors @ (inverse * (vectors.mT @ self.y[..., None])) / (vectors**2 @ inverse)
        # The mean of a low power, so that a few samples at the edge of a gap do not decide.
        return errors[self.seen].abs().mean(0) * math.sqrt(math.pi / 2)

    def solve(self, cutoff: float, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
        """Values, slopes and the slopes' variance."""
        kernel = self.kernel(cutoff)
        power = self.power(cutoff)
        kernel.diagonal(dim1=1, dim2=2).add_(ridge)
        cos, sin = self.basis.chunk(2, -1)
        omega = math.pi * self.modes.repeat(2)
        weighted = (self.basis * self.seen[..., None] * power).mT
        across = (torch.cat([-sin, cos], -1) * omega) @ weighted
        solved = torch.linalg.solve(kernel, torch.cat([self.y[..., None], across.mT], -1))
        prior = (power * omega**2).sum() / 2
        variance = (prior - (across * solved[..., 1:].mT).sum(-1)).clamp(min=1e-12 * float(prior))
        values = (self.basis @ (weighted @ solved[..., :1]))[..., 0] + self.mean
        return values, (across @ solved[..., :1])[..., 0], variance


def fit_uneven(y: Tensor, t: Tensor) -> Fit:
    """A fit to samples at times t (samples, columns), with NaN for those that are missing."""
    length, columns, _ = y.shape
    span = t[-1] - t[0]
    x = ((t - t[0]) / span).T
    ridges = 10.0 ** torch.arange(-13, 1, dtype=y.dtype, device=y.device)
    cutoffs = [2.0**k for k in range(int(math.log2(length)) + 2)]
    parts = []
    for channel in y.permute(2, 1, 0):
        jury = _Regression(x[_jury(columns, JURY // 4)], channel[_jury(columns, JURY // 4)])
        errors = torch.stack([jury.left_out_errors(cutoff, ridges) for cutoff in cutoffs])
        row, column = divmod(int(errors.nan_to_num(math.inf).argmin()), len(ridges))
        solved = [
            _Regression(*block).solve(cutoffs[row], float(ridges[column]))
            for block in zip(x.split(64), channel.split(64), strict=True)
        ]
        values, slopes, variance = (torch.cat(part).T for part in zip(*solved, strict=True))
        trust = _trust((variance / span**2).flatten()).view(variance.shape)
        band = min(1.0, cutoffs[row] * float(ridges[column]) ** -0.1 / length)
        parts.append((values, slopes / span, trust, y.new_tensor(band), errors[row, column]))
    return Fit(*(torch.stack(part, -1) for part in zip(*parts, strict=True)))
