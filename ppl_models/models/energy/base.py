"""The estimator that ``RBM`` and ``EnergyModel`` share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from ppl_models.components.base import Params, require
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Given
from ppl_models.estimator.story import StoryEstimator
from ppl_models.estimator.trained import TrainedEstimator
from ppl_models.estimator.verbs import Classifies
from ppl_models.inference.annealing import Estimate, Normaliser
from ppl_models.inference.runtime import make_rng
from ppl_models.io.columns import Column
from ppl_models.io.detect import declared_types, detect_schema, is_zeros_and_ones, two_valued
from ppl_models.io.schema import Schema
from ppl_models.io.tables import Table, as_flat_table
from ppl_models.kernels.rows import Rows
from ppl_models.models.energy.family import EnergyFamily


@dataclass(eq=False, repr=False)
class EnergyEstimator(TrainedEstimator, StoryEstimator, Classifies):
    _kinds = ("real", "binary")
    _methods = ("pcd",)
    _samplers = ("nuts", "svi")

    _: KW_ONLY
    method: Any = "pcd"
    n_moves: int | None = None
    annealing_steps: int | None = None

    @property
    def _energy(self) -> EnergyFamily:
        family = self._told
        assert isinstance(family, EnergyFamily)
        return family

    @property
    def _steps(self) -> int | None:
        return None if self.annealing_steps is None else checks.whole_number(self.annealing_steps, "annealing_steps")

    @property
    def _moves(self) -> int | None:
        return None if self.n_moves is None else checks.whole_number(self.n_moves, "n_moves")

    def _new_family(self, schema: Schema, design: dict[str, Any], rows: Rows) -> Any:
        return self._family_for(schema, rows)

    def _detect(self, given: Given) -> Schema:
        """A column of zeros and ones, of booleans or of two labels is binary, and any other is real."""
        table, owner = given.table, type(self).__name__
        if self.column_types is None and is_zeros_and_ones(table):
            return replace(detect_schema(table, ("binary",), None, given.weights, owner), row_shape=table.row_shape)
        declared = dict(declared_types(self.column_types, table, self._kinds, owner))
        coins = dict.fromkeys(two_valued(table, skip=declared), "binary")
        schema = detect_schema(table, self._kinds, coins | declared, given.weights, owner, otherwise="real")
        return replace(schema, row_shape=table.row_shape if len(schema.columns) == table.width else ())

    def _table(self, X: Any) -> Table:
        return as_flat_table(X)

    def _adopt_known(self, columns: Sequence[Column], named: bool, mean: Any, scale: Any, params: Any) -> Self:
        """For ``from_params``. ``params`` gives the parameters of the family that it is handed."""
        names, device = tuple(column.name for column in columns), checks.usable_device(self.device)
        require(len(set(names)) == len(names) > 0, f"A model needs columns with different names, got {list(names)}.")
        weak = {"mean": mean, "scale": scale, "min_sd": torch.zeros_like(scale), "weight_scale": scale.new_tensor(3.0)}
        prior = checks.override_prior({name: value.to(device) for name, value in weak.items()}, self.prior)
        family = self._family(tuple(columns), device, lambda _: prior)
        known = {name: value.to(device) for name, value in params(family).items()}
        return self._adopt_params(Schema(tuple(columns), names, "pandas" if named else "numpy"), family, known)

    def _evidence(self) -> dict[str, Params]:
        return super()._evidence() | Normaliser.saved(self._energy.log_partition(self.params_))

    def _checked(self, family: Any, tensors: Params) -> Any:
        family.normaliser.restore(family.shapes, tensors)
        return super()._checked(family, tensors)

    def log_partition(self, method: str | None = None, steps: int | None = None, random_state: Any = 0) -> float:
        """log Z, so that ``score_samples(X)`` is ``-free_energy(X) - log_partition()``.

        It is exact where a layer is small enough to sum. Otherwise, or with ``method="ais"``, it is an ``Estimate``:
        a float whose ``error`` is its standard error.

        Args:
            steps: for ``"ais"``; by default as many as bring the error to 0.03, up to a limit.
        """
        checks.one_of(method, "method", (None, "ais"))
        family = self._energy
        if method is None:
            found = family.log_partition(self.params_)
        else:
            steps = None if steps is None else checks.whole_number(steps, "steps")
            found = family.annealed_log_partition(self.params_, steps, make_rng(random_state))
        value = found + float(family.unit.log().sum())
        return Estimate(value, found.error) if isinstance(found, Estimate) else value

    def free_energy(self, X: Any) -> np.ndarray:
        """The energy of each complete row, with any hidden units summed out."""
        x, family = self._read(X)[2], self._energy
        require(~x.isnan(), "free_energy takes complete rows. score_samples sums over gaps.")
        parts = (family.question(part.to(self._device)).u[:, 0] for part in x.split(4096))
        return torch.cat([family.energy(self.params_, u).cpu() for u in parts]).numpy()
