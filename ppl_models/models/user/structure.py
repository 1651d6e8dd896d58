"""What a user's model is made of, in a form that can be saved."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Site:
    kind: str  # "global", "local" (one continuous value a row), "discrete" (local, enumerated) or "observed"
    shape: list[int]  # of its value, without the rows
    plates: dict[str, int]  # their axes in its value, counted from the right
    event_dim: int
    cells: list[int] = field(default_factory=list)  # the column behind each entry of an observed value
    feeds: list[str] = field(default_factory=list)  # sites whose distributions depend on those columns


@dataclass
class Structure:
    """The model's arguments are one float64 matrix with a row for each row: first the columns of X, then those of y."""

    row_shapes: list[list[int]]  # of each argument, without the rows
    dtypes: list[str]
    filler: list[float]  # a valid value for each column, which the model sees in place of a gap
    n_rows: int
    plate: str = ""  # the plate over the rows
    nesting: int = 1
    block: int = 0  # the only number of rows that the model accepts, if there is one
    fixed_rows: bool = False  # whether some parameter has an entry for each training row
    sites: dict[str, Site] = field(default_factory=dict)
    derived: dict[str, Site] = field(default_factory=dict)  # ``pyro.deterministic``

    def named(self, *kinds: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @property
    def width(self) -> int:
        return len(self.filler)

    @property
    def covariates(self) -> list[int]:
        """The columns that no site observes."""
        return sorted(set(range(self.width)).difference(*(site.cells for site in self.sites.values())))

    def arguments(self, x: Tensor) -> tuple[Tensor, ...]:
        """What the model is called with."""
        blocks = x.where(~x.isnan(), x.new_tensor(self.filler)).split(list(map(math.prod, self.row_shapes)), 1)
        shapes, dtypes = self.row_shapes, [getattr(torch, dtype) for dtype in self.dtypes]
        return tuple(block.reshape(len(x), *shape).to(dtype) for block, shape, dtype in zip(blocks, shapes, dtypes))

    def widen(self, x: Tensor) -> Tensor:
        """Add the columns of y, as gaps, if they are absent."""
        return torch.nn.functional.pad(x, (0, self.width - x.shape[1]), value=torch.nan)

    def rows_first(self, name: str, value: Tensor) -> Tensor:
        site = self.sites[name]
        return value.reshape(value.shape[-len(site.shape) - 1 :]).movedim(site.plates[self.plate], 0)

    def as_sampled(self, name: str, value: Tensor) -> Tensor:
        """The inverse of ``rows_first``."""
        axis = self.sites[name].plates.get(self.plate)
        return value if axis is None else value.movedim(0, axis)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Structure":
        groups: dict = {key: {name: Site(**site) for name, site in fields[key].items()} for key in ("sites", "derived")}
        return cls(**fields | groups)
