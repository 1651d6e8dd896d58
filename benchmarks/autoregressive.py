"""The autoregressive models beside published scores, and beside plain ways to compute them.

    python benchmarks/autoregressive.py FOLDER [speed] [nade] [made] [wines] [nade_mnist] [pixel_mnist] [cifar]

FOLDER holds the binary data sets as ``NAME.npz``, ``cifar10_subset.npz``, ``winequality_red.csv`` and
``winequality_white.csv``. Times of fits are processor seconds.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import KFold
from timing import best_time, header, ms, prepare, row
from torch.nn.functional import binary_cross_entropy_with_logits

import ppl_models as ppl
from data import splits
from ppl_models.kernels.rows import Rows

NADE = {"adult": (-13.19, 0.05), "dna_nade": (-84.81, 0.57), "mushrooms": (-9.81, 0.04), "nips": (-273.08, 1.11)}
MADE = {"nltcs": -6.04, "plants": -12.32, "baudio": -38.95, "jester": -52.23, "dna": -82.77, "bbc": -242.40}
WINES = {"red": -9.36, "white": -10.23}


def fitted(model, train, valid):
    start = time.process_time()
    return model.set_params(random_state=0, progress=False).fit(train, X_val=valid), time.process_time() - start


def plain_steps(x, hidden):
    """NADE's loss and gradient, by a loop over the columns and by a cumulative sum."""
    weights, readers = (torch.randn(x.shape[1], hidden, requires_grad=True) for _ in range(2))

    def loop():
        sums, logits = x.new_zeros(len(x), hidden), []
        for column, own, reader in zip(x.T, weights.unbind(), readers.unbind()):
            logits.append(sums.relu() @ reader)
            sums = sums.addr(column, own)
        binary_cross_entropy_with_logits(torch.stack(logits, 1), x).backward()

    def cumulative():
        terms = x[..., None] * weights
        binary_cross_entropy_with_logits(((terms.cumsum(1) - terms).relu() * readers).sum(-1), x).backward()

    return loop, cumulative


def speed(folder):
    header("NADE step on 100 rows", "Ours, ms", "Loop", "`cumsum`", "Ratio")
    for name in ("binarized_mnist", "dna", "nltcs"):
        X = splits(folder, name)[0][:100]
        model = ppl.NADE(hidden=500, max_iter=1, tol=0).fit(X)
        x = model.to_tensor(X)
        learner = model._learner(model.family_, Rows(x, torch.ones(100)), 100, None)
        ours = best_time(lambda learner=learner: learner.slopes(torch.arange(100), 0, None))[0]
        theirs = [best_time(step)[0] for step in plain_steps(x.float(), 500)]
        row(f"{X.shape[1]} columns, 500 units", ms(ours), *map(ms, theirs), f"{min(theirs) / ours:.1f}")
    print()
    header("Sampling 16 digits", "Ours, ms", "A full pass for each pixel", "Ratio")
    X = splits(folder, "binarized_mnist")[0][:16].reshape(-1, 28, 28)
    for kind in ("row", "diagonal"):
        model = ppl.PixelRNN(kind, max_iter=1, tol=0).fit(X)
        ours, whole = (
            best_time(lambda model=model: model.sample(16))[0],
            best_time(lambda model=model: model.score(X))[0],
        )
        row(kind, ms(ours), ms(784 * whole), f"{784 * whole / ours:.0f}")


def nade(folder):
    header("Data", "`NADE`", "Published", "Fit, s")
    for name, (published, interval) in NADE.items():
        train, valid, test = splits(folder, name)
        model, seconds = fitted(ppl.NADE(), train, valid)
        row(name, f"{model.score(test):.2f}", f"{published} ± {interval}", f"{seconds:.0f}")


def made(folder):
    header("Data", "`NADE`", "Fit, s", "`MADE`", "Fit, s", "Published MADE")
    for name, published in MADE.items():
        train, valid, test = splits(folder, name)
        fits = [fitted(model, train, valid) for model in (ppl.NADE(), ppl.MADE())]
        row(
            name,
            *(cell for model, seconds in fits for cell in (f"{model.score(test):.2f}", f"{seconds:.0f}")),
            published,
        )


def wines(folder):
    """Ten folds, standardised by the training part."""
    header("Wine", "`RNADE`", "Published", "A fit, s")
    for colour, published in WINES.items():
        X = np.genfromtxt(next(Path(folder).rglob(f"winequality_{colour}.csv")), delimiter=",", skip_header=1)[:, :11]
        results = []
        for train, test in KFold(10, shuffle=True, random_state=0).split(X):
            Z = (X - X[train].mean(0)) / X[train].std(0)
            model, seconds = fitted(ppl.RNADE(), Z[train], None)
            results.append((model.score(Z[test]), seconds))
        row(colour, f"{np.mean(results, 0)[0]:.2f}", published, f"{np.mean(results, 0)[1]:.0f}")


def on_mnist(folder, model, shape):
    train, valid, test = (part.reshape(-1, *shape) for part in splits(folder, "binarized_mnist"))
    model, seconds = fitted(model, train, valid[:1000])
    print(f"{model!r}: {-model.score(test):.2f} nats after {model.n_iter_} epochs and {seconds:.0f} s")


def nade_mnist(folder):
    on_mnist(folder, ppl.NADE(), [784])


def pixel_mnist(folder):
    on_mnist(folder, ppl.PixelRNN(max_iter=3, tol=0), [28, 28])


def cifar(folder):
    file = np.load(next(Path(folder).rglob("cifar10_subset.npz")))
    images = np.random.default_rng(0).permutation(file["train_images"])
    model, seconds = fitted(ppl.PixelRNN("row", max_iter=1, tol=0, batch_size=8), images[100:], images[:100])
    print(f"{model!r}: {model.bits_per_dimension(file['test_images']):.2f} bits a dimension after {seconds:.0f} s")


if __name__ == "__main__":
    prepare()
    for part in sys.argv[2:] or ["speed", "nade", "made", "wines", "nade_mnist", "pixel_mnist", "cifar"]:
        globals()[part](sys.argv[1])
        print()
