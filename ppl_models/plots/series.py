"""Series, forecasts and transition graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, FancyArrowPatch

from ppl_models.io.columns import Column
from ppl_models.plots.style import GREY, colour, grid, text

_MOST_TICKS, _MOST_NODES, _MOST_IN_LEGEND = 12, 16, 12


def _label_values(ax: Any, column: Column) -> None:
    ax.set_ylabel(text(column.name) if column.name not in (0, None) else "value")
    if column.categories:
        ticks = range(0, len(column.categories), -(-len(column.categories) // _MOST_TICKS))
        ax.set_yticks(ticks, [text(column.categories[i], 12) for i in ticks])


def plot_series(
    columns: Sequence[Column],
    real: np.ndarray,
    simulated: np.ndarray,
    bounds: np.ndarray,
    hues: tuple[np.ndarray, Sequence] | None,
) -> Figure:
    """Each column over time, with a simulated series on its right. A dotted line parts two sequences."""
    figure, axes = grid(2 * len(columns), across=2, size=(5.2, 2.2))
    steps, states = np.arange(len(real)), np.zeros(len(real), int) if hues is None else hues[0][: len(real)]
    for j, (column, left, right) in enumerate(zip(columns, axes[::2], axes[1::2])):
        right.sharey(left)
        for ax, values, shades in [(left, real[:, j], [colour(s) for s in states]), (right, simulated[:, j], "0.4")]:
            if not column.categories:
                ax.plot(
                    np.insert(steps, bounds[1:-1], 0),
                    np.insert(values, bounds[1:-1], np.nan),
                    color="0.75",
                    linewidth=0.7,
                )
            ax.scatter(steps, values, s=12 if len(real) < 400 else 4, color=shades, linewidths=0, zorder=3)
            for cut in bounds[1:-1][:50]:
                ax.axvline(cut - 0.5, color=GREY, linewidth=0.6, linestyle=":")
        _label_values(left, column)
    for ax, title, bottom in zip(axes, ["data", "simulated"], axes[-2:]):
        ax.set_title(title)
        bottom.set_xlabel("step")
    if hues is not None:
        names = [f"state {text(name)}" for name in hues[1][:_MOST_IN_LEGEND]]
        handles = [
            Line2D([], [], color=colour(i), marker="o", linestyle="", label=name) for i, name in enumerate(names)
        ]
        figure.legend(handles=handles, loc="outside upper center", ncols=6, frameon=False)
    return figure


def plot_forecast(panels: Sequence[tuple[Column, np.ndarray, Mapping[float, Mapping]]]) -> Figure:
    """Each panel is a column, its last values, and its forecast at each level, widest first."""
    figure, axes = grid(len(panels), across=1, size=(7.5, 2.6))
    for ax, (column, past, fans) in zip(axes, panels):
        outlook = {key: values[0] for key, values in next(iter(fans.values())).items()}
        ahead = np.arange(1, len(next(iter(outlook.values()))) + 1)
        ax.plot(np.arange(1 - len(past), 1), past, color="0.25", marker=".", linewidth=0 if column.categories else 0.8)
        if column.categories:
            edges = np.arange(len(ahead) + 1) + 0.5, np.arange(len(outlook) + 1) - 0.5
            figure.colorbar(
                ax.pcolormesh(*edges, list(outlook.values()), cmap="Blues", vmin=0, vmax=1), label="probability"
            )
        else:
            for (level, fan), strength in zip(fans.items(), (0.2, 0.4, 0.6)):
                shade = 1 - strength * (1 - np.array(colour(0)[:3]))
                ax.fill_between(ahead, fan["lower"][0], fan["upper"][0], color=shade, label=f"{level:.0%}")
            ax.plot(ahead, outlook["mean"], color="navy", marker="." if len(ahead) < 20 else "", label="mean")
            ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        _label_values(ax, column)
    axes[-1].set_xlabel("steps ahead")
    return figure


def plot_transitions(transmat: np.ndarray, names: Sequence) -> Figure:
    """States on a ring, each with its probability of staying. Many states become a heat map."""
    figure, (ax,) = grid(1, size=(5.2, 4.6 if len(names) > 2 else 1.4))
    k, labels = len(names), [text(name, 10) for name in names]
    if k > _MOST_NODES:
        figure.colorbar(ax.imshow(transmat, cmap="Blues", vmin=0), label="probability")
        ticks = range(0, k, -(-k // 30))
        ax.set(xlabel="to", ylabel="from")
        ax.set_xticks(ticks, [labels[i] for i in ticks], size=7, rotation=90)
        ax.set_yticks(ticks, [labels[i] for i in ticks], size=7)
        return figure
    angles, radius = np.pi * (1 - 2 * np.arange(k) / k), min(0.27, 2.2 / k)
    places = np.stack([np.cos(angles), np.sin(angles)], 1)
    nodes = [ax.add_patch(Circle(place, radius, facecolor=colour(i), alpha=0.45)) for i, place in enumerate(places)]
    for i, (place, label) in enumerate(zip(places, labels)):
        ax.text(*place, f"{label}\nstays {transmat[i, i]:.2f}", ha="center", va="center", size=9 if k < 8 else 6)
    for i, j in np.argwhere((transmat >= 0.01) & ~np.eye(k, dtype=bool)):
        width, way = 0.5 + 4 * transmat[i, j], places[j] - places[i]
        style: dict[str, Any] = {
            "arrowstyle": "-|>",
            "connectionstyle": "arc3,rad=0.18",
            "mutation_scale": 14,
            "color": colour(i),
        }
        ax.add_patch(FancyArrowPatch(places[i], places[j], patchA=nodes[i], patchB=nodes[j], linewidth=width, **style))
        if k <= 6:
            spot = places[i] + 0.3 * way + 0.076 * np.array([way[1], -way[0]])
            ax.text(*spot, f"{transmat[i, j]:.2f}", ha="center", va="center", size=8, backgroundcolor="white")
    ax.set(xlim=(-1.35, 1.35), ylim=(-1.35, 1.35) if k > 2 else (-0.4, 0.4), aspect="equal")
    ax.set_axis_off()
    return figure
