"""Reading a schema off a training table: which columns are variables, and of what kind."""

import re
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.io.columns import KINDS, Column, as_numbers, preview
from ppl_models.io.schema import Schema
from ppl_models.io.tables import Table

_FEW_VALUES = 10  # a whole-number column with at most this many values is categorical
_SMALL_COUNT = 30
_ENOUGH_ROWS = 20  # to tell an identifier from a variable
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"\s*([a-z]{3,9},? )?(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]\d\d?[-/. ]\d\d(\d\d)?"
    rf"|(\d\d?(st|nd|rd|th|\.)?[-/. ]?{_MONTH}|{_MONTH}[-/ ]\d\d?(st|nd|rd|th)?),?[-/. ]?\d\d(\d\d)?)(,?[T ]\d.*)?\s*",
    re.IGNORECASE,
)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_ID_NAME = re.compile(r"(?i:(^|[\s_.-])(id|index|key|no|number))$|[a-z]I[dD]$|^Unnamed: 0$|^__index_level_")


class NotAVariable(ValueError):
    """A column that is better left out, for a ``reason`` that says what it holds."""

    column: Any
    reason: str


def _refuse(name: Any, what: str, instead: str = "") -> NotAVariable:
    error = NotAVariable(
        f"Column {name!r} looks like {what}, not a variable. Drop it, leave it out with "
        f"column_types={{{name!r}: 'ignore'}}, or {instead or 'convert it to a number such as days since a start'}."
    )
    error.column, error.reason = name, what
    return error


def tally(values: pd.Series, weights: np.ndarray | None) -> tuple[list, np.ndarray]:
    """The distinct values in order, and how often each occurs."""
    try:
        codes, found = pd.factorize(values)
    except TypeError as error:
        raise TypeError(f"Column {values.name!r}: each argument must be a string or a number ({error}).") from error
    labels = [label.item() if isinstance(label, np.generic) else label for label in found.tolist()]
    counts = np.bincount(codes + 1, weights, len(labels) + 1)[1:]
    if all(isinstance(label, float) and label.is_integer() for label in labels):
        labels = [int(label) for label in labels]
    try:
        order = sorted(range(len(labels)), key=labels.__getitem__)
    except TypeError:
        order = sorted(range(len(labels)), key=lambda i: str(labels[i]))
    return [labels[i] for i in order], counts[order]


def _is_row_number(name: Any, values: pd.Series) -> bool:
    """Whole numbers that never repeat, and either count up in steps of one or are named like a key."""
    numbers = as_numbers(values, name)
    head = numbers[:1000]
    if len(head) < _ENOUGH_ROWS or not (head == np.rint(head)).all():
        return False
    counts_up = values.dtype.kind != "f" and (np.diff(head) == 1).all() and (np.diff(numbers) == 1).all()
    return bool(counts_up or (_ID_NAME.search(str(name)) and len(np.unique(numbers)) == len(numbers)))


def _is_compact_date(values: pd.Series) -> bool:
    head = [value for value in values.array[:100].tolist() if not pd.isna(value)]
    return len(head) > 4 and all(
        float(value).is_integer() and _COMPACT_DATE.fullmatch(f"{value:.0f}") for value in head
    )


def _check_labels(name: Any, labels: list, counts: np.ndarray) -> None:
    """Refuse labels that were not declared as categories and do not behave like them."""
    as_categorical = f"type it with column_types={{{name!r}: 'categorical'}}"
    text = [label for label in labels if isinstance(label, str)]
    if text and all(_DATE.fullmatch(label) for label in text[:100]):
        raise _refuse(name, "a date")
    fractions = any(isinstance(label, float) and not label.is_integer() for label in labels)
    if text and (fractions or len(labels) > _FEW_VALUES):
        numeric = pd.to_numeric(pd.Series(labels, dtype=str).str.replace(",", "."), errors="coerce").notna()
        keys = "".join(text).isdigit() and ((counts == 1).all() or any(label[:1] == "0" != label for label in text))
        if fractions or (numeric.mean() > 0.8 and not keys):
            culprit = labels[int((~numeric).argmax())]
            raise ValueError(
                f"Column {name!r} looks like numbers but holds text, such as {culprit!r}. Convert it with "
                f"pandas.to_numeric (errors='coerce' turns text into gaps), or {as_categorical}."
            )
    named_as_key = len(labels) > _ENOUGH_ROWS and _ID_NAME.search(str(name))
    are_sentences = sum(label.count(" ") >= 3 and label.endswith(".") for label in text) > len(labels) / 2
    are_comments = are_sentences and (counts == 1).sum() >= max(3, len(labels) / 3)
    if named_as_key or are_comments or (counts.sum() >= _ENOUGH_ROWS and len(labels) > counts.sum() / 2):
        if fractions:
            raise ValueError(
                f"Column {name!r} holds {len(labels)} different numbers, so it does not look categorical. "
                f"Model it with Mixture, bin it with pandas.cut, or {as_categorical}."
            )
        raise _refuse(name, "an identifier or free text", as_categorical)


