"""A full joint table over rows with gaps. Cells are numbered with the last column changing fastest."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_PAIRS = 2**20


class Completions(NamedTuple):
    """Pairs of a row and a cell of the table that agrees with it, in order of row."""

    rows: Tensor
    cells: Tensor


def strides(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[j + 1 :]) for j in range(len(sizes))]


def categories(cells: Tensor, sizes: Sequence[int]) -> Tensor:
    """The row of category numbers that each cell stands for, shape (..., D)."""
    return (cells[..., None] // cells.new_tensor(strides(sizes)) % cells.new_tensor(sizes)).double()


def completions(x: Tensor, sizes: Sequence[int]) -> Iterator[Completions]:
    """Every way to fill each row's gaps, in blocks of bounded size. A row lies wholly within one block."""
    gaps = x.isnan()
    first = (x.nan_to_num() @ x.new_tensor(strides(sizes))).long()
    block = torch.where(gaps, first.new_tensor(sizes), 1).prod(-1).cumsum(0) // _MOST_PAIRS
    for rows in torch.arange(len(x), device=x.device).split(block.unique_consecutive(return_counts=True)[1].tolist()):
        cells = first[rows]
        for j in gaps[rows].any(0).nonzero()[:, 0].tolist():
            copies = torch.where(gaps[rows, j], sizes[j], 1)
            source = torch.repeat_interleave(copies)
            category = torch.arange(len(source), device=x.device) - (copies.cumsum(0) - copies)[source]
            rows, cells = rows[source], cells[source] + category * strides(sizes)[j]
        yield Completions(rows, cells)


def marginal(x: Tensor, sizes: Sequence[int], probs: Tensor) -> Tensor:
    """The probability of each row's observed cells under each table of ``probs`` (..., C), shape (..., N)."""
    out = probs.new_zeros(*probs.shape[:-1], len(x))
    for rows, cells in completions(x, sizes):
        out = out.index_add(-1, rows, probs[..., cells])
    return out
