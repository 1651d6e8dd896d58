"""Scree plots, loadings and biplots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ppl_models.io.tables import as_table
from ppl_models.plots.style import GREY, colour, grid, text

_MOST_ROWS, _MOST_FACTORS, _MOST_ARROWS, _MOST_POINTS, _MOST_HUES = 50, 12, 12, 5000, 12


def _longest(loadings: np.ndarray, most: int) -> np.ndarray:
    return np.sort(np.argsort(-(loadings**2).sum(1), kind="stable")[:most])


def plot_scree(values: np.ndarray, chance: np.ndarray, kept: int) -> Figure:
    figure, (ax,) = grid(1, size=(5.5, 3))
    ranks = np.arange(1, len(values) + 1)
    ax.plot(ranks, values, marker="o", markerfacecolor="white", color=colour(0), label="data")
    ax.plot(ranks[:kept], values[:kept], "o", color=colour(0), label="in the model")
    ax.plot(ranks, chance, "--", color=GREY, label="shuffled columns, 95th percentile")
    ax.set(xlabel="rank", ylabel="eigenvalue", xticks=ranks, ylim=(0, None))
    ax.legend(frameon=False)
    return figure


def plot_loadings(loadings: np.ndarray, columns: Sequence, factors: Sequence[str]) -> Figure:
    """Of many columns, those with the largest loadings are shown."""
    shown = _longest(loadings, _MOST_ROWS)
    values = loadings[shown, :_MOST_FACTORS]
    figure, (ax,) = grid(1, size=(2.6 + 0.75 * values.shape[1], 0.6 + 0.24 * len(shown)))
    reach = np.abs(values).max()
    figure.colorbar(ax.imshow(values, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto"), label="loading")
    for (i, j), value in np.ndenumerate(values):
        label = f"{value:.2f}" if 0.1 < reach < 100 else f"{value:.2g}"
        ax.text(j, i, label, ha="center", va="center", size=8, color="white" if abs(value) > 0.6 * reach else "black")
    ax.set_xticks(range(values.shape[1]), factors[:_MOST_FACTORS])
    ax.set_yticks(range(len(shown)), [text(columns[j]) for j in shown])
    return figure


def hue_of(X: Any, hue: Any, n: int) -> pd.Series | None:
    """``hue`` labels the rows, or names the column of ``X`` that does."""
    if isinstance(hue, str) and hue not in getattr(X, "columns", ()):
        raise ValueError(f"hue={hue!r} must name a column of X, or be a label for each row.")
    labels = None if hue is None else as_table(X[hue] if isinstance(hue, str) else hue).series(0)
    if labels is not None and len(labels) != n:
        raise ValueError(f"hue must have one label for each of the {n} rows.")
    return labels


def plot_codes(codes: np.ndarray, hue: pd.Series | None, factors: Sequence[str]) -> Figure:
    figure, (ax,) = grid(1, size=(6.5, 5))
    groups, labels = (np.full(len(codes), -1), []) if hue is None else pd.factorize(hue, sort=hue.dtype.kind in "iub")
    thinned = np.arange(len(codes)) % (1 + len(codes) // _MOST_POINTS) == 0
    groups[groups >= _MOST_HUES] = -1
    dots = [
        ax.scatter(*codes[thinned & (groups == i)].T, s=12, color=GREY if i < 0 else colour(i), alpha=0.6, linewidths=0)
        for i in range(-1, min(len(labels), _MOST_HUES))
    ]
    ax.set_aspect("equal", "datalim")
    ax.set(xlabel=factors[0], ylabel=factors[1])
    if len(labels):
        ax.legend(
            dots[1:],
            [text(label) for label in labels[:_MOST_HUES]],
            frameon=False,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
    return figure


def plot_biplot(
    codes: np.ndarray, hue: pd.Series | None, loadings: np.ndarray, columns: Sequence, factors: Sequence[str]
) -> Figure:
    """The arrows are stretched alike, to reach across the points."""
    figure = plot_codes(codes, hue, factors)
    ax = figure.axes[0]
    shown = _longest(loadings, _MOST_ARROWS)
    tips = loadings[shown] * np.quantile(np.hypot(*codes.T), 0.97) / np.hypot(*loadings.T).max()
    placed: list[np.ndarray] = []
    line = 0.045 * np.ptp(np.concatenate([codes, tips]), axis=0).max()
    for j, tip in zip(shown, tips):
        place = 1.04 * tip
        while any((np.abs(place - other) < (2.5 * line, 0.7 * line)).all() for other in placed):
            place = place + np.array([0, 0.2 * line if tip[1] >= 0 else -0.2 * line])
        placed.append(place)
        ax.annotate(
            "", tuple(tip), (0, 0), arrowprops={"arrowstyle": "-|>", "color": "0.15", "shrinkA": 0, "shrinkB": 0}
        )
        ax.text(place[0], place[1], text(columns[j], 20), ha="left" if tip[0] >= 0 else "right", va="center", size=9)
    ax.update_datalim(1.25 * np.array(placed))
    return figure
