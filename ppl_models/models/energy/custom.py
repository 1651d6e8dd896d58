"""A model from the user's own energy function."""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ppl_models.components.base import Params, Quantity, as_parameter, require
from ppl_models.estimator import checks
from ppl_models.estimator.saving import group
from ppl_models.io.columns import Column
from ppl_models.kernels.cells import Dice
from ppl_models.kernels.rows import Rows, spread_picks
from ppl_models.models.energy.base import EnergyEstimator
from ppl_models.models.energy.contrast import Contrastive
from ppl_models.models.energy.family import EnergyFamily, Question

_LOCK = threading.RLock()  # a call puts its parameters into the module for a moment
_MOST_IN_UNITS = 100  # parameters; a larger module is taken for a neural network
_MOST_FLIPS, _LEAPS = 16, 3
_STEP_SIZES = 0.02, 1.0  # of a leap, in standard units. Each move draws its own, so nothing needs tuning


class UserEnergy(EnergyFamily):
    def energy(self, params: Params, u: Tensor) -> Tensor:
        x = (self.shift + self.unit * u).reshape(-1, self.n_columns).to(self.dtype)
        if isinstance(self.function, nn.Module):
            with _LOCK:
                values = torch.func.functional_call(self.function, params, (x,))
        else:
            values = self.function(x)
        if not isinstance(values, Tensor) or values.shape not in ((len(x),), (len(x), 1)):
            found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"energy must return a tensor with one number for each of {len(x)} rows, got {found}.")
        return values.reshape(u.shape[:-1]).to(u)

    most_steps = 4000

    @staticmethod
    def weak_prior(columns: Sequence[Column], rows: Rows) -> Params:
        """The user's parameters may be in the data's units, or in their inverse square."""
        prior = EnergyFamily.weak_prior(columns, rows)
        reach = torch.cat([prior["mean"].abs(), prior["scale"].square(), prior["scale"] ** -2]).max()
        return prior | {"weight_scale": 10 * reach}

    def __init__(self, columns: Sequence[Column], function: Any, prior: Params, flat: bool, steps: int | None) -> None:
        super().__init__(columns, prior, flat, steps)
        self.function, self.dtype, self.start = function, torch.float64, {}
        if isinstance(function, nn.Module):
            self.function = copy.deepcopy(function).to(self.unit).eval()
            self.start = {name: leaf.detach() for name, leaf in self.function.named_parameters() if leaf.requires_grad}
            self.function.requires_grad_(False)
        self.shapes = {name: tuple(value.shape) for name, value in self.start.items()}
        self.n_parameters = self.size
        self.energy_cost = len(columns) + max((max(shape, default=1) for shape in self.shapes.values()), default=0)
        self.score_kind = "exact" if self.is_small else "estimate"
        self.is_quickly_summed = self.is_small and len(columns) <= 8
        self._try_out()

    def _try_out(self) -> None:
        base = self.base(self.unit)
        u = base._replace(linear=base.linear.expand(7, -1)).draw(Dice(np.random.default_rng(0)))
        try:
            values = self.energy(self.start, u)
        except RuntimeError:  # the function holds float32 tensors
            self.dtype = torch.float32
            values = self.energy(self.start, u)
        require(
            not values.requires_grad,
            "energy uses tensors that need a gradient, which fit cannot reach. Make it an nn.Module that holds them.",
        )
        require(values > -math.inf, "energy must not return NaN or minus infinity.")
        with torch.enable_grad():
            smooth = self.real is None or self.energy(self.start, u.requires_grad_()).requires_grad
        require(smooth, "An energy of real columns must be differentiable in them: write it with torch operations.")

    def move(self, params: Params, u: Tensor, asked: Question, before: float, beta: float, dice: Dice) -> tuple:
        """Metropolis moves: a fresh draw, flips of binary cells, and a Hamiltonian leap of the real ones."""
        base = self.base(u)
        start = base.times(asked.field)

        def excess(cells: Tensor) -> Tensor:
            return (-self.energy(params, cells) - base.log_kernel(cells)).nan_to_num(-math.inf, math.inf, -math.inf)

        def chosen(proposal: Tensor, correction: Tensor | float) -> tuple[Tensor, Tensor]:
            proposed = excess(proposal)
            accept = dice.uniform(now).log() < beta * (proposed - now) + correction
            return proposal.where(accept[..., None], u), proposed.where(accept, now)

        gain = (beta - before) * (now := excess(u))
        u, now = chosen(start._replace(linear=start.linear.expand_as(u)).draw(dice).where(asked.free, u), 0.0)
        coins = asked.free if self.real is None else asked.free & ~self.real
        if coins.any():
            flips = min(_MOST_FLIPS, self.n_columns)
            for at in (dice.uniform(u) + coins).topk(flips).indices.split(1, -1):
                turn = torch.zeros_like(u, dtype=torch.bool).scatter_(-1, at, True) & coins
                proposal = (1 - u).where(turn & (dice.uniform(now) < 0.9)[..., None], u)  # always flipping could cycle
                u, now = chosen(proposal, start.log_kernel(proposal) - start.log_kernel(u))
        if self.real is not None:
            moving = asked.free & self.real
            proposal, lost = _leap(lambda cells: start.log_kernel(cells) + beta * excess(cells), u, moving, start, dice)
            u, now = chosen(proposal, start.log_kernel(proposal) - start.log_kernel(u) + lost)
        return u, gain

    def quantities(self, params: Params) -> dict[str, Quantity]:
        return {
            name: Quantity(params[name], {f"{name}_dim_{axis}": range(size) for axis, size in enumerate(shape)})
            for name, shape in self.shapes.items()
        }


