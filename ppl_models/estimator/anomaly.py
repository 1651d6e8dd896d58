"""Anomaly p-values, in two steps.

First a row's score becomes a *surprise*: minus the log of the share of the model's own rows that score as low when the
same cells are missing. That makes rows with different gaps comparable. Then the surprise is ranked among those of real
rows that the fit did not see, which allows for overfitting and for a model that is wrong.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SIMULATED_ROWS = 400
CALIBRATION_ROWS = 2000
_TAIL = 40  # the lowest simulated scores, to which an exponential tail is fitted
_HIDDEN_SHARES = (0.0, 0.2, 0.4, 0.6, 0.8)
_MASKS = 20  # random patterns of gaps, for each share
_BLOCK_CELLS = 2**22


class Judge(NamedTuple):
    """A fitted model: its score, and rows simulated from it."""

    score: Callable[[Tensor], Tensor]
    simulated: Tensor


class Calibration(NamedTuple):
    """Held-out surprises, at several levels of missingness. No cell of any row can be read from them."""

    observed: Tensor  # (levels,): the mean number of observed cells
    surprises: Tensor  # (levels, rows), each sorted


def surprise(judge: Judge, x: Tensor) -> np.ndarray:
    """How unusual each row is, beside simulated rows with the same gaps. A row with nothing observed gets 0."""
    scores, out = judge.score(x).numpy(), np.empty(len(x))
    gaps = x.isnan().numpy()
    packed = np.packbits(gaps, axis=1)
    _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    order = np.argsort(pattern, kind="stable")
    edges = np.searchsorted(pattern[order], np.arange(len(first) + 1))
    step = max(1, _BLOCK_CELLS // judge.simulated.numel())
    for start in range(0, len(first), step):
        masks = torch.from_numpy(gaps[first[start : start + step]])
        masked = judge.simulated.masked_fill(masks[:, None], torch.nan).flatten(end_dim=1)
        for i, reference in enumerate(np.sort(judge.score(masked).numpy().reshape(len(masks), -1)), start):
            rows = order[edges[i] : edges[i + 1]]
            out[rows] = _surprise_among(scores[rows], reference)
    return out


def _surprise_among(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    threshold = reference[_TAIL]
    reach = max(float(np.mean(threshold - reference[:_TAIL])), 0.5)
    as_low = np.searchsorted(reference, scores + 1e-9, side="right")
    return np.log(len(reference) / np.maximum(as_low, _TAIL)) + np.maximum(threshold - scores - 1e-9, 0) / reach


def calibrate(folds: Iterable[tuple[Judge, Tensor]], rng: np.random.Generator, with_gaps: bool) -> Calibration:
    """Collect surprises from pairs of a model and rows that it did not see, as they are and perhaps ``with_gaps``."""
    observed, surprises, shares = [], [], _HIDDEN_SHARES if with_gaps else _HIDDEN_SHARES[:1]
    for judge, x in folds:
        masks = np.stack([rng.random((_MASKS, x.shape[1])) < share for share in shares])
        masks[masks.all(-1)] = np.arange(x.shape[1]) != rng.integers(x.shape[1])
        levels = x.masked_fill(torch.from_numpy(masks[:, rng.integers(_MASKS, size=len(x))]), torch.nan)
        observed.append((~levels.isnan()).sum(-1))
        surprises.append(torch.from_numpy(surprise(judge, levels.flatten(end_dim=1))).reshape(len(levels), -1))
    return Calibration(torch.cat(observed, 1).double().mean(1), torch.cat(surprises, 1).sort().values)


def pvalues(judge: Judge, calibration: Calibration, x: Tensor) -> np.ndarray:
    found = surprise(judge, x)
    n = calibration.surprises.shape[1]
    order = calibration.observed.argsort().numpy()
    position = np.interp((~x.isnan()).sum(1).numpy(), calibration.observed.numpy()[order], np.arange(len(order)))
    out = np.zeros(len(x))
    for level, held_out in enumerate(calibration.surprises.numpy()[order]):
        p = (1 + n - np.searchsorted(held_out, found - 1e-9)) / (n + 1)
        # Beyond every held-out row the p-value keeps falling slowly, so that extreme rows stay in order.
        beyond = found > held_out[-1]
        p[beyond] *= (1 + held_out[-1]) / (1 + found[beyond])
        out += p * np.maximum(0, 1 - np.abs(position - level))
    return np.minimum(out, 1.0)
