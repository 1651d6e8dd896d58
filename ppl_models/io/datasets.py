"""Small real data sets that ship with the package. ``data/README.md`` gives their sources and licences."""

import hashlib
import io
import json
from pathlib import Path

import pandas as pd

_PACKAGE = Path(__file__).resolve().parents[1]
_FOLDER = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"  # installed, or a checkout


def _load(name: str) -> pd.DataFrame:
    content = (_FOLDER / name).read_bytes()
    if hashlib.sha256(content).hexdigest() != json.loads((_FOLDER / "checksums.json").read_text())[name]:
        raise ValueError(f"{_FOLDER / name} does not match its checksum. Reinstall ppl_models.")
    return pd.read_csv(io.BytesIO(content))


def load_penguins() -> pd.DataFrame:
    """344 Palmer Archipelago penguins: species, island, four measurements, sex and year, with 19 gaps."""
    return _load("penguins.csv")


def load_faithful() -> pd.DataFrame:
    """272 eruptions of Old Faithful: each one's length and the wait for the next, in minutes."""
    return _load("faithful.csv")


def load_iris() -> pd.DataFrame:
    """150 iris flowers: four measurements in centimetres, and the species."""
    return _load("iris.csv")


def load_election() -> pd.DataFrame:
    """944 respondents to the 1996 American National Election Study.

    The columns are the vote, party identification, the left-right placing of oneself and of both candidates (1 is
    extremely liberal, 7 extremely conservative), education (1 to 7), days of television news a week, and age.
    """
    return _load("election.csv")


def load_abilities() -> pd.DataFrame:
    """Nine mental tests of 301 schoolchildren (Holzinger and Swineford 1939): visual, verbal and timed."""
    return _load("abilities.csv")


def load_earthquakes() -> pd.Series:
    """The number of earthquakes of magnitude 7 or more in each year from 1900 to 2006."""
    return _load("earthquakes.csv").set_index("year")["earthquakes"]


def load_digits() -> pd.DataFrame:
    """1,797 handwritten digits of 8 by 8 pixels, with grey levels from 0 to 16, and the column ``digit``."""
    from sklearn import datasets

    return datasets.load_digits(as_frame=True).frame.rename(columns={"target": "digit"}).astype("int64")
