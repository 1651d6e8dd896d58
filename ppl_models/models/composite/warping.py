"""A table's warp: which of its columns are numbers, the values that those can take, and how they are bent."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.io.columns import KINDS, Column, as_numbers
from ppl_models.io.detect import declared_types, detect_schema, is_zeros_and_ones
from ppl_models.io.schema import Schema
from ppl_models.io.tables import Table
from ppl_models.kernels.chunks import chunks
from ppl_models.kernels.grid import UNBOUNDED, Grid, column_grid
from ppl_models.kernels.noise import uniform
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.warp import Bend, column_bend, log_outside, spread_out

MOST_LEVELS = 32  # of a column of whole numbers that a model of categories takes
_BEND_ROWS = 20_000
_COIN = [0.0, 1.0, 0.5, 0.5, 1.0, 1.0]


def declared_columns(column_types: Any, table: Table, owner: str) -> Mapping[Any, str]:
    return declared_types(column_types, table, (*KINDS, "integer"), owner)


def type_columns(table: Table, column_types: Any, weights: np.ndarray | None, owner: str) -> Schema:
    """As ``Mixture`` does, but whole numbers are ``"integer"`` unless they are two values or skip some as codes do."""
    declared = declared_columns(column_types, table, owner)
    if not declared and is_zeros_and_ones(table):
        return detect_schema(table, ("binary",), None, weights, owner)
    plain = {name: "real" if kind == "integer" else kind for name, kind in declared.items()}
    schema, positions = detect_schema(table, KINDS, plain, weights, owner), dict(zip(table.names, range(table.width)))

    def retyped(column: Column) -> Column:
        wanted, whole = declared.get(column.name), replace(column, kind="integer", categories=())
        if column.categories:
            labels = column.categories
            is_scale = all(type(label) is int for label in labels) and labels[-1] - labels[0] <= len(labels) != 2
            if wanted is None and column.dtype.lower() not in ("category", "enum") and is_scale:
                return whole
            return replace(column, kind="binary" if len(labels) == 2 else "categorical")
        numbers = as_numbers(table.series(positions[column.name]), column.name)
        fractions = numbers[numbers > np.floor(numbers)]
        if wanted == "integer" and len(fractions):
            raise ValueError(f"Column {column.name!r} is typed 'integer' but holds {fractions[0]:g}.")
        return column if wanted == "real" or len(fractions) or np.nanmax(np.abs(numbers), initial=0) > 2**52 else whole

    return replace(schema, columns=tuple(map(retyped, schema.columns)))


def _given_bounds(name: Any, bounds: Any, values: np.ndarray) -> tuple:
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    require(
        is_pair and all(isinstance(bound, int | float | None) for bound in bounds),
        f"bounds[{name!r}] must be (low, high), with None for a bound that is to be read off the data, got {bounds!r}.",
    )
    require(
        (bounds[0] is None or bounds[0] <= values.min()) and (bounds[1] is None or bounds[1] >= values.max()),
        f"Column {name!r} runs from {values.min():g} to {values.max():g}, which is outside its bounds {bounds}.",
    )
    return tuple(bounds)


@dataclass
class Warp:
    """Methods take cells along the last axis. A column that the inner model takes as categories is only renumbered."""

    columns: tuple[Column, ...]
    grid: Grid
    bend: Bend
    is_latent: Tensor  # which columns the inner model takes as numbers

    @classmethod
    def fitted(cls, schema: Schema, rows: Rows, bounds: Mapping, bend: bool) -> "Warp":
        """A row of weight zero shows only how far a column reaches."""
        for name in bounds:
            require(not schema.columns[schema.index(name)].categories, f"{name!r} is categorical, so has no bounds.")
        size = min(_BEND_ROWS, max(int(rows.weights.count_nonzero()), round(rows.total)))
        sample, fields = rows.x[rows.picks(np.full(size, 0.5))].numpy(), []
        for column, some, every in zip(schema.columns, sample.T, rows.x.numpy().T):
            if column.categories and column.kind != "binary":
                fields.append([*UNBOUNDED, 0.0, 1.0, 0.0, 1e-4, -1.0, 1.0])
                continue
            some, every = some[~np.isnan(some)], every[~np.isnan(every)]
            if column.categories:
                fields.append([*_COIN, *column_bend(np.append(some, [0, 1]), 0.5, True)])
                continue
            some = np.append(some, np.setdiff1d([every.min(), every.max()], some))
            given = _given_bounds(column.name, bounds.get(column.name, (None, None)), every)
            grid = column_grid(some, column.kind == "integer", given)
            fields.append([*grid, *column_bend(some, grid[2], not bend)])
        return cls.saved(schema, dict(zip(Grid._fields + Bend._fields, torch.tensor(fields, dtype=torch.float64).T)))

    def tensors(self) -> Params:
        return self.grid._asdict() | self.bend._asdict()

    @classmethod
    def saved(cls, schema: Schema, tensors: Params) -> "Warp":
        require(all(value.shape == (len(schema.columns),) for value in tensors.values()), "its warp is damaged")
        grid, bend = ([tensors[name].contiguous() for name in part._fields] for part in (Grid, Bend))
        return cls(schema.columns, Grid(*grid), Bend(*bend), torch.zeros(len(schema.columns), dtype=torch.bool))

    def is_sound(self) -> bool:
        """Whether every cell becomes a category that the member has. Its compiled kernels trust that."""
        sizes = self._first.new_tensor([len(column.categories) for column in self.latent_schema.columns])
        tops = self._first.new_tensor(
            [len(column.categories) - 1 if column.categories else 1e300 for column in self.columns]
        )
        ends = torch.stack([-1e300 * (tops == 1e300).double(), tops]).clamp(self.grid.low, self.grid.high) - self._first
        return bool((self.is_latent | ((ends.round() >= 0) & (ends.round() < sizes))).all())

    @cached_property
    def sizes(self) -> list[int]:
        """How many values each column can take; 0 if they are not a short list."""
        levels = self.grid.levels.where(self.grid.levels <= MOST_LEVELS, 0).where(self.grid.low < self.grid.high, 1)
        return [len(column.categories) or size for column, size in zip(self.columns, levels.tolist())]

    @property
    def n_numbers(self) -> int:
        """How many columns are numbers that vary."""
        return sum(not column.categories and size != 1 for column, size in zip(self.columns, self.sizes))

    def misfit(self, model: Any) -> str:
        """Why the model cannot take these columns, if it cannot."""
        owner = type(model).__name__
        for column, is_latent, size in zip(self.columns, self._latent_for(model), self.sizes):
            if is_latent and column.categories and column.kind != "binary":
                return f"Column {column.name!r} holds {size} categories, which {owner} cannot take. Use Mixture."
            if not is_latent and not self._takes(model, size):
                return f"Column {column.name!r} holds numbers with no short list of values, which {owner} cannot take."
        return ""

    @staticmethod
    def _takes(model: Any, size: int) -> bool:
        return size > 0 and ("categorical" in model._kinds or ("binary" in model._kinds and size == 2))

    def _latent_for(self, model: Any, signs: bool = False) -> list[bool]:
        """Numbers stay numbers if the model takes any, and labels stay labels. A constant is one category."""
        return [
            "real" in model._kinds
            and (not ((one.categories or size == 1) and self._takes(model, size)) or (signs and one.kind == "binary"))
            for one, size in zip(self.columns, self.sizes)
        ]

    def serving(self, model: Any, device: torch.device, signs: bool) -> "Warp":
        """The same warp, with the columns typed as this model takes them."""
        require(not (misfit := self.misfit(model)), misfit)
        grid, bend = ([value.to(device) for value in part] for part in (self.grid, self.bend))
        return Warp(self.columns, Grid(*grid), Bend(*bend), torch.tensor(self._latent_for(model, signs), device=device))

    @cached_property
    def latent_schema(self) -> Schema:
        def latent(column: Column, is_latent: bool, low: float, high: float) -> Column:
            if is_latent or column.categories:
                return Column(column.name, "real") if is_latent else replace(column, dtype="category")
            labels = tuple(range(int(low), int(high) + 1)) if column.kind == "integer" else (low,)
            return Column(column.name, "binary" if len(labels) == 2 else "categorical", "float64", labels)

        columns = map(latent, self.columns, *(part.tolist() for part in (self.is_latent, *self.grid[:2])))
        return Schema(tuple(columns), tuple(column.name for column in self.columns), "pandas")

    @cached_property
    def _first(self) -> Tensor:
        return self.grid.low.nan_to_num(neginf=0.0)

    @cached_property
    def middle(self) -> Tensor:
        return torch.full_like(self._first, 0.5)

    @cached_property
    def n_spread(self) -> int:
        """How many columns have cells that are wide in latent units."""
        edges = torch.stack([self.bend.to_latent(self.grid.low_edge)[0], -self.bend.to_latent(self.grid.high_edge)[0]])
        return int((self.is_latent & ((self.grid.cell > 0) | (edges > -2.3).any(0))).sum())

    @property
    def _is_bent(self) -> Tensor:
        return self.bend.spread > 2e-3

    @property
    def n_bent(self) -> int:
        return int(self.describe()["bent"].sum())

    @property
    def n_parameters(self) -> int:
        return 2 * int((self.is_latent & self._is_bent).sum())

    def to_latent(self, x: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """Latent rows at these ``places`` within the cells of ``x``, and each one's log weight."""
        z, log_weights = spread_out(x, places, self.grid, self.bend)
        if not self.is_latent.all():
            z = z.where(self.is_latent, (x.clamp(self.grid.low, self.grid.high) - self._first).round())
            log_weights = log_weights * self.is_latent
        return z, log_weights.sum(-1) + log_outside(x, self.grid, self.bend)

    def scattered(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        """Latent rows at random places within the cells."""
        latent = torch.empty_like(x)
        for part in chunks(*x.shape):
            places = uniform(x[part].shape, x, rng).clamp(1e-12, 1 - 1e-12).to(self.middle)
            latent[part] = self.to_latent(x[part].to(places), places)[0]
        return latent

    def to_data(self, z: Tensor, columns: Any = slice(None)) -> Tensor:
        """The cells that latent values give. Those may belong to these ``columns``, which broadcast against them."""
        grid, bend = Grid(*(part[columns] for part in self.grid)), Bend(*(part[columns] for part in self.bend))
        return grid.snap(bend.from_latent(z)).where(self.is_latent[columns], z + self._first[columns])

    def fill(self, x: Tensor, drawn: Tensor) -> Tensor:
        """Copies of ``x`` with their gaps from the latent rows ``drawn`` (N, copies, D), to be averaged.

        A bent column is held near the range of the data, or one rare draw would decide its mean.
        """
        ends = (
            end.where(self._is_bent, side * math.inf) + side
            for side, end in ((-1, self.bend.bottom), (1, self.bend.top))
        )
        drawn = drawn.clamp(*ends)
        out, (rows, columns) = x[:, None].repeat(1, drawn.shape[1], 1), x.isnan().nonzero().T
        out[rows, :, columns] = self.to_data(drawn[rows, :, columns], columns[:, None])
        return out

    def describe(self) -> pd.DataFrame:
        steps = (1 / self.grid.per_unit).nan_to_num(posinf=math.nan)
        parts = {"low": self.grid.low, "high": self.grid.high, "step": steps, "bent": self._is_bent}
        frame = pd.DataFrame({name: part.cpu().numpy() for name, part in parts.items()})
        names = pd.Index([column.name for column in self.columns], tupleize_cols=False)
        return frame.set_axis(names)[[not column.categories for column in self.columns]]
