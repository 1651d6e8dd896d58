"""Inputs on which mixture libraries go wrong. All run under default settings."""

import math
import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl

TYPES = ["full", "tied", "diag", "spherical"]
types = pytest.mark.parametrize("kind", TYPES)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def two_clusters(rng, n=600, apart=3.5):
    z = rng.integers(2, size=n)
    return rng.normal(size=(n, 2)) + apart * z[:, None], z


def fit(X, k=2, kind="full", **options):
    return ppl.GaussianMixture(k, kind, random_state=0, **options).fit(X)


def variances(model):
    spread = model.covariances_
    return spread.diagonal(axis1=-2, axis2=-1) if model.covariance_type in ("full", "tied") else spread


@pytest.mark.parametrize(("kind", "method"), [*((kind, "em") for kind in TYPES), ("full", "svi"), ("diag", "svi")])
def test_units_and_offsets(rng, kind, method):
    X = (two_clusters(rng, 200)[0] + 10_000).astype(np.float32)
    centred = X.astype(float) - 10_000
    base = fit(centred, 2, kind, method=method)
    for data, scale in [(X, 1.0), (X.astype(float) * 1e-5, 1e-5), (centred * 1e40, 1e40)]:
        other = fit(data, 2, kind, method=method)
        np.testing.assert_array_equal(other.predict(data), base.predict(centred))
        np.testing.assert_allclose(
            other.score_samples(data) + 2 * math.log(scale), base.score_samples(centred), atol=2e-3
        )


@pytest.mark.parametrize("kind", TYPES[:3])
def test_each_column_may_have_its_own_unit(rng, kind):
    X = two_clusters(rng)[0]
    scaled = X * [1e-6, 1e6]
    np.testing.assert_allclose(fit(scaled, 2, kind).score_samples(scaled), fit(X, 2, kind).score_samples(X), atol=1e-3)


@types
def test_the_prior_does_not_blur_tight_clusters_far_apart(rng, kind):
    X, _ = two_clusters(rng, apart=1e7)
    np.testing.assert_allclose(variances(fit(X, 2, kind)), 1, rtol=0.25)


def test_an_outlier_does_not_blur_the_rest(rng):
    X, z = two_clusters(rng)
    model = fit(np.vstack([X, [1e9, -1e9]]), 3)
    assert adjusted_rand_score(z, model.predict(X)) > 0.9
    np.testing.assert_allclose(variances(model)[:2], 1, rtol=0.25)


@types
def test_a_constant_column_changes_no_cluster(rng, kind):
    X = two_clusters(rng, apart=5)[0]
    padded = np.column_stack([X, np.full((len(X), 10), 7.0)])
    model = fit(padded, 2, kind)
    assert adjusted_rand_score(fit(X, 2, kind).predict(X), model.predict(padded)) > 0.99
    assert np.isfinite(model.score_samples(padded)).all()


@types
@pytest.mark.parametrize("distinct", [1, 3])
def test_more_components_than_distinct_rows(rng, kind, distinct):
    X = np.repeat(10 * rng.normal(size=(distinct, 2)), 40, axis=0)
    with pytest.warns(UserWarning, match="explain no row"):
        model = fit(X, 6, kind)
    assert len(model.unused_components_) >= 6 - distinct
    assert model.weights_.sum() == pytest.approx(1)
    assert np.isfinite(model.score_samples(np.vstack([X, model.sample(50)]))).all()


def test_more_classes_than_distinct_answers():
    with pytest.warns(UserWarning, match="explain no row"):
        model = ppl.LatentClass(5, random_state=0).fit([["a", "x"], ["b", "y"]] * 30)
    assert model.unused_components_ == [2, 3, 4]
    assert np.isfinite(model.score_samples([["a", "y"]])).all()


@types
@pytest.mark.parametrize("n", [1, 12])
@pytest.mark.filterwarnings("ignore:Components")
def test_more_columns_than_rows(rng, kind, n):
    model = fit(rng.normal(size=(n, 40)), 2, kind)
    assert np.isfinite(model.score_samples(rng.normal(size=(5, 40)))).all()
    assert (variances(model) > 1e-5).all()


def test_maximum_likelihood_that_does_not_exist_is_refused(rng):
    with pytest.raises(ValueError, match="no maximum"):
        ppl.Gaussian(prior=None).fit(np.column_stack([rng.normal(size=20), np.ones(20)]))


@pytest.mark.parametrize("kind", TYPES[:3])
def test_ratings_do_not_outscore_the_truth(rng, kind):
    X = rng.integers(1, 6, size=(2000, 1))
    assert fit(X, 5, kind, tol=1e-4).score(X) < -math.log(5) + 0.01


@pytest.mark.parametrize("kind", TYPES[:3])
@pytest.mark.parametrize("nuisance", ["ratings", "binary", "heap", "skewed heap"])
def test_no_component_wins_by_collapsing_onto_a_value(rng, kind, nuisance):
    # Skew is real structure, so there the clusters must be further apart to be the better use of two components.
    X, z = two_clusters(rng, apart=5 if nuisance == "skewed heap" else 3.5)
    column = {
        "ratings": rng.integers(1, 4, 600),
        "binary": rng.integers(2, size=600),
        "heap": rng.normal(1, 1, 600) * (rng.random(600) < 0.6),
        "skewed heap": rng.exponential(size=600) * (rng.random(600) < 0.6),
    }[nuisance]
    X = np.column_stack([X, column])
    model = fit(X, 2, kind)
    assert adjusted_rand_score(z, model.predict(X)) > 0.9
    np.testing.assert_allclose(variances(model)[..., 2], column.var(), rtol=0.4)
    assert variances(fit(X, 5, kind, tol=1e-4))[..., 2].min() > 0.1 * column.var()


