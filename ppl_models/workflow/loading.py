"""Opening a saved model."""

import os
from typing import Any

import ppl_models
from ppl_models.estimator.saving import Estimator
from ppl_models.io import modelfile


def load(path: str | os.PathLike, model: Any = None, guide: Any = None, *, device: Any = "cpu") -> Any:
    """Open a file that ``save`` wrote. No code in it is run.

    The file holds the fitted values of a user's own ``model`` and ``guide`` but not their code, so pass them again.
    """
    record, tensors = modelfile.read(path)
    name = str(record.get("model"))
    cls = getattr(ppl_models, name) if name in ppl_models.__all__ else None
    if not (isinstance(cls, type) and issubclass(cls, Estimator)):
        raise ValueError(f"{path} holds a {name} model, which this release does not have. Upgrade ppl_models.")
    try:
        return cls._restore(record, tensors, device=device, guide=guide, **({} if model is None else {"model": model}))
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{path} cannot be opened: {error}") from error
