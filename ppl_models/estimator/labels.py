"""Partial labels: ``y`` with gaps, as state numbers."""

import itertools
from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from ppl_models.io.columns import Column, preview
from ppl_models.io.detect import tally
from ppl_models.io.tables import Table


def _series(y: Table) -> pd.Series:
    if y.width != 1:
        raise ValueError(f"y must hold one label for each row, but has {y.width} columns.")
    return y.series(0)


def name_states(y: Table, n_states: int) -> list:
    """A name for each state: the labels in ``y``, and further names for any states that are left."""
    labels, _ = tally(_series(y), None)
    if len(labels) > n_states:
        hint = " Mark an unknown label with NaN or None, not -1." if -1 in labels else ""
        raise ValueError(
            f"y holds {len(labels)} labels, {preview(labels)}, but n_components={n_states}. Each label needs a "
            f"component; leave y out to fit without labels.{hint}"
        )
    whole = all(type(label) is int for label in labels)
    if whole and all(label in range(n_states) for label in labels):
        return list(range(n_states))
    spare = (i if whole else f"unlabelled {i}" for i in itertools.count())
    return labels + list(itertools.islice((name for name in spare if name not in labels), n_states - len(labels)))


def encode_labels(y: Table, names: Sequence) -> Tensor | None:
    """Each row's state, with NaN where it is unknown; None if none is known."""
    states = torch.from_numpy(Column("y", "categorical", categories=tuple(names)).encode(_series(y)))
    return None if states.isnan().all() else states
