"""Distributions over whole sequences. In each, ``log_prob`` sums or integrates out NaN, so padding changes nothing."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ppl_models.distributions.gaps import Unobserved
from ppl_models.kernels import autoregression, chain
from ppl_models.kernels.contexts import Contexts
from ppl_models.kernels.gradients import safe_log
from ppl_models.kernels.noise import generator_from_torch
from ppl_models.kernels.sequences import Sequences


class _OverTime(TorchDistribution):
    """``parameters`` pairs each tensor with the number of its own axes. Any others are a batch."""

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, parameters: Sequence[tuple[Tensor, int]], event_shape: tuple, batch_shape: tuple = ()) -> None:
        self.sets = torch.broadcast_shapes(*(tuple(value.shape)[: value.dim() - own] for value, own in parameters))
        self.parameters = [
            value.expand(*self.sets, *value.shape[-own:]).reshape(-1, *value.shape[-own:]) for value, own in parameters
        ]
        super().__init__(torch.broadcast_shapes(self.sets, batch_shape), torch.Size(event_shape), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.dependent(event_dim=len(self.event_shape))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        return new

    def _by_set(self, function: Callable[..., Tensor], values: Tensor, shape: Sequence[int]) -> Tensor:
        """Call ``function(own values, *parameters)`` for each set of parameters. ``values`` has the batch flattened."""
        owners = torch.arange(math.prod(self.sets)).reshape(self.sets).expand(tuple(shape)).flatten()
        order = owners.argsort(stable=True)
        groups = values[order].unflatten(0, (math.prod(self.sets), -1)) if self.sets else values[None]
        out = torch.cat([function(*arguments) for arguments in zip(groups, *self.parameters)])
        return (out[order.argsort()] if self.sets else out).reshape((*shape, *out.shape[1:]))

    def _scores(self, function: Callable[..., Tensor], values: Tensor, own: int) -> Tensor:
        shape = torch.broadcast_shapes(self.batch_shape, tuple(values.shape)[:-own])
        flat = values.expand(*shape, *values.shape[-own:]).reshape(-1, *values.shape[-own:])
        # Adding zero lets Pyro's inspection see what the compiled recursion depends on.
        zero = sum(0 * (part.flatten()[:1] > 0).sum() for part in (values, *self.parameters))
        return self._by_set(function, flat, shape) + zero

    def _draws(self, function: Callable[..., Tensor], sample_shape: Sequence[int]) -> Tensor:
        shape, rng = (*sample_shape, *self.batch_shape), generator_from_torch()
        with torch.no_grad():
            places = torch.arange(math.prod(shape))
            return self._by_set(
                lambda own, *values: function(*values, len(own), self.event_shape[0], rng), places, shape
            )


def _end_to_end(tables: Tensor) -> tuple[Tensor, np.ndarray]:
    """Tables (sequences, K, length) as one table (K, T), and the sequences' bounds."""
    return tables.transpose(0, 1).flatten(1), np.arange(len(tables) + 1) * tables.shape[-1]


def _probabilities(given: Any, name: str) -> Tensor:
    probs = given if isinstance(given, Tensor) else torch.tensor(given, dtype=torch.get_default_dtype())
    if not probs.dim() or (probs < 0).any() or ((probs.sum(-1) - 1).abs() > 1e-4).any():
        raise ValueError(f"{name} must hold probabilities, not logits, that sum to one along its last axis.")
    return probs


