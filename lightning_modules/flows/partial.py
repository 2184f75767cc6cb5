"""The flow of a PDE: a pointwise field of the states, the controls and spectral derivatives."""

import math
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from datamodules import ranks
from datamodules.targets import Derivative, Targets, smoothed
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fields.equation import coefficients
from lightning_modules.fields.field import Field
from lightning_modules.fields.tunables import input_jacobian
from lightning_modules.fitting.matching import Samples, candidates
from lightning_modules.flows.base import Flow
from solvers.controls import Control, NoControl, SeparableControl
from solvers.spectral.exponential import Derivatives, Integrator, Nonlinear
from solvers.spectral.space import Grid, Operator, resample

# Points in the table of samples, and in one block of snapshots.
SAMPLES = 2**18
BLOCK = 2**15
REACTION_FEATURES = 40
# Points that go through the network or the library at once on a CPU, where they then stay in the
# cache.
CACHED_BLOCK = 4096
# Local error, and the steps that a roll-out may take: in all, and for each of its samples.
STRICT = (1e-7, 4000, 8)
QUICK = (3e-6, 600, 2)
# A network is less accurate than that, and dear to evaluate.
NETWORK_SLACK = 30
# Validation runs on this many grid points at once, and is scored at this many times.
VALIDATION_POINTS, VALIDATION_TIMES, VALIDATION_SPAN = 2**11, 40, 1000


