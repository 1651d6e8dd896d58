"""The questions that every fitted model answers about rows."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_models.components.base import Params, as_parameter, require
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.fitting import Fittable
from ppl_models.estimator.partitioned import by_partition, scoring_blocks, total_score
from ppl_models.inference.family import check_possible
from ppl_models.inference.runtime import make_rng
from ppl_models.io.partitions import Distributed, is_dask
from ppl_models.io.tables import Table, as_table
from ppl_models.kernels.rows import Rows

_FOLDS, _MOST_SAMPLED = 10, 2**31
_SPARE_CELLS = 2**16


class RowVerbs(Fittable):
    _has_rows = True  # that are independent, so that a table can be cut anywhere

    def _generator(self, random_state: Any) -> np.random.Generator:
        self._check_fitted()
        return self._rng if random_state is None else make_rng(random_state)

    def to_tensor(self, X: Any) -> Tensor:
        """``X`` as ``model_`` and ``guide_`` take it: flat float64 rows, categories from 0, and NaN in the gaps."""
        return self._read(X)[2].to(self._device, copy=True, memory_format=torch.contiguous_format)

    def _scores(self, params: Params, x: Any) -> Tensor:
        return self._by_chunk(x, (), lambda rows, _: self.family_.log_prob(params, rows))

    @by_partition
    def score_samples(self, X: Any, y: Any = None) -> np.ndarray:
        """log p(observed cells) of each row, in nats and in the data's own units. A row of gaps scores 0.

        Only a conditional model reads ``y``.
        """
        if y is None and self._has_rows and (blocks := scoring_blocks(X)):
            out, done = np.empty(len(X)), 0
            for part in map(blocks.read, range(blocks.count)):
                out[done : (done := done + len(part))] = self._scores(self.params_, self._observe(part, None)).numpy()
            return out
        x = self._observe(X, y)
        return self._scores(self.params_, x).numpy()

    def _check_divisible(self, X: Any) -> None:
        """Refuse a Dask collection whose partitions cannot be read one by one."""

    def _total(self, X: Any, y: Any, sample_weight: Any) -> tuple[float, float]:
        """The log-likelihood, and the number of rows."""
        self._check_fitted()
        if y is None and sample_weight is None and (parts := Distributed(X) if is_dask(X) else scoring_blocks(X)):
            return total_score(self, parts)
        table, labels, weights = self._given(X, y, sample_weight)
        scores = self.score_samples(table, labels)
        return (float(scores.sum()), table.n) if weights is None else (float((scores * weights).sum()), weights.sum())

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean of ``score_samples``."""
        total, n = self._total(X, y, sample_weight)
        return total / n

    def aic(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Akaike's information criterion. Lower is better."""
        return -2 * self._total(X, y, sample_weight)[0] + 2 * self.n_parameters_

    def bic(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The Bayesian information criterion. Lower is better."""
        total, n = self._total(X, y, sample_weight)
        return -2 * total + self.n_parameters_ * math.log(n)

    @property
    def _has_bic(self) -> bool:
        """BIC needs the exact likelihood at a maximum over all the parameters that it counts."""
        return self.score_kind_ == "exact" and self.converged_ and "best_epoch" not in self._attributes

    def _draw_gaps(self, x: Any, rng: np.random.Generator) -> Tensor:
        seed = int(rng.integers(2**62))

        def draw(rows: Tensor, part: slice) -> Tensor:
            return self.family_.draw_gaps(self.params_, rows, np.random.default_rng([seed, part.start]))

        return self._by_chunk(x, (x.shape[1],), draw)

    def sample(self, n: int = 1, given: Mapping[Any, Any] | None = None, random_state: Any = None) -> Any:
        """Draw ``n`` new rows, in the container and dtypes of the training data.

        Args:
            given: values on which to condition, by column, such as ``{"species": "Adelie"}``.
            random_state: makes the call repeatable. Without it, each call continues the model's own stream.
        """
        rng, n = self._generator(random_state), checks.whole_number(n, "n", least=0)
        require(
            n * len(self.schema_.columns) <= _MOST_SAMPLED,
            f"One call draws at most {_MOST_SAMPLED:,} cells. Make several.",
        )
        if not (given is None or (isinstance(given, Mapping) and not given)):
            return self.schema_.decode(self._draw_gaps(self._row_of(given).expand(n, -1), rng))
        if random_state is None and 0 < n <= (most := _SPARE_CELLS // len(self.schema_.columns)):
            return self.schema_.decode(self._from_spares(n, most))
        return self.schema_.decode(self.family_.simulate(self.params_, n, rng))

    def _from_spares(self, n: int, most: int) -> Tensor:
        """A run of the story costs as much as hundreds of rows, so a series of small calls draws ever further ahead."""
        spares, last = self._cached.pop("spares", ((), 0))  # popped, so that no other thread gets the same rows
        if len(spares) < n:
            last = max(n, min(2 * last, most))
            spares = self.family_.simulate(self.params_, last, self._rng)
        self._cached["spares"] = spares[n:], last
        return spares[:n].clone()

    def _row_of(self, given: Mapping[Any, Any]) -> Tensor:
        """One encoded row with these values, and gaps elsewhere."""
        if not isinstance(given, Mapping):
            raise TypeError(f"given must be a dict from column to value, got {type(given).__name__}.")
        row = torch.full((1, len(self.schema_.columns)), torch.nan, dtype=torch.float64)
        for name, value in given.items():
            j = self.schema_.index(name)
            if pd.api.types.is_list_like(value) and not isinstance(value, tuple):
                raise ValueError(
                    f"given[{name!r}] must be one value. To condition on a frame, use impute with n_draws."
                )
            row[0, j] = self.schema_.columns[j].encode(pd.Series([value]))[0]
        return row

    @by_partition
    def impute(self, X: Any, n_draws: int | None = None, random_state: Any = None) -> Any:
        """A copy of ``X`` with each gap at its conditional mean, or its mode if it is a category.

        With ``n_draws``, a list of that many copies whose gaps are drawn from their joint conditional. Observed cells
        never change, nor do columns that the model leaves out.
        """
        table, columns, x = self._read(X)
        if n_draws is None:
            filled = self._by_chunk(x, (x.shape[1],), lambda rows, _: self.family_.impute(self.params_, rows))
            return table.replaced(columns, filled.numpy(), only_gaps=True)
        rng, n_draws = self._generator(random_state), checks.whole_number(n_draws, "n_draws")
        return [table.replaced(columns, copy.numpy(), only_gaps=True) for copy in self._completions(x, n_draws, rng)]

    def _completions(self, x: Any, n: int, rng: np.random.Generator) -> Iterator[Tensor]:
        return (self._draw_gaps(x, rng) for _ in range(n))

    @by_partition
    def denoise(self, X: Any, noise: Any) -> Any:
        """The expected clean rows behind ``X``, if the model describes clean rows. Gaps are filled too.

        Args:
            noise: one number, or one for each column as a list or dict. For a numeric column it is the standard
                deviation of added Gaussian noise. For a categorical one it is the probability that a cell was replaced
                by another category, and the result is the most probable one. Counts are taken as exact.
        """
        table, columns, x = self._read(X)
        levels = checks.noise_levels(noise, self.schema_).to(self._device)
        clean = self._by_chunk(x, (x.shape[1],), lambda rows, _: self.family_.denoise(self.params_, rows, levels))
        return table.replaced(columns, clean.numpy(), only_gaps=False)

    @staticmethod
    def _read_codes(Z: Any, *namings: Sequence) -> tuple[Table, Tensor]:
        """The argument of ``inverse_transform``. A frame's columns are matched by the first naming that they have."""
        table = as_table(Z)
        known = [names for names in namings if table.named and set(names) <= set(table.names)]
        positions = [table.positions[name] for name in known[0]] if known else list(range(table.width))
        return table, as_parameter(table.numbers(positions), "Z", (table.n, len(namings[0])))

    def _decoded(self, expected: Tensor, codes: Table) -> Any:
        """The result of ``inverse_transform``, with the index of its argument."""
        out = self.schema_.decode(expected, expected=True)
        if codes.container == self.schema_.container == "pandas":
            out.index = codes.source.index
        return out

    def _class_probabilities(self, X: Any, target: Any) -> tuple[Any, Tensor, Any]:
        """The input, p(target | the other observed cells) for each row, and the target's column."""
        self._check_fitted()
        if target is None:
            raise ValueError(f"{type(self).__name__} has no one hidden state. Name the column to predict with target=.")
        j = self.schema_.index(target)
        column = self.schema_.columns[j]
        if not column.categories:
            raise ValueError(
                f"target must be a categorical column, but {target!r} is numeric. Use impute to predict it."
            )
        table, _, others = self._read(X, without=j)
        return table, self._target_probabilities(others, j), column

    def _target_probabilities(self, others: Tensor, j: int) -> Tensor:
        x, size = (
            torch.cat([others[:, :j], others.new_zeros(len(others), 1), others[:, j:]], 1),
            len(self.schema_.columns[j].categories),
        )
        joint = torch.stack(
            [self._scores(self.params_, x.index_fill_(1, torch.tensor([j]), c)) for c in range(size)], 1
        )
        check_possible(joint.amax(1))
        return joint.softmax(1)

    def _predict_target_proba(self, X: Any, target: Any) -> Any:
        table, probabilities, column = self._class_probabilities(X, target)
        return table.beside(probabilities.numpy(), list(column.categories))

    def _predict_target(self, X: Any, target: Any) -> Any:
        table, probabilities, column = self._class_probabilities(X, target)
        return table.beside(column.decode(probabilities.argmax(1).numpy()), target)

    def _scorer(self, params: Params) -> anomaly.Scorer:
        return partial(self._scores, params)

    def _judge(self) -> anomaly.Judge:
        family, is_number = self.family_, None
        n = anomaly.SIMULATED_ROWS if family.has_cheap_gaps else anomaly.FEW_SIMULATED_ROWS
        if family.has_cheap_gaps and family.has_costly_scores:  # the regression, which simulates only to calibrate
            n = anomaly.CALIBRATION_ROWS * (self._calibration is None)
            is_number = torch.tensor([not column.categories for column in self.schema_.columns])
        simulated = self._once(f"{n} rows", lambda: family.simulate(self.params_, n, np.random.default_rng(self._seed)))
        return anomaly.Judge(self._scorer(self.params_), simulated, is_number)

    def _held_out(
        self, kept: tuple[Rows, bool] | None, rng: np.random.Generator
    ) -> Iterator[tuple[anomaly.Scorer, Tensor]]:
        """Models, each with rows that it did not see or that score as if it had not."""
        if kept is None:  # built from parameters: the model is all that is known of the data
            yield self._scorer(self.params_), self.family_.simulate(self.params_, anomaly.CALIBRATION_ROWS, rng)
            return
        rows, plenty = kept
        size = min(anomaly.CALIBRATION_ROWS, round(rows.total))
        picks = rows.picks(rng.random(size))
        if plenty or size < 2:
            yield self._scorer(self.params_), rows.x[picks].cpu()
            return
        folds = min(size, math.ceil(_FOLDS * size / rows.total))
        for fold in picks[torch.from_numpy(rng.permutation(size))].tensor_split(folds):
            yield self._refitted(rows.without(fold), rng, afresh=rows.total <= size), rows.x[fold].cpu()

    def _refitted(self, rows: Rows, rng: np.random.Generator, afresh: bool) -> anomaly.Scorer:
        """Refit to ``rows``. A small fit starts ``afresh``, since its choice of clusters is itself overfitted.

        A model whose calibration rows were held out from the start needs no refit.
        """
        return self._scorer(self.params_)

    def _calibrate(self, folds: Iterable[tuple[anomaly.Scorer, Tensor]], rng: np.random.Generator) -> None:
        if not (is_cheap := self.family_.has_cheap_gaps):  # each pattern of gaps would cost dozens of slow scores
            folds = ((score, self._draw_gaps(x, rng) if x.isnan().any() else x) for score, x in folds)
        self._calibration = anomaly.calibrate(self._judge(), folds, rng, is_cheap)
        self._calibration_rows = None

    def _calibrated(self) -> anomaly.Calibration:
        require(
            self._calibration is not None or self._attributes.get("held_out", True),
            "Anomaly p-values need rows that the fit did not see. Fit with X_val=, or with validation_fraction above 0 "
            "and enough rows to spare some.",
        )
        kept = self._calibration_rows  # read first: another thread drops it only after setting the calibration
        if self._calibration is None:
            rng = np.random.default_rng(self._seed + 1)
            self._calibrate(self._held_out(kept, rng), rng)
        assert self._calibration is not None
        return self._calibration

    def _saved_calibration(self) -> dict[str, Params]:
        # With no rows it follows from the parameters alone.
        if self._calibration is None and not (self._calibration_rows and self._attributes.get("held_out", True)):
            return {}
        return {"calibration": {name: part for name, part in self._calibrated()._asdict().items() if part is not None}}

    @by_partition
    def anomaly_pvalues(self, X: Any) -> np.ndarray:
        """For each row, an estimate of how often an ordinary new row is as unlikely.

        The values are comparable whichever cells are missing, and are calibrated on rows that the fit did not see.
        Unless the training data were plentiful, the first call cross-validates the model to get those.
        """
        return self._scores_and_pvalues(X)[1]

    def _scores_and_pvalues(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        x, calibration = self._read(X)[2], self._calibrated()
        scores = self._scores(self.params_, x)
        return scores.numpy(), anomaly.pvalues(self._judge(), calibration, x, scores)


class Classifies(RowVerbs):
    """For a model with no one hidden state, in which Bayes' rule can still tell any categorical column."""

    @by_partition
    def predict_proba(self, X: Any, target: Any = None) -> Any:
        """The probability of each category of the column ``target``, given the other observed cells."""
        return self._predict_target_proba(X, target)

    @by_partition
    def predict(self, X: Any, target: Any = None) -> Any:
        """The most probable category of the column ``target``, given the other observed cells."""
        return self._predict_target(X, target)
