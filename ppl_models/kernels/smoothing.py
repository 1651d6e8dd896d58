"""Growing a tree of contexts from sequences of symbols, and smoothing each length of context by the next shorter."""

from typing import NamedTuple

import numpy as np

from ppl_models.kernels.contexts import Tree
from ppl_models.kernels.sequences import bounds_of

MOST_DENSE = 2**18  # steps of the made-up sequences that put every context into the tree
_STRENGTHS = 2.0 ** np.arange(-4, 10)


class _Level(NamedTuple):
    """The contexts of one length, and an entry for each symbol that has followed each. Numbers are local to a level."""

    links: np.ndarray  # the context without its oldest symbol
    oldest: np.ndarray
    nodes: np.ndarray  # each entry's context
    symbols: np.ndarray
    counts: np.ndarray
    parents: np.ndarray  # the entry for the same symbol one level down
    following: np.ndarray  # a step that follows the entry, or -1


def is_dense(n_symbols: int, order: int, length: int | None) -> bool:
    return n_symbols ** (order + 1) * (length or order + 1) <= MOST_DENSE


def _every_window(n_symbols: int, order: int, length: int) -> np.ndarray:
    """Sequences that between them hold every run of ``order + 1`` symbols at every position."""
    places = n_symbols ** (np.arange(length) % (order + 1))
    return np.arange(n_symbols ** (order + 1))[:, None] // places % n_symbols


