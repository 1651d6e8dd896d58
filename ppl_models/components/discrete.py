"""Independent categorical and binary columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_models.components.base import (
    Component,
    Params,
    Quantity,
    as_parameter,
    as_probabilities,
    keep_where_empty,
    require,
)
from ppl_models.distributions.priors import Dirichlets
from ppl_models.distributions.rows import Categoricals
from ppl_models.io.columns import Column
from ppl_models.kernels import categorical
from ppl_models.kernels.categorical import corruption
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.mixing import log_ratio
from ppl_models.kernels.noise import gamma, uniform
from ppl_models.kernels.rows import Rows


class CategoricalColumns(Component):
    """Each column of each state has its own table of probabilities.

    The weak prior adds one row to each table, spread evenly over its categories.
    """

    def sample_parameters(self) -> Params:
        concentration = self.concentration.expand(self.n_states, -1)
        probs = self.site("probs", Dirichlets(concentration, self.layout).to_event(1))
        return {"log_probs": probs.log()}

    def distribution(self, params: Params, z: Tensor) -> Any:
        return Categoricals(params["log_probs"], self.layout, z)

    def __init__(self, columns: Sequence[Column], n_states: int, device: torch.device) -> None:
        super().__init__(columns, n_states, device)
        self.sizes = [len(column.categories) for column in columns]
        self.layout = self._layout()
        self.row_width = sum(self.sizes)

    def _layout(self) -> categorical.Layout:
        return categorical.Layout(self.sizes, self.device)

    @property
    def concentration(self) -> Tensor:
        return self.prior["concentration"]

    def sites(self, params: Params) -> Params:
        return {"probs": params["log_probs"].exp()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"log_probs": (self.n_states, sum(self.layout.sizes))}

    @property
    def n_parameters(self) -> int:
        return self.n_states * sum(size - 1 for size in self.layout.sizes)

    def weak_prior(self, rows: Rows) -> Params:
        return {"concentration": 1 + 1 / self.layout.size}

    def check_prior(self, prior: Params) -> None:
        for name in prior.keys() & {"concentration", "alpha", "beta"}:
            require(prior[name] >= 1, f"prior[{name!r}] must be at least 1; below that the posterior has no mode.")

    def log_prior(self, params: Params) -> Tensor:
        return ((self.concentration - 1) * params["log_probs"].clamp(min=-1e300)).sum((-1, -2))

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        return categorical.log_density(x, self.layout, params["log_probs"])

    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        return {"category_counts": categorical.counts(x, self.layout, weights)}

    def mode(self, params: Params, sums: Sums) -> Params:
        counts = sums["category_counts"] if self.flat else sums["category_counts"] + (self.concentration - 1)
        totals = self.layout.totals(counts)
        return {"log_probs": keep_where_empty(log_ratio(counts, totals), params["log_probs"], totals)}

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        draws = gamma(sums["category_counts"] + self.concentration, rng)
        return {"log_probs": log_ratio(draws, self.layout.totals(draws))}

    def features(self, x: Tensor) -> Tensor:
        marks = self.layout.one_hot(x).masked_fill(x.isnan()[:, self.layout.column], torch.nan)
        return marks - marks.nanmean(0).nan_to_num()

    def start(self, x: Tensor, weights: Tensor) -> Params:
        # A tenth of the uniform distribution is mixed in, since EM is slow to move a probability away from zero.
        counts = categorical.counts(x, self.layout, weights) + 1 / self.layout.size
        return {"log_probs": (0.9 * self.layout.normalise(counts) + 0.1 / self.layout.size).log()}

    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        return categorical.fill(x, self.layout, params["log_probs"].exp(), weights)

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        draws = categorical.draw(params["log_probs"].exp(), self.layout, states, uniform(x.shape, x, rng))
        return torch.where(x.isnan(), draws, x)

    def corrupt(self, params: Params, noise: Tensor) -> Params:
        stay, move = corruption(noise[self.layout.column], self.layout.size)
        probs = params["log_probs"].exp()
        return {"log_probs": (stay * probs + move * (1 - probs)).log()}

    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        stay, move = corruption(noise[self.layout.column], self.layout.size)
        likelihood = torch.where(self.layout.one_hot(x) > 0, stay, move)
        likelihood = likelihood.masked_fill(x.isnan()[:, self.layout.column], 1.0)
        posterior = torch.zeros_like(likelihood)
        for probs, share in zip(params["log_probs"].exp(), weights):
            posterior += share[:, None] * self.layout.normalise(probs * likelihood).nan_to_num()
        return self.layout.modes(posterior)

    def quantities(self, params: Params) -> dict[str, Quantity]:
        labels = [f"{column.name}={category}" for column in self.columns for category in column.categories]
        return {"probs": Quantity(params["log_probs"].exp(), {"component": None, "category": labels})}

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        tables = [
            as_probabilities(table, f"probs of column {name!r}", (self.n_states, size))
            for table, name, size in zip(given["probs"], self.names, self.sizes)
        ]
        return {"log_probs": torch.cat(tables, -1).log()}


class BernoulliColumns(CategoricalColumns):
    """Coin flips. The numerics are those of two categories; the story and the prior are in a coin's terms."""

    def sample_parameters(self) -> Params:
        beta = dist.Beta(self.prior["alpha"], self.prior["beta"], validate_args=False)
        probs = self.site("probs", beta.expand([self.n_states, len(self.columns)]).to_event(2))
        return self._from_heads(probs)

    @staticmethod
    def _from_heads(probs: Tensor) -> Params:
        return {"log_probs": torch.stack([(-probs).log1p(), probs.log()], -1).flatten(-2)}

    @property
    def concentration(self) -> Tensor:
        return torch.stack([self.prior["beta"], self.prior["alpha"]], -1).flatten()

    def sites(self, params: Params) -> Params:
        return {"probs": params["log_probs"][..., 1::2].exp()}

    def weak_prior(self, rows: Rows) -> Params:
        return dict.fromkeys(["alpha", "beta"], self.layout.size.new_full((len(self.columns),), 1.5))

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return {"probs": Quantity(self.sites(params)["probs"], {"component": None, "column": self.names})}

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        probs = as_parameter(given["probs"], "probs", (self.n_states, len(self.columns)))
        require((probs >= 0) & (probs <= 1), "probs must lie between 0 and 1.")
        return self._from_heads(probs)
