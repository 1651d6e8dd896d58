"""Time and working memory against the number of rows. ``matrix.py --figure`` runs it."""

from itertools import pairwise

import matplotlib.pyplot as plt
from entrants import EPOCHS, PASSES, table
from timing import header, row

import ppl_models as ppl

FEW = PASSES | {"max_iter": 4}
JOBS = {
    "GaussianMixture": (lambda: ppl.GaussianMixture(5, **FEW), "numbers", False),
    "GaussianMixture, gaps": (lambda: ppl.GaussianMixture(5, **FEW), "numbers", True),
    "FactorAnalysis, gaps": (lambda: ppl.FactorAnalysis(4, **FEW), "numbers", True),
    "LatentClass, gaps": (lambda: ppl.LatentClass(5, **FEW), "answers", True),
    "HMM, gaps": (lambda: ppl.HMM(5, "gaussian", **FEW), "series", True),
    "AR, gaps": (lambda: ppl.AR(3, **FEW), "series", True),
    "NADE": (lambda: ppl.NADE(hidden=16, **EPOCHS | {"max_iter": 1, "batch_size": 500}), "bits", False),
}
SIZES = (2000, 20_000, 200_000, 2_000_000)


def growth(path, seconds, peak):
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    print()
    header("Model", "Verb", "Times as long, for each tenfold", f"MB at {SIZES[-2]:,} rows", f"MB at {SIZES[-1]:,}")
    for name, (new, kind, gaps) in JOBS.items():
        model = new().fit(table(kind, SIZES[0], gaps))
        for ax, verb in zip(axes, ("fit", "score")):
            call = (lambda X, new=new: new().fit(X)) if verb == "fit" else model.score
            tables = [table(kind, n, gaps) for n in SIZES]
            times = [seconds(lambda X=X, call=call: call(X), 0.3) for X in tables]
            megabytes = [f"{peak(lambda X=X, call=call: call(X)):.0f}" for X in tables[-2:]]
            row(name, verb, ", ".join(f"{b / a:.1f}" for a, b in pairwise(times)), *megabytes)
            ax.loglog(SIZES, times, marker="o", label=name)
            ax.set(title=verb, xlabel="rows or steps")
        table.cache_clear()
    for ax in axes:
        ax.axline((SIZES[0], 1e-4), (SIZES[-1], 1e-1), color="0.6", linestyle=":", label="in proportion")
    axes[0].set_ylabel("seconds")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=80)
