"""Small real data sets that ship with the package. ``data/README.md`` gives their sources and licences."""

import hashlib
import io
import json
import os
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd

from ppl_models.io.atomic import write_atomically

_PACKAGE = Path(__file__).resolve().parents[1]
_FOLDER = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"  # installed, or a checkout
_MNIST_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
_MNIST_SHA256 = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
_MOST_DOWNLOADED = 2**24  # bytes


def bundled(name: str) -> Path:
    """Where a bundled file, such as ``"penguins.csv"``, lies."""
    return _FOLDER / name


def _read(name: str) -> io.BytesIO:
    content = (_FOLDER / name).read_bytes()
    if hashlib.sha256(content).hexdigest() != json.loads((_FOLDER / "checksums.json").read_text())[name]:
        raise ValueError(f"{_FOLDER / name} does not match its checksum. Reinstall ppl_models.")
    return io.BytesIO(content)


def _load(name: str) -> pd.DataFrame:
    return pd.read_csv(_read(name))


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


def load_mnist() -> tuple[np.ndarray, np.ndarray]:
    """5,000 MNIST digits in random order: images of 28 by 28 grey levels from 0 to 255, and their labels."""
    with np.load(_read("mnist.npz")) as file:
        return file["images"], file["labels"]


def fetch_mnist(
    split: str = "train", cache: str | os.PathLike | None = None, url: str = _MNIST_URL
) -> tuple[np.ndarray, np.ndarray]:
    """The 60,000 ``"train"`` or 10,000 ``"test"`` images of MNIST, and their labels.

    The first call downloads 11 MB into the folder ``cache``, by default ``ppl_models`` in the user's cache folder.
    """
    if split not in ("train", "test"):
        raise ValueError(f"split must be 'train' or 'test', got {split!r}.")
    folder = Path(cache or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ppl_models").expanduser()
    if is_cached := (path := folder / "mnist.npz").exists():
        content = path.read_bytes()
    else:
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read(_MOST_DOWNLOADED)
        except OSError as error:
            raise OSError(f"Cannot download {url} ({error}). Put a copy at {path}, or use load_mnist.") from error
    if hashlib.sha256(content).hexdigest() != _MNIST_SHA256:
        advice = "Delete it, or pass another cache." if is_cached else "Nothing was kept."
        raise ValueError(f"{path if is_cached else url} does not match the checksum of MNIST. {advice}")
    if not is_cached:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    with np.load(io.BytesIO(content)) as file:
        return file[f"x_{split}"], file[f"y_{split}"]
