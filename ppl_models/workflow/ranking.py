"""Held-out rows, and the ranking that models' scores on them give."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd


def deal_folds(n: int, folds: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Row numbers, dealt at random into this many folds."""
    return [np.sort(fold) for fold in np.array_split(rng.permutation(n), min(folds, n))]


def standard_error(values: np.ndarray) -> float:
    finite = len(values) > 1 and np.isfinite(values).all()
    return float(values.std(ddof=1) / math.sqrt(len(values))) if finite else math.nan


def ranked(names: Sequence, scores: Sequence[np.ndarray], **facts: Sequence[Any]) -> pd.DataFrame:
    """Best first. Each model has a score for each of the same rows, so the error of a difference is a paired one."""
    means = np.array([own.mean() for own in scores])
    with np.errstate(invalid="ignore"):
        behind = [own - scores[int(means.argmax())] for own in scores]
    columns = {
        "log_likelihood": means,
        "standard_error": list(map(standard_error, scores)),
        "difference": [own.mean() for own in behind],
        "difference_error": list(map(standard_error, behind)),
    }
    frame = pd.DataFrame(columns | facts, pd.Index(list(names), name="name", tupleize_cols=False))
    return frame.sort_values("log_likelihood", ascending=False, kind="stable")
