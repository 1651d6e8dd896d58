"""``auto_fit`` beside scikit-learn's imputers, with a fifth of the cells hidden.

    python benchmarks/imputation.py FOLDER [--tables iris bfi] [--peers peers.json]

FOLDER holds the CSV files named in ``TABLES``. Every method is fitted to the table with its gaps. The error is the root
mean square over the hidden cells, in standard deviations of each column. A wrong category counts as the squared
distance between two rows of indicators, over their total variance. The peers' numbers are not rounded, though ours are.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from timing import geometric_mean, header, row

import ppl_models as ppl

TABLES = {  # and the columns that are no variables
    "airquality": [],
    "bfi": [],
    "carcinoma": [],
    "faithful": [],
    "gss82": [],
    "holzinger_swineford_1939": ["id"],
    "iris": [],
    "oil_flow": ["split"],
    "parkinsons_telemonitoring": [],
    "penguins": [],
    "values": [],
    "winequality_red": [],
    "winequality_white": [],
}
PEERS = {
    "neighbours": KNNImputer(),
    "linear": IterativeImputer(random_state=0),
    "forest": IterativeImputer(RandomForestRegressor(max_features=1 / 3, random_state=0), max_iter=5),
    "extra trees": IterativeImputer(ExtraTreesRegressor(random_state=0), max_iter=5),
}


def hide(folder, name, seed):
    whole = pd.read_csv(Path(folder) / f"{name}.csv").drop(columns=TABLES[name])
    return whole, whole.mask(np.random.default_rng(seed).random(whole.shape) < 0.2)


def is_category(values):
    return values.dtype.kind not in "fi" or values.nunique() <= 2


def error(whole, gappy, filled):
    squares = []
    for name, truth in whole.items():
        hidden = gappy[name].isna() & truth.notna()
        if is_category(truth):
            spread = 1 - (truth.value_counts(normalize=True) ** 2).sum()
            squares.append(2 * (filled[name] != truth)[hidden] / spread)
        else:
            squares.append(((filled[name] - truth)[hidden] / truth.std()) ** 2)
    return float(np.sqrt(np.concatenate(squares).mean()))


def by_peer(imputer, whole, gappy, indicators):
    """Columns are standardised. A category becomes its number, or ``indicators`` if it has more than two values."""
    labels = {name: np.unique(values.dropna()) for name, values in gappy.items() if is_category(whole[name])}

    def encoded(name, values):
        if name not in labels:
            return values.to_frame()
        if indicators and len(labels[name]) > 2:
            return pd.get_dummies(values, dtype=float).mask(values.isna(), axis=0)
        return values.map({label: code for code, label in enumerate(labels[name])}).astype(float).to_frame()

    def decoded(name, block):
        if name not in labels:
            return block[name]
        return (
            block.idxmax(axis=1)
            if block.shape[1] > 1
            else labels[name].take(block[name].round().astype(int), mode="clip")
        )

    numbers = pd.concat({name: encoded(name, values) for name, values in gappy.items()}, axis=1)
    standard = imputer.fit_transform(((numbers - numbers.mean()) / numbers.std()).to_numpy())
    filled = numbers.mean() + numbers.std() * pd.DataFrame(standard, columns=numbers.columns)
    return pd.DataFrame({name: decoded(name, filled[name]) for name in gappy})


def peer_errors(whole, gappy):
    """Each peer gets the better of the two ways to encode a category."""
    ways = {False, any(is_category(values) and values.nunique() > 2 for _, values in whole.items())}
    return {
        name: min(error(whole, gappy, by_peer(imputer, whole, gappy, way)) for way in ways)
        for name, imputer in PEERS.items()
    }


def coverage(whole, gappy, copies, rng):
    """The share of hidden numbers between the 5% and 95% points of their draws. Ties are split at random."""
    inside = []
    for name, truth in whole.items():
        if not is_category(truth):
            hidden = (gappy[name].isna() & truth.notna()).to_numpy()
            draws, known = np.stack([copy[name].to_numpy()[hidden] for copy in copies]), truth.to_numpy()[hidden]
            rank = (draws < known).sum(0) + rng.random(len(known)) * (1 + (draws == known).sum(0))
            inside.append(np.abs(rank / (len(copies) + 1) - 0.5) <= 0.45)
    return np.concatenate(inside).mean() if inside else np.nan


def trial(args, name, seed, known):
    """The peers' errors and ours, the coverage, and the seconds to fit and to impute."""
    (whole, gappy), key = hide(args.folder, name, seed), f"{name} {seed}"
    if key not in known:
        known[key] = peer_errors(whole, gappy)
        if args.peers:
            args.peers.write_text(json.dumps(known))
    began = time.perf_counter()
    model = ppl.auto_fit(gappy, args.budget, random_state=0, progress=False)
    fitted = time.perf_counter()
    ours = error(whole, gappy, model.impute(gappy))
    seconds = {"fit": fitted - began, "impute": time.perf_counter() - fitted}
    covered = coverage(whole, gappy, model.impute(gappy, n_draws=19), np.random.default_rng(0))
    return known[key] | seconds | {"ours": ours, "covered": covered, "rows": len(whole)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", default=list(TABLES))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--peers", type=Path, help="keeps the peers' errors, which take twenty minutes")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    known = json.loads(args.peers.read_text()) if args.peers and args.peers.exists() else {}
    header("Table", "Rows", "Best peer", "Its error", "Ours", "Ratio", "90% intervals cover", "Fit, s", "Impute, s")
    ratios = []
    for name in args.tables:
        masks = 4 if len(hide(args.folder, name, 0)[0]) < 500 else 1  # one mask of a small table is mostly luck
        found = pd.DataFrame([trial(args, name, args.seed + i, known) for i in range(masks)]).mean()
        best = found[list(PEERS)].idxmin()
        ratios.append(found["ours"] / found[best])
        errors = (f"{value:.3f}" for value in (found[best], found["ours"], ratios[-1]))
        covered = "-" if np.isnan(found["covered"]) else f"{found['covered']:.1%}"
        row(name, f"{found['rows']:,.0f}", best, *errors, covered, f"{found['fit']:.0f}", f"{found['impute']:.1f}")
    print(f"\nGeometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
