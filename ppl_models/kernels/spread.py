"""Encoded rows that are spread over partitions, and are never all in memory."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.io.partitions import Partitions


def _on_partition(read: Callable, device: torch.device, function: Callable, i: int, part: Any) -> Any:
    return function(i, read(i, part).to(device))


def _composed(first: Callable, second: Callable, i: int, part: Any) -> Any:
    return second(i, first(i, part))


@dataclass(eq=False)
class Spread:
    """It stands where a tensor of rows or ``Sequences`` would, and fetches only the rows that are asked for."""

    parts: Partitions
    read: Callable[[int, Any], Any]  # a partition's number and rows to its tensor or ``Sequences``
    sizes: np.ndarray  # the rows or steps of each partition
    width: int
    lengths: Any = None  # of all the sequences, if the rows are those
    divisible: bool = True
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    is_cpu = False  # so nothing is run on this process's threads
    states = None

    def __len__(self) -> int:
        return self.shape[0] if self.lengths is None else len(self.lengths)

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.sizes.sum()), self.width

    @cached_property
    def bounds(self) -> np.ndarray:
        return np.concatenate([[0], self.lengths.cumsum()])

    @cached_property
    def derived(self) -> dict:
        return {}

    def to(self, device: torch.device | str) -> "Spread":
        return self if torch.device(device) == self.device else replace(self, device=torch.device(device))

    def mapped(self, function: Callable[[int, Tensor], Tensor]) -> "Spread":
        return replace(self, read=partial(_composed, self.read, function))

    def fold(self, function: Callable[[int, Any], Any], combine: Callable, only: Any = None) -> Any:
        return self.parts.fold(partial(_on_partition, self.read, self.device, function), combine, only)

    def __getitem__(self, index: Tensor) -> Tensor:
        """The rows, or the steps of sequences, with these rising numbers."""
        wanted, firsts = index.numpy(force=True), np.concatenate([[0], self.sizes.cumsum()])
        cuts = np.searchsorted(wanted, firsts)

        def pick(i: int, x: Any) -> list[Tensor]:
            return [getattr(x, "steps", x)[torch.from_numpy(wanted[cuts[i] : cuts[i + 1]] - firsts[i])]]

        return torch.cat(self.fold(pick, operator.add, np.flatnonzero(np.diff(cuts))))
