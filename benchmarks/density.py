"""``auto_fit`` beside the best published figures on six of the "twenty datasets".

    python benchmarks/density.py FOLDER [--sets dna bbc]

FOLDER holds each set as ``NAME.npz``. The fit gets the training and validation rows.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from timing import header, row

import ppl_models as ppl
from data import splits

# The best in Rooshenas and Lowd (2014), Peharz et al. (2019) and, for jester, Geh's dissertation.
PUBLISHED = {"nltcs": -5.99, "plants": -12.32, "baudio": -38.67, "jester": -51.29, "dna": -80.03, "bbc": -240.94}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(PUBLISHED))
    parser.add_argument("--budget", type=float, default=300)
    args = parser.parse_args()
    header("Set", "Best published", "Ours", "Ahead by", "Seconds", "Heaviest in the blend")
    for name in args.sets:
        (train, valid, test), began = splits(args.folder, name), time.perf_counter()
        model = ppl.auto_fit(np.vstack([train, valid]), args.budget, random_state=0, progress=False)
        seconds, score = time.perf_counter() - began, model.score(test)
        weights = model.leaderboard_["weight"].drop("Blend", errors="ignore").nlargest(3)
        heaviest = ", ".join(f"{name.split(',')[0]} {weight:.2f}" for name, weight in weights.items() if weight)
        row(name, PUBLISHED[name], f"{score:.3f}", f"{1 - score / PUBLISHED[name]:+.2%}", f"{seconds:.0f}", heaviest)


if __name__ == "__main__":
    main()
