"""A model's state as a JSON record and tensors, and back."""

import os
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from ppl_models import __version__
from ppl_models.components.base import Params
from ppl_models.estimator import checks, integrity
from ppl_models.estimator.anomaly import Calibration
from ppl_models.estimator.fitting import Learned
from ppl_models.estimator.posterior import Bayesian
from ppl_models.inference.family import Family, Fit
from ppl_models.inference.runtime import make_rng
from ppl_models.io import modelfile
from ppl_models.io.columns import label_from_json, label_to_json
from ppl_models.io.schema import Schema


def _to_json(value: Any) -> Any:
    """An option or attribute. Generators, callables and estimators are not saved here."""
    if isinstance(value, Mapping):
        return {"dict": [[label_to_json(key), _to_json(item)] for key, item in value.items()]}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value) or isinstance(value, np.random.Generator | np.random.RandomState | BaseEstimator):
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | set | frozenset | range) or (
        isinstance(value, tuple) and any(isinstance(item, list) for item in value)
    ):
        return [_to_json(item) for item in value]
    return str(value) if isinstance(value, torch.device) else label_to_json(value)


def _from_json(value: Any) -> Any:
    if isinstance(value, dict) and "dict" in value:
        return {label_from_json(key): _from_json(item) for key, item in value["dict"]}
    return [_from_json(item) for item in value] if isinstance(value, list) else label_from_json(value)


def group(tensors: Params, label: str) -> Params:
    return {name.removeprefix(f"{label}."): value for name, value in tensors.items() if name.startswith(f"{label}.")}


class Estimator(Bayesian):
    """A model with all the verbs."""

    @abstractmethod
    def _tensors(self) -> dict[str, Params]:
        """What to save beside the parameters, in named groups."""

    @abstractmethod
    def _rebuild(self, schema: Schema, attributes: dict[str, Any], tensors: Params) -> Family:
        """The family, from what was saved."""

    def _dump(self, calibrated: bool = True) -> tuple[dict[str, Any], Params]:
        record = {
            "model": next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("ppl_models.")),
            "written_by": __version__,
            "options": _to_json(self._fitted_options),
            "schema": self.schema_.to_json(),
            "attributes": _to_json(self._attributes),
            "converged": self.converged_,
            "seed": self._seed,
            "fingerprint": self._fingerprint,
        }
        groups = {"params": self.params_, **self._tensors(), **(self._saved_calibration() if calibrated else {})}
        return record, modelfile.flatten(groups) | {"history": torch.from_numpy(self.history_)}

    def save(self, path: str | os.PathLike) -> None:
        """Write the model to one file, which ``ppl.load`` opens. It holds no pickle and no training rows."""
        self._check_fitted()
        modelfile.write(path, *self._dump())

    @property
    def leaderboard_(self) -> pd.DataFrame:
        """How the candidates fared in the ``auto_fit`` that made this model."""
        if "leaderboard" not in getattr(self, "_attributes", {}):
            raise AttributeError("Only a model from auto_fit has a leaderboard_.")
        return pd.DataFrame(self._attributes["leaderboard"]).set_index("name")

    @property
    def left_out_(self) -> dict[Any, str]:
        """The columns of the training table that are not modelled, and why."""
        self._check_fitted()
        reasons = self._attributes.get("left_out", {})
        return {name: reasons.get(name, "ignored") for name, kind in self.schema_.kinds.items() if kind == "ignore"}

    @classmethod
    def _restore(cls, record: dict[str, Any], tensors: dict[str, Tensor], **options: Any) -> Self:
        integrity.check_record(record, tensors)
        instance = cls(**_from_json(record["options"]) | options)
        schema, attributes = Schema.from_json(record["schema"]), _from_json(record["attributes"])
        integrity.check_schema(schema)
        moved = {name: value.to(checks.usable_device(instance.device)) for name, value in tensors.items()}
        fit = Fit(group(moved, "params"), tensors["history"].numpy(), record["converged"])
        learned = Learned(instance._rebuild(schema, attributes, moved), fit, attributes)
        instance._adopt(schema, learned, make_rng(instance.random_state))
        instance._seed, instance._fingerprint = record["seed"], record["fingerprint"]
        if calibration := group(tensors, "calibration"):
            instance._calibration = integrity.check_calibration(Calibration(**calibration), len(instance._columns))
        return instance
