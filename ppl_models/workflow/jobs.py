"""What the command does: from files to a model, and from a model back to files."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd

import ppl_models as ppl
from ppl_models.components.base import require
from ppl_models.inference.runtime import make_rng, progress_bar
from ppl_models.io.atomic import replacing, write_atomically
from ppl_models.io.columns import Column, preview
from ppl_models.io.sheets import Delimited, Reading, Sheet, format_of, open_sheet, write_frames
from ppl_models.io.sheets.base import BLOCK_CELLS
from ppl_models.io.spill import spilled

_MOST_REPORTED = 2**22  # cells
Say = Callable[[str], None]
STANDARD_OUTPUT = Path("-")


def _output(path: Path) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdout.buffer) if path == STANDARD_OUTPUT else replacing(path)


def _table_model(path: Path) -> Any:
    model = ppl.load(path)
    require(
        not (
            hasattr(model, "forecast")
            or type(model).__name__ in ("ConditionalDensity", "PyroModel")
            or model.schema_.row_shape
        ),
        f"{path} holds a {type(model).__name__}, which is not a model of a table's rows. Use it from Python.",
    )
    return model


def _open(path: Path, data: Path, reading: Reading) -> tuple[Any, Sheet]:
    model = _table_model(path)
    labels = frozenset(str(label).casefold() for column in model.schema_.columns for label in column.categories)
    return model, open_sheet(data, reading._replace(labels=labels))


def _label(column: Column, text: str) -> Any:
    """A value that was typed on the command line."""
    if not column.categories:
        try:
            return float(text)
        except ValueError:
            raise ValueError(f"{column.name!r} is a number, but was given {text!r}.") from None
    for spell in (str, lambda label: str(label).casefold()):
        if found := [label for label in column.categories if spell(label) == spell(text)]:
            return found[0]
    raise ValueError(f"{column.name!r} has no category {text!r}. It has {preview(column.categories, 30)}.")


def _named(columns: Any, name: str) -> Column:
    if not (found := [column for column in columns if str(column.name) == name]):
        raise ValueError(f"The model has no {name!r}. It has {preview([column.name for column in columns], 30)}.")
    return found[0]


def _evidence(columns: Any, given: Mapping[str, str]) -> dict[Any, Any]:
    return {(column := _named(columns, name)).name: _label(column, text) for name, text in given.items()}


def _write_report(model: Any, sheet: Sheet, frame: pd.DataFrame, output: Path, say: Say) -> None:
    import matplotlib

    matplotlib.use("agg")
    from ppl_models.workflow.report import render_report

    write_atomically(output, render_report(model, frame, f"A model of {sheet.path.name}", sheet.line).encode())
    say(f"Wrote {output}.")


def _counted(frames: Iterator[pd.DataFrame], say: Say) -> Iterator[pd.DataFrame]:
    gaps = 0
    with progress_bar("Rows", None, True) as bar:
        for frame in frames:
            gaps, width, rows = gaps + int(frame.isna().sum().sum()), frame.shape[1], bar.n + len(frame)
            bar.update(len(frame))
            yield frame
    say(f"Read {rows:,} rows of {width:,} columns, with {gaps:,} gaps.")


def _some_rows(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """All the rows, or every second, fourth and so on, until few enough are left."""
    kept, step = list[pd.DataFrame](), 1
    for frame in frames:
        kept.append(frame[::step].copy())
        while sum(part.size for part in kept) > _MOST_REPORTED:
            kept, step = [pd.concat(kept)[::2].copy()], 2 * step
    return pd.concat(kept)


def fit(data: Path, reading: Reading, output: Path, page: Path | None, types: Mapping, say: Say, **more: Any) -> None:
    sheet = open_sheet(data, reading)
    declared = {sheet.find(name): kind for name, kind in types.items()}
    bounds = {sheet.find(name): pair for name, pair in more.pop("bounds", {}).items()}
    with spilled(_counted(sheet.frames(declared), say)) as table:
        model = ppl.auto_fit(table, column_types=declared, bounds=bounds, **more)
        frame = (
            table
            if isinstance(table, pd.DataFrame) or page is None
            else _some_rows(map(table.read, range(table.count)))
        )
    board = model.leaderboard_
    name = "Blend" if "Blend" in board.index else board["weight"].idxmax()
    say(f"Of {len(board)} candidates, {name} won, with {board['log_likelihood'][name]:.3f} held-out nats a row.")
    model.save(output)
    say(f"Wrote {output}.")
    if page is not None:
        _write_report(model, sheet, frame, page, say)


def report(path: Path, data: Path, reading: Reading, output: Path, say: Say) -> None:
    model, sheet = _open(path, data, reading)
    frame = _some_rows(sheet.typed(block.cells, model.schema_.columns) for block in sheet.blocks())
    require(len(frame) > 0, f"{data} has no rows.")
    _write_report(model, sheet, frame, output, say)


def _answer(model: Any, frame: pd.DataFrame) -> Any:
    """The frame as the model takes it. One that was fitted to an array goes by position, ignored columns included."""
    return frame if model.schema_.named else frame.reindex(columns=list(model.schema_.names))


def _frames(model: Any, sheet: Sheet, output: Path, answer: Callable[[pd.DataFrame], dict]) -> Iterator[pd.DataFrame]:
    """The file's rows, with the columns that ``answer`` gives. From text to text, the others keep their spelling."""
    columns = model.schema_.columns
    for block in sheet.blocks():
        typed = sheet.typed(block.cells, columns)
        as_is = isinstance(sheet, Delimited) and format_of(output) is Delimited
        own = {} if as_is else {sheet.find(name): values for name, values in typed.items()}
        yield sheet.carried(block, format_of(output)).assign(**own | answer(typed))


