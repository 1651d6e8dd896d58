"""Mixtures beside scikit-learn, pomegranate and StepMix, all in float64.

    python benchmarks/mixtures.py [fit] [types] [classes]

A fit is the whole call, at a fixed number of EM passes. Up to 3,000 rows it has ten restarts.
"""

import math
import sys

import numpy as np
import pandas as pd
import torch
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel
from sklearn.mixture import GaussianMixture
from timing import best_time, geometric_mean, header, ms, peer_time, prepare, row

import ppl_models as ppl

GRID = [
    *[(300, d, k) for d, k in [(2, 2), (2, 32), (8, 8), (64, 2), (64, 32)]],
    *[(3_000, d, k) for d, k in [(2, 2), (2, 8), (16, 4), (64, 2), (32, 32)]],
    *[(30_000, d, k) for d, k in [(2, 2), (4, 32), (16, 8), (64, 2), (64, 32)]],
    *[(1_000_000, d, k) for d, k in [(2, 2), (2, 32), (16, 8), (64, 2), (64, 32)]],
]


def blobs(n, d, k, gaps=0.0):
    """Correlated clusters that overlap about as much in any number of columns."""
    rng = np.random.default_rng(n + d + k)
    states, X = rng.integers(k, size=n), rng.normal(size=(n, d))
    for state in range(k):
        shape = np.eye(d) + 0.5 * rng.normal(size=(d, d)) / math.sqrt(d)
        X[states == state] = X[states == state] @ shape + 3 * k ** (1 / d) / math.sqrt(d) * rng.normal(size=d)
    return hide(X, gaps, rng)


def answers(n, d, k, categories, gaps=0.0):
    rng = np.random.default_rng(n + d + k)
    running = rng.dirichlet(np.ones(categories), (k, d)).cumsum(-1)[..., :-1]
    return hide((running[rng.integers(k, size=n)] < rng.random((n, d, 1))).sum(-1).astype(float), gaps, rng)


def hide(X, share, rng):
    return np.where(rng.random(X.shape) < share, np.nan, X) if share else X


def effort(n, d, k):
    return {"n_init": 10 if n <= 3000 else 1, "max_iter": 20 if n * d * k < 10**7 else 3, "tol": 0, "random_state": 0}


def pomegranate_fit(X, k, kind, n_init, max_iter, device="cpu", **_):
    """Its k-means works only in float32, so it is handed random rows as means, which costs it nothing."""
    rng, rows, fits = np.random.default_rng(0), torch.from_numpy(X), []
    data, variances = rows.to(device), rows[:1000].var(0)
    for _ in range(n_init):
        covariance = torch.diag(variances) if kind == "full" else variances
        parts = [  # it can be built only on the CPU
            Normal(rows[i].clone(), covariance.clone(), kind, check_data=False) for i in rng.choice(len(X), k, False)
        ]
        model = GeneralMixtureModel(parts, max_iter=max_iter, tol=-math.inf, check_data=False).double().to(device)
        fits.append(model.fit(data))
    return fits


def gaussian_cell(n, d, k, kind):
    (X, held_out), options = np.split(blobs(n + 5000, d, k), [n]), effort(n, d, k)
    ours, model = best_time(lambda: ppl.GaussianMixture(k, kind, progress=False, **options).fit(X))
    frame = pd.DataFrame(X)
    from_frame, _ = best_time(lambda: ppl.GaussianMixture(k, kind, progress=False, **options).fit(frame))
    # k-means++ alone is scikit-learn's quickest sensible start.
    sklearn, peer = peer_time(
        lambda: GaussianMixture(k, covariance_type=kind, init_params="k-means++", **options).fit(X), n
    )
    fits = [peer.score(held_out)]
    pomegranate = math.inf
    if kind in ("full", "diag"):
        try:
            pomegranate, peers = peer_time(lambda: pomegranate_fit(X, k, kind, **options), n)
            fits.append(max(float(one.log_probability(torch.from_numpy(held_out)).mean()) for one in peers))
        except (torch.linalg.LinAlgError, ValueError):  # a singular covariance
            pomegranate = math.inf
    ratio = min(sklearn, pomegranate) / ours
    times = [ms(ours), ms(from_frame), ms(sklearn), ms(pomegranate) if kind in ("full", "diag") else "-"]
    row(f"{n:,}", d, k, kind, *times, f"{ratio:.1f}", f"{model.score(held_out) - np.nanmax(fits):+.3f}")
    return ratio


def gaussian_table(cells):
    times = ["Ours, ms", "From a frame", "scikit-learn", "pomegranate"]
    header("Rows", "Columns", "Components", "Covariance", *times, "Ratio", "Held-out gain")
    ratios = [gaussian_cell(*cell) for cell in cells]
    print(f"\nGeometric mean {geometric_mean(ratios):.1f}, lowest {min(ratios):.1f}\n")


def fit():
    gaussian_table([(*cell, "full") for cell in GRID])


def types():
    shapes = [(500, 3, 3), (2_000, 48, 5), (50_000, 10, 12), (300_000, 40, 3)]
    gaussian_table([(*shape, kind) for kind in ("tied", "diag", "spherical") for shape in shapes])


def stepmix(k, categories, gaps, **options):
    from stepmix.stepmix import StepMix

    measurement = ("binary" if categories == 2 else "categorical") + "_nan" * bool(gaps)
    options |= {"abs_tol": options.pop("tol"), "rel_tol": 0}
    return StepMix(k, measurement=measurement, verbose=0, progress_bar=0, **options)


def class_cell(n, d, k, categories, gaps):
    X, options = answers(n, d, k, categories, gaps), effort(n, d, k) | {"max_iter": 50 if n < 10**5 else 20}
    ours, model = best_time(lambda: ppl.LatentClass(k, progress=False, **options).fit(X))
    theirs, peer = peer_time(lambda: stepmix(k, categories, gaps, **options).fit(X), n)
    gain = f"{model.score(X) - peer.score(X):+.3f}"
    row(f"{n:,}", d, categories, k, f"{gaps:.0%}", ms(ours), ms(theirs), f"{theirs / ours:.1f}", gain)
    return theirs / ours


def classes():
    header("Rows", "Columns", "Categories", "Classes", "Gaps", "Ours, ms", "StepMix", "Ratio", "Fit, nats a row")
    shapes = [(300, 6, 2, 2), (2_000, 12, 4, 4), (20_000, 30, 8, 2), (100_000, 10, 3, 5), (200_000, 40, 16, 3)]
    for gaps in (0, 0.2):
        ratios = [class_cell(*shape, gaps) for shape in shapes]
        row("geometric mean", *[""] * 3, f"{gaps:.0%}", "", "", f"{geometric_mean(ratios):.1f}", "")
    print()


if __name__ == "__main__":
    prepare()
    for kind in ("full", "diag"):  # load the kernels
        ppl.Mixture(2, kind).fit(ppl.datasets.load_penguins()).sample(1)
    for table in sys.argv[1:] or ["fit", "types", "classes"]:
        {"fit": fit, "types": types, "classes": classes}[table]()
