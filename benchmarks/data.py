"""Reading the public data sets that are not bundled."""

from pathlib import Path

import numpy as np


def splits(folder, name):
    """The training, validation and test rows of a binary data set, from ``name.npz`` anywhere under ``folder``."""
    file = np.load(next(Path(folder).rglob(f"{name}.npz")))
    return [np.unpackbits(file[part], axis=1, count=int(file["n_features"])) for part in ("train", "valid", "test")]
