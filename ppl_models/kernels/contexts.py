"""A Markov chain of any order, stored as a tree of the contexts that occur.

A node is a context, and has an entry for each symbol that has followed it. Any other symbol *backs off* to the context
without its oldest symbol. The chain's state is the longest context that is in the tree. The longest contexts have
fitted probabilities, in *slots*: one for each entry, and one for backing off. Those of shorter contexts are frozen.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from ppl_models.kernels.compiled import contexts as compiled
from ppl_models.kernels.gradients import with_gradient
from ppl_models.kernels.sequences import Sequences, bounds_of

MOST_EDGES = 2**24


class Tree(NamedTuple):
    firsts: np.ndarray  # node c has the entries from firsts[c] to firsts[c + 1]; node 0 has every symbol
    symbols: np.ndarray  # of each entry, rising within a node
    targets: np.ndarray  # the node to which each entry leads
    log_probs: np.ndarray  # of each entry; zero where it has a slot
    links: np.ndarray  # the node to which each backs off, or -1 for a root
    oldest: np.ndarray  # the symbol that each node drops in doing so; for a root, its position
    log_backoffs: np.ndarray
    start: np.ndarray  # the node in which sequences start, and the first of the longest contexts

    def check(self, n_symbols: int) -> None:
        """The compiled kernels trust these numbers, so those from a file are checked."""
        nodes, entries = len(self.links), len(self.symbols)
        shapes = [(nodes + 1,), (entries,), (entries,), (entries,), (nodes,), (nodes,), (nodes,), (2,)]
        sizes, places = np.diff(self.firsts), np.concatenate([self.targets, self.start])
        if not (
            [part.shape for part in self] == shapes
            and (self.firsts[[0, 1, -1]] == (0, n_symbols, entries)).all()
            and ((sizes >= 0) & (sizes <= n_symbols) & (self.links < np.arange(nodes))).all()
            and ((self.symbols >= 0) & (self.symbols < n_symbols)).all()
            and ((self.oldest >= 0) & (self.oldest <= n_symbols))[self.links >= 0].all()
            and ((places >= 0) & (places < nodes)).all()
        ):
            raise ValueError("its tree of contexts is broken")


def symbols_of(x: Sequences) -> np.ndarray:
    return np.nan_to_num(x.steps[:, 0].numpy(force=True), nan=-1).astype(np.int64)


class Lattice(NamedTuple):
    """Every way of completing some sequences, as edges between states. An observed stretch has one edge a step."""

    edges: np.ndarray  # (5, E): each edge's source, target, slot, symbol and the node that it reaches
    offsets: np.ndarray  # the log of each edge's frozen factor
    firsts: np.ndarray  # step t has the edges from firsts[t] to firsts[t + 1]
    bounds: np.ndarray

    @property
    def steps(self) -> np.ndarray:
        """Each edge's step."""
        return np.arange(len(self.firsts) - 1).repeat(np.diff(self.firsts))

    def run(
        self, log_probs: Tensor, weights: np.ndarray | None = None, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores. With ``weights``, also each edge's weighted posterior; with ``rng``, marks on a drawn path."""
        logs = np.append(log_probs.numpy(force=True), 0.0)[self.edges[2]] + self.offsets
        scores, shares = np.empty(len(self.bounds) - 1), np.zeros(0 if weights is None and rng is None else len(logs))
        uniforms = np.empty(0) if rng is None else rng.random(len(self.firsts))
        weights = scores if weights is None else weights
        compiled.run(self.edges[0], self.edges[1], self.firsts, self.bounds, logs, weights, uniforms, scores, shares)
        return scores, shares

    def counts(self, shares: np.ndarray, like: Tensor) -> Tensor:
        """The shares of each slot."""
        return torch.from_numpy(np.bincount(self.edges[2] + 1, shares, len(like) + 1)[1:]).to(like)

    def log_likelihoods(self, log_probs: Tensor) -> Tensor:
        """It is differentiable."""
        return with_gradient(
            lambda logs: torch.from_numpy(self.run(logs)[0]).to(logs),
            lambda outer, logs: [self.counts(self.run(logs, outer.cpu().contiguous().numpy())[1], logs)],
            log_probs,
        )


class Contexts:
    """A tree, and what follows from it."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.n_symbols, self.top = tree, int(tree.firsts[1]), int(tree.start[1])
        entries = np.diff(tree.firsts[self.top :])
        self.sizes = entries + (entries < self.n_symbols)  # of the tables of slots
        self.slots = bounds_of(self.sizes)
        self.order = len(self.context(self.top)[1])
        self.length = int((tree.links < 0).sum()) - 1 or None  # how many positions have their own tables

    def check_length(self, longest: int) -> None:
        if self.length is not None and longest > self.length:
            raise ValueError(
                f"This chain has tables for {self.length} positions, but a sequence needs {longest}. "
                "Use homogeneous=True for sequences of any length."
            )

    def lattice(self, symbols: np.ndarray, bounds: np.ndarray) -> Lattice:
        self.check_length(np.diff(bounds).max(initial=0))
        firsts, most = np.zeros(len(symbols) + 1, np.int64), len(symbols) + MOST_EDGES

        def build(room: int) -> tuple[int, Lattice]:
            found = Lattice(np.empty((5, room), np.int32), np.empty(room), firsts, bounds)
            return compiled.build(self.tree, self.slots, symbols, bounds, most, firsts, *found[:2]), found

        size, found = build(len(symbols))
        if size > most:
            raise ValueError(
                f"Summing over these unknown steps takes more than {MOST_EDGES:,} transitions. Use a lower order or "
                "fewer symbols, or cut the sequences at their runs of gaps."
            )
        return found if size == len(symbols) else build(size)[1]

    def trimmed(self, x: Sequences) -> tuple[Lattice, np.ndarray]:
        """The lattice without the gaps that end a sequence, which change no probability, and its steps."""
        if self not in x.derived:
            symbols, positions = symbols_of(x), x.positions
            lengths = np.maximum.reduceat((positions + 1) * (symbols >= 0), x.bounds[:-1])
            kept = positions < lengths.repeat(x.lengths)
            lattice = self.lattice(symbols[kept], bounds_of(lengths))
            lattice.edges[2, : x.given], lattice.offsets[: x.given] = -1, 0.0
            x.derived[self] = lattice, kept
        return x.derived[self]

    def walk(self, log_probs: Tensor, symbols: np.ndarray, bounds: np.ndarray, rng: np.random.Generator) -> Tensor:
        """``symbols`` as steps, with each -1 drawn given those before it."""
        self.check_length(np.diff(bounds).max(initial=0))
        logs = np.append(log_probs.numpy(force=True), 0.0)
        compiled.walk(self.tree, self.slots, logs, symbols, bounds, rng.random(len(symbols)))
        return torch.from_numpy(symbols[:, None]).to(log_probs)

    def stepper(self, log_probs: Tensor) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """A function from distributions over the nodes, as columns, to those of the next symbol and the next node.

        It costs as much as the entries, not the nodes times the symbols: what backs off to a node goes to all its
        entries, and is then taken from those that a longer context has claimed.
        """
        tree, probs, n = self.tree, log_probs.exp().numpy(force=True), len(self.tree.links)
        owners, counts = np.arange(n).repeat(np.diff(tree.firsts)), np.diff(tree.firsts[self.top :])
        chances, backoffs, escapes = (
            np.exp(tree.log_probs),
            np.exp(tree.log_backoffs),
            self.slots[1:][self.sizes > counts] - 1,
        )
        chances[tree.firsts[self.top] :] *= np.delete(probs, escapes)
        backoffs[self.top :] *= probs[self.slots[1:] - 1] * (self.sizes > counts)
        children, longer = np.flatnonzero(tree.links >= 0), np.flatnonzero(tree.links[owners] >= 0)
        keys = owners * self.n_symbols + tree.symbols
        parents = np.searchsorted(keys, tree.links[owners[longer]] * self.n_symbols + tree.symbols[longer])
        back = csr_array((backoffs[children], (tree.links[children], children)), (n, n))
        claimed = csr_array((backoffs[owners[longer]], (parents, owners[longer])), (len(keys), n))
        entries = np.arange(len(keys))
        to_symbols, to_nodes = (
            csr_array((chances, (places, entries)), (size, len(keys)))
            for places, size in [(tree.symbols, self.n_symbols), (tree.targets, n)]
        )

        def step(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            arriving = shares
            for _ in range(self.order):
                arriving = shares + back @ arriving
            flows = np.maximum(arriving[owners] - claimed @ arriving, 0)
            return to_symbols @ flows, to_nodes @ flows

        return step

    def every_step(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each node and symbol: the slot or -1, the log of the frozen factor, and the next node."""
        shape = len(self.tree.links), self.n_symbols
        if shape[0] * shape[1] > MOST_EDGES:
            raise ValueError(
                f"The whole table has {shape[0] * shape[1]:,} cells, and the limit is {MOST_EDGES:,}. "
                "forecast gives one context's probabilities."
            )
        out = np.empty(shape, np.int64), np.empty(shape), np.empty(shape, np.int64)
        compiled.every_step(self.tree, self.slots, out)
        return out

    def context(self, node: int) -> tuple[int, list[int]]:
        """A node's position, and its symbols, oldest first. ``n_symbols`` stands for "before the start"."""
        symbols = []
        while self.tree.links[node] >= 0:
            symbols.append(int(self.tree.oldest[node]))
            node = self.tree.links[node]
        return node, symbols
