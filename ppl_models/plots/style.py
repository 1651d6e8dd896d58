"""What all figures share."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

GREY = "0.62"


def text(label: Any, most: int = 28) -> str:
    """A user's label as plain text: shortened, and with no dollar sign left to start a formula."""
    label = str(label)
    return (label if len(label) <= most else label[: most - 1] + "…").replace("$", r"\$")


def colour(index: int) -> Any:
    return plt.get_cmap("tab20")(2 * index % 20 + index // 10 % 2)


def grid(panels: int, across: int = 3, size: tuple[float, float] = (3.6, 2.7)) -> tuple[Figure, list]:
    """A figure with this many axes, in rows."""
    across = min(across, panels)
    down = -(-panels // across)
    figure = plt.figure(figsize=(max(5, across * size[0]), down * size[1] + 0.4), layout="constrained")
    axes = [figure.add_subplot(down, across, i + 1) for i in range(panels)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes
