"""The hidden Markov story, and its exact routes."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyro
import torch
from scipy import stats
from torch import Tensor

from ppl_models.components.base import Component, Params, Quantity, as_probabilities, require
from ppl_models.distributions.priors import SparseDirichlet
from ppl_models.distributions.sequences import HiddenMarkov
from ppl_models.distributions.supports import SparseSimplices
from ppl_models.inference.family import check_possible, select
from ppl_models.inference.seeding import seed_weights
from ppl_models.inference.sequence_family import Outlook, SequenceFamily, plate_shape
from ppl_models.kernels import chain
from ppl_models.kernels.alignment import reorder
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.gradients import safe_log
from ppl_models.kernels.mixing import log_ratio, one_hot
from ppl_models.kernels.noise import gamma
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.sequences import SequenceRows, Sequences
from ppl_models.models.states import StateFamily

_SEED_STEPS, _SEED_WINDOW = 4096, 15
_SITES = {"log_start": "startprob", "log_transitions": "transmat"}


class HiddenChain(SequenceFamily, StateFamily):
    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None, length: int = 1) -> Tensor:
        """A state follows a Markov chain, and each step is drawn from its state. ``y`` holds known states, else NaN."""
        startprob = self.component.site("startprob", self.priors["log_start"])
        transmat = self.component.site("transmat", self.priors["log_transitions"])
        emission = self._emission(self.component.sample_parameters())
        n, length = plate_shape(x, n, length)
        with pyro.plate("rows", n, dim=-1):
            return pyro.sample("x", HiddenMarkov(startprob, transmat, emission, length, states=y), obs=x)

    def __init__(self, component: Component, prior: Params, flat: bool, starts: Tensor, transitions: Tensor) -> None:
        super().__init__(component, prior, flat)
        self.allowed = {"log_start": starts, "log_transitions": transitions}
        self.concentrations = dict(zip(_SITES, (prior["start_concentration"], prior["transition_concentration"])))
        require(
            min(map(torch.min, self.concentrations.values())) >= 1, "The chain's concentrations must be at least 1."
        )
        self.extra_rows = {name: (self.concentrations[name] - 1) * self.allowed[name] * (not flat) for name in _SITES}
        self.shapes = self.shapes | {name: tuple(allowed.shape) for name, allowed in self.allowed.items()}
        self.n_parameters += int(starts.sum() + transitions.sum()) - 1 - self.n_states
        self.row_cost += self.n_states**2
        self.has_local_optima, self.is_restricted = self.n_states > 1, not (starts.all() and transitions.all())

    @cached_property
    def priors(self) -> dict[str, SparseDirichlet]:
        return {
            name: SparseDirichlet(self.concentrations[name], SparseSimplices(self.allowed[name])) for name in _SITES
        }

    def _emission(self, params: Params) -> Callable[[Tensor], Any]:
        """The distribution of steps in given states. Batched parameters get an axis for time."""
        shapes = self.component.shapes
        timed = {
            name: v.unsqueeze(-1 - len(shapes[name])) if v.dim() > len(shapes[name]) else v
            for name, v in params.items()
        }
        return lambda z: self.component.distribution(timed, z)

    def sites(self, params: Params) -> Params:
        return {site: params[name].exp() for name, site in _SITES.items()} | super().sites(params)

    def params_from(self, sites: Params) -> Params:
        return super().params_from(sites) | {name: safe_log(sites[site]) for name, site in _SITES.items()}

    def _normalised(self, counts: Mapping[str, Tensor]) -> Params:
        """The chain's parameters. A state that is never left gets even transitions."""
        out = {}
        for name, allowed in self.allowed.items():
            own = (counts[name] + 1e-300) * allowed
            out[name] = log_ratio(own, own.sum(-1, keepdim=True))
        return out

    def _seeds_in_time(self, rows: Rows, numbers: list[int], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """States that last: equal stretches if transitions are restricted, else clusters of local means."""
        sample = rows.sample(_SEED_STEPS, rng)
        assert isinstance(sample, SequenceRows)
        x, steps, thinned = sample.x, sample.by_step(), slice(None, None, 1 + sample.steps // (2 * _SEED_STEPS))
        if self.is_restricted:
            progress = x.positions[thinned] / x.lengths.repeat(x.lengths)[thinned]
            cuts = np.sort(
                (np.arange(1, self.n_states) + rng.normal(0, 0.25, (len(numbers), self.n_states - 1))) / self.n_states
            )
            states = torch.from_numpy((progress >= cuts[..., None]).sum(1)).to(x.device)
            return x.steps[thinned], one_hot(states, self.n_states) * steps.weights[thinned]
        features = self.component.features(x.steps).nan_to_num().T
        local = torch.nn.functional.avg_pool1d(features, _SEED_WINDOW, 1, _SEED_WINDOW // 2).T
        return x.steps[thinned], seed_weights(
            local[thinned], steps.take(thinned), self.n_states, range(len(numbers)), rng
        )

    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        assert isinstance(rows, SequenceRows)
        k, may_last = self.n_states, rows.x.states is None and self.n_states > 1
        # A few categories say little about the state until they are averaged over time.
        is_thin = self.n_columns == 1 and bool(self.component.columns[0].categories)
        turns = (0, 2) if self.is_restricted or is_thin else (3,)
        timed = [number for number in numbers if may_last and number % 4 in turns]
        seeds = [self._seeds_in_time(rows, timed, rng)] if timed else []
        seeds += [self._seeds(rows.by_step(), numbers[len(timed) :], rng)] if len(timed) < len(numbers) else []
        groups = [self.component.start(*one) for one in seeds]
        stickiness = np.where(np.arange(len(numbers)) < len(timed), 9.0, rng.exponential(size=len(numbers)))
        moves = rng.gamma(3, 1 / (3 * k), (len(numbers), k, k)) + stickiness[:, None, None] * np.eye(k)
        counts = {
            "log_start": rows.weights.new_ones(len(numbers), k),
            "log_transitions": torch.from_numpy(moves).to(rows.weights),
        }
        return {name: torch.cat([group[name] for group in groups]) for name in groups[0]} | self._normalised(counts)

    def _log_densities(self, params: Params, x: Sequences, steps: slice) -> Tensor:
        return self._only_known(self.component.log_density(params, x.steps[steps]), x, steps)

    def _only_known(self, table: Tensor, x: Sequences, steps: slice) -> Tensor:
        if x.states is None:
            return table
        return table.masked_fill(
            (x.states[steps] - torch.arange(self.n_states, device=x.device)[:, None]).abs() > 0, -torch.inf
        )

    def _chain(self, params: Params, x: Sequences) -> chain.Chain:
        start, moves = (
            np.where(allowed.numpy(force=True), params[name].numpy(force=True), -np.inf).reshape(-1, *allowed.shape)
            for name, allowed in self.allowed.items()
        )
        return chain.Chain(start, moves, lambda steps: self._log_densities(params, x, steps), x.bounds, self.n_columns)

    def permits(self, x: Sequences) -> bool:
        """Whether some allowed path passes through the known states."""
        even = {name: x.steps.new_zeros(shape) for name, shape in self.shapes.items()}
        model = self._chain(even, x)._replace(
            emissions=lambda steps: self._only_known(x.steps.new_zeros(self.n_states, len(x.steps[steps])), x, steps)
        )
        return bool(np.isfinite(chain.run(model, chain.SCORE)[0]).all())

    def _expect(self, params: Params, rows: SequenceRows, rng: np.random.Generator | None) -> Sums:
        def visit(piece: chain.Piece) -> Sums:
            cells = rows.x.steps[piece.steps]
            if piece.rng is None:
                shares = torch.from_numpy(piece.shares).to(cells.device)
                sums, opening = self.component.statistics(params, cells, shares), piece.shares[..., piece.opens].sum(-1)
            else:
                shares = one_hot(torch.from_numpy(piece.paths).to(cells.device), self.n_states)
                sums = self.component.drawn_statistics(params, cells, shares, piece.rng)
                opening = shares.numpy(force=True)[..., piece.opens].sum(-1)
            return sums | {
                name: torch.from_numpy(value).to(cells.device) for name, value in zip(_SITES, (opening, piece.pairs))
            }

        weights = np.ascontiguousarray(rows.weights.numpy(force=True))
        scores, sums = chain.run(
            self._chain(params, rows.x), chain.SMOOTH if rng is None else chain.DRAW, visit, weights, rng
        )
        return sums | {"log_likelihood": torch.from_numpy((scores * weights).sum(1)).to(rows.x.device)}

    def maximise(self, params: Params, sums: Sums) -> Params:
        return super().maximise(params, sums) | self._normalised(
            {name: sums[name] + self.extra_rows[name] for name in _SITES}
        )

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        counts = {name: gamma(sums[name] + self.concentrations[name], rng) for name in _SITES}
        return super().draw(params, sums, rng) | self._normalised(counts)

    def log_prior(self, params: Params) -> Tensor | float:
        if self.component.flat:
            return 0.0
        start, moves = (params[name].clamp(min=-1e300) * self.extra_rows[name] for name in _SITES)
        return super().log_prior(params) + start.sum(-1) + moves.sum((-1, -2))

    def _renumbered(self, draws: Params, orders: Tensor) -> Params:
        """An order is ignored if the prior or the restrictions tell its states apart."""
        start, moves = (self.concentrations[name] * self.allowed[name] for name in _SITES)
        alike = (start[orders] == start).all(1) & (moves[orders[:, :, None], orders[:, None]] == moves).flatten(1).all(
            1
        )
        orders = orders.where(alike[:, None], torch.arange(self.n_states).to(orders))
        draws = {name: reorder(value, orders, 1) if value.shape[1] > 1 else value for name, value in draws.items()}
        return draws | {"log_transitions": reorder(draws["log_transitions"], orders, 2)}

    def canonical(self, params: Params, rows: Rows) -> Params:
        """The state in which the chain spends most time comes first, unless some states were given."""
        if rows.x.states is not None:
            return params
        lazy = (params["log_transitions"].exp().numpy(force=True) + np.eye(self.n_states)) / 2
        order = np.argsort(-np.linalg.matrix_power(lazy, 4096).sum(0).round(8), kind="stable")
        return select(self._renumbered(select(params, None), torch.from_numpy(order[None]).to(rows.x.device)), 0)

    def log_weights(self, params: Params) -> Tensor:
        """For aligning: roughly how often each state is entered."""
        return params["log_transitions"].logsumexp(-2).clamp(min=-30)

    def align(self, draws: Params, pivot: Params, rows: Rows) -> Params:
        assert isinstance(rows, SequenceRows)
        return self._renumbered(draws, self._matching_orders(draws, pivot, rows.by_step()))

    def log_prob(self, params: Params, x: Any) -> Tensor:
        if any(value.requires_grad for value in params.values()):
            table = self._log_densities(params, x, slice(None))
            return chain.log_likelihoods(params["log_start"], params["log_transitions"], table, x.bounds)
        scores = torch.from_numpy(chain.run(self._chain(params, x), chain.SCORE)[0]).to(x.device)
        if scores.abs().min() < 1e-9:  # a sequence of gaps scores zero, not the rounding error of sums to one
            scores[:, np.logical_and.reduceat(x.steps.isnan().all(1).numpy(force=True), x.bounds[:-1])] = 0.0
        return scores.reshape(*params["log_start"].shape[:-1], -1)

    def log_likelihoods(self, draws: Params, x: Any, rows: Tensor) -> Tensor:
        chosen = x[rows]
        batches = self._batches(draws, min(len(chosen.steps), 4096))
        return torch.cat([self.log_prob(select(draws, batch), chosen).cpu() for batch in batches])

    def _per_step(
        self,
        model: chain.Chain,
        mode: int,
        out: np.ndarray,
        result: Callable[[chain.Piece], Any],
        rng: np.random.Generator | None = None,
    ) -> Tensor:
        scores, _ = chain.run(model, mode, lambda piece: out.__setitem__(piece.steps, result(piece)), rng=rng)
        check_possible(torch.from_numpy(scores))
        return torch.from_numpy(out)

    def shares(self, params: Params, x: Sequences, smooth: bool) -> Tensor:
        """Each step's state probabilities (T, K), given its whole sequence or only the steps so far."""
        out, mode = np.empty((len(x.steps), self.n_states)), chain.SMOOTH if smooth else chain.FILTER
        return self._per_step(self._chain(params, x), mode, out, lambda piece: piece.shares[0].T)

    def path(self, params: Params, x: Sequences, rng: np.random.Generator | None = None) -> Tensor:
        """The most probable states, or with ``rng`` a draw of them."""
        out, mode = np.empty(len(x.steps), np.int64), chain.BEST if rng is None else chain.DRAW
        return self._per_step(self._chain(params, x), mode, out, lambda piece: piece.paths[0], rng)

    def _smoothed_cells(self, model: chain.Chain, x: Sequences, fill: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        def cells(piece: chain.Piece) -> np.ndarray:
            return fill(x.steps[piece.steps], torch.from_numpy(piece.shares[0]).to(x.device)).numpy(force=True)

        return self._per_step(model, chain.SMOOTH, np.empty(x.shape), cells)

    def impute(self, params: Params, x: Any) -> Tensor:
        return self._smoothed_cells(self._chain(params, x), x, partial(self.component.impute, params))

    def denoise(self, params: Params, x: Any, noise: Tensor) -> Tensor:
        noisy = self._chain(params, x)._replace(
            emissions=lambda steps: self.component.noisy_density(params, noise, x.steps[steps])
        )
        return self._smoothed_cells(noisy, x, partial(self.component.denoise, params, noise))

    def draw_gaps(self, params: Params, x: Any, rng: np.random.Generator) -> Tensor:
        def cells(piece: chain.Piece) -> np.ndarray:
            states = torch.from_numpy(piece.paths[0]).to(x.device)
            return self.component.draw_gaps(params, x.steps[piece.steps], states, piece.rng or rng).numpy(force=True)

        return self._per_step(self._chain(params, x), chain.DRAW, np.empty(x.shape), cells, rng)

    def category_probabilities(self, params: Params, j: int) -> Tensor:
        """Those of column ``j`` in each state, shape (K, categories)."""
        size = len(self.component.columns[j].categories)
        probes = params["log_start"].new_full((size, self.n_columns), torch.nan)
        probes[:, j] = torch.arange(size)
        return self.component.log_density(params, probes).exp()

    def forecast(self, params: Params, x: Sequences, horizon: int, level: float) -> list[Outlook]:
        now, moves = (
            self.shares(params, x, smooth=False).numpy()[x.bounds[1:] - 1],
            params["log_transitions"].exp().numpy(force=True),
        )
        ahead = np.stack([now := now @ moves for _ in range(horizon)], 1)
        marginals, outlooks = self.component.marginals(params), []
        for j, column in enumerate(self.component.columns):
            if column.categories:
                probs = ahead @ self.category_probabilities(params, j).numpy(force=True)
                outlooks.append(dict(zip(column.categories, np.moveaxis(probs, -1, 0))))
            else:
                lower, upper = (_quantile(ahead, marginals[column.name], (1 + side * level) / 2) for side in (-1, 1))
                outlooks.append({"mean": ahead @ marginals[column.name].mean(), "lower": lower, "upper": upper})
        return outlooks

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return {
            "startprob": Quantity(params["log_start"].exp(), {"component": None}),
            "transmat": Quantity(params["log_transitions"].exp(), {"component": None, "next_component": None}),
        } | super().quantities(params)

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        own = {name: as_probabilities(given[site], site, self.shapes[name]).log() for name, site in _SITES.items()}
        return super().from_quantities(given) | own


def _quantile(weights: np.ndarray, states: Any, share: float) -> np.ndarray:
    """Of the mixtures of SciPy's distributions ``states`` with these ``weights`` (..., K), by bisection."""
    ends, is_count = states.ppf(share), isinstance(states.dist, stats.rv_discrete)
    low, high = (np.full(weights.shape[:-1], end) for end in (ends.min() - is_count, ends.max()))
    for _ in range(60):
        middle = (low + high) / 2
        reached = (weights * states.cdf(middle[..., None])).sum(-1) >= share
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return np.floor(high) if is_count else high
