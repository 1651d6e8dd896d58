"""A user's story as a ``Family``. Its ``params`` are the values of the global sites."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from ppl_models.components.base import Params, Quantity
from ppl_models.distributions.gaps import unwrap
from ppl_models.inference.family import Family, check_possible, count, select, stack
from ppl_models.inference.user_code import UserCode
from ppl_models.kernels.chunks import split
from ppl_models.models.user.evaluation import Feature, Runner, for_each
from ppl_models.models.user.importance import Importance
from ppl_models.models.user.structure import Structure

_ROWS_WITH_PARTICLES = 1024  # rows whose proposals are fitted together
_PARTICLES_PER_DRAW = 200


def site_value(node: dict) -> Tensor:
    return node["value"][..., None]


def site_state(node: dict) -> Tensor:
    """An enumerated site's value, one-hot."""
    support = node["fn"].enumerate_support(expand=False)
    matches = node["value"][..., None] == support.reshape(len(support), *node["fn"].event_shape).movedim(0, -1)
    return matches & (node["value"][..., None] != 0) if node["fn"].event_dim else matches


def _expected_cells(node: dict) -> Tensor:
    """An observed site's conditional mean or, if it is categorical, its probabilities."""
    fn = node["fn"]
    base = getattr(fn, "base", unwrap(fn))
    if isinstance(base, Categorical):
        return base.probs
    if isinstance(base, Bernoulli):
        return torch.stack([1 - base.probs, base.probs], -1)
    try:
        mean = base.mean
    except NotImplementedError:
        mean = torch.tensor(torch.nan)
    if not mean.isfinite().all():
        raise ValueError(f"Site {node['name']!r} has no mean. Use impute with n_draws, or sample.")
    return (fn.conditioned(mean, node["value"]) if hasattr(fn, "conditioned") else mean)[..., None]