def _number_kind(numbers: np.ndarray, weights: np.ndarray | None) -> str:
    head = numbers[:1000]
    if (head > np.floor(head)).any() or len(pd.unique(head)) > _SMALL_COUNT + 2:
        return "real"
    labels, counts = tally(pd.Series(numbers), weights)
    if not labels or not isinstance(labels[0], int):
        return "real"
    trails_off = len(labels) > 3 and counts[-1] < max(2, 0.02 * counts.sum())
    if labels[0] == 0 and labels[-1] <= _SMALL_COUNT and trails_off:
        return "count"
    return "categorical" if len(labels) <= min(_FEW_VALUES, max(2, counts.sum() / 2)) else "real"


def _binary(name: Any, labels: list) -> list:
    if labels and all(isinstance(label, bool) for label in labels):
        return [False, True]
    if all(label in (0, 1) for label in labels):
        return [0, 1]
    if len(labels) == 2 and not all(isinstance(label, int | float) for label in labels):
        return labels
    raise ValueError(
        f"Column {name!r} must hold 0 and 1, booleans or two labels, but holds {preview(labels)}. Threshold grey "
        "levels first, for example X > 127, or use Categorical or LatentClass for other values."
    )


def _is_two_valued(values: pd.Series) -> bool:
    labels = tally(values[:200], None)[0]
    labels = labels if len(labels) > 2 else tally(values, None)[0]
    return len(labels) <= 2 and all(label in (0, 1) or not isinstance(label, int | float) for label in labels)


def two_valued(table: Table, skip: Container = ()) -> list:
    """The names of the columns that can only be read as binary: zeros and ones, booleans, or two labels."""
    if (numbers := table.numbers(list(range(table.width)))) is not None:
        possible = np.flatnonzero(~_is_other_number(numbers[:200]).any(0)).tolist()
    else:
        possible = list(range(table.width))
    return [table.names[j] for j in possible if table.names[j] not in skip and _is_two_valued(table.series(j))]


def _is_other_number(cells: np.ndarray) -> np.ndarray:
    """Neither zero, one nor a gap."""
    return (cells != 0) & (cells != 1) & (cells == cells)


def _column(table: Table, j: int, kinds: tuple[str, ...], kind: str | None, weights: np.ndarray | None) -> Column:
    name, values, declared = table.names[j], table.series(j), kind is not None
    listed = isinstance(values.dtype, pd.CategoricalDtype)
    content = "" if listed or values.dtype.kind in "fiu" else pd.api.types.infer_dtype(values)
    numeric = values.dtype.kind in "fiu" or content in ("integer", "floating", "mixed-integer-float", "decimal")
    if not declared:
        if content.startswith(("date", "time", "period")):
            raise _refuse(name, "a date")
        repeated = weights is not None and weights.max() >= 2
        if numeric and table.named and not repeated and _is_row_number(name, values):
            raise _refuse(name, "an identifier", f"type it with column_types={{{name!r}: {kinds[0]!r}}}")
        if numeric and table.named and _is_compact_date(values):
            raise _refuse(name, "a date")
        mixed = len(kinds) > 1
        kind = kinds[0] if not mixed else _number_kind(as_numbers(values, name), weights) if numeric else "categorical"
    if kind in ("real", "count") and (numeric or declared):
        return Column(name, kind, table.dtypes[j])
    labels, counts = tally(values, weights)
    if listed:
        labels = values.dtype.categories.tolist()
    elif labels and all(isinstance(label, bool) for label in labels):
        labels = [False, True]
    elif not declared and not (numeric and kind == "binary") and not (kind == "real" and content.startswith("mixed")):
        _check_labels(name, labels, counts)
    if kind == "real":
        return Column(name, kind, table.dtypes[j])  # encoding names the cell that is not a number
    if not labels:
        raise empty_column(name)
    if infinite := [label for label in labels if label in (np.inf, -np.inf)]:
        raise ValueError(f"Column {name!r} holds {infinite[0]}. Replace infinity by NaN to treat it as missing.")
    categories = tuple(_binary(name, labels) if kind == "binary" else labels)
    return Column(name, str(kind), table.dtypes[j], categories, listed and bool(values.dtype.ordered))


def empty_column(name: Any) -> ValueError:
    return ValueError(
        f"Column {name!r} has no observed value. Drop it, or leave it out with column_types={{{name!r}: 'ignore'}}."
    )


