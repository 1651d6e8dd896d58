"""One page on a model and its table: how the columns were read, why this model, and where it falls short."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.estimator.conjugate import ConjugateEstimator
from ppl_models.inference.diagnosis import diagnose
from ppl_models.inference.export import import_arviz
from ppl_models.inference.runtime import time_allowed
from ppl_models.io.columns import Column, preview
from ppl_models.plots.page import Section, render_page
from ppl_models.workflow.comparing import plot_ranking

_RANKED, _PARAMETERS, _STATES, _UNLIKELY, _PLOTTED = 8, 60, 12, 10, 36
_JUDGED_ROWS, _DRAWS = 20_000, 400
_POSTERIOR_COST, _MOST_DRAWN_NUMBERS = 2**21, 5000  # multiplications in one pass, and parameters
_MOST_DRAWN_NODES = 60
_KINDS = {"real": "number", "integer": "whole number", "count": "count", "binary": "category"}


def _core(model: Any) -> Any:
    return getattr(model, "member_", model)


def _members(model: Any) -> list[tuple[str, Any]]:
    """The named members of a blend, with the best in its race or else the heaviest first; or the model itself."""
    if not hasattr(model, "members_"):
        return [(type(_core(model)).__name__, model)]
    names = [re.sub(r" #\d+$", "", str(name)) for name in model.classes_]
    merit = model.leaderboard_["log_likelihood"][names].to_numpy() if hasattr(model, "leaderboard_") else model.weights_
    return [(names[k], model.members_[k]) for k in np.argsort(-merit, kind="stable")]


def _possible(column: Column, ranges: pd.DataFrame | None) -> str:
    if column.categories:
        return preview(column.categories)[1:-1]
    if ranges is None:
        return ""
    low, high, step, _ = ranges.loc[[column.name]].iloc[0]
    parts = [f"from {low:.12g}" * bool(np.isfinite(low)), f"up to {high:.12g}" * bool(np.isfinite(high))]
    return " ".join(filter(None, [*parts, f"in steps of {step:g}" * bool(step > 0)])) or "any"


def _columns(model: Any, frame: pd.DataFrame) -> Section:
    ranges = next((member.columns_ for _, member in _members(model) if hasattr(member, "member_")), None)
    lines: dict[Any, tuple] = {name: ("left out", reason, None) for name, reason in model.left_out_.items()}
    for column in model.schema_.columns:
        gaps = int(frame[column.name].isna().sum())
        lines[column.name] = (_KINDS.get(column.kind, "category"), _possible(column, ranges), gaps)
    names = pd.Index(model.schema_.names, tupleize_cols=False)
    table = pd.DataFrame([lines[name] for name in names], names, ["read as", "values", "gaps"], object)
    return Section("How each column was read", "Samples and filled gaps take only the values shown.", table)


def _ranking(model: Any) -> Iterator[Section]:
    if not hasattr(model, "leaderboard_"):
        yield Section("The ranking", "This model was fitted directly, so it was not raced against others.")
        return
    board = model.leaderboard_
    is_familys_best = ~board.index.str.extract(r"(\w+)")[0].duplicated().to_numpy()
    shown = board[(np.arange(len(board)) < _RANKED) | (board["weight"] > 0) | is_familys_best]
    text = (
        f"{len(board)} candidates were scored on rows that they had not seen, and these are the leaders and each "
        "family's best. Bars span two standard errors "
        "of the difference from the best, so a bar that reaches zero is a tie."
    )
    yield Section("The ranking", text, plot_ranking(shown))
    text = "Scores are mean log-likelihoods in nats. The weight is each candidate's share in the model."
    table = shown.drop(columns=["refits", "memorises"]).rename(columns=lambda name: name.replace("_", " "))
    yield Section("", text, table.rename_axis(None))


def _story(model: Any) -> Iterator[Section]:
    name, leader = _members(model)[0]
    if leader is not model:
        text = f"Each row picks one of {len(model.members_)} members, z, by their weights, and is drawn from it."
        yield Section("The model", text, model.graph())
    is_large = hasattr(_core(leader), "edges_") and len(model.schema_.columns) > _MOST_DRAWN_NODES
    text = f"The story of {name}{', its leading member' * (leader is not model)}. Shaded nodes are observed."
    yield Section("The model" * (leader is model), text, None if is_large else leader.graph())
    summary = leader.summary()
    text = f"Its parameters: {min(len(summary), _PARAMETERS)} lines of {len(summary):,}."
    text += " Medians are in the data's units, and other numbers in standard units." * hasattr(leader, "member_")
    yield Section("", text, summary.iloc[:_PARAMETERS, :_STATES])


def _simulated(model: Any, frame: pd.DataFrame) -> Iterator[Section]:
    names = [column.name for column in model.schema_.columns]
    for start in range(0, min(len(names), _PLOTTED), 12):
        text = "Bars are the data, and lines and grey points are the model's own rows. They should look alike."
        text += f" The first {_PLOTTED} columns are shown." * (len(names) > _PLOTTED)
        figure = model.plot(frame, columns=names[start : start + 12])
        yield Section("", "", figure) if start else Section("Real and simulated rows", text, figure)


def _unlikely(model: Any, frame: pd.DataFrame, line: str) -> Section:
    rows = frame if len(frame) <= _JUDGED_ROWS else frame.sample(_JUDGED_ROWS, random_state=0)
    p = model.anomaly_pvalues(rows)
    worst = np.argsort(p, kind="stable")[:_UNLIKELY]
    table = rows.iloc[worst, :_PLOTTED].rename_axis(line)
    table.insert(0, "p-value", p[worst], allow_duplicates=True)
    text = (
        f"Of {len(rows):,} rows, {(p < 0.05).mean():.1%} have a p-value under 0.05. About 5% of ordinary new rows "
        "would, and fewer of those that the model was fitted to. The least likely are worth checking for mistakes."
    )
    return Section("The least likely rows", text, table)


def _posterior(model: Any, frame: pd.DataFrame) -> Section:
    heading, members = "Posterior diagnostics", [*_members(model), ("the blend's weights", model)]

    def is_sampled(member: Any) -> bool:
        core = _core(member)
        return (
            isinstance(core, ConjugateEstimator) and core.prior is not None and core._told.size <= _MOST_DRAWN_NUMBERS
        )

    name, member = next((item for item in members if is_sampled(item[1])), ("", None))
    if member is None:
        return Section(heading, "This model has too many weights to sample, so the simulated rows are its check.")
    most = max(300, int(_POSTERIOR_COST / _core(member).family_.row_cost))
    rows = frame if len(frame) <= most else frame.sample(most, random_state=0)
    with time_allowed(2):  # for the search for other modes
        result = member.posterior(rows, draws=_DRAWS, random_state=0)
    draws = result["posterior"]
    draws = getattr(draws, "dataset", draws)  # ArviZ 1 keeps a group as a node of a tree
    first = {dim: slice(_STATES) for dim in draws.dims if dim not in ("chain", "draw")}
    shown = [variable for variable in draws.data_vars if draws[variable].ndim <= 4][:3]
    summary = import_arviz().summary(draws[shown].isel(first, missing_dims="ignore"), round_to=3)
    diagnosis = diagnose(result)
    text = f"Four chains of {_DRAWS} draws for {name}, given {len(rows):,} rows. {diagnosis}"
    if not diagnosis.ok:
        text += " This bears on reading single parameters. The ranking above has checked the predictions."
    return Section(heading, text, summary.filter(regex="^(?!mcse|ess_tail)").head(_PARAMETERS // 2))


def render_report(model: Any, frame: pd.DataFrame, title: str, line: str = "row") -> str:
    """The page, for a ``frame`` that is indexed by the number of each ``line`` in its file."""
    members = _members(model)
    what = f"a blend of {len(members)} models" if members[0][1] is not model else f"a {members[0][0]}"
    text = (
        f"This report covers {len(frame):,} rows of {len(model.schema_.columns):,} columns. The model is {what} with "
        f"{model.n_parameters_:,} parameters. The page shows some of the rows, so share it as you would the data."
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the page gives the diagnosis, and a font may lack a label's letters
        sections = [Section("", text), _columns(model, frame), *_ranking(model), *_story(model)]
        sections += [*_simulated(model, frame), _unlikely(model, frame, line), _posterior(model, frame)]
        return render_page(title, sections)
