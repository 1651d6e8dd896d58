"""A weighted blend of fitted models: the mixture's story, with a whole model as each component."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Component, Params, as_probabilities, require
from ppl_models.distributions.rows import OneOf
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.fitting import Given
from ppl_models.inference import em
from ppl_models.inference.family import ConjugateFamily, Draws, Fit, Settings
from ppl_models.inference.sampling import Request, sample_posterior
from ppl_models.io.columns import Column, preview
from ppl_models.io.schema import Schema
from ppl_models.kernels import mixing
from ppl_models.kernels.noise import uniform
from ppl_models.kernels.rows import Rows
from ppl_models.models.composite.base import Part, StandIn, averaged, check_member, dump_member, restore_member
from ppl_models.models.mixture import Mixed, MixtureModel


class Scores(Component):
    """States that are already fitted. A row is its score under each of them, which is all that the weights need."""

    def sample_parameters(self) -> Params:
        return {}

    def distribution(self, params: Params, z: Tensor) -> Any:
        return OneOf([lambda x, k=k: x[:, k] for k in range(self.n_states)], None, z, self.n_states)

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        return x.T.expand(*params["log_weights"].shape, -1).clone(memory_format=torch.contiguous_format)

    _nothing: Any = lambda *_: {}

    sites = weak_prior = check_prior = statistics = mode = draw = start = quantities = from_quantities = _nothing
    features = impute = draw_gaps = corrupt = denoise = _nothing
    shapes: dict = {}  # noqa: RUF012
    n_parameters = 0

    def log_prior(self, params: Params) -> Tensor:
        return params["log_weights"].new_zeros(())


class Weighing(Mixed):
    """The weights alone. Their objective is concave, and the members cannot trade places."""

    def __init__(self, component: Component, prior: Params, flat: bool) -> None:
        super().__init__(component, prior, flat)
        self.has_local_optima = False

    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        return self._weights_from(rows.weights.new_ones(len(numbers), self.n_states))

    def canonical(self, params: Params, rows: Rows) -> Params:
        return params

    def align(self, draws: Params, pivot: Params, rows: Rows) -> Params:
        return draws


def weighing(n_members: int, concentration: Tensor, flat: bool = False) -> Weighing:
    columns = [Column(k, "real") for k in range(n_members)]
    return Weighing(Scores(columns, n_members, concentration.device), {"weight_concentration": concentration}, flat)


def best_weights(scores: np.ndarray, passes: int) -> np.ndarray:
    """Towards the weights under which rows with these ``scores`` (N, members) are likeliest, from even ones."""
    x = torch.from_numpy(np.ascontiguousarray(scores))
    family, settings = weighing(x.shape[1], x.new_ones(x.shape[1]), True), Settings(1, passes, 0, len(x), False)
    fit = em.fit_em(family, Rows(x, x.new_ones(len(x))), settings, np.random.default_rng(0))
    return fit.params["log_weights"].exp().numpy()


class Members(Scores):
    """The same states, over the table's own columns."""

    def distribution(self, params: Params, z: Tensor) -> Any:
        draws = [partial(family.simulate, own) for family, own in self.parts]
        return OneOf([partial(family.log_prob, own) for family, own in self.parts], draws, z, len(self.columns))

    def __init__(self, columns: Sequence[Column], members: Sequence[Any], device: torch.device) -> None:
        super().__init__(columns, len(members), device)
        self.members, self.parts = list(members), [Part(member.family_, member.params_) for member in members]
        self.grid = next((part.family.grid for part in self.parts if hasattr(part.family, "grid")), None)
        self.state_cost, self.n_parameters = 2**12, sum(member.n_parameters_ for member in members)

    def scores(self, x: Tensor) -> Tensor:
        """Shape (N, members)."""
        return torch.stack([member._scores(member.params_, x) for member in self.members], 1).to(x)

    def log_density(self, params: Params, x: Tensor) -> Tensor:
        return super().log_density(params, self.scores(x))

    def impute(self, params: Params, x: Tensor, weights: Tensor) -> Tensor:
        return averaged(self.parts, weights, x, self.columns, self.grid)

    def draw_gaps(self, params: Params, x: Tensor, states: Tensor, rng: np.random.Generator) -> Tensor:
        out = x.clone()
        for state in states.unique().tolist():
            rows = states == state
            own = x[:1].expand(int(rows.sum()), -1) if x.stride(0) == 0 else x[rows]
            out[rows] = self.members[state]._draw_gaps(own, rng).to(x)
        return out


