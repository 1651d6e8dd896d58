"""Splitting a job over rows into cache-sized chunks, and running them on threads.

The split depends on the job alone, so a result does not change with the number of threads, which follows
``torch.get_num_threads()``. A GPU takes chunks as large as its memory allows, one after another.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")
Sums = dict[str, Tensor]

CHUNK_CELLS = 2**18  # numbers that a chunk's working arrays hold
WORTH_A_THREAD = 2**22  # multiplications; below this, waking a thread costs more than it saves
_MOST_TASKS = 32
_GPU_SHARE = 1 / 32  # of its memory, for one working array; the plain kernels hold up to ten
_thread = threading.local()


def _join_pool(openmp: ThreadpoolController) -> None:
    """Torch gets no team of its own in this thread, and other threads keep theirs.

    Once its teams outnumber the cores, OpenMP stops waiting actively, and all later training is several times slower.
    """
    _thread.pooled = True
    torch.get_num_threads()  # torch sets a thread's number on first use, which would undo the limit
    openmp.limit(limits=1)


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    openmp = ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])  # whose limits are per thread
    return ThreadPoolExecutor(workers, "ppl_models", initializer=_join_pool, initargs=(openmp,))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def in_threads(function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """``map``, on the shared pool. A call from within the pool runs in its own thread."""
    if len(items) < 2 or getattr(_thread, "pooled", False) or torch.get_num_threads() < 2:
        return map(function, items)
    return _pool(torch.get_num_threads()).map(function, items)


def split(n: int, parts: int) -> list[slice]:
    """Cut ``range(n)`` into at most ``parts`` nearly equal slices."""
    parts = max(1, min(parts, n))
    return [slice(n * i // parts, n * (i + 1) // parts) for i in range(parts)]


def chunks(n: int, width: int, cost: float = 0) -> list[slice]:
    """Slices over ``n`` rows that each need ``width`` numbers of memory and ``cost`` multiplications."""
    parts = -(-n // max(256, CHUNK_CELLS // width))
    if parts > 1 or n * cost > WORTH_A_THREAD:
        parts += parts % 2
    return split(n, parts)


def gpu_chunks(n: int, width: float, device: torch.device) -> list[slice]:
    """Slices over ``n`` rows that each take ``width`` numbers in the largest working array."""
    numbers = _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory / 8
    return split(n, math.ceil(n * width / numbers))


def add(a: Sums, b: Sums) -> Sums:
    return {name: a[name] + b[name] for name in a}


def sum_chunks(function: Callable[[slice], Sums], parts: Sequence[slice], threads: bool = True) -> Sums:
    """Add up ``function`` over the chunks."""
    if len(parts) == 1 or not threads:
        return reduce(add, map(function, parts))
    tasks = [parts[task] for task in split(len(parts), _MOST_TASKS)]
    return reduce(add, in_threads(lambda task: reduce(add, map(function, task)), tasks))


def fill_chunks(
    out: Tensor, function: Callable[[slice], Tensor], parts: Sequence[slice], threads: bool = True
) -> Tensor:
    """Write ``function`` of each chunk into its rows of ``out``, which is on the CPU."""
    target = out.numpy()

    def run(task: slice) -> None:
        for rows in parts[task]:
            target[rows] = function(rows).cpu().numpy()

    list(in_threads(run, split(len(parts), _MOST_TASKS if threads else 1)))
    return out
