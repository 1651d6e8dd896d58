"""What a model family hands to the engines and to the estimator's verbs."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ppl_models.components.base import Params, Quantity
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.rows import Rows


class Settings(NamedTuple):
    """The constructor options that steer a fit."""

    n_init: int | None
    max_iter: int
    tol: float
    batch_size: int
    progress: bool


class Fit(NamedTuple):
    params: Params
    history: np.ndarray  # the objective per row, at each pass or step
    converged: bool


class Family(ABC):
    """A Pyro story with a frozen prior, and the exact routes that equal it.

    It holds no fitted parameters: those travel as ``params``. The fitting methods take them with one leading axis, over
    restarts; ``log_prob`` takes any leading axes, and the other methods none.
    """

    prior: Params
    row_cost: float  # multiplications to score one row
    row_width: int  # numbers of working memory to do so
    n_parameters: int
    shapes: dict[str, tuple[int, ...]]  # of ``params``
    has_local_optima = True

    @abstractmethod
    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """The Pyro model. It observes the rows ``x`` with labels ``y``, or simulates ``n`` rows."""

    @abstractmethod
    def sites(self, params: Params) -> Params:
        """The values of the story's global sites."""

    @abstractmethod
    def params_from(self, sites: Params) -> Params:
        """The inverse of ``sites``."""

    @abstractmethod
    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        """Starting points for the restarts with these numbers."""

    @abstractmethod
    def expect(self, params: Params, rows: Rows) -> Sums:
        """The E-step: sufficient statistics, and ``log_likelihood``. Those of different rows add."""

    @abstractmethod
    def maximise(self, params: Params, sums: Sums) -> Params:
        """The M-step. It must return valid parameters even if ``params`` were not normalised."""

    @abstractmethod
    def log_prior(self, params: Params) -> Tensor | float:
        """What EM adds to the log-likelihood."""

    @abstractmethod
    def log_prob(self, params: Params, x: Tensor) -> Tensor:
        """log p(observed cells), shape (..., N)."""

    @abstractmethod
    def impute(self, params: Params, x: Tensor) -> Tensor:
        """``x`` with each gap at its conditional mean or mode."""

    @abstractmethod
    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        """``x`` with its gaps drawn from their joint conditional."""

    @abstractmethod
    def denoise(self, params: Params, x: Tensor, noise: Tensor) -> Tensor:
        """The expected clean rows."""

    @abstractmethod
    def quantities(self, params: Params) -> dict[str, Quantity]:
        """The parameters as users read them."""

    def canonical(self, params: Params, rows: Rows) -> Params:
        """The same model, with whatever the likelihood leaves free, such as the order of the states, settled."""
        return params


def select(params: Params, index: object) -> Params:
    """Index the leading axis of every parameter."""
    return {name: value[index] for name, value in params.items()}  # type: ignore[index]


def check_possible(scores: Tensor) -> None:
    """Nothing can be inferred from a row that cannot happen."""
    if not bool((scores > -math.inf).all()):
        raise ValueError(
            "The observed cells of a row have probability zero under this model, so nothing follows from them. "
            "score_samples gives such rows minus infinity. The default prior rules nothing out."
        )
