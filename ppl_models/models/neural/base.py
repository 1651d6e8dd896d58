"""The estimator that the neural models share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.components.heads import VARIANCES
from ppl_models.components.scales import locate
from ppl_models.estimator import checks, integrity
from ppl_models.estimator.fitting import Given
from ppl_models.estimator.posterior import MOST_REPLICATED, Subset, in_units
from ppl_models.estimator.saving import group
from ppl_models.estimator.trained import TrainedEstimator
from ppl_models.inference.export import Variable
from ppl_models.inference.guides import new_prefix
from ppl_models.inference.runtime import isolated
from ppl_models.inference.sampling import Request
from ppl_models.io.columns import KINDS, Column
from ppl_models.io.detect import detect_schema, is_zeros_and_ones, two_valued
from ppl_models.io.schema import Schema
from ppl_models.io.tables import Table, as_flat_table
from ppl_models.kernels.products import has_bfloat16
from ppl_models.kernels.rows import Rows
from ppl_models.models.neural.family import NeuralFamily

LIKELIHOODS = {"bernoulli": "binary", "gaussian": "real", "categorical": "categorical", "poisson": "count"}
_WORTH_BFLOAT16 = 2**18  # weights


def read_columns(table: Table, likelihood: str, column_types: Any, weights: np.ndarray | None, owner: str) -> Schema:
    """``"mixed"`` types each column. ``"auto"`` does too, but takes an array of other numbers than 0 and 1 as real."""
    if likelihood == "auto" and column_types is None and is_zeros_and_ones(table):
        likelihood = "bernoulli"
    if likelihood in LIKELIHOODS:
        schema = detect_schema(table, (LIKELIHOODS[likelihood],), column_types, weights, owner)
    else:
        plain = likelihood == "auto" and not table.named and table.numbers([0][: table.width]) is not None
        if plain and not table.row_shape and column_types is None:
            column_types = dict.fromkeys(two_valued(table), "binary")
        schema = detect_schema(table, KINDS, column_types, weights, owner, "real" if plain else "")
    require(not table.row_shape or len(schema.columns) == table.width, "No pixel of an image can be ignored.")
    return replace(schema, row_shape=table.row_shape)


@dataclass(eq=False, repr=False)
class NeuralEstimator(TrainedEstimator):
    """A model supplies ``_design``, ``_assemble`` and ``_learner``."""

    _kinds: ClassVar[Any] = KINDS
    _methods = _samplers = ("svi",)

    _: KW_ONLY
    method: Any = "svi"
    prior: Any = "weak"
    hidden: Any = None
    dropout: float | None = None
    distributed: bool | None = None

    @abstractmethod
    def _assemble(self, schema: Schema, design: dict[str, Any], prior: Params) -> NeuralFamily: ...

    def _modelled(self, schema: Schema, design: dict[str, Any]) -> Sequence[Column]:
        """The columns of the rows that are trained on."""
        return schema.columns

    @property
    def _neural(self) -> Any:
        self._check_fitted()
        return self.family_

    def _table(self, X: Any) -> Table:
        return as_flat_table(X)

    def _chosen(self, hidden: list[int]) -> dict[str, Any]:
        """The options that all networks have, with these default layers."""
        if self.hidden is not None:
            hidden = [checks.whole_number(size, "Each size in hidden") for size in np.atleast_1d(self.hidden).tolist()]
            require(max(hidden, default=0) <= 2**13, f"A hidden layer may have at most {2**13:,} units.")
        dropout = 0.0 if self.dropout is None else self.dropout
        require(
            isinstance(dropout, int | float) and 0 <= dropout < 1,
            f"dropout must be from 0 to below 1, got {dropout!r}.",
        )
        return {"hidden": hidden, "dropout": dropout}

    def _weak_prior(self, schema: Schema, design: dict[str, Any], rows: Rows) -> Params:
        decay = 0.0 if self.prior is None else design["weight_decay"]
        return locate(rows, self._modelled(schema, design)) | {"weight_decay": rows.weights.new_tensor(decay)}

    def _new_family(self, schema: Schema, design: dict[str, Any], rows: Rows) -> NeuralFamily:
        prior = checks.override_prior(self._weak_prior(schema, design, rows), self.prior)
        require(prior["weight_decay"] >= 0, "prior['weight_decay'] must not be negative.")
        return self._assemble(schema, design, prior)

    def _tensors(self) -> dict[str, Params]:
        return {"prior": self._neural.prior}

    def _rebuild(self, schema: Schema, attributes: dict[str, Any], tensors: Params) -> NeuralFamily:
        design, params = attributes["design"], group(tensors, "params")
        rows = integrity.stand_in(len(self._modelled(schema, design)), torch.device("cpu"))
        prior = integrity.checked_prior(group(tensors, "prior"), partial(self._weak_prior, schema, design), rows)
        family = self._assemble(schema, design, prior)
        if {name: tuple(value.shape) for name, value in params.items()} != family.shapes:
            raise ValueError("its weights do not suit the network. If that was your own, pass it again by its name")
        return family

    @property
    def module_(self) -> torch.nn.Module:
        """The trained networks behind ``model_`` and ``guide_``. Training them further leaves the estimator alone."""
        return self._once("module", lambda: self._neural.fresh(self.params_))

    @property
    def model_(self) -> Callable:
        """The Pyro story: ``model_(x)`` observes rows, and ``model_(n=10)`` simulates them."""
        return partial(self._neural.story, self.module_, self._once("prefix", new_prefix))

    @property
    def guide_(self) -> Callable:
        """The guide for ``model_``."""
        return partial(self._neural.guide, self.module_, self._once("prefix", new_prefix))

    def _example_rows(self) -> tuple[Tensor, ...]:
        return (self._neural.simulate(self.params_, 2, np.random.default_rng(0)).to(self._device),)

    @contextmanager
    def _example(self) -> Iterator[Callable[[], Any]]:
        with isolated(np.random.default_rng(self._seed), self._device):
            yield partial(self._neural.story, self._neural.fresh(self.params_), "net", *self._example_rows())

    def summary(self) -> pd.DataFrame:
        """The network's tensors, with the shape and root mean square of each."""
        self._check_fitted()
        sizes = {
            name: (tuple(value.shape), float(value.double().square().mean().sqrt()))
            for name, value in sorted(self.params_.items())
        }
        return pd.DataFrame.from_dict(sizes, orient="index", columns=["shape", "rms"])

    def _sampled(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> tuple[dict, dict]:
        """The draws are independent, so they come as one chain."""
        subset = Subset({}, (1, request.chains * request.draws), given, x, MOST_REPLICATED // x.shape[1], 20)
        rows, axes = x[subset.rows], {"row": subset.labels}
        groups = {"observed_data": self._cells(in_units(rows.clone(), self._columns), axes)}
        stages = self._neural.checks(self.params_, rows.to(self._device), subset.shape[1], rng)
        for stage, (codes, cells) in stages.items():
            groups[f"{stage}_predictive"] = self._cells(in_units(cells[None].cpu(), self._columns), axes)
            if codes is not None:
                values = codes[None].double().numpy(force=True)
                groups[stage] = {"z": Variable(values, axes | {"latent": range(codes.shape[-1])})}
        return groups, {"inference_method": "svi"}


@dataclass(eq=False, repr=False)
class HeadedEstimator(NeuralEstimator):
    """A model whose network gives the parameters of independent columns."""

    _: KW_ONLY
    variance: Any = None
    precision: str = "auto"

    def _variance(self, default: str) -> dict[str, Any]:
        if not isinstance(self.variance, str | None):
            return {"variance": checks.positive(self.variance, "variance")}
        checks.one_of(self.variance, "variance", (None, *VARIANCES))
        return {"variance": self.variance or default}

    def _in_bfloat16(self, family: NeuralFamily, is_safe: bool) -> bool:
        """By default only for our own large networks over discrete columns: a mean needs more than three digits."""
        checks.one_of(self.precision, "precision", ("auto", "float32", "bfloat16"))
        pays = is_safe and family.n_parameters > _WORTH_BFLOAT16 and has_bfloat16(family.device)
        return pays if self.precision == "auto" else self.precision == "bfloat16"
