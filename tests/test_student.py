"""Student tails, beside SciPy, quadrature and NUTS."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import ppl_models as ppl

MEANS, DF = np.array([[0.0, 1, -1], [4, 2, 3]]), np.array([2.5, 9])
MATRIX = np.array([[2, 0.8, -0.3], [0.8, 1, 0.2], [-0.3, 0.2, 1.5]])
SPREADS = {  # as they are passed, and as matrices
    "full": ([MATRIX, 0.5 * MATRIX + 1], [MATRIX, 0.5 * MATRIX + 1]),
    "tied": (MATRIX, [MATRIX, MATRIX]),
    "diag": ([[2, 1, 3], [1, 4, 2]], [np.diag([2.0, 1, 3]), np.diag([1.0, 4, 2])]),
    "spherical": ([2, 3], [2 * np.eye(3), 3 * np.eye(3)]),
}
each_type = pytest.mark.parametrize("kind", SPREADS)


def known(kind):
    return ppl.Mixture.from_params([0.7, 0.3], MEANS, dispersions=SPREADS[kind][0], df=DF, covariance_type=kind)


def gappy(kind, n, seed=0):
    X = known(kind).sample(n, random_state=seed)
    return np.where(np.random.default_rng(seed).random(X.shape) < 0.2, np.nan, X)


def by_scipy(kind, rows, seen):
    return sum(
        weight * stats.multivariate_t.pdf(rows[..., seen], mean[seen], matrix[seen][:, seen], df)
        for weight, mean, matrix, df in zip([0.7, 0.3], MEANS, SPREADS[kind][1], DF)
    )


@each_type
def test_scores_are_scipys_under_every_pattern_of_gaps(kind):
    rows = np.array([[0.3, 1, 2], [5, -2, 1], [1e7, 0, -1e5]])
    for seen in map(np.array, list(itertools.product([False, True], repeat=3))[1:]):
        found = known(kind).score_samples(np.where(seen, rows, np.nan))
        np.testing.assert_allclose(found, np.log(by_scipy(kind, rows[:, None], seen)), rtol=1e-10)


@each_type
def test_drawn_gaps_follow_the_conditional_density(kind):
    grid = np.sinh(np.linspace(-9, 9, 20_001))
    rows = np.column_stack([np.full_like(grid, 9.0), grid, grid])
    running = (by_scipy(kind, rows, np.array([True, True, False])) * np.gradient(grid)).cumsum()
    drawn = known(kind).sample(20_000, given={0: 9.0}, random_state=0)[:, 1]
    assert stats.kstest(drawn, lambda value: np.interp(value, grid, running / running[-1])).pvalue > 0.001


@pytest.mark.parametrize("df", [2.1, 5, 900])
@pytest.mark.parametrize("reading", [0.5, 6, 40])
def test_denoising_is_the_posterior_mean_far_into_the_tail(df, reading):
    model, grid = ppl.Mixture.from_params([1], [[0]], dispersions=[[[1]]], df=df), np.linspace(-40, 80, 24_001)
    logs = stats.t.logpdf(grid, df) + stats.norm.logpdf(reading, grid, 3)
    expected = np.average(grid, weights=np.exp(logs - logs.max()))
    assert model.denoise([[reading]], 3)[0, 0] == pytest.approx(expected, rel=1e-3)


def test_maximum_likelihood_is_scipys():
    x = stats.t.rvs(3.5, 20, 4, size=800, random_state=0)
    model = ppl.Mixture(tails="student", prior=None, tol=1e-12).fit(x)
    best = optimize.minimize(stats.t.nnlf, [3, 20, 4], (x,), method="Nelder-Mead", options={"xatol": 1e-8}).x
    np.testing.assert_allclose([model.df_[0], model.means_.item(), model.dispersions_.item() ** 0.5], best, rtol=1e-4)


@each_type
def test_parameters_are_recovered_through_gaps(kind):
    model = ppl.Mixture(2, kind, "student", n_init=2, random_state=0).fit(gappy(kind, 12_000))
    np.testing.assert_allclose(model.means_, MEANS, atol=0.15)
    np.testing.assert_allclose(model.dispersions_, SPREADS[kind][0], atol=0.3)
    np.testing.assert_allclose(1 / model.df_, 1 / DF, atol=0.05)
    assert np.diff(model.history_).min() > -1e-12


@pytest.mark.parametrize(("size", "spare"), [(30, 0), (300, 0), (1e5, 1), (1e9, 1)])
@pytest.mark.parametrize("model", [ppl.Mixture, ppl.HMM])
def test_gross_errors_move_neither_clusters_nor_regimes(model, size, spare):
    """Errors that are far enough are likelier as a state of their own, whatever the tails."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2)) + 5 * ((rng.random((600, 1)) < 0.05).cumsum(0) % 2)
    X[::40] += size * rng.normal(size=(15, 2))
    means = model(2 + spare, tails="student", random_state=0).fit(X).means_[:2]
    np.testing.assert_allclose(np.sort(means, 0), [[0, 0], [5, 5]], atol=0.25)
    np.testing.assert_allclose(model(tails="student").fit(X).means_[0], np.median(X, 0), atol=1.5)


