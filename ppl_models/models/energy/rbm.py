"""The restricted Boltzmann machine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin
from torch import Tensor

from ppl_models.components.base import MOST_PARAMETERS, Params, Quantity, as_parameter, require
from ppl_models.estimator import checks
from ppl_models.io.columns import Column
from ppl_models.kernels.cells import Block, Cells, Dice, binary_states, log_one_plus_exp
from ppl_models.kernels.products import marked_product, product
from ppl_models.kernels.rows import Rows
from ppl_models.models.energy.base import EnergyEstimator
from ppl_models.models.energy.contrast import Contrastive
from ppl_models.models.energy.family import MOST_ENUMERATED, EnergyFamily, Question
from ppl_models.models.states import name_columns

_CODE_DRAWS = 32  # completions of a row with gaps, for ``transform``


class Bipartite(EnergyFamily):
    """Given the hidden layer the cells are independent, and the other way round."""

    def energy(self, params: Params, u: Tensor) -> Tensor:
        own, constant = self.visible(params)
        return constant - own.log_kernel(u) - log_one_plus_exp(self.hidden_logits(params, u)).sum(-1)

    chain_dtype = torch.float32

    def __init__(self, columns: Sequence[Column], n_hidden: int, prior: Params, flat: bool, steps: int | None) -> None:
        super().__init__(columns, prior, flat, steps)
        self.n_hidden, width = n_hidden, len(columns)
        self.shapes = {"weights": (width, n_hidden), "visible_bias": (width,), "hidden_bias": (n_hidden,)}
        if self.real is not None:
            self.shapes["log_sd"] = (int(self.real.sum()),)
        self.n_parameters, self.energy_cost = self.size, width + n_hidden
        self.score_kind = "exact" if self.is_small or n_hidden <= MOST_ENUMERATED else "estimate"
        self.is_quickly_summed = n_hidden <= 10 or (self.real is None and width <= 8)

    def sd(self, params: Params) -> Tensor:
        """Of each real cell given the hidden layer, in standard units; one for a binary cell."""
        ones = torch.ones_like(params["visible_bias"])
        if self.real is None:
            return ones
        least = (self.prior["min_sd"] / self.unit)[self.real].to(ones)
        return ones.masked_scatter(self.real, params["log_sd"].exp().hypot(least))

    def visible(self, params: Params) -> tuple[Cells, Tensor | float]:
        """The cells when every hidden unit is off, and the constant that completes the real ones' squares."""
        bias = params["visible_bias"]
        if self.real is None:
            return Cells(bias, torch.zeros_like(bias), None), 0.0
        inverse = self.sd(params) ** -2
        return Cells(bias * inverse, inverse * self.real, self.real), (bias.square() * inverse * self.real).sum() / 2

    def hidden_logits(self, params: Params, u: Tensor) -> Tensor:
        return product(u if self.real is None else u / self.sd(params), params["weights"], params["hidden_bias"])

    def given(self, params: Params, hidden: Tensor) -> Cells:
        own, pull = self.visible(params)[0], product(hidden, params["weights"].T)
        return own._replace(linear=own.linear + (pull if self.real is None else pull / self.sd(params)))

    def move(self, params: Params, u: Tensor, asked: Question, before: float, beta: float, dice: Dice) -> tuple:
        logits, gain = self.hidden_logits(params, u), None
        if before != beta:
            own, constant = self.visible(params)
            gain = (beta - before) * (own.times(self.base(u), -1).log_kernel(u) - constant)
            gain += log_one_plus_exp(beta * logits).sum(-1)
            gain -= log_one_plus_exp(before * logits).sum(-1) if before else 0  # at first they are not in the density
        cells = self.given(params, dice.coins(beta * logits))
        if beta < 1:
            cells = cells.to_the(beta).times(self.base(u), 1 - beta)
        return cells.times(asked.field).draw(dice).where(asked.free, u), gain

    def summed(self, params: Params, asked: Question, bits: int) -> Iterator[Block] | None:
        if self.n_hidden > MOST_ENUMERATED or 0 <= bits <= max(self.n_hidden - 1, 0):
            return super().summed(params, asked, bits)
        return self._over_hidden(params, asked)

    def _over_hidden(self, params: Params, asked: Question) -> Iterator[Block]:
        u, free, n = asked.u[:, 0], asked.free[:, 0].to(asked.u), len(asked.u)
        own, constant = self.visible(params)
        observed = -constant - (own.precision * u.square()).sum(1, keepdim=True) / 2
        for numbers in self.stretches(self.n_hidden, n * self.n_columns if asked.field else n + self.n_columns):
            hidden = binary_states(self.n_hidden, numbers, u)
            cells = self.given(params, hidden)
            log_weights = observed + u @ cells.linear.T + hidden @ params["hidden_bias"]
            if asked.field:
                cells = cells.times(asked.field)
                yield Block(log_weights + (cells.log_normalisers() * asked.free).sum(-1), cells)
            else:
                yield Block(log_weights + free @ cells.log_normalisers().T, cells)

    def quantities(self, params: Params) -> dict[str, Quantity]:
        """In the data's units."""
        names, units = [column.name for column in self.columns], range(self.n_hidden)
        weights, sd = params["weights"], self.unit * torch.ones_like(params["visible_bias"])
        if self.real is not None:
            least = (self.prior["min_sd"] / self.unit)[self.real]
            sd[..., self.real] *= params["log_sd"].exp().hypot(least)
        hidden_bias = params["hidden_bias"] - ((self.shift / sd)[..., None] * weights).sum(-2)
        found = {
            "components": Quantity(weights.mT, {"unit": units, "column": names}),
            "intercept_visible": Quantity(self.shift + self.unit * params["visible_bias"], {"column": names}),
            "intercept_hidden": Quantity(hidden_bias, {"unit": units}),
        }
        if self.real is not None:
            real = [column.name for column in self.columns if column.kind == "real"]
            found["noise_sd"] = Quantity(sd[..., self.real], {"real_column": real})
        return found


