"""The models of the contract suite, each with a small table that has gaps. A new model is one line in ``CASES``."""

import itertools
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone

import ppl_models as ppl


@cache
def table(n=400, gaps=0.1, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.random(n) < 0.35
    noise = rng.normal(size=(n, 2)) @ [[1.0, 0.6], [0.0, 0.8]]

    def pick(labels, first, second):
        return np.where(z, rng.choice(labels, n, p=first), rng.choice(labels, n, p=second))

    frame = pd.DataFrame(
        {
            "height": 170 + 5 * (noise[:, 0] + 4 * z),
            "width": -3 + 2 * (noise[:, 1] * (1 + 0.5 * z) - 4 * z),
            "coin": pick([0, 1], [0.1, 0.9], [0.8, 0.2]),
            "flag": pick([0, 1], [0.85, 0.15], [0.2, 0.8]),
            "colour": pick(["blue", "green", "red"], [0.7, 0.2, 0.1], [0.1, 0.2, 0.7]),
            "grade": pick([1, 2, 3, 5], [0.6, 0.2, 0.1, 0.1], [0.1, 0.1, 0.2, 0.6]),
            "visits": rng.poisson(np.where(z, 4, 1)),
        },
        index=pd.Index(rng.permutation(n) + 1000, name="case"),
    )
    frame = frame.mask(rng.random(frame.shape) < gaps)
    depth = 8 + 0.5 * noise.sum(1) + 5.5 * z + 1.2 * rng.normal(size=n)
    return frame.assign(depth=np.where(rng.random(n) < gaps, np.nan, depth))


class Case(NamedTuple):
    model: Any
    columns: list

    def data(self, **options):
        return table(**options)[self.columns].copy()


NUMBERS, CATEGORIES = ["height", "width"], ["coin", "colour", "grade", "flag"]
THREE_NUMBERS = [*NUMBERS, "depth"]
CASES = {
    "Bernoulli": Case(ppl.Bernoulli(), ["coin", "flag"]),
    "Categorical": Case(ppl.Categorical(), CATEGORIES),
    "JointTable": Case(ppl.JointTable(), CATEGORIES[:3]),
    "Gaussian": Case(ppl.Gaussian(), NUMBERS),
    "GaussianMixture": Case(ppl.GaussianMixture(2), NUMBERS),
    "GaussianMixture-tied": Case(ppl.GaussianMixture(2, "tied"), NUMBERS),
    "GaussianMixture-diag": Case(ppl.GaussianMixture(2, "diag"), NUMBERS),
    "GaussianMixture-spherical": Case(ppl.GaussianMixture(2, "spherical"), NUMBERS),
    "LatentClass": Case(ppl.LatentClass(2), CATEGORIES),
    "Mixture": Case(ppl.Mixture(2, column_types={"visits": "count"}), ["colour", "height", "visits", "width"]),
    "Mixture-student": Case(ppl.Mixture(2, tails="student"), NUMBERS),
    "Mixture-student-diag": Case(ppl.Mixture(2, "diag", "student"), ["colour", *NUMBERS]),
    "PCA": Case(ppl.PCA(1), THREE_NUMBERS),
    "PPCA": Case(ppl.PPCA(1), THREE_NUMBERS),
    "FactorAnalysis": Case(ppl.FactorAnalysis(1), THREE_NUMBERS),
    "FactorMixture": Case(ppl.FactorMixture(2, 1), THREE_NUMBERS),
}
CASES["BayesianNetwork"] = Case(
    ppl.BayesianNetwork([("coin", "colour"), ("grade", "colour"), ("coin", "flag"), ("flag", "grade")]), CATEGORIES
)
EM_CASES = list(CASES)


class Quadratic(torch.nn.Module):
    """An energy with a term for each column and each pair."""

    def __init__(self, width):
        super().__init__()
        self.terms = torch.nn.Parameter(torch.zeros(width * (width + 1) // 2))

    def forward(self, x):
        first, second = torch.triu_indices(x.shape[1], x.shape[1])
        return (x[:, first] * x[:, second]) @ self.terms


CASES |= {
    "MarkovNetwork": Case(
        ppl.MarkovNetwork([("coin", "colour"), ("grade", "colour"), ("flag", "grade", "coin")]), CATEGORIES
    ),
    "RBM": Case(ppl.RBM(3, tol=0, max_iter=6, learning_rate=0.05), ["coin", "flag", "height"]),
    "EnergyModel": Case(ppl.EnergyModel(Quadratic(2), tol=0, max_iter=6, learning_rate=0.05), ["coin", "flag"]),
}
NEURAL_CASES = {
    "VAE": Case(ppl.VAE(2, max_iter=15, tol=0, n_importance_samples=256), ["coin", "colour", "height"]),
    "FVSBN": Case(ppl.FVSBN(ordering=["grade", "coin", "colour"], max_iter=4, tol=0), CATEGORIES[:3]),
    "NADE": Case(ppl.NADE(ordering="random", window=2, hidden=8, max_iter=4, tol=0), CATEGORIES),
    "MADE": Case(ppl.MADE(ordering="random", n_orderings=2, hidden=[8, 8], max_iter=4, tol=0), CATEGORIES),
    "RNADE": Case(
        ppl.RNADE(2, ordering=["coin", "height", "colour"], hidden=8, max_iter=4, tol=0), ["coin", "colour", "height"]
    ),
}
CASES |= NEURAL_CASES


COMPOSITE_CASES = {
    "Warped": Case(
        ppl.Warped(ppl.Mixture(2), n_points=256, column_types={"grade": "integer"}), ["colour", "grade", "height"]
    ),
    "Blend": Case(
        ppl.Blend(
            [
                model.fit(table(seed=9)[["colour", "height"]])
                for model in (ppl.Mixture(1), ppl.Mixture(2, random_state=0))
            ]
        ),
        ["colour", "height"],
    ),
}
CASES |= COMPOSITE_CASES


def new(name, **options):
    """Options that a composite model lacks are its member's."""
    model = clone((CASES | SEQUENCE_CASES)[name].model)
    known = model.get_params()
    paths = {option if option in known else f"model__{option}": value for option, value in options.items()}
    return model.set_params(
        **{"random_state": 0} | {path: paths[path] for path in paths if name not in COMPOSITE_CASES or path in known}
    )


@cache
def fitted(name):
    return new(name).fit((CASES | SEQUENCE_CASES)[name].data())


def story_results(model, monkeypatch):
    """A list that gains what each later run of the model's story returns."""
    story, calls = type(model.family_).story, []
    monkeypatch.setattr(type(model.family_), "story", lambda *args, **kw: calls.append(story(*args, **kw)) or calls[0])
    return calls


def whole_space(model):
    """A grid over every row that the model could produce, and the volume of one of its cells."""
    reference, axes, volume = model.sample(2000, random_state=0), {}, 1.0
    points = 45 if [column.kind for column in model.schema_.columns] == ["real"] * 3 else 81
    reach, points = (16, 215) if getattr(model, "tails", "") == "student" else (6, points)
    for column in model.schema_.columns:
        if column.kind == "real":
            values = reference[column.name]
            axes[column.name], step = np.linspace(-1, 1, points, retstep=True)
            axes[column.name] = axes[column.name] * reach * values.std() + values.mean()
            volume *= step * reach * values.std()
        else:
            axes[column.name] = column.categories or range(26)
    return pd.DataFrame(itertools.product(*axes.values()), columns=list(axes)), volume


class Story(NamedTuple):
    """A sequence model, and the columns of ``series`` that it takes."""

    model: Any
    columns: Any

    def data(self, **options):
        return [frame[self.columns].copy() for frame in series(**options)]


@cache
def series(lengths=(1, 2, 90, 150, 57), gaps=0.1, seed=0):
    """Frames whose rows come from two regimes that last."""
    rng, frames = np.random.default_rng(seed), []
    pool = table(n=4 * sum(lengths) + 50, gaps=0, seed=seed)
    pools = [pool[(pool["depth"] > 10.75) == regime] for regime in (False, True)]
    for length in lengths:
        regimes = (rng.integers(2) + (rng.random(length) < 0.12).cumsum()) % 2
        frame = pd.DataFrame([pools[regime].iloc[rng.integers(len(pools[regime]))] for regime in regimes])
        frame = frame.infer_objects().set_axis(pd.date_range("2020-01-01", periods=length))
        frames.append(frame.mask(rng.random(frame.shape) < gaps))
    return frames


SEQUENCE_CASES = {
    "MarkovChain": Story(ppl.MarkovChain(2), "colour"),
    "MarkovChain-positions": Story(ppl.MarkovChain(1, homogeneous=False), "coin"),
    "AR": Story(ppl.AR(2), "height"),
    "AR-two": Story(ppl.AR(1), NUMBERS),
    "HMM-gaussian": Story(ppl.HMM(2, "gaussian"), NUMBERS),
    "HMM-tied": Story(ppl.HMM(2, "gaussian", "tied"), "height"),
    "HMM-student": Story(ppl.HMM(2, "gaussian", "tied", "student"), NUMBERS),
    "HMM-poisson": Story(ppl.HMM(2, "poisson"), "visits"),
    "HMM-bernoulli": Story(ppl.HMM(2, "bernoulli"), ["coin", "flag"]),
    "HMM-mixed": Story(ppl.HMM(2, covariance_type="diag", allowed_starts=[1, 0]), ["colour", "height"]),
}
