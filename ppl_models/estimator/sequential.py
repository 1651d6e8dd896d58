"""The verbs for models whose rows are whole sequences."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.conjugate import ConjugateEstimator
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.partitioned import total_score
from ppl_models.estimator.posterior import MOST_REPLICATED, in_units
from ppl_models.inference.export import Variable
from ppl_models.inference.family import Settings, select
from ppl_models.inference.runtime import make_rng
from ppl_models.inference.sequence_family import SequenceFamily
from ppl_models.io.partitions import Distributed, Partitions, is_dask
from ppl_models.io.schema import Schema
from ppl_models.io.sequences import SequenceTable, as_sequences, is_nested_rows
from ppl_models.io.tables import Table, as_table, take_rows
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.sequences import Sequences, bounds_of

_PLOTTED_STEPS, _PLOTTED_COLUMNS = 1000, 4
_MOST_JUDGED = 2**16  # cells of one sequence
_REPLICATED_STEPS = MOST_REPLICATED // 20  # cells of the predictive groups, in each draw


def is_text(schema: Schema) -> bool:
    """Whether a step is one character."""
    first, *others = schema.columns
    return not others and bool(first.categories) and all(isinstance(c, str) and len(c) == 1 for c in first.categories)


class SequenceModel(ConjugateEstimator):
    """``X`` is one sequence or a list of them. A result has one part for each, and a score is one number for each."""

    _has_rows = _reads_by_chunk = False
    _one_column: ClassVar[bool] = False  # whether a step is one value

    def _divisible(self) -> bool:
        """Whether a stretch from the middle of a sequence can stand in for a whole one."""
        return True

    @property
    def _sequential(self) -> SequenceFamily:
        self._check_fitted()
        assert isinstance(self.family_, SequenceFamily)
        return self.family_

    def _training_table(self, X: Any) -> SequenceTable:
        symbols = (
            isinstance(X, list | tuple) and len(X) > 1 and all(isinstance(item, str) and len(item) == 1 for item in X)
        )
        table = as_sequences(X, self._one_column and getattr(X, "shape", ())[1:] != (1,), tokens=symbols)
        if len(table.lengths) > 1 and table.lengths.max() == 1:
            raise ValueError(
                f"X is {len(table.lengths)} sequences of one step each, which hold no transition. To pass one "
                "sequence, make it an array or a frame."
            )
        require(
            not (table.is_list and table.is_text and len(X) >= 2 * len(set(map(str, X))) and np.ptp(table.lengths)),
            "X is a list of strings that repeat, which could be tokens or sequences of characters. For one sequence of "
            "tokens, pass [X]. For characters, pass [list(text) for text in X].",
        )
        if not self._one_column and is_nested_rows(X) and len(X) > 10 * len(X[0]):
            raise ValueError(
                f"X could be one sequence with {len(X[0])} columns, or {len(X)} short sequences. For one, pass "
                "np.array(X). For many, pass list(np.array(X))."
            )
        return table

    def _table(self, X: Any) -> SequenceTable:
        if isinstance(X, SequenceTable):
            return X
        self._check_fitted()
        if (names := self._attributes.get("positions")) and isinstance(X, pd.DataFrame):
            require(
                set(names) <= set(X.columns), f"X lacks the columns {[name for name in names if name not in X][:8]}."
            )
            X = X[names]
        if len(self.schema_.names) > 1 and is_nested_rows(X):
            X = as_table(X).source
        one_column = self._one_column and (self._attributes.get("stacked") or getattr(X, "shape", ())[1:] != (1,))
        return as_sequences(X, bool(one_column), tokens=not self._attributes.get("text"))

    def _check_divisible(self, X: Any) -> None:
        require(
            not hasattr(X, "ndim") or (hasattr(X, "rechunk") and X.ndim == 3 - self._one_column),
            "One sequence cannot be cut into partitions. Pass a Dask bag of sequences, or an array that stacks them.",
        )

    def _partitions(self, X: Any, y: Any, sample_weight: Any) -> Partitions | None:
        if not is_dask(X):
            return None
        self._check_divisible(X)
        return super()._partitions(X, y, sample_weight)

    def _partition_table(self, part: Any) -> SequenceTable:
        return as_sequences(part, self._one_column, tokens=False)

    def _surveyed_table(self, rows: Table, first: Table) -> SequenceTable:
        table = SequenceTable([rows._out(rows.source)], is_list=True)
        table.is_text = getattr(first, "is_text", False)
        return table

    def _grouped(self, table: Table, cells: Tensor) -> Sequences:
        assert isinstance(table, SequenceTable)
        return Sequences(cells, bounds_of(table.lengths), divisible=self._divisible())

    def _given(self, X: Any, y: Any = None, sample_weight: Any = None) -> Given:
        table = self._table(X)
        labels = None if y is None or not self._uses_y else y if isinstance(y, Table) else table.labels(y)
        weights = checks.row_weights(sample_weight, len(table.lengths))
        if weights is None or weights.all():
            return Given(table, labels, weights)
        kept = weights > 0
        return Given(table.only(kept), labels and take_rows(labels, kept.repeat(table.lengths)), weights[kept])

    def _detect(self, given: Given) -> Schema:
        return super()._detect(given._replace(weights=None))

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model to one sequence or a list of them. If it fails, the model stays as it was.

        Args:
            X: a sequence is an array, series, frame, string or list, in order of time. NaN, None and NA are gaps.
            y: for an ``HMM``, each step's state, with gaps where it is unknown, in the same form as ``X``.
            sample_weight: how many times each sequence counts.
        """
        return super().fit(X, y, sample_weight)

    def _learn(
        self, given: Given, schema: Schema, x: Any, settings: Settings, rng: np.random.Generator
    ) -> tuple[Learned, Rows]:
        assert isinstance(given.table, SequenceTable)
        learned, rows = super()._learn(given, schema, x, settings, rng)
        stacked = given.table.stacked
        learned.attributes.update(
            text=given.table.is_text,
            stacked=stacked is not None,
            positions=list(stacked) if isinstance(stacked, pd.DataFrame) else None,
        )
        return learned, rows

    def _keep_for_calibration(self, rows: Rows, given: Tensor) -> None:
        pass

    def _by_chunk(self, x: Any, shape: tuple[int, ...], function: Any) -> Tensor:
        return function(x.to(self._device), slice(0, len(x))).cpu()

    def _total(self, X: Any, y: Any, sample_weight: Any) -> tuple[float, float]:
        if is_dask(X) and sample_weight is None:
            self._check_divisible(X)
            return total_score(self, Distributed(X))
        scores = self.score_samples(X)
        weights = checks.row_weights(sample_weight, len(scores))
        weights = np.ones(len(scores)) if weights is None else weights
        return float(scores[weights > 0] @ weights[weights > 0]), weights.sum()

    def bic(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The Bayesian information criterion, counting the steps with something observed. Lower is better."""
        x = self._read(X)[2]
        steps = np.add.reduceat((~x.steps.isnan().all(1)).numpy().astype(int), x.bounds[:-1])
        weights = checks.row_weights(sample_weight, len(steps))
        n = steps.sum() if weights is None else steps @ weights
        return -2 * self._total(X, y, sample_weight)[0] + self.n_parameters_ * math.log(n)

    def to_tensor(self, X: Any) -> Tensor:
        """``X`` as ``model_`` and ``guide_`` take it: (sequences, steps, columns), with NaN as gaps and as padding."""
        x = self._read(X)[2]
        return x.padded(x.steps).to(self._device)

    def _as_sequence(self, steps: Tensor) -> Any:
        if self._attributes.get("text"):
            return "".join(map(str, self.schema_.columns[0].decode(steps[:, 0].numpy())))
        return self.schema_.decode(steps)

    def _draw_sequences(self, n: int, length: int, given: Any, rng: np.random.Generator) -> Tensor:
        if given is None or (isinstance(given, Mapping) and not given):
            return self._sequential.simulate(self.params_, n, rng, length)
        given = [given] if isinstance(given, str) and given in self.schema_.columns[0].categories else given
        start = self._row_of(given).expand(length, -1) if isinstance(given, Mapping) else self._one(given).steps
        require(len(start) <= length, f"given has {len(start)} steps, more than the {length} that were asked for.")
        x = Sequences.from_padded(
            torch.nn.functional.pad(start, (0, 0, 0, length - len(start)), value=torch.nan).expand(n, -1, -1)
        )
        return self._draw_gaps(x, rng).unflatten(0, (n, length))

    def _one(self, X: Any) -> Sequences:
        x = self._read(X)[2]
        require(len(x) == 1, f"This takes one sequence, but got {len(x)}.")
        return x

    def sample(self, n: int = 1, given: Any = None, random_state: Any = None, *, length: int | None = None) -> Any:
        """Draw one sequence of ``n`` steps or, with ``length``, a list of ``n`` sequences of that many steps.

        Args:
            given: the start of the sequence, which may have gaps; or a dict of values that hold at every step.
            random_state: makes the call repeatable. Without it, each call continues the model's own stream.
        """
        rng, n = self._generator(random_state), checks.whole_number(n, "n")
        if length is None:
            return self._as_sequence(self._draw_sequences(1, n, given, rng)[0])
        return list(map(self._as_sequence, self._draw_sequences(n, checks.whole_number(length, "length"), given, rng)))

    def forecast(self, X: Any, horizon: int = 1, level: float = 0.9) -> Any:
        """The distribution of each of the ``horizon`` steps after ``X``, as a frame; for several sequences, a list.

        A number gets its ``mean``, and the ``lower`` and ``upper`` bounds that hold ``level`` of the probability. A
        category gets each label's probability. The parameters are taken as known.
        """
        require(0 < level < 1, f"level must lie between 0 and 1, got {level!r}.")
        (table, _, x), horizon = self._read(X), checks.whole_number(horizon, "horizon")
        assert isinstance(table, SequenceTable)
        outlooks = self._sequential.forecast(self.params_, x.to(self._device), horizon, level)
        names = [(column.name, key) for column, outlook in zip(self.schema_.columns, outlooks) for key in outlook]
        header = pd.MultiIndex.from_tuples(names) if len(outlooks) > 1 else pd.Index(list(outlooks[0]))
        values = np.stack([part for outlook in outlooks for part in outlook.values()], -1)
        frames = [pd.DataFrame(own, pd.RangeIndex(1, horizon + 1, name="ahead"), header) for own in values]
        return frames if table.is_list or table.stacked is not None else frames[0]

    def forward_validation(self, X: Any, folds: int = 5, start: float = 0.5) -> pd.DataFrame:
        """Score each later block of one sequence given all its past, under a fit to that past alone.

        This compares models of a single series, where leaving one step out would let the future leak in. The model
        itself does not change. The blocks divide the steps after the share ``start``.
        """
        given, folds = self._given(self._training_table(X)), checks.whole_number(folds, "folds")
        schema, settings, rng = self._detect(given), self._settings(), make_rng(self.random_state)
        x = self._grouped(given.table, self._encoded(given, schema))
        require(len(x) == 1, "forward_validation takes one sequence. For several, hold out whole ones.")
        edges = np.linspace(start * given.table.n, given.table.n, folds + 1).round().astype(int)
        require(
            edges[0] > 1 and np.diff(edges).min() > 0, f"{given.table.n} steps are too few for these folds and start."
        )
        totals = []
        for ends in itertools.pairwise(edges):
            past, longer = (replace(x, steps=x.steps[:end], bounds=bounds_of([end])) for end in ends)
            (family, fit, _), rows = self._learn(given, schema, past, settings, rng)
            before, after = (float(family.log_prob(fit.params, part.to(rows.x.device))) for part in (past, longer))
            totals.append(after - before)
        return pd.DataFrame({"start": edges[:-1], "stop": edges[1:], "log_likelihood": totals}).rename_axis("fold")

    def _surprises(self, X: Any) -> np.ndarray:
        x = self._read(X)[2]
        longest, out = int(x.lengths.max()), np.empty(len(x))
        require(
            longest * x.shape[1] <= _MOST_JUDGED,
            f"A sequence has {longest * x.shape[1]:,} cells, and the limit is {_MOST_JUDGED:,}. Cut it into windows.",
        )

        def score(flat: Tensor) -> Tensor:
            return self._scores(self.params_, Sequences.from_padded(flat.unflatten(1, (-1, x.shape[1]))))

        for length in np.unique(x.lengths).tolist():
            alike = np.flatnonzero(x.lengths == length)
            rng = np.random.default_rng([self._seed, length])
            simulated = self._sequential.simulate(self.params_, anomaly.SIMULATED_ROWS, rng, length).flatten(1)
            cells = x[torch.from_numpy(alike)].steps.reshape(len(alike), -1)
            out[alike] = anomaly.surprise(anomaly.Judge(score, simulated), cells)
        return out

    def anomaly_pvalues(self, X: Any, reference: Any = None) -> np.ndarray:
        """For each sequence, an estimate of how often one with the same length and gaps is as unlikely.

        That takes the model as true. With ``reference``, a list of ordinary sequences that the fit did not see, the
        values are calibrated on those instead.
        """
        found = self._surprises(X)
        if reference is None:
            return np.exp(-found)
        held_out = np.sort(self._surprises(reference))
        return (1 + len(held_out) - np.searchsorted(held_out, found - 1e-9)) / (len(held_out) + 1)

    def _head(self, x: Any, most: int) -> Sequences:
        """The first ``most`` steps."""
        return Sequences(x.steps[:most], np.unique(x.bounds.clip(max=most)))

    def _by_step(self, cells: Tensor, axes: dict[str, Sequence]) -> dict[str, Variable]:
        return self._cells(in_units(cells, self._columns), axes | {"step": range(cells.shape[-2])})

    def _observed(self, given: Given, x: Any) -> dict[str, Variable]:
        return self._by_step(self._head(x, _REPLICATED_STEPS // x.shape[1]).steps.cpu().clone(), {})

    def _replicas(self, draws: Params, shape: tuple[int, int], given: Given, x: Any, rng: np.random.Generator) -> dict:
        head = self._head(x, _REPLICATED_STEPS // x.shape[1])
        every = -(-shape[0] * shape[1] * head.steps.numel() // MOST_REPLICATED)
        kept = {name: value[:, ::every].flatten(0, 1) for name, value in draws.items()}
        cells = self._sequential.replicate(kept, head, torch.arange(len(head)), rng).unflatten(0, (shape[0], -1))
        return self._by_step(cells, {"chain": range(shape[0]), "draw": range(0, shape[1], every)})

    def _shown(self, columns: Sequence | None) -> list[int]:
        every = list(range(len(self._columns)))
        return every[:_PLOTTED_COLUMNS] if columns is None else [self.schema_.index(name) for name in columns]

    def plot(self, X: Any, y: Any = None, columns: Sequence | None = None) -> Any:
        """Draw the first 1,000 steps of ``X``, coloured by state if there is one, beside a simulated series.

        Args:
            columns: which to show; by default the first four.
        """
        from ppl_models.plots.series import plot_series

        x, shown, rng = self._observe(X, y), self._shown(columns), np.random.default_rng(self._seed)
        head = self._head(x, _PLOTTED_STEPS).to(self._device)
        simulated = self._sequential.replicate(select(self.params_, None), head, torch.arange(len(head)), rng)[0]
        real = head.steps[:, shown].numpy(force=True)
        hues = self._hues(x[: len(head)])
        return plot_series([self._columns[j] for j in shown], real, simulated[:, shown].numpy(), head.bounds, hues)

    def plot_forecast(self, X: Any, horizon: int = 10, columns: Sequence | None = None) -> Any:
        """Draw the end of one sequence and the fan of its forecast, which holds 50%, 80% and 95%."""
        from ppl_models.plots.series import plot_forecast

        x, shown, horizon = self._one(X), self._shown(columns), checks.whole_number(horizon, "horizon")
        fans = {
            level: self._sequential.forecast(self.params_, x.to(self._device), horizon, level)
            for level in (0.95, 0.8, 0.5)
        }
        past = x.steps[-max(60, 4 * horizon) :].numpy()
        return plot_forecast(
            [(self._columns[j], past[:, j], {level: fan[j] for level, fan in fans.items()}) for j in shown]
        )
