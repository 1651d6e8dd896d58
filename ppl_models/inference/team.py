"""Training in several processes, as ``torchrun`` starts them. Each holds all the rows, and takes a share of a batch."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class _Loss(nn.Module):
    """``DistributedDataParallel`` follows only what happens inside ``forward``."""

    def __init__(self, net: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.forward = net, loss


class Team:
    """The processes that train together. A team of one does nothing."""

    def __init__(self, wanted: bool | None = False, device: torch.device | None = None) -> None:
        is_running = dist.is_available() and dist.is_initialized()
        is_launched = is_running or ("LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1)
        if wanted and not is_launched:
            raise ValueError("distributed=True needs several processes. Start the program with torchrun.")
        self.size, self.rank = 1, 0
        if is_launched and wanted is not False:
            if not is_running:
                dist.init_process_group("nccl" if device is not None and device.type == "cuda" else "gloo")
                atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
            self.size, self.rank = dist.get_world_size(), dist.get_rank()

    def first(self, value: Any) -> Any:
        """The first process's value, so that all decide alike."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def check_same(self, job: Any) -> None:
        jobs = [None] * self.size
        dist.all_gather_object(jobs, job)
        if len(set(jobs)) > 1:
            raise ValueError(
                "The processes were given different rows or options. Give each all the rows, and they will share the "
                "work; or pass distributed=False for separate fits."
            )

    def shared(self, net: nn.Module, loss: Callable[[Tensor, float], Tensor]) -> Callable[[Tensor, float], Tensor]:
        """A batch's mean ``loss``, whose gradient is the same as in one process."""
        if self.size == 1:
            return loss
        together = nn.parallel.DistributedDataParallel(_Loss(net, loss), find_unused_parameters=True)

        def own_share(rows: Tensor, epochs: float) -> Tensor:
            own = rows[self.rank :: self.size]
            return together(own if len(own) else rows[:1], epochs) * (len(own) * self.size / len(rows))

        return own_share
