"""The linear Gaussian autoregression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
import scipy.linalg
import torch
from scipy import stats
from torch import Tensor

from ppl_models.components.base import Params, Quantity, as_parameter, require
from ppl_models.components.gaussian import SINGULAR, roots_of
from ppl_models.components.scales import measure
from ppl_models.distributions.priors import Wishart, Within
from ppl_models.distributions.sequences import Autoregression
from ppl_models.distributions.supports import PrecisionMatrices
from ppl_models.estimator import checks
from ppl_models.estimator.sequential import SequenceModel
from ppl_models.inference.sequence_family import Outlook, ShortMemoryFamily, plate_shape
from ppl_models.io.columns import Column
from ppl_models.io.schema import Schema
from ppl_models.kernels import gaussian
from ppl_models.kernels.autoregression import Completed, Windows, form_of
from ppl_models.kernels.chunks import Sums
from ppl_models.kernels.noise import bartlett, normal
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.sequences import SequenceRows, Sequences
from ppl_models.models.states import name_columns

MOST_LAGGED = 2**11  # order times columns


class Autoregressive(ShortMemoryFamily):
    """Its parameters act on standardised steps: ``weights`` on the steps before, oldest first, and on a 1."""

    has_local_optima = False

    def story(self, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None, length: int = 1) -> Tensor:
        """Each step is a weighted sum of the steps before it, plus Gaussian noise."""
        around_zero = (
            dist.Normal(0.0, self.prior["weight_precision"].rsqrt()).expand(self.shapes["weights"]).to_event(2)
        )
        wishart = Within(
            lambda: Wishart(self.prior["degrees_of_freedom"], self.scatter.sqrt()), self.shapes["roots"], self.support
        )
        weights = pyro.sample("weights", around_zero.mask(False) if self.flat else around_zero)
        precision = pyro.sample("precision", wishart.mask(False) if self.flat else wishart)
        n, length = plate_shape(x, n, length)
        with pyro.plate("rows", n, dim=-1):
            steps = Autoregression(
                weights, torch.linalg.cholesky(precision), self.prior["mean"], self.prior["scale"], length
            )
            return pyro.sample("x", steps, obs=x)

    def __init__(self, names: list, order: int, prior: Params, flat: bool) -> None:
        d = len(names)
        require(prior["degrees_of_freedom"] > d, f"prior['degrees_of_freedom'] must exceed the {d} columns.")
        for name in ("scale", "covariance", "weight_precision"):
            require((prior[name] > 0) & (prior[name].dim() < 2), f"prior[{name!r}] must be positive, and not a matrix.")
        self.names, self.order, self.prior, self.flat, self.n_columns = names, order, prior, flat, d
        self.scatter, self.extra_rows = (
            torch.diag(prior["covariance"] / prior["scale"] ** 2),
            prior["degrees_of_freedom"] - d - 1,
        )
        self.support = PrecisionMatrices(torch.ones_like(prior["scale"]), torch.zeros_like(prior["scale"]))
        self.shapes, self.n_parameters = (
            {"weights": (d, order * d + 1), "roots": (d, d)},
            d * (order * d + 1) + d * (d + 1) // 2,
        )
        self.memory = order
        self.row_cost, self.row_width = 2.0 * ((order + 1) * d) ** 2, 4 * d

    def sites(self, params: Params) -> Params:
        return {"weights": params["weights"], "precision": params["roots"] @ params["roots"].mT}

    def params_from(self, sites: Params) -> Params:
        return {"weights": sites["weights"], "roots": torch.linalg.cholesky(sites["precision"])}

    def _windows(self, x: Sequences) -> Windows:
        if self not in x.derived:
            x.derived[self] = Windows(x, self.prior["mean"], self.prior["scale"], self.order)
        return x.derived[self]

    def _completed(self, params: Params, windows: Windows, rng: np.random.Generator | None = None) -> Completed:
        return windows.complete(form_of(params["weights"], params["roots"]).numpy(force=True), rng)

    def starts(self, rows: Rows, numbers: range, rng: np.random.Generator) -> Params:
        """A random walk that leans back to the mean, so that gaps start out interpolated."""
        identity, weights = (
            torch.eye(self.n_columns).to(self.scatter),
            self.scatter.new_zeros(1, *self.shapes["weights"]),
        )
        if self.order:
            weights[0, :, -1 - self.n_columns : -1] = 0.5 * identity
        return {"weights": weights, "roots": identity[None]}

    def _expect_block(self, params: Params, x: Sequences, weights: np.ndarray, rng: np.random.Generator | None) -> Sums:
        windows, form = self._windows(x), form_of(params["weights"], params["roots"]).numpy(force=True)
        score, gram = windows.total(form, weights)
        if rng is not None and len(windows.hidden):
            gram = windows.sums(form, windows.complete(form, rng), weights, spread=False)[1]
        total = score + gram[-1, -1] * gaussian.log_determinant(params["roots"])
        return {"gram": torch.from_numpy(gram).to(total), "log_likelihood": total}

    def _regress(self, params: Params, gram: Tensor, rng: np.random.Generator | None = None) -> tuple[Tensor, Tensor]:
        """The weights' mode or a draw given the old noise, and the scatter that they leave."""
        d, split = self.n_columns, self.order * self.n_columns
        order = [*range(split), split + d, *range(split, split + d)]
        gram = gram[..., order, :][..., order].nan_to_num()
        inputs, cross = gram[..., :-d, :-d], gram[..., -d:, :-d]
        (sizes, ways), (precisions, axes) = map(
            torch.linalg.eigh, (inputs, self.sites(params)["precision"].nan_to_num())
        )
        sizes, precisions = sizes[..., None, :].clamp(min=0), precisions[..., None]
        bends = precisions * sizes + (0 if self.flat else self.prior["weight_precision"])
        weights = precisions * (axes.mT @ cross @ ways) / bends
        if self.flat:  # along a direction in which the inputs never vary, any weight fits
            weights = weights.where(sizes > 1e-14 * sizes[..., -1:], 0.0)
        if rng is not None:
            weights += normal(weights.shape, weights, rng) / bends.sqrt()
        weights = axes @ weights @ ways.mT
        both = torch.cat([-weights, torch.eye(d).to(weights).expand(len(weights), d, d)], -1)
        return weights, both @ gram @ both.mT + (0 if self.flat else self.scatter)

    def maximise(self, params: Params, sums: Sums) -> Params:
        weights, scatter = self._regress(params, sums["gram"])
        rows = sums["gram"][..., -1:, -1:] + (0 if self.flat else self.extra_rows)
        roots = gaussian.precision_roots(scatter / rows)
        return {"weights": weights, "roots": roots.masked_fill((roots.abs() > 1 / SINGULAR) & self.flat, torch.nan)}

    def draw(self, params: Params, sums: Sums, rng: np.random.Generator) -> Params:
        weights, scatter = self._regress(params, sums["gram"], rng)
        white = bartlett(sums["gram"][..., -1, -1] + self.prior["degrees_of_freedom"], self.n_columns, rng)
        return {"weights": weights, "roots": gaussian.precision_roots(scatter) @ white}

    def log_prior(self, params: Params) -> Tensor | float:
        if self.flat:
            return 0.0
        roots = params["roots"]
        squares = (self.scatter @ roots * roots).sum((-1, -2)) + self.prior["weight_precision"] * params[
            "weights"
        ].square().sum((-1, -2))
        return self.extra_rows * gaussian.log_determinant(roots) - squares / 2

    def _score_block(self, params: Params, x: Sequences) -> Tensor:
        scores = self._windows(x).log_likelihoods(params["weights"], params["roots"])
        return scores.where(torch.from_numpy(self._windows(x).sees_any).to(x.device), 0.0)

    def impute(self, params: Params, x: Any) -> Tensor:
        return self.draw_gaps(params, x, None)

    def draw_gaps(self, params: Params, x: Any, rng: np.random.Generator | None) -> Tensor:
        windows = self._windows(x)
        return windows.steps(self._completed(params, windows, rng)).where(x.steps.isnan().cpu(), x.steps.cpu())

    def denoise(self, params: Params, x: Any, noise: Tensor) -> Tensor:
        trust = (self.prior["scale"] / noise).square().numpy(force=True)
        windows = Windows(x, self.prior["mean"], self.prior["scale"], self.order, trust)
        return windows.steps(self._completed(params, windows))

    def forecast(self, params: Params, x: Sequences, horizon: int, level: float) -> list[Outlook]:
        longer = x.extended(horizon)
        windows, future = self._windows(longer), longer.positions >= x.lengths.repeat(longer.lengths)
        found, reach = self._completed(params, windows), stats.norm.ppf((1 + level) / 2)
        means, sds = (
            part.numpy()[future].T.reshape(-1, len(x), horizon)
            for part in (windows.steps(found), windows.deviations(found))
        )
        return [{"mean": mean, "lower": mean - reach * sd, "upper": mean + reach * sd} for mean, sd in zip(means, sds)]

    def quantities(self, params: Params) -> dict[str, Quantity]:
        mean, scale, d = self.prior["mean"], self.prior["scale"], self.n_columns
        lagged = (
            params["weights"][..., :-1].unflatten(-1, (self.order, d)).transpose(-2, -3).flip(-3)
            * scale[:, None]
            / scale
        )
        intercept = mean + scale * params["weights"][..., -1] - lagged.sum(-3) @ mean
        noise, lags = gaussian.covariances_of(params["roots"]) * scale * scale[:, None], range(1, self.order + 1)
        values = (intercept[..., 0], lagged[..., 0, 0], noise[..., 0, 0]) if d == 1 else (intercept, lagged, noise)
        pair = {"column": self.names, "other_column": self.names} if d > 1 else {}
        return {
            "intercept": Quantity(values[0], dict(list(pair.items())[:1])),
            "coef": Quantity(values[1], {"lag": lags, **pair}),
            "noise_variance": Quantity(values[2], pair),
        }


