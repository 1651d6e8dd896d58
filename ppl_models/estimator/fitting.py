"""The estimator's options, and the steps of ``fit`` that all models share."""

import copy
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, DensityMixin, clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from torch import Tensor

from ppl_models.estimator import checks
from ppl_models.estimator.anomaly import CALIBRATION_ROWS, Calibration
from ppl_models.estimator.partitioned import partitions_of, surveyed
from ppl_models.inference.family import Family, Fit, Settings
from ppl_models.inference.runtime import make_rng, warn
from ppl_models.io.columns import Column
from ppl_models.io.detect import detect_schema, empty_column
from ppl_models.io.partitions import Partitions
from ppl_models.io.schema import Schema, encode
from ppl_models.io.tables import Table, as_table, take_rows
from ppl_models.kernels.chunks import fill_chunks
from ppl_models.kernels.compiled import array
from ppl_models.kernels.rows import Rows, unit_weights
from ppl_models.kernels.sequences import SequenceRows, Sequences
from ppl_models.kernels.spread import Spread

_ROWS_PER_PARAMETER = 20  # with this many, training rows score like new ones


@cache
def _option_names(cls: Any) -> list[str]:
    return cls._get_param_names()


class Given(NamedTuple):
    """The arguments that describe rows, with the rows of weight zero removed."""

    table: Table
    y: Table | None
    weights: np.ndarray | None

    def rows(self, x: Tensor | Sequences, labels: Tensor | None = None) -> Rows:
        weights = unit_weights(len(x)) if self.weights is None else torch.from_numpy(self.weights)
        if isinstance(x, Sequences):
            return SequenceRows(replace(x, states=labels), weights)
        return SequenceRows(x, weights) if getattr(x, "lengths", None) is not None else Rows(x, weights, labels)


def fingerprint(x: Tensor) -> int:
    """A checksum of the first rows, by which ``compare`` knows the table that a model was fitted to."""
    return zlib.crc32(x[torch.arange(min(16, x.shape[0]))].numpy(force=True).tobytes())


class Learned(NamedTuple):
    family: Family
    fit: Fit
    attributes: dict[str, Any]  # further results, which JSON can hold