def impute(path: Path, data: Path, reading: Reading, output: Path, draw: bool, seed: int | None, say: Say) -> None:
    (model, sheet), rng, filled = _open(path, data, reading), make_rng(seed), 0

    def fill(frame: pd.DataFrame) -> pd.DataFrame:
        nonlocal filled
        filled += int(frame.isna().sum().sum())
        rows = _answer(model, frame)
        done = model.impute(rows, 1, rng)[0] if draw else model.impute(rows)
        bar.update(len(frame))
        return done[frame.columns]

    with _output(output) as file, progress_bar("Rows", None, True) as bar:
        if type(sheet) is format_of(output) and {data.suffix.lower(), output.suffix.lower()} != {".csv", ".tsv"}:
            sheet.write_filled(file, model.schema_.columns, fill)
        else:
            frames = _frames(model, sheet, output, lambda rows: {sheet.find(k): v for k, v in fill(rows).items()})
            write_frames(file, output, frames, sheet)
    say(f"Filled {filled:,} gaps.")


def score(path: Path, data: Path, reading: Reading, output: Path, say: Say) -> None:
    (model, sheet), counts = _open(path, data, reading), [0, 0]
    prefix = "model_" * any(name in sheet.names for name in ("log_likelihood", "p_value"))

    def answer(frame: pd.DataFrame) -> dict:
        scores, p = model._scores_and_pvalues(_answer(model, frame))
        counts[0], counts[1] = counts[0] + len(p), counts[1] + int((p < 0.05).sum())
        bar.update(len(p))
        return {f"{prefix}log_likelihood": scores, f"{prefix}p_value": p}

    with _output(output) as file, progress_bar("Rows", None, True) as bar:
        write_frames(file, output, _frames(model, sheet, output, answer), sheet)
    say("Scored {:,} rows, of which {:,} have a p-value under 0.05.".format(*counts))


def sample(path: Path, n: int, given: Mapping[str, str], output: Path, seed: int | None) -> None:
    model, rng = _table_model(path), make_rng(seed)
    columns = model.schema_.columns
    evidence, step = _evidence(columns, given), max(1, BLOCK_CELLS // len(columns))

    def drawn(size: int) -> pd.DataFrame:
        rows = model.sample(size, evidence, rng)
        if model.schema_.container == "polars":
            rows = (rows.to_frame() if model.schema_.flat else rows).to_dict(as_series=False)
        frame = pd.DataFrame(rows).set_axis([column.name for column in columns], axis=1)
        return frame.astype({column.name: "Int64" for column in columns if column.kind in ("integer", "count")})

    with _output(output) as file:
        write_frames(file, output, (drawn(min(step, n - start)) for start in range(0, n, step)))


def query(path: Path, variables: tuple[str, ...], given: Mapping[str, str], method: str, output: Path) -> None:
    net = ppl.load(path) if path.suffix.lower() == ".ppl" else ppl.read_network(path)
    net = getattr(net, "member_", net)
    require(hasattr(net, "query"), f"{path} holds a {type(net).__name__}, not a network. Use sample with --given.")
    known = net.family_.variables
    wanted = [_named(known, name).name for name in variables] or None
    found = net.query(wanted, _evidence(known, given), method=method)
    rows = [(name, state, float(p)) for name, states in found.items() for state, p in states.items()]
    frame = pd.DataFrame(rows, columns=["variable", "state", "probability"]).astype({"variable": str, "state": str})
    with _output(output) as file:
        write_frames(file, output, [frame])
