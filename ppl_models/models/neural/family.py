"""What neural families share. Their parameters are a module's weights, which have no prior in the story."""

import copy
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppl_models.components.base import MOST_PARAMETERS, Params, Quantity, require
from ppl_models.inference.epochs import Learner
from ppl_models.inference.family import Family, select
from ppl_models.inference.replay import Replay
from ppl_models.inference.runtime import isolated
from ppl_models.inference.team import Team

_MOST_IN_DOUBLE = 2**15  # weights; a larger network answers in float32
_TOO_LARGE = f"The network has over {MOST_PARAMETERS:,} weights, which is the limit."
BLOCK_NUMBERS = 2**20  # of activations at a time


def weights_of(net: nn.Module) -> Params:
    """Its parameters, and any running statistics that it would save."""
    kept = net.state_dict().keys()
    found = itertools.chain(net.named_parameters(), net.named_buffers())
    return {name: value for name, value in found if name in kept and value.is_floating_point()}


def load_weights(net: nn.Module, weights: Params) -> nn.Module:
    for name, value in weights_of(net).items():
        value.detach().copy_(weights[name])
    return net


def own_copy(module: Any, name: str) -> nn.Module:
    require(isinstance(module, nn.Module), f"{name} must be an nn.Module, got {module!r}. Pass it to load too.")
    return copy.deepcopy(module).float()


class _WithinLimit(TorchFunctionMode):
    """Count the numbers that a module's constructor asks for, and stop it before it takes too many."""

    asked = 0

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.randn, torch.rand) and args:
            self.asked += math.prod(args if isinstance(args[0], int) else args[0])
            require(self.asked <= 2 * MOST_PARAMETERS, _TOO_LARGE)
        return function(*args, **kwargs or {})


class NeuralFamily(Family):
    """``build`` makes the module, untrained. It must need no state of the estimator that may change."""

    has_costly_scores = True

    def __init__(self, build: Callable[[], nn.Module], prior: Params, n_columns: int) -> None:
        self.build, self.prior, self.n_columns, self.device = build, prior, n_columns, prior["mean"].device
        with isolated(np.random.default_rng(0), self.device), _WithinLimit():
            self.template: Any = build().to(self.device)
        self.shapes = {name: tuple(value.shape) for name, value in weights_of(self.template).items()}
        self.n_parameters = sum(leaf.numel() for leaf in self.template.parameters() if leaf.requires_grad)
        require(self.n_parameters <= MOST_PARAMETERS, _TOO_LARGE)
        self.dtype = torch.float64 if self.n_parameters <= _MOST_IN_DOUBLE else torch.float32
        self._bound: tuple[Params, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bound": None}

    def fresh(self, params: Params) -> Any:
        """A module of its own with these weights."""
        return load_weights(copy.deepcopy(self.template).to(self.dtype), params).eval()

    def bound(self, params: Params) -> Any:
        """The module with these weights, not to be changed."""
        if (found := self._bound) is None or found[0] is not params:
            found = self._bound = params, self.fresh(params).requires_grad_(False)
        return found[1]

    @property
    def has_cheap_gaps(self) -> bool:
        return False

    def chunks(self, n: int) -> list[slice]:
        return [slice(0, n)]  # each method bounds its own memory, and torch's threads do the work

    @abstractmethod
    def story(
        self, net: Any, prefix: str, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None
    ) -> Tensor:
        """The Pyro model, which registers ``net`` under ``prefix``."""

    def guide(
        self, net: Any, prefix: str, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None
    ) -> Any:
        """Nothing is hidden, unless a family says so."""

    def simulate(self, params: Params, n: int, rng: np.random.Generator) -> Tensor:
        out, step = torch.empty(n, self.n_columns, dtype=torch.float64), max(1, BLOCK_NUMBERS // (self.n_columns + 256))
        with isolated(rng, self.device), torch.no_grad():
            for start in range(0, n, step):
                out[start : start + step] = self.story(self.bound(params), "net", n=min(step, n - start))
        return out

    def replicate(self, draws: Params, x: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        return self.simulate(select(draws, 0), len(rows), rng)[None]

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return {}


class NetLearner(Learner):
    """Descent on a loss that autograd differentiates. A family supplies ``loss`` and ``judge``."""

    shared_loss: Callable[[Tensor, float], Tensor] | None = None

    def __init__(self, family: NeuralFamily, in_bfloat16: bool) -> None:
        self.net: Any = family.build().to(family.device).train()
        self.judged: Any = copy.deepcopy(self.net).eval()
        self.weights, self.memory = weights_of(self.net), {}
        self.learning_rate = 0.003 if family.n_parameters < 2**20 else 0.0015
        self.weight_decay = float(family.prior["weight_decay"])
        self.precision = torch.autocast(family.device.type, torch.bfloat16, enabled=in_bfloat16)
        self.replay = Replay(self.weights.values())

    @abstractmethod
    def loss(self, rows: Tensor, epochs: float) -> Tensor: ...

    @abstractmethod
    def judge(self, net: Any, x: Tensor) -> Tensor: ...

    def is_replayable(self, epochs: float) -> bool:
        """Whether from now on ``loss`` runs the same kernels for every batch, and reads no value back."""
        return False

    def join(self, team: Team) -> None:
        self.shared_loss = team.shared(self.net, self.loss)

    def slopes(self, rows: Tensor, epochs: float, rng: np.random.Generator) -> float:
        if rows.is_cuda and self.shared_loss is None and self.is_replayable(epochs):
            self.replay.backward(lambda rows: self.loss(rows, epochs), rows)
        else:
            (self.shared_loss or self.loss)(rows, epochs).backward()
        return 0.0  # only the validation score steers

    def validate(self, weights: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        net = load_weights(self.judged, weights)
        return torch.cat([self.judge(net, part) for part in x.split(256)])
