"""A network whose output is the distribution of y given x."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Given
from ppl_models.inference.export import Variable
from ppl_models.io.columns import Column, preview
from ppl_models.io.detect import declared_types, is_zeros_and_ones
from ppl_models.io.schema import Schema, encode
from ppl_models.io.tables import Table
from ppl_models.kernels.rows import Rows
from ppl_models.models.neural.base import LIKELIHOODS, HeadedEstimator, read_columns
from ppl_models.models.neural.outputs import BLOCK_ROWS, Conditional, Likelihood


def _quantile(log_weights: Tensor, means: Tensor, sd: Tensor, level: float) -> Tensor:
    """Of each column of a mixture of Gaussians (N, K, D), which lies among its components' own."""
    own = means + sd * float(scipy.stats.norm.ppf(level))
    low, high = own.amin(1, True), own.amax(1, True)
    for _ in range(60 if means.shape[1] > 1 else 0):
        middle = (low + high) / 2
        below = log_weights.exp()[:, None] @ torch.special.ndtr((middle - means) / sd) < level
        low, high = middle.where(below, low), high.where(below, middle)
    return low[:, 0]


def _count_quantile(log_weights: Tensor, rates: Tensor, level: float) -> Tensor:
    """The same for a mixture of Poissons."""
    own = torch.from_numpy(scipy.stats.poisson.ppf(level, rates.cpu().numpy())).to(rates)
    low, high = own.amin(1, True), own.amax(1, True)
    while (low < high).any():
        middle = ((low + high) / 2).floor()
        below = log_weights.exp()[:, None] @ torch.special.gammaincc(middle + 1, rates) < level
        low, high = (middle + 1).where(below, low), high.where(below, middle)
    return low[:, 0]


