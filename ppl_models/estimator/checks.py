"""Checks on options and arguments, made once at the public entry points."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params, as_parameter
from ppl_models.io.columns import Column, preview
from ppl_models.io.schema import Schema


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least}, got {value!r}.")
    return int(value)


def one_of(value: Any, name: str, choices: tuple) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def tolerance(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"tol must be a number from 0, got {value!r}.")
    return float(value)


def positive(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)


def usable_device(name: Any) -> torch.device:
    try:
        return torch.zeros(1, dtype=torch.float64, device=name or "cpu").device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device={name!r} cannot be used for float64 tensors: {error}") from error


def row_weights(sample_weight: Any, n: int) -> np.ndarray | None:
    """Weights count rows. If they average less than one they are taken as relative, and scaled to average one."""
    if sample_weight is None:
        return None
    weights = as_parameter(sample_weight, "sample_weight", (n,)).numpy()
    if (weights < 0).any():
        raise ValueError(f"sample_weight must not be negative, but holds {weights.min():g}.")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row; at least one weight must be positive.")
    return weights / min(1.0, weights[weights > 0].mean())


def override_prior(weak: Params, prior: Any) -> Params:
    """The weak prior, with the user's hyperparameters in place of its own."""
    if prior is None or (isinstance(prior, str) and prior == "weak"):
        return weak
    if not isinstance(prior, Mapping):
        raise ValueError(f"prior must be 'weak', None or a dict with keys among {list(weak)}, got {prior!r}.")
    out = dict(weak)
    for name, given in prior.items():
        if name not in weak:
            raise ValueError(f"prior has the key {name!r}, but this model's hyperparameters are {list(weak)}.")
        value, shape = as_parameter(given, f"prior[{name!r}]").to(weak[name]), tuple(weak[name].shape)
        if value.shape not in ((), shape, 2 * shape if name == "covariance" else ()):
            raise ValueError(f"prior[{name!r}] must be one number or have shape {shape}, got {tuple(value.shape)}.")
        out[name] = value if value.dim() else value.expand(shape).clone()
    return out


def noise_levels(noise: Any, schema: Schema) -> Tensor:
    """One level for each column: a standard deviation for a number, a corruption rate for a category."""
    width = len(schema.columns)
    if isinstance(noise, Mapping):
        levels = torch.zeros(width, dtype=torch.float64)
        for name, level in noise.items():
            levels[schema.index(name)] = as_parameter(level, f"noise[{name!r}]", ())
    else:
        levels = as_parameter(noise, "noise", None if np.ndim(noise) == 0 else (width,)).expand(width)
    for column, level in zip(schema.columns, levels.tolist()):
        if level < 0 or (column.categories and level > 1):
            meaning = "a corruption rate from 0 to 1" if column.categories else "a standard deviation from 0"
            raise ValueError(
                f"noise for column {column.name!r} must be {meaning}, got {level:g}. Pass a dict to give each column "
                "its own."
            )
        if level and column.kind == "count" and (isinstance(noise, Mapping) or np.ndim(noise)):
            raise ValueError(f"Counts are taken as exact, so noise for {column.name!r} must be 0. Type it as 'real'.")
    return levels


def same_measure(first: Sequence[Column], second: Sequence[Column], done: str) -> None:
    """Refuse two models whose scores are not of the same thing."""
    ours, theirs = ({column.name: column.kind == "real" for column in one} for one in (first, second))
    if odd := [name for name in ours | theirs if name not in ours or name not in theirs]:
        raise ValueError(f"Models of different columns cannot be {done}: only some of these have {preview(odd)}.")
    if odd := [name for name in ours if ours[name] != theirs[name]]:
        raise ValueError(
            f"A density and a probability mass cannot be {done}: some of these models take {preview(odd)} as real "
            "numbers and others as whole ones or categories. Give them the same column_types, or wrap each in Warped."
        )