class Blended(Weighing):
    component: Members
    has_costly_scores = True
    stand_in: StandIn | None = None

    def __init__(self, component: Members, prior: Params, flat: bool) -> None:
        super().__init__(component, prior, flat)
        kinds = {member.score_kind_ for member in component.members}
        self.score_kind = kinds.pop() if len(kinds) == 1 else "estimate"

    @property
    def has_cheap_gaps(self) -> bool:
        return all(part.family.has_cheap_gaps for part in self.component.parts)

    def chunks(self, n: int) -> list[slice]:
        return super().chunks(n) if self.has_cheap_gaps else [slice(0, n)]  # a network uses torch's threads

    def over_scores(self, rows: Rows) -> tuple[Weighing, Rows]:
        """The same likelihood of the weights, with each member's scores computed once."""
        family = weighing(self.n_states, self.prior["weight_concentration"], self.component.flat)
        return family, rows._replace(x=self.component.scores(rows.x))

    def log_likelihoods(self, draws: Params, x: Tensor, rows: Tensor) -> Tensor:
        family, scored = self.over_scores(Rows(x[rows], x.new_ones(len(rows))))
        return family.log_likelihoods(draws, scored.x, torch.arange(len(rows)))

    def impute(self, params: Params, x: Tensor) -> Tensor:
        out, gappy = x.clone(), x.isnan().any(1)
        if gappy.any():
            out[gappy] = super().impute(params, x[gappy])
        return out

    def denoise(self, params: Params, x: Tensor, noise: Tensor) -> Tensor:
        """Numbers go through a stand-in. Where all columns are categories, the members vote."""
        columns = self.component.columns
        if not all(column.categories for column in columns):
            self.stand_in = self.stand_in or StandIn(Part(self, params), columns, x.device)
            return self.stand_in.denoise(x, noise, self.component.grid)
        clean = torch.stack([family.denoise(own, x, noise) for family, own in self.component.parts])
        votes = [params["log_weights"].exp() @ (clean == one).flatten(1).to(x) for one in clean]
        return clean.flatten(1).take_along_dim(torch.stack(votes).argmax(0)[None], 0).reshape(x.shape)


