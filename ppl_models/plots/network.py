"""A network's graph, laid out and drawn without a system program."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
from matplotlib.figure import Figure

from ppl_models.plots.style import text

_MOST_INCHES = 30
_SWEEPS = 8


def _in_layers(links: Any, widths: np.ndarray) -> np.ndarray:
    """Parents lie above their children. Each node is then drawn towards its neighbours, keeping its layer's order."""
    depth = {v: level for level, layer in enumerate(nx.topological_generations(links)) for v in layer}
    for v in links:
        if not links.in_degree(v) and links.out_degree(v):
            depth[v] = min(depth[child] for child in links[v]) - 1
    layers = [[v for v in links if depth[v] == level] for level in range(max(depth.values()) + 1)]
    across = np.zeros(len(links))
    for layer in (layers + layers[::-1]) * _SWEEPS:
        wish = {v: np.mean([across[u] for u in nx.all_neighbors(links, v)] or [across[v]]) for v in layer}
        layer.sort(key=wish.__getitem__)
        packed = widths[layer].cumsum() - widths[layer] / 2
        slack = np.array([wish[v] for v in layer]) - packed
        across[layer] = packed + (np.maximum.accumulate(slack) + np.minimum.accumulate(slack[::-1])[::-1]) / 2
    return np.array([(across[v], -0.85 * depth[v]) for v in links])


def _spread_out(links: Any, widths: np.ndarray) -> np.ndarray:
    lengths = dict(nx.all_pairs_shortest_path_length(links))
    apart = 1 + max(max(own.values()) for own in lengths.values())  # between parts that no path joins
    places = nx.kamada_kawai_layout(links, {a: {b: lengths[a].get(b, apart) for b in links} for a in links})
    points = np.array([places[v] for v in links])
    gaps = np.linalg.norm(points[:, None] - points, axis=-1) + 2 * np.eye(len(points))
    return points * max(widths.max(), 0.8) / np.quantile(gaps.min(1), 0.2)


def plot_network(links: Any, names: Sequence, n_observed: int) -> Figure:
    """``links`` is a graph over the numbers of ``names``. The first ``n_observed`` nodes are shaded."""
    labels = [text(name, 20) for name in names]
    widths = np.array([0.45 + 0.08 * len(label) for label in labels])
    points = (_in_layers if links.is_directed() else _spread_out)(links, widths)
    low, high = points.min(0) - (widths.max() / 2 + 0.2, 0.4), points.max(0) + np.array([widths.max() / 2 + 0.2, 0.4])
    shrink = min(1.0, _MOST_INCHES / (high - low).max())
    figure = plt.figure(figsize=((high - low)[0] * shrink, max((high - low)[1] * shrink, min((high - low)[1], 8))))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    ax.set_axis_off()
    boxes = []
    for v, (label, (x, y)) in enumerate(zip(labels, points)):
        box = {
            "boxstyle": "round,pad=0.45,rounding_size=0.8",
            "facecolor": "0.88" if v < n_observed else "white",
            "linewidth": shrink,
        }
        boxes.append(
            ax.text(x, y, label, ha="center", va="center", size=10 * shrink, bbox=box, zorder=3).get_bbox_patch()
        )
    for a, b in links.edges:
        if not links.is_directed():
            ax.plot(*points[[a, b]].T, color="0.3", linewidth=shrink)
            continue
        bend = 0.2 * (points[a, 1] - points[b, 1] > 1)  # keeps an arrow that skips a layer clear of that layer's nodes
        arrow = {"arrowstyle": "-|>", "color": "0.3", "patchA": boxes[a], "patchB": boxes[b], "linewidth": shrink}
        ax.annotate(
            "",
            tuple(points[b]),
            tuple(points[a]),
            arrowprops=arrow | {"connectionstyle": f"arc3,rad={bend}"},
            size=10 * shrink,
            zorder=4,
        )
    return figure
