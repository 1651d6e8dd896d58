"""The estimator's options, and how it comes to be fitted: from data, from known parameters or from a file."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import pyro
import torch
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.estimator import checks
from ppl_models.estimator.anomaly import CALIBRATION_ROWS, Calibration
from ppl_models.inference.em import fit_em
from ppl_models.inference.family import Family, Fit, Settings
from ppl_models.inference.guides import FreeSpace, PointGuide, Private, new_prefix
from ppl_models.inference.runtime import isolated, make_rng
from ppl_models.inference.svi import fit_svi
from ppl_models.io.columns import Column
from ppl_models.io.detect import detect_schema, empty_column
from ppl_models.io.schema import Schema, encode
from ppl_models.io.tables import Table, as_table, take_rows
from ppl_models.kernels.chunks import chunks, fill_chunks
from ppl_models.kernels.rows import Rows

_ROWS_PER_PARAMETER = 20  # with this many, training rows score like new ones
_STORY_CELLS = 2**20


# A dataclass's constructor only stores its arguments, as scikit-learn requires, and a subclass inherits the options.
@dataclass(eq=False, repr=False)
class Fittable(DensityMixin, BaseEstimator, ABC):
    """The state behind the verbs. A model supplies ``_kinds`` and ``_family``."""

    _kinds: ClassVar[tuple[str, ...]]  # the column types that the model takes

    _: KW_ONLY
    method: str = "em"
    guide: Any = None
    prior: Any = "weak"
    column_types: Any = None
    n_init: int | None = None
    max_iter: int = 5000
    tol: float = 1e-6
    batch_size: int = 1024
    random_state: Any = None
    device: Any = "cpu"
    progress: bool = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.categorical = "real" not in self._kinds
        return tags

    @abstractmethod
    def _family(self, columns: tuple[Column, ...], device: torch.device, prior: Callable[[Any], Params]) -> Family:
        """Build the family. ``prior`` maps its ``weak_prior`` function to the hyperparameters that it should hold."""

    def _labels(self, y: Any, n: int, keep: np.ndarray | slice) -> tuple[Tensor | None, dict[str, Any]]:
        """The known states of the rows that are kept, and fitted attributes that describe them."""
        return None, {}

    def _options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _settings(self) -> Settings:
        checks.one_of(self.method, "method", ("em", "svi"))
        if self.guide is not None and (self.method != "svi" or not callable(self.guide)):
            raise ValueError("guide must be a Pyro guide or an AutoGuide class, and needs method='svi'.")
        return Settings(
            None if self.n_init is None else checks.whole_number(self.n_init, "n_init"),
            checks.whole_number(self.max_iter, "max_iter"),
            checks.tolerance(self.tol),
            checks.whole_number(self.batch_size, "batch_size"),
            bool(self.progress),
        )

    @staticmethod
    def _weighted(X: Any, sample_weight: Any) -> tuple[Table, np.ndarray | None, np.ndarray | slice, int]:
        """The table without its rows of weight zero, the weights, which rows those are, and how many there were."""
        table = as_table(X)
        if not table.n:
            raise ValueError(f"Found 0 sample(s) (shape={(0, table.width)}) while a minimum of 1 is required to fit.")
        weights = checks.row_weights(sample_weight, table.n)
        if weights is None or weights.all():
            return table, weights, slice(None), table.n
        return take_rows(table, weights > 0), weights[weights > 0], weights > 0, table.n

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model to the rows of ``X``. If it fails, the model stays as it was.

        Args:
            X: a pandas or Polars frame, an array or a tensor. NaN, None and NA are gaps.
            y: for a mixture, each row's component, with gaps where it is unknown. Other models ignore it.
            sample_weight: how many times each row counts.
        """
        settings, device, rng = self._settings(), checks.usable_device(self.device), make_rng(self.random_state)
        table, weights, keep, n = self._weighted(X, sample_weight)
        schema = detect_schema(table, self._kinds, self.column_types, weights, type(self).__name__)
        x = encode(table, schema.locate(table, type(self).__name__))
        for j in np.flatnonzero(np.isnan(x.numpy()[:100]).all(0)):
            if x[:, j].isnan().all():
                raise empty_column(schema.columns[j].name)
        labels, attributes = self._labels(y, n, keep)
        rows = Rows(x, torch.from_numpy(np.ones(table.n) if weights is None else weights), labels).merged().to(device)
        family = self._family(schema.columns, device, lambda weak: checks.override_prior(weak(rows), self.prior))
        if self.method == "em":
            fit, guide = fit_em(family, rows, settings, rng), None
        else:
            fit, guide = fit_svi(family, self.guide, rows, settings, rng)
        if guide is None:
            fit = fit._replace(params=family.canonical(fit.params, rows))
        self._adopt(schema, family, fit, rng, attributes | self._review(family, fit.params, rows))
        self._trained_guide: Private | None = guide
        self._keep_for_calibration(rows, x)
        if settings.tol and not fit.converged:
            message = (
                f"{type(self).__name__} did not converge within max_iter={settings.max_iter}. Raise max_iter or tol."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _review(self, family: Family, params: Params, rows: Rows) -> dict[str, Any]:
        """Further fitted attributes, which JSON can hold."""
        return {}

    def _adopt(
        self, schema: Schema, family: Family, fit: Fit, rng: np.random.Generator, attributes: dict[str, Any]
    ) -> None:
        self.schema_, self.family_, self._attributes = schema, family, attributes
        self.params_ = {
            name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in fit.params.items()
        }
        self.history_, self.n_iter_, self.converged_ = fit.history, len(fit.history), fit.converged
        self.n_parameters_, self.n_features_in_, self.score_kind_ = family.n_parameters, len(schema.names), "exact"
        self.__dict__.pop("feature_names_in_", None)
        if schema.named and all(isinstance(name, str) for name in schema.names):
            self.feature_names_in_ = np.array(schema.names, dtype=object)
        self._fitted_options = self._options()  # set_params may change the options after the fit
        self._rng, self._seed, self._prefix = rng, int(rng.integers(2**62)), new_prefix()
        self._trained_guide = None
        self._calibration: Calibration | None = None
        self._calibration_rows: tuple[Rows, bool] | None = None

    def _keep_for_calibration(self, rows: Rows, given: Tensor) -> None:
        """Keep what ``anomaly_pvalues`` will need: a sample if training rows score like new ones, else every row."""
        plenty = rows.total >= max(CALIBRATION_ROWS, _ROWS_PER_PARAMETER * self.n_parameters_)
        plenty &= self.schema_.is_discrete or rows.n >= _ROWS_PER_PARAMETER * self.n_parameters_
        kept = rows.sample(CALIBRATION_ROWS, self._rng) if plenty else rows
        self._calibration_rows = (kept._replace(x=kept.x.clone()) if kept.x is given else kept, plenty)

    def _check_fitted(self) -> None:
        if "params_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit or from_params first.")

    @property
    def _device(self) -> torch.device:
        return next(iter(self.params_.values())).device

    def _read(self, X: Any, without: int | None = None) -> tuple[Table, dict[int, Column], Tensor]:
        self._check_fitted()
        table = as_table(X)
        columns = self.schema_.locate(table, type(self).__name__, without)
        return table, columns, encode(table, columns)

    def _by_chunk(self, x: Tensor, shape: tuple[int, ...], function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Apply ``function`` to each chunk of the rows, for a result of ``shape`` for each row, on the CPU."""
        out, device = torch.from_numpy(np.empty((len(x), *shape))), self._device
        parts = chunks(len(x), self.family_.row_width, self.family_.row_cost) if len(x) else []
        return fill_chunks(out, lambda part: function(x[part].to(device), part), parts)

    def _simulate(self, params: Params, n: int, rng: np.random.Generator) -> Tensor:
        """Run the story forwards with its global sites fixed."""
        story = pyro.poutine.condition(self.family_.story, self.family_.sites(params))
        width = len(self.schema_.columns)
        step = max(1, _STORY_CELLS // width)
        with isolated(rng, self._device):
            if 0 < n <= step:
                return story(n=n).cpu()
            out = torch.from_numpy(np.empty((n, width)))
            for start in range(0, n, step):
                out[start : start + step] = story(n=min(step, n - start))
        return out

    def to_tensor(self, X: Any) -> Tensor:
        """``X`` as ``model_`` and ``guide_`` take it: float64, categories numbered from 0, and NaN in the gaps."""
        return self._read(X)[2].to(self._device, copy=True)

    @property
    def model_(self) -> Callable:
        """The Pyro story, with its prior: ``model_(x)`` observes rows, and ``model_(n=10)`` simulates them."""
        self._check_fitted()
        return self.family_.story

    @property
    def guide_(self) -> Callable:
        """The guide for ``model_``: a point mass at the fitted parameters, or the trained guide that was passed in.

        Training it further changes Pyro's parameter store, and leaves the fitted parameters alone.
        """
        self._check_fitted()
        if self._trained_guide is not None:
            return self._trained_guide
        with isolated(np.random.default_rng(0), self._device):
            return PointGuide(FreeSpace(self.family_.story, self.family_.sites(self.params_)), self._prefix)