class UserStory(Family):
    def __init__(self, code: UserCode, structure: Structure, names: list, particles: int, device: torch.device) -> None:
        self.code, self.structure, self.names, self.particles, self.device = code, structure, names, particles, device
        self.runner = Runner(code.functions[0], structure)
        self.guide: Any = code.functions[1] if code.functions[1:] else None
        self.has_locals = bool(structure.named("local"))
        self.score_kind = "estimate" if self.has_locals else "exact"
        self.approximation: Params = {}  # the centre and spread of the guide that SVI built, if it built one

    @contextmanager
    def running(self, rng: np.random.Generator | None = None) -> Iterator[None]:
        with (
            self.code.running(rng or np.random.default_rng(0), self.device),
            torch.no_grad(),
            pyro.validation_enabled(False),
        ):
            yield

    def example(self) -> Tensor:
        """Rows that the model accepts."""
        return torch.tensor(
            [self.structure.filler] * (self.structure.block or 2), dtype=torch.float64, device=self.device
        )

    def model_parameters(self, params: Params) -> dict[str, dict]:
        """The model's ``pyro.param`` sites."""
        with self.running(), pyro.poutine.trace(param_only=True) as seen:
            self.runner.sites(self.example(), params)
            constraints = pyro.get_param_store()._constraints
            return {
                name: {"value": node["value"].detach().clone(), "support": constraints[name]}
                for name, node in seen.trace.nodes.items()
            }

    @cached_property
    def n_parameters(self) -> int:  # type: ignore[override]
        with self.running():
            nodes = self.runner.sites(self.example(), {})
        free = [(nodes[name]["fn"].support, nodes[name]["value"]) for name in self.structure.named("global")]
        free += [(node["support"], node["value"]) for node in self.model_parameters({}).values()]
        return sum(_free_size(support, value) for support, value in free)

    def chunks(self, n: int) -> list[slice]:
        return [slice(0, n)]  # stories run one at a time, and the runner bounds the memory

    def check_gaps(self, x: Tensor, forwards: bool = False) -> None:
        """A gap can be left out only if nothing else depends on it. ``forwards`` allows what is itself missing to."""
        structure, gaps = self.structure, x.isnan()
        if missing := [self.names[j] for j in structure.covariates if gaps[:, j].any()]:
            raise ValueError(
                f"No site observes the columns {missing[:8]} as they are, so the model cannot draw them or leave them "
                "out. Give their values (to sample, with given=), or pass them to obs= unchanged."
            )
        observed = structure.named("observed")
        for i, name in enumerate(observed):
            site, later = (
                structure.sites[name],
                [j for other in observed[i + 1 :] for j in structure.sites[other].cells],
            )
            unknown = gaps[:, site.cells].any(1)
            if (
                site.feeds
                and unknown.any()
                and not (forwards and name not in site.feeds and gaps[unknown][:, later].all())
            ):
                raise ValueError(
                    f"Site {name!r} has gaps, but the distribution of {site.feeds[0]!r} depends on its values, so they "
                    "cannot be summed out. Give those values, or drop those rows."
                )

    def _particles(self, params: Params, x: Tensor) -> Iterator[Importance]:
        guide = None if self.structure.fixed_rows else self.guide
        for part in split(len(x), math.ceil(len(x) / _ROWS_WITH_PARTICLES)):
            yield Importance(self.runner, guide, params, x[part], self.particles)

    def log_prob(self, params: Params, x: Tensor) -> Tensor:
        self.check_gaps(x := self.structure.widen(x))
        with self.running():
            if self.has_locals:
                scores = torch.cat([group.log_weights().logsumexp(0) for group in self._particles(params, x)])
            else:
                scores = self.runner.terms(x, params).rows
        return scores.masked_fill(x.isnan().all(1), 0.0)

    def expectations(self, params: Params, x: Tensor, features: Mapping[str, Feature]) -> Params:
        """Posterior expectations of functions of the local sites, given each row's observed cells."""
        self.check_gaps(x := self.structure.widen(x))
        with self.running():
            if not self.has_locals:
                scores, _, found = self.runner.terms(x, params, features)
                check_possible(scores)
                return found
            groups = [group.expectations(features) for group in self._particles(params, x)]
        return {name: torch.cat([group[name] for group in groups]) for name in features}

    def expected_cells(self, x: Tensor) -> dict[str, Feature]:
        sites = self.structure.sites
        return {
            name: _expected_cells for name in self.structure.named("observed") if x[:, sites[name].cells].isnan().any()
        }

    def write_cells(self, x: Tensor, expected: Params) -> Tensor:
        out = x.clone()
        for name, value in expected.items():
            point = value[..., 0] if value.shape[-1] == 1 else value.argmax(-1)
            out[:, self.structure.sites[name].cells] = point.reshape(len(x), -1).double()
        return out.where(x.isnan(), x)

    def impute(self, params: Params, x: Tensor) -> Tensor:
        self.check_gaps(wide := self.structure.widen(x))
        if not (features := self.expected_cells(wide)):
            return x
        return self.write_cells(wide, self.expectations(params, wide, features))[:, : x.shape[1]]

    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        self.check_gaps(wide := self.structure.widen(x), forwards=True)
        with self.running(rng):
            values = dict(params)
            if any(not wide[:, site.cells].isnan().all() for site in self.structure.sites.values()):
                if self.has_locals:
                    picks = [group.draw() for group in self._particles(params, wide)]
                    values |= {name: torch.cat([pick[name] for pick in picks]) for name in picks[0]}
                check_possible(self.runner.terms(wide, values).rows)
                values |= self.runner.posterior_states(wide, values)
            return self.runner.fill(wide, values)[:, : x.shape[1]]

    def simulate(self, params: Params, n: int, rng: np.random.Generator) -> Tensor:
        blank = torch.full((n, self.structure.width), torch.nan, dtype=torch.float64, device=self.device)
        return (self.draw_gaps(params, blank, rng) if n else blank).cpu()

    def denoise(self, params: Params, x: Tensor, noise: Tensor) -> Tensor:
        raise ValueError(
            "denoise needs a closed form, which a PyroModel lacks. Write the clean row into the story as a local site, "
            "and transform returns its expectation."
        )

    def quantities(self, params: Params) -> dict[str, Quantity]:
        out = {}
        for name, value in params.items():
            site = self.structure.sites.get(name, self.structure.derived.get(name))
            assert site is not None
            plate_at = {axis: plate for plate, axis in site.plates.items()}
            row = site.plates.get(self.structure.plate)
            axes = [axis for axis in range(-len(site.shape) - (row is not None), 0) if axis != row]
            labels = {
                plate_at.get(axis, f"{name}_dim_{i}"): range(size)
                for i, (axis, size) in enumerate(zip(axes, value.shape[value.dim() - len(axes) :]))
            }
            rows = {} if row is None else {"row": range(value.shape[-len(site.shape) - 1])}
            out[name] = Quantity(value, rows | labels)
        return out

    def prior_draws(self, n: int, x: Tensor, rng: np.random.Generator) -> Params:
        names = self.structure.named("global")
        with self.running(rng):
            return stack(
                [
                    {
                        name: node["value"]
                        for name, node in self.runner.sites(self.example(), {}).items()
                        if name in names
                    }
                    for _ in range(n)
                ]
            )

    def _globals(self, draws: Params, i: int | Tensor) -> Params:
        return {name: draws[name][i] for name in self.structure.named("global")}

    def log_likelihoods(self, draws: Params, x: Tensor, rows: Tensor) -> Tensor:
        n, x = count(draws), x[rows]
        if not self.structure.named("global"):
            return self.log_prob({}, x).cpu().repeat(n, 1)
        with self.running():
            if not self.has_locals:
                numbers = torch.arange(n, device=x.device)[:, None]

                def score(i: Tensor) -> Tensor:
                    return self.runner.terms(x, select(self._globals(draws, i), 0)).rows

                return for_each(score, numbers, x.numel()).cpu()
            scores = [
                torch.stack([group.log_evidence_at(self._globals(draws, i), _PARTICLES_PER_DRAW) for i in range(n)])
                for group in self._particles(self._globals(draws, 0), x)
            ]
        return torch.cat(scores, 1).cpu()

    def replicate(self, draws: Params, x: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        """Covariates keep their values. Local sites are drawn afresh, unless ``draws`` holds them."""
        blank, known = torch.full_like(x[rows], torch.nan), self.structure.covariates
        blank[:, known] = x[rows][:, known]
        latent = {
            name: draws[name][:, rows] if name in self.runner.per_row else draws[name]
            for name in draws
            if name in self.structure.sites
        }
        with self.running(rng):
            return torch.stack([self.runner.fill(blank, select(latent, i)) for i in range(count(draws))]).cpu()


def _free_size(support: Any, value: Tensor) -> int:
    try:
        return math.prod(torch.distributions.biject_to(support).inverse_shape(value.shape))
    except NotImplementedError:  # a triangular factor, or a positive definite matrix
        return value.numel() // value.shape[-1] * (value.shape[-1] + 1) // 2
