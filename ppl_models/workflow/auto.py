"""``auto_fit``: from a table to the model that best predicts rows that it has not seen."""

import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from ppl_models.components.base import require
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.fitting import fingerprint
from ppl_models.estimator.partitioned import partitions_of, spread, survey
from ppl_models.inference.em import searches_a_sample
from ppl_models.inference.runtime import make_rng, progress_bar, time_allowed, time_left, warn
from ppl_models.io.detect import not_variables
from ppl_models.io.schema import encode
from ppl_models.io.tables import as_table
from ppl_models.models.composite.blend import Blend
from ppl_models.models.composite.warped import Warped
from ppl_models.models.composite.warping import declared_columns, type_columns
from ppl_models.workflow.candidates import lattices, networks, only
from ppl_models.workflow.race import Entry, Race
from ppl_models.workflow.ranking import ranked

_LEAST_ROWS, _RESTARTS = 5, 4
_LEAST_WEIGHT, _MOST_BLENDED, _MOST_MEMBERS, _MOST_STATES = 0.02, 12, 24, 600
_SURVEYED_CELLS, _MOST_SURVEYED, _SECONDS_A_CELL = 2**22, 200_000, 5e-8
_LEAST_CALIBRATED = 300  # rows


def _pruned(race: Race, rows: Any = slice(None)) -> np.ndarray:
    """Weights that are zero for all but the entries that matter."""
    weights = race.weights(rows)
    kept = np.argsort(-weights, kind="stable")[: int(np.clip((weights >= _LEAST_WEIGHT).sum(), 1, _MOST_BLENDED))]
    weights[:] = 0
    weights[kept] = race.weights(rows, kept)
    return weights


