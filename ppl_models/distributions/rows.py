"""Distributions over one row of a table. In each, ``log_prob`` treats NaN as a cell to sum or integrate out.

Most take the parameters of S states, stacked on a leading axis, and an integer tensor that says which state each row
is in. Indexing a covariance matrix by row would cost rows times columns squared.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ppl_models.kernels import categorical, gaussian, lowrank, mixing, noise, student, table


def stack_states(z: Tensor, parameter: Tensor, event_dim: int) -> Tensor:
    """Number the states of ``parameter`` (..., K, *event) across the batch axes that Pyro's plates may add."""
    *batch, states = parameter.shape[: parameter.dim() - event_dim]
    if not batch:
        return z
    return z + states * torch.arange(torch.Size(batch).numel(), device=z.device).reshape(batch)


def of_state(parameter: Tensor, z: Tensor) -> Tensor:
    """``parameter[z]`` for a parameter of shape (..., K, D)."""
    return parameter.flatten(end_dim=-2)[stack_states(z, parameter, 1)]


class Choice(dist.Categorical):
    """``Categorical``, with exact zeros, and a ``sample`` whose cost does not grow with rows times categories."""

    def __init__(self, probs: Tensor) -> None:
        self.probs = self._param = self.shared = probs
        self._num_events = probs.shape[-1]
        torch.distributions.Distribution.__init__(self, probs.shape[:-1], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Choice":
        new = Choice(self.probs.expand(*batch_shape, -1))
        new.shared = self.shared
        return new

    @property
    def logits(self) -> Tensor:
        return self.shared.log().expand_as(self.probs)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        uniforms = noise.uniform(self.shape(sample_shape), self.shared, noise.generator_from_torch())
        if self.shared.dim() > 1:
            return mixing.pick(self.shared.detach(), uniforms)
        running = self.shared.detach().cumsum(-1)
        return torch.searchsorted(running[:-1] / running[-1], uniforms, right=True)


class Normal(dist.Normal):
    """Its float64 noise comes from NumPy, which draws that twice as fast as torch does."""

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool = False) -> None:
        super().__init__(loc, scale, validate_args=validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Normal":
        return Normal(self.loc.expand(batch_shape), self.scale.expand(batch_shape))

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        white = noise.normal(self.shape(sample_shape), self.loc, noise.generator_from_torch())
        return white.mul_(self.scale).add_(self.loc)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.rsample(sample_shape).detach()


class _Row(TorchDistribution):
    arg_constraints: ClassVar[dict] = {}
    support = constraints.dependent(event_dim=1)
    takes_gaps = True

    def __init__(self, batch_shape: Sequence[int], width: int) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size([width]), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        return new


class WithGaps(_Row):
    """Independent cells, each from a scalar distribution whose last batch axis runs over the columns."""

    def __init__(self, cells: Any) -> None:
        self.cells = cells
        super().__init__(cells.batch_shape[:-1], cells.batch_shape[-1])

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.cells.expand(self.shape(sample_shape)).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        # A masked NaN would still poison the gradient, so a valid value stands in for it.
        return self.cells.log_prob(value.nan_to_num(0.0)).masked_fill(value.isnan(), 0.0).sum(-1)


class _ByState(_Row):
    def __init__(self, states: Tensor, width: int) -> None:
        self.states = states
        super().__init__(states.shape, width)

    def _log_densities(self, x: Tensor) -> Tensor:
        """Shape (S, N)."""
        raise NotImplementedError

    def _draw(self, states: Tensor) -> Tensor:
        """Shape (N, D)."""
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        rows = torch.arange(math.prod(value.shape[:-1]), device=value.device).reshape(value.shape[:-1])
        return self._log_densities(value.reshape(-1, value.shape[-1]))[self.states.expand(self.batch_shape), rows]

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = self.shape(sample_shape)
        with torch.no_grad():
            return self._draw(self.states.expand(shape[:-1]).flatten()).reshape(shape)


class MultivariateNormal(_ByState):
    """Row ~ Normal(means[z], precision = roots[z] roots[z]'). States may share one root."""

    def __init__(self, means: Tensor, roots: Tensor, z: Tensor) -> None:
        d = means.shape[-1]
        self.means, self.roots = means.reshape(-1, d), roots.expand(*means.shape, d).reshape(-1, d, d)
        super().__init__(stack_states(z, means, 1), d)

    def _log_densities(self, x: Tensor) -> Tensor:
        return gaussian.plain_log_density(x, self.means, self.roots)

    def _draw(self, states: Tensor) -> Tensor:
        white = noise.normal((len(states), *self.event_shape), self.means, noise.generator_from_torch())
        return gaussian.colour(white, states, self.means, gaussian.invert_lower(self.roots))


class Normals(_ByState):
    """Cell j ~ Normal(means[z, j], scales[z, j]). The columns may share one scale."""

    def __init__(self, means: Tensor, scales: Tensor, z: Tensor) -> None:
        self.means, self.scales = means.flatten(end_dim=-2), scales.expand_as(means).flatten(end_dim=-2)
        super().__init__(stack_states(z, means, 1), means.shape[-1])

    def _log_densities(self, x: Tensor) -> Tensor:
        return WithGaps(dist.Normal(self.means[:, None], self.scales[:, None], validate_args=False)).log_prob(x)

    def _draw(self, states: Tensor) -> Tensor:
        white = noise.normal((len(states), *self.event_shape), self.means, noise.generator_from_torch())
        return white.mul_(self.scales.index_select(0, states)).add_(self.means.index_select(0, states))


class Student(_ByState):
    """Row = means[z] + (a row of ``normal`` - means[z]) / sqrt(u), where u ~ Gamma(df[z] / 2, df[z] / 2)."""

    def __init__(self, normal: MultivariateNormal | Normals, df: Tensor) -> None:
        self.normal, self.df = normal, df.flatten()
        super().__init__(normal.states, normal.event_shape[0])

    def _normal_densities(self, x: Tensor, means: Tensor) -> Tensor:
        moved = copy.copy(self.normal)
        moved.means = means
        return moved._log_densities(x)

    def _log_densities(self, x: Tensor) -> Tensor:
        return student.log_density(student.distances(x, self.normal.means, self._normal_densities), self.df)

    def _draw(self, states: Tensor) -> Tensor:
        half, means = self.df[states] / 2, self.normal.means[states]
        u = noise.gamma(half, noise.generator_from_torch()) / half
        return means.addcmul_(self.normal._draw(states) - means, u.rsqrt()[:, None])


class LowRankNormal(_ByState):
    """Row = means[z] + loadings[z] @ code + noise, with the standard normal code integrated out."""

    def __init__(self, factors: lowrank.Factors, z: Tensor) -> None:
        batch = factors.means.dim() - 2
        self.factors = lowrank.Factors(*(part.flatten(end_dim=batch) for part in factors))
        super().__init__(stack_states(z, factors.means, 1), factors.means.shape[-1])

    def _log_densities(self, x: Tensor) -> Tensor:
        return lowrank.infer(x, self.factors).scores

    def _draw(self, states: Tensor) -> Tensor:
        means, loadings, log_variances = self.factors
        rows = Normals(means, (log_variances / 2).exp(), states).sample()
        for direction in loadings.unbind(-1):
            rows.addcmul_(direction[states], noise.normal((len(states), 1), rows, noise.generator_from_torch()))
        return rows


class Categoricals(_ByState):
    """Cell j ~ Categorical(column j's stretch of log_probs[z])."""

    def __init__(self, log_probs: Tensor, layout: categorical.Layout, z: Tensor) -> None:
        self.log_probs, self.layout = log_probs.flatten(end_dim=-2), layout
        super().__init__(stack_states(z, log_probs, 1), len(layout.sizes))

    def _log_densities(self, x: Tensor) -> Tensor:
        return categorical.plain_log_density(x, self.layout, self.log_probs)

    def _draw(self, states: Tensor) -> Tensor:
        uniforms = noise.uniform((len(states), *self.event_shape), states, noise.generator_from_torch())
        return categorical.draw(self.log_probs.exp(), self.layout, states, uniforms)


class JointCategorical(_ByState):
    """The whole row ~ Categorical(probs[z]), over every combination of the columns' categories."""

    def __init__(self, probs: Tensor, sizes: Sequence[int], z: Tensor) -> None:
        self.probs, self.sizes = probs.flatten(end_dim=-2), sizes
        super().__init__(stack_states(z, probs, 1), len(sizes))

    def _log_densities(self, x: Tensor) -> Tensor:
        return table.marginal(x, self.sizes, self.probs).log()

    def _draw(self, states: Tensor) -> Tensor:
        cells = torch.empty_like(states)
        for state in states.unique():
            cells[states == state] = Choice(self.probs[state]).sample((int((states == state).sum()),))
        return table.categories(cells, self.sizes)


class OneOf(_ByState):
    """Row ~ the z-th of several normalised distributions, each given as a function that scores and one that draws."""

    def __init__(self, scores: Sequence[Callable], draws: Sequence[Callable] | None, z: Tensor, width: int) -> None:
        self.scores, self.draws = scores, draws or []
        super().__init__(z, width)

    def _log_densities(self, x: Tensor) -> Tensor:
        return torch.stack([score(x) for score in self.scores])

    def _draw(self, states: Tensor) -> Tensor:
        out, rng = states.new_zeros(len(states), *self.event_shape).double(), noise.generator_from_torch()
        for state, draw in enumerate(self.draws):
            if n := int((rows := states == state).sum()):
                out[rows] = draw(n, rng).to(out)
        return out


class SideBySide(_Row):
    """Independent groups of columns: ``parts[i]`` fills the positions ``columns[i]``."""

    def __init__(self, parts: Sequence[Any], columns: Sequence[Tensor]) -> None:
        self.parts, self.columns = parts, columns
        super().__init__(torch.broadcast_shapes(*(part.batch_shape for part in parts)), sum(map(len, columns)))

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        draws = [part.expand(self.batch_shape).sample(sample_shape) for part in self.parts]
        return torch.cat(draws, -1)[..., torch.cat(list(self.columns)).argsort()]

    def log_prob(self, value: Tensor) -> Tensor:
        first, *others = (part.log_prob(value[..., columns]) for part, columns in zip(self.parts, self.columns))
        return sum(others, first)


class Undirected(_Row):
    """A normalised distribution that has no order in which to draw its cells, given as two functions.

    Args:
        score: the log probability of each row of a matrix.
        draw: a number of rows, given a generator.
    """

    def __init__(self, score: Callable[[Tensor], Tensor], draw: Callable[[int, Any], Tensor], width: int) -> None:
        self.score, self.draw = score, draw
        super().__init__((), width)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.score(value.reshape(-1, value.shape[-1])).reshape(value.shape[:-1])

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = self.shape(sample_shape)
        with torch.no_grad():
            return self.draw(shape[:-1].numel(), noise.generator_from_torch()).reshape(shape)


class FromOutputs(_Row):
    """The row whose parameters are a network's outputs, as ``heads`` reads them."""

    def __init__(self, heads: Any, outputs: Tensor, width: int) -> None:
        self.heads, self.outputs = heads, outputs
        super().__init__(outputs.shape[:-1], width)

    def log_prob(self, value: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(self.batch_shape, value.shape[:-1])
        return self.heads.log_prob(
            self.outputs.expand(*shape, -1), self.heads.read(value.expand(*shape, -1), self.outputs.dtype)
        )

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        with torch.no_grad():
            return self.heads.sample(self.outputs.expand(*self.shape(sample_shape)[:-1], -1))
