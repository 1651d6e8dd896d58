"""Real rows beside simulated ones."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ppl_models.io.columns import Column
from ppl_models.plots.style import GREY, colour, grid, text

_MOST_BARS = 15
_MOST_IN_LEGEND = 12


def _marginal(ax: Any, column: Column, real: np.ndarray, states: np.ndarray, simulated: np.ndarray) -> None:
    states, real = states[~np.isnan(real)], real[~np.isnan(real)]
    if column.categories:
        common = np.bincount(simulated.astype(int), minlength=len(column.categories)).argsort()[::-1][:_MOST_BARS]
        shown = np.sort(common)
        position = np.full(len(column.categories), -1)
        position[shown] = np.arange(len(shown))
        real, simulated, edges = (
            position[real.astype(int)],
            position[simulated.astype(int)],
            np.arange(len(shown) + 1) - 0.5,
        )
        labels = [text(column.categories[i], 16) for i in shown]
        ax.set_xticks(
            range(len(shown)), labels, **({"rotation": 40, "ha": "right"} if len("".join(labels)) > 28 else {})
        )
    else:
        span = np.concatenate([real, np.quantile(simulated, [0.002, 0.998])])
        edges = np.histogram_bin_edges(span, 24)
        if (real == np.rint(real)).all() and np.ptp(span) < 1e6:  # equal numbers of whole values in each bin
            step = np.ceil((np.ptp(span) + 1) / 24)
            edges = np.arange(np.rint(span.min()) - 0.5, span.max() + step, step)
    bottom = np.zeros(len(edges) - 1)
    for state in np.unique(states):
        share = np.histogram(real[states == state], edges)[0] / len(real)
        ax.bar(
            edges[:-1], share, np.diff(edges), bottom, align="edge", color=colour(state), alpha=0.75, edgecolor="white"
        )
        bottom += share
    ax.stairs(np.histogram(simulated, edges)[0] / len(simulated), edges, color="black")
    ax.use_sticky_edges = False
    ax.set(xlabel=text(column.name), ylabel="share of rows", ylim=(0, None))


def plot_fit(
    columns: Sequence[Column], real: np.ndarray, simulated: np.ndarray, hues: tuple[np.ndarray, Sequence] | None
) -> Figure:
    """Each column's histogram, then scatter plots of the first numeric columns. ``hues`` gives the rows' states."""
    numeric = [j for j, column in enumerate(columns) if column.kind in ("real", "integer")]
    pairs = list(itertools.combinations(numeric[:4], 2))[: 3 + -len(columns) % 3]
    figure, axes = grid(len(columns) + len(pairs))
    states = np.zeros(len(real), int) if hues is None else hues[0]
    for j, column in enumerate(columns):
        _marginal(axes[j], column, real[:, j], states, simulated[:, j])
    for ax, (a, b) in zip(axes[len(columns) :], pairs):
        ax.scatter(*simulated[: max(1000, len(real)), [a, b]].T, s=5, color=GREY, alpha=0.5, linewidths=0)
        ax.scatter(real[:, a], real[:, b], s=9, color=[colour(state) for state in states], linewidths=0)
        ax.set(xlabel=text(columns[a].name), ylabel=text(columns[b].name))
    names = ["data"] if hues is None else [f"component {text(name)}" for name in hues[1][:_MOST_IN_LEGEND]]
    handles: list[Any] = [Patch(color=colour(i), alpha=0.75, label=name) for i, name in enumerate(names)]
    handles.append(
        Line2D([], [], color="black", marker="o", markerfacecolor=GREY, markeredgewidth=0, label="simulated")
    )
    figure.legend(handles=handles, loc="outside upper center", ncols=min(7, 2 * len(axes) + 1), frameon=False)
    return figure
