"""Checks on a saved model's parts. The checksum finds damage; these find a file that another program has edited."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ppl_models.components.base import Params, require
from ppl_models.estimator.anomaly import Calibration, count_terms
from ppl_models.io.columns import KINDS
from ppl_models.io.schema import Schema
from ppl_models.kernels.rows import Rows

_FIELDS = {"options": dict, "schema": dict, "attributes": dict, "converged": bool, "seed": int, "fingerprint": int}
_LISTS = ("positions", "classes", "unused_components")
_WHOLE = ("graph.", "tree.firsts", "tree.symbols", "tree.targets", "tree.links", "tree.oldest", "tree.start")


def check_record(record: dict[str, Any], tensors: Params) -> None:
    for name, kind in _FIELDS.items():
        require(isinstance(record.get(name), kind), f"its record has no valid {name}")
    require(record["seed"] >= 0 and "dict" in record["attributes"], "its record is not valid")
    for name, value in record["attributes"]["dict"]:
        require(name not in _LISTS or isinstance(value, list | None), f"its {name} should be a list")
    for name, value in tensors.items():
        if name.startswith(("prior.", "warp.", "calibration.", "partition.", "history", "tree.", "graph.")):
            dtype = torch.int64 if name.startswith(_WHOLE) else torch.float64
            require(value.dtype == dtype, f"its {name} should be {dtype}")
        if name.startswith(("prior.", "params.", "warp.")) and value.is_floating_point():
            require(~value.isnan(), f"its {name} holds NaN")
    if (roots := tensors.get("params.roots")) is not None and "prior.degrees_of_freedom" in tensors:
        require(roots.diagonal(dim1=-2, dim2=-1) != 0, "its covariances are singular")


def check_schema(schema: Schema) -> None:
    names = [column.name for column in schema.columns]
    require(0 < len(names) == len(set(names) & set(schema.names)), "its columns do not match their names")
    sides = schema.row_shape
    require(all(type(side) is int and side > 0 for side in sides), "the shape of its rows is not valid")
    require(not sides or math.prod(sides) == len(names), "the shape of its rows does not suit its columns")
    for column in schema.columns:
        if column.kind not in (*KINDS, "integer") or (column.kind in ("binary", "categorical")) != bool(column.codes):
            raise ValueError(f"its column {column.name!r} is not valid")
        require(isinstance(column.dtype, str), f"the dtype of its column {column.name!r} is not valid")
    require(not sides or not schema.named, "a frame's rows have no shape")


def check_calibration(calibration: Calibration, width: int) -> Calibration:
    observed, surprises, slopes, tail_weight, quantiles = calibration
    fits = surprises.dim() == 2 and surprises.numel() > 0 and observed.shape == surprises.shape[:1]
    if any(part is not None for part in calibration[2:]):
        fits &= slopes is not None and slopes.shape == (count_terms(width), 2)
        fits &= tail_weight is not None and tail_weight.dim() == 0
        fits &= quantiles is not None and quantiles.dim() == 2 and quantiles.numel() > 0 and len(quantiles) == width
    require(fits, "its calibration does not suit its columns")
    return calibration


def stand_in(width: int, device: torch.device) -> Rows:
    """Rows that any columns could hold, from which to learn the form of a prior."""
    x = torch.zeros(2, width, dtype=torch.float64, device=device)
    return Rows(x, x.new_ones(2))


def checked_prior(saved: Params, weak: Callable[[Any], Params], rows: Any) -> Params:
    """The ``saved`` hyperparameters, if they have the names and shapes of those that ``weak`` gives for ``rows``."""
    require(saved.keys() == (form := weak(rows)).keys(), f"its prior should have the keys {list(form)}")
    for name, value in form.items():
        shapes = (value.shape, 2 * value.shape if name == "covariance" else value.shape)
        require(saved[name].shape in shapes, f"its prior's {name} does not suit its columns and options")
        require(saved[name].isfinite(), f"its prior's {name} is not finite")
    return saved
