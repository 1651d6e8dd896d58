"""The models that ``auto_fit`` races: for each family that suits a table, a lattice of settings."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl_models.models.autoregressive.tables import MADE, NADE, RNADE
from ppl_models.models.composite.warping import Warp
from ppl_models.models.factor_mixture import FactorMixture
from ppl_models.models.linear.factors import FactorAnalysis
from ppl_models.models.mixture import LatentClass, Mixture
from ppl_models.models.networks.bayesian import BayesianNetwork
from ppl_models.models.neural.vae import VAE

_SIZES = (1, 2, 3, 5, 8, 12, 18, 28, 44, 70, 110, 170, 256)
_SHORT: dict[str, Any] = {"n_init": 1, "max_iter": 24, "tol": 0}  # stopping early is a regulariser, and keeps time
_MOST_FULL, _WIDE = 100, 30  # numeric columns
_NETWORK_STATES = 2**12
_NEURAL_ROWS = 300


class Candidate(NamedTuple):
    name: str
    build: Callable[[Callable[[], np.ndarray]], Any]  # given the means to get the latent columns' covariance
    bend: bool = True


class Lattice(NamedTuple):
    """A point is one position along each axis, and ``candidate`` takes their values."""

    candidate: Callable[..., Candidate]
    axes: Sequence[Sequence]
    starts: Sequence[tuple[int, ...]]

    def at(self, point: tuple[int, ...]) -> Candidate:
        return self.candidate(*(axis[i] for axis, i in zip(self.axes, point)))

    def neighbours(self, point: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for j, step in itertools.product(range(len(point)), (1, -1)):
            if 0 <= point[j] + step < len(self.axes[j]):
                yield (*point[:j], point[j] + step, *point[j + 1 :])


def _plain(name: str, model: Callable, bend: bool = True, **options: Any) -> Candidate:
    return Candidate(name + ", unbent" * (not bend), lambda _: model(**options), bend)


def _mixture(k: int, rows: int, share: float, bend: bool) -> Candidate:
    """The prior adds ``rows`` to each component, whose covariance is a ``share`` of the whole table's."""

    def build(covariance: Callable[[], np.ndarray]) -> Mixture:
        whole = covariance()
        prior = {"degrees_of_freedom": len(whole) + rows, "covariance": rows * share * whole}
        return Mixture(k, prior=prior, **_SHORT)

    return Candidate(f"Mixture({k}), {rows} prior rows at {share:g}" + ", unbent" * (not bend), build, bend)


def _classes(k: int, extra: float) -> Candidate:
    name = f"LatentClass({k}), {extra:g} prior counts"
    return _plain(name, partial(LatentClass, k, prior={"concentration": 1 + extra}), **_SHORT)


def lattices(warp: Warp, n: int) -> list[Lattice]:
    """The families that EM fits, with the most general first."""
    numbers, bends = warp.n_numbers, (True, False) if warp.n_bent else (True,)
    sizes, found = [k for k in _SIZES if k <= max(1, n // 8)], []
    factors = [q for q in _SIZES if q <= min(len(warp.columns) // 2, n // 8)]
    if 0 < numbers <= _MOST_FULL:
        rows = sorted({1, *(max(1, round(numbers * times)) for times in (0.25, 1, 4, 16))})
        start = (min(2, len(sizes) - 1), rows.index(numbers), 2, 0)
        found.append(Lattice(_mixture, [sizes, rows, (0.01, 0.04, 0.15, 0.5), bends], [(0, 0, 3, 0), start]))
    if numbers > _WIDE:
        found.append(
            Lattice(lambda k: _plain(f"Mixture({k}, 'diag')", partial(Mixture, k, "diag"), **_SHORT), [sizes], [(0,)])
        )
    if not warp.misfit(LatentClass()):
        found.append(Lattice(_classes, [sizes, (0.03, 0.15, 0.6, 2.5)], [(0, 2), (min(2, len(sizes) - 1), 1)]))
        if len(warp.columns) > 1 and sum(warp.sizes) <= _NETWORK_STATES:
            network = partial(BayesianNetwork, max_iter=8, tol=0)
            found.append(Lattice(lambda: _plain("BayesianNetwork", network), [], [()]))
    if numbers and factors and not warp.misfit(FactorAnalysis()):

        def factor_model(k: int, q: int, bend: bool) -> Candidate:
            if k == 1:
                return _plain(f"FactorAnalysis({q})", partial(FactorAnalysis, q, max_iter=50, tol=1e-3), bend)
            return _plain(f"FactorMixture({k}, {q})", partial(FactorMixture, k, q), bend, **_SHORT)

        axes = [sizes if numbers > _WIDE else sizes[:1], factors, bends]
        found.append(Lattice(factor_model, axes, [(0, min(2, len(factors) - 1), 0)]))
    return found


def networks(warp: Warp, n: int, has_gaps: bool) -> list[Candidate]:
    """The neural families, with the most promising first. Those for tables with numbers take gaps in one pass."""
    if n < _NEURAL_ROWS or len(warp.columns) < 5:
        return []
    vae = _plain("VAE", VAE, n_importance_samples=200)
    agnostic: dict[str, Any] = {"ordering": "agnostic", "n_orderings": 4, "hidden": [128, 128]}
    if warp.misfit(NADE()):
        return [_plain("RNADE", RNADE, n_components=5, **agnostic)] if len(warp.columns) <= 64 else [vae]
    if has_gaps or warp.n_numbers:
        return [_plain("NADE", NADE, **agnostic), *[vae] * (not warp.n_numbers)]
    return [_plain("NADE", NADE, n_particles=64), _plain("MADE", MADE, n_particles=64), vae]