# A dataclass's constructor only stores its arguments, as scikit-learn requires, and a subclass inherits the options.
@dataclass(eq=False, repr=False)
class Fittable(DensityMixin, BaseEstimator, ABC):
    """The state behind the verbs. A model supplies ``_kinds`` and ``_learn``."""

    _kinds: ClassVar[Any]  # the column types that the model takes
    _methods: ClassVar[tuple] = ("em", "svi")
    _uses_y: ClassVar[bool] = False
    _reads_by_chunk: ClassVar[bool] = False  # whether its verbs take cells that are stored by column
    _takes_partitions: ClassVar[bool] = False
    _sizes_batches: ClassVar[bool] = False  # whether ``batch_size`` may be None

    _: KW_ONLY
    method: Any = "em"
    column_types: Any = None
    n_init: int | None = None
    max_iter: int = 5000
    tol: float = 1e-6
    batch_size: Any = 1024
    random_state: Any = None
    device: Any = "cpu"
    progress: bool = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.categorical = "real" not in self._kinds
        return tags

    @abstractmethod
    def _learn(
        self, given: Given, schema: Schema, x: Tensor, settings: Settings, rng: np.random.Generator
    ) -> tuple[Learned, Rows]:
        """Fit the encoded rows ``x``, changing nothing in ``self``. Also return the rows as they were fitted."""

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _option_names(type(self))}

    def _settings(self) -> Settings:
        checks.one_of(self.method, "method", self._methods)
        if (guide := getattr(self, "guide", None)) is not None and (
            self.method not in ("svi", None) or not callable(guide)
        ):
            raise ValueError("guide must be a Pyro guide or an AutoGuide class, and needs method='svi'.")
        return Settings(
            None if self.n_init is None else checks.whole_number(self.n_init, "n_init"),
            checks.whole_number(self.max_iter, "max_iter"),
            checks.tolerance(self.tol),
            0
            if self.batch_size is None and self._sizes_batches
            else checks.whole_number(self.batch_size, "batch_size"),
            bool(self.progress),
        )

    def _table(self, X: Any) -> Table:
        return as_table(X)

    def _grouped(self, table: Table, cells: Tensor) -> Any:
        """The encoded cells, as the family takes them."""
        return cells

    def _given(self, X: Any, y: Any = None, sample_weight: Any = None) -> Given:
        table, labels = self._table(X), self._table(y) if y is not None and self._uses_y else None
        if not table.n:
            raise ValueError(f"Found 0 sample(s) (shape={(0, table.width)}) while a minimum of 1 is required.")
        if labels is not None and labels.n != table.n:
            raise ValueError(f"y must have one entry for each of the {table.n} rows, but has {labels.n}.")
        weights = checks.row_weights(sample_weight, table.n)
        if weights is None or weights.all():
            return Given(table, labels, weights)
        return Given(take_rows(table, weights > 0), labels and take_rows(labels, weights > 0), weights[weights > 0])

    def _detect(self, given: Given) -> Schema:
        return detect_schema(given.table, self._kinds, self.column_types, given.weights, type(self).__name__)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model to the rows of ``X``. If it fails, the model stays as it was.

        Args:
            X: a pandas or Polars frame, an array or a tensor; for EM, also a memory map or a Dask collection.
                NaN, None and NA are gaps.
            y: for a mixture, each row's component, with gaps where it is unknown; for a ``PyroModel``, its second
                argument. Other models ignore it.
            sample_weight: how many times each row counts.
        """
        if (parts := self._partitions(X, y, sample_weight)) is not None:
            table, schema, x = surveyed(clone(self), parts)
            return self._fit_cells(Given(table, None, None), schema, x)
        return self._fit(self._given(self._training_table(X), y, sample_weight))

    def _partitions(self, X: Any, y: Any, sample_weight: Any) -> Partitions | None:
        """``X`` in parts, if it is to be fitted so."""
        is_plain = (y is None or not self._uses_y) and sample_weight is None and self.method != "svi"
        return partitions_of(X, self._takes_partitions and is_plain, self._kinds == ("real",))

    def _partition_table(self, part: Any) -> Table:
        return self._table(part)

    def _surveyed_table(self, rows: Table, first: Table) -> Table:
        """The rows of a survey, as ``_learn`` takes them. ``first`` is the start of the data."""
        return rows

    def _training_table(self, X: Any) -> Table:
        return self._table(X)

    def _encoded(self, given: Given, schema: Schema) -> Tensor:
        return encode(given.table, schema.locate(given.table, type(self).__name__))

    def _fit(self, given: Given, schema: Schema | None = None, **more: Any) -> Self:
        """With a ``schema`` from all the rows, a fit to some of them knows the categories that they happen to lack."""
        self._settings()
        if schema is not None:
            return self._fit_cells(given, schema, self._encoded(given, schema), **more)
        x = self._encoded(given, schema := self._detect(given))
        for j in np.flatnonzero(np.isnan(x.numpy()[:100]).all(0)):
            if x[:, j].isnan().all():
                raise empty_column(schema.columns[j].name)
        return self._fit_cells(given, schema, x, **more)

    def _fit_cells(self, given: Given, schema: Schema, x: Any, **more: Any) -> Self:
        settings, rng, began = self._settings(), make_rng(self.random_state), time.perf_counter()
        cells: Any = x if isinstance(x, Spread) else self._grouped(given.table, x)
        learned, rows = self._learn(given, schema, cells, settings, rng, **more)
        self._adopt(schema, learned, rng)
        self._keep_for_calibration(rows, x)
        self._fingerprint, self._seconds = fingerprint(x), time.perf_counter() - began
        self._warn_unless_converged(settings)
        return self

    def _warn_unless_converged(self, settings: Settings) -> None:
        if (settings.tol or self._attributes.get("stopped")) and not self.converged_:
            reason = self._attributes.get("stopped") or f"within max_iter={settings.max_iter}. Raise max_iter or tol."
            warn(f"{type(self).__name__} did not converge {reason}", ConvergenceWarning)

    def _adopt(self, schema: Schema, learned: Learned, rng: np.random.Generator) -> None:
        family, fit, self._attributes = learned
        self.schema_, self.family_, self._device = schema, family, checks.usable_device(self.device)
        self.params_ = {
            name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in fit.params.items()
        }
        self.history_, self.n_iter_, self.converged_ = fit.history, len(fit.history), fit.converged
        self.n_parameters_, self.n_features_in_, self.score_kind_ = (
            family.n_parameters,
            len(schema.names),
            family.score_kind,
        )
        self.__dict__.pop("feature_names_in_", None)
        if schema.named and all(isinstance(name, str) for name in schema.names):
            self.feature_names_in_ = np.array(schema.names, dtype=object)
        self._fitted_options = self._options()  # set_params may change the options after the fit
        self._rng, self._seed = rng, int(rng.integers(2**62))
        self._cached: dict[str, Any] = {}
        self._fingerprint = 0
        self._seconds = np.nan
        self._calibration: Calibration | None = None
        self._calibration_rows: tuple[Rows, bool] | None = None

    def _keep_for_calibration(self, rows: Rows, given: Tensor) -> None:
        """Keep what ``anomaly_pvalues`` will need: a sample if training rows score like new ones, else every row."""
        plenty = rows.total >= max(CALIBRATION_ROWS, _ROWS_PER_PARAMETER * self.n_parameters_)
        plenty &= self.schema_.is_discrete or rows.n >= _ROWS_PER_PARAMETER * self.n_parameters_
        kept = rows.pilot() if isinstance(rows.x, Spread) else rows
        kept = kept.sample(CALIBRATION_ROWS, self._rng) if plenty else kept._replace(weights=kept.weights.contiguous())
        self._calibration_rows = (
            kept._replace(x=torch.from_numpy(given.numpy().copy())) if kept.x is given else kept,
            plenty,
        )

    def _check_fitted(self) -> None:
        if "params_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit or from_params first.")

    def _once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Something that follows from the fit, computed when it is first needed."""
        self._check_fitted()
        if name not in self._cached:
            self._cached[name] = compute()
        return self._cached[name]

    def _read(self, X: Any, without: int | None = None) -> tuple[Table, dict[int, Column], Any]:
        self._check_fitted()
        table = self._table(X)
        columns = self.schema_.locate(table, type(self).__name__, without)
        return table, columns, self._grouped(table, encode(table, columns, not self._reads_by_chunk))

    def _by_chunk(self, x: Tensor, shape: tuple[int, ...], function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Apply ``function`` to each chunk of the rows, for a result of ``shape`` for each row, on the CPU."""
        out, device = torch.from_numpy(np.empty((len(x), *shape))), self._device
        parts = self.family_.chunks(len(x)) if len(x) else []
        by_row = (lambda rows: torch.from_numpy(array(rows))) if x.stride(0) == 1 and x.is_cpu else (lambda rows: rows)
        return fill_chunks(out, lambda part: function(by_row(x[part]).to(device), part), parts, device.type == "cpu")

    def _observe(self, X: Any, y: Any) -> Any:
        """The cells that the story observes. A conditional model adds those of ``y``."""
        return self._read(X)[2]

    def __sklearn_clone__(self) -> Self:
        """The clone shares the user's guide: a fit never changes it, whereas a deep copy breaks an AutoGuide."""
        if getattr(self, "guide", None) is None:
            return super().__sklearn_clone__()
        return clone(copy.copy(self).set_params(guide=None)).set_params(guide=self.get_params(deep=False)["guide"])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_cached": {}} if "_cached" in state else state
