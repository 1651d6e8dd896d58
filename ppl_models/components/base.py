"""What every component offers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.io.columns import Column
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.rows import Rows

Params = dict[str, Tensor]
MOST_PARAMETERS = 2**26


class Quantity(NamedTuple):
    """A parameter as users read it. ``axes`` names and labels its last axes; None stands for the states."""

    values: Tensor
    axes: Mapping[str, Sequence | None]


class Component(ABC):
    """K distributions over the same columns, and their conjugate prior.

    ``params`` holds tensors of shape (..., K, ...), whose leading axes are restarts or draws. ``x`` has shape (N, D),
    with NaN in the gaps, and ``weights`` (..., K, N) says how much of each row belongs to each state. The methods that
    return rows take no leading axes.
    """

    prior: Params  # hyperparameters, by the names that users pass in ``prior=``
    flat = False  # whether fitting ignores the prior, which then only serves to simulate and to start
    state_cost: float  # multiplications to score one row under one state
    row_width = 0  # numbers of working memory for each row, beyond one for each state and column
    state_width = 1  # numbers of working memory to score one row under one state

    def __init__(self, columns: Sequence[Column], n_states: int, device: torch.device) -> None:
        self.columns, self.n_states, self.device = tuple(columns), n_states, device
        self.names = [column.name for column in columns]
        self.state_cost = len(columns)

    def with_prior(self, prior: Params, flat: bool) -> Self:
        new = copy.copy(self)
        new.prior, new.flat = prior, flat
        return new

    def site(self, name: str, prior: Any) -> Tensor:
        """``pyro.sample``, with the density switched off for maximum likelihood."""
        return pyro.sample(name, prior.mask(False) if self.flat else prior).double()

    # The story

    @abstractmethod
    def sample_parameters(self) -> Params:
        """Draw every state's parameters from the prior, at Pyro sites."""

    @abstractmethod
    def distribution(self, params: Params, z: Tensor) -> Any:
        """The Pyro distribution of a row in state ``z``."""

    @abstractmethod
    def sites(self, params: Params) -> Params:
        """The site values for which ``sample_parameters`` returns ``params``."""

    # Fitting

    @property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of ``params``, without leading axes."""

    @property
    @abstractmethod
    def n_parameters(self) -> int:
        """The number of free parameters."""

    @abstractmethod
    def weak_prior(self, rows: Rows) -> Params:
        """Hyperparameters worth about one row, in the units of ``rows``."""

    @abstractmethod
    def check_prior(self, prior: Params) -> None:
        """Raise ValueError unless the hyperparameters give a proper prior with a mode."""

    @abstractmethod
    def log_prior(self, params: Params) -> Tensor:
        """The prior's log density, up to a constant that makes it free of units, shape (...)."""

    @abstractmethod
    def log_density(self, params: Params, x: Tensor) -> Tensor:
        """The log density of the observed cells, shape (..., K, N)."""

    @abstractmethod
    def statistics(self, params: Params, x: Tensor, weights: Tensor) -> Sums:
        """Expected sufficient statistics. Those of different rows under the same ``params`` add."""

    @abstractmethod
    def mode(self, params: Params, sums: Sums) -> Params:
        """The M-step: the posterior mode given statistics that were taken under ``params``."""

    @abstractmethod
    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        """The Gibbs step: a draw from the posterior given statistics that were taken under ``params``.

        Where the prior is truncated, the old value may stay, and the key ``held`` says so.
        """

    def drawn_statistics(self, params: Params, x: Tensor, counts: Tensor, rng: np.random.Generator) -> Sums:
        """Statistics of complete data, for whole ``counts`` (chains, K, N). Independent cells need no completing."""
        return self.statistics(params, x, counts)

    @abstractmethod
    def features(self, x: Tensor) -> Tensor:
        """Centred coordinates, free of units, in which near rows are alike. Gaps stay NaN."""

    @abstractmethod
    def start(self, x: Tensor, weights: Tensor) -> Params:
        """Smooth starting parameters for a rough assignment of rows to states."""

    # What the likelihood leaves free within a state, such as the rotation of its factors

    def canonical(self, params: Params) -> Params:
        """The same distributions, with that settled."""
        return params

    def align(self, draws: Params, pivot: Params) -> Params:
        """The same distributions, with that brought as near to ``pivot`` as it goes."""
        return draws

    def anchor(self, params: Params, pivot: Params) -> Tensor | float:
        """A log factor, per row, that holds that near ``pivot`` and changes the posterior of nothing else."""
        return 0.0

    # Filling in

    @abstractmethod
    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        """``x`` with each gap at its conditional mean, or mode if it is a category. A row's weights sum to one."""

    @abstractmethod
    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        """``x`` with its gaps drawn given each row's state and observed cells."""

    def corrupt(self, params: Params, noise: Tensor) -> Params:
        """The parameters of rows to which each column's ``noise`` has been applied."""
        raise NotImplementedError

    def noisy_density(self, params: Params, noise: Tensor, x: Tensor) -> Tensor:
        """``log_density`` of such rows. A component that noise turns into something else supplies this instead."""
        return self.log_density(self.corrupt(params, noise), x)

    @abstractmethod
    def denoise(self, params: Params, noise: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        """The expected clean rows behind the noisy ``x``."""

    def marginals(self, params: Params) -> dict[Any, Any]:
        """For each column that is not a category, its K distributions as one of SciPy's."""
        return {}

    # Users' terms

    @abstractmethod
    def quantities(self, params: Params) -> dict[str, Quantity]:
        """The parameters in the data's units."""

    @abstractmethod
    def from_quantities(self, given: Mapping[str, Any]) -> Params:
        """Check the parameters that a user passed to ``from_params``, and convert them."""


def require(condition: Any, message: str) -> None:
    if not (condition.numpy(force=True).all() if isinstance(condition, Tensor) else np.all(condition)):
        raise ValueError(message)


def as_parameter(value: Any, name: str, shape: tuple[int, ...] | None = None, finite: bool = True) -> Tensor:
    """A user's numbers as a finite float64 tensor of their own."""
    try:
        tensor = torch.from_numpy(np.array(value.detach().cpu().numpy() if isinstance(value, Tensor) else value, float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    require(shape is None or tensor.shape == shape, f"{name} must have shape {shape}, got {tuple(tensor.shape)}.")
    require(not finite or tensor.isfinite(), f"{name} must be finite.")
    return tensor


def as_probabilities(value: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    """A user's probability vectors, along the last axis."""
    probs = as_parameter(value, name, shape)
    require(probs >= 0, f"{name} must not be negative.")
    totals = probs.sum(-1, keepdim=True)
    require((totals - 1).abs() < 1e-5, f"{name} must sum to one, got {totals.flatten().tolist()[:5]}.")
    return probs / totals


def keep_where_empty(new: Tensor, old: Tensor, count: Tensor) -> Tensor:
    """Without a prior, a parameter that no row informs keeps its value."""
    return torch.where(count > 0, new, old)