def partial_validation(
    data: Trajectories, derivative: Derivative, band: Sequence[int]
) -> Trajectories:
    """A few trajectories, smoothed if they are noisy, and thinned so that steps can be long."""
    most = max(2, min(8, VALIDATION_POINTS // math.prod(data.grid)))
    data = data.windows(VALIDATION_SPAN, 1, most, (data.context - 1).clamp(min=0))
    states, _, _, (_, error) = smoothed(data, derivative._replace(scheme="fourier", cutoff=None))
    raw = data.states
    rough = raw[:, 0].movedim(-1, 1)
    grid = Grid(data.grid, data.periods, raw.device)
    # Noise shows in space as well. Roughness in time alone comes from sparse sampling.
    lost = (rough - grid.invert(grid.transform(rough) * grid.within(band))).square().mean().sqrt()
    noisy, samples = float(lost) > 0.2 * float(error.mean()) > 0, data.times.shape[1]
    # Smoothing is poorest at a record's ends, which would make a poor start.
    kept = torch.arange(int(data.lengths.min()) // 20 if noisy else 0, samples)
    if not data.control.jumps(data.times).any():  # a step must not straddle them
        kept = kept[torch.linspace(0, len(kept) - 1, VALIDATION_TIMES).round().long().unique()]
    states = states[:, kept] if noisy else raw[:, kept]
    if noisy:
        states = grid.invert(grid.transform(states.movedim(-1, 2)) * grid.within(band)).movedim(
            2, -1
        )
    return replace(data, times=data.times[:, kept], states=states)


class PartialFlow(Flow):
    """`band` is the highest mode on each axis that enters a derivative, and `modes` a roll-out.

    A roll-out has a grid of its own, so the data's may be as fine as it likes. Unless `weak`
    is off, the network is matched in the lower half of the band, as the polynomial is.
    """

    def __init__(
        self,
        field: Field,
        operators: Sequence[Operator],
        periods: Sequence[float],
        band: Sequence[int],
        modes: Sequence[int],
        weak: bool = True,
    ) -> None:
        self.field, self.operators, self.weak = field, operators, weak
        self.periods, self.band, self.modes = periods, band, modes
        self.states = len(field.rate_scale)
        self.pointwise = len(field.centre) - self.states * len(operators)

    def on(self, data: Trajectories) -> "PartialFlow":
        """A longer domain needs more modes to hold the same wavelengths."""
        other = copy(self)
        stretch = [new / old for new, old in zip(data.periods, self.periods, strict=True)]
        other.periods = data.periods
        other.band, other.modes = (
            [math.ceil(k * s - 1e-6) for k, s in zip(each, stretch, strict=True)]
            for each in (self.band, self.modes)
        )
        return other

    def inputs(self, states: Tensor, controls: Tensor) -> Tensor:
        """From (rows, *grid, channels) to the field's inputs, (rows, *grid, inputs)."""
        grid = Grid(states.shape[1:-1], self.periods, states.device)
        spectrum = grid.transform(states.movedim(-1, 1)) * grid.within(self.band)
        slopes = [
            grid.invert(spectrum * grid.symbol(*op.orders, inverse=op.inverse))
            for op in self.operators
        ]
        return torch.cat([grid.invert(spectrum), controls.movedim(-1, 1), *slopes], 1).movedim(
            1, -1
        )

    def _low_modes(self, grid: Grid) -> Tensor:
        """Where rates are matched. High derivatives magnify the noise and the aliasing above."""
        return grid.within([max(min(k, 4), k // 2) for k in self.band])

    def samples(self, targets: Targets) -> Samples:
        grid = Grid(targets.states.shape[1:-1], self.periods, self.field.centre.device)
        points, low = math.prod(grid.shape), self._low_modes(grid)
        rows = evenly(len(targets.states), max(8, SAMPLES // points))
        blocks = rows.split(max(1, BLOCK // points))
        inputs = [
            self.inputs(targets.states[k], targets.controls[k]).flatten(0, -2) for k in blocks
        ]
        rates = targets.rates[rows].flatten(0, -2)
        weights = targets.trust[rows].sqrt().repeat_interleave(points)[:, None].expand_as(rates)

        def project(values: Tensor) -> Tensor:
            fields = values.reshape(-1, *grid.shape, values[0].numel()).movedim(-1, 1)
            return grid.invert(grid.transform(fields) * low).movedim(1, -1).reshape(values.shape)

        return Samples(
            torch.cat(inputs), rates, weights, points, project if self.weak else lambda x: x
        )

    def regression(self, targets: Targets, samples: Samples) -> tuple[Tensor, int]:
        return self._weak_form(targets, self.field.monomials)

    def beside_network(self, targets: Targets) -> Tensor:
        """The terms with derivatives that are needed if the reaction may be any smooth function.

        Random features of the states and controls stand for the network, and are projected out.
        """
        field, generator = self.field, torch.Generator().manual_seed(0)
        directions, shifts = (
            torch.randn(rows, REACTION_FEATURES, generator=generator).to(field.centre)
            for rows in (self.pointwise, 1)
        )

        def features(inputs: Tensor) -> Tensor:
            values = ((inputs - field.centre) / field.reach)[..., : self.pointwise]
            return torch.cat([(values @ directions + shifts).tanh(), field.monomials(inputs)], -1)

        grams, count = self._weak_form(targets, features)
        local = grams.new_tensor(
            [
                *[True] * REACTION_FEATURES,
                *(max(term, default=0) < self.pointwise for term in field.terms),
                False,
            ],
            dtype=torch.bool,
        )
        across = grams[:, local]
        left = (
            grams
            - across.mT @ torch.linalg.pinv(across[..., local], rtol=1e-11, hermitian=True) @ across
        )
        left = (left * ~local * ~local[:, None])[:, REACTION_FEATURES:, REACTION_FEATURES:]
        return candidates(field, left, count, prices=(0.3,))[-1]

    def _weak_form(
        self, targets: Targets, features: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        """Gram matrices in the low modes alone."""
        device = self.field.centre.device
        grid = Grid(targets.states.shape[1:-1], self.periods, device)
        low = self._low_modes(grid)

        def gram(rows: Tensor) -> Tensor:
            states, rates, controls, trust = (part[rows] for part in targets[:4])
            terms = features(self.inputs(states, controls)).movedim(-1, 0)
            table = torch.cat(
                [
                    grid.transform(x)[..., low]
                    for x in (terms, (rates / self.field.rate_scale).movedim(-1, 0))
                ]
            )
            table = torch.view_as_real(table * trust.sqrt()[:, None]).flatten(1)
            return table @ table.T

        points = CACHED_BLOCK if device.type == "cpu" else SAMPLES
        total = ranks.summed(gram, len(targets.states), points // math.prod(grid.shape), device)
        count = len(total) - self.states
        picks = [[*range(count), count + state] for state in range(self.states)]
        independent = len(targets.states) * int(low.sum()) * max(0.05, float(targets.band.max()))
        return torch.stack([total[pick][:, pick] for pick in picks]), max(64, int(independent))

    def start(self, history: Trajectories) -> Tensor:
        return history.states[torch.arange(len(history)), history.lengths - 1].double()

    @torch.no_grad()
    def rollout(self, y0: Tensor, times: Tensor, control: Control) -> Tensor:
        shape, y0 = y0.shape[1:-1], y0.movedim(-1, 1)
        # A start with finer detail than the training data gets the modes that it needs.
        own = Grid(shape, self.periods, y0.device).band(y0) if self.strict else self.band
        modes = [max(m, min(k, 4 * m)) for m, k in zip(self.modes, own, strict=True)]
        grid = Grid([8 * math.ceil(m / 3) for m in modes], self.periods, y0.device)
        y0, drive = _regrid(y0, grid, self.periods, modes), self._drive(control, grid)
        linear, nonlinear = self._split(grid, y0, drive(times[:, evenly(times.shape[1], 5)]))
        tol, total, each = STRICT if self.strict else QUICK
        tol *= NETWORK_SLACK if self.field.uses_network else 1
        shortest = float((times[:, -1] - times[:, 0]).max()) / max(total, each * times.shape[1])
        integrator = Integrator(grid, modes, linear, nonlinear, drive)
        fields = integrator.solve(y0, times, shortest or 1.0, tol, self.field.spread[: self.states])
        states = y0.new_empty(*times.shape, *shape, self.states)
        for index, values in enumerate(fields):
            states[:, index] = resample(values, shape).movedim(1, -1)
        return states.masked_fill_(states.isinf(), math.nan)

    @staticmethod
    def _drive(control: Control, grid: Grid) -> Callable[[Tensor], Tensor]:
        if isinstance(control, SeparableControl):
            profile = resample(control.profile.movedim(-1, 1), grid.shape).movedim(1, -1)
            control = SeparableControl(profile, control.signal)
        if isinstance(control, NoControl):
            return lambda t: t.new_zeros(*t.shape, 0, *grid.shape)
        return lambda t: resample(control(t).movedim(-1, 2), grid.shape)

    def _place(self, index: int) -> tuple[int, Operator]:
        """The state and the operator behind an input that is not a control."""
        if index < self.states:
            return index, Operator((0,) * len(self.periods))
        operator, state = divmod(index - self.pointwise, self.states)
        return state, self.operators[operator]

    def _split(self, grid: Grid, y0: Tensor, controls: Tensor) -> tuple[Tensor, Nonlinear]:
        """The field as a linear part, which holds its stiffness, and the rest.

        For each derivative of second order or more, the linear part takes the middle of the
        range of the field's slope in it. What is left is then weaker, and stable in explicit steps.
        """
        field = self.field
        controls = controls.transpose(0, 1)[:, : max(1, BLOCK // 8 // y0[0].numel())]
        probe = y0[: controls.shape[1]].expand(len(controls), *[-1] * y0.ndim)
        inputs = self.inputs(*(x.flatten(0, 1).movedim(1, -1) for x in (probe, controls))).flatten(
            0, -2
        )
        inputs = inputs[evenly(len(inputs), 1024)].nan_to_num()
        slopes = (
            input_jacobian(field, inputs, inputs.shape[-1])
            .quantile(inputs.new_tensor([0.01, 0.99]), dim=0)
            .mean(0)
        )
        table, linear = (
            coefficients(field),
            y0.new_zeros(self.states, *grid.modes[0].shape, dtype=torch.complex128),
        )
        products = [
            {tuple(term): float(c) for term, c in zip(field.terms, column, strict=True) if c}
            for column in table.T
        ]
        for index in (*range(self.states), *range(self.pointwise, len(field.centre))):
            state, operator = self._place(index)
            constant = products[state].get((index,), 0.0)
            involved = (field.uses_network and index in field.seen) or any(
                index in term and len(term) > 1 for term in products[state]
            )
            slope = (
                float(slopes[state, index]) if involved and sum(operator.orders) >= 2 else constant
            )
            if slope and not field.offset[index]:
                linear[state] += slope * grid.symbol(*operator.orders, inverse=operator.inverse)
                products[state][index,] = constant - slope
        products = [{term: c for term, c in each.items() if c} for each in products]
        needed = {index for each in products for term in each for index in term}
        needed |= set(field.seen) if field.uses_network else set()
        offsets, single = field.offset.tolist(), deepcopy(field).float()

        def nonlinear(derivatives: Derivatives, control: Tensor) -> Tensor:
            values = {}
            for index in needed:
                if self.states <= index < self.pointwise:
                    values[index] = control[:, index - self.states]
                else:
                    state, operator = self._place(index)
                    values[index] = derivatives(
                        *operator.orders, inverse=operator.inverse, state=state
                    )
            if field.uses_network:
                seen = torch.stack([values[index] for index in field.seen], -1).float()
                parts = seen.flatten(0, -2).split(CACHED_BLOCK if seen.is_cpu else seen.numel())
                with torch.autocast(seen.device.type, enabled=False):
                    rates = torch.cat([single.residual(part) for part in parts])
                rates = rates.view(*seen.shape[:-1], -1).movedim(-1, 1).double().contiguous()
            else:
                rates = torch.zeros_like(y0)
            for state, each in enumerate(products):
                for term, coefficient in each.items():
                    factors = [values[k] - offsets[k] if offsets[k] else values[k] for k in term]
                    rates[:, state].add_(
                        math.prod(factors[1:], start=factors[0]) if term else 1, alpha=coefficient
                    )
            return rates

        return linear, nonlinear


def _regrid(y0: Tensor, grid: Grid, periods: Sequence[float], modes: Sequence[int]) -> Tensor:
    """On the roll-out's grid, without folding finer modes into those that it keeps."""
    own = Grid(y0.shape[2:], periods, y0.device)
    return resample(own.invert(own.transform(y0) * own.within(modes)), grid.shape)
