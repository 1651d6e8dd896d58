"""The estimator for a family whose story draws its parameters from a prior."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.estimator import checks, integrity
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.posterior import check_size
from ppl_models.estimator.saving import Estimator, group
from ppl_models.inference import svi
from ppl_models.inference.family import Draws, Fit, StoryFamily, stack
from ppl_models.inference.guides import PointGuide, completed, new_prefix
from ppl_models.inference.runtime import isolated, make_rng
from ppl_models.inference.sampling import Request, by_gradients
from ppl_models.io.columns import Column
from ppl_models.io.schema import Schema
from ppl_models.kernels.rows import Rows


@dataclass(eq=False, repr=False)
class StoryEstimator(Estimator):
    """A model supplies ``_learn``, and either ``_family`` or the two methods that call it."""

    _: KW_ONLY
    prior: Any = "weak"

    @property
    def _told(self) -> StoryFamily:
        self._check_fitted()
        assert isinstance(self.family_, StoryFamily)
        return self.family_

    def _family(self, columns: tuple[Column, ...], device: torch.device, prior: Callable[[Any], Params]) -> Any:
        """Build the family. ``prior`` maps its ``weak_prior`` function to the hyperparameters that it should hold."""
        raise NotImplementedError

    def _family_for(self, schema: Schema, rows: Rows) -> Any:
        return self._family(
            schema.columns, rows.x.device, lambda weak: checks.override_prior(weak(rows.pilot()), self.prior)
        )

    def _saved_family(self, schema: Schema, tensors: Params) -> Any:
        device = checks.usable_device(self.device)
        rows = self._stand_in(len(schema.columns), device)
        return self._family(
            schema.columns, device, partial(integrity.checked_prior, group(tensors, "prior"), rows=rows)
        )

    def _stand_in(self, width: int, device: torch.device) -> Rows:
        return integrity.stand_in(width, device)

    def _adopt_params(self, schema: Schema, family: StoryFamily, params: Params, **attributes: Any) -> Self:
        """Take on known parameters, without fitting."""
        self._settings()
        self._adopt(schema, Learned(family, Fit(params, np.empty(0), True), attributes), make_rng(self.random_state))
        return self

    def _parameter(self, name: str) -> np.ndarray:
        quantities = self._once("quantities", lambda: self.family_.quantities(self.params_))
        if (quantity := quantities.get(name)) is None:
            raise AttributeError(
                f"This {type(self).__name__} has no {name}_, only {', '.join(f'{own}_' for own in quantities)}."
            )
        return self._variable(quantity).values

    def _check_request(self, request: Request) -> None:
        if self._fitted_options["prior"] is None:
            raise ValueError("A posterior needs a prior, and this model has prior=None. Fit it with the default prior.")
        check_size(self._told.size, request)

    def _draws(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> Draws:
        self._check_request(request)
        rows = given.rows(x).merged().to(self._device)
        return by_gradients(self._told, stack([self.params_] * request.chains), rows, request, rng)

    @contextmanager
    def _example(self) -> Iterator[Callable[[], Any]]:
        rng = np.random.default_rng(self._seed)
        x = self.family_.simulate(self.params_, 2, rng).to(self._device)
        with isolated(rng, self._device):
            yield partial(self._told.story, x)

    def _evidence(self) -> dict[str, Params]:
        """What else the model has drawn from its training data."""
        return {}

    def _tensors(self) -> dict[str, Params]:
        guide = self._told.user_guide
        saved = {"prior": self._told.prior, **self._evidence()}
        return saved if guide is None else saved | {"guide": guide.state()}

    def _rebuild(self, schema: Schema, attributes: dict[str, Any], tensors: Params) -> StoryFamily:
        return self._checked(self._saved_family(schema, tensors), tensors)

    def _checked(self, family: Any, tensors: Params) -> Any:
        params = group(tensors, "params")
        # The compiled kernels trust shapes, so these are checked even though the checksum holds.
        found = {name: (value.shape, value.dtype) for name, value in params.items()}
        if found != {name: (shape, torch.float64) for name, shape in family.shapes.items()}:
            raise ValueError("its parameters do not suit its columns and options")
        if (guide := getattr(self, "guide", None)) is not None:
            family.user_guide = svi.adopt_guide(family, guide, params)
            family.user_guide.load_state(group(tensors, "guide"))
        return family

    @property
    def model_(self) -> Callable:
        """The Pyro story, with its prior: ``model_(x)`` observes rows, and ``model_(n=10)`` simulates them."""
        return self._told.story

    @property
    def guide_(self) -> Callable:
        """The guide for ``model_``: a point mass at the fitted parameters, or the trained guide that was passed in.

        Training it further changes Pyro's parameter store, and leaves the fitted parameters alone.
        """
        return self._once("guide", self._guide_to_hand_out)

    def _guide_to_hand_out(self) -> Callable:
        family = self._told
        with isolated(np.random.default_rng(0), self._device):
            guide: Callable = PointGuide.at(family.story, family.sites(self.params_), new_prefix())
            local = family.local_guide(self.params_, new_prefix())
        if family.user_guide is not None:
            twin, lend = family.user_guide.hand_out()
            guide = lend(twin.functions[0])
        return completed(guide, local)
