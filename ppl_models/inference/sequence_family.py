"""What a family of sequences hands to the engines, beyond what a family of rows does."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.family import ConjugateFamily, count, device_of, select, stack
from ppl_models.inference.runtime import isolated
from ppl_models.kernels.chunks import Sums, split, sum_chunks
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.sequences import SequenceRows, Sequences

Outlook = dict[Any, np.ndarray]  # a column's forecast: its mean and bounds, or each category's probability


def plate_shape(x: Tensor | None, n: int | None, length: int) -> tuple[int, int]:
    """How many sequences a story has, and of how many steps."""
    if x is None and n is None:
        raise TypeError("Pass the data tensor, model.to_tensor(X), or n= sequences and their length= to simulate.")
    if x is not None and not (isinstance(x, Tensor) and x.dim() == 3):
        raise TypeError("x must be the tensor of sequences, steps and columns that model.to_tensor(X) returns.")
    return (int(n or 0), length) if x is None else (x.shape[0], x.shape[1])


class SequenceFamily(ConjugateFamily):
    """A row is a whole sequence, and ``x`` is ``Sequences``. Methods that return cells give one row for each step."""

    @abstractmethod
    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None, length: int = 1) -> Tensor:
        """The Pyro model. It observes padded sequences ``x`` with states ``y``, or simulates ``n`` of this length."""

    @abstractmethod
    def forecast(self, params: Params, x: Sequences, horizon: int, level: float) -> list[Outlook]:
        """For each column, arrays of shape (sequences, horizon). The bounds hold ``level`` of the probability."""

    @abstractmethod
    def _expect(self, params: Params, rows: SequenceRows, rng: np.random.Generator | None) -> Sums:
        """``expect``. With ``rng``, every weight is one."""

    def expect(self, params: Params, rows: Rows, rng: np.random.Generator | None = None) -> Sums:
        assert isinstance(rows, SequenceRows)
        return self._expect(params, rows if rng is None else rows.repeated(), rng)

    def each(self, function: Callable[[Params], Sums], params: Params) -> Sums:
        """``function`` of each setting along the leading axis, stacked."""
        return stack([function(select(params, i)) for i in range(count(params))])

    def chunks(self, n: int) -> list[slice]:
        return [slice(0, n)]

    def simulate(self, params: Params, n: int, rng: np.random.Generator, length: int = 1) -> Tensor:
        with isolated(rng, device_of(params)):
            return pyro.poutine.condition(self.story, self.sites(params))(n=n, length=length).cpu()

    def log_likelihoods(self, draws: Params, x: Any, rows: Tensor) -> Tensor:
        chosen = x[rows]
        return self.each(lambda params: {"scores": self.log_prob(params, chosen).cpu()}, draws)["scores"]

    def replicate(self, draws: Params, x: Any, rows: Tensor, rng: np.random.Generator) -> Tensor:
        lengths, parts = x.lengths[rows.numpy()], []
        out = torch.empty(count(draws), int(lengths.sum()), self.n_columns, dtype=torch.float64)
        for size in np.unique(np.ceil(np.log2(lengths))):  # sequences of like length are drawn together, and then cut
            alike = np.ceil(np.log2(lengths)) == size
            parts.append(
                (torch.from_numpy(alike.repeat(lengths)), np.arange(lengths[alike].max()) < lengths[alike, None])
            )
        with isolated(rng, x.device):
            for batch in self._batches(draws, out.shape[1]):
                story = pyro.poutine.condition(self.story, self.sites(select(draws, (batch, None))))
                for steps, kept in parts:
                    with pyro.plate("draws", batch.stop - batch.start, dim=-2):
                        out[batch, steps] = story(n=len(kept), length=kept.shape[1])[:, torch.from_numpy(kept)].cpu()
        return out


class ShortMemoryFamily(SequenceFamily):
    """Each step depends on only a few before it, so long data are taken a block at a time, in bounded memory."""

    memory: int | None  # in steps; None if a sequence cannot be cut

    @abstractmethod
    def _expect_block(self, params: Params, x: Sequences, weights: np.ndarray, rng: np.random.Generator | None) -> Sums:
        """``expect``, for one setting of the parameters."""

    @abstractmethod
    def _score_block(self, params: Params, x: Sequences) -> Tensor: ...

    def _expect(self, params: Params, rows: SequenceRows, rng: np.random.Generator | None) -> Sums:
        blocks = list(rows.x.blocks(self.memory))

        def run(part: slice) -> Sums:
            owners, x = blocks[part.start]
            x, own = (x, rng) if len(blocks) == 1 else (replace(x), streams[part.start])  # a copy keeps nothing derived
            weights = np.ascontiguousarray(rows.weights[owners].numpy(force=True))
            return self.each(lambda one: self._expect_block(one, x, weights, own), params)

        streams = rng.spawn(len(blocks)) if rng is not None and len(blocks) > 1 else [None] * len(blocks)
        return sum_chunks(run, split(len(blocks), len(blocks)))

    def log_prob(self, params: Params, x: Any) -> Tensor:
        scores = x.steps.new_zeros(len(x))
        for owners, block in x.blocks(self.memory):
            if block is x:
                return self._score_block(params, x)
            scores[owners] += self._score_block(params, block)
        return scores
