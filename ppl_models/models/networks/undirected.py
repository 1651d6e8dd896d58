"""The Markov network's story, and its fit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity, require
from ppl_models.distributions.rows import Undirected
from ppl_models.inference.annealing import Normaliser
from ppl_models.inference.factor_chains import Chains, moved_on
from ppl_models.inference.family import Fit, Settings
from ppl_models.inference.lbfgs import minimise
from ppl_models.inference.runtime import progress_bar
from ppl_models.io.columns import Column
from ppl_models.kernels.chunks import in_threads, split
from ppl_models.kernels.compiled.factors import pseudo_likelihood
from ppl_models.kernels.effects import Effects
from ppl_models.kernels.factors import FactorGraph
from ppl_models.kernels.rows import Rows
from ppl_models.models.networks.family import NetworkFamily
from ppl_models.models.states import count_rows

_EXACT_CELLS, _EXACT_WORK = 2**22, 2**28  # for ``method="auto"``: in the tree, and in one pass over the rows with gaps
_ROUNDS, _COMPLETED_ROWS = 12, 4000  # of drawing the gaps for the pseudo-likelihood


class Cliques(NetworkFamily):
    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """Draw the potentials once, then each row with probability (the product of its potentials) / Z."""
        prior = dist.Normal(0.0, self.prior["effect_scale"]).expand([self.effects.size]).to_event(1)
        params = self.params_from({"effects": pyro.sample("effects", prior.mask(not self.flat)).double()})
        product = Undirected(partial(self.log_prob, params), partial(self._new_rows, params), self.n_columns)
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            return pyro.sample("x", product, obs=x)

    def __init__(
        self, variables: Sequence[Column], graph: FactorGraph, prior: Callable[[Any], Params], flat: bool
    ) -> None:
        super().__init__(variables, len(variables), graph)
        self.prior, self.flat = prior(lambda _: {"effect_scale": torch.tensor(2.0, dtype=torch.float64)}), flat
        require(self.prior["effect_scale"] > 0, "prior['effect_scale'] must be positive.")
        self.effects, self.normaliser = Effects(graph), Normaliser()
        self.shapes, self.n_parameters = {"log_potentials": (graph.size,)}, self.effects.size
        self.score_kind = "exact" if self.engine.whole.fits else "estimate"
        self.impossible = torch.zeros(graph.size, dtype=torch.bool)  # potentials that are zero stay so

    def logs(self, params: Params) -> Tensor:
        return params["log_potentials"]

    def sites(self, params: Params) -> Params:
        return {"effects": self.effects.of(self.logs(params).masked_fill(self.impossible, 0.0))}

    def params_from(self, sites: Params) -> Params:
        return {"log_potentials": self.effects.tables(sites["effects"]).masked_fill(self.impossible, -torch.inf)}

    def _penalty(self, effects: Tensor) -> Tensor | float:
        return 0.0 if self.flat else (effects / self.prior["effect_scale"]).square().sum(-1) / 2

    def log_prior(self, params: Params) -> Tensor | float:
        return -self._penalty(self.sites(params)["effects"])

    def log_partition(self, params: Params) -> float:
        def compute() -> float:
            if self.score_kind == "exact":
                return float(self.log_sums(self.tables(params), self.nothing_known)[0])
            logs, rng = self.logs(params).numpy(force=True), np.random.default_rng(0)
            return Chains(self.graph, logs, self.nothing_known[0], self.engine.no_noise, rng).log_sum(None)

        value = self.normaliser.of(params, compute)
        require(value > -np.inf, "Every state of this network has a potential of zero, so it is no distribution.")
        return value

    def _new_rows(self, params: Params, n: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.drawn(params, self.nothing_known, n, rng) if n else self.nothing_known[:0])

    def quantities(self, params: Params) -> dict[str, Quantity]:
        labels = [f"{f}: " + " & ".join(entry) for f in range(self.graph.n_factors) for entry in self.entry_labels(f)]
        return {"log_potentials": Quantity(self.logs(params), {"entry": labels})}

    # Fitting. An objective maps the tables' logarithms to a total over the rows, and its gradient.

    def suits_exact(self, rows: Rows) -> bool:
        cells = self.engine.whole.cells
        return cells <= _EXACT_CELLS and cells * int(rows.x.isnan().any(1).sum()) <= _EXACT_WORK

    def _likelihood(self, x: np.ndarray, weights: np.ndarray) -> Callable:
        gappy, instead = np.isnan(x).any(1), "Use method='pseudo'."
        fixed = self.counts(self.engine.tables(np.zeros(self.graph.size)), x[~gappy], weights[~gappy]).counts
        x, weights = np.concatenate([x[gappy], self.nothing_known]), np.append(weights[gappy], -weights.sum())

        def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
            found = self.counts(self.engine.tables(logs), x, weights, instead)
            return (found.scores * weights).sum() + (fixed * logs).sum(), found.counts + fixed

        return objective

    def _pseudo_likelihood(self, x: np.ndarray, weights: np.ndarray) -> Callable:
        def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
            run = partial(pseudo_likelihood, self.graph.arrays, self.graph.incidence, logs)
            totals, slopes = zip(*in_threads(lambda part: run(x[part], weights[part]), split(len(x), 4)))
            return sum(totals), sum(slopes, np.zeros(len(logs)))

        return objective

    def _climb(self, objective: Callable, start: np.ndarray, total: float, settings: Settings, bar: Any) -> tuple:
        history: list[float] = []

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.enable_grad():
                logs = self.effects.tables(effects := torch.tensor(point, requires_grad=True))
                value, slopes = objective(logs.detach().numpy())
                ((logs * torch.from_numpy(slopes)).sum() - (penalty := self._penalty(effects))).backward()
            return (float(torch.as_tensor(penalty).detach()) - value) / total, -torch.as_tensor(
                effects.grad
            ).numpy() / total

        limits = {"maxiter": settings.max_iter, "maxfun": 2**30, "ftol": settings.tol / 1000, "gtol": settings.tol}
        found = minimise(loss, start, history, bar, **limits)
        return found.x, np.array(history or [-found.fun]), found.status != 1

    def fit(self, rows: Rows, exact: bool, settings: Settings, rng: np.random.Generator) -> Fit:
        """By L-BFGS. The pseudo-likelihood needs complete rows, so gaps are drawn again between rounds of it."""
        x, weights, point = self.padded(rows.x), rows.weights.numpy(), np.zeros(self.effects.size)
        gappy = np.isnan(x).any(1)
        if not len(point):
            return Fit({"log_potentials": torch.zeros(self.graph.size, dtype=torch.float64)}, np.zeros(1), True)
        with progress_bar("L-BFGS", None, settings.progress) as bar:
            if not exact and gappy.any():
                copies = np.where(gappy, int(np.clip(_COMPLETED_ROWS // gappy.sum(), 1, 32)), 1)
                gaps, x, weights = (
                    np.isnan(x).repeat(copies, 0),
                    np.nan_to_num(x).repeat(copies, 0),
                    (weights / copies).repeat(copies),
                )
                for finished in range(_ROUNDS):
                    moved_on(self.graph, self.effects.tables(torch.from_numpy(point)).numpy(), x, gaps, rng)
                    if finished < _ROUNDS - 1:
                        short = settings._replace(max_iter=min(10, settings.max_iter))
                        point = self._climb(self._pseudo_likelihood(x, weights), point, rows.total, short, bar)[0]
            objective = (self._likelihood if exact else self._pseudo_likelihood)(x, weights)
            point, history, converged = self._climb(objective, point, rows.total, settings, bar)
        return Fit(self.params_from({"effects": torch.from_numpy(point)}), history, converged)