def declared_types(column_types: Any, table: Table, kinds: tuple[str, ...], owner: str) -> Mapping[Any, str]:
    if column_types is None:
        return {}
    if isinstance(column_types, str):
        column_types = [column_types] * table.width
    if not isinstance(column_types, Mapping):
        if len(column_types) != table.width:
            raise ValueError(f"column_types lists {len(column_types)} types, but X has {table.width} columns.")
        column_types = dict(zip(table.names, column_types))
    for name, kind in column_types.items():
        if name not in table.positions:
            raise ValueError(f"column_types names {name!r}, but the columns of X are {preview(table.names, 30)}.")
        if kind not in (*kinds, "ignore"):
            other = " Mixture takes every type." if kind in KINDS else ""
            raise ValueError(f"Column {name!r} is typed {kind!r}, but {owner} takes {[*kinds, 'ignore']}.{other}")
    return column_types


def is_zeros_and_ones(table: Table) -> bool:
    """Whether every cell is the number 0, the number 1 or a gap."""
    numbers = table.numbers(list(range(table.width)))
    if numbers is None or not numbers.size:
        return False
    blocks = np.array_split(numbers, -(-numbers.size // 2**16))
    return not any(_is_other_number(block).any() for block in blocks)


def _few_integers(table: Table) -> list[tuple] | None:
    """Each column's values, if all are whole numbers from 0 to ``_FEW_VALUES`` and no column is empty."""
    numbers = table.numbers(list(range(table.width)))
    if numbers is None or not numbers.size or any(dtype.lower().startswith("bool") for dtype in table.dtypes):
        return None
    seen, places = np.zeros((table.width, _FEW_VALUES + 2), bool), (_FEW_VALUES + 2) * np.arange(table.width)
    for block in np.array_split(numbers, -(-numbers.size // 2**16)):
        codes = np.fmin(block, _FEW_VALUES + 1).clip(0).astype(np.intp)  # a gap gets the last code
        if ((codes.clip(max=_FEW_VALUES) != block) & (block == block)).any():
            return None
        seen.ravel()[codes + places] = True
    found = [tuple(np.flatnonzero(own).tolist()) for own in seen[:, :-1]]
    return found if all(found) and table.n >= 2 * (_FEW_VALUES + 1) else None


def not_variables(table: Table, declared: Mapping[Any, str]) -> dict[Any, str]:
    """What each column holds that is not ``declared`` and cannot be modelled."""
    found = {}
    for j, name in enumerate(table.names):
        if name not in declared and table.series(j).isna().all():
            found[name] = "empty"
        elif name not in declared:
            try:
                _column(table, j, KINDS, None, None)
            except NotAVariable as error:
                found[name] = error.reason
    return found


def detect_schema(
    table: Table, kinds: tuple[str, ...], column_types: Any, weights: np.ndarray | None, owner: str, otherwise: str = ""
) -> Schema:
    """Type each column as one of ``kinds``, following ``column_types`` where it speaks and ``otherwise`` elsewhere."""
    declared, kinds = declared_types(column_types, table, kinds, owner), (otherwise,) if otherwise else kinds
    if kinds in (("binary",), ("categorical",)) and not declared and is_zeros_and_ones(table):
        coins = (
            Column(name, kinds[0], dtype, (False, True) if dtype.lower().startswith("bool") else (0, 1))
            for name, dtype in zip(table.names, table.dtypes)
        )
        return Schema(tuple(coins), tuple(table.names), table.container, table.flat)
    if kinds == ("categorical",) and not declared and (values := _few_integers(table)):
        dice = map(Column, table.names, ["categorical"] * table.width, table.dtypes, values)
        return Schema(tuple(dice), tuple(table.names), table.container, table.flat)
    if kinds == ("real",) and (numbers := table.numbers(list(range(table.width)))) is not None:
        # Only a column that starts with whole numbers can be an identifier.
        suspects = (numbers[:_ENOUGH_ROWS] == np.rint(numbers[:_ENOUGH_ROWS])).all(0) & table.named
    else:
        suspects = np.ones(table.width, bool)
    columns = tuple(
        _column(table, j, kinds, declared.get(name), weights)
        if suspect or name in declared
        else Column(name, "real", dtype)
        for j, (name, dtype, suspect) in enumerate(zip(table.names, table.dtypes, suspects.tolist()))
        if not declared or declared.get(name) != "ignore"
    )
    if not columns:
        raise ValueError(f"Found 0 feature(s) (shape={(table.n, 0)}) while a minimum of 1 is required to fit.")
    return Schema(columns, tuple(table.names), table.container, table.flat)
