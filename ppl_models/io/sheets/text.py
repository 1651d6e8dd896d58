"""What the text in a table's cells means: a gap, a number or a label."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.io.columns import Column
from ppl_models.io.sheets import numbers
from ppl_models.io.sheets.base import Sheet

GAPS = ["na", "n/a", "n.a.", "<na>", "#n/a", "#na", "nan", "null", "\\n", "?", ".", "-", "--", "\u2013", "\u2014"]
_NUMBER_GAPS = ["none", "nil", "missing", "unknown", "#div/0!", "#value!", "#num!"]  # among labels these are answers
FORMULA = r"\s*(?:[=@]|[+-].*[A-Za-z(=])"
_FEW_LABELS, _MOSTLY, _MOST_REMEMBERED = 10, 0.8, 2**14


def guarded(label: str) -> str:
    """A spreadsheet takes what follows an apostrophe as text, and so runs no formula."""
    return f"'{label}" if re.match(FORMULA, label) and not re.fullmatch(r"[+-][\d.,]+[eE][+-]?\d+", label) else label


def unguarded(cell: str) -> str:
    return unicodedata.normalize("NFC", re.sub(f"^'(?={FORMULA})", "", cell))


def _key(label: str) -> str:
    """What is left of a label without its letter case, its spacing and a full stop."""
    return " ".join(unicodedata.normalize("NFKC", unguarded(label)).casefold().split()).removesuffix(".")


def _one_case(cells: pd.Series, spelling: dict[str, str]) -> pd.Series:
    """Labels that have one key take their commonest spelling, but for short codes such as Aa and aa."""
    codes, found = pd.factorize(cells)
    labels = list(map(unguarded, found.tolist()))
    keys = [label if len(label) == 2 and _key(label) != "no" else _key(label) for label in labels]
    for i in np.argsort(-np.bincount(codes, minlength=len(labels)), kind="stable").tolist():
        spelling.setdefault(keys[i], labels[i])
    merged = pd.Series(np.array([spelling[key] for key in keys], object)[codes], cells.index)
    if len(spelling) > _MOST_REMEMBERED:  # they are not categories
        spelling.clear()
    return merged


class TextSheet(Sheet):
    """Its cells are stripped text."""

    usual_mark: str | None = "."  # where the file shows no other

    _head: pd.DataFrame  # the first rows, once a block has been read

    @cached_property
    def _spellings(self) -> dict[Any, dict[str, str]]:
        return defaultdict(dict)

    def _present(self, cells: pd.Series, as_number: bool, keep: Any = ()) -> pd.Series:
        """The cells that are not gaps."""
        if self.reading.missing is not None:
            return cells[~cells.isin(["", *self.reading.missing])]
        return cells[~cells.str.lower().isin(["", *GAPS, *_NUMBER_GAPS * as_number]) | cells.isin(keep)]

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark that the file's columns show, unless they show both or none."""
        shown = set()
        for _, cells in self._head.items():
            text = numbers.bare(self._present(cells, True))
            if len(marks := [mark for mark in ".," if numbers.is_number(text, mark).all()]) == 1:
                shown.update(marks)
        return self.reading.decimal or (shown.pop() if len(shown) == 1 else None)

    def _numbers(self, cells: pd.Series, surely: bool) -> pd.Series | None:
        """The column as numbers. Unless it ``surely`` holds them, None if it holds labels or keys."""
        if self.mark == "." and self.reading.missing is None and (values := numbers.plain(cells)) is not None:
            return pd.Series(values, cells.index) if surely or not numbers.is_key(cells) else None
        text = numbers.bare(self._present(cells, True))
        marks = self.reading.decimal or (",." if self.mark == "," else ".,")
        fits = {marks[0]: numbers.is_number(text, marks[0])}
        if len(marks) > 1 and not (fits[marks[0]].all() and self.mark):
            fits[marks[1]] = numbers.is_number(text, marks[1])
        mark = max(fits, key=lambda mark: fits[mark].sum())
        if not surely and (text.empty or numbers.is_key(text)):
            return None
        if not fits[mark].all():
            is_few = text.nunique() <= _FEW_LABELS and not numbers.has_mark(text[fits[mark]]).any()
            if not surely and (is_few or np.any(list(fits.values()), 0).mean() < _MOSTLY):
                return None
            line = text.index[(~fits[mark]).argmax()]
            advice = "" if surely else f", or pass --type '{cells.name}=categorical' or '{cells.name}=ignore'"
            raise self.error(
                f"column {cells.name!r} should hold numbers, but holds {cells[line]!r}. Correct it{advice}. "
                "If it stands for a gap, pass it as --missing.",
                line,
            )
        if len(fits) > 1 and all(map(np.all, fits.values())) and (unclear := numbers.has_mark(text)).any():
            line = text.index[unclear.argmax()]
            if self.usual_mark is None or "," in text[line]:
                raise self.error(
                    f"{cells[line]!r} in column {cells.name!r} could have a decimal mark or a thousands separator. "
                    "Pass --decimal . or --decimal ,",
                    line,
                )
        return pd.Series(numbers.parse(text, mark), text.index).reindex(cells.index)

    def _label_column(self, cells: pd.Series) -> pd.Series:
        present, keep = self._present(cells, False), []
        if self.reading.missing is None and not present.empty:
            keep += ["-"] * bool((present == "+").any())
            if (cells == "NA").any() and present.str.fullmatch("[A-Z]{2}").all():
                raise self.error(
                    f"'NA' in column {cells.name!r} could be a gap or a code like {present.iloc[0]!r}. "
                    "Pass --missing NA for a gap, or --missing '' for a code.",
                    cells.index[(cells == "NA").argmax()],
                )
        return _one_case(self._present(cells, False, keep), self._spellings[cells.name]).reindex(cells.index)

    def guessed(self, cells: pd.DataFrame, declared: Mapping[str, str]) -> pd.DataFrame:
        def column(name: str) -> pd.Series:
            if (kind := declared.get(name)) == "ignore":
                return cells[name]
            values = None if kind in ("categorical", "binary") else self._numbers(cells[name], kind is not None)
            if values is None:
                return self._label_column(cells[name])
            is_whole = kind != "real" and ((values % 1 == 0) & (values.abs() < 2**53) | values.isna()).all()
            return values.astype("Int64") if is_whole else values

        return pd.DataFrame({name: column(name) for name in self.names})

    def _as(self, cells: pd.Series, column: Column) -> pd.Series:
        if not column.categories:
            return self._numbers(cells, surely=True)
        spelled = [str(label) for label in column.categories]
        if all(type(label) in (int, float) for label in column.categories):
            values = self._numbers(cells, surely=True)
            assert values is not None
            present, known = values.dropna(), {label: label for label in column.categories}
        else:
            present = self._present(cells, False, spelled)
            known = {_key(text): label for text, label in zip(spelled, column.categories)}
            known |= dict(zip(spelled, column.categories))
        codes, found = pd.factorize(present)
        keys = [_key(key) if key not in known and isinstance(key, str) else key for key in found.tolist()]
        if unknown := [i for i, key in enumerate(keys) if key not in known]:
            raise self.unseen(cells, present.index[(codes == unknown[0]).argmax()], column)
        labels = pd.Series([known[key] for key in keys], dtype=object).to_numpy()[codes]
        return pd.Series(labels, present.index, object).reindex(cells.index)

    def spelled(self, name: str, values: pd.Series) -> list[str]:
        """New cells for a column, in the style of those that it has."""
        if all(type(value) in (int, float) for value in values.tolist()):
            own = self._present(self._head[name], True)
            marks = sorted(".,", key=lambda mark: mark != (self.mark or "."))
            mark = max(marks, key=lambda mark: numbers.is_number(numbers.bare(own), mark).sum())
            return list(map(numbers.Style.of(own, mark).spell, values.tolist()))
        seen = self._head[name].unique().tolist()
        usual = {text.casefold(): text for text in seen} | {text: text for text in seen}
        return [guarded(usual.get(text) or usual.get(text.casefold(), text)) for text in map(str, values.tolist())]
