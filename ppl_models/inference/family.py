"""What a model family hands to the engines and to the estimator's verbs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.components.base import Params, Quantity
from ppl_models.inference.runtime import isolated
from ppl_models.kernels.chunks import Sums, chunks, fill_chunks, split
from ppl_models.kernels.noise import one_stream
from ppl_models.kernels.rows import Rows

_STORY_CELLS = 2**20  # in one run of a story over many draws
_SIMULATED_CELLS = 2**18  # and in one over many rows, which then stay in the cache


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


class Draws(NamedTuple):
    """What a sampler returns. Every tensor has leading axes of chains and draws."""

    params: Params
    stats: Params  # ArviZ's ``sample_stats``
    attrs: dict[str, Any]


class Family(ABC):
    """A Pyro story, and the routes to the answers that it implies.

    It holds no fitted parameters: those travel as ``params``, with no leading axis unless a method says so.
    """

    n_parameters: int
    score_kind = "exact"
    draws_for_a_mean = 128  # of ``gap_draws``
    has_costly_scores = False  # whether a score takes a network or many mixtures

    @property
    def has_cheap_gaps(self) -> bool:
        """Whether tens of thousands of rows with many gaps can be scored in seconds."""
        return True

    @abstractmethod
    def chunks(self, n: int) -> list[slice]:
        """The pieces in which the methods below take ``n`` rows. They may be called from several threads."""

    @abstractmethod
    def simulate(self, params: Params, n: int, rng: np.random.Generator) -> Tensor:
        """Run the story forwards with its global sites fixed."""

    @abstractmethod
    def log_prob(self, params: Params, x: Any) -> Tensor:
        """log p(observed cells), shape (N,)."""

    @abstractmethod
    def impute(self, params: Params, x: Tensor) -> Tensor:
        """``x`` with each gap at its conditional mean or mode."""

    @abstractmethod
    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        """``x`` with its gaps drawn from their joint conditional."""

    def gap_draws(self, params: Params, x: Tensor, copies: int, rng: np.random.Generator) -> Tensor:
        """Draws over which to average each gap, shape (N, copies, D). They need not be joint or independent."""
        return self.draw_gaps(params, x.repeat_interleave(copies, 0), rng).unflatten(0, (len(x), copies))

    @abstractmethod
    def denoise(self, params: Params, x: Tensor, noise: Tensor) -> Tensor:
        """The expected clean rows."""

    @abstractmethod
    def quantities(self, params: Params) -> dict[str, Quantity]:
        """The parameters as users read them. Leading axes are kept."""

    # The same for draws of the parameters, which have one leading axis

    def prior_draws(self, n: int, x: Tensor, rng: np.random.Generator) -> Params:
        """Draws from the prior of a model for the rows ``x``. A family without a prior has none."""
        return {}

    def log_likelihoods(self, draws: Params, x: Tensor, rows: Tensor) -> Tensor:
        """``log_prob`` of ``x[rows]`` under each draw."""
        return torch.stack([self.log_prob(select(draws, i), x[rows]).cpu() for i in range(count(draws))])

    @abstractmethod
    def replicate(self, draws: Params, x: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        """A table like ``x[rows]`` from each draw."""


class StoryFamily(Family):
    """A family whose story draws its parameters at global sites, from a frozen prior."""

    prior: Params
    shapes: dict[str, tuple[int, ...]]  # of ``params``
    row_cost: float  # multiplications to score one row
    row_width: int  # numbers of working memory to do so
    n_columns: int
    user_guide: Any = None  # the trained ``UserCode``, if SVI was given a guide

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
    def log_prior(self, params: Params) -> Tensor | float:
        """What EM adds to the log-likelihood: the log density of ``sites``, up to a constant."""

    def log_likelihood(self, params: Params, rows: Rows) -> Tensor:
        """The weighted sum over a chunk of rows. It is differentiable."""
        return self.log_prob(params, rows.x) @ rows.weights

    def canonical(self, params: Params, rows: Rows) -> Params:
        """The same model, with whatever the likelihood leaves free, such as the order of the states, settled."""
        return params

    def align(self, draws: Params, pivot: Params, rows: Rows) -> Params:
        """The same draws, with whatever the likelihood leaves free brought as near to ``pivot`` as it goes."""
        return draws

    def anchor(self, params: Params, pivot: Params) -> Tensor | float:
        """A log factor, per row, that stops a gradient sampler from drifting where the likelihood is flat."""
        return 0.0

    def local_guide(self, params: Params, prefix: str, fitting: bool = False) -> Callable | None:
        """A guide for the continuous site ``z`` of each row, if the story has one. It starts exact for ``params``.

        One that only serves ``fitting`` is run twice a step, and may pair its draws to cancel their noise.
        """
        return None

    @property
    def size(self) -> int:
        """How many numbers ``params`` hold."""
        return sum(map(math.prod, self.shapes.values()))

    def chunks(self, n: int) -> list[slice]:
        return chunks(n, self.row_width, self.row_cost)

    def simulate(self, params: Params, n: int, rng: np.random.Generator) -> Tensor:
        story, step = pyro.poutine.condition(self.story, self.sites(params)), max(1, _SIMULATED_CELLS // self.n_columns)
        with isolated(rng, device_of(params)), one_stream():
            if 0 < n <= step:
                return story(n=n).cpu()
            out = torch.from_numpy(np.empty((n, self.n_columns)))
            for start in range(0, n, step):
                out[start : start + step] = story(n=min(step, n - start))
        return out

    def prior_draws(self, n: int, x: Tensor, rng: np.random.Generator) -> Params:
        with isolated(rng, x.device):
            traces = [pyro.poutine.trace(self.story).get_trace(n=1) for _ in range(n)]
            return stack([self.params_from(_values(trace)) for trace in traces])

    def replicate(self, draws: Params, x: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        return torch.stack([self.simulate(select(draws, i), len(rows), rng) for i in range(count(draws))])


class ConjugateFamily(StoryFamily):
    """A family with closed-form steps, which the EM and Gibbs loops drive.

    The steps take ``params`` with one leading axis, over restarts or chains. So do the story and ``log_prob``.
    """

    has_local_optima = True

    @abstractmethod
    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        """Starting points for the restarts with these numbers."""

    @abstractmethod
    def expect(self, params: Params, rows: Rows, rng: np.random.Generator | None = None) -> Sums:
        """Sufficient statistics, and ``log_likelihood``. Those of different rows add.

        They are averaged over what is hidden, as in an E-step. With ``rng``, what is hidden is drawn instead.
        """

    @abstractmethod
    def maximise(self, params: Params, sums: Sums) -> Params:
        """The M-step. It must return valid parameters even if ``params`` were not normalised."""

    @abstractmethod
    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        """The Gibbs step. An extra key, ``held``, marks values that could not move."""

    def prior_draws(self, n: int, x: Tensor, rng: np.random.Generator) -> Params:
        with isolated(rng, x.device):
            with pyro.plate("draws", n, dim=-2):
                trace = pyro.poutine.trace(self.story).get_trace(n=1)
            return select(self.params_from(_values(trace)), (slice(None), 0))

    def _batches(self, draws: Params, n_rows: int) -> list[slice]:
        return split(count(draws), math.ceil(count(draws) * (n_rows * self.row_width + self.size) / _STORY_CELLS))

    def log_likelihoods(self, draws: Params, x: Tensor, rows: Tensor) -> Tensor:
        out, pieces = (
            torch.from_numpy(np.empty((count(draws), len(rows)))),
            x[rows].split(_STORY_CELLS // self.row_width + 1),
        )
        return fill_chunks(
            out,
            lambda batch: torch.cat([self.log_prob(select(draws, batch), piece) for piece in pieces], -1),
            self._batches(draws, len(rows)),
        )

    def replicate(self, draws: Params, x: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        out = torch.from_numpy(np.empty((count(draws), len(rows), self.n_columns)))
        with isolated(rng, x.device):
            for batch in self._batches(draws, len(rows)):
                sites = self.sites(select(draws, (batch, None)))
                with pyro.plate("draws", batch.stop - batch.start, dim=-2):
                    out[batch] = pyro.poutine.condition(self.story, sites)(n=len(rows))
        return out


def _values(trace: Any) -> Params:
    return {name: site["value"] for name, site in trace.iter_stochastic_nodes()}


def count(params: Params) -> int:
    """The length of the leading axis. A model without global sites has one setting of them."""
    return next((value.shape[0] for value in params.values()), 1)


def device_of(params: Params) -> torch.device:
    return next((value.device for value in params.values()), torch.device("cpu"))


def stack(several: Sequence[Params], axis: int = 0) -> Params:
    return {name: torch.stack([one[name] for one in several], axis) for name in several[0]}


def select(params: Params, index: Any) -> Params:
    """Index the leading axis of every parameter."""
    return {name: value[index] for name, value in params.items()}


def check_possible(scores: Tensor | np.ndarray) -> None:
    """Nothing can be inferred from a row that cannot happen."""
    if not bool((scores > -math.inf).all()):
        raise ValueError(
            "The evidence is impossible: a row's observed cells have probability zero, so nothing follows from them. "
            "score_samples gives such rows minus infinity. The default prior rules nothing out."
        )
