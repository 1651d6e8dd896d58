"""Opening a saved model."""

import os
from typing import Any

import ppl_models
from ppl_models.estimator.saving import Estimator
from ppl_models.io import modelfile


def load(path: str | os.PathLike, *, device: Any = "cpu") -> Any:
    """Open a file that ``save`` wrote. No code in it is run."""
    record, tensors = modelfile.read(path)
    name = str(record.get("model"))
    cls = getattr(ppl_models, name) if name in ppl_models.__all__ else None
    if not (isinstance(cls, type) and issubclass(cls, Estimator)):
        raise ValueError(f"{path} holds a {name} model, which this release does not have. Upgrade ppl_models.")
    try:
        return cls._restore(record, tensors, device)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{path} cannot be opened: {error}") from error
