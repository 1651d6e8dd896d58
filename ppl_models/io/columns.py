"""One column of a table: what kind of variable it is, and how its values map to numbers."""

import datetime
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

KINDS = ("real", "count", "binary", "categorical")
LARGEST = 1e50  # gradients take a number to its fourth power, which must not overflow


@dataclass(unsafe_hash=True)  # never changed, but a frozen one takes four times as long to make
class Column:
    """A modelled column. A category is encoded as its position in ``categories``, and a gap as NaN."""

    name: Any
    kind: str
    dtype: str = "float64"
    categories: tuple = ()
    ordered: bool = False

    @cached_property
    def codes(self) -> dict[Any, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @cached_property
    def first_integer(self) -> int | None:
        """The first category, if the categories are consecutive integers."""
        first = self.categories[0] if self.categories else None
        consecutive = isinstance(first, int) and self.categories == tuple(range(first, first + len(self.categories)))
        return first if consecutive else None

    def encode(self, values: pd.Series) -> np.ndarray:
        if not self.categories:
            return self._checked(as_numbers(values, self.name))
        positions, found = pd.factorize(values)
        labels = found.tolist()
        if unknown := [label for label in labels if label not in self.codes]:
            if not isinstance(unknown[0], str) and all(isinstance(label, str) for label in self.categories):
                raise ValueError(
                    f"Column {self.name!r} holds {unknown[0]!r}, but its categories are text: "
                    f"{preview(self.categories)}. If it came from a file, read that with dtype=str."
                )
            raise ValueError(
                f"Column {self.name!r} holds {unknown[0]!r}, which is not among its categories "
                f"{preview(self.categories)}. Replace it by NaN, or declare it before fitting by giving the column a "
                "pandas categorical dtype that lists it."
            )
        return np.array([*(self.codes[label] for label in labels), np.nan])[positions]

    def _checked(self, numbers: np.ndarray) -> np.ndarray:
        if (huge := np.abs(numbers) > LARGEST).any():
            raise ValueError(
                f"Column {self.name!r} holds {numbers[huge][0]:g}; numbers must be finite and at most {LARGEST:g} in "
                "size. Replace infinity by NaN to treat it as missing."
            )
        if self.kind == "count" and (bad := (numbers < 0) | (numbers > np.floor(numbers))).any():
            raise ValueError(
                f"Column {self.name!r} is a count but holds {numbers[bad][0]:g}; counts are whole numbers from 0. "
                f"Fit with column_types={{{self.name!r}: 'real'}} to allow other numbers."
            )
        return numbers

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        """Numbers or labels, for encoded values without gaps."""
        if not self.categories:
            return encoded
        return pd.Series(self.categories).to_numpy()[encoded.astype(np.intp)]

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        return fields | {"name": label_to_json(self.name), "categories": [label_to_json(c) for c in self.categories]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Column":
        labels = {
            "name": label_from_json(fields["name"]),
            "categories": tuple(map(label_from_json, fields["categories"])),
        }
        return cls(**fields | labels)


def as_numbers(values: pd.Series, name: Any) -> np.ndarray:
    """The column as float64. Text is refused even if it looks like a number, since its notation is unknown."""
    if values.dtype.kind not in "fiub":
        values = values.astype(object)
        others = [v for v in values.dropna() if isinstance(v, str | bytes | datetime.date | datetime.timedelta)]
        if others:
            culprit = others[int(pd.to_numeric(pd.Series(others, dtype=object), errors="coerce").isna().argmax())]
            raise ValueError(
                f"Column {name!r} must hold numbers, but holds {culprit!r}. Convert it with pandas.to_numeric "
                "(errors='coerce' turns text into gaps), drop it, or model it as categorical with Mixture."
            )
    try:
        return values.to_numpy(dtype=np.float64, na_value=np.nan)
    except TypeError as error:
        raise TypeError(f"Column {name!r} must hold numbers: {error}") from error


def preview(labels: Any, most: int = 8) -> str:
    """The start of a list of labels, for a message."""
    labels = list(labels)
    return "[" + ", ".join([*map(repr, labels[:most]), *["..."] * (len(labels) > most)]) + "]"


def label_to_json(label: Any) -> Any:
    """A column name or category in a form that JSON holds."""
    match label:
        case np.generic():
            return label_to_json(label.item())
        case None | str() | int() | float():
            return label
        case tuple():
            return {"tuple": [label_to_json(part) for part in label]}
        case pd.Interval():
            return {"interval": [label_to_json(label.left), label_to_json(label.right), label.closed]}
        case datetime.datetime():
            zone = getattr(label.tzinfo, "key", None)
            return {"timestamp": label.isoformat()} | ({"zone": zone} if zone else {})
        case datetime.date():
            return {"date": label.isoformat()}
    raise TypeError(f"The label {label!r} cannot be saved: convert {type(label).__name__} labels to text and refit.")


def label_from_json(value: Any) -> Any:
    match value:
        case {"tuple": parts}:
            return tuple(map(label_from_json, parts))
        case {"interval": [left, right, closed]}:
            return pd.Interval(label_from_json(left), label_from_json(right), closed)
        case {"timestamp": text, "zone": zone}:
            return pd.Timestamp(text).tz_convert(zone)
        case {"timestamp": text}:
            return pd.Timestamp(text)
        case {"date": text}:
            return datetime.date.fromisoformat(text)
    return value
