"""Held-out density on the UCI wine quality data, by the protocol of Uria et al. 2016 (JMLR 17), table 6.

    python benchmarks/wine.py FOLDER

FOLDER holds ``winequality_red.csv`` and ``winequality_white.csv``. In each of ten folds the columns are standardised by
the training part, a ninth of which chooses the model's size and the noise's prior.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold
from timing import header, prepare, row

import ppl_models as ppl

PUBLISHED = {"red": -10.19, "white": -10.73}


def held_out(train, test):
    def fit(choice, X):
        k, q, scatter = choice
        options = {"n_init": 3, "tol": 1e-3, "random_state": 0, "progress": False}
        return ppl.FactorMixture(k, q, prior={"covariance": scatter}, **options).fit(X)

    mean, sd, cut = train.mean(0), train.std(0), len(train) // 9
    train, test = np.random.default_rng(0).permutation((train - mean) / sd), (test - mean) / sd
    choices = itertools.product([16, 32], [3, 6], [0.05, 0.5, 1.5])
    return fit(max(choices, key=lambda choice: fit(choice, train[cut:]).score(train[:cut])), train).score(test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    prepare()
    header("Wine", "Published", "`FactorMixture`", "Standard error", "Seconds")
    for name, published in PUBLISHED.items():
        X, start = pd.read_csv(folder / f"winequality_{name}.csv").to_numpy()[:, :11], time.perf_counter()
        scores = [held_out(X[a], X[b]) for a, b in KFold(10, shuffle=True, random_state=0).split(X)]
        row(
            name, published, f"{np.mean(scores):.2f}", f"{np.std(scores) / 3:.2f}", f"{time.perf_counter() - start:.0f}"
        )
