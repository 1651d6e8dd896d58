"""Independent count columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy import stats
from torch import Tensor

from ppl_models.components.base import Component, Params, Quantity, as_parameter, keep_where_empty, require
from ppl_models.distributions.rows import WithGaps, of_state
from ppl_models.kernels import diagonal
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.noise import gamma
from ppl_models.kernels.rows import Rows


class PoissonColumns(Component):
    """Each column of each state has its own rate. The weak prior adds half an event, at the column's mean rate."""

    def sample_parameters(self) -> Params:
        prior = dist.Gamma(self.prior["shape"], self.prior["rate"], validate_args=False)
        rates = self.site("rates", prior.expand([self.n_states, len(self.columns)]).to_event(2))
        return {"log_rates": rates.log()}

    def distribution(self, params: Params, z: Tensor) -> Any:
        return WithGaps(dist.Poisson(of_state(params["log_rates"].exp(), z), validate_args=False))

    def sites(self, params: Params) -> Params:
        return {"rates": params["log_rates"].exp()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"log_rates": (self.n_states, len(self.columns))}

    @property
    def n_parameters(self) -> int:
        return self.n_states * len(self.columns)

    def weak_prior(self, rows: Rows) -> Params:
        cells, events, _ = diagonal.moments(rows.x, rows.weights[None], rows.x.new_zeros(1, len(self.columns)))
        return {"shape": torch.full_like(cells[0], 1.5), "rate": 0.5 * cells[0].clamp(min=1) / events[0].clamp(min=0.5)}

    def check_prior(self, prior: Params) -> None:
        require(prior["shape"] >= 1, "prior['shape'] must be at least 1; below that the posterior has no mode.")
        require(prior["rate"] > 0, "prior['rate'] must be positive.")

    def log_prior(self, params: Params) -> Tensor:
        logs = params["log_rates"].clamp(min=-1e300)
        return ((self.prior["shape"] - 1) * logs - self.prior["rate"] * logs.exp()).sum((-1, -2))

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        logs, events = params["log_rates"], x.nan_to_num()
        out = logs.nan_to_num(neginf=0.0) @ events.T - logs.exp() @ (x >= 0).to(x).T - (events + 1).lgamma().sum(-1)
        never = logs.isneginf()
        return out.masked_fill(never.to(x) @ events.T > 0, -torch.inf) if never.any() else out

    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        return {"events": weights @ x.nan_to_num(), "exposure": weights @ (x >= 0).to(x)}

    def _smoothed(self, sums: Sums, extra: float = 0.0) -> Tensor:
        return ((sums["events"] + self.prior["shape"] - 1 + extra) / (sums["exposure"] + self.prior["rate"])).log()

    def mode(self, params: Params, sums: Sums) -> Params:
        if not self.flat:
            return {"log_rates": self._smoothed(sums)}
        logs = (sums["events"] / sums["exposure"]).log()
        return {"log_rates": keep_where_empty(logs, params["log_rates"], sums["exposure"])}

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        draws = gamma(sums["events"] + self.prior["shape"], rng)
        return {"log_rates": (draws / (sums["exposure"] + self.prior["rate"])).log()}

    def features(self, x: Tensor) -> Tensor:
        roots = x.sqrt() - x.sqrt().nanmean(0).nan_to_num()
        return roots / roots.square().nanmean(0).nan_to_num().sqrt().clamp(min=0.5)

    def start(self, x: Tensor, weights: Tensor) -> Params:
        return {"log_rates": self._smoothed(self.statistics({}, x, weights), extra=0.5)}

    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        return torch.where(x.isnan(), weights.T @ params["log_rates"].exp(), x)

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        draws = rng.poisson(params["log_rates"].exp()[states].cpu().numpy())
        return torch.where(x.isnan(), torch.from_numpy(draws).to(x), x)

    def corrupt(self, params: Params, noise: Tensor) -> Params:
        """Counts are taken as exact."""
        return {"log_rates": params["log_rates"]}

    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        return self.impute(params, x, weights)

    def marginals(self, params: Params) -> dict[Any, Any]:
        return dict(zip(self.names, map(stats.poisson, params["log_rates"].exp().numpy(force=True).T)))

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return {"rates": Quantity(params["log_rates"].exp(), {"component": None, "count_column": self.names})}

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        rates = as_parameter(given["rates"], "rates", self.shapes["log_rates"])
        require(rates >= 0, "rates must not be negative.")
        return {"log_rates": rates.log()}
