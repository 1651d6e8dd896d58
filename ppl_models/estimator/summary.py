"""A model's parameters as one frame."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from ppl_models.inference.export import Variable

_ROOTS = {"covariances": "sd", "dispersions": "scale"}


def _lines(name: str, values: np.ndarray, labels: list[Sequence]) -> Iterator[tuple[str, str, np.ndarray]]:
    """One line for each entry of ``values``, whose first axis is the states and whose others have ``labels``."""
    if name in _ROOTS and len(labels) <= 2:
        sd = np.sqrt(values.diagonal(axis1=1, axis2=2) if len(labels) == 2 else values)
        yield from _lines(_ROOTS[name], sd, labels[:1])
        for i, j in itertools.combinations(range(len(labels[0]) if len(labels) == 2 else 0), 2):
            yield "corr", f"{labels[0][i]}, {labels[0][j]}", values[:, i, j] / sd[:, i] / sd[:, j]
    else:
        for of, entry in zip(itertools.product(*labels), values.reshape(len(values), -1).T):
            yield name, ", ".join(map(str, of)), entry


def parameter_table(variables: Mapping[str, Variable], states: Sequence | None) -> pd.DataFrame:
    lines: list[tuple[str, str, np.ndarray]] = []
    for name, (values, axes) in variables.items():
        by_state = states is not None and "component" in axes
        if not by_state:
            values = np.broadcast_to(values, (len(states or [0]), *values.shape))
        lines += _lines(name, values, list(axes.values())[by_state:])
    index = pd.MultiIndex.from_tuples([line[:2] for line in lines], names=["parameter", "of"])
    columns = pd.Index(["value"]) if states is None else pd.Index(states, name="component")
    return pd.DataFrame(np.array([line[2] for line in lines]), index, columns)
