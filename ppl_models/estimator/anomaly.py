"""Anomaly p-values, in two steps.

First a row's score becomes a *surprise*: minus the log of the share of the model's own rows that score as low when the
same cells are missing. That makes rows with different gaps comparable. Then the surprise is ranked among those of real
rows that the fit did not see, which allows for overfitting and for a model that is wrong.

Where scores are too costly to repeat for each pattern of gaps, the surprise is instead how far a score falls short of
what its gaps lead one to expect, by a regression on the held-out rows. Those are the flexible models, whose density can
be high on a rare extreme that they have seen. So their score is joined by how far out the numbers lie in their
columns. That can only add to the surprise, or ordinary numbers would excuse a row in which they do not go together.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SIMULATED_ROWS, FEW_SIMULATED_ROWS = 400, 48  # for each pattern of gaps, where those are cheap and where slow
CALIBRATION_ROWS = 2000
_HIDDEN_SHARES = (0.0, 0.2, 0.4, 0.6, 0.8)
_MASKS = 20  # random patterns of gaps, for each share
_BLOCK_CELLS = 2**20
_MOST_PAIRED = 24  # columns, for the regression to have a term for each pair
_PAIR_PENALTY = 30.0
_TAIL_WEIGHT = 1.25  # of the tails' spread among ordinary rows, beside the score's
_TAIL_POINTS, _THINNEST = 20, 14.0  # quantiles that show how a tail falls, and the most nats that it adds

Scorer = Callable[[Tensor], Tensor]


class Judge(NamedTuple):
    """A fitted model: its score, and rows simulated from it."""

    score: Scorer
    simulated: Tensor
    is_number: Tensor | None = None  # for each column; with this, the regression serves


class Calibration(NamedTuple):
    """Held-out surprises, at several levels of missingness. No cell of any row can be read from them."""

    observed: Tensor  # (levels,): the mean number of observed cells
    surprises: Tensor  # (levels, rows), each sorted
    slopes: Tensor | None = None  # (terms, 2): of the regressions of the score and of the tails
    tail_weight: Tensor | None = None
    quantiles: Tensor | None = None  # (columns, levels) of the simulated numbers; NaN for a category


def surprise(judge: Judge, x: Tensor, scores: Tensor | None = None) -> np.ndarray:
    """How unusual each row is, beside simulated rows with the same gaps. A row with nothing observed gets 0.

    The rows' ``scores`` are the judge's, unless they are given.
    """
    found, out = (judge.score(x) if scores is None else scores).numpy(), np.empty(len(x))
    gaps = x.isnan().numpy()
    packed = np.ascontiguousarray(np.packbits(gaps, axis=1))
    _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    order = np.argsort(pattern, kind="stable")
    edges = np.searchsorted(pattern[order], np.arange(len(first) + 1))
    step = max(1, _BLOCK_CELLS // judge.simulated.numel())
    for start in range(0, len(first), step):
        masks = gaps[first[start : start + step]]
        masked = torch.from_numpy(np.where(masks[:, None], np.nan, judge.simulated.numpy())).flatten(end_dim=1)
        references = np.sort(judge.score(masked).numpy().reshape(len(masks), -1))
        rows = order[edges[start] : edges[start + len(masks)]]
        out[rows] = _surprise_among(found[rows], references, pattern[rows] - start)
    return out


def _surprise_among(scores: np.ndarray, references: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Each score is set beside its ``own`` row of the sorted ``references``."""
    n = references.shape[1]
    tail = max(n // 10, 16)  # the lowest simulated scores, to which an exponential is fitted
    threshold = references[:, tail]
    reach = np.maximum((threshold[:, None] - references[:, :tail]).mean(1), 0.5)
    as_low = np.full(len(scores), tail)
    for stride in 2 ** np.arange(n.bit_length())[::-1]:  # a binary search in all the rows at once
        further = np.minimum(as_low + stride, n)
        as_low = np.where(references[own, further - 1] <= scores + 1e-9, further, as_low)
    return np.log(n / as_low) + np.maximum(threshold[own] - scores - 1e-9, 0) / reach[own]


def _terms(x: Tensor) -> np.ndarray:
    """The regression's: a cubic in the share of cells seen, which cells those are, and perhaps which pairs."""
    seen = (~x.isnan()).numpy() - 0.5
    first, second = np.triu_indices(x.shape[1] if x.shape[1] <= _MOST_PAIRED else 0, 1)
    return np.hstack([seen.mean(1, keepdims=True) ** np.arange(4), seen, seen[:, first] * seen[:, second]])


def count_terms(width: int) -> int:
    return _terms(torch.zeros(1, width)).shape[1]


def _tails(x: Tensor, quantiles: Tensor) -> Tensor:
    """For each row, the sum over its numbers of the log share of simulated ones that are as extreme.

    Past the last of those the tail is exponential. Where they end in a heap, as on a bound, it is as thin as can be.
    """
    cells, n = x.T.contiguous(), quantiles.shape[1]
    below, above = torch.searchsorted(quantiles, cells, right=True), n - torch.searchsorted(quantiles, cells)
    logs = ((1 + below.minimum(above)).double() / (n + 1)).log()
    past = cells - cells.clamp(quantiles[:, :1], quantiles[:, -1:])
    low, high = (end.std(1, keepdim=True) for end in (quantiles[:, :_TAIL_POINTS], quantiles[:, -_TAIL_POINTS:]))
    logs -= (past.abs() / low.where(past < 0, high).clamp(min=1e-300)).clamp(max=_THINNEST)
    return logs.where(~(cells.isnan() | quantiles[:, :1].isnan()), 0.0).sum(0)


def _shortfalls(x: Tensor, scores: Tensor, slopes: Tensor, quantiles: Tensor) -> np.ndarray:
    """Of the score and of the tails, shape (N, 2)."""
    step = _BLOCK_CELLS // len(slopes) + 1
    parts = [
        _terms(part) @ slopes.numpy() - torch.stack([own, _tails(part, quantiles)], 1).numpy()
        for part, own in zip(x.split(step), scores.split(step))
    ]
    return np.concatenate(parts) / np.sqrt((~x.isnan()).sum(1, keepdim=True).numpy() + 1)


def _regression(judge: Judge, x: Tensor, scores: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last three fields of a ``Calibration``. The first ``n`` rows have no added gaps."""
    assert judge.is_number is not None
    quantiles = judge.simulated.where(judge.is_number, torch.nan).T.sort().values[:, 1::2].contiguous()
    terms, targets = _terms(x), torch.stack([scores.clamp(min=scores.quantile(0.002)), _tails(x, quantiles)], 1)
    penalty = np.where(np.arange(terms.shape[1]) < 4 + x.shape[1], 1e-6, _PAIR_PENALTY)
    slopes = torch.from_numpy(np.linalg.solve(terms.T @ terms + np.diag(penalty), terms.T @ targets.numpy()))
    spreads = np.ptp(np.quantile(_shortfalls(x[:n], scores[:n], slopes, quantiles), [0.25, 0.75], axis=0), axis=0)
    return slopes, torch.tensor(_TAIL_WEIGHT * spreads[0] / max(spreads[1], 0.1)), quantiles


def _found(judge: Judge, x: Tensor, scores: Tensor, regression: tuple) -> np.ndarray:
    slopes, tail_weight, quantiles = regression
    if slopes is None:
        return surprise(judge, x, scores)
    of_score, of_tails = _shortfalls(x, scores, slopes, quantiles).T
    has_numbers = (~x.isnan() & ~quantiles[:, 0].isnan()).any(1).numpy()
    found = np.maximum(of_score, np.where(has_numbers, of_score / 3 + float(tail_weight) * of_tails, -np.inf))
    return np.where(x.isnan().all(1).numpy(), -np.inf, found)


def calibrate(
    judge: Judge, folds: Iterable[tuple[Scorer, Tensor]], rng: np.random.Generator, with_gaps: bool
) -> Calibration:
    """The surprises of rows, as they are and perhaps ``with_gaps``, each scored by a fit that did not see it."""
    shares, width = _HIDDEN_SHARES if with_gaps else _HIDDEN_SHARES[:1], judge.simulated.shape[1]
    n_masks = _MASKS if judge.is_number is None else CALIBRATION_ROWS
    masks = np.stack([rng.random((n_masks, width)) < share for share in shares])
    masks[masks.all(-1)] = np.arange(width) != rng.integers(width)
    rows, scored = [], []
    for score, x in folds:
        rows.append(x.masked_fill(torch.from_numpy(masks[:, rng.integers(n_masks, size=len(x))]), torch.nan))
        scored.append(score(rows[-1].flatten(end_dim=1)).reshape(len(shares), -1))
    x, scores = torch.cat(rows, 1).flatten(end_dim=1), torch.cat(scored, 1).flatten()
    regression = (None,) * 3 if judge.is_number is None else _regression(judge, x, scores, len(x) // len(shares))
    found = np.sort(_found(judge, x, scores, regression).reshape(len(shares), -1))
    observed = (~x.isnan()).sum(-1).double().reshape(len(shares), -1).mean(1)
    return Calibration(observed, torch.from_numpy(found), *regression)


def pvalues(judge: Judge, calibration: Calibration, x: Tensor, scores: Tensor) -> np.ndarray:
    found = _found(judge, x, scores, calibration[2:])
    n = calibration.surprises.shape[1]
    order = calibration.observed.argsort().numpy()
    position = np.interp((~x.isnan()).sum(1).numpy(), calibration.observed.numpy()[order], np.arange(len(order)))
    out = np.zeros(len(x))
    for level, held_out in enumerate(calibration.surprises.numpy()[order]):
        p = (1 + n - np.searchsorted(held_out, found - 1e-9)) / (n + 1)
        # Beyond every held-out row the p-value keeps falling slowly, so that extreme rows stay in order.
        beyond = found > held_out[-1]
        p[beyond] /= 1 + found[beyond] - held_out[-1]
        out += p * np.maximum(0, 1 - np.abs(position - level))
    return np.minimum(out, 1.0)