def _leap(log_density: Callable, u: Tensor, moving: Tensor, start: Any, dice: Dice) -> tuple[Tensor, Tensor]:
    """The end of a short Hamiltonian path, and the kinetic energy lost on it."""
    low, high = _STEP_SIZES
    size = low * (high / low) ** dice.uniform(u[..., :1]) * moving / (start.precision + 0.5).sqrt()
    first = momentum = dice.normal(u) * moving
    for _ in range(_LEAPS):
        with torch.enable_grad():
            middle = (u + size * momentum / 2).detach().requires_grad_()
            (slope,) = torch.autograd.grad(log_density(middle).sum(), middle)
        momentum = momentum + size * slope.nan_to_num(0.0, 0.0, 0.0)
        u = middle.detach() + size * momentum / 2
    return u, (first.square() - momentum.square()).sum(-1) / 2


class _Leaping(Contrastive):
    """A module with few parameters may have them in the data's units, and far from their best values.

    So it is first fitted by conditional noise-contrastive estimation with L-BFGS, which does not mind units. Each
    parameter then moves in steps that change the energy about equally.
    """

    family: UserEnergy
    annealing_steps = 100  # each is several moves

    def __init__(self, family: UserEnergy, rows: Rows, batch_size: int, moves: int, rng: np.random.Generator) -> None:
        super().__init__(
            family, {name: value.clone() for name, value in family.start.items()}, rows, batch_size, moves, rng
        )
        self.origin: Params = {}
        if 0 < family.size <= _MOST_IN_UNITS:
            data = self.data[spread_picks(rows.weights.cumsum(0), rng.random(1000))]
            self._approach(data, Dice(rng))
            self.origin = {name: leaf.detach() for name, leaf in self.weights.items()}
            self.units, self.shrinkage = self._units(data[::8]), 0.0
            self.weights = {name: torch.zeros_like(value).requires_grad_() for name, value in self.origin.items()}

    def _approach(self, data: Tensor, dice: Dice) -> None:
        """Learn to tell each row from a disturbed copy, which needs no log Z."""
        real, start = self.family.real, {name: leaf.detach().clone() for name, leaf in self.weights.items()}
        other = (1 - data).where(dice.uniform(data) < min(0.5, 1 / data.shape[1]), data)
        both = torch.stack([data, other if real is None else (data + dice.normal(data)).where(real, other)])
        lbfgs = torch.optim.LBFGS(list(self.weights.values()), max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            lbfgs.zero_grad()
            energies, squares = (
                self.family.energy(self.weights, both),
                (leaf.square().sum() for leaf in self.weights.values()),
            )
            value = softplus(energies[0] - energies[1]).mean() + self.shrinkage * sum(squares) / 2
            value.backward()
            return value.detach()

        before = loss()
        with contextlib.suppress(RuntimeError, IndexError):  # a line search that overflowed
            lbfgs.step(loss)
        if not loss() < before:
            self.weights = {name: value.requires_grad_() for name, value in start.items()}

    def _units(self, data: Tensor) -> Params:
        leaves = list(self.weights.values())
        slopes = [
            torch.autograd.grad(self.family.energy(self.weights, row[None])[0], leaves, materialize_grads=True)
            for row in data
        ]
        spreads = (torch.stack(own).std(0) for own in zip(*slopes))
        return {name: (1 / spread).where(spread > 1e-12, 1.0) for name, spread in zip(self.weights, spreads)}

    def params(self, weights: Params) -> Params:
        return {name: origin + self.units[name] * weights[name] for name, origin in self.origin.items()} or weights


@dataclass(eq=False, repr=False)
class EnergyModel(EnergyEstimator):
    """p(x) = exp(-energy(x)) / Z, for your own ``energy`` of binary or real columns. See ``docs/energy.md``.

    ``energy`` maps a tensor of rows to one number for each. If it is an ``nn.Module``, ``fit`` trains a copy of it.
    With at most 20 columns, all binary, every answer is exact. Otherwise it is annealed.

    >>> model = EnergyModel.from_params(lambda x: (x[:, 0] - x[:, 1]).abs(), columns=2, kind="binary")
    >>> round(math.exp(model.log_partition()), 3)  # 2 + 2 / e
    2.736
    """

    energy: Any = None

    def _family(self, columns: tuple[Column, ...], device: torch.device, prior: Callable[[Any], Params]) -> UserEnergy:
        require(
            callable(self.energy),
            f"energy must be a function or nn.Module, got {self.energy!r}. Pass energy= to load too.",
        )
        hyperparameters = prior(partial(UserEnergy.weak_prior, columns))
        return UserEnergy(columns, self.energy, hyperparameters, self.prior is None, self._steps)

    def _learner(self, family: UserEnergy, rows: Rows, batch_size: int, rng: np.random.Generator) -> Contrastive:
        with torch.enable_grad():
            return _Leaping(family, rows, batch_size, self._moves or 1, rng)

    @staticmethod
    def _fixed(family: Any) -> Params:
        """A module's buffers and frozen parameters."""
        state = family.function.state_dict() if isinstance(family.function, nn.Module) else {}
        return {name: value for name, value in state.items() if name not in family.shapes}

    def _evidence(self) -> dict[str, Params]:
        return super()._evidence() | {"code": self._fixed(self._told)}

    def _checked(self, family: Any, tensors: Params) -> Any:
        own, saved = self._fixed(family), group(tensors, "code")
        shapes = [{name: value.shape for name, value in part.items()} for part in (own, saved)]
        require(shapes[0] == shapes[1], "its buffers do not suit this energy")
        for name, value in own.items():
            value.copy_(saved[name])
        return super()._checked(family, tensors)

    @property
    def energy_(self) -> Any:
        """The fitted energy: a float64 copy of the module, or the function as it was given."""
        family = self._told
        assert isinstance(family, UserEnergy)
        if not isinstance(family.function, nn.Module):
            return family.function
        with _LOCK:
            module = copy.deepcopy(family.function)
        module.load_state_dict(self.params_, strict=False)
        return module

    @classmethod
    def from_params(
        cls, energy: Any, columns: Any, kind: str = "real", mean: Any = 0.0, scale: Any = 1.0, **options: Any
    ) -> Self:
        """A model with this energy as it stands.

        Args:
            columns: their number, or their names.
            kind: ``"binary"`` or ``"real"``.
            mean, scale: roughly where real rows lie. Annealing starts from there.
        """
        checks.one_of(kind, "kind", cls._kinds)
        named = not isinstance(columns, int | np.integer)
        names = list(columns if named else range(checks.whole_number(columns, "columns")))
        width = len(names)
        cells = [Column(name, "real") if kind == "real" else Column(name, "binary", "int64", (0, 1)) for name in names]
        centre, spread = (
            as_parameter(value, name, (width,) if np.ndim(value) else ()).expand(width).clone()
            for name, value in {"mean": mean if kind == "real" else 0.5, "scale": scale}.items()
        )
        return cls(energy, **options)._adopt_known(cells, named, centre, spread, lambda family: family.start)
