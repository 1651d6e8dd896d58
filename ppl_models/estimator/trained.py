"""The estimator for families that are trained in epochs."""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import require
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.saving import Estimator
from ppl_models.inference.checkpoint import Checkpoint
from ppl_models.inference.epochs import Budget, Epochs, Learner
from ppl_models.inference.family import Fit, Settings
from ppl_models.inference.runtime import clock, isolated, time_left
from ppl_models.inference.team import Team
from ppl_models.io.schema import Schema
from ppl_models.kernels.rows import Rows

_MOST_VALIDATION_ROWS = 5000
_FREE_OPTIONS = (
    "max_iter",
    "tol",
    "time_limit",
    "checkpoint",
    "progress",
    "device",
    "random_state",
    "distributed",
)  # on resuming


@dataclass(eq=False, repr=False)
class TrainedEstimator(Estimator):
    """A model supplies ``_new_family`` and ``_learner``."""

    _sizes_batches = True

    _: KW_ONLY
    max_iter: int = 2000
    tol: float = 1e-3
    batch_size: int | None = None
    learning_rate: float | None = None
    validation_fraction: float = 0.1
    time_limit: float | None = None
    checkpoint: Any = None

    def _design(self, given: Given, schema: Schema, x: Tensor) -> dict[str, Any]:
        """What the data decide about the model's shape, in a form that JSON holds."""
        return {}

    def _rows(self, given: Given, x: Tensor, design: dict[str, Any]) -> Rows:
        return given.rows(x)

    @abstractmethod
    def _new_family(self, schema: Schema, design: dict[str, Any], rows: Rows) -> Any: ...

    def _review(self, family: Any, fit: Fit, validation: Rows) -> dict[str, Any]:
        """Further fitted attributes."""
        return {}

    @abstractmethod
    def _learner(self, family: Any, rows: Rows, batch_size: int, rng: np.random.Generator) -> Learner:
        """Untrained weights, and the way to train them on ``rows``. Torch's generator is seeded."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Train on the rows of ``X``, and keep the epoch that scores best on the validation rows.

        Those are ``X_val`` if it is given, and otherwise a share of ``X``. An interrupt also keeps the best epoch.
        """
        require(not self._uses_y or X_val is None or y_val is not None, "X_val needs y_val.")
        validation = None if X_val is None else self._given(X_val, y_val)
        return self._fit(self._given(X, y, sample_weight), held=validation)

    def _split(self, rows: Rows, rng: np.random.Generator) -> tuple[Rows, Rows]:
        """Training and validation rows. With too few rows to spare any, they are the same."""
        share = self.validation_fraction
        require(isinstance(share, int | float) and 0 <= share < 1, "validation_fraction must be from 0 to below 1.")
        size = min(int(share * rows.total), _MOST_VALIDATION_ROWS)
        if not size:
            return rows, rows.sample(_MOST_VALIDATION_ROWS, rng)
        picks = rows.picks(rng.random(size))
        index, repeats = picks.unique_consecutive(return_counts=True)
        return rows.without(picks), rows.take(index)._replace(weights=repeats.double())

    def _job(self) -> str:
        """The options on which a checkpoint depends. A user's module is known by its layers and the shapes in it."""
        options = [item for item in self._options().items() if item[0] not in _FREE_OPTIONS]
        modules = [value for _, value in options if isinstance(value, torch.nn.Module)]
        return repr((options, [value.shape for module in modules for value in module.state_dict().values()]))

    def _learn(
        self, given: Given, schema: Schema, x: Tensor, settings: Settings, rng: np.random.Generator, held: Any = None
    ) -> tuple[Learned, Rows]:
        limit = math.inf if self.time_limit is None else checks.positive(self.time_limit, "time_limit")
        deadline, device = clock() + min(limit, time_left()), checks.usable_device(self.device)
        require(self.n_init in (None, 1), f"{type(self).__name__} is trained once, so n_init must be None or 1.")
        design = self._design(given, schema, x)
        data = [self._rows(given, x, design).merged()]
        if held is not None:
            data.append(self._rows(held, self._encoded(held, schema), design))
        team = Team(getattr(self, "distributed", False), device)
        checkpoint = Checkpoint(self.checkpoint, data, type(self).__name__ + self._job(), rng, team)
        rng, settings = (
            np.random.default_rng(checkpoint.seed),
            settings._replace(progress=settings.progress and not team.rank),
        )
        family = self._new_family(schema, design, data[0].to(device))
        rows, validation = (part.to(device) for part in (self._split(data[0], rng) if held is None else data))
        settings = settings._replace(batch_size=settings.batch_size or int(np.clip(rows.total / 12, 16, 100)))
        with isolated(rng, device):
            learner = self._learner(family, rows, settings.batch_size, rng)
        if self.learning_rate is not None:
            learner.learning_rate = checks.positive(self.learning_rate, "learning_rate")
        if not learner.weights:
            return Learned(family, Fit({}, np.empty(0), True), {}), validation
        fit = (course := Epochs(learner, rows, validation, Budget(settings, deadline, checkpoint, team))).run()
        attributes = {"design": design, "stopped": course.stopped, "best_epoch": course.at.best_epoch}
        attributes["held_out"] = held is not None or rows.total < data[0].total
        return Learned(family, fit, attributes | self._review(family, fit, validation)), validation

    def _keep_for_calibration(self, rows: Rows, given: Tensor) -> None:
        kept = rows.sample(anomaly.CALIBRATION_ROWS, self._rng)
        self._calibration_rows = kept._replace(x=torch.clone(kept.x)), True

    @property
    def best_epoch_(self) -> int:
        """The epoch whose weights were kept, counting from 1."""
        self._check_fitted()
        return self._attributes.get("best_epoch", 0)
