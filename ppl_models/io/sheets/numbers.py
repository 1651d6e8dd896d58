"""Numbers as people spell them."""

import re
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_GROUPERS = {".": ",", ",": "."}
_SPACES = " \u00a0\u202f'\u2019"
_CURRENCY = "$€£¥₹"
_UNIT = f"^[{_CURRENCY}][ \u00a0]?|[ \u00a0\u202f]?[%{_CURRENCY}]$"
_WHOLE = {mark: rf"(?:[1-9]\d{{0,2}}(?:[{grouper}{_SPACES}]\d{{3}})+|\d+)" for mark, grouper in _GROUPERS.items()}
_SPELLED = {mark: rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?" for mark, whole in _WHOLE.items()}
_KEY = r"0\d+|\d{16,}"  # its digits would not survive as a number


def bare(cells: pd.Series) -> pd.Series:
    """Without a currency or a percent sign, and with a plain minus. Accountants' ways to write one count too."""
    if not cells.str.contains(f"[%(\u2212{_CURRENCY}]|-$").any():
        return cells
    signed = cells.str.replace("\u2212", "-").str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True)
    return signed.str.replace(rf"^-[{_CURRENCY}]", "-", regex=True).str.replace(_UNIT, "", regex=True)


def is_number(cells: pd.Series, mark: str) -> np.ndarray:
    """Which ``bare`` cells spell a number, if this is the decimal mark."""
    return cells.str.fullmatch(_SPELLED[mark]).to_numpy(bool)


def is_key(cells: pd.Series) -> bool:
    return bool(cells.str.fullmatch(_KEY).any())


def has_mark(cells: pd.Series) -> np.ndarray:
    return cells.str.contains("[.,]").to_numpy(bool)


def plain(cells: pd.Series) -> np.ndarray | None:
    """The usual case, many times faster: every cell is empty or a finite number as a program writes it."""
    text = pa.array(cells)
    try:
        found = pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return found.to_numpy(zero_copy_only=False) if pc.all(pc.is_finite(found)).as_py() else None


def parse(cells: pd.Series, mark: str) -> np.ndarray:
    plain = cells.str.replace(f"[+{_GROUPERS[mark]}{_SPACES}]", "", regex=True)
    return (plain if mark == "." else plain.str.replace(",", ".")).astype("float64[pyarrow]").to_numpy(float)


class Style(NamedTuple):
    """How a column spells its numbers."""

    mark: str
    decimals: int = 0  # at the least
    before: str = ""
    after: str = ""

    @classmethod
    def of(cls, cells: pd.Series, mark: str) -> "Style":
        some = cells[:200].tolist()
        decimals = min(
            (len(found[1]) if (found := re.search(rf"[{mark}](\d+)", cell)) else 0 for cell in some), default=0
        )
        unit = re.search(_UNIT, some[0]) if some else None
        return cls(mark, decimals, *(("", "") if not unit else (unit[0], "") if not unit.start() else ("", unit[0])))

    def spell(self, value: float) -> str:
        whole, _, fraction = (text if "e" not in (text := repr(abs(value))) else f"{Decimal(text):f}").partition(".")
        digits = f"{whole}.{fraction.rstrip('0').ljust(self.decimals, '0')}".rstrip(".")
        return "-" * bool(value < 0) + self.before + digits.replace(".", self.mark) + self.after
