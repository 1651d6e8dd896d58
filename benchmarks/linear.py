"""PCA, PPCA and factor analysis beside scikit-learn and ppca-rs.

    python benchmarks/linear.py [factor_analysis] [pca] [gaps]

The peer gets the fastest of its solvers. "Gain" is our mean log-likelihood on the training rows minus the peer's.
"""

import sys

import numpy as np
import pandas as pd
from sklearn import decomposition
from timing import best_time, header, ms, peer_time, prepare, row

import ppl_models as ppl

SHAPES = [
    (301, 9, 3),
    (1000, 25, 5),
    (20_000, 100, 10),
    (500_000, 20, 4),
    (5000, 1000, 10),
    (100, 5000, 5),
    (400, 20_000, 10),
]


def simulate(n, d, q, gaps=0.0):
    rng = np.random.default_rng([n, d, q])
    X = rng.normal(size=(n, q)) @ rng.normal(size=(q, d)) + rng.normal(size=(n, d)) * rng.uniform(0.5, 2, d)
    return np.where(rng.random(X.shape) < gaps, np.nan, X + rng.normal(size=d))


def fastest(models, X):
    return min((peer_time(lambda model=model: model.fit(X), len(X)) for model in models), key=lambda timed: timed[0])


def ours(model, X):
    frame = pd.DataFrame(X).add_prefix("x")
    return best_time(lambda: model.fit(frame))[0], *best_time(lambda: model.fit(X))


def factor_analysis():
    header("Rows", "Columns", "Factors", "Ours, ms", "From a frame", "scikit-learn", "Ratio", "Gain")
    for n, d, q in SHAPES:
        X = simulate(n, d, q)
        framed, seconds, model = ours(ppl.FactorAnalysis(q, prior=None), X)
        solvers = ["randomized", "lapack"] if n * d * min(n, d) < 1e9 else ["randomized"]
        theirs, peer = fastest([decomposition.FactorAnalysis(q, svd_method=solver) for solver in solvers], X)
        # The peer's own score would invert a matrix of columns by columns.
        gain = model.score(X) - model.from_params(peer.mean_, peer.components_, peer.noise_variance_).score(X)
        row(f"{n:,}", f"{d:,}", q, ms(seconds), ms(framed), ms(theirs), f"{theirs / seconds:.1f}", f"{gain:+.1e}")


def pca():
    header("Rows", "Columns", "Axes", "Ours, ms", "From a frame", "scikit-learn", "From a frame", "Ratio")
    for n, d, q in SHAPES:
        X = simulate(n, d, q)
        framed, seconds, _ = ours(ppl.PCA(q), X)
        solvers = ["auto", "randomized", "arpack"] + ["covariance_eigh"] * (d <= 1000)
        theirs, peer = fastest([decomposition.PCA(q, svd_solver=solver) for solver in solvers], X)
        theirs_framed, _ = fastest([peer], pd.DataFrame(X).add_prefix("x"))
        row(f"{n:,}", f"{d:,}", q, ms(seconds), ms(framed), ms(theirs), ms(theirs_framed), f"{theirs / seconds:.1f}")


def gaps():
    from ppca_rs import Dataset, PPCAModel

    def peer(X, q, passes):
        data = Dataset(X)
        model = PPCAModel.init(q, data)
        for _ in range(passes):
            model = model.iterate(data)
        return model

    header("Rows", "Columns", "Factors", "Ours, ms", "ppca-rs", "Its passes", "Ratio", "Gain")
    for n, d, q in [(300, 9, 3), (2000, 25, 5), (5000, 60, 10), (100, 2000, 5)]:
        X = simulate(n, d, q, gaps=0.2)
        seconds, model = best_time(lambda X=X, q=q: ppl.PPCA(q, prior=None).fit(X))
        # The peer is stopped within 0.001 nats a row of our fit, or after 200 passes, and pays nothing for the checks.
        data, goal, passes = Dataset(X), model.score(X), 0
        found = PPCAModel.init(q, data)
        while passes < 200 and found.llk(data) / n < goal - 0.001:
            found, passes = found.iterate(data), passes + 1
        theirs, _ = best_time(lambda X=X, q=q, passes=passes: peer(X, q, passes))
        gain = goal - found.llk(data) / n
        row(f"{n:,}", f"{d:,}", q, ms(seconds), ms(theirs), passes, f"{theirs / seconds:.1f}", f"{gain:+.3f}")


if __name__ == "__main__":
    prepare()
    ppl.PPCA(2).fit(simulate(300, 9, 2, gaps=0.2)).impute(simulate(9, 9, 2, gaps=0.2))  # compiles the kernels
    for name in sys.argv[1:] or ["factor_analysis", "pca", "gaps"]:
        globals()[name]()
        print()
