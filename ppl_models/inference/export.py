"""Draws as an ArviZ object. The groups are built here, by one route that serves ArviZ 0.23 and 1.x."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Variable(NamedTuple):
    """An array and the labels of its last axes. Two further leading axes are chains and draws."""

    values: np.ndarray
    axes: Mapping[str, Sequence]


def _labels(labels: Sequence) -> np.ndarray:
    """Coordinates that netCDF can store: integers, or else text."""
    whole = isinstance(labels, range) or all(type(label) is int for label in labels)
    return np.asarray(labels if whole else [str(label) for label in labels])


def to_arviz(groups: Mapping[str, Mapping[str, Variable]], attrs: Mapping[str, Any]) -> Any:
    import arviz
    import xarray

    out = arviz.from_dict({})
    for group, variables in groups.items():
        arrays = {}
        for name, (values, axes) in variables.items():
            leading = dict(zip(["chain", "draw"], map(range, values.shape[: values.ndim - len(axes)])))
            coords = {dim: _labels(labels) for dim, labels in {**leading, **axes}.items()}
            arrays[name] = xarray.DataArray(values, coords, list(coords))
        out[group] = xarray.Dataset(arrays, attrs={"inference_library": "ppl_models", **attrs})
    return out
