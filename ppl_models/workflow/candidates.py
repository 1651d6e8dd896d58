"""The models that ``auto_fit`` races: for each family that suits a table, a lattice of settings."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

import ppl_models
from ppl_models.components.base import require
from ppl_models.models.autoregressive.tables import MADE, NADE, RNADE
from ppl_models.models.composite.base import check_member
from ppl_models.models.composite.warping import Warp
from ppl_models.models.factor_mixture import FactorMixture
from ppl_models.models.linear.factors import FactorAnalysis
from ppl_models.models.mixture import LatentClass, Mixture
from ppl_models.models.networks.bayesian import BayesianNetwork
from ppl_models.models.neural.vae import VAE

_SIZES = (1, 2, 3, 5, 8, 12, 18, 28, 44, 70, 110)
_SHORT: dict[str, Any] = {"n_init": 1, "max_iter": 24, "tol": 0}  # stopping early is a regulariser, and keeps time
_MOST_FULL, _WIDE = 100, 30  # numeric columns
_NETWORK_STATES = 2**12
_NEURAL_ROWS, _NEURAL_ROWS_OF_NUMBERS = 300, 800
_MOST_GROUPS = 256
_NOT_OF_TABLES = (
    "AR",
    "Blend",
    "ConditionalDensity",
    "EnergyModel",
    "HMM",
    "MarkovChain",
    "PixelRNN",
    "PyroModel",
    "Warped",
)


class Candidate(NamedTuple):
    name: str
    build: Callable[[Callable[[], np.ndarray]], Any]  # given the means to get the latent columns' covariance
    bend: bool = True
    signs: bool = False
    by: int | None = None  # the column whose values label the components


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


def _mixture(k: int, rows: int, share: float, bend: bool, signs: bool) -> Candidate:
    """The prior adds ``rows`` to each component, which holds a ``share`` of the covariance. The means hold the rest."""
    rows, share = (1, 0.5) if k == 1 else (rows, share)

    def build(covariance: Callable[[], np.ndarray]) -> Mixture:
        whole = covariance()
        prior = {"degrees_of_freedom": len(whole) + rows, "covariance": rows * share * whole}
        return Mixture(
            k,
            prior=prior | {"mean_precision": share / (1 - share)},
            n_init=1,
            max_iter=10 if share > 0.3 and k > 8 else 24,
            tol=0,
        )

    return Candidate(
        f"Mixture({k}), {rows} prior rows at {share:g}" + ", unbent" * (not bend) + ", signs" * signs,
        build,
        bend,
        signs,
    )


def _grouped(name: Any, j: int, k: int, *settings: Any) -> Candidate:
    """One component for each value of a column, as suits repeated measurements."""
    plain = _mixture(k, *settings)
    return plain._replace(name=plain.name.replace(")", f") by {name}", 1), by=j)


def _groupings(x: np.ndarray, warp: Warp) -> list[tuple[int, int]]:
    """The columns whose values explain most of the numbers' variance, and how many values each has."""
    numbers = pd.DataFrame(x[:, [not column.categories for column in warp.columns]][:, :_WIDE]).rank(pct=True)
    found = []
    for j, column in enumerate(warp.columns[:_MOST_FULL]):
        if column.kind != "real" and 1 < (k := pd.Series(x[:, j]).nunique()) <= min(len(x) / 15, _MOST_GROUPS):
            others = numbers.loc[:, numbers.groupby(x[:, j]).var().max() > 0]
            found.append((1 - (others.groupby(x[:, j]).var().mean() / others.var()).mean(), j, k))
    return [(j, k) for explained, j, k in sorted(found, reverse=True)[:2] if explained > 0.1]


def _classes(k: int, extra: float) -> Candidate:
    name = f"LatentClass({k}), {extra:g} prior counts"
    return _plain(name, partial(LatentClass, k, prior={"concentration": 1 + extra}), **_SHORT)


