"""What single distributions and mixtures share: rows that are independent, each from one state of a component."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Component, Params, Quantity, require
from ppl_models.estimator import checks
from ppl_models.estimator.conjugate import ConjugateEstimator
from ppl_models.inference.family import ConjugateFamily, check_possible, count, select
from ppl_models.inference.runtime import isolated
from ppl_models.inference.seeding import seed_weights
from ppl_models.io.columns import Column
from ppl_models.io.schema import Schema
from ppl_models.kernels import mixing
from ppl_models.kernels.alignment import best_orders, probe_rows
from ppl_models.kernels.chunks import Sums, chunks, gpu_chunks, sum_chunks
from ppl_models.kernels.noise import uniform
from ppl_models.kernels.rows import Rows

_SEED_ROWS = 2048


def count_rows(x: Tensor | None, n: int | None) -> int:
    """The size of a story's plate."""
    if x is None and n is None:
        raise TypeError("Pass the data tensor, model.to_tensor(X), or n= rows to simulate.")
    if x is not None and not (isinstance(x, Tensor) and x.dim() == 2):
        raise TypeError("x must be the tensor of rows and columns that model.to_tensor(X) returns.")
    return len(x) if x is not None else int(n or 0)


class StateFamily(ConjugateFamily):
    """The exact routes. A single distribution takes them as they are, with its one state; a mixture adds weights."""

    draws_for_a_mean = 1

    def __init__(self, component: Component, prior: Params, flat: bool) -> None:
        component.check_prior(prior)
        self.component, self.prior, self.n_states = component.with_prior(prior, flat), prior, component.n_states
        self.shapes, self.n_parameters = component.shapes, component.n_parameters
        self.row_cost = self.n_states * (component.state_cost + 30)  # 30 for the exponential and the bookkeeping
        self.n_columns = len(component.columns)
        self.row_width = self.n_states * component.state_width + self.n_columns

    def log_weights(self, params: Params) -> Tensor:
        """log p(state), shape (..., K)."""
        name, shape = next(iter(self.shapes.items()))
        return params[name].new_zeros(*params[name].shape[: -len(shape)], 1)

    def sites(self, params: Params) -> Params:
        return self.component.sites(params)

    def params_from(self, sites: Params) -> Params:
        with pyro.poutine.block():
            return pyro.poutine.condition(self.component.sample_parameters, sites)()

    def _seeds(self, rows: Rows, numbers: range, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A sample of the rows, and a rough assignment of them to states for each restart."""
        sample = rows.sample(max(_SEED_ROWS, self.n_states * min(64 + 4 * self.n_columns, 512)), rng)
        if rows.labels is not None and sample is not rows:  # a few labels must not be lost in the sampling
            known = rows.take(~rows.labels.isnan()).sample(_SEED_ROWS, rng)
            sample = sample.joined(known)
        if self.n_states == 1:
            return sample.x, sample.weights.expand(len(numbers), 1, -1)
        return sample.x, seed_weights(self.component.features(sample.x), sample, self.n_states, numbers, rng)

    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        return self.component.start(*self._seeds(rows, numbers, rng))

    def assign(self, params: Params, rows: Rows) -> mixing.Assignment:
        log_densities = self.component.log_density(params, rows.x)
        if rows.labels is not None:
            states = torch.arange(self.n_states, device=rows.x.device)[:, None]
            log_densities = log_densities.masked_fill((rows.labels - states).abs() > 0, -torch.inf)
        return mixing.bayes_rule(log_densities, self.log_weights(params), rows.weights)

    def never_winning(self, params: Params, rows: Rows) -> Tensor:
        """Which states are the most probable one for no row."""
        return torch.bincount(self.assign(params, rows).shares.max(0).indices, minlength=self.n_states) == 0

    def _expect_chunk(self, params: Params, rows: Rows, rng: np.random.Generator | None) -> Sums:
        _, shares, counts, log_likelihood = self.assign(params, rows)
        if rng is None:
            sums = self.component.statistics(params, rows.x, shares)
        else:
            shares = mixing.draw_counts(shares, rows.weights, rng)
            sums, counts = self.component.drawn_statistics(params, rows.x, shares, rng), shares.sum(-1)
        return sums | {"log_likelihood": log_likelihood, "state_counts": counts}

    def _batch_chunks(self, n: int, batch: int, x: Tensor | None = None) -> list[slice]:
        if (device := self.component.device).type == "cuda":
            # A plain kernel holds each state's deviations, and with gaps about one number for each multiplication.
            is_complete = x is not None and not x.sum().isnan()
            numbers = self.n_states * self.n_columns + self.row_width if is_complete else self.row_cost
            return gpu_chunks(n, batch * numbers + self.component.row_width, device)
        width = self.row_width + (batch - 1) * (self.row_width - self.n_columns)
        return chunks(n, width, self.row_cost if batch == 1 else 0)

    def chunks(self, n: int) -> list[slice]:
        return self._batch_chunks(n, 1)

    def expect(self, params: Params, rows: Rows, rng: np.random.Generator | None = None) -> Sums:
        parts = self._batch_chunks(rows.n, count(params), rows.x)
        if len(parts) == 1:
            return self._expect_chunk(params, rows, rng)
        streams = {} if rng is None else dict(zip((part.start for part in parts), rng.spawn(len(parts))))
        return sum_chunks(
            lambda part: self._expect_chunk(params, rows.take(part), streams.get(part.start)), parts, rows.x.is_cpu
        )

    def log_likelihood(self, params: Params, rows: Rows) -> Tensor:
        """Only a table's rows have labels apart from their cells."""
        return super().log_likelihood(params, rows) if rows.labels is None else self.assign(params, rows).log_likelihood

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        return self.component.draw(params, sums, rng)

    def maximise(self, params: Params, sums: Sums) -> Params:
        return self.component.mode(params, sums)

    def log_prior(self, params: Params) -> Tensor | float:
        return 0.0 if self.component.flat else self.component.log_prior(params)

    def canonical(self, params: Params, rows: Rows) -> Params:
        return self.component.canonical(params)

    def align(self, draws: Params, pivot: Params, rows: Rows) -> Params:
        return self.component.align(draws, pivot)

    def _matching_orders(self, draws: Params, pivot: Params, rows: Rows) -> Tensor:
        """For each draw, the order in which its states claim the same rows as the pivot's."""
        probes = rows.sample(probe_rows(self.n_states), np.random.default_rng(0))
        target = self.assign(pivot, probes).shares / probes.weights
        batches = self._batches(draws, probes.n)
        overlaps = torch.cat([self.assign(select(draws, batch), probes).shares @ target.T for batch in batches])
        named = [] if rows.labels is None else rows.labels[~rows.labels.isnan()].unique().long().tolist()
        return best_orders(overlaps, fixed=named)

    def anchor(self, params: Params, pivot: Params) -> Tensor | float:
        return self.component.anchor(params, pivot)

    def log_prob(self, params: Params, x: Tensor) -> Tensor:
        scores = self.assign(params, Rows(x, x.new_ones(len(x)))).scores
        if (
            float(scores.detach().abs().min()) < 1e-9
        ):  # a row of gaps scores zero, not the rounding error of a sum to one
            scores = scores.masked_fill(x.isnan().all(1), 0.0)
        return scores

    def state_probabilities(self, params: Params, x: Tensor) -> Tensor:
        """p(state | observed cells), shape (K, N)."""
        assigned = self.assign(params, Rows(x, x.new_ones(len(x))))
        check_possible(assigned.log_likelihood)
        return assigned.shares

    def impute(self, params: Params, x: Tensor) -> Tensor:
        return self.component.impute(params, x, self.state_probabilities(params, x))

    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        probabilities = self.state_probabilities(params, x[:1] if x.stride(0) == 0 else x)  # one row, repeated
        states = mixing.pick(probabilities, uniform((len(x),), x, rng), -2)
        return self.component.draw_gaps(params, x, states, rng)

    def gap_draws(self, params: Params, x: Tensor, copies: int, rng: np.random.Generator) -> Tensor:
        """The states are dealt evenly, and a number's draws are moved to have its exact mean."""
        evenly = (torch.arange(copies).to(x)[:, None] + uniform((len(x),), x, rng)) / copies
        running = (probabilities := self.state_probabilities(params, x)).T.cumsum(1)
        states = torch.searchsorted(running, (evenly * running[:, -1]).T.contiguous()).clamp(max=self.n_states - 1)
        drawn = self.component.draw_gaps(params, x.repeat_interleave(copies, 0), states.flatten(), rng)
        drawn = drawn.unflatten(0, (len(x), copies))
        if any(real := [column.kind == "real" for column in self.component.columns]):
            drawn += ((self.component.impute(params, x, probabilities) - drawn.mean(1)) * x.new_tensor(real))[:, None]
        return drawn

    def denoise(self, params: Params, x: Tensor, noise: Tensor) -> Tensor:
        def clean(rows: Tensor) -> Tensor:
            densities = self.component.noisy_density(params, noise, rows)
            assigned = mixing.bayes_rule(densities, self.log_weights(params), rows.new_ones(len(rows)))
            check_possible(assigned.log_likelihood)
            return self.component.denoise(params, noise, rows, assigned.shares)

        return torch.cat([clean(x[part]) for part in chunks(len(x), self.row_width + self.component.row_width)])

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return self.component.quantities(params)

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        return self.component.from_quantities(given)


class StateModel(ConjugateEstimator):
    """An estimator over a ``StateFamily``. A model supplies ``_component``, and the family's class."""

    _reads_by_chunk = True
    family_: StateFamily

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        raise NotImplementedError

    def _weak_prior(self, component: Component, rows: Rows) -> Params:
        return component.weak_prior(rows)

    def _structure(self, component: Component, prior: Params) -> StateFamily:
        raise NotImplementedError

    def _family(self, columns: tuple[Column, ...], device: torch.device, prior: Callable[[Any], Params]) -> StateFamily:
        component = self._component(columns, device)
        return self._structure(component, prior(lambda rows: self._weak_prior(component, rows)))

    def _from(self, columns: Sequence[Column], named: bool, given: Mapping[str, Any]) -> Self:
        """Adopt known parameters. The weak prior is scaled to rows simulated from them."""
        names = tuple(column.name for column in columns)
        require(len(set(names)) == len(names) > 0, f"A model needs columns with different names, got {list(names)}.")
        schema, device = (
            Schema(tuple(columns), names, "pandas" if named else "numpy"),
            checks.usable_device(self.device),
        )
        component = self._component(schema.columns, device)
        params = {name: value.to(device) for name, value in component.from_quantities(given).items()}
        states = torch.arange(1000 * component.n_states, device=device) % component.n_states
        with isolated(np.random.default_rng(0), device):
            x = component.distribution(params, states).sample()
        weak = self._weak_prior(component, Rows(x, x.new_ones(len(x))))
        family = self._structure(component, checks.override_prior(weak, self.prior))
        params = {name: value.to(device) for name, value in family.from_quantities(given).items()}
        return self._adopt_params(schema, family, params)

    def _tables(self) -> list[np.ndarray]:
        """``probs_``, cut into one array for each categorical column."""
        probs = self._parameter("probs")
        return np.split(probs, np.cumsum([len(labels) for labels in self.categories_])[:-1], axis=-1)

    @property
    def categories_(self) -> list[list]:
        """The categories of each categorical column, in the order of ``probs_``."""
        self._check_fitted()
        return [list(column.categories) for column in self.schema_.columns if column.categories]


def name_columns(names: Sequence | None, width: int) -> list:
    require(names is None or len(names) == width, f"columns must list {width} names, one for each column.")
    return list(range(width)) if names is None else list(names)


def categorical_columns(names: Sequence | None, sizes: Sequence[int], categories: Sequence | None) -> list[Column]:
    """Columns for ``from_params``. Without ``categories``, each column's are the integers from 0."""
    categories = [range(size) for size in sizes] if categories is None else categories
    require([len(set(labels)) for labels in categories] == list(sizes), f"categories must list {list(sizes)} labels.")
    require([len(labels) for labels in categories] == list(sizes), "categories must not repeat within a column.")
    tables = [tuple(label.item() if isinstance(label, np.generic) else label for label in ls) for ls in categories]
    whole = [all(type(label) is int for label in labels) for labels in tables]
    dtypes = ["int64" if (all(whole) if names is None else is_whole) else "object" for is_whole in whole]
    return [
        Column(*fields) for fields in zip(name_columns(names, len(sizes)), ["categorical"] * len(sizes), dtypes, tables)
    ]


def mixed_columns(
    names: Sequence | None, means: Any, probs: Sequence, rates: Any, categories: Sequence | None
) -> list[Column]:
    """Columns for ``from_params``: the numeric ones, then the categorical ones, then the counts."""
    n_real, n_count = (0 if block is None else np.shape(block)[-1] for block in (means, rates))
    names = name_columns(names, n_real + len(probs) + n_count)
    return [
        *(Column(name, "real") for name in names[:n_real]),
        *categorical_columns(names[n_real : n_real + len(probs)], [np.shape(table)[-1] for table in probs], categories),
        *(Column(name, "count", "int64") for name in names[n_real + len(probs) :]),
    ]
