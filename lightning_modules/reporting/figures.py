"""Pictures of prediction against truth, and of the loss profile over the order."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from datamodules.atomic import replacing
from datamodules.trajectories import Trajectories

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".pdf", ".svg")
MOST_TRAJECTORIES = 3
MOST_STATES = 4
MOST_POINTS = 2000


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
    count, states = min(len(data), MOST_TRAJECTORIES), data.names.states[:MOST_STATES]
    figure, axes = _figure(len(states), count, 4.2 if count > 1 else 8.0, 2.2)
    for column in range(count):
        length, context = int(data.lengths[column]), int(data.context[column])
        shown = slice(
            max(0, 2 * context - length - 50), length, 1 + (length - context) // MOST_POINTS
        )
        times = data.times[column, shown].cpu().numpy()
        steps = np.diff(times)
        for row, name in enumerate(states):
            panel = axes[row, column]
            truth, model = (x[column, shown, row].cpu().numpy() for x in (data.states, predicted))
            panel.plot(times, truth, ".", color="0.45", markersize=4, label="data")
            if np.isfinite(truth).sum() * 2 > len(truth) and np.nanmax(truth) > np.nanmin(truth):
                margin = 0.5 * (np.nanmax(truth) - np.nanmin(truth))
                model = np.where(np.abs(model - np.nanmean(truth)) < 4 * margin, model, np.nan)
            panel.plot(times, model, color="C3", linewidth=1.2, label="prediction")
            if band is not None:
                width = band[column, shown, row].numpy()
                panel.fill_between(
                    times, model - width, model + width, color="C3", alpha=0.2, lw=0, label="band"
                )
            if context > 1:
                panel.axvspan(
                    times[0], float(data.times[column, context - 1]), color="0.92", label="history"
                )
            if len(steps) > 1 and steps[-1] > 100 * steps[0] > 0 and (np.diff(steps) > 0).all():
                panel.set_xscale("log")
            panel.set(
                ylabel=_plain(name) if column == 0 else "",
                xlabel="time" if row == len(states) - 1 else "",
            )
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def _fields(data: Trajectories, predicted: Tensor) -> "Figure":
    """Space against time in one dimension. In more, a slice through the last snapshot."""
    states, length = data.names.states[:MOST_STATES], int(data.lengths[0])
    checked = bool(data.states[0, length - 1].isfinite().any())
    figure, axes = _figure(len(states), 3 if checked else 1, 4.2 if checked else 6.0, 2.8)
    space = [_plain(name) for name in data.names.space]
    for row, name in enumerate(states):
        truth, model = (x[0, :length, ..., row].cpu().numpy() for x in (data.states, predicted))
        if len(data.grid) == 1:
            extent = (float(data.times[0, 0]), float(data.times[0, -1]), 0, data.periods[0])
            labels, when = ("time", space[0]), ""
        else:
            truth, model = (x[-1].reshape(*data.grid[:2], -1)[..., 0] for x in (truth, model))
            extent = (0, data.periods[0], 0, data.periods[1])
            labels, when = (space[0], space[1]), f" at t = {float(data.times[0, -1]):.3g}"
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
            image = panel.imshow(values.T, origin="lower", aspect="auto", extent=extent, **style)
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