class HiddenMarkov(_OverTime):
    """A sequence from a hidden Markov model, with the states summed out exactly. Zero probabilities are allowed.

    Args:
        startprob: the probabilities of the first step's state, shape (..., K).
        transmat: those of the next state given each state, shape (..., K, K).
        emission: maps integer states of shape (..., length) to the distribution of those steps.
        length: the number of steps. Pad shorter sequences with NaN.
        states: each step's state where it is known, else NaN. ``log_prob`` includes those, and ``sample`` is
            conditioned on them.

    >>> import pyro.distributions as dist
    >>> rates = torch.tensor([1.0, 5.0])
    >>> counts = HiddenMarkov(torch.tensor([1.0, 0.0]), torch.eye(2), lambda z: dist.Poisson(rates[z]), length=3)
    >>> counts.log_prob(torch.tensor([0.0, torch.nan, 0.0]))
    tensor(-2.)
    """

    def __init__(
        self,
        startprob: Tensor,
        transmat: Tensor,
        emission: Callable[[Tensor], Any],
        length: int,
        states: Tensor | None = None,
    ) -> None:
        startprob, transmat = _probabilities(startprob, "startprob"), _probabilities(transmat, "transmat")
        k = startprob.shape[-1]
        if tuple(transmat.shape)[-2:] != (k, k):
            raise ValueError(f"transmat must end in shape {(k, k)} to match startprob, got {tuple(transmat.shape)}.")
        if isinstance(emission, torch.distributions.Distribution) or not callable(emission):
            raise TypeError("emission must be a function of the states, such as lambda z: dist.Poisson(rates[z]).")
        if states is not None and ((states < 0) | (states >= k) | (states % 1 > 0)).any():
            raise ValueError(f"states must be whole numbers from 0 to {k - 1}, or NaN.")
        self.emission, self.states = emission, states
        example = emission(torch.zeros(1, dtype=torch.long, device=startprob.device))
        batch_shape = torch.broadcast_shapes(
            example.batch_shape[:-1], () if states is None else tuple(states.shape)[:-1]
        )
        super().__init__([(startprob, 1), (transmat, 2)], (length, *example.event_shape), batch_shape)

    def _table(self, value: Tensor) -> Tensor:
        """log p(step | state), shape (..., K, length)."""
        depth = max(len(self.batch_shape), value.dim() - len(self.event_shape)) + 1
        z = torch.arange(self.parameters[0].shape[-1], device=value.device).reshape(-1, *[1] * depth)
        steps, gaps = self.emission(z), value.isnan()
        if not getattr(steps, "takes_gaps", False) and gaps.any():
            with torch.random.fork_rng([]):
                value = value.where(~gaps, steps.sample()[0].to(value))
            steps = Unobserved(steps, gaps, "the emission")
        return self._only_known(steps.log_prob(value), z)

    def _only_known(self, table: Tensor, z: Tensor) -> Tensor:
        if self.states is not None:
            table = table.masked_fill((self.states - z).abs() > 0, -torch.inf)
        return table.movedim(0, -2)

    def log_prob(self, value: Tensor) -> Tensor:
        def scores(tables: Tensor, start: Tensor, transitions: Tensor) -> Tensor:
            return chain.log_likelihoods(safe_log(start), safe_log(transitions), *_end_to_end(tables))

        if tuple(value.shape)[-len(self.event_shape) :] != tuple(self.event_shape):
            raise ValueError(
                f"The value must end in shape {tuple(self.event_shape)}, its steps and then the emission's event, "
                f"but has shape {tuple(value.shape)}."
            )
        return self._scores(scores, self._table(value), 2)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        if self.states is None:
            return self.emission(self._draws(chain.walk, sample_shape)).sample()
        shape, k, rng = (*sample_shape, *self.batch_shape), self.parameters[0].shape[-1], generator_from_torch()
        z = torch.arange(k, device=self.states.device).reshape(-1, *[1] * (len(shape) + 1))
        tables = self._only_known(torch.zeros(k, *shape, self.event_shape[0], device=z.device), z)

        def paths(own: Tensor, start: Tensor, transitions: Tensor) -> Tensor:
            return chain.draw_paths(start.log(), transitions.log(), *_end_to_end(own), rng).reshape(len(own), -1)

        with torch.no_grad():
            return self.emission(self._by_set(paths, tables.reshape(-1, *tables.shape[-2:]), shape)).sample()


class ContextChain(_OverTime):
    """A sequence of symbols, each drawn from the table of the longest context before it. Shape (length, 1)."""

    def __init__(self, contexts: Contexts, probs: Tensor, length: int) -> None:
        self.contexts = contexts
        super().__init__([(probs, 1)], (length, 1))

    def log_prob(self, value: Tensor) -> Tensor:
        def scores(x: Tensor, probs: Tensor) -> Tensor:
            return self.contexts.trimmed(Sequences.from_padded(x))[0].log_likelihoods(safe_log(probs))

        return self._scores(scores, value, 2)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        def draw(probs: Tensor, n: int, length: int, rng: np.random.Generator) -> Tensor:
            steps = self.contexts.walk(probs.log(), np.full(n * length, -1), np.arange(n + 1) * length, rng)
            return steps.reshape(n, length, 1)

        return self._draws(draw, sample_shape)


class Autoregression(_OverTime):
    """Standardised step = weights @ (the steps before, 1) + noise. The first steps are standard normal."""

    def __init__(self, weights: Tensor, roots: Tensor, mean: Tensor, scale: Tensor, length: int) -> None:
        self.centre, self.scale, self.order = mean, scale, (weights.shape[-1] - 1) // len(mean)
        super().__init__([(weights, 2), (roots, 2)], (length, len(mean)))

    def log_prob(self, value: Tensor) -> Tensor:
        def scores(x: Tensor, weights: Tensor, roots: Tensor) -> Tensor:
            windows = autoregression.Windows(Sequences.from_padded(x), self.centre, self.scale, self.order)
            return windows.log_likelihoods(weights, roots)

        return self._scores(scores, value, 2)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._draws(autoregression.simulate, sample_shape) * self.scale + self.centre
