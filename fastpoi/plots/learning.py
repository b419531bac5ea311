"""What a run learned: its losses and scores by epoch, and its curves."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from fastpoi.ops.curves import Curve, interpolate
from fastpoi.runs.run import Run

_PANELS = {
    "poi_loss": "POI loss per check-in",
    "intention_loss": "Intention loss per check-in",
}
_TIME_TICKS = {
    0: "0",
    3600: "1 h",
    6 * 3600: "6 h",
    86_400: "1 d",
    7 * 86_400: "1 wk",
    30 * 86_400: "1 mo",
    335 * 86_400: "11 mo",
}
_KM_TICKS = {0: "0", 0.1: "100 m", 1: "1 km", 10: "10 km", 100: "100 km", 1000: "1,000 km"}


def training_figure(run: Run) -> Figure | None:
    """None before the first epoch has ended."""
    history = run.history
    if not history:
        return None
    names, metric = list(history[0]), run.config.stop_on
    figure = Figure((3.6 * max(len(names), 2), 3.2), layout="constrained")
    figure.suptitle(f"{run.config.model}, protocol {run.config.protocol}")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.plot(np.arange(len(history)) + 1, [entry[name] for entry in history], marker="o", markersize=3)
        if metric in names:
            axes.axvline(
                int(np.argmax([entry[metric] for entry in history])) + 1,
                color="grey",
                linestyle=":",
                label="best epoch",
            )
            axes.legend(frameon=False)
        axes.set(title=_PANELS.get(name, f"Validation {name}"), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def curves_figure(run: Run) -> Figure | None:
    """A row for each part of the model that has curves, and a line for each head. None if there are none."""
    parts = run.model.learned_curves()
    if not parts:
        return None
    kinds = [kind for kind in range(3) if any(curves[kind] is not None for curves in parts.values())]
    figure = Figure((4.4 * len(kinds), 2.8 * len(parts)), layout="constrained")
    figure.supylabel("added to the score", fontsize="medium")
    for row, (part, curves) in zip(figure.subplots(len(parts), len(kinds), squeeze=False), parts.items(), strict=True):
        for axes, kind in zip(row, kinds, strict=True):
            curve = curves[kind]
            if curve is None:
                axes.set_visible(False)
                continue
            if isinstance(curve, Curve):
                _draw(axes, curve, is_time=kind == 0)
            else:
                axes.plot(np.arange(25), curve[:, [*range(24), 0]].T.cpu())
                axes.set(xticks=range(0, 25, 6), xlabel="hours")
            axes.set_title(f"{part}: {('time gap', 'distance', 'time-of-day gap')[kind]}")
            if len(axes.lines) > 1:
                axes.legend(
                    [f"head {head + 1}" for head in range(len(axes.lines))], frameon=False, fontsize="small", ncols=2
                )
    return figure


def _draw(axes: Axes, curve: Curve, is_time: bool) -> None:
    knots = curve.values.shape[1]
    x = curve.unit * (2 ** torch.linspace(0, knots - 1, 8 * (knots - 1) + 1, dtype=torch.float64) - 1)
    y = interpolate(Curve(curve.values.cpu(), curve.unit), x).T
    if knots == 2:
        axes.plot(x / 86_400 if is_time else x, y)
        axes.set_xlabel("days" if is_time else "km")
        return
    # The knots double, so they are evenly spaced on this axis.
    axes.plot((1 + x / curve.unit).log2(), y)
    ticks = {np.log2(1 + at / curve.unit): label for at, label in (_TIME_TICKS if is_time else _KM_TICKS).items()}
    shown = {at: label for at, label in ticks.items() if at == 0 or 0.08 * (knots - 1) < at <= knots - 1}
    axes.set_xticks(list(shown), list(shown.values()))
    axes.xaxis.set_minor_locator(NullLocator())
