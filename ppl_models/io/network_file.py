"""What the network formats have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

MOST_ENTRIES = 2**26  # in all the tables of a network
_ROUNDING = 0.0101  # how far from one a line of probabilities may sum, as 0.33 0.33 0.33 does


class NetworkFile(NamedTuple):
    states: dict[Any, list]
    scopes: list[list[int]]  # if directed: for each variable in turn, its parents and then itself
    log_tables: list[np.ndarray]  # with an axis for each variable of the scope
    directed: bool


def at_line(line: int, message: str) -> ValueError:
    return ValueError(f"line {line}: {message}")


def log_table(values: np.ndarray, directed: bool, name: str, line_of: Callable[[int], int]) -> np.ndarray:
    """The logarithms of a table that a file gave. ``line_of`` finds an entry in the file."""
    if (bad := ~((values >= 0) & (values < np.inf))).any():
        found = values.flat[bad.argmax()]
        raise at_line(
            line_of(int(bad.argmax())), f"{name} holds {found:g}, but entries must be finite and not negative."
        )
    if directed:
        totals = values.sum(-1, keepdims=True)
        if (bad := np.abs(totals - 1) > _ROUNDING).any():
            line = line_of(int(bad.argmax()) * values.shape[-1])
            raise at_line(line, f"the probabilities of {name} sum to {totals.flat[bad.argmax()]:g}, not to one.")
        values = values / totals
    with np.errstate(divide="ignore"):
        return np.log(values)


def spelled(value: float) -> str:
    """A number without an exponent, which some readers do not take, and without the noise of its logarithm."""
    return np.format_float_positional(value, 15, unique=False, fractional=False, trim="0")
