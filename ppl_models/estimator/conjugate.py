"""The estimator for families with closed-form steps: EM or SVI to fit, and any of the three samplers."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.story import StoryEstimator
from ppl_models.inference import em, svi
from ppl_models.inference.family import ConjugateFamily, Draws, Fit, Settings
from ppl_models.inference.runtime import warn
from ppl_models.inference.sampling import Request, sample_posterior
from ppl_models.io.schema import Schema
from ppl_models.io.tables import Table
from ppl_models.kernels.rows import Rows


@dataclass(eq=False, repr=False)
class ConjugateEstimator(StoryEstimator):
    """A model supplies ``_kinds``, and either ``_family`` or the two methods that call it."""

    _takes_partitions = True

    _: KW_ONLY
    guide: Any = None

    @property
    def _conjugate(self) -> ConjugateFamily:
        assert isinstance(self.family_, ConjugateFamily)
        return self.family_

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

    def _refitted(self, rows: Rows, rng: np.random.Generator, afresh: bool) -> anomaly.Scorer:
        family = self._conjugate
        quick = Settings(self._fitted_options["n_init"], max_iter=32, tol=1e-3, batch_size=rows.n, progress=False)
        try:
            fit = em.fit_em(family, rows, quick, rng) if afresh else em.climb(family, self.params_, rows, quick)
        except ValueError:  # maximum likelihood that needs every row
            warn("A calibration fit collapsed, so anomaly p-values may be too small.")
            return self._scorer(self.params_)
        return self._scorer(fit.params)

    def _draws(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> Draws:
        family = self._conjugate
        self._check_request(request)
        rows = given.rows(x, self._known(given.y)).merged().to(self._device)
        if request.method == "svi" and family.user_guide is not None:
            return svi.draws_from_guide(
                family, family.user_guide, self.params_, rows, request.chains * request.draws, rng
            )
        return sample_posterior(family, self.params_, rows, request, rng)
