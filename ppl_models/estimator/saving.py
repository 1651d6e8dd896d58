"""A model's state as a JSON record and tensors, and back."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models import __version__
from ppl_models.components.base import Params
from ppl_models.estimator import checks
from ppl_models.estimator.anomaly import Calibration
from ppl_models.estimator.inspection import Inspectable
from ppl_models.inference.family import Fit
from ppl_models.inference.runtime import make_rng
from ppl_models.io import modelfile
from ppl_models.io.columns import label_from_json, label_to_json
from ppl_models.io.schema import Schema


def _to_json(value: Any) -> Any:
    """An option or attribute. Generators and callables are not saved."""
    if isinstance(value, Mapping):
        return {"dict": [[label_to_json(key), _to_json(item)] for key, item in value.items()]}
    if callable(value) or isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return str(value) if isinstance(value, torch.device) else label_to_json(value)


def _from_json(value: Any) -> Any:
    if isinstance(value, dict) and "dict" in value:
        return {label_from_json(key): _from_json(item) for key, item in value["dict"]}
    return [_from_json(item) for item in value] if isinstance(value, list) else label_from_json(value)


def _group(tensors: Params, group: str) -> Params:
    return {name.removeprefix(f"{group}."): value for name, value in tensors.items() if name.startswith(f"{group}.")}


class Estimator(Inspectable):
    """A model with all the verbs."""

    def save(self, path: str | os.PathLike) -> None:
        """Write the model to one file, which ``ppl.load`` opens. It holds no pickle and no training rows."""
        self._check_fitted()
        record = {
            "model": next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("ppl_models.")),
            "written_by": __version__,
            "options": _to_json(self._fitted_options),
            "schema": self.schema_.to_json(),
            "attributes": _to_json(self._attributes),
            "converged": self.converged_,
            "seed": self._seed,
        }
        groups = {"params": self.params_, "prior": self.family_.prior, "calibration": self._calibrated()._asdict()}
        tensors = {f"{group}.{name}": value for group, members in groups.items() for name, value in members.items()}
        modelfile.write(path, record, tensors | {"history": torch.from_numpy(self.history_)})

    @classmethod
    def _restore(cls, record: dict[str, Any], tensors: dict[str, Tensor], device: Any) -> Self:
        model = cls(**_from_json(record["options"]) | {"device": device})
        target, schema = checks.usable_device(device), Schema.from_json(record["schema"])
        prior, params = (
            {name: value.to(target) for name, value in _group(tensors, g).items()} for g in ("prior", "params")
        )
        family = model._family(schema.columns, target, lambda weak: prior)
        # The compiled kernels trust shapes, so these are checked even though the checksum holds.
        if {name: (value.shape, value.dtype) for name, value in params.items()} != {
            name: (shape, torch.float64) for name, shape in family.shapes.items()
        }:
            raise ValueError("its parameters do not suit its columns and options")
        fit = Fit(params, tensors["history"].numpy(), record["converged"])
        model._adopt(schema, family, fit, make_rng(model.random_state), _from_json(record["attributes"]))
        model._seed, model._calibration = record["seed"], Calibration(**_group(tensors, "calibration"))
        return model
