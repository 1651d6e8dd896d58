"""``auto_fit`` beside scikit-learn's outlier detectors, all trained on half of the normal rows.

    python benchmarks/anomalies.py FOLDER

FOLDER holds ``anomaly_thyroid.npz`` and ``anomaly_cardio.npz``, the ODDS versions, with arrays ``X`` and ``y``.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from timing import header, row

import ppl_models as ppl


def trial(X, y, seed, budget):
    rng = np.random.default_rng(seed)
    train = (y == 0) & (rng.random(len(y)) < 0.5)
    model, test, normal = ppl.auto_fit(X[train], budget, random_state=seed, progress=False), X[~train], y[~train] == 0
    p, gappy = model.anomaly_pvalues(test), np.where(rng.random(test.shape) < 0.2, np.nan, test)[normal]
    peers = [IsolationForest(random_state=seed), LocalOutlierFactor(novelty=True)]
    aucs = [
        roc_auc_score(normal, scores) for scores in [p, *(peer.fit(X[train]).score_samples(test) for peer in peers)]
    ]
    return *aucs, (p[normal] < 0.05).mean(), (model.anomaly_pvalues(gappy) < 0.05).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", default=["thyroid", "cardio"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[5, 6, 7])
    parser.add_argument("--budget", type=float, default=60)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    header(
        "Table", "Split", "AUC", "`IsolationForest`", "`LocalOutlierFactor`", "Normal rows under 0.05", "With 20% gaps"
    )
    for name in args.tables:
        file = np.load(args.folder / f"anomaly_{name}.npz")
        for seed in args.seeds:
            found = trial(file["X"], file["y"], seed, args.budget)
            row(name, seed, *(f"{auc:.4f}" for auc in found[:3]), *(f"{share:.1%}" for share in found[3:]))


if __name__ == "__main__":
    main()
