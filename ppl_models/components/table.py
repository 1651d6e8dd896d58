"""One probability for every combination of the columns' categories."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity, as_parameter, as_probabilities
from ppl_models.components.discrete import CategoricalColumns
from ppl_models.distributions.rows import JointCategorical
from ppl_models.kernels import categorical, table
from ppl_models.kernels.categorical import corruption
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.noise import uniform

MOST_CELLS = 2**24


class JointColumns(CategoricalColumns):
    """The whole row is one categorical variable, so the prior and the M-step are those of a single column."""

    def distribution(self, params: Params, z: Tensor) -> Any:
        return JointCategorical(params["log_probs"].exp(), self.sizes, z)

    def _layout(self) -> categorical.Layout:
        if (cells := math.prod(self.sizes)) > MOST_CELLS:
            count = f"{cells:,}" if cells < 10**15 else f"about 10^{math.log10(cells):.0f}"
            raise ValueError(
                f"A joint table over these {len(self.sizes)} columns has {count} cells, and the limit is "
                f"{MOST_CELLS:,}. LatentClass approximates it with far fewer parameters."
            )
        return categorical.Layout([cells], self.device)

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        return table.marginal(x, self.sizes, params["log_probs"].exp()).log()

    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        probs = params["log_probs"].exp()
        shares = (weights / table.marginal(x, self.sizes, probs)).nan_to_num(0.0)
        counts = torch.zeros_like(probs)
        for rows, cells in table.completions(x, self.sizes):
            counts.index_add_(-1, cells, shares[..., rows])
        return {"category_counts": counts * probs}

    def drawn_statistics(self, params: Params, x: Tensor, counts: Tensor, rng: np.random.Generator) -> Sums:
        copies = counts.flatten(0, 1).long()
        probs, drawn = params["log_probs"].flatten(0, 1).exp(), counts.new_zeros(len(copies), len(self.layout.column))
        for rows, cells in table.completions(x, self.sizes):
            # Rows with equally many completions are dealt among them in one call.
            owners, lengths = rows.unique_consecutive(return_counts=True)
            for length in lengths.unique().tolist():
                options = cells[(lengths == length).repeat_interleave(lengths)].reshape(-1, length)
                shares = (probs[:, options] / probs[:, options].sum(-1, keepdim=True)).cpu().numpy()
                dealt = rng.multinomial(copies[:, owners[lengths == length]].cpu().numpy(), shares)
                drawn.index_add_(1, options.flatten(), torch.from_numpy(dealt).to(drawn).flatten(1))
        return {"category_counts": drawn.unflatten(0, counts.shape[:2])}

    def features(self, x: Tensor) -> Tensor:
        return CategoricalColumns(self.columns, self.n_states, self.device).features(x)

    def start(self, x: Tensor, weights: Tensor) -> Params:
        even = {"log_probs": -self.layout.size.log().expand(*weights.shape[:-1], -1)}
        counts = self.statistics(even, x, weights)["category_counts"] + 1 / self.layout.size
        return {"log_probs": self.layout.normalise(counts).log()}

    def _column_marginal(self, probs: Tensor, x: Tensor, j: int) -> Tensor:
        """p(column j = c, the row's other observed cells) under each state, shape (K, N, categories)."""
        free = x.index_fill(1, torch.tensor([j], device=x.device), torch.nan)
        out = probs.new_zeros(len(probs), len(x) * self.sizes[j])
        for rows, cells in table.completions(free, self.sizes):
            category = cells // table.strides(self.sizes)[j] % self.sizes[j]
            out.index_add_(1, rows * self.sizes[j] + category, probs[:, cells])
        return out.reshape(len(probs), len(x), self.sizes[j])

    @staticmethod
    def _mode_of(joint: Tensor, weights: Tensor) -> Tensor:
        posterior = (joint / joint.sum(-1, keepdim=True)).nan_to_num()
        return (weights[..., None] * posterior).sum(0).argmax(-1).double()

    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        out, probs = x.clone(), params["log_probs"].exp()
        for j, gaps in enumerate(x.isnan().T):
            if gaps.any():
                out[gaps, j] = self._mode_of(self._column_marginal(probs, x[gaps], j), weights[:, gaps])
        return out

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        # Rows that agree in state and observed cells share one list of completions.
        keys = torch.cat([x.nan_to_num(-1.0), states[:, None]], 1)
        _, first, inverse = np.unique(keys.numpy(force=True).view(f"V{8 * keys.shape[1]}")[:, 0], True, True)
        kinds, kind = keys[first], torch.from_numpy(inverse).to(x.device)
        patterns, owners = kinds[:, :-1].masked_fill(kinds[:, :-1] < 0, torch.nan), kinds[:, -1].long()
        out, points = torch.empty_like(states), kind + uniform((len(x),), x, rng).clamp(1e-9, 1 - 1e-9)
        for rows, cells in table.completions(patterns, self.sizes):
            probs = params["log_probs"][owners[rows], cells].exp()
            running = (probs / probs.new_zeros(len(kinds)).index_add(0, rows, probs)[rows]).cumsum(0) + rows[0]
            inside = (kind >= rows[0]) & (kind <= rows[-1])
            out[inside] = cells[torch.searchsorted(running, points[inside]).clamp(max=len(cells) - 1)]
        return table.categories(out, self.sizes)

    def corrupt(self, params: Params, noise: Tensor) -> Params:
        probs = params["log_probs"].exp().reshape(-1, *self.sizes)
        for axis, (rate, size) in enumerate(zip(noise, self.sizes), 1):
            stay, move = corruption(rate, size)
            probs = stay * probs + move * (probs.sum(axis, keepdim=True) - probs)
        return {"log_probs": probs.flatten(1).log()}

    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty_like(x)
        for j, size in enumerate(self.sizes):
            others_noisy = self.corrupt(params, noise.index_fill(0, torch.tensor([j], device=x.device), 0.0))
            cell = x[:, j, None]
            likelihood = torch.where(cell == torch.arange(size).to(x), *corruption(noise[j], size))
            joint = self._column_marginal(others_noisy["log_probs"].exp(), x, j)
            out[:, j] = self._mode_of(joint * likelihood.masked_fill(cell.isnan(), 1.0), weights)
        return out

    def quantities(self, params: Params) -> dict[str, Quantity]:
        cells = itertools.product(*([f"{c.name}={label}" for label in c.categories] for c in self.columns))
        return {"probs": Quantity(params["log_probs"].exp(), {"component": None, "cell": list(map(" ".join, cells))})}

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        probs = as_parameter(given["probs"], "probs", (self.n_states, *self.sizes)).flatten(1)
        return {"log_probs": as_probabilities(probs, "probs", tuple(probs.shape)).log()}
