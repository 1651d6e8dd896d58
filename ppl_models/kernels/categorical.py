"""Independent categorical columns, over rows with gaps.

Cells of ``x`` (N, D) hold category numbers from 0. The columns' tables lie end to end along one axis of length C, so
``log_probs`` has shape (..., K, C); ``weights`` has shape (..., K, N).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ppl_models.kernels.compiled import array, serves
from ppl_models.kernels.compiled import categorical as compiled


class Layout:
    """Where each column's categories lie along the shared axis."""

    def __init__(self, sizes: Sequence[int] | np.ndarray, device: torch.device | str = "cpu") -> None:
        self.sizes = list(sizes)
        self.starts = torch.tensor(np.concatenate([[0], np.cumsum(sizes)]), device=device)  # (D + 1,)
        self.column = torch.tensor(np.repeat(np.arange(len(sizes)), sizes), device=device)  # (C,)
        self.size = self.starts.diff()[self.column].double()  # (C,): categories in each entry's column

    def sums(self, values: Tensor) -> Tensor:
        """Add up each column's entries, shape (..., D)."""
        return values.new_zeros(*values.shape[:-1], len(self.sizes)).index_add(-1, self.column, values)

    def totals(self, values: Tensor) -> Tensor:
        """The sum of each entry's column, shape (..., C)."""
        if not serves(values):
            return self.sums(values).index_select(-1, self.column)
        # Torch would wake its threads for this, which costs more than a small model's whole EM pass.
        return torch.from_numpy(
            np.add.reduceat(values.numpy(), self.starts.numpy()[:-1], -1).take(self.column.numpy(), -1)
        )

    def normalise(self, values: Tensor) -> Tensor:
        return values / self.totals(values)

    def maxima(self, values: Tensor) -> Tensor:
        """Each column's largest entry, shape (..., D)."""
        empty = values.new_zeros(*values.shape[:-1], len(self.sizes))
        return empty.scatter_reduce(-1, self.column.expand_as(values), values, "amax", include_self=False)

    def modes(self, probs: Tensor) -> Tensor:
        """Each column's most probable category, the first among equals, shape (..., D)."""
        number = torch.arange(len(self.column), device=probs.device) - self.starts[self.column]
        is_top = probs >= self.maxima(probs).index_select(-1, self.column)
        return -self.maxima(torch.where(is_top, -number.double(), -torch.inf)) + 0.0

    def entries(self, x: Tensor) -> Tensor:
        """Each cell's position along the shared axis; C for a gap."""
        return (x + self.starts[:-1]).nan_to_num(len(self.column)).long()

    def one_hot(self, x: Tensor) -> Tensor:
        """Shape (N, C), with a gap's column all zeros."""
        return x.new_zeros(len(x), len(self.column) + 1).scatter_(1, self.entries(x), 1.0)[:, :-1]


def plain_log_density(x: Tensor, layout: Layout, log_probs: Tensor) -> Tensor:
    return torch.nn.functional.pad(log_probs, (0, 1))[..., layout.entries(x)].sum(-1)


def log_density(x: Tensor, layout: Layout, log_probs: Tensor) -> Tensor:
    """The exact log probability of each row's observed cells under each state, shape (..., K, N)."""
    if not serves(x, log_probs):
        return plain_log_density(x, layout, log_probs)
    out = np.empty((log_probs.shape[:-1].numel(), len(x)))
    compiled.log_density(array(x), array(layout.starts), array(log_probs, len(out), -1), out)
    return torch.from_numpy(out.reshape(*log_probs.shape[:-1], len(x)))


def plain_counts(x: Tensor, layout: Layout, weights: Tensor) -> Tensor:
    return weights @ layout.one_hot(x)


def counts(x: Tensor, layout: Layout, weights: Tensor) -> Tensor:
    """The weighted count of each category, shape (..., K, C)."""
    if not serves(x, weights):
        return plain_counts(x, layout, weights)
    out = np.empty((weights.shape[:-1].numel(), len(layout.column)))
    compiled.counts(array(x), array(layout.starts), array(weights, len(out), -1), out)
    return torch.from_numpy(out.reshape(*weights.shape[:-1], -1))


def plain_draw(probs: Tensor, layout: Layout, states: Tensor, uniforms: Tensor) -> Tensor:
    # Each column sums to one, so one running sum over all states and columns serves every cell.
    running = probs.flatten().cumsum(0)
    first = states[:, None] * len(layout.column) + layout.starts[:-1]
    last = first + layout.starts.diff() - 1
    before = torch.nn.functional.pad(running, (1, 0))[first]
    return (torch.searchsorted(running, before + uniforms, right=True).minimum(last) - first).to(probs.dtype)


def draw(probs: Tensor, layout: Layout, states: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the distribution function of each column of ``probs[states]`` at ``uniforms`` (N, D)."""
    if not serves(probs):
        return plain_draw(probs, layout, states, uniforms)
    return torch.from_numpy(compiled.draw(array(probs), array(layout.starts), array(states), array(uniforms)))


def plain_fill(x: Tensor, layout: Layout, probs: Tensor, weights: Tensor) -> Tensor:
    return torch.where(x.isnan(), layout.modes(weights.T @ probs), x)


def fill(x: Tensor, layout: Layout, probs: Tensor, weights: Tensor) -> Tensor:
    """``x`` with each gap at the mode of the weighted average of the states' ``probs`` (K, C)."""
    if not serves(x, probs, weights):
        return plain_fill(x, layout, probs, weights)
    return torch.from_numpy(compiled.fill(array(x), array(layout.starts), array(probs.T), array(weights.T)))


def corruption(rate: Tensor, size: Tensor | int) -> tuple[Tensor, Tensor]:
    """The probabilities that a cell stays as it is, and that it turns into one particular other category."""
    others = torch.as_tensor(size - 1).to(rate)
    return 1 - rate * (others > 0), rate / others.clamp(min=1)