def _distinct(keys: np.ndarray, valid: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ``keys[valid]``, which are below ``limit``, and each key's place among them or -1."""
    places = np.full(len(keys), -1)
    if limit > 4 * len(keys):
        found, places[valid] = np.unique(keys[valid], return_inverse=True)
        return found, places
    present = np.bincount(keys[valid], minlength=limit) > 0
    places[valid] = (present.cumsum() - 1)[keys[valid]]
    return np.flatnonzero(present), places


def _smooth(levels: list[_Level], n_symbols: int, by_variety: bool) -> tuple[float, list[tuple]]:
    """The leave-one-out score, and for each level the entries' probabilities, their priors and the nodes' strengths.

    A context's prior is the next shorter context's distribution, worth some rows for each symbol that has followed it
    (Witten and Bell). ``by_variety``, a context counts the longer ones that a symbol has followed (Kneser and Ney).
    """
    below = left_out = np.array([1 / n_symbols])
    found, score = [], 0.0
    for level, longer in zip(levels, [*levels[1:], None]):
        counts, size = level.counts, len(level.links)
        if by_variety and longer is not None:
            beside_gaps = counts - np.bincount(longer.parents, longer.counts, len(counts)) > 1e-6
            counts = np.bincount(longer.parents, longer.counts > 0, len(counts)) + beside_gaps
        totals, kinds = (np.bincount(level.nodes, values, size) for values in (counts, counts > 0))
        prior, once = below[level.parents], counts <= 1
        guess = np.where(once | (not by_variety), left_out[level.parents], prior)
        rest, others = np.maximum(counts - 1, 0), totals[level.nodes] - np.minimum(counts, 1)
        variety = np.maximum(kinds[level.nodes] - once, 1)
        telling = np.flatnonzero((counts > 0) & (others > 0))
        telling = telling[:: 1 + len(telling) // 20_000]
        rows = _STRENGTHS[:, None] * variety[telling]
        fits = (np.log((rest[telling] + rows * guess[telling]) / (others[telling] + rows)) * counts[telling]).sum(1)
        strength = _STRENGTHS[(fits - 0.5 * np.log(_STRENGTHS) ** 2).argmax()]
        left_out, strengths = (
            (rest + strength * variety * guess) / (others + strength * variety),
            strength * np.maximum(kinds, 1),
        )
        below = (counts + strengths[level.nodes] * prior) / (totals + strengths)[level.nodes]
        found.append((below, prior, strengths, strengths / (totals + strengths)))
        score = float((np.log(left_out) * counts).sum())
    return score, found


def _levels(
    symbols: np.ndarray, positions: np.ndarray, weights: np.ndarray, v: int, order: int, length: int | None
) -> tuple[list[_Level], list[np.ndarray]]:
    """The levels, and each step's context in each."""
    nodes = np.zeros_like(positions) if length is None else positions
    links, entries, levels, contexts = np.full(1 + (length or 0), -1), np.zeros_like(positions), [], []
    oldest = np.arange(len(links))  # a root holds its position
    for lag in range(order + 1):
        if lag:
            earlier = np.where(positions >= lag, np.roll(symbols, lag), v)  # v stands for "before the start"
            keys, nodes = _distinct(nodes * (v + 1) + earlier, (nodes >= 0) & (earlier >= 0), len(links) * (v + 1))
            links, oldest = np.divmod(keys, v + 1)
        seen = (nodes >= 0) & (symbols >= 0)
        if lag:
            keys, own = _distinct(nodes * v + symbols, seen, len(links) * v)
        else:  # a root has an entry for every symbol
            keys, own = np.arange((length or 1) * v), nodes * v + symbols
        parents, following = np.zeros(len(keys), np.int64), np.full(len(keys), -1)
        parents[own[seen]], following[own[seen]] = entries[seen], np.flatnonzero(seen) + 1
        counts, entries = np.bincount(own[seen], weights[seen], len(keys)), own
        levels.append(_Level(links, oldest, keys // v, keys % v, counts, parents, following))
        contexts.append(nodes)
    return levels, contexts


def grow(
    symbols: np.ndarray,
    lengths: np.ndarray,
    weights: np.ndarray,
    n_symbols: int,
    order: int,
    length: int | None,
    dense: bool,
) -> tuple[Tree, np.ndarray]:
    """The tree of these sequences, and the rows that the prior adds to each of its slots.

    Args:
        symbols: numbers from 0, with -1 in the gaps.
        length: if each position has its own tables, how many positions there are.
        dense: whether to store every context, rather than those that occur.
    """
    if dense:
        extra = _every_window(n_symbols, order, length or order + 1)
        symbols, weights = np.concatenate([symbols, extra.ravel()]), np.pad(weights, (0, len(extra)))
        lengths = np.concatenate([lengths, np.full(len(extra), extra.shape[1])])
    # A gap after each sequence gives its last step a context to lead to.
    symbols, lengths = np.insert(symbols, lengths.cumsum(), -1), lengths + 1
    positions = np.arange(len(symbols)) - bounds_of(lengths)[:-1].repeat(lengths)
    levels, contexts = _levels(symbols, positions, weights.repeat(lengths), n_symbols, order, length)
    _, smoothed = max((_smooth(levels, n_symbols, choice) for choice in (False, True)), key=lambda result: result[0])

    bases, targets = bounds_of([len(level.links) for level in levels]), []
    for lag, level in enumerate(levels):
        reach, next_root = min(lag + 1, order), level.nodes + (length is not None)
        targets.append(np.where(level.following < 0, next_root, bases[reach] + contexts[reach][level.following]))
    top, (_, prior, strengths, _) = levels[-1], smoothed[-1]
    sizes = np.concatenate([np.bincount(level.nodes, minlength=len(level.links)) for level in levels])
    unseen = np.maximum(1 - np.bincount(top.nodes, prior, len(top.links)), 1e-300)
    tree = Tree(
        firsts=bounds_of(sizes),
        symbols=np.concatenate([level.symbols for level in levels]),
        targets=np.concatenate(targets),
        log_probs=np.log(np.concatenate([*(one[0] for one in smoothed[:-1]), np.ones(len(prior))])),
        links=np.concatenate([level.links + base for level, base in zip(levels, [0, *bases])]),
        oldest=np.concatenate([level.oldest for level in levels]),
        log_backoffs=np.log(np.concatenate([*(one[3] for one in smoothed[:-1]), 1 / unseen])),
        start=np.array([bases[order] + contexts[order][0], bases[order]]),
    )
    escapes = sizes[bases[order] :] < n_symbols
    return tree, np.insert(
        strengths[top.nodes] * prior, sizes[bases[order] :].cumsum()[escapes], (strengths * unseen)[escapes]
    )
