"""Integrating out continuous local sites by importance sampling.

Each row has its own proposal, but all rows share the underlying random numbers. So a row's result depends neither on
the other rows nor on the call.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.distributions import Normal, biject_to, constraints

from ppl_models.components.base import Params
from ppl_models.distributions.gaps import unwrap
from ppl_models.inference.space import FreeSpace
from ppl_models.kernels.chunks import split
from ppl_models.models.user.evaluation import CHUNK_ROWS, Feature, Runner, for_each
from ppl_models.models.user.handlers import Choose, InOrder

_STEPS, _PAIRS = 150, 2
_MOST_CORRELATED = 16
_TAIL = 8  # degrees of freedom of the proposal, whose tails must be heavier than the posterior's


class Proposal(NamedTuple):
    centre: Tensor  # (rows, L)
    factor: Tensor  # (rows, L, L), lower triangular; or (rows, L) for its diagonal

    def place(self, white: Tensor) -> Tensor:
        """(S, rows or 1, L) standard numbers as (S, rows, L) free vectors."""
        return self.centre + (
            self.factor * white if self.factor.dim() == 2 else (self.factor @ white[..., None])[..., 0]
        )

    @property
    def log_volume(self) -> Tensor:
        return (self.factor if self.factor.dim() == 2 else self.factor.diagonal(dim1=1, dim2=2)).log().sum(-1)

    def log_prob(self, free: Tensor) -> Tensor:
        offset, size = free - self.centre, self.centre.shape[1]
        if self.factor.dim() == 2:
            white = offset / self.factor
        else:
            white = torch.linalg.solve_triangular(self.factor, offset[..., None], upper=False)[..., 0]
        constant = math.lgamma((_TAIL + size) / 2) - math.lgamma(_TAIL / 2) - size / 2 * math.log(_TAIL * math.pi)
        return constant - (_TAIL + size) / 2 * (white.square().sum(-1) / _TAIL).log1p() - self.log_volume


def _standard_t(n: int, size: int) -> Tensor:
    """Evenly spread draws from the multivariate t distribution, shape (n, 1, size)."""
    points = stats.qmc.LatinHypercube(size + 1, seed=0).random(n)
    return torch.from_numpy(stats.norm.ppf(points[:, 1:]) / np.sqrt(stats.chi2.ppf(points[:, :1], _TAIL) / _TAIL))[
        :, None
    ]


class Importance:
    """Proposals, and weighted particles, for the rows ``x`` with the global sites at ``values``."""

    def __init__(self, runner: Runner, guide: Callable | None, values: Params, x: Tensor, particles: int) -> None:
        self.runner, self.structure, self.values, self.x = runner, runner.structure, values, x
        self.names = self.structure.named("local")
        self.proposal = self._first_guess(guide)
        self.white = _standard_t(particles, self.space.size).to(x.device)

    def _first_guess(self, guide: Callable | None) -> Proposal:
        """The guide's Gaussian for rows that it saw whole; otherwise one fitted to the row, starting from the prior."""
        prior = self._moments(lambda rows, own: self.runner.bound(rows, own, enumerated=False)())
        guessed = guide and self._moments(
            lambda rows, _: InOrder(self.structure.plate)(guide)(*self.structure.arguments(rows)), normal=True
        )
        proposal = guessed or prior
        assert proposal is not None
        poor = self.x.isnan().any(1) if guessed else torch.ones(len(self.x), dtype=torch.bool, device=self.x.device)
        factor = torch.diag_embed(proposal.factor) if self.space.size <= _MOST_CORRELATED else proposal.factor.clone()
        centre = proposal.centre.clone()
        if poor.any():
            centre[poor], factor[poor] = self._refine(
                self.x[poor], Proposal(proposal.centre[poor], proposal.factor[poor])
            )
        return Proposal(centre, factor)

    def _moments(self, run: Callable[[Tensor, Params], object], normal: bool = False) -> Proposal | None:
        """Each row's centre and scale in the free space, from a run in which every site takes a central value."""
        found: dict[str, list] = {name: [] for name in self.names}
        supports, usable = {}, True

        def central(msg: dict) -> Tensor | None:
            nonlocal usable
            fn, name = msg["fn"], msg["name"]
            if name not in self.names:
                return self.values.get(name, fn.mode if fn.has_enumerate_support else None)
            supports[name], base = fn.support, unwrap(fn)
            transform, example = biject_to(fn.support), fn.sample()
            gaussian = isinstance(base, Normal | torch.distributions.MultivariateNormal) and base.support in (
                constraints.real,
                constraints.real_vector,
            )
            usable &= gaussian or not normal
            centre = base.loc.expand_as(example) if gaussian else torch.zeros_like(transform.inv(example))
            scale = base.stddev.expand_as(example) if gaussian else torch.ones_like(centre)
            found[name].append(
                [self.structure.rows_first(name, value)[:count] for value in (transform(centre), centre, scale)]
            )
            return transform(centre)

        for part, rows, own in self.runner.blocks(self.x, self.values):
            count = part.stop - part.start
            with Choose(central):
                run(rows, own)
        if not usable:
            return None
        if not normal:
            self.space = FreeSpace(supports, {name: pieces[0][0][0] for name, pieces in found.items()})
        centre, scale = (
            torch.cat(
                [torch.cat([piece[i] for piece in pieces]).reshape(len(self.x), -1) for pieces in found.values()], 1
            )
            for i in (1, 2)
        )
        return Proposal(centre.detach().double(), scale.detach().double())

    def _at(self, x: Tensor, free: Tensor, features: Mapping[str, Feature] | None = None) -> tuple[Tensor, Params]:
        """The log joint of (S, rows, L) free vectors. The rows are repeated, so the model need not broadcast."""
        if self.structure.block and not features and len(free) > 1:  # repeats would each need a run of their own
            return for_each(lambda one: self._at(x, one[None])[0][0], free, x.numel()), {}
        sites, log_jacobian = self.space.constrain(free.flatten(0, 1))
        terms = self.runner.terms(x.repeat(len(free), 1), self.values | sites, features)
        expectations = {name: value.unflatten(0, free.shape[:2]) for name, value in terms.features.items()}
        return (terms.rows + log_jacobian).reshape(free.shape[:2]), expectations

    def _refine(self, x: Tensor, start: Proposal) -> Proposal:
        """Maximise each row's ELBO. Adam treats every number on its own, so the rows do not interact."""
        size, rng = self.space.size, np.random.default_rng(0)
        shift, log_scale = (torch.zeros_like(start.centre, requires_grad=True) for _ in range(2))
        mixing = start.centre.new_zeros(len(x), *[size * (size <= _MOST_CORRELATED)] * 2, requires_grad=True)

        def current() -> Proposal:
            scale = start.factor * log_scale.exp()
            factor = scale[..., None] * (torch.eye(size).to(x) + mixing.tril(-1)) if mixing.numel() else scale
            return Proposal(start.centre + start.factor * shift, factor)

        leaves = [shift, log_scale, mixing][: 2 + bool(mixing.numel())]
        optimiser = torch.optim.Adam(leaves, betas=(0.8, 0.9), fused=True)
        with torch.enable_grad():
            for step in range(_STEPS):
                optimiser.param_groups[0]["lr"] = 0.4 * 0.01 ** (step / _STEPS)
                white, proposal = torch.from_numpy(rng.standard_normal((_PAIRS, 1, size))).to(x), current()
                elbo = self._at(x, proposal.place(torch.cat([white, -white])))[0].mean(0) + proposal.log_volume
                for leaf, slope in zip(leaves, torch.autograd.grad(-elbo.sum(), leaves)):
                    leaf.grad = slope.nan_to_num(0.0, 0.0, 0.0)
                optimiser.step()
        return Proposal(*(part.detach() for part in current()))

    def _groups(self) -> Iterator[tuple[slice, Tensor]]:
        for group in split(
            len(self.white),
            math.ceil(len(self.white) * len(self.x) / min(CHUNK_ROWS // 4, max(self.runner.most_rows, 1024))),
        ):
            yield group, self.proposal.place(self.white[group])

    def log_weights(self) -> Tensor:
        """Shape (S, rows). Their exponentials add up to an estimate of each row's likelihood."""
        weights = torch.cat([self._at(self.x, free)[0] - self.proposal.log_prob(free) for _, free in self._groups()])
        return weights.nan_to_num(-math.inf, neginf=-math.inf) - math.log(len(self.white))

    def expectations(self, features: Mapping[str, Feature]) -> Params:
        shares, totals = self.log_weights().softmax(0), dict.fromkeys(features, torch.zeros(()))
        for group, free in self._groups():
            for name, value in self._at(self.x, free, features)[1].items():
                totals[name] = totals[name] + torch.einsum("sn,sn...->n...", shares[group], value.nan_to_num())
        return totals

    def draw(self) -> Params:
        """One particle for each row, picked by weight."""
        picks = torch.multinomial(self.log_weights().softmax(0).T, 1)[:, 0]
        return self.space.constrain(self.proposal.place(self.white[picks, 0][None])[0])[0]

    def log_evidence_at(self, values: Params, particles: int) -> Tensor:
        """Each row's log-likelihood under other global values. Half the particles come from their prior."""
        self.values, own = values, self.proposal.place(self.white[: particles // 2])

        def from_prior(x: Tensor) -> Tensor:
            drawn = self.runner.prior_locals(x, values).items()
            return torch.cat([self.space.transforms[name].inv(z).reshape(len(x), -1) for name, z in drawn], -1)

        if self.structure.block:
            others = for_each(lambda _: from_prior(self.x), own, self.x.numel())
        else:
            others = from_prior(self.x.repeat(len(own), 1)).reshape(own.shape)
        free = torch.cat([others.double(), own])
        unseen = torch.full_like(self.x, torch.nan)
        unseen[:, self.structure.covariates] = self.x[:, self.structure.covariates]
        mixed = torch.logaddexp(self._at(unseen, free)[0], self.proposal.log_prob(free))
        return (self._at(self.x, free)[0] - mixed).nan_to_num(-math.inf).logsumexp(0) - math.log(particles // 2)
