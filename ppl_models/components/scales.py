"""The measurements of numeric columns to which the weak Gaussian prior is scaled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.io.columns import LARGEST, Column
from ppl_models.kernels import diagonal
from ppl_models.kernels.chunks import chunks, sum_chunks
from ppl_models.kernels.rows import Rows

_SAMPLE = 2048


class Scales(NamedTuple):
    mean: Tensor
    sd: Tensor  # equal to ``local`` for a constant column, so never zero
    local: Tensor  # the sd, unless outliers or the distance between clusters inflate that
    grain: Tensor  # the narrowest Gaussian that gains nothing by sitting on tied values


def _grain(values: np.ndarray) -> float:
    """``values`` are sorted, with some ties, and not all equal."""
    edges = np.concatenate([[0], np.flatnonzero(np.diff(values)) + 1, [len(values)]])
    repeats = np.diff(edges)
    heap = repeats.max()
    # Values on a grid: Gaussians half a step wide add up to an even density.
    steps = np.diff(values[edges[:-1]])
    grid = 0.5 * np.partition(steps, (len(steps) - 1) // 2)[(len(steps) - 1) // 2]
    # A heap that holds a share p of the rows must spread over p standard deviations of the rest. A heap among close
    # neighbours need not spread beyond as many of them as it has rows.
    first = edges[repeats.argmax()]
    offsets = np.concatenate([values[:first], values[first + heap :]]) - values[first]
    reach = np.sort(np.abs(offsets))[min(heap, len(offsets)) - 1]
    return max(grid, min((heap - 1) / len(values) * offsets.std(), reach))


def _local(sample: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each sorted row, the sd of an even spread whose tenths are as wide as its median tenth; infinity if none."""
    widths = np.diff(np.take_along_axis(sample, np.arange(11) * (counts[:, None] - 1) // 10, 1))
    middle = ((widths > 0).sum(1) - 1) // 2
    return np.sort(np.where(widths > 0, widths, np.inf))[np.arange(len(sample)), middle] * 10 / math.sqrt(12)


def locate(rows: Rows, columns: Sequence[Column]) -> dict[str, Tensor]:
    """Each column's ``mean``, ``scale`` and ``min_sd``. A binary column's mean stays clear of 0 and 1."""
    sample = rows.sample(_SAMPLE, np.random.default_rng(0))
    mean = (sample.weights @ sample.x.nan_to_num() + 0.5) / (sample.weights @ (~sample.x.isnan()).double() + 1)
    scale, least = torch.ones_like(mean), torch.zeros_like(mean)
    if real := [j for j, column in enumerate(columns) if column.kind == "real"]:
        found = measure(rows._replace(x=rows.x[:, real]), [columns[j].name for j in real])
        mean[real], scale[real], least[real] = found.mean, found.sd, found.grain.maximum(found.local / 100)
    return {"mean": mean, "scale": scale, "min_sd": least}


def measure(rows: Rows, names: Sequence) -> Scales:
    """Weights count as repeats. Order statistics come from an even sample, the mean and sd from every row."""
    d = rows.x.shape[1]
    size = min(_SAMPLE, max(rows.n, round(rows.total)))
    picks = rows.picks(np.random.default_rng(0).random(size))
    sample = np.sort(rows.x[picks].T.contiguous().cpu().numpy())
    for j in np.flatnonzero(np.isnan(sample[:, 0])):  # observed too rarely for the sample to catch
        values = rows.x[:, j][~rows.x[:, j].isnan()].cpu().numpy()[:size]
        sample[j, : len(values)] = np.sort(values)
    counts, each = (~np.isnan(sample)).sum(1), np.arange(d)
    origin, spans = np.nan_to_num(sample[each, counts // 2]), sample[each, counts - 1] - sample[:, 0]
    if (tiny := (spans > 0) & (spans < 1 / LARGEST)).any():
        raise ValueError(
            f"Column {names[int(tiny.argmax())]!r} varies by less than {1 / LARGEST:g}. Use a smaller unit."
        )
    local, grain = _local(sample, counts), np.where(spans == 0, np.inf, 0.0)
    for j in np.flatnonzero((spans > 0) & (sample[:, 1:] == sample[:, :-1]).any(1)):
        grain[j] = _grain(sample[j, : counts[j]])

    about = torch.from_numpy(origin[None]).to(rows.x)
    sums = sum_chunks(
        lambda part: diagonal.moments(rows.x[part], rows.weights[None, part], about)._asdict(), chunks(rows.n, d, d)
    )
    shift, square = ((sums[name] / sums["rows"])[0].nan_to_num().cpu().numpy() for name in ("first", "second"))
    sd = np.sqrt(np.maximum(square - shift**2, 0))
    local, grain = np.minimum(local, sd), np.minimum(grain, sd)
    if (constant := sd == 0).any():
        # A constant column has no scale, so it borrows one. Its grain gives every state the same variance there.
        borrowed = local[~constant].min() if not constant.all() else np.abs(origin).max() or 1.0
        sd[constant], local[constant], grain[constant] = borrowed, borrowed, 0.1 * borrowed
    return Scales(*torch.from_numpy(np.stack([origin + shift, sd, local, grain])).to(rows.x))
