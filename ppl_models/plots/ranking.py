"""Held-out scores of several models."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ppl_models.plots.style import colour, grid, text

_MOST_SHOWN = 25
_BEHIND = "held-out nats a row, behind the best"


def plot_sizes(ranking: pd.DataFrame) -> Figure:
    """The score against the option that the index holds, and BIC beside it where there is one."""
    ranking, has_bic = ranking.sort_index(), bool(ranking["bic"].notna().all())
    figure, axes = grid(1 + has_bic, size=(4.6, 3))
    axes[0].errorbar(ranking.index, ranking["difference"], 2 * ranking["difference_error"], marker="o", capsize=3)
    panels = [(ranking["difference"], ranking["difference"].argmax(), _BEHIND)]
    if has_bic:
        axes[1].plot(ranking.index, ranking["bic"], marker="o")
        panels.append((ranking["bic"], ranking["bic"].argmin(), "BIC"))
    for ax, (values, best, label) in zip(axes, panels):
        ax.scatter(values.index[best], values.iloc[best], s=180, facecolors="none", edgecolors=colour(3), linewidths=2)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel=text(ranking.index.name), ylabel=label)
    return figure


def plot_models(ranking: pd.DataFrame) -> Figure:
    """Each model's distance from the best, with two paired standard errors to either side."""
    shown = ranking[np.isfinite(ranking["difference"])].head(_MOST_SHOWN)
    figure, (ax,) = grid(1, size=(8, 0.6 + 0.27 * len(shown)))
    places = -np.arange(len(shown))
    ax.axvline(0, color="0.8")
    ax.errorbar(shown["difference"], places, xerr=2 * shown["difference_error"], fmt="o", capsize=3)
    ax.set_yticks(places, [text(name, 52) for name in shown.index])
    ax.set(xlabel=_BEHIND, ylim=(0.5 - len(shown), 0.5))
    return figure
