"""The estimator for families with closed-form steps: EM or SVI to fit, and any of the three samplers."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.posterior import check_size
from ppl_models.estimator.saving import Estimator, group
from ppl_models.inference import em, svi
from ppl_models.inference.family import ConjugateFamily, Draws, Fit, Settings
from ppl_models.inference.guides import PointGuide, completed, new_prefix
from ppl_models.inference.runtime import isolated
from ppl_models.inference.sampling import Request, sample_posterior
from ppl_models.io.columns import Column
from ppl_models.io.schema import Schema
from ppl_models.io.tables import Table
from ppl_models.kernels.rows import Rows


@dataclass(eq=False, repr=False)
class ConjugateEstimator(Estimator):
    """A model supplies ``_kinds``, and either ``_family`` or the two methods that call it."""

    _: KW_ONLY
    guide: Any = None
    prior: Any = "weak"

    @property
    def _conjugate(self) -> ConjugateFamily:
        assert isinstance(self.family_, ConjugateFamily)
        return self.family_

    def _family(
        self, columns: tuple[Column, ...], device: torch.device, prior: Callable[[Any], Params]
    ) -> ConjugateFamily:
        """Build the family. ``prior`` maps its ``weak_prior`` function to the hyperparameters that it should hold."""
        raise NotImplementedError

    def _family_for(self, schema: Schema, rows: Rows) -> ConjugateFamily:
        return self._family(schema.columns, rows.x.device, lambda weak: checks.override_prior(weak(rows), self.prior))

    def _saved_family(self, schema: Schema, tensors: Params) -> ConjugateFamily:
        return self._family(schema.columns, checks.usable_device(self.device), lambda _: group(tensors, "prior"))

    def _labels(self, y: Table | None) -> tuple[Tensor | None, dict[str, Any]]:
        """The rows' known states, and fitted attributes that describe them."""
        return None, {}

    def _known(self, y: Table | None) -> Tensor | None:
        """``y`` as state numbers of the fitted model."""
        return None

    def _review(self, family: ConjugateFamily, params: Params, rows: Rows) -> dict[str, Any]:
        """Further fitted attributes, which JSON can hold."""
        return {}

    def _learn(
        self, given: Given, schema: Schema, x: Tensor, settings: Settings, rng: np.random.Generator
    ) -> tuple[Learned, Rows]:
        device, (labels, attributes) = checks.usable_device(self.device), self._labels(given.y)
        rows = given.rows(x, labels).merged().to(device)
        family = self._family_for(schema, rows)
        fit = self._run(family, rows, settings, rng)
        return Learned(family, fit, attributes | self._review(family, fit.params, rows)), rows

    def _run(self, family: ConjugateFamily, rows: Rows, settings: Settings, rng: np.random.Generator) -> Fit:
        if self.method == "svi":
            fit, family.user_guide = svi.fit_svi(family, self.guide, rows, settings, rng)
        else:
            fit = em.fit_em(family, rows, settings, rng)
        return fit._replace(params=family.canonical(fit.params, rows)) if family.user_guide is None else fit

    def _parameter(self, name: str) -> np.ndarray:
        if (quantity := self._once("quantities", lambda: self.family_.quantities(self.params_)).get(name)) is None:
            raise AttributeError(f"This {type(self).__name__} has no {name}_: none of its columns is of that type.")
        return self._variable(quantity).values

    def _judge_from(self, rows: Rows, rng: np.random.Generator, afresh: bool) -> anomaly.Judge:
        family = self._conjugate
        quick = Settings(self._fitted_options["n_init"], max_iter=32, tol=1e-3, batch_size=rows.n, progress=False)
        try:
            fit = em.fit_em(family, rows, quick, rng) if afresh else em.climb(family, self.params_, rows, quick)
        except ValueError:  # maximum likelihood that needs every row
            warnings.warn("A calibration fit collapsed, so anomaly p-values may be too small.", stacklevel=2)
            return self._judge(self.params_)
        return self._judge(fit.params)

    def _draws(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> Draws:
        family = self._conjugate
        if self._fitted_options["prior"] is None:
            raise ValueError("A posterior needs a prior, and this model has prior=None. Fit it with the default prior.")
        check_size(family.size, request)
        rows = given.rows(x, self._known(given.y)).merged().to(self._device)
        if request.method == "svi" and family.user_guide is not None:
            return svi.draws_from_guide(
                family, family.user_guide, self.params_, rows, request.chains * request.draws, rng
            )
        return sample_posterior(family, self.params_, rows, request, rng)

    @contextmanager
    def _example(self) -> Iterator[Callable[[], Any]]:
        rng = np.random.default_rng(self._seed)
        x = self.family_.simulate(self.params_, 2, rng).to(self._device)
        with isolated(rng, self._device):
            yield partial(self._conjugate.story, x)

    def _evidence(self) -> dict[str, Params]:
        """What else the model has drawn from its training data."""
        return {"calibration": self._calibrated()._asdict()}

    def _tensors(self) -> dict[str, Params]:
        guide = self._conjugate.user_guide
        saved = {"prior": self._conjugate.prior, **self._evidence()}
        return saved if guide is None else saved | {"guide": guide.state()}

    def _rebuild(self, schema: Schema, attributes: dict[str, Any], tensors: Params) -> ConjugateFamily:
        family, params = self._saved_family(schema, tensors), group(tensors, "params")
        # The compiled kernels trust shapes, so these are checked even though the checksum holds.
        found = {name: (value.shape, value.dtype) for name, value in params.items()}
        if found != {name: (shape, torch.float64) for name, shape in family.shapes.items()}:
            raise ValueError("its parameters do not suit its columns and options")
        if self.guide is not None:
            family.user_guide = svi.adopt_guide(family, self.guide, params)
            family.user_guide.load_state(group(tensors, "guide"))
        return family

    def to_tensor(self, X: Any) -> Tensor:
        """``X`` as ``model_`` and ``guide_`` take it: float64, categories numbered from 0, and NaN in the gaps."""
        return self._read(X)[2].to(self._device, copy=True)

    @property
    def model_(self) -> Callable:
        """The Pyro story, with its prior: ``model_(x)`` observes rows, and ``model_(n=10)`` simulates them."""
        self._check_fitted()
        return self._conjugate.story

    @property
    def guide_(self) -> Callable:
        """The guide for ``model_``: a point mass at the fitted parameters, or the trained guide that was passed in.

        Training it further changes Pyro's parameter store, and leaves the fitted parameters alone.
        """
        return self._once("guide", self._guide_to_hand_out)

    def _guide_to_hand_out(self) -> Callable:
        family = self._conjugate
        with isolated(np.random.default_rng(0), self._device):
            guide: Callable = PointGuide.at(family.story, family.sites(self.params_), new_prefix())
            local = family.local_guide(self.params_, new_prefix())
        if family.user_guide is not None:
            twin, lend = family.user_guide.hand_out()
            guide = lend(twin.functions[0])
        return completed(guide, local)
