"""Training in epochs, judged on validation rows: early stopping, a schedule, a time limit and checkpoints.

What is judged and kept is a running average of the weights, which lacks most of the noise of the steps.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.checkpoint import Checkpoint
from ppl_models.inference.family import Fit, Settings
from ppl_models.inference.runtime import clock, isolated, progress_bar
from ppl_models.inference.team import Team
from ppl_models.inference.trainer import Course, Optimiser, descend
from ppl_models.kernels.rows import Rows

_CUT, _CUTS = 0.3, 3
_AVERAGE_EVERY = 8  # steps
_LONGEST_EPOCH = 2**16  # rows, where weights make a few rows stand for very many
_CHECKPOINT_SECONDS = 30


class Learner(ABC):
    """A family's side of training."""

    weights: Params  # the leaves, and any running statistics
    memory: Params  # whatever else must outlast a checkpoint, such as persistent chains
    learning_rate: float
    weight_decay = 0.0
    clip: float | None = 4.0  # in usual lengths of the gradient
    judged_every = 1  # steps at the least; epochs between two validations repeat the last score
    is_ready = True  # false while a warm-up makes the validation score beside the point

    @abstractmethod
    def slopes(self, rows: Tensor, epochs: float, rng: np.random.Generator) -> float:
        """Leave on ``weights`` the gradient of the loss of the training rows with these numbers, ``epochs`` in."""

    @abstractmethod
    def validate(self, weights: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        """A score for each row; higher is better."""

    def join(self, team: Team) -> None:
        """Share each batch among these processes."""
        raise NotImplementedError

    def params(self, weights: Params) -> Params:
        """The family's parameters, if training moves in other coordinates."""
        return weights


class Budget(NamedTuple):
    settings: Settings
    deadline: float  # on ``runtime.clock``
    checkpoint: Checkpoint
    team: Team


@dataclass
class _Progress:
    steps: int = 0
    cuts: int = 0
    best_epoch: int = 0
    judged: int = 0  # the step of the last validation
    misses: int = 0  # validations since the last gain or cut
    mark: float = -math.inf  # the score at that time
    history: list[float] = field(default_factory=list)


def _copy(weights: Params) -> Params:
    return {name: value.detach().clone() for name, value in weights.items()}


class Epochs(Course):
    """One run. With ``tol=0`` it makes exactly ``max_iter`` epochs, and still keeps the best."""

    optimiser: Optimiser

    def __init__(self, learner: Learner, rows: Rows, validation: Rows, budget: Budget) -> None:
        self.learner, self.rows, self.validation = learner, rows, validation
        self.settings, self.deadline, self.checkpoint, self.team = budget
        self.length = max(1, min(round(rows.total), max(rows.n, _LONGEST_EPOCH)))
        self.steps_an_epoch = -(-self.length // self.settings.batch_size)
        leaves = [(leaf, learner.learning_rate) for leaf in learner.weights.values() if leaf.requires_grad]
        self.optimiser = Optimiser(leaves, learner.weight_decay, learner.clip)
        self.average, self.best, self.at = _copy(learner.weights), _copy(learner.weights), _Progress()
        self.began = self.saved = clock()
        self.stopped, self.spent = "", 0.0  # the share of the time
        if self.team.size > 1:
            learner.join(self.team)
        self._resume()

    def _groups(self) -> dict[str, Params]:
        adam = self.optimiser.state
        moments = {
            f"{name}.{part}": value
            for name, leaf in self.learner.weights.items()
            for part, value in adam.get(leaf, {}).items()
        }
        kept = {"weights": self.learner.weights, "average": self.average, "best": self.best}
        return kept | {"memory": self.learner.memory, "adam": moments}

    def _resume(self) -> None:
        if self.checkpoint.found is None:
            return
        record, groups = self.checkpoint.found
        self.optimiser.usual_norm, self.at = record["usual_norm"], _Progress(**record["progress"])
        for label, members in self._groups().items():
            for name, value in members.items():
                value.detach().copy_(groups[label][name])

    def _save(self) -> None:
        self.checkpoint.write({"usual_norm": self.optimiser.usual_norm, "progress": asdict(self.at)}, self._groups())
        self.saved = clock()

    def factor(self) -> float:
        """It warms up, is cut at plateaus, and falls to zero over the second half of the epochs or the time."""
        used = max(
            self.at.steps / (self.steps_an_epoch * self.settings.max_iter),
            self.spent,
        )
        return min(_CUT**self.at.cuts, max(2 * (1 - used), 0.0), (self.at.steps + 1) / 20)

    def is_over(self, objective: float) -> bool:
        self.at.steps += 1
        if self.at.steps % _AVERAGE_EVERY == 0:
            self._average()
        if self.deadline < math.inf:
            self.spent = self.team.first((clock() - self.began) / max(self.deadline - self.began, 1e-9))
        return self.spent > 1

    def _average(self) -> None:
        """The average looks back over a twentieth of the steps so far."""
        share = min(1.0, 20 * _AVERAGE_EVERY / max(self.at.steps, 1))
        with torch.no_grad():
            torch._foreach_lerp_(list(self.average.values()), list(self.learner.weights.values()), share)

    def _batches(self, rng: np.random.Generator) -> Iterator[Tensor]:
        picks = self.rows.picks(rng.random(self.length))
        yield from picks[torch.from_numpy(rng.permutation(self.length))].tensor_split(self.steps_an_epoch)

    def _judge(self) -> None:
        """Score the average on the validation rows, with the same random numbers every time."""
        at, rows, rng = self.at, self.validation, np.random.default_rng(self.checkpoint.seed)
        if at.steps < 20 * _AVERAGE_EVERY:
            self._average()
        with isolated(rng, rows.x.device), torch.no_grad():
            scores = self.learner.validate(self.average, rows.x, rng).double()
        score = self.team.first(float((scores @ rows.weights / rows.total).nan_to_num(-math.inf, -math.inf, -math.inf)))
        warming = not self.learner.is_ready and score > -math.inf
        at.history.append(score)
        if score > (at.history[at.best_epoch - 1] if at.best_epoch else -math.inf) or warming:
            self.best, at.best_epoch = _copy(self.average), len(at.history)
        interval, at.judged, at.misses = max(at.steps - at.judged, 1), at.steps, at.misses + 1
        # Weights have to move for a while, and the average to catch up, before a plateau can be told from noise.
        patience = max(3, min(150 // interval, 30), at.steps // interval // 12)
        if score > at.mark + self.settings.tol * patience or warming:
            at.misses, at.mark = 0, score
        elif self.settings.tol and at.misses >= patience:
            at.cuts, at.misses = at.cuts + 1, 0

    def _epoch(self) -> None:
        rng = np.random.default_rng([self.checkpoint.seed, self.at.steps])
        with isolated(rng, self.rows.x.device):
            descend(
                lambda rows: self.learner.slopes(rows, self.at.steps / self.steps_an_epoch, rng),
                self._batches(rng),
                self,
            )
        is_last = len(self.at.history) + 1 == self.settings.max_iter or self.spent > 1
        if is_last or not self.at.history or self.at.steps - self.at.judged >= self.learner.judged_every:
            self._judge()
        else:
            self.at.history.append(self.at.history[-1])

    def _run(self, bar: Any) -> None:
        bar.update(len(self.at.history))
        while (self.at.cuts < _CUTS or not self.settings.tol) and len(self.at.history) < self.settings.max_iter:
            self._epoch()
            bar.set_postfix(validation=f"{self.at.history[-1]:.3f}", refresh=False)
            bar.update()
            if self.spent > 1 and (self.at.cuts < _CUTS or not self.settings.tol):
                self.stopped = "within time_limit. It keeps its best epoch so far."
                return
            if clock() > self.saved + _CHECKPOINT_SECONDS:
                self._save()

    def run(self) -> Fit:
        """The best epoch's weights in float64, and the validation score of each epoch."""
        with progress_bar(
            "Epochs", None if self.settings.tol else self.settings.max_iter, self.settings.progress
        ) as bar:
            try:
                self._run(bar)
            except KeyboardInterrupt:
                self.stopped = "before it was interrupted. It keeps its best epoch so far."
                if not self.at.history:
                    self._judge()
        self._save()
        if not self.at.best_epoch:
            raise ValueError(
                f"The validation score was not finite in any of {len(self.at.history)} epochs. Lower learning_rate."
            )
        params = self.learner.params({name: value.double() for name, value in self.best.items()})
        return Fit(params, np.array(self.at.history), self.at.cuts >= _CUTS and not self.stopped)