@dataclass(eq=False, repr=False)
class ConditionalDensity(HeadedEstimator):
    """A network that gives the parameters of p(y | x), trained by maximum likelihood. See ``docs/neural.md``.

    The story::

        y[i] ~ likelihood(network(x[i]))

    >>> x = np.linspace(-1, 1, 200)
    >>> model = ConditionalDensity(hidden=(), random_state=0).fit(x, x > 0)
    >>> model.predict([-0.5, 0.5]).tolist()
    [False, True]
    """

    _uses_y = True

    likelihood: str = "auto"
    _: KW_ONLY
    n_components: int = 5
    network: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _detect(self, given: Given) -> Schema:
        """Numbers go in as numbers, however few values they take."""
        table, owner = given.table, "ConditionalDensity"
        if table.numbers(list(range(table.width))) is not None and self.column_types is None:
            return read_columns(table, "gaussian", None, given.weights, owner)
        declared = declared_types(self.column_types, table, self._kinds, owner)
        schema = read_columns(table, "mixed", self.column_types, given.weights, owner)

        def as_input(column: Column) -> Column:
            is_number = column.dtype not in ("category", "Enum") and all(
                type(one) in (int, float) for one in column.categories
            )
            return Column(column.name, "real", column.dtype) if is_number and column.name not in declared else column

        return replace(schema, columns=tuple(map(as_input, schema.columns)))

    def _design(self, given: Given, schema: Schema, x: Tensor) -> dict[str, Any]:
        checks.one_of(self.likelihood, "likelihood", ("auto", "mixed", "mixture", *LIKELIHOODS))
        y, is_mixture = self._needed(given.y), self.likelihood == "mixture"
        likelihood = (
            "gaussian"
            if is_mixture
            else "mixed"
            if self.likelihood == "auto" and not is_zeros_and_ones(y)
            else self.likelihood
        )
        targets = read_columns(y, likelihood, None, given.weights, "y")
        is_mixture |= self.likelihood == "auto" and "count" in targets.kinds.values()  # one Poisson is often too narrow
        n = len(x) if given.weights is None else float(given.weights.sum())
        size = 2 ** int(np.clip(round(math.log2(n) / 2 + 1), 5, 8))
        return self._chosen([size, size]) | {
            **self._variance("row"),
            "targets": targets.to_json(),
            "n_components": checks.whole_number(self.n_components, "n_components") if is_mixture else 1,
            "gaps": bool(x.sum().isnan()),
            "weight_decay": 0.1,
        }

    @staticmethod
    def _needed(y: Table | None) -> Table:
        if y is None:
            raise ValueError("ConditionalDensity requires y to be passed, but the target y is None.")
        return y

    def _joined(self, x: Tensor, y: Table | None, targets: Schema) -> Tensor:
        table = self._needed(y)
        require(table.n == len(x), f"y must have one entry for each of the {len(x)} rows, but has {table.n}.")
        return torch.cat([x, encode(table, targets.locate(table, "y"))], 1)

    def _rows(self, given: Given, x: Tensor, design: dict[str, Any]) -> Rows:
        cells = self._joined(x, given.y, Schema.from_json(design["targets"]))
        require(~cells[:, x.shape[1] :].isnan().all(0), "A column of y has no observed value.")
        return given.rows(cells)

    def _modelled(self, schema: Schema, design: dict[str, Any]) -> Sequence[Column]:
        return [*schema.columns, *Schema.from_json(design["targets"]).columns]

    def _assemble(self, schema: Schema, design: dict[str, Any], prior: Params) -> Conditional:
        return Conditional([schema, Schema.from_json(design["targets"])], design, prior, self.network)

    def _learner(self, family: Conditional, rows: Rows, batch_size: int, rng: np.random.Generator) -> Likelihood:
        is_safe = self.network is None and not sum(family.template.heads.counts[2:])
        return Likelihood(family, rows, self._in_bfloat16(family, is_safe))

    @property
    def target_schema_(self) -> Schema:
        """How ``y`` was read."""
        return self._once("targets", lambda: Schema.from_json(self._attributes["design"]["targets"]))

    @property
    def _columns(self) -> Sequence[Column]:
        return [*self.schema_.columns, *self.target_schema_.columns]

    def _observe(self, X: Any, y: Any) -> Tensor:
        return self._joined(self._read(X)[2], None if y is None else self._table(y), self.target_schema_)

    def _cells(self, values: np.ndarray, axes: dict[str, Sequence]) -> dict[str, Variable]:
        names = [column.name for column in self.target_schema_.columns]
        return {"y": Variable(values[..., -len(names) :], axes | {"column": names})}

    def _example_rows(self) -> tuple[Tensor, ...]:
        x = torch.full((2, len(self.schema_.columns)), math.nan, dtype=torch.float64, device=self._device)
        return x, self._neural.targets(self.params_, x, np.random.default_rng(0)).to(x)

    def _keep_for_calibration(self, rows: Rows, given: Tensor) -> None:
        """No rows are kept."""

    def _tensors(self) -> dict[str, Params]:
        return {"prior": self._neural.prior}

    def anomaly_pvalues(self, X: Any) -> np.ndarray:
        raise ValueError("ConditionalDensity has no model of X. Use score_samples(X, y) or predict_interval(X).")

    def to_tensor(self, X: Any, y: Any = None) -> Any:
        """``X`` as ``model_`` takes it; with ``y``, the pair."""
        if y is None:
            return super().to_tensor(X)
        return self._observe(X, y).to(self._device).tensor_split([len(self.schema_.columns)], 1)

    def _like_y(self, table: Table, cells: Tensor, expected: bool) -> Any:
        out = self.target_schema_.decode(cells, expected)
        return out.set_axis(table.source.index) if table.container == self.target_schema_.container == "pandas" else out

    def _for_each(self, X: Any, answer: Any) -> tuple[Table, Tensor]:
        """``answer(heads, log weights, outputs)`` for every row."""
        (table, _, x), net = self._read(X), self._neural.bound(self.params_)
        require(len(x) > 0, "X has no rows.")
        parts = (net(net.features(part.to(self._device))) for part in x.split(BLOCK_ROWS))
        return table, torch.cat([answer(net.heads, *found).cpu() for found in parts])

    @staticmethod
    def _profile(heads: Any, log_weights: Tensor, outputs: Tensor) -> Tensor:
        return (log_weights.exp()[:, None] @ heads.profile(outputs))[:, 0].double()

    def predict(self, X: Any) -> Any:
        """The mean of y, or its mode if it is a category, in the container of the training targets."""
        return self._like_y(*self._for_each(X, lambda heads, *found: heads.point(self._profile(heads, *found))), True)

    def predict_proba(self, X: Any) -> Any:
        """The probability of each category of y. For several binary columns, that of each one's second value."""
        columns = self.target_schema_.columns
        coins = all(column.kind == "binary" for column in columns)
        require(
            coins or (len(columns) == 1 and bool(columns[0].categories)),
            "predict_proba needs a categorical y. Use predict_interval.",
        )
        table, probs = self._for_each(X, self._profile)
        if len(columns) > 1:
            return table.beside(probs.numpy(), [column.name for column in columns])
        return table.beside((torch.cat([1 - probs, probs], 1) if coins else probs).numpy(), list(columns[0].categories))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """The lower and upper ends of the central interval that holds y with this probability, or for counts more."""
        require(
            not any(column.categories for column in self.target_schema_.columns),
            "Intervals need a numeric y. Use predict_proba.",
        )
        require(checks.positive(coverage, "coverage") < 1, f"coverage must lie between 0 and 1, got {coverage!r}.")

        def ends(heads: Any, log_weights: Tensor, outputs: Tensor) -> Tensor:
            rates, found = heads.profile(outputs)[..., : heads.counts[2]].double(), []
            means, sd = heads.normal(outputs)
            for level in (0.5 - coverage / 2, 0.5 + coverage / 2):
                counts = _count_quantile(log_weights.double(), rates, level)
                reals = _quantile(log_weights.double(), means.double(), sd.double(), level)
                found.append(heads.written(torch.cat([counts, reals], 1)))
            return torch.stack(found, 1)

        table, both = self._for_each(X, ends)
        return self._like_y(table, both[:, 0], True), self._like_y(table, both[:, 1], True)

    def sample(self, n: Any = 1, given: Any = None, random_state: Any = None) -> Any:
        """Draws of y. ``sample(X)`` gives one for each row, and ``sample(n, given={column: value})`` n for one."""
        rng = self._generator(random_state)
        if not isinstance(n, int | np.integer):
            table, _, x = self._read(n)
            return self._like_y(table, self._neural.targets(self.params_, x, rng), False)
        if absent := [
            one.name for one in self.schema_.columns if not isinstance(given, Mapping) or one.name not in given
        ]:
            raise ValueError(f"Call sample(X), or give a value for each input: given lacks {preview(absent)}.")
        x = self._row_of(given).expand(checks.whole_number(n, "n", least=0), -1)
        return self.target_schema_.decode(self._neural.targets(self.params_, x, rng))

    def plot(self, X: Any, y: Any = None, columns: Sequence | None = None) -> Any:
        """Draw y, and y against the first inputs or these ``columns``, beside draws from the model."""
        from ppl_models.plots.fit import plot_fit

        rng, cells, width = np.random.default_rng(self._seed), self._observe(X, y), len(self.schema_.columns)
        cells = cells[torch.from_numpy(rng.permutation(len(cells))[:2000])]
        inputs = range(min(3, width)) if columns is None else map(self.schema_.index, columns)
        shown = [*inputs, *range(width, cells.shape[1])[:3]]
        drawn = torch.cat([cells[:, :width], self._neural.targets(self.params_, cells, rng)], 1)[:, shown]
        drawn = drawn[~drawn.isnan().any(1)]
        return plot_fit([self._columns[j] for j in shown], cells[:, shown].numpy(), drawn.numpy(), None)