def lattices(warp: Warp, x: np.ndarray) -> list[Lattice]:
    """The families that EM fits, with the most general first."""
    n, numbers, bends = len(x), warp.n_numbers, (True, False) if warp.n_bent else (True,)
    sizes, found = [k for k in _SIZES if k <= max(1, n // 8)], []
    factors = [q for q in _SIZES if q <= min(len(warp.columns) // 2, n // 8)]
    if 0 < numbers <= _MOST_FULL:
        rows = sorted({1, *(max(1, round(numbers * times)) for times in (0.25, 1, 4, 16))})
        start = (min(2, len(sizes) - 1), rows.index(numbers), 3, 0, 0)
        signs = (False, True)[: 1 + (0 < sum(column.kind == "binary" for column in warp.columns) <= _WIDE)]
        many = sum(k <= n / 50 for k in sizes[1:9])  # broad components that overlap, whose blend is smooth
        axes: list[Sequence] = [sizes, rows, (0.003, 0.01, 0.04, 0.15, 0.5), bends, signs]
        found.append(Lattice(_mixture, axes, [(0, 0, 4, 0, len(signs) - 1), start, (many, start[1], 4, 0, 0)]))
        for j, k in _groupings(x, warp):
            found.append(Lattice(partial(_grouped, warp.columns[j].name, j, k), axes[1:], [(1, 2, 0, 0)]))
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

        axes = [sizes, factors, bends]
        found.append(Lattice(factor_model, axes, [(0, min(2, len(factors) - 1), 0)]))
    return found


def only(model: Any, warp: Warp, x: np.ndarray, has_gaps: bool) -> tuple[list[Lattice], list[Candidate]]:
    """The lattices and networks for one family, given by name, or for one estimator as it is."""
    if is_named := isinstance(model, str):
        names = {name.lower(): name for name in ppl_models.__all__ if hasattr(getattr(ppl_models, name), "denoise")}
        names = {key: name for key, name in names.items() if name not in _NOT_OF_TABLES}
        if (name := names.get(re.sub("[-_ ]", "", model.lower()))) is None:
            raise ValueError(f"There is no model {model!r}. Choose from {', '.join(names.values())}.")
        model = getattr(ppl_models, name)()
    check_member(model, "model")
    require(not (misfit := warp.misfit(model)), misfit)

    def is_ours(candidate: Candidate) -> bool:
        return is_named and type(candidate.build(partial(np.eye, 1))) is type(model)

    family: Any = type(model)
    name, plain = family.__name__, partial(clone, model)
    if hasattr(model, "time_limit"):
        return [], [*filter(is_ours, networks(warp, math.inf, has_gaps))] or [_plain(name, plain)]
    if found := [lattice for lattice in lattices(warp, x) if is_ours(lattice.at(lattice.starts[0]))]:
        return found, []
    if not is_named or not hasattr(model, "n_components"):
        return [Lattice(lambda: _plain(name, plain), [], [()])], []
    return [Lattice(lambda k: _plain(f"{name}({k})", partial(family, k)), [_SIZES], [(0,)])], []


def networks(warp: Warp, n: float, has_gaps: bool) -> list[Candidate]:
    """The neural families, with the most promising first. Those for tables with numbers take gaps in one pass."""
    if n < (_NEURAL_ROWS_OF_NUMBERS if warp.n_numbers else _NEURAL_ROWS) or len(warp.columns) < 5:
        return []
    vae = _plain("VAE", VAE, n_importance_samples=200)
    agnostic: dict[str, Any] = {"ordering": "agnostic", "n_orderings": 4, "hidden": [128, 128]}
    if warp.misfit(NADE()):
        return [_plain("RNADE", RNADE, n_components=5, **agnostic)] if len(warp.columns) <= 64 else [vae]
    if has_gaps or warp.n_numbers:
        return [_plain("NADE", NADE, **agnostic), *[vae] * (not warp.n_numbers)]
    return [_plain("NADE", NADE, n_particles=64), _plain("MADE", MADE, n_particles=64), vae]