def test_one_gaussian_is_the_sample_covariance_even_on_ties(rng):
    X = rng.integers(2, size=(5000, 1)) ^ (rng.random((5000, 3)) < 0.1)
    np.testing.assert_allclose(ppl.Gaussian().fit(X).covariance_, np.cov(X.T), rtol=1e-3)


@pytest.mark.parametrize(("d", "gaps"), [(2, 0), (10, 0), (6, 0.1)])
def test_clusters_along_a_strong_correlation(rng, d, gaps):
    z = rng.integers(2, size=600)
    X = rng.normal(size=(600, 1)) + 0.05 * (rng.normal(size=(600, d)) + 8 / d**0.5 * z[:, None] * (-1) ** np.arange(d))
    assert adjusted_rand_score(z, KMeans(2, n_init=10, random_state=0).fit_predict(X)) < 0.05
    X[rng.random(X.shape) < gaps] = np.nan
    assert adjusted_rand_score(z, fit(X).predict(X)) > 0.97


def test_gaps_that_depend_on_the_data_in_a_table(rng):
    a = rng.random(5000) < 0.5
    b = np.where(a & (rng.random(5000) < 0.8), np.nan, rng.random(5000) < np.where(a, 0.9, 0.2))
    table = ppl.JointTable(prior=None, tol=1e-12).fit(np.column_stack([a, b])).probs_
    assert table[1].sum() == pytest.approx(a.mean())
    assert table[1, 1] / table[1].sum() == pytest.approx(np.nanmean(b[a]), abs=1e-5)
    assert ppl.LatentClass(2, random_state=0).fit(np.column_stack([a, b])).score([[1, np.nan]]) == pytest.approx(
        np.log(a.mean()), abs=1e-3
    )


def test_gaps_that_depend_on_the_data_in_a_gaussian(rng):
    """With a monotone pattern the maximum is a closed form: the first column's moments, and a regression."""
    a = rng.normal(size=2000)
    b = np.where((a > 0) & (rng.random(2000) < 0.8), np.nan, a + rng.normal(size=2000))
    slope, intercept = np.polyfit(a[~np.isnan(b)], b[~np.isnan(b)], 1)
    model = ppl.Gaussian(prior=None, tol=1e-13).fit(np.column_stack([a, b]))
    np.testing.assert_allclose(model.mean_, [a.mean(), intercept + slope * a.mean()], atol=1e-6)
    np.testing.assert_allclose(model.covariance_[0], [a.var(), slope * a.var()], atol=1e-6)


def test_a_table_of_terabytes_is_refused_at_once(rng):
    X, start = rng.integers(10, size=(200, 13)), time.perf_counter()
    with pytest.raises(ValueError, match=r"10,000,000,000,000 cells.*LatentClass"):
        ppl.JointTable().fit(X)
    with pytest.raises(ValueError, match="diag"):
        ppl.GaussianMixture(4).fit(np.zeros((2, 5000)))
    assert time.perf_counter() - start < 30
    assert ppl.JointTable().fit(X[:, :3]).n_parameters_ == 10**3 - 1


def test_impossible_evidence_is_an_error():
    model = ppl.JointTable.from_params([[0.5, 0.5], [0.0, 0.0]])
    assert model.score_samples([[1, None]]).tolist() == [-np.inf]
    for ask in (
        lambda: model.sample(1, given={0: 1}),
        lambda: model.impute([[1, None]]),
        lambda: model.predict([[1]], 1),
    ):
        with pytest.raises(ValueError, match="probability zero"):
            ask()


def test_the_default_prior_rules_nothing_out():
    X = pd.DataFrame({"a": pd.Categorical(["x"] * 9, ["x", "y"]), "b": [0] * 9})
    for model in (ppl.Bernoulli(), ppl.Categorical(), ppl.JointTable()):
        assert model.fit(X).score(pd.DataFrame({"a": ["y"], "b": [None]})) == pytest.approx(math.log(0.5 / 10))


def test_a_rare_category_survives_the_search_on_a_sample(rng):
    X = rng.integers(6, size=(50_000, 8))
    X[:, 0], X[123, 0], X[:25_000, 1:4] = 0, 1, 2
    assert np.isfinite(ppl.LatentClass(2, prior=None, tol=1e-4, random_state=0).fit(X).score(X))


def test_samples_are_not_sorted_by_component():
    model = ppl.GaussianMixture.from_params([0.5, 0.5], [[0.0], [100.0]], [1.0, 1.0], covariance_type="spherical")
    assert 400 < (np.diff(model.sample(1000, random_state=0)[:, 0] > 50)).sum() < 600


def test_memory_does_not_grow_with_rows_times_components(rng):
    X = rng.normal(size=(200_000, 2))
    fit(X[:100], 2, max_iter=1, tol=0).score_samples(X[:1])
    tracemalloc.start()
    fit(X, 64, n_init=1, max_iter=2, tol=0).score_samples(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.15 * len(X) * 64 * 8


def test_weights_that_sum_to_one_do_not_hand_the_fit_to_the_prior(rng):
    X = two_clusters(rng)[0]
    relative = ppl.GaussianMixture(2, random_state=0).fit(X, sample_weight=np.full(len(X), 1 / len(X)))
    np.testing.assert_allclose(relative.covariances_, fit(X).covariances_, atol=1e-3)


def test_a_warning_names_the_users_line():
    with pytest.warns(UserWarning, match="explain no row") as caught:
        ppl.LatentClass(4, random_state=0).fit([[0], [1]] * 9)
    assert caught[0].filename == __file__
