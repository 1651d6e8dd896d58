"""Published figures, peers, closed forms, labels and classification."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from stepmix.stepmix import StepMix
from zoo import CASES, table

import ppl_models as ppl
from ppl_models.kernels.chunks import in_threads


@pytest.mark.parametrize(("k", "kind", "published"), [(2, "full", -1130.264), (3, "tied", -1126.326)])
def test_old_faithful_reaches_mclusts_log_likelihood(k, kind, published):
    X = ppl.datasets.load_faithful()
    reached = [ppl.GaussianMixture(k, kind, prior=None, random_state=seed).fit(X).score(X) * 272 for seed in range(10)]
    np.testing.assert_allclose(reached, published, atol=0.02)


@pytest.mark.filterwarnings("ignore")
def test_latent_classes_with_gaps_equal_stepmix():
    X = ppl.datasets.load_election()[["self", "clinton", "dole", "education"]].to_numpy() - 1.0
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    peer = StepMix(2, measurement="categorical_nan", n_init=3, abs_tol=1e-11, random_state=0, verbose=0, progress_bar=0)
    model = ppl.LatentClass(2, prior=None, random_state=0).fit(X)
    assert model.score(X) == pytest.approx(peer.fit(X).score(X), abs=1e-5)
    assert model.n_parameters_ == peer.n_parameters


def test_a_mixed_row_has_the_density_of_its_story():
    spread = [[[1, 0.5], [0.5, 2]], [[2, -1], [-1, 1]]]
    model = ppl.Mixture.from_params(
        [0.3, 0.7],
        [[0, 1], [2, 3]],
        spread,
        [[[0.2, 0.8], [0.6, 0.4]]],
        [[1], [4]],
        columns=list("abcd"),
        categories=[["u", "v"]],
    )
    first = 0.3 * stats.multivariate_normal([0, 1], spread[0]).pdf([1, 2]) * 0.8 * stats.poisson(1).pmf(3)
    second = 0.7 * stats.multivariate_normal([2, 3], spread[1]).pdf([1, 2]) * 0.4 * stats.poisson(4).pmf(3)
    row = pd.DataFrame({"a": [1], "b": [2], "c": ["v"], "d": [3]})
    assert model.score(row) == pytest.approx(np.log(first + second))
    np.testing.assert_allclose(model.predict_proba(row), [[first, second]] / (first + second))
    assert model.inverse_transform([[0.5, 0.5]]).iloc[0].tolist() == [1, 2, "v", 2.5]
    assert model.summary().loc[("corr", "a, b"), 1] == pytest.approx(-(0.5**0.5))


def test_a_users_prior_gives_the_conjugate_mode():
    assert ppl.Bernoulli(prior={"alpha": 3, "beta": 5}).fit([1, 1, 0]).probs_ == pytest.approx((2 + 2) / (3 + 6))
    assert ppl.Categorical(prior={"concentration": [1, 2, 4]}).fit([0, 1, 2]).probs_[0] == pytest.approx(
        [1 / 7, 2 / 7, 4 / 7]
    )
    counts = ppl.Mixture(column_types="count", prior={"shape": 3, "rate": 2}).fit([1, 4, 2])
    assert counts.rates_[0, 0] == pytest.approx((7 + 2) / (3 + 2))
    X, scatter = np.random.default_rng(0).normal(size=(9, 2)), np.array([[2, 1], [1, 3]])
    model = ppl.Gaussian(prior={"mean": 1, "mean_precision": 3, "degrees_of_freedom": 6, "covariance": scatter}).fit(X)
    offset = X.mean(0) - 1
    np.testing.assert_allclose(model.mean_, (X.sum(0) + 3) / 12)
    np.testing.assert_allclose(
        model.covariance_, (scatter + 8 * np.cov(X.T) + 27 / 12 * np.outer(offset, offset)) / (9 + 6 - 2)
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ppl.Bernoulli.from_params([1.2]), "between 0 and 1"),
        (lambda: ppl.Categorical.from_params([[0.5, 0.6]]), "sum to one"),
        (lambda: ppl.Categorical.from_params([[0.5, 0.5]], categories=[["a"]]), "categories must list"),
        (lambda: ppl.Gaussian.from_params([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: ppl.Gaussian.from_params([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: ppl.Gaussian.from_params([0, np.nan], 1), "finite"),
        (lambda: ppl.GaussianMixture.from_params([1], [[0], [1]], [[[1]], [[1]]]), r"weights must have shape \(2,\)"),
    ],
)
def test_from_params_checks_them(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.fixture(scope="module")
def iris():
    frame = ppl.datasets.load_iris()
    return frame.drop(columns="species"), frame["species"]


def test_full_labels_give_each_class_its_own_gaussian(iris):
    X, y = iris
    model = ppl.GaussianMixture(3, prior=None, random_state=0).fit(X, y)
    np.testing.assert_allclose(model.means_, X.groupby(y).mean())
    np.testing.assert_allclose(model.covariances_[1], X[y == "versicolor"].cov(ddof=0))


@pytest.mark.parametrize("method", ["em", "svi"])
def test_a_few_labels_name_the_components(iris, method, tmp_path):
    X, y = iris
    ppl.GaussianMixture(3, method=method, random_state=0).fit(X, y.where(y.index % 25 == 0)).save(tmp_path / "m")
    model = ppl.load(tmp_path / "m")
    assert list(model.predict_proba(X)) == ["setosa", "versicolor", "virginica"]
    assert (model.predict(X) == y).mean() > 0.95


def test_labels_may_cover_only_some_components(iris):
    X, y = iris
    model = ppl.GaussianMixture(3, random_state=0).fit(X, np.where(y.index < 3, 2, np.nan))
    assert (model.predict(X)[y == "setosa"] == 2).all()
    with pytest.raises(ValueError, match="not -1"):
        ppl.GaussianMixture(2).fit(X, np.arange(150) % 3 - 1)


@pytest.mark.parametrize("name", ["JointTable", "LatentClass", "Mixture"])
def test_a_target_is_classified_by_bayes_rule(name):
    X = table()[CASES[name].columns]
    model = type(CASES[name].model)(**CASES[name].model.get_params()).fit(X)
    others = model.score_samples(X.assign(colour=None))
    expected = {
        label: np.exp(model.score_samples(X.assign(colour=label)) - others) for label in ("blue", "green", "red")
    }
    for frame in (X, X.drop(columns="colour")):
        pd.testing.assert_frame_equal(model.predict_proba(frame, target="colour"), pd.DataFrame(expected, X.index))
    assert model.predict(X, target="colour").tolist() == pd.DataFrame(expected).idxmax(axis=1).tolist()


def test_torch_starts_no_team_inside_the_pool_and_keeps_its_threads_outside():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    inside = set(in_threads(lambda _: torch.get_num_threads(), range(8)))
    with ThreadPoolExecutor(1) as users:
        outside = torch.get_num_threads(), users.submit(torch.get_num_threads).result()
    torch.set_num_threads(before)
    assert (inside, outside) == ({1}, (2, 2))


def test_threads_do_not_change_the_result():
    X, fits, before = np.random.default_rng(0).normal(size=(40_000, 12)), [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        fits.append(ppl.GaussianMixture(3, n_init=3, max_iter=3, tol=0, random_state=0).fit(X).means_)
    torch.set_num_threads(before)
    np.testing.assert_allclose(*fits, atol=1e-10)
