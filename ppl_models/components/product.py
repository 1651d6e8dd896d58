"""A row of mixed columns: numbers, categories and counts, independent of each other within a state."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Component, Params, Quantity, require
from ppl_models.components.diagonal import DiagonalGaussian, SphericalGaussian
from ppl_models.components.discrete import CategoricalColumns
from ppl_models.components.gaussian import FullGaussian, TiedGaussian
from ppl_models.components.poisson import PoissonColumns
from ppl_models.components.student import DiagonalStudent, FullStudent, SphericalStudent, TiedStudent
from ppl_models.distributions.rows import SideBySide
from ppl_models.io.columns import Column
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.rows import Rows, select_columns

NUMERIC: dict[str, dict[str, type[Component]]] = {  # by tails, and then by covariance type
    "normal": {"full": FullGaussian, "tied": TiedGaussian, "diag": DiagonalGaussian, "spherical": SphericalGaussian},
    "student": {"full": FullStudent, "tied": TiedStudent, "diag": DiagonalStudent, "spherical": SphericalStudent},
}


def _pick(choices: Mapping[str, Any], value: Any, name: str) -> Any:
    require(isinstance(value, str) and value in choices, f"{name} must be one of {list(choices)}, got {value!r}.")
    return choices[value]


def component_for(
    columns: Sequence[Column], n_states: int, device: torch.device, covariance_type: str = "full", tails: str = "normal"
) -> Component:
    """The component that models these columns. All the numeric ones go to one part, which keeps their covariance."""
    numeric = _pick(_pick(NUMERIC, tails, "tails"), covariance_type, "covariance_type")
    makers: dict[str, type[Component]] = {"real": numeric, "count": PoissonColumns}
    groups: dict[type[Component], list[Column]] = {}
    for column in columns:
        groups.setdefault(makers.get(column.kind, CategoricalColumns), []).append(column)
    parts = [maker(group, n_states, device) for maker, group in groups.items()]
    return parts[0] if len(parts) == 1 else Product(columns, parts)


def _merge(dicts: Iterable[dict]) -> dict:
    return dict(ChainMap(*reversed(list(dicts))))


class Product(Component):
    """Parts over disjoint columns. They name their parameters and statistics differently, so they share one dict."""

    def sample_parameters(self) -> Params:
        return _merge(part.sample_parameters() for part in self.parts)

    def distribution(self, params: Params, z: Tensor) -> Any:
        return SideBySide([part.distribution(params, z) for part in self.parts], self.positions)

    def __init__(self, columns: Sequence[Column], parts: Sequence[Component]) -> None:
        super().__init__(columns, parts[0].n_states, parts[0].device)
        position = {name: j for j, name in enumerate(self.names)}
        self.parts = list(parts)
        self.positions = [torch.tensor([position[name] for name in part.names], device=self.device) for part in parts]
        self.state_cost = sum(part.state_cost for part in parts)
        self.row_width = sum(part.row_width for part in parts)

    def with_prior(self, prior: Params, flat: bool) -> Self:
        new = super().with_prior(prior, flat)
        new.parts = [part.with_prior(prior, flat) for part in self.parts]
        return new

    def _split(self, x: Tensor) -> Iterable[tuple[Component, Tensor]]:
        return ((part, select_columns(x, positions)) for part, positions in zip(self.parts, self.positions))

    def _join(self, x: Tensor, fill: Callable[[Component, Tensor, Tensor], Tensor]) -> Tensor:
        pieces = [fill(part, cells, positions) for (part, cells), positions in zip(self._split(x), self.positions)]
        return select_columns(torch.cat(pieces, 1), torch.cat(self.positions).argsort())

    def sites(self, params: Params) -> Params:
        return _merge(part.sites(params) for part in self.parts)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return _merge(part.shapes for part in self.parts)

    @property
    def n_parameters(self) -> int:
        return sum(part.n_parameters for part in self.parts)

    def weak_prior(self, rows: Rows) -> Params:
        return _merge(part.weak_prior(rows._replace(x=cells)) for part, cells in self._split(rows.x))

    def check_prior(self, prior: Params) -> None:
        for part in self.parts:
            part.check_prior(prior)

    def log_prior(self, params: Params) -> Tensor:
        return torch.stack([part.log_prior(params) for part in self.parts]).sum(0)

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        total, *others = (part.log_density(params, cells) for part, cells in self._split(x))
        return sum(others, total)

    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        return _merge(part.statistics(params, cells, weights) for part, cells in self._split(x))

    def mode(self, params: Params, sums: Sums) -> Params:
        return _merge(part.mode(params, sums) for part in self.parts)

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        return _merge(part.draw(params, sums, rng) for part in self.parts)

    def drawn_statistics(self, params: Params, x: Tensor, counts: Tensor, rng: np.random.Generator) -> Sums:
        return _merge(part.drawn_statistics(params, cells, counts, rng) for part, cells in self._split(x))

    def features(self, x: Tensor) -> Tensor:
        return torch.cat([part.features(cells) for part, cells in self._split(x)], 1)

    def start(self, x: Tensor, weights: Tensor) -> Params:
        return _merge(part.start(cells, weights) for part, cells in self._split(x))

    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        return self._join(x, lambda part, cells, _: part.impute(params, cells, weights))

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        return self._join(x, lambda part, cells, _: part.draw_gaps(params, cells, states, rng))

    def noisy_density(self, params: Params, noise: Tensor, x: Tensor) -> Tensor:
        pieces = zip(self._split(x), self.positions)
        return torch.stack([part.noisy_density(params, noise[own], cells) for (part, cells), own in pieces]).sum(0)

    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        return self._join(x, lambda part, cells, positions: part.denoise(params, noise[positions], cells, weights))

    def marginals(self, params: Params) -> dict[Any, Any]:
        return _merge(part.marginals(params) for part in self.parts)

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return _merge(part.quantities(params) for part in self.parts)

    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        return _merge(part.from_quantities(given) for part in self.parts)
