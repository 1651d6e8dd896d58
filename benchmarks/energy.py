"""The RBM beside scikit-learn, and on binarized MNIST.

    python benchmarks/energy.py FOLDER [epochs] [annealing] [mnist]

FOLDER holds ``binarized_mnist.npz``.
"""

import sys
import time

import numpy as np
from sklearn.neural_network import BernoulliRBM
from timing import best_time, header, ms, prepare, row

import ppl_models as ppl
from data import splits


def epochs(folder):
    """In float32, with one Gibbs move a step. An epoch's time is what a fit of more epochs adds."""
    header("Rows", "Columns", "Units", "Batch", "Epoch, ms", "scikit-learn", "Ratio", "Ratio for the whole fit")
    digits = splits(folder, "binarized_mnist")[0].astype(np.float32)
    for n, step, units, batch in [(50_000, 1, 500, 100), (10_000, 1, 500, 10), (10_000, 4, 100, 100)]:
        X, times = digits[:n, ::step].copy(), []
        for passes in (1, 5):
            ours = ppl.RBM(units, batch_size=batch, n_moves=1, max_iter=passes, tol=0, progress=False)
            theirs = BernoulliRBM(units, batch_size=batch, n_iter=passes)
            fits = lambda X=X, ours=ours: ours.fit(X, X_val=X[:500]), lambda X=X, theirs=theirs: theirs.fit(X)
            times.append(np.array([best_time(fit, 1.5)[0] for fit in fits]))
        mine, peer = (times[1] - times[0]) / 4
        row(
            f"{n:,}",
            X.shape[1],
            units,
            batch,
            ms(mine),
            ms(peer),
            f"{peer / mine:.1f}",
            f"{times[1][1] / times[1][0]:.1f}",
        )


def annealing(folder):
    train, valid, _ = splits(folder, "binarized_mnist")
    model = ppl.RBM(20, max_iter=15, tol=0, random_state=0, progress=False).fit(train, X_val=valid[:2000])
    print(f"20 units: log Z is {model.log_partition():.3f}, and annealed {model.log_partition('ais')!r}")


def mnist(folder):
    (train, valid, test), start = splits(folder, "binarized_mnist"), time.perf_counter()
    model = ppl.RBM(500, random_state=0, progress=False).fit(train, X_val=valid[:2000])
    print(f"500 units: {model.n_iter_} epochs in {time.perf_counter() - start:.0f} s")
    print(f"{-model.score(test):.2f} nats, with log Z {model.log_partition()!r}; {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    prepare()
    ppl.RBM(2, max_iter=1, tol=0).fit(np.eye(3))  # compiles the kernels
    for part in sys.argv[2:] or ["epochs", "annealing", "mnist"]:
        globals()[part](sys.argv[1])
        print()
