"""Keeping our runs of Pyro apart from each other and from the user's program."""

import math
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import pyro
import torch
from numba.core import event
from pyro.poutine.runtime import _DIM_ALLOCATOR
from tqdm import tqdm

_LOCK = threading.RLock()  # Pyro's handler stack and parameter store, and torch's generator, are global
_DEADLINE = ContextVar("deadline", default=math.inf)


@contextmanager
def isolated(rng: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Run Pyro with an empty parameter store, unseen by the caller's handlers, and seeded from ``rng``."""
    seed = int(rng.integers(2**62))
    gpus = [device] if device.type == "cuda" else []
    with _LOCK, torch.random.fork_rng(gpus), pyro.poutine.block(), pyro.get_param_store().scope():
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        plates, _DIM_ALLOCATOR._stack = _DIM_ALLOCATOR._stack, []  # ``block`` does not hide the caller's plates
        try:
            yield
        finally:
            _DIM_ALLOCATOR._stack = plates


def make_rng(random_state: Any) -> np.random.Generator:
    """A generator of our own. A generator that the user passes in moves on by one draw."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    elif isinstance(random_state, np.random.Generator):
        random_state = random_state.integers(2**62)
    elif random_state is not None and not (isinstance(random_state, int | np.integer) and random_state >= 0):
        raise ValueError(
            f"random_state must be None, a whole number from 0 or a NumPy generator, got {random_state!r}."
        )
    return np.random.default_rng(random_state)


class _Compiling(event.Listener):
    """The seconds that Numba has spent compiling. It does so under a lock, and one kernel may lead to another."""

    depth, seconds, began = 0, 0.0, 0.0

    def on_start(self, _: event.Event) -> None:
        self.began, self.depth = self.began if self.depth else time.monotonic(), self.depth + 1

    def on_end(self, _: event.Event) -> None:
        self.depth -= 1
        self.seconds += 0 if self.depth else time.monotonic() - self.began


event.register("numba:compile", _COMPILING := _Compiling())


def clock() -> float:
    """Seconds, less those spent compiling, so that a budget buys as good a fit just after installing as later."""
    return time.monotonic() - _COMPILING.seconds


@contextmanager
def time_allowed(seconds: float) -> Iterator[None]:
    """Within this, EM, a structure search and training in epochs stop on time, with the best that they have."""
    token = _DEADLINE.set(min(_DEADLINE.get(), clock() + seconds))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def time_left() -> float:
    return _DEADLINE.get() - clock()


def progress_bar(label: str, total: int | None, enabled: bool) -> tqdm:
    """A bar on standard error that appears only once a job has run for two seconds."""
    interval = 0.2 if sys.stderr and sys.stderr.isatty() else 2  # a log file keeps every update
    return tqdm(desc=label, total=total, delay=2, mininterval=interval, leave=False, disable=not enabled)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep in the package this is called."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("ppl_models", "sklearn"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
