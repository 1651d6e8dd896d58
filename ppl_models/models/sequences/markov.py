"""Markov chains of any order."""

from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity, require
from ppl_models.distributions.priors import Dirichlets
from ppl_models.distributions.sequences import ContextChain
from ppl_models.inference.family import check_possible
from ppl_models.inference.runtime import warn
from ppl_models.inference.sequence_family import Outlook, ShortMemoryFamily, plate_shape
from ppl_models.io.columns import Column
from ppl_models.kernels.categorical import Layout, corruption
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.contexts import Contexts, Lattice, symbols_of
from ppl_models.kernels.gradients import safe_log
from ppl_models.kernels.mixing import log_ratio
from ppl_models.kernels.noise import gamma
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.sequences import Sequences

_MOST_SOLVED = 2**24  # states times entries
_POWERS = 100_000


class Markov(ShortMemoryFamily):
    n_columns, has_local_optima, row_cost, row_width = 1, False, 30.0, 4

    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None, length: int = 1) -> Tensor:
        """Each context has a table of probabilities, and each symbol is drawn from that of the symbols before it."""
        tables = Dirichlets(self.prior["concentration"], self.layout)
        probs = pyro.sample("probs", tables.mask(False) if self.flat else tables)
        n, length = plate_shape(x, n, length)
        with pyro.plate("rows", n, dim=-1):
            return pyro.sample("x", ContextChain(self.contexts, probs, length), obs=x)

    def __init__(self, contexts: Contexts, column: Column, prior: Params, flat: bool) -> None:
        require(prior["concentration"] >= 1, "prior['concentration'] must be at least 1, or the posterior has no mode.")
        self.contexts, self.column, self.prior, self.flat = contexts, column, prior, flat
        self.layout, self.order = Layout(contexts.sizes, prior["concentration"].device), contexts.order
        self.extra_rows, self.shapes = prior["concentration"] - 1, {"log_probs": (len(prior["concentration"]),)}
        self.memory = None if contexts.length else self.order
        self.n_parameters = int(contexts.sizes.sum()) - len(contexts.sizes)

    def sites(self, params: Params) -> Params:
        return {"probs": params["log_probs"].exp()}

    def params_from(self, sites: Params) -> Params:
        return {"log_probs": safe_log(sites["probs"])}

    def _normalised(self, counts: Tensor) -> Params:
        return {"log_probs": log_ratio(counts, self.layout.totals(counts))}

    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        """The counts of the steps whose context has no gap, smoothed."""
        lattice = self.contexts.trimmed(rows.x)[0]
        sure = (np.diff(lattice.firsts) == 1) * rows.weights.numpy(force=True).repeat(np.diff(lattice.bounds))
        counts = lattice.counts(sure[lattice.steps], self.extra_rows) + self.extra_rows
        return self._normalised((counts + 0.1 * (self.extra_rows == 0))[None])

    def _expect_block(self, params: Params, x: Sequences, weights: np.ndarray, rng: np.random.Generator | None) -> Sums:
        lattice = self.contexts.trimmed(x)[0]
        scores, shares = lattice.run(params["log_probs"], weights, rng)
        total = self.extra_rows.new_tensor((scores * weights).sum())
        return {"counts": lattice.counts(shares, self.extra_rows), "log_likelihood": total}

    def maximise(self, params: Params, sums: Sums) -> Params:
        # Without a prior, a context that never occurs still takes the prior's table, for want of any other.
        unused = self.layout.totals(sums["counts"]) == 0
        return self._normalised(sums["counts"] + (self.extra_rows + 1e-300) * (unused | (not self.flat)))

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        return self._normalised(gamma(sums["counts"] + self.prior["concentration"], rng))

    def log_prior(self, params: Params) -> Tensor | float:
        return 0.0 if self.flat else (params["log_probs"].clamp(min=-1e300) * self.extra_rows).sum(-1)

    def _score_block(self, params: Params, x: Sequences) -> Tensor:
        return self.contexts.trimmed(x)[0].log_likelihoods(params["log_probs"])

    def _marginals(self, params: Params, lattice: Lattice, wanted: np.ndarray) -> np.ndarray:
        """The symbols' posterior probabilities at the steps where ``wanted`` is true."""
        scores, shares = lattice.run(params["log_probs"], np.ones(len(lattice.bounds) - 1))
        check_possible(torch.from_numpy(scores))
        v, steps = self.contexts.n_symbols, lattice.steps
        cells = ((wanted.cumsum() - 1)[steps] * v + lattice.edges[3])[wanted[steps]]
        return np.bincount(cells, shares[wanted[steps]], wanted.sum() * v).reshape(-1, v)

    def impute(self, params: Params, x: Any) -> Tensor:
        symbols = symbols_of(x)
        symbols[symbols < 0] = self._marginals(params, self.contexts.lattice(symbols, x.bounds), symbols < 0).argmax(1)
        return torch.from_numpy(symbols[:, None]).double()

    def draw_gaps(self, params: Params, x: Any, rng: np.random.Generator) -> Tensor:
        (lattice, kept), symbols = self.contexts.trimmed(x), symbols_of(x)
        scores, marks = lattice.run(params["log_probs"], rng=rng)
        check_possible(torch.from_numpy(scores))
        symbols[kept] = lattice.edges[3][marks > 0]
        return self.contexts.walk(params["log_probs"], symbols, x.bounds, rng)

    def denoise(self, params: Params, x: Any, noise: Tensor) -> Tensor:
        symbols = symbols_of(x)
        lattice = self.contexts.lattice(np.full_like(symbols, -1), x.bounds)
        (stay, move), seen = (
            (float(part.log()) for part in corruption(noise[0], self.contexts.n_symbols)),
            symbols[lattice.steps],
        )
        offsets = lattice.offsets + np.where(seen < 0, 0.0, np.where(seen == lattice.edges[3], stay, move))
        return torch.from_numpy(
            self._marginals(params, lattice._replace(offsets=offsets), symbols >= -1).argmax(1)[:, None]
        ).double()

    def forecast(self, params: Params, x: Sequences, horizon: int, level: float) -> list[Outlook]:
        self.contexts.check_length(x.lengths.max() + horizon)
        (lattice, _), step, out = self.contexts.trimmed(x), self.contexts.stepper(params["log_probs"]), []
        scores, shares = lattice.run(params["log_probs"], np.ones(len(x)))
        check_possible(torch.from_numpy(scores))
        for end, seen, length in zip(lattice.bounds[1:], np.diff(lattice.bounds), x.lengths):
            last = slice(*lattice.firsts[[end - 1, end]])
            nodes = (
                np.bincount(lattice.edges[4, last], shares[last], len(self.contexts.tree.links))
                if seen
                else self._at_start()
            )
            for ahead in range(seen - length, horizon):
                symbols, nodes = step(nodes)
                out += [symbols] * (ahead >= 0)
        return [dict(zip(self.column.categories, np.transpose(out).reshape(-1, len(x), horizon)))]

    def _at_start(self) -> np.ndarray:
        return (np.arange(len(self.contexts.tree.links)) == self.contexts.tree.start[0]).astype(float)

    def states_by_position(self, following: np.ndarray) -> list[np.ndarray]:
        """For each position with a table of its own, the state after each run of the symbols that it can see."""
        states = [self.contexts.tree.start[0]]
        for position in range(1, self.contexts.length or self.order + 1):
            states.append(following[states[-1]][0] if position > self.order else following[states[-1]])
        return states

    def tables(self, params: Params) -> list[np.ndarray]:
        """The probabilities at those positions, with an axis for each symbol of the context and one for the next."""
        slots, offsets, following = self.contexts.every_step()
        probs = np.exp(np.append(params["log_probs"].numpy(force=True), 0.0)[slots] + offsets)
        v = self.contexts.n_symbols
        require(
            v ** (self.order + 1) * (self.contexts.length or 1) <= 2**24,
            f"The whole table has {v}^{self.order + 1} cells. Use forecast for one context's.",
        )
        return [probs[states] for states in self.states_by_position(following)]

    def stationary(self, params: Params) -> np.ndarray:
        """The long-run share of each symbol, starting as sequences do."""
        step, shares = self.contexts.stepper(params["log_probs"]), self._at_start()
        if (n := len(shares)) * len(
            self.contexts.tree.symbols
        ) <= _MOST_SOLVED:  # the states' shares in a chain that starts afresh once in 1e13 steps
            shares = np.linalg.solve(np.eye(n) * (1 + 1e-13) - step(np.eye(n))[1], shares)
            return step(shares / shares.sum())[0]
        for _ in range(_POWERS):
            shares, before = 0.1 * shares + 0.9 * step(shares)[1], shares
            if np.abs(shares - before).sum() < 1e-11:
                break
        else:
            warn("The chain mixes so slowly that its stationary distribution is only approximate.")
        return step(shares / shares.sum())[0]

    @cached_property
    def _slot_names(self) -> list[str]:
        names, tree, words = [], self.contexts.tree, [*map(str, self.column.categories), "(start)"]
        for node, size in enumerate(self.contexts.sizes, self.contexts.top):
            position, context = self.contexts.context(node)
            lead = " ".join(
                [f"{position}:"] * bool(self.contexts.length) + [words[symbol] for symbol in context] + ["->"]
            )
            after = [words[symbol] for symbol in tree.symbols[tree.firsts[node] : tree.firsts[node + 1]]]
            names += [f"{lead} {word}" for word in [*after, "(other)"][:size]]
        return names

    def quantities(self, params: Params) -> dict[str, Quantity]:
        probs, labels, v = params["log_probs"].exp(), self.column.categories, self.contexts.n_symbols
        if self.order != 1 or self.contexts.length or probs.shape[-1] != (v + 1) * v:
            return {"probs": Quantity(probs, {"transition": self._slot_names})}
        rows = probs.unflatten(-1, (v + 1, v))
        return {
            "startprob": Quantity(rows[..., -1, :], {"symbol": labels}),
            "transmat": Quantity(rows[..., :-1, :], {"symbol": labels, "next_symbol": labels}),
        }
