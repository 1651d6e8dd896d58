"""The posterior, with all of ArviZ's groups, in bounded memory."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Given
from ppl_models.estimator.inspection import Inspectable
from ppl_models.inference.diagnosis import PosteriorWarning, diagnose
from ppl_models.inference.export import Variable, to_arviz
from ppl_models.inference.family import Draws, count, select
from ppl_models.inference.runtime import warn
from ppl_models.inference.sampling import Request
from ppl_models.io.columns import Column
from ppl_models.kernels.rows import spread_picks

MOST_DRAWN = 2**27  # numbers in the posterior group
MOST_SCORED = 2**25  # in the log-likelihood
MOST_REPLICATED = 2**24  # in a predictive group
_PRIOR_DRAWS = 500


def check_size(numbers: int, request: Request) -> None:
    if (size := numbers * request.chains * request.draws) > MOST_DRAWN:
        raise ValueError(f"These draws need {size:,} numbers, and the limit is {MOST_DRAWN:,}. Ask for fewer.")


def in_units(cells: Tensor, columns: Sequence[Column]) -> np.ndarray:
    """Numeric categories as their values. Other categories keep their numbers, which the attributes explain."""
    values = cells.numpy()
    for j, column in enumerate(columns):
        if column.categories and all(isinstance(label, int | float) for label in column.categories):
            lookup = np.array([*column.categories, np.nan], float)
            values[..., j] = lookup[np.nan_to_num(values[..., j], nan=-1).astype(np.intp)]
    return values


class Subset:
    """As many draws and rows as ``most`` pairs of them allow. Draws are thinned first, down to ``least`` a chain."""

    def __init__(self, draws: Params, shape: tuple[int, int], given: Given, x: Tensor, most: int, least: int) -> None:
        weights = given.rows(x).weights
        weights = weights if (weights % 1 == 0).all() else torch.ones_like(weights)
        n, (chains, length) = round(float(weights.sum())), shape
        step = -(-length // max(most // (chains * n), least))
        self.axes = {"chain": range(chains), "draw": range(0, length, step)}
        self.shape = chains, len(self.axes["draw"])
        self.draws = {name: value[:, ::step].flatten(0, 1) for name, value in draws.items()}
        kept = max(1, min(n, most // (chains * self.shape[1])))
        self.rows, self.is_partial = spread_picks(weights.cumsum(0), np.full(kept, 0.5)), kept < n
        index = getattr(given.table.source, "index", None)
        if (weights != 1).any():
            self.labels: Sequence = (np.arange(kept) * n // kept).tolist()
        else:
            self.labels = (index[self.rows.numpy()] if index is not None and index.is_unique else self.rows).tolist()


class Bayesian(Inspectable):
    _samplers: ClassVar[tuple[str, ...]] = ("gibbs", "nuts", "svi")

    def _draws(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> Draws:
        """Sample the parameters given the encoded rows ``x``. A model that keeps them fixed supplies ``_sampled``."""
        raise NotImplementedError

    def _cells(self, values: np.ndarray, axes: dict[str, Sequence]) -> dict[str, Variable]:
        """The observed variables, from an array whose last axis is the columns and whose others are ``axes``."""
        return {"x": Variable(values, axes | {"column": [column.name for column in self._columns]})}

    def _observed(self, given: Given, x: Tensor) -> dict[str, Variable]:
        seen = Subset({}, (1, 1), given, x, max(len(x), MOST_REPLICATED // x.shape[1]), 1)
        return self._cells(in_units(x[seen.rows].cpu(), self._columns), {"row": seen.labels})

    def _replicas(
        self, draws: Params, shape: tuple[int, int], given: Given, x: Tensor, rng: np.random.Generator
    ) -> dict:
        subset = Subset(draws, shape, given, x, MOST_REPLICATED // x.shape[1], 5)
        cells = self.family_.replicate(subset.draws, x, subset.rows, rng).unflatten(0, subset.shape)
        return self._cells(in_units(cells, self._columns), subset.axes | {"row": subset.labels})

    def _groups(
        self, found: Draws, given: Given, x: Tensor, rng: np.random.Generator
    ) -> dict[str, dict[str, Variable]]:
        chains, length = next(iter(found.params.values())).shape[:2]
        scored = Subset(found.params, (chains, length), given, x, self._most_scored(len(x)), 200 // chains)
        if scored.is_partial:
            message = f"log_likelihood holds only {len(scored.rows):,} evenly spaced rows, so its totals are for those."
            warn(message)
        scores = self.family_.log_likelihoods(scored.draws, x, scored.rows).unflatten(0, scored.shape)
        observed = self._observed(given, x)
        drawn = self.family_.prior_draws(min(_PRIOR_DRAWS, chains * length), x, rng)
        n_prior, prior = count(drawn), select(drawn, None)
        return {
            "posterior": self._variables(found.params),
            "sample_stats": {name: Variable(value.numpy(force=True), {}) for name, value in found.stats.items()},
            "log_likelihood": {
                next(iter(observed), "x"): Variable(scores.numpy(), scored.axes | {"row": scored.labels})
            },
            "posterior_predictive": self._replicas(found.params, (chains, length), given, x, rng),
            "prior": self._variables(prior),
            "prior_predictive": self._replicas(prior, (1, n_prior), given, x, rng),
            "observed_data": observed,
        }

    def _sampled(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> tuple[dict, dict]:
        """ArviZ's groups and attributes."""
        found = self._draws(given, x, request, rng)
        return self._groups(found, given, x.to(self._device), rng), found.attrs

    def _most_scored(self, n_rows: int) -> int:
        return MOST_SCORED

    def posterior(
        self,
        X: Any,
        method: str | None = None,
        chains: int = 4,
        draws: int = 1000,
        random_state: Any = None,
        *,
        y: Any = None,
        sample_weight: Any = None,
        target_accept: float = 0.8,
    ) -> Any:
        """Draws from the posterior given ``X``, as an ArviZ object. It warns if ``ppl.diagnose`` finds a problem.

        A neural model keeps its weights fixed, and gives predictive checks and any codes of the rows.

        Args:
            method: ``"gibbs"``, ``"nuts"`` or ``"svi"``; by default the first of these that suits the model and data.
                SVI is approximate, and its independent draws come as one chain, so that no R-hat is shown for them.
            target_accept: for NUTS; nearer to 1 means smaller steps.
        """
        rng = self._generator(random_state)
        checks.one_of(method, "method", (None, *self._samplers))
        if not 0 < target_accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1, got {target_accept!r}.")
        chains, draws = checks.whole_number(chains, "chains"), checks.whole_number(draws, "draws")
        given = self._given(X, y, sample_weight)
        x = self._observe(given.table, given.y)
        groups, attrs = self._sampled(given, x, Request(method, chains, draws, target_accept, bool(self.progress)), rng)
        categories = {
            str(column.name): list(map(str, column.categories)) for column in self._columns if column.categories
        }
        result = to_arviz(groups, attrs | {"categories": json.dumps(categories)})
        if "sample_stats" in groups and not (diagnosis := diagnose(result)).ok:
            warn(str(diagnosis), PosteriorWarning)
        return result
