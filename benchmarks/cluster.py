"""A mixture on a local Dask cluster, with three times as much data as its workers may hold.

python benchmarks/cluster.py
"""

import os
import signal
import threading
import time

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster
from timing import header, prepare, row

import ppl_models as ppl

WORKERS, LIMIT, ROWS, COLUMNS = 2, 700e6, 60_000, 16


def block(i):
    rng = np.random.default_rng(i)
    return rng.normal(size=(ROWS, COLUMNS)) + 3.0 * (rng.random((ROWS, 1)) < 0.3)


def watched(fit, client, kill_after=None):
    """The fitted model, the seconds, and the most memory that a worker held."""
    most, done, began = [0], threading.Event(), time.perf_counter()
    pids = list(client.run(os.getpid).values())

    def watch():
        while not done.wait(0.1):
            if kill_after and len(pids) == WORKERS and time.perf_counter() > began + kill_after:
                os.kill(pids.pop(), signal.SIGKILL)
            most.extend(psutil.Process(pid).memory_info().rss for pid in pids)

    threading.Thread(target=watch).start()
    try:
        return fit(), time.perf_counter() - began, max(most)
    finally:
        done.set()


def main():
    prepare()
    count = int(3 * WORKERS * LIMIT / (8 * ROWS * COLUMNS)) + 1
    X = da.concatenate([da.from_delayed(dask.delayed(block)(i), (ROWS, COLUMNS), float) for i in range(count)])

    def fit(data=X):
        return ppl.GaussianMixture(2, n_init=1, max_iter=3, tol=0, random_state=0, progress=False).fit(data)

    print(f"{len(X):,} rows, {X.nbytes / 1e9:.1f} GB; {WORKERS} workers of {LIMIT / 1e9:.1f} GB\n")
    expected = fit(X.compute())
    header("Run", "Seconds", "Most memory in a worker, MB", "Largest difference from the fit in memory")
    options = {"threads_per_worker": 1, "memory_limit": LIMIT, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=WORKERS, **options) as cluster, Client(cluster) as client:
        seconds = None
        for name in ("Undisturbed", "One worker killed halfway"):
            model, seconds, most = watched(fit, client, seconds and seconds / 2)
            difference = (model.summary() - expected.summary()).abs().max().max()
            row(name, f"{seconds:.0f}", f"{most / 1e6:.0f}", f"{difference:.0e}")


if __name__ == "__main__":
    main()
