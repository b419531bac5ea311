"""One user's recommendations, and why: after figure 11 of the MSAN paper."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastpoi.data.sequences import Sequences
from fastpoi.data.text import quoted, terminal_text
from fastpoi.errors import InputError
from fastpoi.nn import NextPOIHead
from fastpoi.runs.run import Moment, Run

_SHOWN, _CATEGORIES, _SUMMED = 10, 8, 1000
_RETURN, _NEW = "#d95f02", "#1b9e77"


def user_figure(run: Run, user: Any, at: Moment | None) -> Figure:
    best = run.recommend(user, k=_SUMMED, at=at)
    ranker, (histories, _, sequences) = run.loaded().ranker, next(run.requests(user, None, at, 1))
    if not len(sequences.poi):
        raise InputError(f"user {quoted(user)} has no check-in before that time, so there is nothing to draw")
    attention, intention = ranker.explain(sequences)
    placed = histories.visits.placed[-len(sequences.poi) :]
    names = np.array([*ranker.model.corpus.category_names.to_pylist(), ""], object)

    figure = Figure((13, 8), layout="constrained")
    panels = figure.subplot_mosaic(
        [["map", "list"], ["map", "intention"], ["attention", "attention"]], width_ratios=(3, 2)
    )
    figure.suptitle(f"User {_label(user)}: {run.config.model} after {len(histories.visits.poi):,} check-ins")
    sizes = np.full(len(placed), 0.05) if attention is None else attention / attention.max()
    _draw_map(panels["map"], sequences.coords[placed], sizes[placed], best[:_SHOWN])
    _draw_list(panels["list"], best[:_SHOWN])
    if attention is None:
        panels["attention"].set_axis_off()
    else:
        _draw_attention(panels["attention"], sequences, attention, names, isinstance(run.model.head, NextPOIHead))
    if intention is not None:
        title, shares = "Predicted intention", pd.Series(intention, names[:-1])
    else:
        weights = np.exp(best["score"] - best["score"].max())
        title, shares = (
            f"Predicted intention (top {len(best):,} POIs)",
            pd.Series((weights / weights.sum()).to_numpy(), best["category"]),
        )
    _draw_intention(panels["intention"], title, shares[shares.index != ""].groupby(level=0).sum().nlargest(_CATEGORIES))
    return figure


def _label(text: Any, limit: int = 30) -> str:
    text = terminal_text(str(text))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _draw_map(axes: Axes, history: np.ndarray, sizes: np.ndarray, best: pd.DataFrame) -> None:
    """Only what has coordinates of its own is drawn."""
    if not len(history):
        axes.set_axis_off()
        axes.set_title("No coordinates, so no map")
        return
    here, best = history[-1], best.dropna(subset="latitude")

    def km(coords: np.ndarray) -> np.ndarray:
        east = ((coords[:, 1] - here[1] + 180) % 360 - 180) * np.cos(np.radians(here[0]))
        return np.stack([east, coords[:, 0] - here[0]]) * 111.195

    past, shown = km(history), km(best[["latitude", "longitude"]].to_numpy())
    axes.plot(*past[:, -10:], color="lightgrey", linewidth=1, zorder=0, label="last ten check-ins")
    axes.scatter(
        past[0],
        past[1],
        s=8 + 300 * sizes,
        alpha=0.3,
        linewidths=0,
        label="history, sized by attention",
    )
    for chosen, color, label in ((best["is_return"], _RETURN, "return"), (~best["is_return"], _NEW, "new")):
        if chosen.any():
            axes.scatter(
                shown[0, chosen], shown[1, chosen], marker="D", s=28, color=color, label=f"recommended: {label}"
            )
    axes.scatter(0, 0, marker="*", s=160, color="black", label="last check-in")
    # One far trip must not shrink the rest to a dot.
    usual = np.abs(past).max(0) <= 1.5 * np.quantile(np.abs(past).max(0), 0.9)
    inside = np.hstack([past[:, usual], shown, [[-0.2, 0.2], [-0.2, 0.2]]])
    middle, half = (inside.max(1) + inside.min(1)) / 2, np.ptp(inside, axis=1).max() * 0.56
    axes.set(
        xlim=(middle[0] - 1.4 * half, middle[0] + 1.4 * half), ylim=(middle[1] - half, middle[1] + half), aspect="equal"
    )
    axes.set(xlabel="km east of the last check-in", ylabel="km north")
    labels: dict[tuple[float, ...], list[int]] = {}  # POIs at nearly one spot share a label
    for rank, point in zip(best["rank"], shown.T, strict=True):
        spot = next((spot for spot in labels if np.abs(point - spot).max() < half / 12), tuple(point))
        labels.setdefault(spot, []).append(rank)
    for (x, y), ranks in labels.items():
        axes.annotate(", ".join(map(str, ranks)), (x, y), (7, 5), textcoords="offset points", weight="bold")
    axes.legend(fontsize="small")


def _draw_list(axes: Axes, best: pd.DataFrame) -> None:
    axes.set(title="Recommendations", xlim=(0, 1), ylim=(_SHOWN + 0.5, 0.5))
    axes.set_axis_off()
    for row in best.to_dict("records"):
        color = _RETURN if row["is_return"] else _NEW
        cells = (
            row["rank"],
            _label(row["category"] or row["poi"]),
            "" if np.isnan(row["distance_km"]) else f"{row['distance_km']:.1f} km",
            "return" if row["is_return"] else "new",
        )
        for x, cell in zip((0, 0.08, 0.68, 0.87), cells, strict=True):
            axes.text(x, row["rank"], str(cell), color=color, va="center")


def _draw_attention(axes: Axes, sequences: Sequences, attention: np.ndarray, names: np.ndarray, returns: bool) -> None:
    back = np.arange(1 - len(attention), 1)
    axes.vlines(back, 0, attention, linewidth=min(6, max(1, 500 / len(attention))))
    title = "Chance of going back to each past check-in" if returns else "Attention on each past check-in"
    axes.set(title=title, xlabel="check-ins before the last", ylim=(0, attention.max() * 1.25))
    labelled: list[int] = []
    for at in np.argsort(-attention)[:20]:
        if len(labelled) < 4 and all(abs(at - other) > len(attention) / 7 for other in labelled):
            labelled.append(at)
            axes.text(
                back[at],
                attention[at],
                _label(names[sequences.category[at]], 22),
                ha="center",
                va="bottom",
                size="small",
            )


def _draw_intention(axes: Axes, title: str, shares: pd.Series) -> None:
    if shares.empty:
        axes.set_axis_off()
        axes.set_title("No categories, so no intention")
        return
    axes.barh(-np.arange(len(shares)), shares.to_numpy(), tick_label=[_label(name, 24) for name in shares.index])
    axes.set(title=title, xlabel="share")