class _Centred(Contrastive):
    """The hidden units see binary cells less their means, which conditions the problem far better."""

    family: Bipartite
    learning_rate = 0.003

    def __init__(
        self, family: Bipartite, rows: Rows, batch_size: int, moves: int | None, rng: np.random.Generator
    ) -> None:
        like = family.unit.float()
        weights = {name: like.new_zeros(shape) for name, shape in family.shapes.items()}
        weights["weights"].normal_(std=min(0.1, 0.3 / family.n_columns**0.5))
        weights["visible_bias"] += family.base(like).linear
        self.centre = (family.prior["mean"] - family.shift).float()
        self.is_sparse = bool(self.centre.mean() < 0.25)
        super().__init__(family, weights, rows, batch_size, moves, rng)
        self.memory["hidden"] = like.new_full((self.memory["chains"].shape[1], family.n_hidden), 0.5)

    def params(self, weights: Params) -> Params:
        return weights | {
            "hidden_bias": weights["hidden_bias"] - self.centre.to(weights["weights"]) @ weights["weights"]
        }

    def restart(self, params: Params, fresh: Tensor) -> None:
        super().restart(params, fresh)
        on = self.family.hidden_logits(params, fresh).sigmoid()
        self.memory["hidden"] = torch.cat([self.memory["hidden"][len(fresh) :], on])

    def contrast(self, data: Tensor, dice: Dice) -> None:
        """With only binary cells, the same gradient from one product each way. The chains wait in the hidden layer."""
        if self.family.real is not None:
            return super().contrast(data, dice)
        weights, visible, hidden = (self.weights[name].detach() for name in self.family.shapes)
        on, hidden = self.memory["hidden"], hidden - product(self.centre[None], weights)[0]
        for move in range(self.moves):
            cells = dice.coins(product(on.gt_(dice.uniform(on)), weights.T, visible))
            cells = torch.cat([cells, data]) if move == self.moves - 1 else cells
            on = marked_product(cells, weights, cells.new_ones(len(cells)), hidden, self.is_sparse).sigmoid_()
        chains = len(cells) - len(data)
        signs = torch.cat([on.new_full((chains,), 1 / chains), on.new_full((len(data),), -1 / len(data))])
        self.memory["hidden"], signed = on[:chains], on * signs[:, None]
        slopes = marked_product(cells.T, signed, -self.centre, total := signed.sum(0), self.is_sparse)
        for leaf, slope in zip(self.weights.values(), (slopes, signs @ cells, total)):
            leaf.grad = slope


