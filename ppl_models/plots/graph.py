"""Plate diagrams, laid out in layers and drawn without a system program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from ppl_models.plots.style import text

_ACROSS, _DOWN = 1.5, 1.0  # inches between nodes


class Node(NamedTuple):
    name: str
    parents: Sequence[str]
    plates: Sequence[str]
    observed: bool


def _layout(nodes: Sequence[Node]) -> dict[str, np.ndarray]:
    """Each node lies below its parents, and below every node that is in fewer plates. Parents come first."""
    depth: dict[str, int] = {}
    for node in sorted(nodes, key=lambda node: len(node.plates)):
        above = [other.name for other in nodes if other.name in node.parents or len(other.plates) < len(node.plates)]
        depth[node.name] = 1 + max((depth.get(name, 0) for name in above), default=-1)
    places: dict[str, np.ndarray] = {}
    for level in set(depth.values()):
        layer = [node.name for node in nodes if depth[node.name] == level]
        stagger = 0.3 * (-1) ** (level + 1)  # keeps an arrow that skips a layer clear of that layer's nodes
        places |= {
            name: np.array([(i - (len(layer) - 1) / 2 + stagger) * _ACROSS, -level * _DOWN])
            for i, name in enumerate(layer)
        }
    return places


def plot_graph(nodes: Sequence[Node]) -> Figure:
    """Observed nodes are shaded."""
    places = _layout(nodes)
    points = np.array(list(places.values()))
    low, high = points.min(0) - (1.0, 0.7), points.max(0) + np.array([1.0, 0.5])
    figure = plt.figure(figsize=tuple(high - low))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    ax.set_axis_off()
    boxes: dict[str, Any] = {}
    for node in nodes:
        box = {"boxstyle": "round,pad=0.6,rounding_size=1", "facecolor": "0.82" if node.observed else "white"}
        boxes[node.name] = ax.text(
            places[node.name][0], places[node.name][1], text(node.name, 14), ha="center", va="center", bbox=box
        ).get_bbox_patch()
    for node in nodes:
        for parent in node.parents:
            arrow = {"arrowstyle": "-|>", "color": "0.2", "patchA": boxes[parent], "patchB": boxes[node.name]}
            ax.annotate("", tuple(places[node.name]), tuple(places[parent]), arrowprops=arrow)
    for plate in dict.fromkeys(plate for node in nodes for plate in node.plates):
        inside = [node for node in nodes if plate in node.plates]
        corners = np.array([places[node.name] for node in inside])
        margin = np.array([0.7, 0.42]) - 0.08 * (min(len(node.plates) for node in inside) - 1)
        corner, size = corners.min(0) - margin, np.ptp(corners, axis=0) + 2 * margin
        ax.add_patch(
            FancyBboxPatch(
                tuple(corner), size[0], size[1], boxstyle="round,pad=0,rounding_size=0.08", fill=False, color="0.4"
            )
        )
        ax.text(corner[0] + size[0] - 0.06, corner[1] + 0.04, text(plate), ha="right", va="bottom", color="0.3", size=9)
    return figure