def _choose(race: Race, may_blend: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The entries' weights and, if a blend wins, its scores. Those come from weights that were fitted to other rows."""
    scores, blended = race.scores(), np.empty(race.n_held_out)
    single = np.empty(race.n_held_out)
    for part in range(5):
        inside = np.arange(race.n_held_out) % 5 == part
        blended[inside] = logsumexp(scores[inside], 1, _pruned(race, ~inside))
        single[inside] = scores[inside, scores[~inside].mean(0).argmax()]
    weights = _pruned(race)
    if may_blend and blended.mean() > single.mean() and np.count_nonzero(weights) > 1:
        return weights, blended
    return np.eye(len(weights))[scores.mean(0).argmax()], None


def _thorough(entry: Entry, n_rows: int, room: float) -> dict[str, Any]:
    """Options for a lone winner, where no blend makes up for a poor start. There is ``room`` for so many plain fits."""
    if room > 20:
        return {"n_init": None, "max_iter": 1000, "tol": 1e-6}
    if entry.member.n_init == 1 and (room > _RESTARTS or searches_a_sample(n_rows)):
        return {"n_init": _RESTARTS, "tol": 1e-6}
    return {}


def _refit(race: Race, entry: Entry, seconds: float, is_alone: bool) -> Any:
    """To all the rows, or None if there is no time for that."""
    n_rows, a_row, options = len(race.x), entry.fit_seconds / race.n_training, {}
    # Each pass over partitions also reads and warps them.
    can_stream = race.whole is not None and entry.member._takes_partitions and entry.candidate.by is None
    streamed = a_row + _SECONDS_A_CELL * entry.member.n_iter_ * race.x.shape[1]
    if whole := can_stream and len(race.whole) * streamed < seconds:
        n_rows, a_row = len(race.whole), streamed
    if entry.is_neural:  # the folds have shown how many epochs it takes
        epochs = math.ceil(np.mean([getattr(fit, "member_", fit).best_epoch_ for fit in entry.fits]))
        a_row *= 0.7 * epochs / entry.member.n_iter_
        options = {"validation_fraction": 0, "max_iter": epochs, "tol": 0}
    elif is_alone:
        options = _thorough(entry, n_rows, seconds / (n_rows * a_row))
    if n_rows * a_row > seconds:
        return None
    with time_allowed(seconds):
        fit = race.fit(entry.candidate, None, whole, **options)
    fit._attributes["rows"] = n_rows
    return fit


def _has_room(fits: list) -> bool:
    """Every member adds to the time that each answer takes."""
    states = sum(len(getattr(getattr(fit, "member_", fit), "weights_", [1])) for fit in fits)
    return len(fits) < _MOST_MEMBERS and states < _MOST_STATES


def _members(race: Race, weights: np.ndarray) -> dict[int, list]:
    """Refits, heaviest first. Time that is left goes on more restarts of the mixtures, whose average is smoother."""
    order = [int(i) for i in np.argsort(-weights, kind="stable") if weights[i]]
    costs, members = {i: race.entries[i].fit_seconds for i in order}, {}
    for i in order:
        share = max(costs[i] / sum(costs.values()), weights[i] / weights[list(costs)].sum() / 2)
        members[i] = list(filter(None, [_refit(race, race.entries[i], share * time_left(), len(order) == 1)]))
        del costs[i]
    varied = [i for i in order if members[i] and getattr(race.entries[i].member, "weights_", [1])[0] < 1]
    while len(order) > 1 and varied and _has_room([fit for fits in members.values() for fit in fits]):
        i = max(varied, key=lambda i: weights[i] / (len(members[i]) + 0.5))
        if weights[i] * _MOST_MEMBERS < len(members[i]) or not (
            fit := _refit(race, race.entries[i], time_left() / 1.5, False)
        ):
            break
        members[i].append(fit)
    return members


def _calibrate(model: Any, race: Race, weights: np.ndarray) -> None:
    """On the held-out rows, each under the blend of its own fold's fits."""
    chosen = [(entry, weight) for entry, weight in zip(race.entries, weights) if weight]

    def score(fold: int, x: Tensor) -> Tensor:
        fits = [(entry.fits[fold], math.log(weight)) for entry, weight in chosen]
        return torch.stack([fit._scores(fit.params_, x) + log_weight for fit, log_weight in fits]).logsumexp(0)

    affordable = time_left() / _calibration_seconds(race, weights) * min(race.n_held_out, anomaly.CALIBRATION_ROWS)
    size = int(np.clip(affordable, _LEAST_CALIBRATED, anomaly.CALIBRATION_ROWS)) // len(race.folds) + 1
    folds = [(partial(score, k), race.x[race.rng.permutation(rows)[:size]]) for k, rows in enumerate(race.folds)]
    model._calibrate(folds, race.rng)


def _calibration_seconds(race: Race, weights: np.ndarray) -> float:
    chosen = [entry for entry, weight in zip(race.entries, weights) if weight]
    levels = 8 if all(entry.fits[0].family_.has_cheap_gaps for entry in chosen) else 1.5  # gaps take longer
    return levels * min(race.n_held_out, anomaly.CALIBRATION_ROWS) * sum(entry.score_seconds for entry in chosen)


def _leaderboard(race: Race, weights: np.ndarray, blended: np.ndarray | None, members: dict[int, list]) -> dict:
    rows: list[tuple] = []
    memorising = np.flatnonzero(race.memorising())
    for i, entry in enumerate(race.entries):
        about = entry.fits[0].score_kind_, entry.fits[0].n_parameters_, entry.fit_seconds
        rows.append((entry.candidate.name, entry.scores, *about, weights[i], len(members.get(i, ())), i in memorising))
    if blended is not None:
        chosen = [row for row in rows if row[5]]
        kind = "exact" if all(row[2] == "exact" for row in chosen) else "estimate"
        rows.append(("Blend", blended, kind, *(sum(row[j] for row in chosen) for j in (3, 4, 5, 6)), False))
    names, scores, *facts = zip(*rows)
    titles = ("score_kind", "n_parameters", "fit_seconds", "weight", "refits", "memorises")
    return ranked(names, scores, **dict(zip(titles, facts))).reset_index().to_dict("list")


def _run(race: Race, model: Any, report: Any) -> None:
    """Numbers favour mixtures, so those get most of the time. Among categories the networks do."""
    warp, x, has_gaps = race.warp(True), race.x[race.used].numpy(), bool(race.x.sum().isnan())
    if model is None:
        searched, trained = lattices(warp, x), networks(warp, len(race.x), has_gaps)
    else:
        searched, trained = only(model, warp, x, has_gaps)
    with time_allowed(time_left() * (0.6 if not trained else 0.45 if warp.n_numbers else 0.15)):
        race.search(searched, report)
    with time_allowed(time_left() * (0.55 if warp.n_numbers and searched else 0.93)):
        race.train(trained, report)
    if not race.entries:
        raise race.failure or ValueError("No model gives every held-out row a finite score.")


def _winner(race: Race, may_blend: bool, report: Any) -> Any:
    weights, blended = _choose(race, may_blend)
    report("refitting")
    with time_allowed(time_left() - min(_calibration_seconds(race, weights), time_left() / 2)):
        members = _members(race, weights)
    models, shares = {}, []
    for i, refits in members.items():
        for copy, fit in enumerate(fits := refits or race.entries[i].fits[:1], 1):
            models[race.entries[i].candidate.name + f" #{copy}" * (len(fits) > 1)] = fit
            shares.append(weights[i] / len(fits))
    seed = int(race.rng.integers(2**31))
    model = Blend.from_params(models, shares, random_state=seed) if len(models) > 1 else next(iter(models.values()))
    report("calibrating")
    _calibrate(model, race, weights)
    model._attributes["rows"] = min(fit._attributes.get("rows", race.n_training) for fit in models.values())
    model._attributes["leaderboard"] = _leaderboard(race, weights, blended, members)
    return model


def auto_fit(
    X: Any,
    time_budget: float = 60,
    *,
    model: Any = None,
    column_types: Any = None,
    bounds: Mapping | None = None,
    random_state: Any = None,
    progress: bool = True,
) -> Any:
    """The best model of a table that can be found in ``time_budget`` seconds. ``docs/workflow.md`` has the method.

    The families that suit the columns race on held-out likelihood, and the winner, which may be a ``Blend``, is
    refitted to all the rows. Its ``leaderboard_`` shows the race. Identifiers, dates and free text are left out with a
    warning, and listed in ``left_out_``.

    Args:
        model: the name of the one family to search, or one estimator to fit. Then nothing is blended.
        column_types: a dict from a column to ``"real"``, ``"integer"``, ``"categorical"`` or ``"ignore"``.
        bounds: a dict from a column to ``(low, high)``, in place of those that are read off the data.
        random_state: makes the result repeatable, unless the clock cut the race short.
    """
    budget, rng = checks.positive(time_budget, "time_budget"), make_rng(random_state)
    with time_allowed(0.95 * budget), progress_bar("auto_fit", None, progress) as bar:
        found = None
        if (parts := partitions_of(X, True, False)) is not None:
            width = parts.fold(lambda _, part: as_table(part).width, max, range(min(parts.count, 4))) or 1
            found = survey(parts, as_table, min(_MOST_SURVEYED, max(2000, _SURVEYED_CELLS // width)), True)
        table = as_table(X) if found is None else found.survey.table
        require(table.n >= _LEAST_ROWS, f"auto_fit needs at least {_LEAST_ROWS} rows, but X has {table.n}.")
        require(isinstance(bounds, Mapping | None), "bounds must be a dict from a column to (low, high).")
        declared = declared_columns(column_types, table, "auto_fit")
        left_out = not_variables(table, declared)
        if found is not None:  # only rows in a run show a row number
            left_out |= {
                name: why for name, why in not_variables(found.head, declared).items() if why == "an identifier"
            }
        if left_out:
            listed = "; ".join(f"{name!r} ({reason})" for name, reason in left_out.items())
            require(len(left_out) < table.width, f"No column is a variable: {listed}.")
            warn(f"These columns are left out, and pass through unchanged: {listed}.")
        schema = type_columns(table, {**declared, **dict.fromkeys(left_out, "ignore")}, None, "auto_fit")
        x = encode(table, schema.locate(table, "auto_fit"))

        def report(step: Entry | str) -> None:
            bar.set_postfix_str(step if isinstance(step, str) else step.candidate.name, refresh=False)
            bar.update()

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of candidates that stop early, as they are meant to
            counts = ~x.isnan().all(1) & torch.as_tensor(found is None or found.survey.is_drawn)
            race = Race(schema, x, counts, bounds or {}, budget, rng)
            race.whole = None if parts is None or found is None else spread(parts, found, Warped(), schema)
            _run(race, model, report)
            winner = _winner(race, model is None, report)
    if (used := winner._attributes["rows"]) < len(race.whole or race.x) / 2:
        warn(f"Within this time_budget, part of the model was fitted to a sample of {used:,} rows.")
    winner._attributes["left_out"], winner._fingerprint = left_out, fingerprint(x)
    return winner
