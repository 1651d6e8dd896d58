"""Draws as an ArviZ object. The groups are built here, by one route that serves ArviZ 0.23 and 1.x."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np


class Variable(NamedTuple):
    """An array and the labels of its axes. Two further leading axes, if it has them, are chains and draws."""

    values: np.ndarray
    axes: Mapping[str, Sequence]


@cache
def import_arviz() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces version 1
        import arviz
    return arviz


def _labels(labels: Sequence) -> np.ndarray:
    """Coordinates that netCDF can store: integers, or else text."""
    if isinstance(labels, range):
        return np.arange(labels.start, labels.stop, labels.step)
    return np.asarray(labels if all(type(label) is int for label in labels) else [str(label) for label in labels])


def to_arviz(groups: Mapping[str, Mapping[str, Variable]], attrs: Mapping[str, Any]) -> Any:
    import xarray

    out = import_arviz().from_dict({})
    for group, variables in groups.items():
        arrays: dict[str, tuple] = {}
        coords: dict[str, np.ndarray] = {}
        for name, (values, axes) in variables.items():
            dims = dict(zip(["chain", "draw"], map(range, values.shape[: values.ndim - len(axes)]))) | dict(axes)
            arrays[name] = (list(dims), values)
            coords |= {dim: _labels(labels) for dim, labels in dims.items()}
        if arrays:
            out[group] = xarray.Dataset(arrays, coords, {"inference_library": "ppl_models", **attrs})
    return out
