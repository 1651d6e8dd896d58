"""Fits on a GPU, beside pomegranate and stock Pyro on the same card.

    python benchmarks/gpu.py FOLDER [mixtures] [others] [vae] [pixels]

FOLDER holds ``binarized_mnist.npz`` and ``plants.npz``. Every fit starts from a NumPy array.
"""

import sys
import time
from functools import partial

import torch
from mixtures import answers, blobs, pomegranate_fit
from sklearn.base import clone
from timing import best_time, geometric_mean, header, ms, prepare, row
from vae import speed

import ppl_models as ppl
from data import splits

EFFORT = {"n_init": 1, "max_iter": 20, "tol": 0, "random_state": 0}


def warm_time(function):
    """The first call loads kernels, so it is not timed."""

    def finished():
        result = function()
        torch.cuda.synchronize()
        return result

    finished()
    return best_time(finished)


def fit_time(model, X, device):
    return warm_time(partial(clone(model).set_params(device=device, progress=False).fit, X))


def mixtures(_):
    header("Rows", "Columns", "Components", "Covariance", "Ours, ms", "pomegranate", "Ratio", "Held-out gain")
    ratios = []
    for n, d, k in [(10_000, 8, 8), (1_000_000, 16, 8), (1_000_000, 64, 32)]:
        X = blobs(n + 5000, d, k)
        for kind in ("full", "diag"):
            ours, model = fit_time(ppl.GaussianMixture(k, kind, **EFFORT), X[:n], "cuda")
            try:
                theirs, (peer,) = warm_time(partial(pomegranate_fit, X[:n], k, kind, device="cuda", **EFFORT))
            except torch.linalg.LinAlgError:  # a singular covariance
                row(f"{n:,}", d, k, kind, ms(ours), "fails", "-", "-")
                continue
            gain = model.score(X[n:]) - float(peer.log_probability(torch.from_numpy(X[n:]).cuda()).mean())
            ratios.append(theirs / ours)
            row(f"{n:,}", d, k, kind, ms(ours), ms(theirs), f"{ratios[-1]:.1f}", f"{gain:+.3f}")
    print(f"\nGeometric mean {geometric_mean(ratios):.1f}")


def others(folder):
    """When the GPU beats our own compiled kernels."""
    header("Model", "Rows", "Columns", "Gaps", "GPU, ms", "CPU, ms", "Ratio")
    digits, epoch = splits(folder, "binarized_mnist")[0][:10_000], {"max_iter": 1, "tol": 0, "random_state": 0}
    for model, X in [
        (ppl.GaussianMixture(8, **EFFORT), blobs(10_000, 8, 8)),
        (ppl.GaussianMixture(32, **EFFORT), blobs(200_000, 64, 32)),
        (ppl.GaussianMixture(8, **EFFORT), blobs(100_000, 16, 8, 0.1)),
        (ppl.LatentClass(16, **EFFORT), answers(200_000, 50, 16, 4)),
        (ppl.FactorAnalysis(8, **EFFORT), blobs(100_000, 100, 1, 0.1)),
        (ppl.FactorMixture(8, 4, **EFFORT), blobs(100_000, 100, 8)),
        (ppl.RBM(500, annealing_steps=100, **epoch), digits),
        (ppl.MADE(hidden=2000, **epoch), digits),
        (ppl.NADE(hidden=500, **epoch), digits),
    ]:
        gpu, cpu = (fit_time(model, X, device)[0] for device in ("cuda", "cpu"))
        name, gaps = f"`{type(model).__name__}`", f"{(X != X).mean():.0%}"
        row(name, f"{len(X):,}", X.shape[1], gaps, ms(gpu), ms(cpu), f"{cpu / gpu:.1f}")


def vae(folder):
    ppl.VAE(device="cuda", max_iter=2, tol=0).fit(splits(folder, "plants")[1])  # loads the kernels that both use
    speed(folder, "cuda")


def pixels(folder):
    """The depth of the paper's best model."""
    train, valid, test = (part.reshape(-1, 28, 28) for part in splits(folder, "binarized_mnist"))
    model = ppl.PixelRNN(hidden=[32] * 7, batch_size=64, time_limit=420, tol=0, device="cuda", random_state=0)
    start = time.perf_counter()
    model.set_params(progress=False).fit(train, X_val=valid[:1000])
    seconds = time.perf_counter() - start
    print(f"{model!r}: {-model.score(test):.2f} nats after {model.n_iter_} epochs and {seconds:.0f} s")


if __name__ == "__main__":
    prepare()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    for part in sys.argv[2:] or ["mixtures", "others", "vae", "pixels"]:
        globals()[part](sys.argv[1])
        print()
