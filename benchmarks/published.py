"""Does the default search reach published maximum likelihoods?

    python benchmarks/published.py FOLDER

FOLDER holds ``carcinoma.csv``, ``values.csv`` and ``gss82.csv`` from R's poLCA, and ``bfi.csv`` from R's psych.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import ppl_models as ppl

# Total log-likelihoods: mclust's for Old Faithful, and those of poLCA's help pages.
FAITHFUL = {(1, "full"): -1289.797, (2, "full"): -1130.264, (3, "tied"): -1126.326}
LATENT_CLASS = {
    "carcinoma": {2: -317.2568, 3: -293.705, 4: -289.2858},
    "values": {1: -543.6498, 2: -504.4677, 3: -503.3011},
    "gss82": {2: -2783.268, 3: -2754.545, 4: -2746.621},
}


def report(name, model, X, published, seeds):
    reached, seconds = [], []
    for seed in range(seeds):
        start = time.perf_counter()
        model.set_params(prior=None, random_state=seed).fit(X)
        seconds.append(time.perf_counter() - start)
        reached.append(model.score_samples(X).sum())
    hits = sum(value >= published - 0.02 for value in reached)
    print(
        f"| {name} | {published:.3f} | {np.median(reached):.3f} | {hits} of {seeds} | {1000 * np.median(seconds):.0f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    print("| Data and model | Reference | Median reached | Seeds within 0.02 | Fit, ms |\n" + "| --- " * 5 + "|")
    for (k, kind), value in FAITHFUL.items():
        report(
            f"Old Faithful, {k} {kind}", ppl.GaussianMixture(k, kind), ppl.datasets.load_faithful(), value, args.seeds
        )
    for name, figures in LATENT_CLASS.items():
        for k, value in figures.items():
            report(
                f"{name}, {k} classes", ppl.LatentClass(k), pd.read_csv(args.folder / f"{name}.csv"), value, args.seeds
            )
    report(
        "Holzinger-Swineford, 3 factors", ppl.FactorAnalysis(3), ppl.datasets.load_abilities(), -3706.541, args.seeds
    )
    for k, value in {2: -341.8787, 3: -328.5275, 4: -326.6749}.items():
        report(f"Earthquakes, {k} states", ppl.HMM(k, "poisson"), ppl.datasets.load_earthquakes(), value, args.seeds)
    items = pd.read_csv(args.folder / "bfi.csv").iloc[:, :25]
    report("bfi, 2,436 complete rows, 5 factors", ppl.FactorAnalysis(5), items.dropna(), -98506.951, args.seeds)
    complete = ppl.FactorAnalysis(5, prior=None).fit(items.dropna()).score_samples(items).sum()
    report("bfi, all 2,800 rows, beside the complete rows' fit", ppl.FactorAnalysis(5), items, complete, args.seeds)


if __name__ == "__main__":
    main()
