"""A mixture of factor analysers: the mixture's story, over the low-rank component."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from ppl_models.components.base import Component, as_parameter, require
from ppl_models.components.lowrank import LowRankGaussian
from ppl_models.estimator import checks
from ppl_models.io.columns import Column
from ppl_models.models.mixture import GaussianMixture, MixtureModel
from ppl_models.models.states import name_columns


@dataclass(eq=False, repr=False)
class FactorMixture(MixtureModel):
    """Clusters that each have their own factors and noise. ``docs/estimators.md`` lists the options.

    The story, in which the code is integrated out::

        z[i]    ~ Categorical(weights)
        code[i] ~ Normal(0, I)
        x[i]    ~ Normal(means[z[i]] + components[z[i]]' code[i], diag(noise_variance[z[i]]))

    >>> import ppl_models as ppl
    >>> FactorMixture(3, 1, random_state=0).fit(ppl.datasets.load_iris().drop(columns="species")).components_.shape
    (3, 1, 4)
    """

    _kinds = ("real",)
    n_factors: int = 1

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        return LowRankGaussian(columns, self._n_states(), device, checks.whole_number(self.n_factors, "n_factors"))

    means_ = GaussianMixture.means_

    @property
    def components_(self) -> np.ndarray:
        """Shape (components, factors, columns)."""
        return self._parameter("loadings").mT

    @property
    def noise_variance_(self) -> np.ndarray:
        """Shape (components, columns)."""
        return self._parameter("noise_variance")

    @classmethod
    def from_params(
        cls,
        weights: Any,
        means: Any,
        components: Any,
        noise_variance: Any,
        *,
        columns: Sequence | None = None,
        **options: Any,
    ) -> Self:
        """A model with these parameters."""
        shape = tuple(as_parameter(components, "components").shape)
        require(len(shape) == 3, f"components must have shape (components, factors, columns), got {shape}.")
        given = {"weights": weights, "means": means, "components": components, "noise_variance": noise_variance}
        numbers = [Column(name, "real") for name in name_columns(columns, shape[2])]
        options = {"n_components": shape[0], "n_factors": shape[1], **options}
        return cls(**options)._from(numbers, columns is not None, given)
