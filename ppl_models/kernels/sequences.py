"""Sequences of any lengths, laid end to end, as the engines take them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels.rows import Rows, spread_picks

_WINDOW = 256  # steps
_BLOCK, _MOST_WHOLE = 2**16, 2**18  # cells
_MOST_PADDED = 2**24  # cells


def bounds_of(lengths: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


@dataclass(eq=False)
class Sequences:
    """It indexes like a tensor whose rows are whole sequences, and has the ``shape`` of its steps."""

    steps: Tensor  # (T, D) float64, NaN for a gap
    bounds: np.ndarray  # (S + 1,): sequence s is steps[bounds[s] : bounds[s + 1]]
    states: Tensor | None = None  # (T,) float64: each step's state, or NaN
    divisible: bool = True  # whether a stretch from the middle can stand in for a sequence
    given: int = 0  # leading steps that are only context, since the block before has counted them
    derived: dict = field(default_factory=dict, init=False)  # what a family has worked out about these steps

    @classmethod
    def from_padded(cls, x: Tensor) -> "Sequences":
        return cls(x.flatten(end_dim=1), np.arange(len(x) + 1) * x.shape[1])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def shape(self) -> torch.Size:
        return self.steps.shape

    @property
    def device(self) -> torch.device:
        return self.steps.device

    @property
    def is_cpu(self) -> bool:
        return self.steps.is_cpu

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    @property
    def positions(self) -> np.ndarray:
        """Each step's place within its sequence."""
        return np.arange(len(self.steps)) - self.bounds[:-1].repeat(self.lengths)

    def to(self, device: torch.device | str) -> "Sequences":
        if (steps := self.steps.to(device)) is self.steps:
            return self
        return replace(self, steps=steps, states=None if self.states is None else self.states.to(device))

    def __getitem__(self, index: slice | Tensor) -> "Sequences":
        chosen = np.arange(len(self))[index.numpy(force=True) if isinstance(index, Tensor) else index]
        if np.array_equal(chosen, np.arange(len(self))):
            return self
        return stretches(self, self.bounds[chosen], self.lengths[chosen])

    def _next_cut(self, at: int, memory: int | None) -> int:
        """The first place from ``at`` on that starts a sequence or follows ``memory`` steps without a gap."""
        before, end = self.bounds[np.searchsorted(self.bounds, at) + np.array([-1, 0])].tolist()
        if memory is None:
            return end
        for start in range(max(at - memory, before), end - memory, 1024):
            gaps = np.isnan(self.steps[start : min(start + 1024 + memory, end)].numpy(force=True)).any(1)
            running = bounds_of(gaps)
            if (is_clear := running[memory:] == running[: len(running) - memory]).any():
                return start + memory + int(is_clear.argmax())
        return end

    def blocks(self, memory: int | None) -> Iterator[tuple[slice, "Sequences"]]:
        """Views that are independent if each step depends on only the ``memory`` before it; and whose steps they are.

        With ``memory=None``, no sequence is cut.
        """
        if self.steps.numel() <= _MOST_WHOLE:
            yield slice(0, len(self)), self
            return
        start, (total, width) = 0, self.shape
        while start < total:
            stop = self._next_cut(min(start + _BLOCK // width + 1, total), memory)
            first, last = np.searchsorted(self.bounds, start, "right") - 1, np.searchsorted(self.bounds, stop)
            given = int(memory or 0) * (start > self.bounds[first])
            bounds = self.bounds[first : last + 1].clip(start - given, stop) - (start - given)
            yield slice(first, last), Sequences(self.steps[start - given : stop], bounds, given=given)
            start = stop

    def extended(self, extra: int) -> "Sequences":
        """With ``extra`` gaps after each sequence."""
        steps = self.steps.new_full((len(self.steps) + extra * len(self), self.shape[1]), torch.nan)
        steps[torch.from_numpy(np.arange(len(self.steps)) + extra * np.arange(len(self)).repeat(self.lengths))] = (
            self.steps
        )
        return Sequences(steps, bounds_of(self.lengths + extra))

    def padded(self, values: Tensor) -> Tensor:
        """``values`` (T, ...) as (S, longest, ...), with NaN after each sequence's end."""
        shape = (len(self), int(self.lengths.max()), *values.shape[1:])
        if (cells := int(np.prod(shape))) > max(_MOST_PADDED, 8 * values.numel()):
            raise ValueError(
                f"A Pyro story takes sequences padded to one length, and these are so unequal that it takes {cells:,} "
                "cells. Use method='em', which pads nothing, or cut the longest ones."
            )
        out = values.new_full(shape, torch.nan)
        out[torch.from_numpy(np.arange(shape[1]) < self.lengths[:, None])] = values
        return out


def stretches(x: Any, starts: np.ndarray, lengths: np.ndarray) -> Sequences:
    """These runs of the steps of ``Sequences``, in memory or spread, each as a sequence."""
    bounds = bounds_of(lengths)
    index = torch.from_numpy(np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(lengths))
    return Sequences(getattr(x, "steps", x)[index], bounds, None if x.states is None else x.states[index], x.divisible)


class SequenceRows(Rows):
    """Rows that are whole sequences. Known states travel within ``x``."""

    @property
    def steps(self) -> int:
        return self.x.shape[0]

    @property
    def amount(self) -> float:
        return float((self.weights.numpy(force=True) * self.x.lengths).sum())

    def arguments(self) -> tuple[Tensor, ...]:
        return tuple(self.x.padded(values) for values in (self.x.steps, self.x.states) if values is not None)

    def merged(self) -> "SequenceRows":
        return self

    def in_memory(self) -> "SequenceRows":
        if isinstance(self.x, Sequences):
            return self
        return self._replace(x=Sequences(self.x[torch.arange(self.steps)], self.x.bounds, None, self.x.divisible))

    def _with_rare_values(self, pilot: Rows) -> Rows:
        return pilot

    def by_step(self) -> Rows:
        """The steps as independent rows."""
        weights = torch.from_numpy(self.weights.numpy(force=True).repeat(self.x.lengths)).to(self.x.device)
        return Rows(self.x.steps, weights, self.x.states)

    def repeated(self) -> "SequenceRows":
        """For whole weights: each sequence that many times."""
        if (self.weights == 1).all():
            return self
        x = self.x[torch.repeat_interleave(self.weights.round().long())]
        return SequenceRows(x, self.weights.new_ones(len(x)))

    def sample(self, most: int, rng: np.random.Generator) -> Rows:
        """About ``most`` steps that stand for all of them. Long sequences are cut into windows, if they may be."""
        if self.steps <= most:
            return self
        x, weights = self.x, self.weights.numpy(force=True)
        size = _WINDOW if x.divisible else int(x.lengths.max())
        owners = np.arange(len(x)).repeat(-(-x.lengths // size))
        starts = x.bounds[owners] + size * (np.arange(len(owners)) - np.searchsorted(owners, owners))
        lengths = np.minimum(x.bounds[owners + 1] - starts, size)
        uniforms = rng.random(-(-most * len(owners) // self.steps))
        running = torch.from_numpy((weights[owners] * lengths).cumsum())
        picks, repeats = np.unique(spread_picks(running, uniforms).numpy(), return_counts=True)
        shares = torch.from_numpy(repeats * self.amount / len(uniforms) / lengths[picks])
        return SequenceRows(stretches(x, starts[picks], lengths[picks]), shares.to(x.device))