def _weak_prior(mean: Tensor, scale: Tensor, surprise: Tensor) -> Params:
    """``surprise`` is a rough variance of the noise."""
    constants = {"degrees_of_freedom": len(mean) + 1.0, "weight_precision": 0.01}
    return {"mean": mean, "scale": scale, "covariance": 0.01 * surprise} | {
        k: mean.new_tensor(v) for k, v in constants.items()
    }


@dataclass(eq=False, repr=False)
class AR(SequenceModel):
    """A linear Gaussian autoregression, of one column or several. ``docs/sequences.md`` lists the options.

    The story. The first ``order`` steps come from a Gaussian with the training data's mean and spread::

        x[t] ~ Normal(intercept + coef[0] x[t - 1] + ... + coef[order - 1] x[t - order], noise_variance)

    >>> AR.from_params(intercept=0, coef=[0.5], noise_variance=1).forecast([1.0, 4.0], 2)["mean"].round(6).tolist()
    [2.0, 1.0]
    """

    _kinds = ("real",)
    order: int = 1

    def _divisible(self) -> bool:
        return isinstance(self.order, int) and self.order < 64

    def _stand_in(self, width: int, device: torch.device) -> Rows:
        steps = min(checks.whole_number(self.order, "order", least=0), MOST_LAGGED // width) + 2
        x = torch.zeros(1, steps, width, dtype=torch.float64, device=device)
        return SequenceRows(Sequences.from_padded(x), x.new_ones(1))

    def _family(
        self, columns: tuple[Column, ...], device: torch.device, prior: Callable[[Any], Params]
    ) -> Autoregressive:
        names, order = [column.name for column in columns], checks.whole_number(self.order, "order", least=0)
        require(
            order * len(names) <= MOST_LAGGED,
            f"order times the columns is {order * len(names):,}, and the limit is {MOST_LAGGED:,}.",
        )

        def weak(rows: SequenceRows) -> Params:
            require(
                rows.x.lengths.max() > order, f"An AR of order {order} needs a sequence of more than {order} steps."
            )
            steps = rows.by_step()
            mean, sd, *_ = measure(steps, names)
            inside = torch.from_numpy(rows.x.positions[1:] > 0).to(device)
            squares, weights = steps.x.diff(dim=0).square(), steps.weights[1:] * inside
            jumps = weights @ squares.nan_to_num() / (weights @ (squares >= 0).double())
            return _weak_prior(mean, sd, jumps.where((jumps > 0) & (jumps < sd**2), sd**2))

        return Autoregressive(names, order, prior(weak), flat=self.prior is None)

    @property
    def intercept_(self) -> Any:
        """The constant term of each column."""
        return self._parameter("intercept")[()]

    @property
    def coef_(self) -> np.ndarray:
        """One for each lag, the latest first. For several columns, a matrix whose rows are the columns predicted."""
        return self._parameter("coef")

    @property
    def noise_variance_(self) -> Any:
        """For several columns, a covariance matrix."""
        return self._parameter("noise_variance")[()]

    @classmethod
    def from_params(
        cls, intercept: Any, coef: Any, noise_variance: Any, *, columns: Sequence | None = None, **options: Any
    ) -> Self:
        """A model with these parameters. It starts from its stationary mean and spread, if it has them."""
        constant, lagged = as_parameter(intercept, "intercept").reshape(-1), as_parameter(coef, "coef")
        d, order = len(constant), len(lagged) if lagged.dim() else 1
        require(lagged.numel() == order * d * d, f"coef must have shape {(order, d, d)}, got {tuple(lagged.shape)}.")
        lagged, noise = (
            lagged.reshape(order, d, d),
            as_parameter(noise_variance, "noise_variance", (d, d) if d > 1 else None),
        )
        roots, mean, variances = (
            roots_of(noise.reshape(d, d), "noise_variance"),
            constant,
            noise.reshape(d, d).diagonal(),
        )
        companion = np.eye(order * d, k=-d)
        companion[:d] = lagged.transpose(0, 1).reshape(d, -1)[: order * d]
        if order and np.abs(np.linalg.eigvals(companion)).max() < 1 - 1e-9:
            spread = scipy.linalg.solve_discrete_lyapunov(companion, np.pad(noise.reshape(d, d), (0, (order - 1) * d)))
            mean, variances = (
                torch.linalg.solve(torch.eye(d) - lagged.sum(0), constant),
                torch.tensor(spread.diagonal()[:d]),
            )
        options.setdefault("order", order)
        model, names = cls(**options), name_columns(columns, d)
        require(model.order == order, f"coef has {order} lags, but order={model.order}.")
        prior = checks.override_prior(
            _weak_prior(mean, variances.sqrt(), noise.reshape(d, d).diagonal().clone()), model.prior
        )
        mean, scale, device = prior["mean"], prior["scale"], checks.usable_device(model.device)
        weights = (lagged * scale / scale[:, None]).flip(0).transpose(0, 1).flatten(1)
        offset = (constant + lagged.sum(0) @ mean - mean) / scale
        params = {
            "weights": torch.cat([weights, offset[:, None]], 1).to(device),
            "roots": (roots * scale[:, None]).to(device),
        }
        family = Autoregressive(
            names, order, {name: value.to(device) for name, value in prior.items()}, model.prior is None
        )
        schema = Schema(
            tuple(Column(name, "real") for name in names),
            tuple(names),
            "numpy" if columns is None else "pandas",
            d == 1,
        )
        return model._adopt_params(schema, family, params)
