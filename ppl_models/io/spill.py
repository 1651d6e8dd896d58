"""Frames that do not fit in memory together, kept in a temporary folder."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from ppl_models.io.partitions import Blocks


@contextmanager
def spilled(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame | Blocks]:
    """The only frame, or else all of them as partitions. The folder is this user's alone, and is removed after."""
    first, second = next(frames), next(frames, None)
    if second is None:
        yield first
        return
    with tempfile.TemporaryDirectory(prefix="ppl-models-") as folder:
        paths = []
        for i, frame in enumerate(itertools.chain([first, second], frames)):
            paths.append(Path(folder, str(i)))
            frame.to_pickle(paths[-1])
        del first, second, frame
        yield Blocks(lambda i: pd.read_pickle(paths[i]), len(paths))
