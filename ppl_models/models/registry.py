"""The models by name, each imported when it is asked for."""

from typing import Any

import ppl_models
from ppl_models.components.base import Params
from ppl_models.estimator.saving import Estimator


def model_class(name: str) -> Any:
    """The public estimator of this name, or None."""
    found = getattr(ppl_models, name) if name in ppl_models.__all__ else None
    return found if isinstance(found, type) and issubclass(found, Estimator) else None


def restore(record: dict[str, Any], tensors: Params, **options: Any) -> Any:
    """The model that a saved record names."""
    if (cls := model_class(name := str(record.get("model")))) is None:
        raise ValueError(f"it holds a {name} model, which this release does not have. Upgrade ppl_models.")
    return cls._restore(record, tensors, **options)
