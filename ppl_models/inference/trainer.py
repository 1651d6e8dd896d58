"""The gradient loop behind ``method="svi"``."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_models.inference.family import Settings
from ppl_models.inference.runtime import progress_bar
from ppl_models.kernels.rows import Rows, spread_picks

_DECAY, _DECAYS = 0.3, 5


class ScaleRows(Messenger):
    """Make the rows in a plate count as ``total`` rows."""

    def __init__(self, plate: str, total: float) -> None:
        super().__init__()
        self.plate, self.total = plate, total

    def _pyro_sample(self, msg: dict) -> None:
        for frame in msg["cond_indep_stack"]:
            if frame.name == self.plate:
                msg["scale"] = msg["scale"] * (self.total / frame.full_size)


def batch_size(rows: Rows, most: int) -> int:
    """Whole weights that add up to at most ``most`` give batches that are all the rows."""
    return min(most, round(rows.total)) if (rows.weights % 1 == 0).all() else most


def minibatches(rows: Rows, size: int, rng: np.random.Generator) -> Iterator[Rows]:
    """Batches of ``size`` equally weighted rows that stand for all of them, without end."""
    running, weights = rows.weights.cumsum(0), rows.weights.new_full((size,), rows.total / size)
    is_everything = size == rows.total and bool((rows.weights % 1 == 0).all())
    batch = None
    while True:
        if batch is None or not is_everything:
            batch = rows.take(spread_picks(running, rng.random(size)))._replace(weights=weights)
        yield batch


class _Schedule:
    """Cut the learning rate whenever the objective stops rising. The last cut means convergence."""

    def __init__(self, settings: Settings) -> None:
        self.tol, self.max_iter = settings.tol, settings.max_iter
        self.cuts, self.misses, self.best, self.judged = 0, 0, -math.inf, 0

    def update(self, history: list[float]) -> None:
        if not self.tol:  # a fixed number of steps: spread the cuts over them
            self.cuts = len(history) * _DECAYS // (self.max_iter + 1)
        elif len(history) - self.judged >= max(20, self.judged // 16):  # slow progress needs a long average to show
            level, self.judged = float(np.mean(history[self.judged :])), len(history)
            self.misses, self.best = 0 if level > self.best + 10 * self.tol else self.misses + 1, max(level, self.best)
            if self.misses == 2:
                self.cuts, self.misses, self.best = self.cuts + 1, 0, level


def train(
    loss: Callable[[Rows], Tensor],
    batches: Iterator[Rows],
    total: float,
    settings: Settings,
    rate: Callable[[str, Tensor], float],
) -> tuple[np.ndarray, bool]:
    """Fit the parameters in the current store with Adam. Return the ELBO per row at each step, and convergence.

    Args:
        loss: minus the ELBO of all ``total`` rows, estimated from a batch.
        rate: the first learning rate of a parameter, given its name.
    """
    schedule, history, optimiser = _Schedule(settings), [], None
    bar = progress_bar("SVI", None if settings.tol else settings.max_iter, settings.progress)
    with bar, torch.enable_grad(), pyro.validation_enabled(False):  # a trial run has checked the story
        for batch in batches:
            value = torch.as_tensor(loss(batch))
            history.append(-value.item() / total)
            if not math.isfinite(history[-1]):
                raise ValueError(
                    f"The ELBO is {history[-1]} at step {len(history)}. Check that the data and the guide stay within "
                    "each site's support and that scales are constrained to be positive. With prior=None, a variance "
                    "may have fallen to zero."
                )
            if not value.requires_grad:
                return np.array(history), True
            if optimiser is None:
                leaves = [(leaf, rate(name, leaf)) for name, leaf in pyro.get_param_store().named_parameters()]
                rates = sorted({first for _, first in leaves})
                groups = [{"params": [leaf for leaf, own in leaves if own == first]} for first in rates]
                optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
            for group, first in zip(optimiser.param_groups, rates):
                group["lr"] = first * _DECAY**schedule.cuts
            value.backward()
            optimiser.step()
            for leaf, _ in leaves:  # ``zero_grad`` costs a twentieth of a small model's step
                leaf.grad = None
            schedule.update(history)
            bar.update()
            if schedule.cuts == _DECAYS or len(history) == settings.max_iter:
                break
    return np.array(history), schedule.cuts == _DECAYS
