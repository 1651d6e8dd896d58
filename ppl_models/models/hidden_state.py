"""What mixtures and hidden Markov models share: states that users can label, name and ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import TransformerMixin
from torch import Tensor

from ppl_models.components.base import Component, as_probabilities, require
from ppl_models.components.product import component_for
from ppl_models.estimator import checks
from ppl_models.estimator.labels import encode_labels, name_states
from ppl_models.estimator.partitioned import by_partition
from ppl_models.inference.runtime import warn
from ppl_models.io.columns import Column
from ppl_models.io.tables import Table
from ppl_models.models.states import StateModel


@dataclass(eq=False, repr=False)
class HiddenStateModel(TransformerMixin, StateModel):
    """The verbs that concern the hidden component."""

    _uses_y = True
    n_components: int = 1

    def _n_states(self) -> int:
        n_states = checks.whole_number(self.n_components, "n_components")
        require(n_states <= 2**16, f"n_components is {n_states:,}, and the limit is {2**16:,}.")
        return n_states

    def _component(self, columns: tuple[Column, ...], device: torch.device) -> Component:
        options = {name: value for name, value in self._options().items() if name in ("covariance_type", "tails")}
        return component_for(columns, self._n_states(), device, **options)

    def _labels(self, y: Table | None) -> tuple[Tensor | None, dict[str, Any]]:
        if y is None:
            return None, {}
        if checks.whole_number(self.n_components, "n_components") == 1:
            warn("y is ignored, since n_components=1 leaves nothing to label.")
            return None, {}
        names = name_states(y, self.n_components)
        return encode_labels(y, names), {"classes": names}

    def _known(self, y: Table | None) -> Tensor | None:
        return None if y is None else encode_labels(y, self._state_labels())

    @staticmethod
    def _unused(idle: Tensor) -> dict[str, Any]:
        if unused := idle.nonzero()[:, 0].tolist():
            warn(f"Components {unused} explain no row. Use a smaller n_components.")
        return {"unused_components": unused}

    def _memberships(self, x: Tensor) -> Tensor:
        """Each row's state probabilities, on the CPU."""
        raise NotImplementedError

    def _hues(self, x: Tensor) -> tuple[np.ndarray, Sequence]:
        raise NotImplementedError

    def _state_labels(self) -> list:
        self._check_fitted()
        return self._attributes.get("classes") or list(range(self.family_.n_states))

    @property
    def classes_(self) -> np.ndarray:
        """The components' names: the labels of ``y`` if it was given, else their numbers."""
        return self._once("classes", lambda: pd.Series(self._state_labels()).to_numpy()).copy()

    @property
    def unused_components_(self) -> list[int]:
        """The components that explain no training row."""
        self._check_fitted()
        return list(self._attributes.get("unused_components", []))

    @by_partition
    def predict_proba(self, X: Any, target: Any = None) -> Any:
        """Each component's probability given a row's observed cells.

        With ``target``, the probabilities of that column's categories instead, given the other cells.
        """
        if target is not None:
            return self._predict_target_proba(X, target)
        table, _, x = self._read(X)
        return table.beside(self._memberships(x).numpy(), self._state_labels())

    @by_partition
    def predict(self, X: Any, target: Any = None) -> Any:
        """Each row's most probable component; with ``target``, that column's most probable category."""
        if target is not None:
            return self._predict_target(X, target)
        table, _, x = self._read(X)
        return table.beside(self.classes_[self._hues(x)[0]], "component")

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """``fit``, then ``predict``."""
        return self.fit(X, y, sample_weight).predict(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of ``transform``."""
        return np.array([f"component_{label}" for label in self._state_labels()], dtype=object)

    @by_partition
    def transform(self, X: Any) -> Any:
        """The latent code of each row, which is its components' probabilities."""
        table, _, x = self._read(X)
        return table.beside(self._memberships(x).numpy(), list(self.get_feature_names_out()))

    def inverse_transform(self, Z: Any) -> Any:
        """The expected row for each row of component probabilities, with categories at their mode."""
        table, codes = self._read_codes(Z, list(self.get_feature_names_out()), self._state_labels())
        codes, width = as_probabilities(codes, "Z", tuple(codes.shape)), len(self.schema_.columns)

        def decode(shares: Tensor, _: slice) -> Tensor:
            return self.family_.component.impute(
                self.params_, shares.new_full((len(shares), width), torch.nan), shares.T
            )

        return self._decoded(self._by_chunk(codes, (width,), decode), table)
