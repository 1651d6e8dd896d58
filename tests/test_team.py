"""Training under ``torchrun``."""

import socket
import subprocess
import sys

import numpy as np
import pytest

import ppl_models as ppl

SCRIPT = """
import os
import numpy as np
import ppl_models as ppl
from ppl_models.models.autoregressive.family import ChainLearner

X, rank, seen, loss = np.load("X.npy"), os.environ["RANK"], [], ChainLearner.loss
ChainLearner.loss = lambda self, rows, epochs: seen.append(len(rows)) or loss(self, rows, epochs)
ppl.NADE(hidden=8, max_iter=3, tol=0, batch_size=33, random_state=0, checkpoint="kept").fit(X).save(f"nade{rank}.ppl")
np.save(f"seen{rank}.npy", sum(seen))
ppl.VAE(2, time_limit=1, n_importance_samples=8).fit(X).save(f"vae{rank}.ppl")
try:
    ppl.NADE(max_iter=1).fit(X[int(rank) :: 2])
except ValueError as error:
    open(f"error{rank}", "w").write(str(error))
"""


def test_two_processes_share_each_batch_and_reach_one_process_s_weights(tmp_path):
    X = ppl.datasets.load_digits().iloc[:400, 18:30].to_numpy() > 7
    np.save(tmp_path / "X.npy", X)
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run([sys.executable, *launch, "train.py"], cwd=tmp_path, check=True, timeout=240)
    alone = ppl.NADE(hidden=8, max_iter=3, tol=0, batch_size=33, random_state=0).fit(X)
    nades, vaes = ([ppl.load(tmp_path / f"{name}{rank}.ppl") for rank in (0, 1)] for name in ("nade", "vae"))
    for model in nades:
        np.testing.assert_allclose(model.score_samples(X), alone.score_samples(X), atol=1e-4)
    assert all(value.equal(vaes[1].params_[name]) for name, value in vaes[0].params_.items())
    seen = [int(np.load(tmp_path / f"seen{rank}.npy")) for rank in (0, 1)]
    assert sum(seen) == 3 * 360
    assert min(seen) > 500
    assert all("different rows" in (tmp_path / f"error{rank}").read_text() for rank in (0, 1))


def test_asking_for_a_team_without_one():
    with pytest.raises(ValueError, match="torchrun"):
        ppl.NADE(distributed=True).fit(np.eye(4))