@dataclass(eq=False, repr=False)
class RBM(TransformerMixin, EnergyEstimator):
    """Binary or Gaussian columns, each joined to every unit of a binary hidden layer. See ``docs/energy.md``.

    The story, for binary columns::

        components, intercepts ~ Normal(0, weight_scale)
        p(x, h) = exp(intercept_visible @ x + intercept_hidden @ h + h @ components @ x) / Z

    With at most 20 hidden units, or 20 columns that are all binary, every answer is exact. Otherwise it is annealed.

    >>> model = RBM.from_params(components=[[2.0, 2.0]], intercept_visible=[-1, -1], intercept_hidden=[-2])
    >>> model.impute([[1, None], [0, None]]).tolist()
    [[1, 1], [0, 0]]
    """

    n_components: int = 16

    def _family(self, columns: tuple[Column, ...], device: torch.device, prior: Callable[[Any], Params]) -> Bipartite:
        n_hidden = checks.whole_number(self.n_components, "n_components")
        size = n_hidden * len(columns)
        require(size <= MOST_PARAMETERS, f"This RBM has {size:,} weights, and the limit is {MOST_PARAMETERS:,}.")
        return Bipartite(
            columns, n_hidden, prior(partial(Bipartite.weak_prior, columns)), self.prior is None, self._steps
        )

    def _learner(self, family: Bipartite, rows: Rows, batch_size: int, rng: np.random.Generator) -> Contrastive:
        return _Centred(family, rows, batch_size, self._moves, rng)

    @property
    def _bipartite(self) -> Bipartite:
        family = self._told
        assert isinstance(family, Bipartite)
        return family

    @property
    def components_(self) -> np.ndarray:
        """The weights, shape (hidden units, columns). A real column enters divided by its ``noise_sd_``."""
        return self._parameter("components")

    @property
    def intercept_visible_(self) -> np.ndarray:
        """Each column's bias, or its mean when all the units are off."""
        return self._parameter("intercept_visible")

    @property
    def intercept_hidden_(self) -> np.ndarray:
        """Each hidden unit's bias."""
        return self._parameter("intercept_hidden")

    @property
    def noise_sd_(self) -> np.ndarray:
        """The standard deviation of each real column given the hidden layer."""
        return self._parameter("noise_sd")

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of ``transform``."""
        return np.array([f"unit_{k}" for k in range(self._bipartite.n_hidden)], dtype=object)

    def transform(self, X: Any) -> Any:
        """The probability that each hidden unit is on: exact for a complete row, and an estimate for one with gaps."""
        (table, _, x), family = self._read(X), self._bipartite

        def on(rows: Tensor) -> Tensor:
            u = rows.to(self._device) if family.real is None else (rows.to(self._device) - family.shift) / family.unit
            return family.hidden_logits(self.params_, u).sigmoid_().cpu()

        codes = torch.cat([on(part) for part in x.split(4096)])
        for rows in x.isnan().any(1).nonzero()[:, 0].split(256) if codes.sum().isnan() else ():
            codes[rows] = (
                on(family.typical(self.params_, x[rows].to(self._device), _CODE_DRAWS))
                .unflatten(0, (len(rows), -1))
                .mean(1)
            )
        return table.beside(codes.numpy(), list(self.get_feature_names_out()))

    def inverse_transform(self, Z: Any) -> Any:
        """The expected row given each state of the hidden layer, with binary columns at their mode."""
        (table, codes), family = self._read_codes(Z, list(self.get_feature_names_out())), self._bipartite
        return self._decoded(family.in_units(family.given(self.params_, codes.to(self._device)).mean()), table)

    @classmethod
    def from_params(
        cls,
        components: Any,
        intercept_visible: Any,
        intercept_hidden: Any,
        noise_sd: Any = None,
        *,
        columns: Sequence | None = None,
        **options: Any,
    ) -> Self:
        """A machine with these weights. With ``noise_sd``, one for each column, the columns are Gaussian."""
        weights = as_parameter(components, "components")
        require(weights.dim() == 2, "components must be a matrix of hidden units by columns.")
        n_hidden, width = weights.shape
        bias = as_parameter(intercept_visible, "intercept_visible", (width,))
        params = {"weights": weights.T, "hidden_bias": as_parameter(intercept_hidden, "intercept_hidden", (n_hidden,))}
        names = name_columns(columns, width)
        if noise_sd is None:
            cells = [Column(name, "binary", "int64", (0, 1)) for name in names]
            mean, sd = (bias + params["hidden_bias"].sigmoid() @ weights).sigmoid().clamp(0.05, 0.95), bias**0
            params["visible_bias"] = bias
        else:
            cells, mean, sd = (
                [Column(name, "real") for name in names],
                bias,
                as_parameter(noise_sd, "noise_sd", (width,)),
            )
            require(sd > 0, "noise_sd must be positive.")
            params["hidden_bias"] += weights @ (mean / sd)
            params |= {"visible_bias": 0 * bias, "log_sd": 0 * bias}
        return cls(n_hidden, **options)._adopt_known(cells, columns is not None, mean, sd, lambda _: params)
