"""The file from which training resumes."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from ppl_models.components.base import Params
from ppl_models.inference.team import Team
from ppl_models.io import modelfile
from ppl_models.io.atomic import check_folder
from ppl_models.kernels.rows import Rows


class Checkpoint:
    """It belongs to one job: some rows and the options that shape the model. With no ``path`` it keeps nothing."""

    def __init__(
        self, path: str | os.PathLike | None, data: list[Rows], options: str, rng: np.random.Generator, team: Team
    ) -> None:
        self.path, self.seed = None if team.rank else path, team.first(int(rng.integers(2**62)))
        self.found: tuple[dict[str, Any], dict[str, Params]] | None = None
        if path is None and team.size == 1:
            return
        digest = hashlib.sha256(options.encode())
        for rows in data:
            for part in (rows.x, rows.weights):
                digest.update(np.ascontiguousarray(part.numpy(force=True)).data)
        self.job = digest.hexdigest()
        if team.size > 1:
            team.check_same((self.job, path is not None and Path(path).exists()))
        if path is None:
            return
        if not Path(path).exists():
            check_folder(path)
            return
        record, tensors = modelfile.read(path)
        if record.get("job") != self.job:
            raise ValueError(
                f"{path} is not a checkpoint of this fit: the data or options differ. Delete it, or pass another path."
            )
        groups: dict[str, Params] = {}
        for key, value in tensors.items():
            label, _, name = key.partition(".")
            groups.setdefault(label, {})[name] = value
        self.seed, self.found = record["seed"], (record, groups)

    def write(self, record: dict[str, Any], groups: dict[str, Params]) -> None:
        if self.path is not None:
            modelfile.write(self.path, record | {"job": self.job, "seed": self.seed}, modelfile.flatten(groups))