def test_normal_data_lose_next_to_nothing():
    train, test = np.random.default_rng(0).normal(size=(2, 2000, 3))
    model = ppl.Mixture(tails="student").fit(train)
    assert model.df_[0] > 25
    assert model.score(test) == pytest.approx(ppl.Gaussian().fit(train).score(test), abs=0.005)


def test_units_constants_and_ties():
    X = pd.DataFrame(gappy("full", 300)).assign(same=1.5, tied=lambda X: X[0].clip(0, 1))
    one, other = (
        ppl.Mixture(2, tails="student", column_types="real", random_state=0).fit(rows) for rows in (X, 1e9 + X * 1e3)
    )
    np.testing.assert_allclose(one.df_, other.df_, rtol=0.01)
    np.testing.assert_allclose(one.predict_proba(X), other.predict_proba(1e9 + X * 1e3), atol=0.01)


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_gibbs_gives_the_posterior_that_a_grid_does():
    """With the dispersion and mean pinned by their priors, one number is left."""
    x = np.repeat(stats.t.rvs(3, size=(12, 2), random_state=1), 2, axis=0)
    x[::3, 0] = np.nan
    pinned = {"mean": [0, 0], "mean_precision": 1e8, "degrees_of_freedom": 1e8, "covariance": [1e8, 1e8]}
    model = ppl.Mixture(tails="student", prior=pinned).fit(x)
    draws = model.posterior(x, "gibbs", draws=600, random_state=0).posterior["df"].values.ravel()
    grid, whole = np.linspace(2.01, 150, 3000), ~np.isnan(x[:, 0])
    logs = stats.gamma.logpdf(grid - 2, 2, scale=10) + stats.t.logpdf(x[~whole, 1:], grid).sum(0)
    logs += [stats.multivariate_t.logpdf(x[whole], [0, 0], df=df).sum() for df in grid]
    running = np.exp(logs - logs.max()).cumsum()
    assert stats.kstest(draws, lambda value: np.interp(value, grid, running / running[-1])).statistic < 0.07


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="tails must be one of"):
        ppl.Mixture(tails="t").fit(MEANS)
    with pytest.raises(ValueError, match="df must exceed 2"):
        ppl.Mixture.from_params([1], [[0]], dispersions=[[[1]]], df=1)
    with pytest.raises(ValueError, match="needs dispersions and df"):
        ppl.Mixture.from_params([1], [[0]], [[[1]]], df=4)
    with pytest.raises(AttributeError, match=r"only .*dispersions_"):
        _ = known("full").covariances_
    assert ppl.HMM.from_params([1], [[1]], means=[0], dispersions=[4], df=3).score([2.0]) == pytest.approx(
        stats.t.logpdf(2, 3, scale=2)
    )
