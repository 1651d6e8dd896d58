"""Opening a saved model or a network file."""

import os
from typing import Any

import ppl_models
from ppl_models.io import modelfile
from ppl_models.io.networks import parse_network
from ppl_models.models.registry import restore

_OPTIONS = {"energy", "encoder", "decoder", "network", "n_importance_samples", "n_particles"}


def load(path: str | os.PathLike, model: Any = None, guide: Any = None, *, device: Any = "cpu", **code: Any) -> Any:
    """Open a file that ``save`` wrote. No code in it is run.

    The file holds the fitted values of a user's own ``model`` and ``guide`` but not their code, so pass them again.
    The same goes for an ``energy``, ``encoder``, ``decoder`` or ``network``, by that name.
    ``n_importance_samples`` and ``n_particles`` may be changed.
    """
    if unknown := sorted(code.keys() - _OPTIONS):
        raise TypeError(f"load takes no {unknown[0]}, only model, guide, device and {sorted(_OPTIONS)}.")
    record, tensors = modelfile.read(path)
    if "job" in record:
        raise ValueError(f"{path} is a training checkpoint. Pass it as checkpoint= and call fit, then save the model.")
    try:
        given = {name: value for name, value in {"model": model, "guide": guide, **code}.items() if value is not None}
        return restore(record, tensors, device=device, **given)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = error if type(error) is ValueError else f"its parts do not agree ({type(error).__name__}: {error})"
        raise ValueError(f"{path} cannot be opened: {cause}") from error


def read_network(path: str | os.PathLike) -> Any:
    """The ``BayesianNetwork`` or ``MarkovNetwork`` in a ``.bif`` or ``.uai`` file, which may be compressed as ``.gz``.

    In a UAI file, variables and states are the integers from 0.
    """
    file = parse_network(path)
    try:
        return (ppl_models.BayesianNetwork if file.directed else ppl_models.MarkovNetwork)._from_file(file)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