class Blend(MixtureModel):
    """A mixture whose components are fitted models, a list or a dict of them. ``docs/workflow.md`` has an example.

    ``fit`` learns only the weights, so give it rows that the models have not seen. The story::

        weights ~ Dirichlet(weight_concentration)
        z[i]    ~ Categorical(weights)
        x[i]    ~ models[z[i]]

    Scores are as exact as the members'. Imputations average draws, and ``denoise`` is approximate.

    >>> import ppl_models as ppl
    >>> coins = [ppl.Bernoulli.from_params([heads]) for heads in (0.2, 0.6)]
    >>> np.exp(Blend.from_params(coins, [0.75, 0.25]).score_samples([1])).round(2)
    array([0.3])
    """

    _kinds = ("real", "integer", "count", "categorical", "binary")
    _methods = ("em",)
    _uses_y = _takes_partitions = False
    _has_bic = _plots_states = False

    def __init__(
        self,
        models: Any = (),
        *,
        prior: Any = "weak",
        max_iter: int = 5000,
        tol: float = 1e-6,
        random_state: Any = None,
        device: Any = "cpu",
        progress: bool = True,
    ) -> None:
        self.models, self.prior, self.max_iter, self.tol = models, prior, max_iter, tol
        self.random_state, self.device, self.progress = random_state, device, progress

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))  # the members stay fitted

    def _given_members(self) -> list:
        require(isinstance(self.models, Mapping | list | tuple) and len(self.models), "models must list fitted models.")
        members = list(self.models.values() if isinstance(self.models, Mapping) else self.models)
        for member in members:
            check_member(member, "Each of models")
            member._check_fitted()
            ours, theirs = ([(c.name, c.categories) for c in m.schema_.columns] for m in (members[0], member))
            if odd := [a[0] for a, b in zip(ours, theirs) if a != b] or ours[len(theirs) :] or theirs[len(ours) :]:
                raise ValueError(f"The models must have the same columns and categories, but differ in {preview(odd)}.")
            checks.same_measure(members[0]._columns, member._columns, "blended")
        return members

    def _detect(self, given: Given) -> Schema:
        return self._given_members()[0].schema_

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        return Members(columns, self._given_members(), device)

    def _structure(self, component: Component, prior: Params) -> Blended:
        assert isinstance(component, Members)
        return Blended(component, prior, self.prior is None)

    def _names(self) -> dict[str, Any]:
        return {"classes": list(self.models)} if isinstance(self.models, Mapping) else {}

    def _run(self, family: ConjugateFamily, rows: Rows, settings: Settings, rng: np.random.Generator) -> Fit:
        assert isinstance(family, Blended)
        return em.fit_em(*family.over_scores(rows), settings, rng)

    def _review(self, family: ConjugateFamily, params: Params, rows: Rows) -> dict[str, Any]:
        return self._names()

    def _keep_for_calibration(self, rows: Rows, given: Tensor) -> None:
        kept = rows.sample(anomaly.CALIBRATION_ROWS, self._rng)
        self._calibration_rows = kept._replace(x=kept.x.clone()), True

    def _completions(self, x: Any, n: int, rng: np.random.Generator) -> Iterator[Tensor]:
        """The members are weighed once for all the copies."""
        gappy = x.isnan().any(1)
        rows, shares = x[gappy].to(self._device), self._memberships(x[gappy]).T
        for _ in range(n):
            states = mixing.pick(shares, uniform((len(rows),), shares, rng), -2).to(self._device)
            yield x.index_put((gappy,), self.family_.component.draw_gaps(self.params_, rows, states, rng).cpu())

    def _draws(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> Draws:
        """Of the weights, with the members held fixed."""
        self._check_request(request)
        assert isinstance(self.family_, Blended)
        family, rows = self.family_.over_scores(given.rows(x).merged().to(self._device))
        return sample_posterior(family, self.params_, rows, request, rng)

    @property
    def members_(self) -> list:
        """The fitted models, in the order of ``weights_``."""
        self._check_fitted()
        assert isinstance(self.family_, Blended)
        return list(self.family_.component.members)

    @classmethod
    def from_params(cls, models: Any, weights: Any = None, **options: Any) -> Self:
        """A blend with these weights, or with equal ones."""
        blend = cls(models, **options)
        schema, device = blend._given_members()[0].schema_, checks.usable_device(blend.device)
        weights = np.full(len(models), 1 / len(models)) if weights is None else weights
        params = {"log_weights": as_probabilities(weights, "weights", (len(models),)).log().to(device)}
        family = blend._family_for(schema, Rows(params["log_weights"][None], params["log_weights"][:1]))
        return blend._adopt_params(schema, family, params, **blend._names())

    def _dump(self, calibrated: bool = True) -> tuple[dict[str, Any], Params]:
        (record, tensors), dumped = super()._dump(calibrated), list(map(dump_member, self.members_))
        tensors |= {f"member{k}.{name}": value for k, (_, own) in enumerate(dumped) for name, value in own.items()}
        return record | {"members": [member for member, _ in dumped]}, tensors

    @classmethod
    def _restore(cls, record: dict[str, Any], tensors: dict[str, Tensor], **options: Any) -> Self:
        device = options.get("device", "cpu")
        members = [restore_member(own, tensors, f"member{k}", device) for k, own in enumerate(record["members"])]
        blend = super()._restore(record, tensors, **options, models=members)
        if names := blend._attributes.get("classes"):
            blend.models = blend._fitted_options["models"] = dict(zip(names, members))
        return blend
