"""What a warped model and a blend share: their members' files, and the answers that come from drawing."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.estimator.fitting import Given
from ppl_models.estimator.saving import Estimator, group
from ppl_models.inference.family import Family
from ppl_models.io.columns import Column
from ppl_models.io.schema import Schema
from ppl_models.io.tables import as_table
from ppl_models.kernels.grid import FEW_LEVELS, Grid
from ppl_models.models.mixture import Mixture
from ppl_models.models.registry import restore

_SHARES, _FEWER = torch.tensor([0.005, 0.05, 0.3]), torch.tensor([0, 1 / 32, 1 / 4, 1])
_BLOCK_CELLS = 2**20
_PLAUSIBLE = 0.3  # of the likeliest level's probability
_STAND_IN_ROWS, _STAND_IN_STATES = 20_000, 32


class Part(NamedTuple):
    family: Family
    params: Params


def check_member(model: Any, name: str) -> None:
    require(isinstance(model, Estimator), f"{name} must be a model of this package, got {model!r}.")
    own_code = [option for option, value in model.get_params(deep=False).items() if callable(value)]
    require(
        not (own_code or hasattr(model, "forecast") or type(model).__name__ in ("ConditionalDensity", "PixelRNN")),
        f"{name} must be a zoo model of a table's rows, with no code of your own in it, but is {model!r}.",
    )


def fit_cells(model: Any, schema: Schema, x: Any, weights: np.ndarray | None = None, y: Any = None, **more: Any) -> Any:
    """Fit rows that are already encoded."""
    return model._fit_cells(
        Given(as_table(np.empty((0, x.shape[1]))), None if y is None else as_table(y), weights), schema, x, **more
    )


def dump_member(model: Estimator) -> tuple[str, Params]:
    """Its record and tensors. Only the whole model's calibration is kept."""
    record, tensors = model._dump(calibrated=False)
    return json.dumps(record), tensors


def restore_member(record: str, tensors: Params, label: str, device: Any) -> Any:
    return restore(json.loads(record), group(tensors, label), device=device)


def averaged(parts: Sequence[Part], shares: Tensor, x: Tensor, columns: Sequence[Column], grid: Grid | None) -> Tensor:
    """``x`` with its gaps filled from the draws of each part, weighted by its ``shares`` (parts, N) of the rows.

    A number gets the possible value nearest to its mean, and a category its mode. A rating gets the level nearest to
    its mean among those that are plausible, since whole numbers may be codes with nothing between them.
    """
    levels = [0] * len(columns) if grid is None else grid.levels.tolist()
    sizes = [len(one.categories) or (size if size <= FEW_LEVELS else 0) for one, size in zip(columns, levels)]
    firsts = [0.0 if one.categories or grid is None else float(grid.low[j]) for j, one in enumerate(columns)]
    gaps, rng = x.isnan(), np.random.default_rng(0)
    tallies = {j: x.new_zeros(len(x), size) for j, size in enumerate(sizes) if size and gaps[:, j].any()}
    means, total, shares = torch.zeros_like(x), x.new_zeros(len(x), 1), shares * gaps.any(1)
    is_tallied = gaps[:, list(tallies)].any(1)
    for (family, params), own in zip(parts, shares / shares.amax(0).clamp(min=1e-300)):
        # A part with a small share of a row gets fewer draws, or none.
        most = torch.full_like(own, family.draws_for_a_mean).masked_fill(is_tallied, Family.draws_for_a_mean)
        counts = (most * _FEWER.to(own)[torch.bucketize(own, _SHARES.to(own))]).ceil().long()
        for copies in counts[counts > 0].unique().tolist():
            for rows in (counts == copies).nonzero()[:, 0].split(max(1, _BLOCK_CELLS // (copies * x.shape[1]))):
                drawn, weights = family.gap_draws(params, x[rows], copies, rng), own[rows, None]
                means[rows] += weights * drawn.mean(1)
                total[rows] += weights
                for j, tally in tallies.items() if is_tallied[rows].any() else ():
                    states = (drawn[..., j] - firsts[j]).clamp(0, sizes[j] - 1).long()
                    tally[rows] = tally[rows].scatter_add(1, states, (weights / copies).expand(-1, copies))
    means /= total
    out = means if grid is None else grid.snap(means)
    for j, tally in tallies.items():
        if not columns[j].categories:
            distances = (firsts[j] + torch.arange(sizes[j]).to(x) - means[:, j, None]).abs()
            tally = (-distances).where(tally >= _PLAUSIBLE * tally.amax(1, keepdim=True), -torch.inf)
        out[:, j] = firsts[j] + tally.argmax(1).to(x)
    return out.where(gaps, x)


class StandIn:
    """A Gaussian mixture fitted to a model's own rows. It can add noise exactly, which a bent model cannot."""

    def __init__(self, part: Part, columns: Sequence[Column], device: torch.device) -> None:
        plain = tuple(one if one.categories else Column(one.name, "real") for one in columns)
        x = part.family.simulate(part.params, _STAND_IN_ROWS, np.random.default_rng(0))
        covariance_type = "full" if sum(not one.categories for one in columns) <= 64 else "diag"
        options = {"n_init": 1, "max_iter": 30, "tol": 0, "random_state": 0, "progress": False, "device": device}
        model = Mixture(_STAND_IN_STATES, covariance_type, **options)  # type: ignore[arg-type]
        self.model = fit_cells(model, Schema(plain, tuple(one.name for one in plain)), x)

    def denoise(self, x: Tensor, noise: Tensor, grid: Grid | None) -> Tensor:
        clean = self.model.family_.denoise(self.model.params_, x, noise)
        return (clean if grid is None else grid.snap(clean)).where(x.isnan() | (noise > 0), x)
