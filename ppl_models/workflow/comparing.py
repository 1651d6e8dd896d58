"""Ranking models of any families on the same rows."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from ppl_models.components.base import require
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import fingerprint
from ppl_models.estimator.saving import Estimator
from ppl_models.inference.runtime import make_rng, progress_bar
from ppl_models.io.schema import Schema
from ppl_models.workflow.ranking import deal_folds, ranked


def _named(models: Any) -> dict[Any, Any]:
    require(isinstance(models, Iterable) and not isinstance(models, str), "models must be a list or a dict of models.")
    if not isinstance(models, Mapping):
        seen: Counter = Counter()
        labelled = [(" ".join(repr(model).split()), model) for model in models]
        models = {}
        for label, model in labelled:
            seen[label] += 1
            models[label if seen[label] == 1 else f"{label} #{seen[label]}"] = model
    require(len(models) > 0, "models is empty.")
    for model in models.values():
        require(isinstance(model, Estimator), f"Each of models must be a model of this package, got {model!r}.")
    return dict(models)


def _is_new_to(model: Any, X: Any, y: Any) -> bool:
    """Whether the model is fitted, and not to these rows."""
    return "params_" in vars(model) and model._fingerprint != fingerprint(
        model._encoded(model._given(X, y), model.schema_)
    )


class _Entrant:
    """A model and the rows, read once so that every fold has all the categories."""

    def __init__(self, model: Any, X: Any, y: Any, seed: int) -> None:
        self.template, self.y = clone(model), y
        if self.template.random_state is None:
            self.template.set_params(random_state=seed)
        self.table = self.template._training_table(X)
        self.n = len(getattr(self.table, "lengths", range(self.table.n)))
        self.schema: Schema = self.template._detect(self.template._given(self.table, y))

    def fit(self, weights: np.ndarray | None = None) -> Any:
        return clone(self.template)._fit(self.template._given(self.table, self.y, weights), self.schema)

    def held_out(self, fold: np.ndarray) -> np.ndarray:
        inside = np.isin(np.arange(self.n), fold).astype(float)
        table, labels, _ = self.template._given(self.table, self.y, inside)
        return self.fit(1 - inside).score_samples(table, labels)


def compare(models: Any, X: Any, y: Any = None, *, folds: int = 5, random_state: Any = 0) -> pd.DataFrame:
    """Rank a list or dict of models by their log-likelihood on rows that they did not see, best first.

    Copies of the models are cross-validated on ``X``. If instead every model is already fitted, and to another table,
    they are scored on ``X`` as they are. A density is never ranked against a probability mass.

    Returns:
        A frame with each model's mean ``log_likelihood`` and its ``standard_error``; its ``difference`` from the best
        and the paired ``difference_error``; its ``score_kind``, ``n_parameters`` and ``fit_seconds``; its ``bic`` on
        all of ``X``, where that is valid; and the fitted ``model``.

    >>> import ppl_models as ppl
    >>> compare({"one": ppl.Gaussian(), "two": ppl.GaussianMixture(2)}, ppl.datasets.load_faithful()).index.tolist()
    ['two', 'one']
    """
    named, rng, folds = _named(models), make_rng(random_state), checks.whole_number(folds, "folds", least=2)
    if as_they_are := all(_is_new_to(model, X, y) for model in named.values()):
        fitted = list(named.values())
        for model in fitted:
            checks.same_measure(fitted[0]._columns, model._columns, "ranked together")
        scores = [model.score_samples(X, y) for model in fitted]
        require(len({len(own) for own in scores}) == 1, "Models of sequences and of rows cannot be ranked together.")
    else:
        entrants = [_Entrant(model, X, y, int(rng.integers(2**31))) for model in named.values()]
        for entrant in entrants:
            checks.same_measure(entrants[0].schema.columns, entrant.schema.columns, "ranked together")
            require(entrant.n == entrants[0].n, "Models of sequences and of rows cannot be ranked together.")
        require(entrants[0].n > 1, "compare needs at least two rows or sequences. For one, use forward_validation.")
        dealt, fitted, scores = deal_folds(entrants[0].n, folds, rng), [], []
        with progress_bar("Models", len(entrants), any(model.progress for model in named.values())) as bar:
            for entrant in entrants:
                fitted.append(entrant.fit())
                checks.same_measure(fitted[0]._columns, fitted[-1]._columns, "ranked together")
                scores.append(np.concatenate([entrant.held_out(fold) for fold in dealt]))
                bar.update()
    return ranked(
        list(named),
        scores,
        score_kind=[model.score_kind_ for model in fitted],
        n_parameters=[model.n_parameters_ for model in fitted],
        bic=[model.bic(X, y) if model._has_bic and not as_they_are else math.nan for model in fitted],
        fit_seconds=[model._seconds for model in fitted],
        model=fitted,
    )


def sweep(
    model: Any, X: Any, values: Iterable = range(1, 9), option: str = "n_components", **more: Any
) -> pd.DataFrame:
    """``compare`` copies of a model that have each of these ``values`` for an ``option``, which indexes the result."""
    known = model.get_params()
    path = option if option in known else f"model__{option}"
    require(path in known, f"{type(model).__name__} has no option {option!r}. Name the one to vary with option=.")
    return compare({value: clone(model).set_params(**{path: value}) for value in values}, X, **more).rename_axis(option)


def plot_ranking(ranking: pd.DataFrame) -> Any:
    """Draw the result of ``compare`` or ``sweep``, or a ``leaderboard_``, and return the Matplotlib figure."""
    from ppl_models.plots.ranking import plot_models, plot_sizes

    is_sweep = ranking.index.name != "name" and pd.api.types.is_numeric_dtype(ranking.index)
    return plot_sizes(ranking) if is_sweep else plot_models(ranking)
