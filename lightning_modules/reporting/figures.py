"""Pictures of prediction against truth, of a fit's residuals, and of the profile of an order."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from datamodules.atomic import replacing
from datamodules.trajectories import Trajectories, evenly
from lightning_modules.fitting.metrics import scored_errors
from lightning_modules.fitting.noise import correlation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DIAGNOSIS = "fit/diagnosis"
FORMATS = (".png", ".pdf", ".svg")
MOST_TRAJECTORIES = 3
MOST_STATES = 4
MOST_POINTS = 2000
MOST_LAGS = 40


def _figure(rows: int, columns: int, width: float, height: float) -> tuple["Figure", np.ndarray]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * columns, height * rows + 0.4), layout="constrained", dpi=80)
    return figure, figure.subplots(rows, columns, squeeze=False)


def _plain(name: str) -> str:
    """A user's name, kept from being read as mathematics."""
    return name.replace("$", r"\$")


def save(figure: "Figure", path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=120)


def comparison(data: Trajectories, predicted: Tensor, band: Tensor | None = None) -> "Figure":
    """`band` is the half-width of an interval around the prediction."""
    return _fields(data, predicted) if data.grid else _curves(data, predicted, band)


def _curves(data: Trajectories, predicted: Tensor, band: Tensor | None) -> "Figure":
    count = min(len(data), MOST_TRAJECTORIES)
    states = data.names.states[:MOST_STATES]
    figure, axes = _figure(len(states), count, 4.2 if count > 1 else 8.0, 2.2)
    for (state, row), panel in np.ndenumerate(axes):
        length = int(data.lengths[row])
        context = int(data.context[row])
        first = max(0, 2 * context - length - 50)
        shown = slice(first, length, 1 + (length - context) // MOST_POINTS)
        times = data.times[row, shown].numpy()
        truth = data.states[row, shown, state].numpy()
        model = _curve(panel, times, truth, predicted[row, shown, state].numpy())
        if band is not None:
            width = band[row, shown, state].numpy()
            ends = model - width, model + width
            panel.fill_between(times, *ends, color="C3", alpha=0.2, lw=0, label="band")
        if context > 1:
            end = float(data.times[row, context - 1])
            panel.axvspan(times[0], end, color="0.92", label="history")
        panel.set_ylabel(_plain(states[state]) if row == 0 else "")
        panel.set_xlabel("time" if state == len(states) - 1 else "")
    _legend(figure, axes[0, 0])
    return figure


def _curve(panel: "Axes", times: np.ndarray, truth: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Gives the part of the model that is near enough to be drawn."""
    panel.plot(times, truth, ".", color="0.45", markersize=4, label="data")
    if np.isfinite(truth).sum() * 2 > len(truth) and np.nanmax(truth) > np.nanmin(truth):
        reach = 2 * (np.nanmax(truth) - np.nanmin(truth))
        model = np.where(np.abs(model - np.nanmean(truth)) < reach, model, np.nan)
    panel.plot(times, model, color="C3", linewidth=1.2, label="prediction")
    steps = np.diff(times)
    if len(steps) > 1 and steps[-1] > 100 * steps[0] > 0 and (np.diff(steps) > 0).all():
        panel.set_xscale("log")
    return model


def _legend(figure: "Figure", *panels: "Axes") -> None:
    entries: dict[str, Any] = {}
    for panel in panels:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    place: Any = "outside upper center"
    figure.legend(entries.values(), entries, loc=place, ncols=8, frameon=False)


def diagnosis(
    data: Trajectories,
    predicted: Tensor,
    held_out: Tensor | None,
    short: bool,
    functions: Sequence[Mapping[str, Any]],
) -> "Figure":
    """A fit over its data, its residuals, and their correlation with themselves and controls.

    More runs are drawn if they are `short` parts of a record. A last row has the curves of any
    learnt `functions`.
    """
    if data.grid:
        return _fields(data, predicted)
    states = data.names.states[:MOST_STATES]
    figure, axes = _figure(len(states) + bool(functions), 3 + bool(data.names.controls), 4.0, 2.6)
    if functions:
        _functions(axes[-1], functions)
        axes = axes[:-1]
    errors, seen = scored_errors(predicted.numpy(), data)
    seen &= np.isfinite(errors)
    residuals = np.where(seen, -errors, np.nan)
    controls = data.control(data.times).numpy()
    for state, (name, panels) in enumerate(zip(states, axes, strict=True)):
        for row in evenly(len(data), MOST_TRAJECTORIES * (8 if short else 1)).tolist():
            length = int(data.lengths[row])
            shown = slice(0, length, 1 + length // MOST_POINTS)
            times = data.times[row, shown].numpy()
            truth = data.states[row, shown, state].numpy()
            _curve(panels[0], times, truth, predicted[row, shown, state].numpy())
            panels[1].plot(times, residuals[row, shown, state], ".", color="0.45", markersize=3)
            if held_out is not None:
                _shade(panels[:2], times, held_out[row, shown].numpy())
        panels[1].set_xscale(panels[0].get_xscale())
        panels[1].axhline(0, color="C3", linewidth=0.8)
        panels[0].set_ylabel(_plain(name))
        own = residuals[..., state]
        _correlations(panels[2], own, {"": own})
        for panel in panels[3:]:
            columns = np.moveaxis(controls, -1, 0)
            _correlations(panel, own, dict(zip(data.names.controls, columns, strict=True)))
    titles = ("Free run", "Data less free run", "Autocorrelation", "Correlation with past controls")
    for column, panel in enumerate(axes[0]):
        panel.set_title(titles[column], fontsize="medium")
        axes[-1, column].set_xlabel("time" if column < 2 else "lag, in samples")
    _legend(figure, axes[0, 0], axes[0, -1])
    return figure


def _shade(panels: np.ndarray, times: np.ndarray, where: np.ndarray) -> None:
    style = {"color": "C0", "alpha": 0.12, "lw": 0, "label": "held out"}
    for panel in panels:
        panel.fill_between(times, 0, 1, where, transform=panel.get_xaxis_transform(), **style)


def _functions(panels: np.ndarray, functions: Sequence[Mapping[str, Any]]) -> None:
    for panel, curve in zip(panels, functions, strict=False):
        panel.plot(curve["x"], curve["y"], color="C2")
        panel.set(xlabel=_plain(curve["argument"]), ylabel=_plain(curve["name"]))
    for panel in panels[len(functions) :]:
        panel.set_axis_off()


def _correlations(panel: "Axes", residuals: np.ndarray, signals: dict[str, np.ndarray]) -> None:
    """The shaded band holds 95 % of the correlations that white residuals would have."""
    count = max(1, np.isfinite(residuals).sum())
    lags = max(1, min(MOST_LAGS, residuals.shape[1] // 3))
    for name, signal in signals.items():
        centred = signal - signal.mean() if name else signal
        found = correlation(residuals, centred, lags)
        panel.plot(found, ".-", markersize=4, linewidth=1, label=_plain(name))
    panel.axhspan(-2 / count**0.5, 2 / count**0.5, color="0.85", label="white noise")
    panel.set_ylim(-1.05, 1.05)


def _fields(data: Trajectories, predicted: Tensor) -> "Figure":
    """Space against time in one dimension. In more, a slice through the last snapshot."""
    states = data.names.states[:MOST_STATES]
    length = int(data.lengths[0])
    checked = bool(data.states[0, length - 1].isfinite().any())
    figure, axes = _figure(len(states), 3 if checked else 1, 4.2 if checked else 6.0, 2.8)
    space = [_plain(name) for name in data.names.space]
    even = [np.arange(n) * period / n for n, period in zip(data.grid, data.periods, strict=True)]
    points = [*map(np.array, data.coordinates)] or even
    for row, name in enumerate(states):
        truth, model = (x[0, :length, ..., row].cpu().numpy() for x in (data.states, predicted))
        if len(data.grid) == 1:
            across = [data.times[0, :length].numpy(), points[0]]
            labels = ["time", space[0]]
            when = ""
        else:
            truth, model = (x[-1].reshape(*data.grid[:2], -1)[..., 0] for x in (truth, model))
            across = points[:2]
            labels = space[:2]
            when = f" at t = {float(data.times[0, -1]):.3g}"
        known = truth if checked else model if np.isfinite(model).any() else np.zeros(1)
        limits = {"vmin": np.nanmin(known), "vmax": np.nanmax(known)}
        error = model - truth
        size = np.nanmax(np.abs(np.nan_to_num(error, posinf=0, neginf=0))) or 1.0
        pictures = {
            "data": (truth, limits),
            "prediction": (model, limits),
            "error": (error, {"vmin": -size, "vmax": size, "cmap": "RdBu_r"}),
        }
        for panel, title in zip(axes[row], pictures if checked else ["prediction"], strict=True):
            values, style = pictures[title]
            image = panel.pcolormesh(*across, values.T, shading="nearest", rasterized=True, **style)
            panel.set(title=f"{_plain(name)}, {title}{when}", xlabel=labels[0], ylabel=labels[1])
            figure.colorbar(image, ax=panel)
    return figure


def profile(curves: dict[str, list[tuple[float, float]]], orders: list[float]) -> "Figure":
    """Each curve holds the excess loss over α, in units of its 95 % limit."""
    figure, axes = _figure(1, len(curves), 5.0, 3.0)
    for panel, (name, points), order in zip(axes[0], curves.items(), orders, strict=True):
        panel.plot(*zip(*sorted(points), strict=True), "o-", label="refitted field")
        panel.axhline(1, color="0.4", linestyle="--", label="95 % limit")
        panel.axvline(order, color="C3", label="estimate")
        panel.set(xlabel=_plain(name), ylabel="excess loss / limit")
        panel.set_yscale("symlog", linthresh=2)  # a sharp minimum's neighbours lie far above it
        panel.set_ylim(-0.1, max(4, panel.get_ylim()[1]))
        panel.ticklabel_format(axis="x", useOffset=False)
        panel.locator_params(axis="x", nbins=4)
    axes[0, 0].legend(fontsize="small")
    return figure
