"""Candidates, fitted and scored on the same folds, against the clock."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.inference.runtime import clock, time_allowed, time_left
from ppl_models.io.schema import Schema
from ppl_models.kernels.rows import Rows
from ppl_models.models.composite.base import fit_cells
from ppl_models.models.composite.blend import best_weights
from ppl_models.models.composite.warped import Warped
from ppl_models.models.composite.warping import Warp
from ppl_models.models.single import Gaussian
from ppl_models.workflow.candidates import Candidate, Lattice
from ppl_models.workflow.ranking import deal_folds

_HELD_OUT_ROWS, _MOST_HELD_OUT = 2000, 4000
_ROWS_A_SECOND, _CELLS_A_SECOND = 500, 30_000  # of the budget, that the race may use
_FOLD_CELLS_A_SECOND = 2500  # over all the folds
_PASSES = 60  # of EM on the weights; stopping early keeps them spread out
_WORTH_EXPLORING = 0.04  # of the weight
_MOST_ENTRIES = 80
_PROBES, _MOST_OPTIMISM = 400, 0.07  # rows, and nats a cell
_LEAST_TRAINING = 1.0  # seconds


@dataclass
class Entry:
    candidate: Candidate
    fits: list[Any]  # one for each fold
    scores: np.ndarray  # of the held-out rows, fold after fold
    fit_seconds: float  # for one fold
    score_seconds: float  # for one row
    optimism: float  # how much better it scores its training rows

    @property
    def member(self) -> Any:
        """The first fold's fit, without its warp."""
        return getattr(self.fits[0], "member_", self.fits[0])

    @property
    def is_neural(self) -> bool:
        return hasattr(self.member, "time_limit")


@contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    """Note the time that the work would take again, which leaves out compiling."""
    began = clock()
    yield
    seconds.append(max(clock() - began, 1e-4))


