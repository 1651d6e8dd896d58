"""Any model of a table, made to respect its columns' skew, bounds and rounding."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import qmc
from sklearn.base import clone
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from ppl_models.components.base import Params, Quantity, require
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.saving import Estimator, group
from ppl_models.estimator.story import StoryEstimator
from ppl_models.estimator.verbs import Classifies
from ppl_models.inference.family import Draws, Family, Fit, Settings, check_possible, count, select
from ppl_models.inference.runtime import isolated
from ppl_models.inference.sampling import Request
from ppl_models.io.schema import Schema
from ppl_models.io.tables import as_table
from ppl_models.kernels.chunks import chunks
from ppl_models.kernels.mixing import pick
from ppl_models.kernels.noise import uniform
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.spread import Spread
from ppl_models.models.composite.base import (
    Part,
    StandIn,
    averaged,
    check_member,
    dump_member,
    fit_cells,
    restore_member,
)
from ppl_models.models.composite.warping import Warp, type_columns
from ppl_models.models.states import count_rows

_INHERITED = ("random_state", "progress")  # options of the member that may have come from the warped model
_LEAST_SPREAD_ROWS = 2**15  # that repeated rows may be spread over


class WarpedFamily(Family):
    def story(self, inner: Callable, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Tensor:
        """The inner story draws a latent row, which is bent, rounded and held within the bounds.

        An observed row does not say where within its cells the latent one lay, so that is drawn.
        """
        if x is None:
            return pyro.deterministic("row", self.warp.to_data(inner(n=count_rows(x, n))), event_dim=1)
        latent, log_weights = self.warp.to_latent(x, self.places(x))
        pyro.factor("row", log_weights.sum())
        inner(latent)
        return x

    def guide(self, inner: Callable, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Any:
        return inner(n=n) if x is None else inner(self.warp.to_latent(x, self.places(x))[0])

    @staticmethod
    def places(x: Tensor) -> Tensor:
        return pyro.sample("places", dist.Uniform(torch.zeros_like(x), 1.0).to_event(2)).clamp(1e-12, 1 - 1e-12)

    def __init__(self, member: Any, warp: Warp, n_points: int | None) -> None:
        self.member, self.inner, self.warp, self.grid = member, member.family_, warp, warp.grid
        self.n_parameters, self.has_costly_scores = self.inner.n_parameters + warp.n_parameters, True
        n_points = n_points or (1 if not warp.n_spread else 4 if warp.n_spread == 1 else 8 if warp.n_spread < 4 else 16)
        self.score_kind = "estimate" if warp.n_spread else self.inner.score_kind
        # Mirrored pairs of evenly spread points, the same for every row.
        half = qmc.LatinHypercube(len(warp.columns), scramble=False, seed=0).random(max(1, n_points // 2))
        flips = np.random.default_rng(0).random(half.shape) < 0.5
        half = np.where(flips, half / 2, 1 - half / 2)
        points = np.concatenate([half, 1 - half]) if n_points > 1 else np.full_like(half, 0.5)
        self.points = torch.from_numpy(points).to(warp.grid.low)
        self.draws_for_a_mean = max(self.inner.draws_for_a_mean, 24 if warp.n_parameters or warp.n_spread else 1)
        self.stand_in: StandIn | None = None

    @property
    def has_cheap_gaps(self) -> bool:
        return self.inner.has_cheap_gaps

    def chunks(self, n: int) -> list[slice]:
        own = chunks(n, len(self.points) * max(len(self.warp.columns), getattr(self.inner, "row_width", 1)))
        return own if len(own) > 1 else self.inner.chunks(n)

    def simulate(self, params: Params, n: int, rng: np.random.Generator) -> Tensor:
        with isolated(rng, self.points.device):
            return self.story(lambda n: self.inner.simulate(params, n, rng).to(self.points), n=n).cpu()

    def _weighed(self, score: anomaly.Scorer, x: Tensor) -> tuple[Tensor, Tensor]:
        """Latent rows (N, points, D) that give ``x``, and their log weights, whose mean is its density."""
        latent, log_weights = self.warp.to_latent(x[:, None], self.points)
        return latent, log_weights + score(latent.flatten(end_dim=1)).to(x).reshape(log_weights.shape)

    def score_with(self, score: anomaly.Scorer, x: Tensor) -> Tensor:
        scores = self._weighed(score, x)[1].logsumexp(1) - math.log(len(self.points))
        return scores.where(~x.isnan().all(1), 0.0)

    def log_prob(self, params: Params, x: Tensor) -> Tensor:
        return self.score_with(partial(self.inner.log_prob, params), x)

    def latent_rows(self, params: Params, x: Tensor, copies: int, rng: np.random.Generator) -> Tensor:
        """Draws of the latent values behind the observed cells, shape (N, copies, D)."""
        if len(self.points) == 1:
            return self.warp.to_latent(x[:, None], self.points)[0].expand(-1, copies, -1)
        latent, log_weights = self._weighed(partial(self.inner.log_prob, params), x)
        check_possible(log_weights.amax(1))
        evenly = (torch.arange(copies).to(x)[:, None] + uniform((len(x),), x, rng)) / copies
        return latent.take_along_dim(pick(log_weights.softmax(1), evenly).T[..., None], 1)

    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        latent = self.inner.draw_gaps(params, self.latent_rows(params, x, 1, rng)[:, 0].contiguous(), rng)
        return self.warp.to_data(latent).where(x.isnan(), x)

    def gap_draws(self, params: Params, x: Tensor, copies: int, rng: np.random.Generator) -> Tensor:
        starts = math.gcd(copies, 4 if self.warp.n_spread > 3 else 2, len(self.points))
        latent = self.latent_rows(params, x, starts, rng).flatten(end_dim=1)
        drawn = self.inner.gap_draws(params, latent, copies // starts, rng).reshape(len(x), copies, -1)
        return self.warp.fill(x, drawn)

    def impute(self, params: Params, x: Tensor) -> Tensor:
        return averaged([Part(self, params)], x.new_ones(1, len(x)), x, self.warp.columns, self.grid)

    def denoise(self, params: Params, x: Tensor, noise: Tensor) -> Tensor:
        self.stand_in = self.stand_in or StandIn(Part(self, params), self.warp.columns, x.device)
        return self.stand_in.denoise(x, noise, self.grid)

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return self.inner.quantities(params)

    def prior_draws(self, n: int, x: Tensor, rng: np.random.Generator) -> Params:
        return self.inner.prior_draws(n, self.warp.to_latent(x, self.points[0])[0], rng)

    def log_likelihoods(self, draws: Params, x: Tensor, rows: Tensor) -> Tensor:
        total = torch.full((count(draws), len(rows)), -math.inf, dtype=torch.float64)
        for point in self.points:
            latent, log_weights = self.warp.to_latent(x[rows], point)
            found = self.inner.log_likelihoods(draws, latent, torch.arange(len(rows)))
            total = total.logaddexp(found + log_weights.cpu())
        return total - math.log(len(self.points))

    def replicate(self, draws: Params, x: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        if not self.inner.quantities(select(draws, 0)):  # a network's weights are not drawn
            return self.simulate(select(draws, 0), len(rows), rng)[None]
        return self.warp.to_data(self.inner.replicate(draws, x, rows, rng).to(x)).cpu()


def _inner_has(verb: str) -> Callable[[Any], bool]:
    return lambda self: hasattr(self.model, verb)


class Warped(Estimator, Classifies):
    """A model whose samples and imputations are values that could occur. ``docs/workflow.md`` gives the rules.

    ``model`` is fitted to unbounded, roughly normal latent values, and ``member_`` holds that fit. The story::

        z[i]    ~ model
        x[i, j] = clip(round(origin[j] + reach[j] * sinh(z[i, j])), low[j], high[j])

    Scores are in the data's units, and are probabilities for whole numbers. Where rounding is coarse they are estimates
    from ``n_points`` latent rows. Imputations average draws, and ``denoise`` is approximate.

    >>> import ppl_models as ppl
    >>> model = Warped(ppl.Gaussian(), random_state=0).fit(pd.DataFrame({"children": [0, 0, 1, 0, 2, 5, 1, 3] * 5}))
    >>> drawn = model.sample(1000)["children"]
    >>> int(drawn.min()), drawn.dtype.name
    (0, 'int64')
    """

    _kinds = ("real", "integer", "count", "categorical", "binary")

    _uses_y = True
    family_: WarpedFamily

    def __init__(
        self,
        model: Any = None,
        *,
        bounds: Any = None,
        bend: bool = True,
        signs: bool = False,
        n_points: int | None = None,
        column_types: Any = None,
        random_state: Any = None,
        device: Any = "cpu",
        progress: bool = True,
    ) -> None:
        self.model, self.bounds, self.bend, self.signs, self.n_points = model, bounds, bend, signs, n_points
        self.column_types, self.random_state, self.device, self.progress = column_types, random_state, device, progress

    def _detect(self, given: Given) -> Schema:
        return type_columns(given.table, self.column_types, given.weights, "Warped")

    @property
    def _takes_partitions(self) -> bool:  # type: ignore[override]
        return getattr(self.model, "_takes_partitions", False) and self.model.method != "svi"

    def _family_of(self, member: Any, warp: Warp) -> WarpedFamily:
        n_points = None if self.n_points is None else checks.whole_number(self.n_points, "n_points")
        require((n_points or 1) <= 1024, "n_points may be at most 1,024.")
        return WarpedFamily(member, warp, n_points)

    def _spread(self, warp: Warp, rows: Rows, rng: np.random.Generator) -> Rows:
        """Latent rows to fit. Each repeat of a row gets its own place within the cells."""
        if isinstance(rows.x, Spread):  # a partition gets the same places on every pass
            seed = int(rng.integers(2**62))
            return rows._replace(x=rows.x.mapped(lambda i, x: warp.scattered(x, np.random.default_rng([seed, i]))))
        if warp.n_spread and not rows.is_unweighted:
            copies = (rows.weights * min(1.0, max(4 * rows.n, _LEAST_SPREAD_ROWS) / rows.total)).ceil().long()
            rows = rows._replace(weights=rows.weights / copies).take(torch.repeat_interleave(copies))
        return rows._replace(x=warp.scattered(rows.x, rng))

    def _learn(
        self, given: Given, schema: Schema, x: Tensor, settings: Settings, rng: np.random.Generator, warp: Any = None
    ) -> tuple[Learned, Rows]:
        check_member(self.model, "model")
        require(not isinstance(self.model, Warped) and hasattr(self.model, "prior"), "model is already warped.")
        require(isinstance(self.bounds, Mapping | None), "bounds must be a dict from a column to (low, high).")
        device, member = checks.usable_device(self.device), clone(self.model)
        labels, names = None, pd.Index([])
        if given.y is not None and member._uses_y:
            codes, names = pd.factorize(given.y.series(0))
            labels = torch.from_numpy(np.where(codes < 0, np.nan, codes))
        seen = rows = given.rows(x, labels).merged()
        if warp is None and isinstance(x, Spread):  # the survey has the extremes, but not in their true proportions
            seen = rows.pilot().joined(Rows(self._encoded(given, schema), torch.zeros(given.table.n).double()))
        warp = (warp or Warp.fitted(schema, seen, self.bounds or {}, self.bend)).serving(member, device, self.signs)
        member.set_params(device=self.device, progress=self.progress and member.progress)
        if member.random_state is None:
            member.set_params(random_state=int(rng.integers(2**31)))
        latent = self._spread(warp, rows := rows.to(device), rng).to("cpu")
        y = None if latent.labels is None else pd.Series(names).reindex(latent.labels.nan_to_num(-1).long().numpy())
        fit_cells(member, warp.latent_schema, latent.x, None if latent.is_unweighted else latent.weights.numpy(), y)
        fit = Fit(member.params_, member.history_, True)
        return Learned(
            self._family_of(member, warp), fit, {name: getattr(self.model, name) for name in _INHERITED}
        ), rows

    def _adopt(self, schema: Schema, learned: Learned, rng: np.random.Generator) -> None:
        super()._adopt(schema, learned, rng)
        self.params_, self.converged_ = self.member_.params_, self.member_.converged_

    def _warn_unless_converged(self, settings: Settings) -> None:
        """The member has warned."""

    def _keep_for_calibration(self, rows: Rows, given: Tensor) -> None:
        """The member knows which rows it has held out."""
        (latent, plenty), self.member_._calibration_rows = self.member_._calibration_rows, None
        self._calibration_rows = latent._replace(x=self.family_.warp.to_data(latent.x)), plenty
        self._attributes["held_out"] = self.member_._attributes.get("held_out", True)

    def _refitted(self, rows: Rows, rng: np.random.Generator, afresh: bool) -> anomaly.Scorer:
        score = self.member_._refitted(self._spread(self.family_.warp, rows, rng), rng, afresh)
        return lambda x: self._by_chunk(x, (), lambda cells, _: self.family_.score_with(score, cells))

    @property
    def _has_bic(self) -> bool:
        return super()._has_bic and self.member_._has_bic

    @property
    def member_(self) -> Any:
        """The fitted ``model``. Its numeric columns are in latent units."""
        self._check_fitted()
        return self.family_.member

    @property
    def columns_(self) -> pd.DataFrame:
        """For each numeric column: its bounds, the step between its possible values, and whether it was bent."""
        self._check_fitted()
        return self.family_.warp.describe()

    @property
    def model_(self) -> Callable:
        """The Pyro story: ``model_(x)`` observes rows, and ``model_(n=10)`` simulates them at the site ``row``."""
        return partial(self.family_.story, self.member_.model_)

    @property
    def guide_(self) -> Callable:
        """The member's guide, on latent rows that are drawn within the observed cells."""
        return partial(self.family_.guide, self.member_.guide_)

    def _latent(self, X: Any) -> Any:
        table, _, x = self._read(X)
        warp = self.family_.warp
        latent = warp.to_latent(x.to(self._device), warp.middle)[0].cpu()
        return table, warp.latent_schema.decode(latent.nan_to_num()).mask(latent.isnan().numpy())

    @available_if(_inner_has("transform"))
    def transform(self, X: Any) -> Any:
        """The member's code for the middle of each row's cells."""
        table, latent = self._latent(X)
        return table.beside(self.member_.transform(latent).to_numpy(), list(self.get_feature_names_out()))

    @available_if(_inner_has("transform"))
    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of ``transform``."""
        return self.member_.get_feature_names_out()

    @available_if(_inner_has("inverse_transform"))
    def inverse_transform(self, Z: Any) -> Any:
        """The possible row at the middle of what each code gives."""
        latent = self.member_.to_tensor(self.member_.inverse_transform(Z))
        return self._decoded(self.family_.warp.to_data(latent).cpu(), as_table(Z))

    def predict_proba(self, X: Any, target: Any = None) -> Any:
        """Each component's probability, if the member is a mixture; with ``target``, that column's categories'."""
        if target is not None or not hasattr(self.member_, "classes_"):
            return super().predict_proba(X, target)
        table, latent = self._latent(X)
        return table.beside(self.member_.predict_proba(latent).to_numpy(), list(self.member_.classes_))

    def predict(self, X: Any, target: Any = None) -> Any:
        """Each row's most probable component; with ``target``, that column's most probable category."""
        if target is not None or not hasattr(self.member_, "classes_"):
            return super().predict(X, target)
        table, latent = self._latent(X)
        return table.beside(self.member_.predict(latent).to_numpy(), "component")

    def _state_labels(self) -> Sequence | None:
        return self.member_._state_labels()

    def summary(self) -> pd.DataFrame:
        """The member's summary, whose numbers are in latent units, under each ``median`` in the data's own."""
        summary, warp = self.member_.summary(), self.family_.warp
        if "means" not in summary.index.get_level_values(0):
            return summary
        columns, means = warp.is_latent.nonzero(), summary.loc[["means"]]
        medians = warp.to_data(torch.tensor(means.to_numpy(), device=self._device), columns).cpu().numpy()
        return pd.concat(
            [pd.DataFrame(medians, means.rename({"means": "median"}, level=0).index, means.columns), summary]
        )

    def _example(self) -> AbstractContextManager[Callable[[], Any]]:
        return self.member_._example()

    def graph(self) -> Any:
        """Draw the member's story, whose rows are the latent ones."""
        return self.member_.graph()

    def _most_scored(self, n_rows: int) -> int:
        return super()._most_scored(n_rows) // len(self.family_.points)

    def _draws(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> Draws:
        """Given one draw of the latent rows, so it leaves out a little of the doubt that rounding adds."""
        require(
            isinstance(self.member_, StoryEstimator),
            f"{type(self.member_).__name__} has no posterior over its weights. Use plot for a predictive check.",
        )
        latent = self._spread(self.family_.warp, given.rows(x).merged().to(self._device), rng).to("cpu")
        return self.member_._draws(Given(as_table(latent.x), None, latent.weights.numpy()), latent.x, request, rng)

    def _dump(self, calibrated: bool = True) -> tuple[dict[str, Any], Params]:
        (record, tensors), (member, own) = super()._dump(calibrated), dump_member(self.member_)
        kept = {name: value for name, value in tensors.items() if not name.startswith("params.")}
        return record | {"members": [member]}, kept | {f"member.{name}": value for name, value in own.items()}

    def _tensors(self) -> dict[str, Params]:
        return {"warp": self.family_.warp.tensors()}

    @classmethod
    def _restore(cls, record: dict[str, Any], tensors: dict[str, Tensor], **options: Any) -> Any:
        member = restore_member(record["members"][0], tensors, "member", options.get("device", "cpu"))
        instance = super()._restore(record, tensors, **options, model=member)
        inherited = {name: instance._attributes[name] for name in _INHERITED}
        instance.model = instance._fitted_options["model"] = clone(member).set_params(**inherited)
        return instance

    def _rebuild(self, schema: Schema, attributes: dict[str, Any], tensors: Params) -> Family:
        warp = Warp.saved(schema, group(tensors, "warp")).serving(
            self.model, checks.usable_device(self.device), self.signs
        )
        ours, its = (
            [(column.name, column.kind, column.categories) for column in one.columns]
            for one in (warp.latent_schema, self.model.schema_)
        )
        require(ours == its and warp.is_sound(), "its member does not suit its columns")
        return self._family_of(self.model, warp)
