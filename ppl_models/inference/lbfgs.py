"""SciPy's L-BFGS, with its BLAS held to one thread: idle BLAS threads spin, and halve the speed of the objective."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import scipy.optimize
from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_limits: list[Any] = []  # of the runs in progress, oldest first


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so limits are undone newest first, whichever run ends."""
    with _LOCK:
        _limits.append(_blas().limit(limits=1))
    try:
        yield
    finally:
        with _LOCK:
            _limits.pop().restore_original_limits()


def minimise(objective: Callable, start: np.ndarray, history: list[float], bar: Any, **options: Any) -> Any:
    """``objective`` gives a loss and its gradient. Each step adds minus the loss to ``history``."""

    def note(intermediate_result: Any) -> None:
        history.append(-intermediate_result.fun)
        bar.update()

    with _one_blas_thread():
        return scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", callback=note, options=options)
