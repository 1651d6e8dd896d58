"""The gradient loop behind ``method="svi"`` and every model that is trained in epochs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppl_models.inference.family import Settings
from ppl_models.inference.runtime import progress_bar
from ppl_models.kernels.rows import Rows, spread_picks

_DECAY, _DECAYS = 0.3, 5
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False, "maximize": False}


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


class Optimiser:
    """Adam over leaves that each have a first learning rate, with decoupled weight decay on matrices."""

    def __init__(self, leaves: list[tuple[Tensor, float]], decay: float = 0.0, clip: float | None = None) -> None:
        self.leaves, self.clip, self.usual_norm = [leaf for leaf, _ in leaves], clip, math.inf
        self.groups: dict[tuple, list[Tensor]] = {}
        for leaf, rate in leaves:
            self.groups.setdefault((rate, decay * (leaf.dim() > 1), leaf.dtype, leaf.device), []).append(leaf)
        self.state = {
            leaf: {
                "exp_avg": torch.zeros_like(leaf),
                "exp_avg_sq": torch.zeros_like(leaf),
                "step": leaf.new_zeros((), dtype=torch.float32),
            }
            for leaf in self.leaves
        }

    def _clipped(self) -> bool:
        """Shorten a gradient to ``clip`` times the usual length. One that is not finite is of no use."""
        slopes = [leaf.grad for leaf in self.leaves if leaf.grad is not None]
        norm = math.hypot(*torch.stack(torch._foreach_norm(slopes)).tolist()) if slopes else 0.0
        if not math.isfinite(norm):
            return False
        if norm > (longest := (self.clip or 0) * self.usual_norm) > 0:
            torch._foreach_mul_(slopes, longest / norm)
            norm = longest
        self.usual_norm = norm if self.usual_norm in (0, math.inf) else 0.95 * self.usual_norm + 0.05 * norm
        return True

    def step(self, factor: float) -> None:
        """It calls the kernel of ``torch.optim.AdamW``, which itself costs a quarter of a small model's step."""
        with torch.no_grad():
            for (rate, decay, *_), members in self.groups.items() if self.clip is None or self._clipped() else ():
                if moving := [leaf for leaf in members if leaf.grad is not None]:
                    first, second, steps = map(list, zip(*(self.state[leaf].values() for leaf in moving)))
                    slopes: list[Any] = [leaf.grad for leaf in moving]
                    torch._foreach_add_(steps, 1)
                    torch._fused_adamw_(
                        moving, slopes, first, second, [], steps, lr=rate * factor, weight_decay=decay, **_ADAM
                    )
        for leaf in self.leaves:
            leaf.grad = None


class Course(ABC):
    """What sets the learning rate and ends the training."""

    optimiser: Optimiser | None = None

    @abstractmethod
    def factor(self) -> float:
        """The share of the first learning rate for the next step."""

    @abstractmethod
    def is_over(self, objective: float) -> bool:
        """Take note of a step."""


def descend(slopes: Callable[[Any], float], batches: Iterable, course: Course) -> None:
    """The loop. ``slopes`` leaves a batch's gradient on the leaves, and returns its objective per row."""
    with torch.enable_grad(), pyro.validation_enabled(False):  # a trial run has checked the story
        for batch in batches:
            objective = slopes(batch)
            if course.optimiser is not None:
                course.optimiser.step(course.factor())
            if course.is_over(objective):
                break


class _Plateaus(Course):
    """Cut the learning rate whenever the objective stops rising. The last cut means convergence."""

    def __init__(self, settings: Settings, bar: Any) -> None:
        self.tol, self.max_iter, self.bar = settings.tol, settings.max_iter, bar
        self.cuts, self.misses, self.best, self.judged = 0, 0, -math.inf, 0
        self.history: list[float] = []

    def factor(self) -> float:
        return _DECAY**self.cuts

    def is_over(self, objective: float) -> bool:
        history = self.history
        history.append(objective)
        self.bar.update()
        if self.optimiser is None:  # there is nothing to train
            self.cuts = _DECAYS
        elif not self.tol:  # a fixed number of steps: spread the cuts over them
            self.cuts = len(history) * _DECAYS // (self.max_iter + 1)
        elif len(history) - self.judged >= max(20, self.judged // 16):  # slow progress needs a long average to show
            level, self.judged = float(np.mean(history[self.judged :])), len(history)
            self.misses, self.best = 0 if level > self.best + 10 * self.tol else self.misses + 1, max(level, self.best)
            if self.misses == 2:
                self.cuts, self.misses, self.best = self.cuts + 1, 0, level
        return self.cuts == _DECAYS or len(history) == self.max_iter


def train(
    loss: Callable[[Rows], Tensor],
    batches: Iterator[Rows],
    total: float,
    settings: Settings,
    rate: Callable[[str, Tensor], float],
) -> tuple[np.ndarray, bool]:
    """Fit the parameters in the current store. Return the ELBO per row at each step, and convergence.

    Args:
        loss: minus the ELBO of all ``total`` rows, estimated from a batch.
        rate: the first learning rate of a parameter, given its name.
    """

    def slopes(batch: Rows) -> float:
        value = torch.as_tensor(loss(batch))
        if not math.isfinite(elbo := -value.item() / total):
            raise ValueError(
                f"The ELBO is {elbo} at step {len(course.history) + 1}. Check that the data and the guide stay within "
                "each site's support and that scales are constrained to be positive. With prior=None, a variance "
                "may have fallen to zero."
            )
        if value.requires_grad:
            value.backward()
            if course.optimiser is None:  # the first step has filled the store
                named = pyro.get_param_store().named_parameters()
                course.optimiser = Optimiser([(leaf, rate(name, leaf)) for name, leaf in named])
        return elbo

    with progress_bar("SVI", None if settings.tol else settings.max_iter, settings.progress) as bar:
        descend(slopes, batches, course := _Plateaus(settings, bar))
    return np.array(course.history), course.cuts == _DECAYS
