"""Recording a training step on a GPU once, and replaying it. Launching its kernels costs more than running them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    rows: Tensor  # where it reads the batch
    slopes: list[Tensor | None]  # and where it writes the gradient


class Replay:
    """One CUDA graph for each size of batch. The loss must run the same kernels for every batch, and wait for none."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.leaves = [leaf for leaf in weights if leaf.requires_grad]
        self.recordings: dict[int, _Recording] = {}

    def _take_slopes(self) -> list[Tensor | None]:
        slopes = [leaf.grad for leaf in self.leaves]
        for leaf in self.leaves:
            leaf.grad = None
        return slopes

    def _record(self, loss: Callable[[Tensor], Tensor], rows: Tensor) -> _Recording:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([rows.device]):  # a resumed fit records at another step, and must draw the same
            with torch.cuda.stream(stream):
                loss(rows).backward()  # libraries set themselves up at their first call, which cannot be recorded
            self._take_slopes()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                loss(rows).backward()
        return _Recording(graph, rows, self._take_slopes())

    def backward(self, loss: Callable[[Tensor], Tensor], rows: Tensor) -> None:
        """Leave the gradient of ``loss(rows)`` on the weights."""
        with torch.cuda.device(rows.device):
            if len(rows) not in self.recordings:
                self.recordings[len(rows)] = self._record(loss, rows.clone())
            recording = self.recordings[len(rows)]
            recording.rows.copy_(rows)
            recording.graph.replay()
        for leaf, slope in zip(self.leaves, recording.slopes):
            leaf.grad = slope
