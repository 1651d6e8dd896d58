"""Sheets of small images."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

_GAP = 0.75, 0.35, 0.35


def plot_sheet(images: np.ndarray, labels: Sequence[str]) -> Figure:
    """``images`` has shape (lines, across, height, width, channels), on one scale. Unless it is RGB, it is grey."""
    lines, across, height, width, channels = images.shape
    low, high = np.nanquantile(images, [0.001, 0.999])
    levels = ((images - low) / (high - low or 1)).clip(0, 1)
    colours = levels if channels == 3 else levels.mean(-1, keepdims=True).repeat(3, -1)
    colours = np.where(np.isnan(colours).any(-1, keepdims=True), _GAP, colours)
    framed = np.pad(colours, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=1.0)
    inches = min(0.75, 7.5 / across)
    figure, ax = plt.subplots(
        figsize=(across * inches + 0.9, lines * inches * height / width + 0.3), layout="constrained"
    )
    ax.imshow(framed.swapaxes(1, 2).reshape(lines * (height + 1), -1, 3), interpolation="nearest")
    ax.set_yticks((np.arange(len(labels)) + 0.5) * (height + 1) - 1, labels)
    ax.set(xticks=[], frame_on=False)
    ax.tick_params(length=0)
    return figure