class Race:
    """Small tables are cross-validated in five folds. Larger ones use fewer of those folds, and then a sample."""

    def __init__(
        self, schema: Schema, x: Tensor, counts: Tensor, bounds: Any, budget: float, rng: np.random.Generator
    ) -> None:
        """A row of ``x`` for which ``counts`` is false only shows how far the columns reach."""
        self.warp: Callable[[bool], Warp] = cache(partial(Warp.fitted, schema, Rows(x, counts.double()), bounds))
        x = x if counts.all() else x[counts]
        self.schema, self.x, self.bounds, self.rng = schema, x, bounds, rng
        self.whole: Any = None  # all the rows as a ``Spread``, if ``x`` is only a sample of them
        self.entries: list[Entry] = []
        self.failure: Exception | None = None
        n = int(min(len(x), max(500, min(_ROWS_A_SECOND * budget, _CELLS_A_SECOND * budget / x.shape[1]))))
        self.used = np.sort(rng.permutation(len(x))[:n])
        dealt = deal_folds(n, max(5, min(n // _HELD_OUT_ROWS, 10), n // _MOST_HELD_OUT), rng)
        folds = min(round(_HELD_OUT_ROWS / len(dealt[0])), _FOLD_CELLS_A_SECOND * budget / (n * x.shape[1]))
        self.folds = [self.used[fold] for fold in dealt[: max(1, int(folds)) if n > 500 else 5]]
        self.n_held_out, self.n_training = sum(map(len, self.folds)), n - len(self.folds[0])
        self.cells_a_row = float((~x[self.used].isnan()).sum()) / n
        self.covariance = cache(self._covariance)

    def _training(self, fold: int | None) -> Tensor:
        return self.x if fold is None else self.x[np.setdiff1d(self.used, self.folds[fold], assume_unique=True)]

    def _covariance(self, fold: int | None, bend: bool, signs: bool) -> np.ndarray:
        """Of the latent numbers that a mixture takes."""
        warp = self.warp(bend).serving(Warped(), self.x.device, signs)
        x = self.x[self.used] if fold is None else self._training(fold)
        latent = warp.scattered(x, self.rng)[:, warp.is_latent]
        latent[:2] = latent[:2].where(~latent.isnan().all(0), torch.tensor([[-1.0], [1.0]])[: len(x)])
        model = Gaussian(max_iter=20, tol=1e-3, random_state=0, progress=False)
        return model.fit(latent).covariance_ + 1e-6 * np.eye(latent.shape[1])

    def fit(self, candidate: Candidate, fold: int | None, whole: bool = False, **options: Any) -> Any:
        """Without a fold, to all the rows that are in memory, or to the ``whole`` table."""
        model, x = (
            candidate.build(partial(self.covariance, fold, candidate.bend, candidate.signs)),
            self.whole if whole else self._training(fold),
        )
        own = {"random_state": int(self.rng.integers(2**31)), "progress": False}
        model.set_params(**own | options | ({"distributed": False} if hasattr(model, "distributed") else {}))
        if all(column.categories for column in self.schema.columns):
            model = fit_cells(model, self.schema, x)
        else:
            warped = Warped(model, bounds=self.bounds or None, bend=candidate.bend, signs=candidate.signs, **own)  # type: ignore[arg-type]
            y = None if candidate.by is None else x[:, candidate.by]
            if y is not None:  # the race's sample may lack some values
                model.set_params(n_components=max(2, len(y[~y.isnan()].unique())))
            model = fit_cells(warped, self.schema, x, None, y, warp=self.warp(candidate.bend))
        model._calibration_rows = None  # the race's own held-out rows serve
        return model

    def enter(self, candidate: Candidate, seconds_a_fit: float = math.inf) -> Entry | None:
        """A candidate that cannot take the table or runs out of time drops out, unless it is the only one."""
        fits, scores, fitting, scoring = [], [], list[float](), list[float]()
        for fold, rows in enumerate(self.folds):
            try:
                with time_allowed(seconds_a_fit), _timed(fitting):
                    fits.append(self.fit(candidate, fold))
            except ValueError as error:
                self.failure = self.failure or error
                return None
            with _timed(scoring):
                for part in self.x[rows].split(512):
                    if self.entries and time_left() < 0:
                        return None
                    scores.append(fits[-1]._scores(fits[-1].params_, part).numpy())
        if not np.isfinite(found := np.concatenate(scores)).all():
            return None
        # The same rows, each under a fit that saw it and one that did not. With one fold they are different rows.
        seen = (
            self.x[self.folds[0][:_PROBES]] if len(fits) > 1 else self._training(0)[:: 1 + self.n_training // _PROBES]
        )
        optimism = (
            float(fits[-1]._scores(fits[-1].params_, seen).mean())
            - found[: len(seen) if len(fits) > 1 else None].mean()
        )
        seconds = float(np.median(fitting)), float(np.median(scoring)) / len(self.folds[0])
        self.entries.append(Entry(candidate, fits, found, *seconds, optimism))
        return self.entries[-1]

    def memorising(self) -> np.ndarray:
        """Which entries have learned rows by heart, well beyond the entry that predicts best.

        Repeated rows can reward that. But a blend hands each training row to such a member, which fills its gaps badly,
        hides it if it is an outlier, and gives it away in the saved file.
        """
        best = max(self.entries, key=lambda entry: entry.scores.mean())
        return np.array([entry.optimism for entry in self.entries]) > best.optimism + _MOST_OPTIMISM * self.cells_a_row

    def scores(self) -> np.ndarray:
        """Shape (held-out rows, entries). An entry that memorises is put out of reach."""
        scores = np.stack([entry.scores for entry in self.entries], 1)
        return np.where(self.memorising(), scores.min(1, keepdims=True) - 100, scores)

    def weights(self, rows: Any = slice(None), among: Any = slice(None)) -> np.ndarray:
        """The blend of these entries that suits these held-out rows."""
        return best_weights(self.scores()[rows][:, among], _PASSES)

    def _seconds(self, entry: Entry) -> float:
        return entry.fit_seconds * len(self.folds) + entry.score_seconds * self.n_held_out

    def search(self, lattices: Sequence[Lattice], report: Callable[[Entry], None]) -> None:
        """Best first: next to whichever entry has the most weight in the blend. A family's best gets a little more."""
        waiting = [(f, start) for f, lattice in enumerate(lattices) for start in lattice.starts]
        tried, places = set[str](), list[tuple[int, tuple]]()
        while len(self.entries) < _MOST_ENTRIES and (time_left() > 0 or not self.entries):
            if not (waiting := waiting or self._next(lattices, places, tried)):
                return
            family, point = waiting.pop(0)
            if (candidate := lattices[family].at(point)).name not in tried and (entry := self.enter(candidate)):
                places.append((family, point))
                report(entry)
            tried.add(candidate.name)

    def _next(self, lattices: Sequence[Lattice], places: list[tuple[int, tuple]], tried: set) -> list:
        if not self.entries:
            return []
        means, families = self.scores().mean(0), np.array([f for f, _ in places])
        promise = self.weights()
        for family in set(families):
            promise[np.where(families == family, means, -np.inf).argmax()] += (
                2 / (4 + (families == family).sum()) ** 1.5
            )
        for i in np.argsort(-promise, kind="stable"):
            if promise[i] > _WORTH_EXPLORING and 1.5 * self._seconds(self.entries[i]) < time_left():
                family, point = places[i]
                for near in lattices[family].neighbours(point):
                    if lattices[family].at(near).name not in tried:
                        return [(family, near)]
        return []

    def train(self, candidates: Sequence[Candidate], report: Callable[[Entry], None]) -> None:
        """Share the time among the networks, keeping enough to train each once more on all the rows."""
        growth, kept = len(self.x) / self.n_training, 0.0
        for i, candidate in enumerate(candidates):
            each = 0.85 * (time_left() - kept) / (len(candidates) - i) ** 0.8 / (len(self.folds) + min(growth, 2))
            if each >= _LEAST_TRAINING or not self.entries:
                with time_allowed(time_left() - kept):
                    if entry := self.enter(candidate, each):
                        kept += entry.fit_seconds * min(growth, 2)
                        report(entry)
